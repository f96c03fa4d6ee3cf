//! Which incident an effect on a client belongs to.
//!
//! Clients often meet a fault before the fleet has judged it, and some of their work is still
//! moving when the backend is back. So an incident also takes what happens within [`MARGIN`] of it.

mod closed;

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use self::closed::{Closed, MAX_KEPT};
use super::health::State;
use crate::status::Time;
use crate::status::incident::{Change, Counts, Incident, Outcome};

/// The incidents of all backends, by address, since they outlast a backend's slot and our process.
#[derive(Default)]
pub struct IncidentRecord {
    closed: Closed,
    open: Vec<Open>,
    /// What has lately happened on backends that count as ready, oldest first.
    early: VecDeque<(Instant, String, Counts)>,
}

/// What has happened to one piece of a client's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    RequestRetried,
    RequestFailed,
    UnknownOutcome,
    WatchMoved,
    WatchEnded,
    ConnectionBroken,
}

/// A backend's change of state.
pub struct Transition<'a> {
    pub backend: &'a str,
    pub to: State,
    pub cause: &'a str,
    pub why: &'a str,
    pub is_drained: bool,
}

/// One moment by both clocks. Lengths come from the monotonic one, which nobody sets.
#[derive(Clone, Copy)]
pub struct Now(pub Instant, pub Time);

/// An incident whose counts can still change.
struct Open {
    incident: Incident,
    /// A moment within it.
    reference: Now,
    closes: Option<Instant>,
    /// The backend has not been ready yet. That is an incident only if a client is affected.
    is_first_sight: bool,
}

impl IncidentRecord {
    /// From what an earlier process has saved. What was going on then goes on, if its backend is
    /// soon added.
    pub fn resume(saved: Vec<Incident>, now: Now) -> Self {
        let (mut record, mut closed) = (Self::default(), Vec::new());
        for mut incident in saved {
            if incident.outcome == Outcome::Ongoing && record.open.len() < MAX_KEPT {
                incident.interrupted = true;
                let closes = Some(now.0 + RESUME_WAIT);
                record.open.push(Open { incident, reference: now, closes, is_first_sight: false });
            } else {
                closed.push(incident);
            }
        }
        record.closed.keep(&closed);
        record
    }

    pub fn on_added(&mut self, backend: &str, now: Now) {
        match self.ongoing(backend) {
            Some(resumed) => resumed.closes = None,
            None => {
                let (cause, why) = ("starting", "it has not been ready since apilane found it");
                let to = State::Starting;
                self.begin(&Transition { backend, to, cause, why, is_drained: false }, true, now);
            }
        }
    }

    pub fn on_transition(&mut self, transition: &Transition<'_>, now: Now) {
        match (transition.to, self.ongoing(transition.backend)) {
            (State::Ready, Some(open)) => open.end(Outcome::Recovered, now),
            (State::Ready, None) => {}
            (_, Some(open)) => open.enter(transition, now),
            (_, None) => self.begin(transition, false, now),
        }
    }

    pub fn on_removed(&mut self, backend: &str, now: Now) {
        if let Some(open) = self.ongoing(backend) {
            open.end(Outcome::Removed, now);
        }
    }

    /// Work that found no backend belongs to the latest incident, so that it is counted only once.
    /// Returns whether an incident took it.
    pub fn count(&mut self, backend: Option<&str>, effect: Effect, now: Instant) -> bool {
        let takes = |open: &&mut Open| match (backend, open.incident.outcome) {
            (Some(backend), Outcome::Ongoing) => open.incident.backend == backend,
            (Some(backend), _) => open.incident.backend == backend && !open.is_first_sight,
            (None, outcome) => outcome == Outcome::Ongoing && open.closes.is_none(),
        };
        if let Some(open) = self.open.iter_mut().rev().find(takes) {
            open.incident.counts += effect.into();
            return true;
        }
        let Some(backend) = backend else { return false };
        self.forget_early(now);
        let mut fresh = self.early.iter_mut().rev().take_while(|(at, ..)| now - *at < MARGIN / 8);
        match fresh.find(|(_, address, _)| address == backend) {
            Some((.., counts)) => *counts += effect.into(),
            None => self.early.push_back((now, backend.to_owned(), effect.into())),
        }
        false
    }

    /// When [`Self::close`] next has something to do.
    pub fn next_close(&self) -> Option<Instant> {
        self.open.iter().filter_map(|open| open.closes).min()
    }

