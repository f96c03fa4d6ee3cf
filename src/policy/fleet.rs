//! All the backends together: takes observations and ticks, compares the backends with each other,
//! and says what to probe and what established work must do.

pub mod balance;
mod routing;
mod schedule;

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

pub use self::routing::{EvictionLevel, RoutingState};
use super::health::stalls::Kind;
use super::health::traffic::Traffic;
use super::health::{Health, State, Trust, Unreachable};
use super::ids::{BackendId, BackendSet};
use super::settings::Settings;
use crate::kube::readyz::Readyz;
use crate::kube::version::Minor;

/// How often [`Fleet::tick`] is to be called, unless [`Fleet::next_tick`] says that it can wait.
pub const TICK: Duration = Duration::from_millis(50);

/// Something that was seen of one backend: the fleet's input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Observation {
    /// The end of an [`Output::Probe`]; `None` if no answer came.
    Probed(Option<Readyz>),
    /// The end of an [`Output::Canary`].
    Canary {
        answered: bool,
    },
    Connected {
        round_trip: Duration,
    },
    Unreachable(Unreachable),
    /// The connection that probes use was closed under us.
    ProbeConnectionLost,
    /// Any other connection broke.
    Reset,
    SaidStopping,
    SaidStarting,
    Version(Option<Minor>),
    /// The result of checking the backend in that incarnation.
    Trust {
        trust: Trust,
        incarnation: u32,
    },
    Local(bool),
    Fallback(bool),
    Drained(bool),
}

/// What the fleet asks its driver to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    Probe(BackendId),
    Canary(BackendId),
    /// A removed backend has finished its work, and is no longer among [`Fleet::ids`].
    Left(BackendId),
    /// Something changed that waiting or established work may have to act on.
    Changed,
}

/// The health of all backends, from which every routing decision is made.
#[derive(Clone, Debug)]
pub struct Fleet {
    settings: Settings,
    /// By slot. One that has left stays, gone, so that an old id still finds an answer.
    members: Vec<Member>,
    present: BackendSet,
    epoch: u32,
    /// Rises while no backend serves.
    outages: u32,
    local: Option<BackendId>,
    /// The local backend's last known version, which outlives its restart.
    local_version: Option<Minor>,
    /// Stands still while the proxy does not run, so that no backend is blamed for that time.
    now: Instant,
    real_now: Instant,
    /// By the real clock.
    last_tick: Instant,
    rests_until: Option<Instant>,
    stalled_at: Option<Instant>,
    outputs: VecDeque<Output>,
    rng: fastrand::Rng,
}

/// One backend in the fleet.
#[derive(Clone, Debug)]
struct Member {
    pub health: Health,
    pub routing: RoutingState,
    /// When it last became usable or unusable.
    pub usability_changed: Instant,
    is_local: bool,
    /// Its place in the operator's list.
    position: usize,
    /// The last incarnation in which it was healthy.
    healthy_incarnation: u32,
    avoided_since: Option<Instant>,
    pub probe_wanted: bool,
    /// Stretches the time between probes. It never shortens it: an apiserver that is asked twice
    /// in a second answers from a stored result.
    pub jitter: f32,
}

