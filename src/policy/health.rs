//! One backend's state: quick to leave, slow to return, and slower each time.
//!
//! Health has two vocabularies: a [`State`] says how a backend is, and the fleet's `RoutingState`
//! says what its work must do about that. [`Health::review`] makes the state from two records:
//! [`readiness`] holds what the backend says of itself, and [`hang`] how promptly it answers.
//! Neither of those is seen outside the policy, and nor is [`Rank`], the key that sorts backends.

mod hang;
pub mod pending;
mod readiness;
pub mod stalls;
pub mod traffic;

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use self::hang::HangDetector;
pub use self::readiness::Unreachable;
use self::readiness::{Readiness, Verdict};
use self::traffic::Traffic;
use super::settings::Settings;
use crate::kube::version::Minor;

/// A backend's health, as operators see it in the status, the log and the metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Starting,
    Ready,
    Suspect,
    Degraded,
    Draining,
    Down,
}

/// The order in which backends get new work, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    Ready,
    /// Ready, but it refuses our probes or is a fallback.
    Unverified,
    /// Healthy again, but not yet for long enough.
    Recovering,
    Degraded,
    Lagging,
    /// It has announced a stop, but still serves: with a shutdown delay that can last minutes.
    Stopping,
}

/// Whether a backend takes our word for who a client is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trust {
    Pending,
    Accepted,
    Rejected,
}

pub const CAUSES: [&str; 9] = [
    "refused",
    "timeout",
    "silent",
    "error",
    "lagging",
    "failing_checks",
    "shutdown",
    "starting",
    "removed",
];

/// All that is known of one backend's health.
#[derive(Clone, Debug)]
pub struct Health {
    pub state: State,
    pub since: Instant,
    pub why: Cow<'static, str>,
    /// A dial has only just failed. If its connections now end too, it has crashed, and this state
    /// was never worth reporting.
    pub is_provisional: bool,
    pub version: Option<Minor>,
    pub trust: Trust,
    /// A copy of the fleet shares it, and so always has the present counts.
    pub traffic: Arc<Traffic>,
    /// An operator wants its work elsewhere. That is no fault, so it changes no state.
    pub is_drained: bool,
    /// It is no longer wanted as a backend, and only finishes its work.
    pub(super) removed: bool,
    /// A load balancer, say, whose probes speak for only one of the servers behind it.
    pub(super) is_fallback: bool,
    pub(super) readiness: Readiness,
    pub(super) hang: HangDetector,
    /// Since when nothing has been wrong with it, while it is not ready yet.
    recovering_since: Option<Instant>,
    /// When it last returned; `None` while its record is clean.
    returned: Option<Instant>,
    left: Option<Instant>,
    /// When it last ceased to be degraded.
    degraded_until: Option<Instant>,
    flaps: u32,
    /// This spell as a suspect will be forgotten if it is brief.
    is_brief_stall: bool,
}

impl Health {
    pub fn new(now: Instant) -> Self {
        let mut health = Self {
            state: State::Starting,
            since: now,
            why: Cow::default(),
            is_provisional: false,
            version: None,
            trust: Trust::Pending,
            traffic: Arc::default(),
            is_drained: false,
            removed: false,
            is_fallback: false,
            readiness: Readiness::new(),
            hang: HangDetector::default(),
            recovering_since: None,
            returned: None,
            left: None,
            degraded_until: None,
            flaps: 0,
            is_brief_stall: false,
        };
        health.why = health.explain();
        health
    }

    /// `None` if it must get no new work at all.
    pub(super) fn rank(&self) -> Option<Rank> {
        match (self.state, &self.readiness.verdict) {
            _ if self.removed => None,
            (State::Ready, Verdict::ProbeDenied(_)) => Some(Rank::Unverified),
            (State::Ready, _) if self.is_fallback => Some(Rank::Unverified),
            (State::Ready, _) => Some(Rank::Ready),
            _ if self.recovering_since.is_some() => Some(Rank::Recovering),
            (State::Degraded, _) if !self.hang.lagging => Some(Rank::Degraded),
            (State::Degraded | State::Suspect, _) => Some(Rank::Lagging),
            (State::Draining, Verdict::Stopping { closed: false }) => Some(Rank::Stopping),
            _ => None,
        }
    }

