//! Tells operators what the fleet thinks: in the log, in metrics, and to the admin listener.

use std::fmt::Write;
use std::sync::Arc;

use arc_swap::ArcSwap;
use metrics::{Counter, Gauge, counter, gauge};

use crate::config::address::BackendAddress;
use crate::policy::fleet::Fleet;
use crate::policy::health::{Health, Rank, State, Trust};

/// Published by the data thread, read by the control thread.
pub type SharedStatus = Arc<ArcSwap<Status>>;

#[derive(Debug, Default)]
pub struct Status {
    pub usable: bool,
    /// A line for each backend.
    pub backends: String,
}

pub struct Report {
    backends: Vec<Entry>,
    status: SharedStatus,
}

struct Entry {
    name: String,
    state: State,
    why: String,
    states: [(State, Gauge, Counter); 6],
    checks: Vec<(String, Gauge)>,
    other_checks: Option<Gauge>,
    local: Gauge,
    version: Gauge,
    accepted: Gauge,
    connections: Gauge,
    active: Gauge,
}

impl Report {
    pub fn new(backends: &[BackendAddress], status: SharedStatus) -> Self {
        Self {
            backends: backends.iter().map(|address| Entry::new(address.to_string())).collect(),
            status,
        }
    }

    pub fn update(&mut self, fleet: &Fleet) {
        let mut changed = false;
        for (id, entry) in fleet.ids().zip(&mut self.backends) {
            let health = fleet.health(id);
            entry.local.set(u8::from(fleet.local() == Some(id)));
            entry.measure(health);
            if (entry.state, &entry.why) != (health.state, &health.why) {
                entry.announce(health);
                changed = true;
            }
        }
        if changed {
            let mut status = Status::default();
            for (id, Entry { name, state, why, .. }) in fleet.ids().zip(&self.backends) {
                status.usable |= fleet.standing(id).rank.is_some();
                let _ = writeln!(status.backends, "{name} {state}: {why}");
            }
            self.status.store(status.into());
        }
    }
}

impl Entry {
    fn new(name: String) -> Self {
        let labelled = |metric| gauge!(metric, "backend" => name.clone());
        let states = State::ALL.map(|state| {
            let labels = [("backend", name.clone()), ("state", state.to_string())];
            (
                state,
                gauge!("apilane_backend_state", &labels),
                counter!("apilane_backend_transitions_total", &labels),
            )
        });
        Self {
            state: State::Starting,
            why: String::new(),
            states,
            checks: Vec::new(),
            other_checks: None,
            local: labelled("apilane_backend_local"),
            version: labelled("apilane_backend_minor_version"),
            accepted: labelled("apilane_backend_front_proxy_accepted"),
            connections: labelled("apilane_backend_connections"),
            active: labelled("apilane_backend_active"),
            name,
        }
    }

    fn measure(&mut self, health: &Health) {
        self.version.set(health.version.map_or(0, |minor| minor.0));
        self.accepted.set(u8::from(health.trust == Trust::Accepted));
        self.connections.set(health.connections);
        self.active.set(health.active);

        let failing = health.failing_checks();
        let register = |check: &str| gauge!("apilane_backend_check_failing", "backend" => self.name.clone(), "check" => check.to_owned());
        let mut overflow = false;
        for check in failing {
            match self.checks.iter().any(|(known, _)| known == check) {
                true => {}
                false if self.checks.len() < MOST_CHECKS => {
                    self.checks.push((check.clone(), register(check)))
                }
                false => overflow = true,
            }
        }
        for (check, gauge) in &self.checks {
            gauge.set(u8::from(failing.contains(check)));
        }
        if overflow || self.other_checks.is_some() {
            self.other_checks.get_or_insert_with(|| register("other")).set(u8::from(overflow));
        }
    }

    fn announce(&mut self, health: &Health) {
        let (backend, from, to, why) =
            (&self.name, self.state.name(), health.state.name(), &health.why);
        match health.rank() {
            Some(Rank::Ready) if from != to => {
                tracing::info!(backend, from, to, why, "backend state changed")
            }
            _ if from != to => tracing::warn!(backend, from, to, why, "backend state changed"),
            // In the other states the reason changes often, and says nothing new.
            Some(Rank::Unjudged | Rank::Degraded) => {
                tracing::warn!(backend, state = to, why, "backend has a new fault")
            }
            _ => {}
        }
        for (state, gauge, transitions) in &self.states {
            gauge.set(u8::from(*state == health.state));
            transitions.increment((*state == health.state && from != to).into());
        }
        (self.state, self.why) = (health.state, health.why.clone());
    }
}

const MOST_CHECKS: usize = 64;
