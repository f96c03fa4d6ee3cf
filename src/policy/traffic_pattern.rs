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

/// Whether a read of this length can be a TLS alert by itself, in either version of TLS.
pub fn may_be_close_notify(length: usize) -> bool {
    matches!(length, 23 | 24 | 31)
}

/// Whether a read of this length can be one or two WINDOW_UPDATEs by themselves, in TLS 1.3. The
/// apiserver sends those as it reads a request's body, long before it answers.
pub fn may_be_window_updates(length: usize) -> bool {
    matches!(length, 35 | 48 | 70)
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
    fn anything_from_the_client_ends_the_handshake_and_nothing_from_the_backend_does() {
        let mut pattern = TrafficPattern::default();
        pattern.backend_sent(3000, Instant::now);
        assert_eq!(pattern, TrafficPattern::Handshake);
        pattern.client_sent(1, Instant::now);
        assert_ne!(pattern, TrafficPattern::Handshake);
    }
}