    pub fn is_healthy(&self) -> bool {
        self.rank().is_some_and(|rank| rank <= Rank::Recovering)
    }

    /// Whether it still gets work, under a fault or a doubt that an operator should hear of.
    pub fn serves_with_fault(&self) -> bool {
        matches!(self.rank(), Some(Rank::Unverified | Rank::Degraded))
    }

    /// Nothing that is established on it can be trusted or expected to finish.
    pub fn is_gone(&self) -> bool {
        matches!(self.state, State::Down | State::Starting) && self.recovering_since.is_none()
    }

    pub fn has_closed(&self) -> bool {
        matches!(
            self.readiness.verdict,
            Verdict::Stopping { closed: true } | Verdict::Unreachable(Unreachable::Refused)
        )
    }

    pub fn is_settled(&self, settings: &Settings, now: Instant) -> bool {
        let caught_up =
            self.left.is_none() || now - self.since >= CATCH_UP.min(settings.return_after);
        self.state == State::Ready
            && caught_up
            && self.returned.is_none_or(|at| now - at >= settings.return_after)
    }

    /// `/readyz` tests few of an apiserver's many connections to etcd. After lost packets, the
    /// others stay stalled until TCP's back-off has run out. And one stall often follows another.
    pub fn may_still_stall(&self, now: Instant) -> bool {
        self.degraded_until.is_some_and(|at| now - at < ETCD_RECOVERY)
            || !self.hang.stalls.is_clean(now)
    }

    pub fn failing_checks(&self) -> &[String] {
        &self.readiness.failing
    }

