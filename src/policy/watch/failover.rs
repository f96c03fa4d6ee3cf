//! The search for a backend that will continue a watch from exactly where it stands.
//!
//! The old stream, if it is still open, is read meanwhile. When the search fails, an informer's
//! watch ends, since its leader must not keep a lease while its caches stand still. Any other watch
//! stays where it is, since its client may have no way to recover.

use std::time::Duration;

use tokio::time::Instant;

use super::{Action, CandidateNews, EndCause};
use crate::kube::watch::WatchOptions;
use crate::policy::fleet::balance::Constraints;
use crate::policy::fleet::{EvictionLevel, Fleet, TICK};
use crate::policy::ids::{BackendId, BackendSet};

/// One search, from the first sign of trouble until the watch has moved or ended.
#[derive(Debug)]
pub struct Failover {
    step: Step,
    time_limit: Duration,
    deadline: Instant,
    /// How much earlier the deadline may yet become, for waiting in a long queue.
    margin: Duration,
    /// The backends whose cache is cold, or that shed load. They are worth asking again.
    busy: BackendSet,
}

/// How far a search has come.
#[derive(Clone, Copy, Debug)]
enum Step {
    Paused {
        until: Instant,
    },
    /// An informer could not move, and keeps its old stream for as long as it may.
    Staying,
    /// No backend takes any work.
    Outage,
    Queued {
        since: Instant,
    },
    HasTurn {
        waited: Duration,
    },
    Opening(WatchOptions),
    /// A cursor that is too old gets a 200 first, and the 410 as an event just after.
    Probation {
        backend: BackendId,
        options: WatchOptions,
        until: Instant,
    },
    Failed(EndCause),
}

/// What a search needs to know of its watch and of the fleet.
pub struct Situation<'a> {
    pub fleet: &'a Fleet,
    pub constraints: &'a Constraints,
    /// The one that the watch is leaving.
    pub backend: BackendId,
    /// What is asked of the old stream; `None` once that has ended.
    pub eviction: Option<EvictionLevel>,
    pub is_informer: bool,
    /// What would continue the watch now.
    pub options: Option<WatchOptions>,
    pub now: Instant,
}

/// Where a search stands.
pub enum Outcome {
    Continue(Action),
    Accepted(BackendId, WatchOptions),
    Failed(EndCause),
}

impl Situation<'_> {
    /// Only a hang makes the wait count. Watches that end in the queue all come back at once, which
    /// makes the other backends lag. If lagging or a restart ended them too, that would feed itself.
    fn cannot_wait_for_turn(&self) -> bool {
        let routing = self.fleet.routing(self.backend);
        self.is_informer && self.eviction.is_some() && (routing.hung || routing.gone)
    }
}

impl Failover {
    /// `holds_error` is true if the client is waiting for an ERROR that we keep back.
    pub fn begin(situation: &Situation<'_>, holds_error: bool, jitter: f32) -> Self {
        let Situation { fleet, backend, eviction, is_informer, now, .. } = *situation;
        let spread = eviction.map_or(Duration::ZERO, |_| fleet.drain_delay(backend));
        let until = now + spread.mul_f32(jitter);
        let time_limit = if is_informer || holds_error { INFORMER_TIME_LIMIT } else { TIME_LIMIT };
        let (step, busy) = (Step::Paused { until }, BackendSet::default());
        Self { step, time_limit, deadline: until + time_limit, margin: QUEUE_MARGIN, busy }
    }

    pub fn is_opening(&self) -> bool {
        matches!(self.step, Step::Opening(_) | Step::Probation { .. })
    }

    /// The old stream has ended, so there is nothing left to wait for.
    pub fn hurry(&mut self, now: Instant) {
        if let Step::Paused { until } = &mut self.step {
            *until = now;
        }
    }

    /// The candidate no longer fits, because of what the old stream delivered meanwhile.
    pub fn retry(&mut self, now: Instant) -> Action {
        self.step = Step::Paused { until: now };
        Action::Cancel
    }

    pub fn on_candidate(&mut self, news: CandidateNews, refused: &mut BackendSet, now: Instant) {
        let mut decline = |backend, code| {
            match code {
                429 | 500.. => self.busy.insert(backend),
                _ => refused.insert(backend),
            }
            Step::Paused { until: now }
        };
        self.step = match (self.step, news) {
            (Step::Queued { since }, CandidateNews::Turn) => Step::HasTurn { waited: now - since },
            (_, CandidateNews::Unauthenticated) => Step::Failed(EndCause::Unauthenticated),
            (_, CandidateNews::Declined(backend, status)) => decline(backend, status.as_u16()),
            (Step::Opening(options), CandidateNews::Opened(backend)) => {
                Step::Probation { backend, options, until: now + PROBATION }
            }
            (Step::Probation { backend, .. }, CandidateNews::Error { code }) => {
                decline(backend, code)
            }
            (Step::Probation { backend, options, .. }, CandidateNews::Event) => {
                Step::Probation { backend, options, until: now }
            }
            _ => Step::Paused { until: self.deadline.min(now + PAUSE) },
        };
    }

