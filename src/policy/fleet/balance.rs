//! Which backend a piece of work goes to.

use std::time::Duration;

use super::{EvictionLevel, Fleet};
use crate::kube::version::Minor;
use crate::policy::health::{Rank, State, Trust};
use crate::policy::ids::{BackendId, BackendSet};
use crate::policy::settings::Skew;

/// What a request or a connection requires and prefers of its backend.
#[derive(Clone, Copy, Debug, Default)]
pub struct Constraints {
    /// Where the client's last request went. It stays there, since caches differ between backends.
    pub current: Option<BackendId>,
    pub floor: VersionFloor,
    /// The request needs the backend to accept our front-proxy identity.
    pub certificate: bool,
    pub excluded: BackendSet,
    /// Used only when no other backend is healthy.
    pub avoided: BackendSet,
    /// Breaks ties, differently for each client.
    pub tie_breaker: usize,
}

/// The oldest apiserver that a client may reach.
#[derive(Clone, Copy, Debug, Default)]
pub enum VersionFloor {
    #[default]
    None,
    Component(Minor),
    /// We cannot see who the client is, so it is taken to be as new as this node's apiserver.
    Node,
}

impl Constraints {
    /// For a client of `tcp` mode, of which nothing is known.
    pub fn of_connection() -> Self {
        Self { floor: VersionFloor::Node, ..Self::default() }
    }
}

impl Fleet {
    pub fn pick(&self, constraints: &Constraints) -> Option<BackendId> {
        let candidates = self.ids().filter(|&id| self.admits(id, constraints));
        let ranked = candidates.filter_map(|id| {
            let (health, routing) = (self.health(id), self.routing(id));
            let rank = routing.rank?;
            let (current, local) = (constraints.current == Some(id), self.local == Some(id));
            let healthy = rank <= Rank::Recovering || current && routing.keeps_work;
            let preference = match () {
                () if local && routing.settled => 0,
                () if current => 1,
                () if healthy && health.may_still_stall(self.now) => 5,
                // Even with no load, the local backend has to prove itself before work returns.
                () if local && healthy => 4,
                () if local => 2,
                () => 3,
            };
            let order = (
                !healthy,
                routing.drained,
                self.is_too_old(id, constraints),
                constraints.avoided.contains(id),
                if current && healthy { Rank::Ready } else { rank },
                preference,
                health.traffic.active.get(),
                id.index().wrapping_add(constraints.tie_breaker) % self.members.len(),
            );
            Some((order, id))
        });
        ranked.min_by_key(|&(order, _)| order).map(|(_, id)| id)
    }

    /// Whether a backend may be given this work at all.
    pub fn admits(&self, id: BackendId, constraints: &Constraints) -> bool {
        self.routing(id).takes_work()
            && self.is_eligible(id, constraints)
            && (!constraints.certificate || self.health(id).trust == Trust::Accepted)
    }

    /// What is asked of one client's work: nothing if its new work would go to the same backend.
    pub fn eviction_for(&self, id: BackendId, constraints: &Constraints) -> EvictionLevel {
        let stays = || {
            self.pick(&Constraints { current: Some(id), ..*constraints }) == Some(id)
                && !(self.routing(id).keeps_work && self.is_served_elsewhere(id, constraints))
        };
        match self.routing(id).eviction {
            EvictionLevel::None => EvictionLevel::None,
            _ if stays() => EvictionLevel::None,
            eviction => eviction,
        }
    }

    /// A backend on which a watch would be better placed than on this healthy one.
    pub fn rebalance_target(&self, id: BackendId, constraints: &Constraints) -> Option<BackendId> {
        let target = self.pick(&Constraints { current: None, ..*constraints })?;
        let (ours, theirs) = (self.traffic(id).watches.get(), self.traffic(target).watches.get());
        // The margin keeps watches from going back and forth.
        let is_better = self.local == Some(target) || ours > theirs + theirs / 5 + 1;
        let is_proven =
            self.routing(target).settled && !self.health(target).may_still_stall(self.now);
        (self.local != Some(id) && is_better && is_proven).then_some(target)
    }

    /// One of these backends whose requests call for a second copy. A backend that is draining, or
    /// only drained, still finishes what it has.
    pub fn sick_among(&self, waiting: BackendSet) -> Option<BackendId> {
        self.ids().find(|&id| {
            waiting.contains(id)
                && self.routing(id).eviction > EvictionLevel::None
                && self.health(id).state != State::Draining
                && !self.health(id).is_healthy()
        })
    }

    /// Where to send a second copy of a request that waits on these backends, of which one is `sick`.
    pub fn hedge_target(
        &self,
        sick: BackendId,
        waiting: BackendSet,
        constraints: &Constraints,
    ) -> Option<BackendId> {
        self.pick(constraints).filter(|&id| {
            !waiting.contains(id) && self.eviction_for(sick, constraints) > EvictionLevel::None
        })
    }