    /// In a word, one of [`CAUSES`], what is wrong with it.
    pub fn cause(&self) -> &'static str {
        match &self.readiness.verdict {
            _ if self.removed => "removed",
            Verdict::Passing | Verdict::ProbeDenied(_) => "lagging",
            Verdict::Starting(_) => "starting",
            Verdict::Failing => "failing_checks",
            Verdict::Stopping { .. } => "shutdown",
            Verdict::Unreachable(Unreachable::Refused) => "refused",
            Verdict::Unreachable(Unreachable::TimedOut) => "timeout",
            Verdict::Unreachable(Unreachable::Silent) => "silent",
            Verdict::Unreachable(Unreachable::Other(_)) => "error",
        }
    }

    /// A dial failed in a way that neither a stop nor a hang explains, such as a TLS error.
    pub fn has_connection_error(&self) -> bool {
        matches!(self.readiness.verdict, Verdict::Unreachable(Unreachable::Other(_)))
    }

    pub fn refuses_probes(&self) -> bool {
        matches!(self.readiness.verdict, Verdict::ProbeDenied(_))
    }

    /// Brings the state up to date with the facts. `alone` is true when no other backend is ready.
    pub(super) fn review(&mut self, alone: bool, settings: &Settings, now: Instant) {
        let state = match self.fault() {
            fault if self.removed => {
                self.recovering_since = None;
                let gone = |state: &State| matches!(state, State::Down | State::Starting);
                fault.filter(gone).unwrap_or(State::Draining)
            }
            Some(state) => {
                self.recovering_since = None;
                state
            }
            None if self.state == State::Ready => State::Ready,
            None if self.has_recovered(settings, now) || alone => State::Ready,
            None => self.state,
        };
        if state != self.state {
            self.enter(state, now);
        }
        let was_turned_away = matches!(
            self.readiness.verdict,
            Verdict::Unreachable(Unreachable::Refused | Unreachable::Other(_))
        );
        self.is_provisional = was_turned_away && !self.is_gone() && now - self.since < CRASH_SHOWS;
        if self.rank().is_none() {
            self.hang.reset();
        }
        self.why = self.explain();
    }

    fn fault(&self) -> Option<State> {
        Some(match &self.readiness.verdict {
            Verdict::Passing | Verdict::ProbeDenied(_) if !self.hang.lagging => return None,
            Verdict::Passing | Verdict::ProbeDenied(_) => State::Suspect,
            Verdict::Starting(_) => State::Starting,
            Verdict::Failing => State::Degraded,
            Verdict::Stopping { .. } => State::Draining,
            Verdict::Unreachable(Unreachable::Silent) => State::Down,
            Verdict::Unreachable(_) if self.traffic.connections.get() == 0 || self.is_gone() => {
                State::Down
            }
            // With kubeadm's flags, this is the first sign of a graceful stop.
            Verdict::Unreachable(Unreachable::Refused) => State::Draining,
            Verdict::Unreachable(_) if self.state == State::Draining => State::Draining,
            Verdict::Unreachable(_) => State::Suspect,
        })
    }

    fn has_recovered(&mut self, settings: &Settings, now: Instant) -> bool {
        let since = *self.recovering_since.get_or_insert_with(|| {
            self.readiness.passes = self.readiness.passes.min(1);
            now
        });
        let hold = settings.hold.saturating_mul(1 << self.flaps);
        let first_sight = self.left.is_none() && self.state == State::Starting;
        first_sight
            || self.was_brief_stall(now)
            || self.readiness.passes >= settings.rise && now - since >= hold
    }

    fn was_brief_stall(&self, now: Instant) -> bool {
        self.is_brief_stall && now - self.since < BRIEF_STALL
    }

    fn enter(&mut self, state: State, now: Instant) {
        if state == State::Ready && !self.was_brief_stall(now) && self.left.is_some() {
            self.returned = Some(now);
        }
        let left_within = |period| self.left.is_some_and(|at| now - at < period);
        self.is_brief_stall =
            self.state == State::Ready && state == State::Suspect && !left_within(BRIEF_STALL_GAP);
        if self.state == State::Ready {
            let flapped = self.returned.is_some_and(|at| now - at < FLAP_MEMORY);
            // On a starved node all fall under suspicion in turn, and none should stay out for long.
            let most = if state == State::Suspect { self.flaps.max(2) } else { MAX_DOUBLINGS };
            self.flaps = if flapped { most.min(self.flaps + 1) } else { 0 };
            self.left = Some(now);
        }
        if self.state == State::Degraded {
            self.degraded_until = Some(now);
        }
        (self.state, self.since, self.recovering_since) = (state, now, None);
    }

    fn explain(&self) -> Cow<'static, str> {
        match &self.readiness.verdict {
            _ if self.removed => "it has been removed, and only finishes its work".into(),
            _ if self.recovering_since.is_some() => "passes again, but not for long enough".into(),
            Verdict::Passing | Verdict::ProbeDenied(_) if self.hang.lagging => {
                "leaves requests unanswered while another backend answers".into()
            }
            Verdict::Passing => "/readyz passes".into(),
            Verdict::ProbeDenied(status) => format!(
                "/readyz answers {status}, so it is used only after backends that are known to be \
                 ready: allow anonymous requests to /readyz, or give credentials with --kubeconfig"
            )
            .into(),
            Verdict::Starting(why) => why.clone().into(),
            Verdict::Failing => format!("/readyz fails {}", self.readiness.failing_checks()).into(),
            Verdict::Stopping { closed: false } => "/readyz fails shutdown".into(),
            Verdict::Stopping { closed: true } => "says that it is shutting down".into(),
            Verdict::Unreachable(Unreachable::Refused) => "connection refused".into(),
            Verdict::Unreachable(Unreachable::TimedOut) => "connection timed out".into(),
            Verdict::Unreachable(Unreachable::Silent) => "silent past the deadline".into(),
            Verdict::Unreachable(Unreachable::Other(error)) => error.clone().into(),
        }
    }
}

impl State {
    pub const ALL: [Self; 6] =
        [Self::Starting, Self::Ready, Self::Suspect, Self::Degraded, Self::Draining, Self::Down];

    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Ready => "ready",
            Self::Suspect => "suspect",
            Self::Degraded => "degraded",
            Self::Draining => "draining",
            Self::Down => "down",
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Suspicion comes so quickly that one garbage collection or slow fsync can raise it.
const BRIEF_STALL: Duration = Duration::from_secs(1);
const BRIEF_STALL_GAP: Duration = Duration::from_secs(30);
/// Even after a brief stall, clients do not return before its caches have had time to catch up.
const CATCH_UP: Duration = Duration::from_secs(5);
/// The kernel closes a killed process's port and its connections one after another.
const CRASH_SHOWS: Duration = Duration::from_millis(200);
const ETCD_RECOVERY: Duration = Duration::from_secs(20);
const MAX_DOUBLINGS: u32 = 5;
const FLAP_MEMORY: Duration = Duration::from_secs(300);
