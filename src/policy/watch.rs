//! Watch failover, as one state machine that both the proxy and the simulation run.
//!
//! The driver reports what happens through the `on_*` methods. After any of them but an ordinary
//! event, and after each change in the fleet, it calls [`Watch::poll`] and carries out the
//! [`Action`]s until it is told to wait.
//!
//! This file follows the stream that is being read. `failover` finds the next one, `cursor` knows
//! where that must start, and `refresh` keeps a quiet cursor recent enough for any backend.
//! `change_log` does that for many cursors at once, and `quiet_spans` hands a cursor on to the
//! client's next watch. `rebalance` moves a watch that need not move.

pub mod change_log;
mod cursor;
mod failover;
pub mod quiet_spans;
mod rebalance;
pub mod refresh;

use std::num::NonZeroU64;
use std::time::Duration;

use tokio::time::Instant;

use self::cursor::Cursor;
use self::failover::{Failover, Outcome, Situation};
use self::rebalance::Rebalance;
use super::fleet::balance::Constraints;
use super::fleet::{EvictionLevel, Fleet};
use super::ids::{BackendId, BackendSet};
use crate::kube::event::Event;
use crate::kube::query;
use crate::kube::watch::{BOOKMARKS, WatchOptions};

/// One client's watch, which may be served by many upstream streams in turn.
#[derive(Debug)]
pub struct Watch {
    cursor: Cursor,
    opened: Instant,
    /// The client's `timeoutSeconds`.
    timeout: Option<u32>,
    stream: Stream,
    failover: Option<Box<Failover>>,
    /// `None` on the local backend, where nearly all watches are.
    rebalance: Option<Box<Rebalance>>,
    /// The backends that have answered the present position with an ERROR event.
    refused: BackendSet,
    held_error: Option<HeldError>,
    /// When a stream last broke off, and how many did so in quick succession.
    breaks: (Instant, u8),
    /// The fleet's epoch when the cursor was last refreshed.
    epoch: u32,
    /// When to refresh a cursor that no bookmarks keep recent, in seconds from `opened`.
    refresh_due: Option<u32>,
}

/// The upstream stream whose events go to the client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stream {
    Unanswered,
    Open {
        backend: BackendId,
        has_spoken: bool,
    },
    Broken(BackendId),
    /// No other is to follow it.
    Finished(Option<EndCause>),
}

/// Where the ERROR event that the driver keeps came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum HeldError {
    /// The client's own stream, so a direct connection would have delivered it.
    Own,
    /// A backend that was asked to take the watch over.
    Candidate,
}

/// What to do with an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handling {
    Deliver,
    Hide,
    /// Close its stream, and keep it for [`Action::End`] in place of any earlier one.
    Hold,
}

/// What the driver must do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Relay events until something happens, or until then.
    Wait(Option<Instant>),
    /// Run a [`refresh::Refresh`] in the background.
    Refresh(refresh::Reason),
    /// Wait for a turn among the watches that move, so that they do not all open at once.
    Queue,
    /// Use the turn to ask any backend but those for a new stream, the candidate. If none is
    /// excluded, the client's requests follow.
    Open { options: WatchOptions, excluded: BackendSet },
    /// Give up the turn, the request or the candidate.
    Cancel,
    /// Read the candidate from now on.
    Switch,
    /// End the client's stream cleanly, after which client-go watches again. After a reset it would
    /// list again. There is a `cause` unless a direct connection would have ended too.
    End { at: Instant, with_held_error: bool, cause: Option<EndCause> },
}

/// What has become of the request for a new stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CandidateNews {
    /// It may be sent now.
    Turn,
    /// It was not sent, because the client is no longer who it was.
    Unauthenticated,
    /// No backend answered it, or the stream ended with no event.
    Unanswered,
    /// It was answered with a 200, in the format of the client's stream.
    Opened(BackendId),
    /// It got any other answer.
    Declined(BackendId, http::StatusCode),
    /// The stream's first event is an ERROR.
    Error { code: u16 },
    /// The stream has begun with something else.
    Event,
}

/// Why a watch could not be continued.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EndCause {
    #[error("it has no exact position to continue from, or no time left")]
    Unresumable,
    #[error("its stream kept breaking")]
    Unstable,
    #[error("no backend is available")]
    NoBackend,
    #[error("the other backends were too busy to take it")]
    Busy,
    #[error("its client's certificate is no longer valid")]
    Unauthenticated,
    #[error("every backend refused it")]
    Refused,
}

