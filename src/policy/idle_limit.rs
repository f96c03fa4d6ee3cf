//! How long a `tcp` connection to a drained backend must be silent before it is closed. A close
//! that crosses a request fails it, so the aim is a moment well inside one of the client's pauses.

use std::time::Duration;

/// The silence after which one connection is closed.
#[derive(Clone, Copy, Debug)]
pub struct IdleLimit(Duration);

impl IdleLimit {
    /// `random` is from 0 to 1, so that the limit matches no client's timer.
    pub fn new(random: f32) -> Self {
        Self(MIN_IDLE.mul_f32(1.0 + random / 2.0))
    }

    /// `required` shrinks until it is just under the client's own pause. To close after that long
    /// would be to close just as the client sends its next request.
    pub fn record_pause(&mut self, length: Duration, required: Duration) {
        if length >= required {
            self.0 = required / 2;
        }
    }

    pub fn duration(self) -> Duration {
        self.0
    }
}

/// For a connection that has shown no pauses. It outlasts the 2 s between a leader's renewals.
const MIN_IDLE: Duration = Duration::from_millis(2500);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_limit_varies_and_outlasts_a_leaders_renewals() {
        let limits = [0.0, 1.0].map(|random| IdleLimit::new(random).duration().as_millis());
        assert_eq!(limits, [2500, 3750]);
    }

    #[test]
    fn a_steady_client_is_closed_near_the_middle_of_a_pause_once_its_pauses_are_long_enough() {
        let (mut limit, pause) = (IdleLimit::new(0.0), Duration::from_millis(100));
        limit.record_pause(pause, Duration::from_millis(101));
        assert!(limit.duration() > pause);
        limit.record_pause(pause, Duration::from_millis(98));
        assert_eq!(limit.duration(), Duration::from_millis(49));
    }
}
