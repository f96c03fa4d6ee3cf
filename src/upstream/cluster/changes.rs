//! How the one [`Fleet`] changes: it gets the time and the observations, and what it decides is
//! carried out.
//!
//! Any thread may change it, under a lock, and publishes a copy before it lets go. So a failure that
//! one request meets steers the very next on every thread. Requests only read that copy.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use tokio::task::yield_now;
use tokio::time::{Instant, timeout_at};

use super::Cluster;
use crate::lock::lock;
use crate::policy::fleet::{Fleet, Observation, Output, TICK};
use crate::policy::health::Unreachable;
use crate::policy::health::pending::PendingToken;
use crate::policy::ids::BackendId;
use crate::upstream::reporter::Reporter;

/// The fleet that all copies are made from, and what must change in step with it.
pub(super) struct Original {
    pub fleet: Fleet,
    pub reporter: Reporter,
    /// What `run_ticks` is waiting for.
    pub next_tick: Instant,
}

impl Cluster {
    pub async fn run_ticks(&self) {
        let shared = &self.shared;
        loop {
            // First, so that a request which begins meanwhile is either seen below or sees this.
            shared.is_resting.store(true, SeqCst);
            let next_tick = {
                let mut original = lock(&shared.original);
                original.next_tick = original.fleet.next_tick();
                original.next_tick
            };
            if next_tick <= Instant::now() + TICK {
                shared.is_resting.store(false, SeqCst);
            }
            if timeout_at(next_tick, shared.tick_moved.notified()).await.is_err() {
                self.change_fleet(|fleet| fleet.tick(Instant::now()));
            }
        }
    }

    /// A request now waits for this backend.
    pub fn begin_wait(&self, id: BackendId) -> PendingToken {
        let token = self.fleet().traffic(id).pending.begin();
        if self.shared.is_resting.load(SeqCst) && self.shared.is_resting.swap(false, SeqCst) {
            self.shared.tick_moved.notify_one();
        }
        token
    }

    pub fn observe(&self, id: BackendId, observation: Observation) {
        if !self.fleet().is_news(id, &observation) {
            return;
        }
        if self.main_thread.is_none() {
            return self.change_fleet(|fleet| fleet.observe(id, observation, Instant::now()));
        }
        // The fleet knows only the main thread's delays, so a probe has to confirm a timeout.
        let observation = match observation {
            Observation::Unreachable(Unreachable::TimedOut) => Observation::Reset,
            other => other,
        };
        // Nor may this thread hide such a delay, by keeping the fleet's clock going.
        let now = Instant::now().min(lock(&self.shared.original).next_tick + TICK);
        self.change_fleet(|fleet| fleet.observe(id, observation, now));
    }

    /// Resolves once the thread that probes has looked at its sockets, which may hold news.
    pub async fn sync_with_probes(&self) {
        if let Some(main_thread) = &self.main_thread {
            let _ = main_thread.spawn(yield_now()).await;
        }
    }

    pub(super) fn change_fleet(&self, change: impl FnOnce(&mut Fleet)) {
        let (shared, mut original) = (&self.shared, lock(&self.shared.original));
        let Original { fleet, reporter, next_tick } = &mut *original;
        change(fleet);
        let outputs = Vec::from_iter(std::iter::from_fn(|| fleet.poll_output()));
        shared.fleet.store(Arc::new(fleet.clone()));
        for output in &outputs {
            match *output {
                Output::Probe(id) => self.backend(id).probe_due.notify_one(),
                Output::Canary(id) => self.backend(id).canary_due.notify_one(),
                Output::Left(id) => {
                    let backend = self.backend(id).address.to_string();
                    tracing::info!(backend, "backend forgotten");
                    shared.incidents.change(|record, now| record.on_removed(&backend, now));
                }
                Output::Changed => {}
            }
        }
        if fleet.next_tick() != *next_tick {
            shared.tick_moved.notify_one();
        }
        reporter.report_changes(fleet, &shared.backends.load(), &shared.incidents);
        drop(original);
        if outputs.contains(&Output::Changed) {
            self.wakeups.fleet_changed(&self.shared.fleet);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::kube::readyz::Readyz;
    use crate::net::network::Network;
    use crate::policy::discovered::Membership;
    use crate::policy::fleet::balance::Constraints;
    use crate::testing::config;

    fn two_ready_backends() -> (Cluster, Vec<BackendId>) {
        let config = config("backends = ['a', 'b']\nlocal_backend = 'none'");
        let wanted =
            Vec::from_iter(config.backends.iter().map(|it| (it.clone(), Membership::Configured)));
        let main = Cluster::new(config, Network::Host);
        let ids = main.set_backends(&wanted);
        ids.iter().for_each(|&id| main.observe(id, Observation::Probed(Some(Readyz::Pass))));
        (main, ids)
    }

    #[tokio::test(start_paused = true)]
    async fn a_timeout_on_a_data_thread_ejects_no_backend() {
        let (main, ids) = two_ready_backends();
        let timeout = || Observation::Unreachable(Unreachable::TimedOut);
        main.for_other_thread().observe(ids[0], timeout());
        assert!(main.fleet().health(ids[0]).is_healthy());
        main.observe(ids[0], timeout());
        assert!(!main.fleet().health(ids[0]).is_healthy());
    }

    #[tokio::test(start_paused = true)]
    async fn no_backend_is_blamed_for_a_delay_of_the_main_thread_while_others_run() {
        let (main, ids) = two_ready_backends();
        let other = main.for_other_thread();
        for _ in 0..200 {
            tokio::time::advance(TICK).await;
            ids.iter().for_each(|&id| other.observe(id, Observation::Reset));
        }
        main.observe(ids[0], Observation::Probed(Some(Readyz::Pass)));
        assert!(main.fleet().health(ids[1]).is_healthy());
    }

    #[tokio::test(start_paused = true)]
    async fn a_refused_dial_steers_the_next_request_on_every_thread_and_wakes_their_work() {
        let (main, ids) = two_ready_backends();
        let (dialing, other) = (main.for_other_thread(), main.for_other_thread());
        let constraints = Constraints { current: Some(ids[0]), ..Constraints::default() };
        let picks = || [&main, &dialing, &other].map(|it| it.fleet().pick(&constraints));
        assert_eq!(picks(), [Some(ids[0]); 3]);

        let refuse = async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            dialing.observe(ids[0], Observation::Unreachable(Unreachable::Refused));
            assert_eq!(picks(), [Some(ids[1]); 3]);
            std::future::pending().await
        };
        let work = other.until(|| other.fleet().routing(ids[0]).gone);
        let work = tokio::time::timeout(Duration::from_secs(2), work);
        let began = Instant::now();
        tokio::select! {
            () = refuse => {}
            () = other.relay_changes() => {}
            _ = work => {}
        }
        assert_eq!(began.elapsed(), Duration::from_secs(1));
    }
}
