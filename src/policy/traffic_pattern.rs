//! What can be told of a `tcp` connection from the direction and size of what passes.
//!
//! Sizes only say when to ask for the canary, that a backend serves, what to report, and at which
//! moment to close a drained connection. They never decide whether to cut one.

use std::time::Duration;

use tokio::time::Instant;

/// How far a connection has got, from the backend's answer to the TLS hello.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TrafficPattern {
    /// The client has sent only its hello, so it has made no request.
    #[default]
    Handshake,
    /// Since then. Session tickets and HTTP/2 settings still follow.
    Greeting(Instant),
    Open,
}

impl TrafficPattern {
    /// Whether the client now expects an answer.
    pub fn client_sent(&mut self, length: usize, now: impl FnOnce() -> Instant) -> bool {
        if *self == Self::Handshake {
            *self = Self::Greeting(now());
        }
        length > CONTROL_FRAME
    }

    /// Whether this shows that the backend's handlers run. Handshakes and control frames go on even
    /// when none can finish.
    pub fn backend_sent(&mut self, length: usize, now: impl FnOnce() -> Instant) -> bool {
        if matches!(*self, Self::Greeting(since) if now() - since > GREETING) {
            *self = Self::Open;
        }
        length > 2 * CONTROL_FRAME && *self == Self::Open
    }
}

/// How many more bytes the backend must send before it has begun to answer. Fewer can be the
/// WINDOW_UPDATEs that it sends as it reads a request's body, long before it answers. A short answer
/// to a large request looks the same, so that connection may stay until the drain's deadline.
#[derive(Clone, Copy, Debug, Default)]
pub struct AwaitedAnswer(u32);

impl AwaitedAnswer {
    pub fn after_request(self, length: usize) -> Self {
        // Go sends at most two for each 4 KiB, which is under a 48th. Earlier bodies count towards
        // the first, so even the smallest request can bring one.
        let updates = (length / 48) as u32;
        Self(self.0.max(CONTROL_FRAME as u32 + 1).saturating_add(updates))
    }

    pub fn after_backend_sent(self, length: usize) -> Self {
        Self(self.0.saturating_sub(length as u32))
    }

    pub fn has_begun(self) -> bool {
        self.0 == 0
    }
}

/// Whether a read of this length can be a TLS alert by itself, in either version of TLS.
pub fn may_be_close_notify(length: usize) -> bool {
    matches!(length, 23 | 24 | 31)
}

/// An HTTP/2 WINDOW_UPDATE or RST_STREAM in a TLS 1.3 record. Neither expects an answer.
const CONTROL_FRAME: usize = 35;
const GREETING: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use super::*;

    /// In its TLS record, as Go sends it.
    const PING: usize = 39;

    #[test]
    fn neither_a_handshake_nor_a_pong_shows_that_handlers_run() {
        let began = Instant::now();
        let (mut pattern, later) = (TrafficPattern::default(), began + 2 * GREETING);
        assert!(!pattern.backend_sent(3000, || later));
        pattern.client_sent(1500, || began);
        assert!(!pattern.backend_sent(1000, || began));
        assert!(!pattern.backend_sent(PING, || later));
        assert!(pattern.backend_sent(3000, || unreachable!("it has stopped reading the clock")));
    }

    #[test]
    fn window_updates_are_no_answer_however_they_are_split_into_reads() {
        for body in [100_usize, 4 << 10, 20 << 10, 3 << 20] {
            let updates = CONTROL_FRAME * (2 * (body / 4096)).max(1);
            for read in [CONTROL_FRAME, 157, updates] {
                let reads = (0..updates).step_by(read).map(|at| read.min(updates - at));
                let awaited = AwaitedAnswer::default().after_request(body);
                let awaited = reads.fold(awaited, AwaitedAnswer::after_backend_sent);
                assert!(!awaited.has_begun(), "{body} bytes, reads of {read}");
                assert!(awaited.after_backend_sent(body).has_begun(), "{body} bytes");
            }
        }
    }

    #[test]
    fn a_pong_answers_a_ping() {
        assert!(AwaitedAnswer::default().after_request(PING).after_backend_sent(PING).has_begun());
    }

    #[test]
    fn anything_from_the_client_ends_the_handshake_and_nothing_from_the_backend_does() {
        let mut pattern = TrafficPattern::default();
        pattern.backend_sent(3000, Instant::now);
        assert_eq!(pattern, TrafficPattern::Handshake);
        pattern.client_sent(1, Instant::now);
        assert_ne!(pattern, TrafficPattern::Handshake);
    }
}