impl Watch {
    /// `query` and `accept` are the client's. `expires` is true for Events.
    pub fn new(query: &str, accept: &str, expires: bool, now: Instant) -> Self {
        let seconds = query::value(query, "timeoutSeconds").and_then(|s| s.parse().ok());
        Self {
            cursor: Cursor::new(query, accept, expires),
            opened: now,
            timeout: seconds.filter(|&seconds| seconds > 0),
            stream: Stream::Unanswered,
            failover: None,
            rebalance: None,
            refused: BackendSet::default(),
            held_error: None,
            breaks: (now, 0),
            epoch: 0,
            refresh_due: None,
        }
    }

    /// From here on, the stream is relayed as it is and never resumed.
    pub fn make_unresumable(&mut self) {
        self.cursor.lose();
    }

    pub fn is_unresumable(&self) -> bool {
        self.cursor.is_lost()
    }

    pub fn version(&self) -> Option<NonZeroU64> {
        self.cursor.version()
    }

    /// The last version that its client has seen, and the cursor, if that is further.
    pub fn quiet_span(&self) -> Option<(NonZeroU64, NonZeroU64)> {
        self.cursor.quiet_span()
    }

    /// Where its stream is now.
    pub fn backend(&self) -> Option<BackendId> {
        match self.stream {
            Stream::Open { backend, .. } => Some(backend),
            _ => None,
        }
    }

    /// The same, unless it is looking for another backend. Until that one's work is evicted or some
    /// backend starts, no change in the fleet concerns it.
    pub fn staying_on(&self) -> Option<BackendId> {
        self.backend().filter(|_| self.failover.is_none())
    }

    /// Whether it is trying to move only to even out the load.
    pub fn is_rebalancing(&self) -> bool {
        self.rebalance.as_ref().is_some_and(|rebalance| rebalance.is_under_way())
    }

    /// Its stream has ended too early, and no other has taken its place yet.
    pub fn needs_stream(&self) -> bool {
        matches!(self.stream, Stream::Broken(_))
    }

    /// The query for the first upstream stream.
    pub fn first_query(&self, original: &str) -> String {
        let mut first = original.to_owned();
        if let Some((_, start)) = self.quiet_span() {
            first = query::with(&first, "resourceVersion", start);
        }
        if self.cursor.needs_bookmarks() && !self.cursor.client_wants_bookmarks() {
            first = query::with(&first, BOOKMARKS, true);
        }
        first
    }

    /// The first stream has been answered with a 200.
    pub fn on_open(&mut self, backend: BackendId, now: Instant) {
        self.read_from(backend, self.cursor.needs_bookmarks(), now);
    }

    /// Takes the stream's next event. One that is to be delivered counts as delivered: it must go
    /// to the client before anything else does.
    pub fn on_event(&mut self, event: Event, now: impl FnOnce() -> Instant) -> Handling {
        let Stream::Open { backend, has_spoken } = self.stream else {
            return Handling::Hide;
        };
        self.stream = Stream::Open { backend, has_spoken: true };
        if let Event::Error { code } = event {
            let ours = self.cursor.blames_bookmarks(code, !has_spoken);
            // These are about one backend's cache, and another may serve the watch.
            if matches!(code, 410 | 429 | 500..) && self.cursor.next_start().is_some() {
                self.on_end(false, now());
                self.held_error = Some(if ours { HeldError::Candidate } else { HeldError::Own });
                if !ours {
                    self.refused.insert(backend);
                }
                return Handling::Hold;
            }
        }
        self.made_progress();
        if self.cursor.advance(event) { Handling::Deliver } else { Handling::Hide }
    }

    /// Takes bytes that could not be read as an event, and says whether to deliver them. If not,
    /// the watch ends.
    pub fn on_unparsed(&mut self) -> bool {
        let delivers = self.backend().is_some() && self.cursor.advance_blindly();
        self.held_error = None;
        if !delivers {
            self.stream = Stream::Finished(Some(EndCause::Unresumable));
        }
        delivers
    }