impl Fleet {
    pub fn new(settings: Settings, seed: u64, now: Instant) -> Self {
        Self {
            settings,
            members: Vec::new(),
            present: BackendSet::default(),
            epoch: 0,
            outages: 0,
            local: None,
            local_version: None,
            now,
            real_now: now,
            last_tick: now,
            rests_until: None,
            stalled_at: None,
            outputs: VecDeque::new(),
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn configure(&mut self, settings: Settings) {
        (self.settings, self.rests_until) = (settings, None);
        self.outputs.push_back(Output::Changed);
    }

    /// Puts a new backend in a slot that is free, and no further than one past the last in use.
    pub fn admit(&mut self, id: BackendId) {
        let member = Member {
            health: Health::new(self.now),
            routing: RoutingState { gone: true, ..RoutingState::default() },
            usability_changed: self.now,
            is_local: false,
            position: id.index(),
            healthy_incarnation: 0,
            avoided_since: None,
            probe_wanted: true,
            jitter: 1.0,
        };
        match self.members.get_mut(id.index()) {
            Some(slot) => *slot = member,
            None => self.members.push(member),
        }
        self.present.insert(id);
    }

    /// Says which backends are wanted, in the operator's order. The others drain, and then leave.
    pub fn arrange(&mut self, wanted: &[BackendId]) {
        for id in self.ids() {
            let (member, position) =
                (&mut self.members[id.index()], wanted.iter().position(|&other| other == id));
            member.health.removed = position.is_none();
            member.position = position.unwrap_or(usize::MAX);
        }
        self.catch_up();
        self.review();
    }

    pub fn ids(&self) -> impl Iterator<Item = BackendId> + Clone + use<> {
        let present = self.present;
        BackendId::all(self.members.len()).filter(move |&id| present.contains(id))
    }

    pub fn contains(&self, id: BackendId) -> bool {
        self.present.contains(id)
    }

    pub fn local(&self) -> Option<BackendId> {
        self.local
    }

    pub fn health(&self, id: BackendId) -> &Health {
        &self.members[id.index()].health
    }

    pub fn traffic(&self, id: BackendId) -> &Traffic {
        &self.health(id).traffic
    }

    pub fn routing(&self, id: BackendId) -> &RoutingState {
        &self.members[id.index()].routing
    }

    /// Whether it may be another process, of another version, than when it last passed a probe.
    pub fn may_have_restarted(&self, id: BackendId) -> bool {
        let readiness = &self.health(id).readiness;
        !readiness.started || !readiness.confirmed
    }

    /// Whether the backend as a whole has gone quiet, as opposed to one connection to it.
    pub fn is_silent(&self, id: BackendId) -> bool {
        let Traffic { heard, served, .. } = self.traffic(id);
        self.health(id).hang.is_silent(TICK, self.now) && !heard.is_set() && !served.is_set()
    }

    /// Rises whenever a backend that has started anew becomes healthy.
    pub fn epoch(&self) -> u32 {
        self.epoch
    }

    /// Changes with the epoch and with each outage, during which it is `None`.
    pub fn serving_epoch(&self) -> Option<u32> {
        self.any_serves().then_some(self.epoch.wrapping_add(self.outages))
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    pub fn tick(&mut self, now: Instant) {
        self.advance(now);
        self.last_tick = now;
        for Member { health, .. } in &mut self.members {
            health.hang.tick(&health.traffic, self.now);
        }
        self.review();
    }

    /// False for the usual successful dial, which every `tcp` connection reports.
    pub fn is_news(&self, id: BackendId, observation: &Observation) -> bool {
        let Observation::Connected { round_trip } = observation else { return true };
        let Health { readiness, hang, .. } = self.health(id);
        !readiness.confirmed || hang.round_trip.is_zero() || *round_trip < hang.round_trip
    }

    pub fn observe(&mut self, id: BackendId, observation: Observation, now: Instant) {
        self.advance(now);
        let now = self.now;
        let just_stalled = self.stalled_at.is_some_and(|at| now - at < Duration::from_secs(1));
        let member = &mut self.members[id.index()];
        let health = &mut member.health;
        // A client's connection that has outlived the probe's shows that the process is the same.
        if !health.readiness.confirmed && health.traffic.connections.get() == 0 {
            health.readiness.may_have_restarted();
        }
        match observation {
            Observation::Probed(answer) => {
                health.hang.probe_ended(answer.as_ref(), now);
                if let Some(answer) = answer {
                    health.readiness.probed(answer, now);
                }
            }
            Observation::Canary { answered } => {
                health.hang.canary_ended(answered, self.settings.patience, now);
            }
            Observation::Connected { round_trip } => {
                // The least: a sample also holds whatever time we took to look at the socket.
                let known = &mut health.hang.round_trip;
                *known = if known.is_zero() { round_trip } else { round_trip.min(*known) };
            }
            Observation::Unreachable(Unreachable::TimedOut) if just_stalled => {}
            Observation::Unreachable(how) => {
                if how == Unreachable::Refused {
                    health.hang.heard();
                }
                member.probe_wanted |= health.is_healthy();
                health.readiness.unreachable(how);
            }
            Observation::ProbeConnectionLost => {
                member.probe_wanted = true;
                health.readiness.confirmed = false;
            }
            Observation::Reset => member.probe_wanted = true,
            Observation::SaidStopping => health.readiness.said_stopping(),
            Observation::SaidStarting => health.readiness.said_starting(),
            Observation::Version(version) if version != health.version => {
                health.version = version;
                self.outputs.push_back(Output::Changed);
            }
            Observation::Trust { trust, incarnation }
                if incarnation == health.readiness.incarnation && trust != health.trust =>
            {
                health.trust = trust;
                self.outputs.push_back(Output::Changed);
            }
            Observation::Version(_) | Observation::Trust { .. } => {}
            Observation::Fallback(is_fallback) => health.is_fallback = is_fallback,
            Observation::Drained(is_drained) => health.is_drained = is_drained,
            Observation::Local(is_local) => member.is_local = is_local,
        }
        self.review();
    }

    /// One that is only suspect counts, since the rush after a crash can make all of them so.
    fn any_serves(&self) -> bool {
        let serves = |health: &Health| health.is_healthy() || health.state == State::Suspect;
        self.ids().any(|id| serves(self.health(id)))
    }

    fn catch_up(&mut self) {
        for Member { health, .. } in &mut self.members {
            health.hang.catch_up(&health.traffic);
        }
    }

    fn advance(&mut self, real_now: Instant) {
        self.catch_up();
        let elapsed = real_now.saturating_duration_since(self.real_now);
        self.real_now += elapsed;
        let rest = self.rests_until.map_or(Duration::ZERO, |until| until - self.now);
        self.now += elapsed.min(rest + TICK * 2);
        if elapsed > rest + TICK * 10 {
            self.stalled_at = Some(self.now);
            // None is blamed for that time, but none is known to have run in it either.
            for Member { health, .. } in &mut self.members {
                health.hang.stalls.record(Kind::Silence, self.now, elapsed - rest, self.now);
            }
        }
    }

    fn review(&mut self) {
        self.ids().for_each(|id| self.release(id));
        let member = |id: &BackendId| &self.members[id.index()];
        let own = self.ids().filter(|id| member(id).is_local && !member(id).health.removed);
        self.local = own.min_by_key(|id| member(id).position);
        self.local_version =
            self.local.and_then(|id| self.health(id).version.or(self.local_version));
        self.ids().for_each(|id| self.compare(id));
        self.ids().for_each(|id| self.update_state(id));
        self.ids().for_each(|id| self.update_routing(id));
        self.outages = self.outages.wrapping_add(u32::from(!self.any_serves()));
        self.schedule();
    }

    fn release(&mut self, id: BackendId) {
        let member = &mut self.members[id.index()];
        // Another thread may have picked it just before it was removed.
        let is_unused = !member.routing.takes_work()
            && self.now - member.usability_changed >= TICK
            && member.health.traffic.active.get() == 0;
        if member.health.removed && is_unused {
            member.routing = RoutingState {
                eviction: EvictionLevel::End,
                close_connections: true,
                gone: true,
                ..RoutingState::default()
            };
            self.present.remove(id);
            self.outputs.extend([Output::Left(id), Output::Changed]);
        }
    }

    fn others(&self, id: BackendId) -> impl Iterator<Item = &Health> {
        self.ids().filter(move |&other| other != id).map(|other| self.health(other))
    }

    fn compare(&mut self, id: BackendId) {
        let (now, Settings { patience, down_after, .. }) = (self.now, &self.settings);
        let health = self.health(id);
        let hang = &health.hang;
        let peers = || self.others(id).filter(|other| other.rank().is_some());
        let lags = peers().any(|other| {
            !other.hang.lagging
                && (hang.lags_behind(&other.hang, *patience, now)
                    || hang.is_stuck_while_peer_ok(&other.hang, now))
        });
        let silent = !health.is_gone()
            && (hang.is_silent(SILENT_ALONE.max(*down_after), now)
                || peers().any(|other| {
                    hang.is_silent_while_peer_ok(&other.hang, *down_after, now)
                        && hang.is_worse_than(&other.hang, now)
                }));

        let health = &mut self.members[id.index()].health;
        health.hang.lagging |= lags;
        if silent {
            health.readiness.unreachable(Unreachable::Silent);
        }
    }

    fn update_state(&mut self, id: BackendId) {
        let alone = self.others(id).all(|other| other.state != State::Ready);
        let health = &mut self.members[id.index()].health;
        let from = health.state;
        health.review(alone, &self.settings, self.now);
        if from == State::Ready && health.state == State::Degraded {
            // The cause is often one that they all share.
            self.members.iter_mut().for_each(|member| member.probe_wanted = true);
        }
    }
}

/// With nobody to compare it with, we wait almost as long as client-go would.
const SILENT_ALONE: Duration = Duration::from_secs(30);