    /// Makes final, and returns, the incidents that are due by then.
    pub fn close(&mut self, due: Instant) -> Vec<Incident> {
        let closing = self.open.extract_if(.., |open| open.closes.is_some_and(|at| at <= due));
        let mut closed = Vec::from_iter(closing.filter(Open::is_listed).map(|open| open.incident));
        for incident in &mut closed {
            if incident.outcome == Outcome::Ongoing {
                incident.outcome = Outcome::Unknown;
            }
        }
        self.closed.keep(&closed);
        closed
    }

    /// Oldest first.
    pub fn incidents(&self) -> Vec<Incident> {
        let open = self.open.iter().filter(|open| open.is_listed()).map(|open| &open.incident);
        let mut all = self.closed.all();
        all.extend(open.cloned());
        all.sort_by_key(|incident| incident.began);
        all
    }

    fn ongoing(&mut self, backend: &str) -> Option<&mut Open> {
        let mut all = self.open.iter_mut();
        all.find(|open| {
            open.incident.backend == backend && open.incident.outcome == Outcome::Ongoing
        })
    }

    fn begin(&mut self, transition: &Transition<'_>, is_first_sight: bool, now: Now) {
        let mut incident = Incident {
            backend: transition.backend.to_owned(),
            began: now.1,
            outcome: Outcome::Ongoing,
            cause: transition.cause.to_owned(),
            why: shortened(transition.why),
            drained: transition.is_drained,
            ..Incident::default()
        };
        self.forget_early(now.0);
        self.early.retain(|(_, backend, counts)| {
            let is_own = backend == transition.backend;
            if is_own {
                incident.counts += *counts;
            }
            !is_own
        });
        let mut open = Open { incident, reference: now, closes: None, is_first_sight };
        open.enter(transition, now);
        self.open.push(open);
    }

    fn forget_early(&mut self, now: Instant) {
        self.early.retain(|(at, ..)| now - *at <= MARGIN);
    }
}

impl Open {
    fn is_listed(&self) -> bool {
        !self.is_first_sight || self.incident.counts.were_noticed()
    }

    fn time(&self, now: Now) -> Time {
        Time(self.reference.1.0 + (now.0 - self.reference.0))
    }

    fn enter(&mut self, transition: &Transition<'_>, now: Now) {
        let (at, state, states) = (self.time(now), transition.to.name(), &mut self.incident.states);
        if states.len() < MAX_STATES && states.last().is_none_or(|last| last.state != state) {
            states.push(Change { at, state: state.to_owned(), why: shortened(transition.why) });
        }
    }

    fn end(&mut self, outcome: Outcome, now: Now) {
        let (ended, incident) = (self.time(now), &mut self.incident);
        let length = ended.0.duration_since(incident.began.0).unwrap_or_default();
        (incident.outcome, incident.ended) = (outcome, Some(ended));
        incident.seconds = Some(length.as_millis() as f64 / 1000.0);
        self.closes = Some(now.0 + MARGIN);
    }
}

impl From<Effect> for Counts {
    fn from(effect: Effect) -> Self {
        let mut counts = Self::default();
        *match effect {
            Effect::RequestRetried => &mut counts.requests_retried,
            Effect::RequestFailed => &mut counts.requests_failed,
            Effect::UnknownOutcome => &mut counts.requests_unknown_outcome,
            Effect::WatchMoved => &mut counts.watches_moved,
            Effect::WatchEnded => &mut counts.watches_ended,
            Effect::ConnectionBroken => &mut counts.connections_broken,
        } = 1;
        counts
    }
}

fn shortened(why: &str) -> String {
    format!("{why:.200}")
}

/// As long as an informer's watch may take to move.
pub const MARGIN: Duration = Duration::from_secs(2);
/// Discovery may have to find the backend again.
const RESUME_WAIT: Duration = Duration::from_secs(60);
const MAX_STATES: usize = 6;

#[cfg(test)]
mod tests {
    use super::*;

    /// A record with a clock, in which the backends `a` and `b` have long been ready.
    struct Timeline(IncidentRecord, Now);

    impl Timeline {
        fn new() -> Self {
            let mut timeline = Self::resuming(Vec::new());
            for backend in ["a", "b"] {
                timeline.0.on_added(backend, timeline.1);
                timeline.enter(backend, State::Ready);
            }
            timeline.pass(60_000);
            timeline
        }

