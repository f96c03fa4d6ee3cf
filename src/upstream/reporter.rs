//! Tells operators what the fleet thinks: each change in the log, and the whole in the status.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::SystemTime;

use tokio::time::Instant;

use super::backend::{Backend, Record};
use super::incidents::IncidentLog;
use crate::lock::lock;
use crate::policy::fleet::Fleet;
use crate::policy::health::{Health, State, Trust};
use crate::policy::ids::BackendId;
use crate::policy::incidents;
use crate::status::{self, Time, Transition};

/// The log of the backends' changes of state, with the latest ones kept for the status.
#[derive(Default)]
pub struct Reporter {
    transitions: VecDeque<Transition>,
}

impl Reporter {
    pub fn transitions(&self) -> Vec<Transition> {
        self.transitions.iter().cloned().collect()
    }

    pub fn report_changes(
        &mut self,
        fleet: &Fleet,
        backends: &[Arc<Backend>],
        incidents: &IncidentLog,
    ) {
        for id in fleet.ids().filter(|&id| !fleet.health(id).is_provisional) {
            let (backend, health) = (&backends[id.index()], fleet.health(id));
            let mut record = lock(&backend.record);
            if record.state != health.state {
                self.report_transition(backend, &mut record, health);
                let transition = incidents::Transition {
                    backend: &backend.address.to_string(),
                    to: health.state,
                    cause: health.cause(),
                    why: &health.why,
                    is_drained: health.is_drained,
                };
                incidents.change(|record, now| record.on_transition(&transition, now));
            } else if record.why == health.why {
                continue;
            // In the other states the reason changes often, and says nothing new.
            } else if health.serves_with_fault() {
                let (backend, state) = (backend.address.to_string(), health.state.name());
                tracing::warn!(backend, state, why = &*health.why, "backend has a new fault");
            }
            record.why = health.why.to_string();
        }
    }

    fn report_transition(&mut self, backend: &Backend, record: &mut Record, health: &Health) {
        let (backend, why) = (backend.address.to_string(), &*health.why);
        let (from, to) = (record.state.name(), health.state.name());
        match health.state == State::Ready && !health.refuses_probes() {
            true => {
                tracing::info!(backend, from, to, why, "backend state changed")
            }
            false => tracing::warn!(backend, from, to, why, "backend state changed"),
        }
        *record.entered.entry(to).or_default() += 1;
        if record.state == State::Ready {
            *record.ejections.entry(health.cause()).or_default() += 1;
        }
        (record.state, record.since) = (health.state, Time::now());

        let transitions = &mut self.transitions;
        if transitions.len() == TRANSITIONS_KEPT {
            transitions.pop_front();
        }
        let earlier = transitions.iter().find(|earlier| *earlier.backend == backend);
        let backend = earlier.map_or_else(|| backend.into(), |earlier| earlier.backend.clone());
        let (at, why) = (record.since, health.why.clone());
        transitions.push_back(Transition { at, backend, from: from.into(), to: to.into(), why });
    }
}

/// `backends` are by slot.
pub fn statuses(
    fleet: &Fleet,
    backends: &[Arc<Backend>],
    is_front_proxy: bool,
) -> Vec<status::Backend> {
    let describe = |id: BackendId| {
        let (health, backend) = (fleet.health(id), &backends[id.index()]);
        let (record, accepted) = (lock(&backend.record), health.trust == Trust::Accepted);
        let owned = |counts: &BTreeMap<&str, u64>| {
            counts.iter().map(|(&name, &count)| (name.to_owned(), count)).collect()
        };
        status::Backend {
            address: backend.address.to_string(),
            source: backend.membership.load().name().to_owned(),
            local: fleet.local() == Some(id),
            state: health.state.to_string(),
            why: health.why.to_string(),
            since: record.since,
            drain: backend.drain.load().map(|(address, end)| status::Drain {
                address: Some(address),
                until: Time(SystemTime::now() + end.saturating_duration_since(Instant::now())),
                in_force: fleet.routing(id).drained,
            }),
            judged: !health.refuses_probes(),
            failing_checks: health.failing_checks().to_vec(),
            version: health.version.map(|version| version.to_string()),
            latency_ms: backend.probe_took.load().map(|took| took.as_micros() as f64 / 1000.0),
            connections: health.traffic.connections.get(),
            active: health.traffic.active.get(),
            watches: health.traffic.watches.get(),
            front_proxy: is_front_proxy.then(|| status::FrontProxy {
                accepted,
                why_not: (!accepted).then(|| backend.front_proxy_error.load().to_string()),
                warnings: backend.ca_warnings.load().to_vec(),
            }),
            entered: owned(&record.entered),
            ejections: owned(&record.ejections),
        }
    };
    fleet.ids().map(describe).collect()
}

const TRANSITIONS_KEPT: usize = 32;