    /// What work that is pinned to the local backend excludes.
    pub fn all_but_local(&self) -> BackendSet {
        self.ids().filter(|&id| Some(id) != self.local).collect()
    }

    /// The backends that this client's work is leaving.
    pub fn avoided_by(&self, constraints: &Constraints) -> BackendSet {
        let leaving = |&id: &BackendId| self.eviction_for(id, constraints) > EvictionLevel::None;
        self.ids().filter(|&id| self.routing(id).takes_work()).filter(leaving).collect()
    }

    /// Whether a backend could take this work but for a suspicion, which often passes in a moment:
    /// the rush after a crash is enough to raise one.
    pub fn has_suspect_for(&self, constraints: &Constraints) -> bool {
        self.ids().any(|id| self.health(id).state == State::Suspect && self.admits(id, constraints))
    }

    /// Whether a `tcp` connection is to be closed. Only one that was placed before the node's version
    /// was known can be too new for its backend: one that connected before an upgrade is as old as
    /// it was.
    pub fn must_close_connections(&self, id: BackendId, placed_blindly: bool) -> bool {
        let constraints = &Constraints::of_connection();
        self.routing(id).close_connections
            && self.eviction_for(id, constraints) > EvictionLevel::None
            || placed_blindly && self.forbids(id, constraints)
    }

    /// The time over which work spreads its leaving, so that the other backends do not get it all
    /// at once. Only a backend that still serves well allows any.
    pub fn drain_delay(&self, id: BackendId) -> Duration {
        let health = self.health(id);
        match health.state == State::Draining || health.is_drained && health.is_healthy() {
            true => {
                (Duration::from_millis(2) * health.traffic.active.get()).min(Duration::from_secs(1))
            }
            false => Duration::ZERO,
        }
    }

    /// How long the pauses of a `tcp` connection to a drained backend must be for it to be closed in
    /// one. Nothing can ask its client to leave, and a close is least likely to break a request then.
    /// Ever shorter ones must do, until [`Self::must_close_connections`] accepts none at all.
    pub fn pause_to_close(&self, id: BackendId) -> Option<Duration> {
        let is_leaving = self.routing(id).drained
            && self.eviction_for(id, &Constraints::of_connection()) > EvictionLevel::None;
        let waited = self.now - self.members[id.index()].avoided_since.filter(|_| is_leaving)?;
        let share = waited.div_duration_f32(self.settings.close_draining_after).min(1.0);
        Some(FIRST_PAUSE.mul_f32(LAST_PAUSE.div_duration_f32(FIRST_PAUSE).powf(share)))
    }

    /// For how much longer work that has no backend should wait for one.
    pub fn outage_left(&self, constraints: &Constraints) -> Duration {
        let hoped_for = self.ids().filter(|&id| self.is_eligible(id, constraints));
        let began = hoped_for.map(|id| self.members[id.index()].usability_changed).max();
        began.map_or(Duration::ZERO, |at| self.settings.outage_wait.saturating_sub(self.now - at))
    }

    /// An unknown version is allowed, and so is the local backend: it is where the client would be
    /// without us.
    pub fn is_too_old(&self, id: BackendId, constraints: &Constraints) -> bool {
        let floor = match constraints.floor {
            VersionFloor::None => None,
            VersionFloor::Component(minor) => Some(minor),
            VersionFloor::Node => self.settings.min_version.max(self.local_version),
        };
        self.local != Some(id)
            && self.health(id).version.is_some_and(|version| Some(version) < floor)
    }

    pub fn forbids(&self, id: BackendId, constraints: &Constraints) -> bool {
        self.settings.skew == Skew::Strict && self.is_too_old(id, constraints)
    }

    /// False after a reboot, until the local backend has been seen.
    pub fn knows_node_version(&self) -> bool {
        self.local_version.is_some()
    }

    /// Whether the client's requests already go to a healthy backend. Its watches then have to
    /// follow, however that one's record is, or a leader would keep its lease on stale caches.
    fn is_served_elsewhere(&self, id: BackendId, constraints: &Constraints) -> bool {
        constraints.current.is_some_and(|current| current != id)
            && self.pick(constraints).is_some_and(|other| self.health(other).is_healthy())
    }

    fn is_eligible(&self, id: BackendId, constraints: &Constraints) -> bool {
        let rejects_us = constraints.certificate && self.health(id).trust == Trust::Rejected;
        // A backend that is away may come back newer, or with other flags.
        let away = self.routing(id).rank.is_none();
        !constraints.excluded.contains(id)
            && (away || !rejects_us && !self.forbids(id, constraints))
    }
}

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LAST_PAUSE: Duration = Duration::from_millis(2);