    /// The stream has ended. A `clean` end is the apiserver's timeout if it is about time for that,
    /// and otherwise a shutdown, a reset cache or a reader that was too slow.
    pub fn on_end(&mut self, clean: bool, now: Instant) {
        let Some(backend) = self.backend() else { return };
        let (last, count) = self.breaks;
        self.breaks = (now, if now - last < BREAK_MEMORY { count.saturating_add(1) } else { 1 });
        let due = self.timeout().unwrap_or(MAX_DURATION / 2).saturating_sub(Duration::from_secs(1));
        let is_natural = clean && (now - self.opened >= due || self.cursor.is_lost());
        if is_natural || now - last > ERROR_MEMORY {
            self.held_error = None;
        }
        self.stream = match () {
            () if is_natural => Stream::Finished(None),
            () if self.breaks.1 > MAX_BREAKS => Stream::Finished(Some(EndCause::Unstable)),
            () => Stream::Broken(backend),
        };
        if let Some(failover) = &mut self.failover {
            failover.hurry(now);
        }
    }

    /// The proxy is shutting down.
    pub fn on_stop(&mut self) {
        if self.backend().is_some() {
            self.held_error = None;
        }
        self.stream = Stream::Finished(None);
    }

    /// Says what has become of [`Action::Queue`] or [`Action::Open`]. Returns whether that is an
    /// ERROR to keep, as after [`Handling::Hold`].
    pub fn on_candidate(&mut self, news: CandidateNews, now: Instant) -> bool {
        if let Some(rebalance) = self.rebalance.as_mut().filter(|it| it.is_under_way()) {
            rebalance.on_candidate(news, now);
            return false;
        }
        if let Some(failover) = &mut self.failover {
            failover.on_candidate(news, &mut self.refused, now);
        }
        let holds =
            news == CandidateNews::Error { code: 410 } && self.held_error != Some(HeldError::Own);
        if holds {
            self.held_error = Some(HeldError::Candidate);
        }
        holds
    }

    /// `jitter` gives a number from 0 to 1, which spreads the watches that leave together.
    pub fn poll(
        &mut self,
        fleet: &Fleet,
        constraints: &Constraints,
        jitter: impl FnOnce() -> f32,
        now: Instant,
    ) -> Action {
        let (backend, eviction) = match self.stream {
            Stream::Unanswered => return Action::Wait(None),
            Stream::Finished(cause) => return self.end(cause, now),
            Stream::Open { backend, .. } => {
                (backend, Some(fleet.eviction_for(backend, constraints)))
            }
            Stream::Broken(backend) => (backend, None),
        };
        let is_opening = self.failover.as_ref().is_some_and(|failover| failover.is_opening());
        if eviction == Some(EvictionLevel::None) && !is_opening {
            return match self.failover.take() {
                Some(_) => Action::Cancel,
                None => match self.keep_fresh(fleet, now) {
                    Action::Wait(due) => match self.rebalance(fleet, constraints, jitter, now) {
                        Action::Wait(until) => Action::Wait(due.into_iter().chain(until).min()),
                        action => action,
                    },
                    action => action,
                },
            };
        }
        if let Some(rebalance) = self.rebalance.as_mut().filter(|it| it.is_under_way()) {
            return rebalance.cancel();
        }

        let situation = Situation {
            fleet,
            constraints,
            backend,
            eviction,
            is_informer: self.cursor.client_wants_bookmarks(),
            options: self.next_options(now),
            now,
        };
        let failover = self.failover.get_or_insert_with(|| {
            if eviction.is_some() {
                (self.refused, self.held_error) = (BackendSet::default(), None);
            }
            Box::new(Failover::begin(&situation, self.held_error.is_some(), jitter()))
        });
        match failover.poll(&situation, &mut self.refused) {
            Outcome::Continue(action) => action,
            Outcome::Accepted(backend, options) if self.cursor.continue_from(options.start) => {
                self.read_from(backend, options.bookmarks, now);
                Action::Switch
            }
            Outcome::Accepted(..) => failover.retry(now),
            Outcome::Failed(cause) => self.end(Some(cause), now),
        }
    }

    fn read_from(&mut self, backend: BackendId, has_bookmarks: bool, now: Instant) {
        self.stream = Stream::Open { backend, has_spoken: false };
        (self.failover, self.rebalance, self.epoch) = (None, None, 0);
        self.refresh_due = (!has_bookmarks).then(|| self.next_refresh(now));
    }

    fn made_progress(&mut self) {
        self.held_error = None;
        if self.failover.is_none() {
            self.refused = BackendSet::default();
        }
    }

