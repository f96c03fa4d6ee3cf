//! What a backend's health, beside that of the others, means for its new and established work.

use std::time::Duration;

use super::{Fleet, Output};
use crate::policy::health::{Health, Rank, State, Trust};
use crate::policy::ids::BackendId;

/// What is asked of the work established on a backend, in rising order. Work whose client has
/// nowhere better to go stays: see [`Fleet::eviction_for`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum EvictionLevel {
    #[default]
    None,
    /// New work goes elsewhere.
    Avoid,
    /// Watches move.
    Move,
    /// Watches that cannot move end.
    End,
}

/// All that the data path acts on, so that a change to it is [`Output::Changed`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RoutingState {
    pub(in crate::policy) rank: Option<Rank>,
    pub eviction: EvictionLevel,
    /// Its clients stay, since each backend that is better just now has lately stalled as badly.
    pub keeps_work: bool,
    /// Its `tcp` connections are to be closed, which may fail writes that we cannot see.
    pub close_connections: bool,
    /// An operator has drained it, and a backend that is not drained is ready.
    pub drained: bool,
    /// It is stopping, and runs no new request.
    pub closed: bool,
    pub gone: bool,
    /// Its work is leaving, and it has been silent for longer than a busy apiserver is.
    pub hung: bool,
    pub confirmed: bool,
    pub settled: bool,
    pub incarnation: u32,
}

impl RoutingState {
    /// Whether it may get new work at all.
    pub fn takes_work(&self) -> bool {
        self.rank.is_some()
    }
}

impl Fleet {
    pub(super) fn update_routing(&mut self, id: BackendId) {
        let (now, health) = (self.now, self.health(id));
        let rank = health.rank();
        let outranks = |other: &&Health| {
            other.rank().is_some_and(|theirs| rank.is_none_or(|ours| theirs < ours))
        };
        let better = |other: &&Health| outranks(other) && !other.hang.is_in_doubt(now);
        let steadier = |other: &&Health| health.hang.is_worse_than(&other.hang, now);
        let keeps_work = matches!(rank, Some(Rank::Degraded | Rank::Lagging))
            && self.others(id).any(|other| outranks(&other))
            && !self.others(id).filter(outranks).any(|other| steadier(&other));
        let can_relieve =
            |other: &Health| other.state == State::Ready && !other.is_drained && !other.is_fallback;
        let drained = health.is_drained && self.others(id).any(can_relieve);
        let avoided = rank.is_none()
            || drained
            || !health.is_healthy() && self.others(id).any(|other| better(&other));
        let avoided_since = avoided.then(|| self.members[id.index()].avoided_since.unwrap_or(now));
        let eviction = match avoided_since.map(|since| now - since) {
            None => EvictionLevel::None,
            Some(_) if health.is_gone() => EvictionLevel::End,
            Some(period) if period >= END_AFTER => EvictionLevel::End,
            Some(_) if drained || health.state == State::Draining => EvictionLevel::Move,
            Some(period) if period >= MOVE_AFTER => EvictionLevel::Move,
            Some(_) => EvictionLevel::Avoid,
        };
        let outdone = self.others(id).filter(better).filter(steadier).any(|other| {
            let (ours, theirs) = (&health.hang, &other.hang);
            ours.hangs_while_peer_ok(theirs, now)
                || ours.is_stuck_while_peer_ok(theirs, now)
                || ours.fails_while_peer_ok(theirs)
        });
        let is_overdue = |since| now - since >= self.settings.close_draining_after;
        let close_connections = match health.state {
            _ if drained && avoided_since.is_some_and(is_overdue) => true,
            State::Draining => is_overdue(health.since),
            _ => outdone,
        };
        let routing = RoutingState {
            rank,
            eviction,
            keeps_work: keeps_work && !drained,
            drained,
            close_connections: health.is_gone() || avoided && close_connections,
            closed: health.has_closed(),
            gone: health.is_gone(),
            hung: avoided && health.hang.is_silent(MOVE_AFTER, now),
            confirmed: health.readiness.confirmed,
            settled: health.is_settled(&self.settings, now),
            incarnation: health.readiness.incarnation,
        };

        let member = &mut self.members[id.index()];
        member.avoided_since = avoided_since;
        if member.health.is_healthy() && member.healthy_incarnation != routing.incarnation {
            (member.healthy_incarnation, self.epoch) = (routing.incarnation, self.epoch + 1);
        }
        let restarted = routing.incarnation != member.routing.incarnation;
        if restarted {
            // It may have come back with other flags.
            member.health.trust = Trust::Pending;
        }
        if restarted || routing.rank.is_some() != member.routing.rank.is_some() {
            member.usability_changed = now;
        }
        if routing != member.routing {
            member.routing = routing;
            self.outputs.push_back(Output::Changed);
        }
    }
}

/// Long enough for a brief stall to pass, or for a shared fault to show on the others too.
const MOVE_AFTER: Duration = Duration::from_millis(500);
/// A client's watches must not stay behind on a sick backend for 2 s after its requests have left.
const END_AFTER: Duration = Duration::from_millis(1500);
