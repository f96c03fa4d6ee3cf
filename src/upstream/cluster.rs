//! The shell around the pure [`Fleet`]: gives it the time, and carries out what it decides.
//!
//! It lives on the data thread, as probes do. A failure that one request meets therefore steers the
//! very next, and a delay in the proxy holds up requests and the judging of them alike.

use std::cell::{Cell, Ref, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::time::MissedTickBehavior;

use super::report::{Report, SharedStatus};
use crate::config::address::BackendAddress;
use crate::config::{Config, Local};
use crate::kube::front_proxy::{FrontProxy, HeaderNames};
use crate::kube::groups::Groups;
use crate::policy::balance::Need;
use crate::policy::fleet::{Fleet, Observation, Output, TICK, Traffic};
use crate::policy::health::Trust;
use crate::policy::ids::BackendId;

pub struct Cluster {
    fleet: RefCell<Fleet>,
    backends: Vec<Backend>,
    report: RefCell<Report>,
    changed: Notify,
    stopping: Cell<bool>,
    pub(super) local: Local,
    pub(super) dial_timeout: Duration,
    pub front_proxy: RefCell<Rc<FrontProxy>>,
    pub groups: RefCell<Groups>,
    /// Asks for the groups to be read again.
    pub groups_wanted: Notify,
    /// Says that they have been, or could not be.
    pub groups_read: Notify,
}

pub struct Backend {
    pub address: BackendAddress,
    /// Where the last probe connected, and so where traffic goes.
    pub(super) resolved: Cell<Option<SocketAddr>>,
    pub probe_due: Notify,
    pub canary_due: Notify,
    /// Why it gets no certificate traffic, with the remedy.
    pub distrust: RefCell<String>,
}

impl Cluster {
    pub fn new(config: &Config, status: SharedStatus) -> Self {
        let backend = |address: &BackendAddress| Backend {
            address: address.clone(),
            resolved: Cell::new(None),
            probe_due: Notify::new(),
            canary_due: Notify::new(),
            distrust: RefCell::default(),
        };
        let fleet = Fleet::new(
            config.backends.len(),
            config.policy.clone(),
            fastrand::u64(..),
            Instant::now(),
        );
        Self {
            fleet: fleet.into(),
            backends: config.backends.iter().map(backend).collect(),
            report: Report::new(&config.backends, status).into(),
            changed: Notify::new(),
            stopping: Cell::new(false),
            local: config.local.clone(),
            dial_timeout: config.dial_timeout,
            front_proxy: Rc::new(FrontProxy::new(&config.header_names, &HeaderNames::default()))
                .into(),
            groups: RefCell::default(),
            groups_wanted: Notify::new(),
            groups_read: Notify::new(),
        }
    }

    pub async fn keep_time(&self) {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            self.fleet.borrow_mut().tick(Instant::now());
            self.carry_out();
        }
    }

    pub fn observe(&self, id: BackendId, observation: Observation) {
        self.fleet.borrow_mut().observe(id, observation, Instant::now());
        self.carry_out();
    }

    pub fn traffic<T>(&self, id: BackendId, record: impl FnOnce(&mut Traffic<'_>) -> T) -> T {
        record(&mut self.fleet.borrow_mut().traffic(id))
    }

    /// Not to be held across an `await`.
    pub fn fleet(&self) -> Ref<'_, Fleet> {
        self.fleet.borrow()
    }

    pub fn backend(&self, id: BackendId) -> &Backend {
        &self.backends[id.index()]
    }

    /// Waits until `test` gives something, asking again after each change.
    pub async fn when<T>(&self, mut test: impl FnMut(&Fleet) -> Option<T>) -> T {
        loop {
            if let Some(found) = test(&self.fleet()) {
                return found;
            }
            self.changed.notified().await;
        }
    }

    pub fn until(&self, mut test: impl FnMut(&Fleet) -> bool) -> impl Future<Output = ()> {
        self.when(move |fleet| test(fleet).then_some(()))
    }

    /// Tells all work that the proxy is shutting down.
    pub fn stop(&self) {
        self.stopping.set(true);
        self.changed.notify_waiters();
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.get()
    }

    /// Why each backend does or does not meet a need, for a client that got none.
    pub fn explain(&self, need: &Need) -> String {
        let fleet = self.fleet();
        let describe = |id| {
            let (health, Backend { address, distrust, .. }) = (fleet.health(id), self.backend(id));
            match (fleet.standing(id).rank, health.version) {
                (Some(_), Some(version)) if fleet.is_too_old(id, need) => format!(
                    "{address} runs {version}, which is older than this client (see failover.skew)"
                ),
                (Some(_), _) if need.certificate && health.trust != Trust::Accepted => {
                    format!("{address} takes no client certificates: {}", distrust.borrow())
                }
                _ => format!("{address} is {} ({})", health.state, health.why),
            }
        };
        fleet.ids().map(describe).collect::<Vec<_>>().join("; ")
    }

    fn carry_out(&self) {
        let mut fleet = self.fleet.borrow_mut();
        while let Some(output) = fleet.poll_output() {
            match output {
                Output::Probe(id) => self.backend(id).probe_due.notify_one(),
                Output::Canary(id) => self.backend(id).canary_due.notify_one(),
                Output::Changed => self.changed.notify_waiters(),
            }
        }
        self.report.borrow_mut().update(&fleet);
    }
}