    fn keep_fresh(&mut self, fleet: &Fleet, now: Instant) -> Action {
        // Events have no cache: any apiserver takes an old cursor, and none sends bookmarks.
        if self.cursor.is_lost() || self.cursor.expires || fleet.ids().count() < 2 {
            return Action::Wait(None);
        }
        if std::mem::replace(&mut self.epoch, fleet.epoch()) != fleet.epoch() {
            return Action::Refresh(refresh::Reason::BackendStarted);
        }
        let due = self.refresh_due.map(|seconds| self.opened + Duration::from_secs(seconds.into()));
        if due.is_some_and(|due| now >= due) {
            self.refresh_due = Some(self.next_refresh(now));
            return Action::Refresh(refresh::Reason::NoBookmarks);
        }
        Action::Wait(due)
    }

    fn rebalance(
        &mut self,
        fleet: &Fleet,
        constraints: &Constraints,
        jitter: impl FnOnce() -> f32,
        now: Instant,
    ) -> Action {
        let may_move = !self.cursor.is_lost() && fleet.local() != self.backend();
        let Some(mut rebalance) =
            self.rebalance.take().or_else(|| may_move.then(|| Rebalance::new().into()))
        else {
            return Action::Wait(None);
        };
        let plan = || {
            let target = fleet.rebalance_target(self.backend()?, constraints)?;
            // Not in a snapshot, which another backend would have to send anew.
            let options = self.version().and(self.next_options(now))?;
            // Its client's next watch goes there anyway, and a move costs an apiserver as much again.
            let returns_by_itself = fleet.local() == Some(target)
                && options.timeout_seconds.is_some_and(|left| left < MIN_SECONDS_LEFT_TO_RETURN);
            let others = fleet.ids().filter(|&id| id != target);
            (!returns_by_itself).then(|| (options, others.collect()))
        };
        let action = match rebalance.poll(plan, jitter, now) {
            Outcome::Continue(action) => action,
            Outcome::Accepted(backend, options) if self.cursor.continue_from(options.start) => {
                self.read_from(backend, options.bookmarks, now);
                return Action::Switch;
            }
            _ => rebalance.cancel(),
        };
        self.rebalance = Some(rebalance);
        action
    }

    fn next_refresh(&self, now: Instant) -> u32 {
        (now - self.opened + REFRESH_INTERVAL).as_secs().try_into().unwrap_or(u32::MAX)
    }

    /// What continues the watch, if anything does so exactly and within the client's deadline.
    fn next_options(&self, now: Instant) -> Option<WatchOptions> {
        let left = self.timeout().unwrap_or(MAX_DURATION).checked_sub(now - self.opened)?;
        // Never 0, which means "no limit".
        let seconds = Some((left + Duration::from_millis(500)).as_secs()).filter(|&s| s > 0)?;
        Some(WatchOptions {
            start: self.cursor.next_start()?,
            timeout_seconds: self.timeout.map(|_| seconds),
            bookmarks: self.cursor.needs_bookmarks(),
        })
    }

    fn timeout(&self) -> Option<Duration> {
        self.timeout.map(|seconds| Duration::from_secs(seconds.into()))
    }

    fn end(&mut self, cause: Option<EndCause>, now: Instant) -> Action {
        self.stream = Stream::Finished(cause);
        // After a clean end, a reflector would ask from the same position for ever.
        let with_held_error = match self.held_error {
            Some(HeldError::Own) => true,
            Some(HeldError::Candidate) => cause == Some(EndCause::Refused),
            None => false,
        };
        let at = if with_held_error { now } else { self.opened + MIN_DURATION };
        Action::End { at, with_held_error, cause }
    }
}

/// An apiserver ends a watch with no timeout after half to all of this, and so has its client
/// authorized again.
const MAX_DURATION: Duration = Duration::from_secs(3600);
/// client-go lists again after a watch that gave it nothing and ended within a second.
const MIN_DURATION: Duration = Duration::from_millis(1100);
/// An informer's watch lasts 5 to 10 minutes, so this spares about half of them the move.
const MIN_SECONDS_LEFT_TO_RETURN: u64 = 240;
const BREAK_MEMORY: Duration = Duration::from_secs(1);
const MAX_BREAKS: u8 = 5;
/// A stream that lasts this long has shown that the ERROR before it is no longer true.
const ERROR_MEMORY: Duration = Duration::from_secs(10);
/// A watch cache keeps at least 75 s of history.
const REFRESH_INTERVAL: Duration = Duration::from_secs(45);

#[cfg(test)]
mod tests;
