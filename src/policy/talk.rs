//! What can be told of a `tcp` connection from the direction and size of what passes.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug)]
pub struct Talk {
    began: Instant,
    greeted: bool,
    received: u16,
    turn: Turn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Turn {
    Quiet,
    Asked,
    Answered,
}

impl Talk {
    pub fn new(began: Instant) -> Self {
        Self { began, greeted: false, received: 0, turn: Turn::Quiet }
    }

    /// Whether the client now expects an answer.
    pub fn client_sent(&mut self, length: usize) -> bool {
        let asks = length > CONTROL_FRAME;
        if asks && self.turn == Turn::Quiet {
            self.turn = Turn::Asked;
        }
        asks
    }

    /// Whether this shows that the backend's handlers run. Handshakes and control frames go on even
    /// when none can finish.
    pub fn backend_sent(&mut self, length: usize, now: impl FnOnce() -> Instant) -> bool {
        self.greeted = self.greeted || now() - self.began > GREETING;
        self.received = self.received.saturating_add(length.try_into().unwrap_or(u16::MAX));
        let answers = length > 2 * CONTROL_FRAME;
        if answers && self.turn == Turn::Asked {
            self.turn = Turn::Answered;
        }
        answers && self.greeted
    }

    /// Whether its handshake may have only just ended.
    pub fn is_new(&self, now: Instant) -> bool {
        now - self.began < LONGEST_HANDSHAKE
    }

    pub fn without_questions(self) -> Self {
        Self { turn: Turn::Quiet, ..self }
    }

    pub fn has_had_answer(&self) -> bool {
        self.turn == Turn::Answered
    }

    /// The window updates of a download can pass for questions.
    pub fn is_download(&self) -> bool {
        self.received == u16::MAX
    }
}

/// An HTTP/2 WINDOW_UPDATE or RST_STREAM in a TLS 1.3 record. Neither expects an answer.
const CONTROL_FRAME: usize = 35;
const GREETING: Duration = Duration::from_secs(1);
const LONGEST_HANDSHAKE: Duration = Duration::from_secs(2);

#[cfg(test)]
mod tests {
    use super::*;

    /// In their TLS records, as Go sends them.
    const REPEATED_GET: usize = 38;
    const PING: usize = 39;
    const TWO_WINDOW_UPDATES: usize = 48;
    const REFUSAL: usize = 280;

    #[test]
    fn neither_a_handshake_nor_a_pong_shows_that_handlers_run() {
        let began = Instant::now();
        let (mut talk, later) = (Talk::new(began), began + 2 * GREETING);
        assert!(!talk.backend_sent(3000, || began));
        assert!(!talk.backend_sent(PING, || later));
        assert!(talk.backend_sent(3000, || unreachable!("it has stopped reading the clock")));
    }

    #[test]
    fn only_a_new_question_with_a_real_answer_counts() {
        let began = Instant::now();
        let after = |exchanges: &[(usize, usize)]| {
            let mut talk = Talk::new(began);
            talk.client_sent(1500);
            talk = talk.without_questions();
            for &(sent, received) in exchanges {
                talk.client_sent(sent);
                talk.backend_sent(received, || began);
            }
            (talk.has_had_answer(), talk.is_download())
        };
        assert_eq!(after(&[(REPEATED_GET, REFUSAL); 100]), (true, false));
        assert_eq!(after(&[(CONTROL_FRAME, 2000)]), (false, false), "a watch");
        assert_eq!(after(&[(PING, PING)]), (false, false));
        assert_eq!(after(&[(16 << 10, TWO_WINDOW_UPDATES); 9]), (false, false), "an upload");
        assert_eq!(after(&[(TWO_WINDOW_UPDATES, 16 << 10); 4]), (true, true));
        assert_eq!(after(&[(TWO_WINDOW_UPDATES, 1 << 20)]), (true, true));
    }
}