        fn resuming(saved: Vec<Incident>) -> Self {
            let now = Now(Instant::now(), Time::default());
            Self(IncidentRecord::resume(saved, now), now)
        }

        /// The wall clock stands still, as if someone kept setting it.
        fn pass(&mut self, ms: u64) -> Vec<Incident> {
            self.1.0 += Duration::from_millis(ms);
            self.0.close(self.1.0)
        }

        fn enter(&mut self, backend: &str, to: State) {
            let (cause, why) = ("refused", to.name());
            self.0
                .on_transition(&Transition { backend, to, cause, why, is_drained: false }, self.1);
        }

        fn fail(&mut self, backend: Option<&str>) {
            self.0.count(backend, Effect::RequestFailed, self.1.0);
        }

        fn failures(&self) -> Vec<u64> {
            self.0.incidents().iter().map(|it| it.counts.requests_failed).collect()
        }
    }

    #[test]
    fn an_incident_lasts_from_ready_to_ready_and_takes_what_happens_within_the_margin() {
        let mut time = Timeline::new();
        for (backend, ms) in [("a", 1000), ("b", 500), ("a", 0), ("a", 1500)] {
            time.fail(Some(backend));
            time.pass(ms);
        }
        for state in [State::Suspect, State::Down, State::Starting, State::Ready] {
            time.enter("a", state);
            assert_eq!(time.pass(1500), []);
        }
        time.fail(Some("a"));
        let [closed] = &time.pass(500)[..] else { panic!() };
        time.fail(Some("a"));

        assert_eq!(time.0.incidents(), std::slice::from_ref(closed));
        assert_eq!((closed.counts.requests_failed, closed.seconds), (3, Some(4.5)));
        assert_eq!((&*closed.why, closed.states.len()), ("suspect", 3));
        assert_eq!(closed.outcome, Outcome::Recovered);
    }

    #[test]
    fn an_effect_is_counted_once_when_incidents_overlap() {
        let mut time = Timeline::new();
        time.fail(None);
        time.enter("a", State::Down);
        time.enter("b", State::Down);
        time.fail(None);
        time.enter("b", State::Ready);
        time.enter("b", State::Suspect);
        time.fail(Some("b"));
        time.fail(Some("b"));
        assert_eq!(time.failures(), [0, 1, 2]);
    }

    #[test]
    fn a_backend_that_was_never_ready_is_listed_only_if_a_client_failed() {
        let mut time = Timeline::resuming(Vec::new());
        time.0.on_added("a", time.1);
        time.enter("a", State::Down);
        assert_eq!(time.failures(), [0; 0]);
        time.fail(None);
        time.enter("a", State::Ready);
        time.fail(Some("a"));
        assert_eq!(time.failures(), [1]);
    }

    #[test]
    fn an_incident_goes_on_after_a_restart_if_its_backend_is_still_there() {
        let mut time = Timeline::new();
        time.enter("a", State::Down);
        time.enter("b", State::Down);
        time.fail(Some("a"));

        let mut time = Timeline::resuming(time.0.incidents());
        time.0.on_added("a", time.1);
        time.enter("a", State::Down);
        time.fail(None);
        let [lost] = &time.pass(100_000)[..] else { panic!() };
        assert_eq!((&*lost.backend, lost.outcome, lost.ended), ("b", Outcome::Unknown, None));
        time.0.on_removed("a", time.1);
        let [own] = &time.pass(2000)[..] else { panic!() };
        assert_eq!((own.outcome, own.counts.requests_failed), (Outcome::Removed, 2));
        assert!(own.interrupted && own.seconds >= Some(100.0) && own.states.len() == 1);
    }

    #[test]
    fn the_record_is_bounded_and_harmless_incidents_go_first() {
        let mut time = Timeline::new();
        for round in 0..MAX_KEPT + 10 {
            time.enter("a", State::Suspect);
            if round == 0 {
                time.fail(Some("a"));
            }
            time.enter("a", State::Ready);
            for _ in 0..100 {
                time.fail(Some("b"));
                time.pass(30);
            }
        }
        assert_eq!((time.failures().len(), time.failures()[0]), (MAX_KEPT, 1));
        assert!(time.0.open.is_empty() && time.0.early.len() <= 9);
    }
}
