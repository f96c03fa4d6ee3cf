//! What can be told of a `tcp` connection from the direction and size of what passes.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug)]
pub struct Talk {
    /// When the client ended its handshake; until then, when the backend began its own.
    since: Instant,
    stage: Stage,
    /// Bytes since [`Self::afresh`], less the control frames.
    asked: u16,
    answered: u16,
    /// The most questions that can have come since the last answer.
    unanswered: u8,
    /// The most that `answered` can be for: those that were unanswered then, and all since.
    questions: u8,
    answers: Answers,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Handshake,
    Greeting,
    Open,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Answers {
    /// Unless to an earlier question.
    None,
    CouldBeRefusals,
    MoreThanRefusals,
}

impl Talk {
    /// From the backend's answer to the TLS hello.
    pub fn new(since: Instant) -> Self {
        let (stage, answers) = (Stage::Handshake, Answers::None);
        Self { since, stage, asked: 0, answered: 0, unanswered: 0, questions: 0, answers }
    }

    /// Whether the client now expects an answer.
    pub fn client_sent(&mut self, length: usize, now: impl FnOnce() -> Instant) -> bool {
        if self.stage == Stage::Handshake {
            (self.stage, self.since) = (Stage::Greeting, now());
        }
        let asks = length > CONTROL_FRAME;
        if asks {
            add(&mut self.asked, length);
            // One read can hold many questions.
            for count in [&mut self.unanswered, &mut self.questions] {
                *count = MOST_STREAMS.min(usize::from(*count) + length / CONTROL_FRAME) as u8;
            }
        }
        asks
    }

    /// Whether this shows that the backend's handlers run. Handshakes and control frames go on even
    /// when none can finish.
    pub fn backend_sent(&mut self, length: usize, now: impl FnOnce() -> Instant) -> bool {
        if self.stage == Stage::Greeting && now() - self.since > GREETING {
            self.stage = Stage::Open;
        }
        let answers = length > 2 * CONTROL_FRAME;
        if answers {
            add(&mut self.answered, length);
            self.unanswered = 0;
            if usize::from(self.answered) > usize::from(self.questions) * LARGEST_REFUSAL {
                self.answers = Answers::MoreThanRefusals;
            } else if self.asked > 0 && self.answers == Answers::None {
                self.answers = Answers::CouldBeRefusals;
            }
        }
        answers && self.stage == Stage::Open
    }

    pub fn has_ended_handshake(&self) -> bool {
        self.stage != Stage::Handshake
    }

    /// Whether the backend may not have seen the end of its handshake yet, or only just.
    pub fn is_new(&self, now: Instant) -> bool {
        !self.has_ended_handshake() || now - self.since < HANDSHAKE_ARRIVES
    }

    pub fn afresh(self) -> Self {
        Self { asked: 0, answered: 0, questions: self.unanswered, answers: Answers::None, ..self }
    }

    /// Whether the client has made requests, and got no more than a refusal for each. The window
    /// updates of a watch or a list pass for requests too, but those follow data that nothing asked for.
    pub fn is_being_refused(&self) -> bool {
        self.asked < UPLOAD && self.answers == Answers::CouldBeRefusals
    }
}

fn add(count: &mut u16, length: usize) {
    *count = count.saturating_add(length.try_into().unwrap_or(u16::MAX));
}

/// An HTTP/2 WINDOW_UPDATE or RST_STREAM in a TLS 1.3 record. Neither expects an answer.
const CONTROL_FRAME: usize = 35;
const LARGEST_REFUSAL: usize = 400;
/// On one connection to an apiserver. So many refusals still fit the count.
const MOST_STREAMS: usize = 100;
/// Its window updates can pass for refusals.
const UPLOAD: u16 = 16 << 10;
const GREETING: Duration = Duration::from_secs(1);
/// Covers a busy apiserver's delay in reading it, and ours in hearing of a closed port.
const HANDSHAKE_ARRIVES: Duration = Duration::from_millis(500);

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
        assert!(!talk.backend_sent(3000, || later));
        talk.client_sent(1500, || began);
        assert!(!talk.backend_sent(1000, || began));
        assert!(!talk.backend_sent(PING, || later));
        assert!(talk.backend_sent(3000, || unreachable!("it has stopped reading the clock")));
    }

    #[test]
    fn it_is_new_until_just_after_its_handshake_however_slow_that_is() {
        let mut talk = Talk::new(Instant::now());
        let ended = talk.since + Duration::from_secs(4);
        assert!(talk.is_new(ended));
        talk.client_sent(1500, || ended);
        talk.client_sent(REPEATED_GET, || unreachable!());
        assert!(talk.is_new(ended + HANDSHAKE_ARRIVES / 2));
        assert!(!talk.is_new(ended + HANDSHAKE_ARRIVES));
    }

    #[test]
    fn only_requests_with_small_answers_look_refused() {
        let is_refused = |exchanges: &Exchanges| is_refused_after(&[], exchanges);
        assert!(is_refused(&[(REPEATED_GET, REFUSAL)]));
        assert!(is_refused(&[(2000, REFUSAL)]));
        assert!(is_refused(&[(REPEATED_GET, REFUSAL); 100]));

        assert!(!is_refused(&[(REPEATED_GET, 0)]), "no answer yet");
        assert!(!is_refused(&[(PING, PING)]));
        assert!(!is_refused(&[(0, 100), (TWO_WINDOW_UPDATES, 100)]), "a watch");
        assert!(!is_refused(&[(TWO_WINDOW_UPDATES, 2500)]), "a watch or a list");
        assert!(!is_refused(&[(TWO_WINDOW_UPDATES, 1 << 20); 9]), "a large list");
        assert!(!is_refused(&[(16 << 10, 2 * TWO_WINDOW_UPDATES)]), "an upload");
        for sent in (REPEATED_GET..20_000).step_by(97) {
            assert!(!is_refused(&[(sent, 1 << 20)]), "a large answer to {sent} bytes");
        }
    }

    #[test]
    fn answers_to_earlier_questions_prove_nothing_either_way() {
        for count in 1..MOST_STREAMS {
            let earlier = vec![(REPEATED_GET, 0); count];
            let mut exchanges = vec![(0, REFUSAL); count];
            assert!(!is_refused_after(&earlier, &exchanges), "{count} slow answers");
            exchanges.push((REPEATED_GET, REFUSAL));
            assert!(is_refused_after(&earlier, &exchanges), "{count} slow refusals, and another");
        }
    }

    /// The bytes that the client sent, then those that it got.
    type Exchanges = [(usize, usize)];

    fn is_refused_after(earlier: &Exchanges, exchanges: &Exchanges) -> bool {
        let now = Instant::now();
        let overhear = |mut talk: Talk, exchanges: &Exchanges| {
            for &(sent, received) in exchanges {
                talk.client_sent(sent, || now);
                talk.backend_sent(received, || now);
            }
            talk
        };
        let greeted = overhear(Talk::new(now), &[(0, 3000), (1500, 200)]);
        overhear(overhear(greeted, earlier).afresh(), exchanges).is_being_refused()
    }
}