    pub fn poll(&mut self, situation: &Situation<'_>, refused: &mut BackendSet) -> Outcome {
        let Situation { eviction, now, .. } = *situation;
        let wait = |until| Outcome::Continue(Action::Wait(until));
        let searched = match self.step {
            Step::Probation { until, .. } if now < until => return wait(Some(until)),
            Step::Probation { backend, options, .. } => return Outcome::Accepted(backend, options),
            Step::Opening(_) if now < self.deadline => return wait(Some(self.deadline)),
            Step::Opening(_) => Err(EndCause::Busy),
            Step::Failed(cause) => Err(cause),
            Step::Queued { since } => {
                // A last try that begins within the margin may find that there is no queue.
                let early = self.deadline - self.margin;
                let until = if since < early { early } else { self.deadline };
                return match () {
                    () if situation.is_informer && now < until => wait(Some(until)),
                    () if situation.cannot_wait_for_turn() => Outcome::Failed(EndCause::Busy),
                    () => wait(None),
                };
            }
            Step::Paused { until } if now < until => return wait(Some(until)),
            Step::Paused { .. } if eviction == Some(EvictionLevel::Avoid) => return wait(None),
            Step::Staying if eviction.is_some_and(|eviction| eviction < EvictionLevel::End) => {
                return wait(None);
            }
            Step::Staying => {
                *refused = BackendSet::default();
                self.search(situation, *refused)
            }
            Step::Outage => {
                (self.deadline, self.margin) = (now + self.time_limit, QUEUE_MARGIN);
                self.search(situation, *refused)
            }
            // A long wait means a long queue, whose end would delay this watch's.
            Step::HasTurn { waited } if situation.cannot_wait_for_turn() => {
                let earlier = waited.min(self.margin);
                (self.deadline, self.margin) = (self.deadline - earlier, self.margin - earlier);
                self.search(situation, *refused)
            }
            Step::HasTurn { waited } => {
                self.deadline += waited;
                self.search(situation, *refused)
            }
            Step::Paused { .. } => self.search(situation, *refused),
        };
        match (searched, eviction) {
            (Ok(action), _) => return Outcome::Continue(action),
            (Err(_), Some(_)) if !situation.is_informer => {
                let until = now + RETRY_INTERVAL;
                (self.step, self.deadline) = (Step::Paused { until }, until + self.time_limit);
                (self.busy, *refused) = Default::default();
            }
            (Err(_), Some(eviction)) if eviction < EvictionLevel::End => self.step = Step::Staying,
            (Err(cause), _) => return Outcome::Failed(cause),
        }
        Outcome::Continue(Action::Cancel)
    }

    fn search(
        &mut self,
        situation: &Situation<'_>,
        refused: BackendSet,
    ) -> Result<Action, EndCause> {
        let Situation { fleet, constraints, backend, now, .. } = *situation;
        let options = situation.options.ok_or(EndCause::Unresumable)?;
        if fleet.pick(constraints).is_none() {
            let left = fleet.outage_left(constraints);
            return match std::mem::replace(&mut self.step, Step::Outage) {
                _ if left < TICK => Err(EndCause::NoBackend),
                Step::Outage => Ok(Action::Wait(Some(now + left))),
                _ => Ok(Action::Cancel),
            };
        }

        let without =
            |more| Constraints { excluded: constraints.excluded.union(more), ..*constraints };
        let declined = refused.union(self.busy);
        let excluded = if declined.is_empty() {
            declined
        } else {
            declined.union(fleet.avoided_by(constraints))
        };
        if fleet.pick(&without(excluded)).is_none() {
            let cause = if self.busy.is_empty() { EndCause::Refused } else { EndCause::Busy };
            // A suspect may be the only one old enough. The one that it is leaving has had its time.
            let others = without(declined.union(BackendSet::from_iter([backend])));
            let has_hope = cause == EndCause::Busy || fleet.has_suspect_for(&others);
            if !has_hope || now + PAUSE >= self.deadline {
                return Err(cause);
            }
            (self.step, self.busy) = (Step::Paused { until: now + PAUSE }, BackendSet::default());
            return Ok(Action::Cancel);
        }

        let action;
        (self.step, action) = match self.step {
            _ if now >= self.deadline => return Err(EndCause::Busy),
            Step::HasTurn { .. } => (Step::Opening(options), Action::Open { options, excluded }),
            _ => (Step::Queued { since: now }, Action::Queue),
        };
        Ok(action)
    }
}

/// With the probation, this stays within the 2 s for which an informer's cache may stand still.
const INFORMER_TIME_LIMIT: Duration = Duration::from_millis(1850);
/// Ending thousands of watches takes time too, the more so since their clients come straight back.
const QUEUE_MARGIN: Duration = Duration::from_millis(500);
const TIME_LIMIT: Duration = Duration::from_secs(5);
const PROBATION: Duration = Duration::from_millis(100);
/// The time between two rounds of asking the backends.
const PAUSE: Duration = Duration::from_millis(300);
/// The time between two searches, for a watch that stays on a sick backend.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
