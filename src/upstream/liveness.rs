//! Whether anyone is still at the other end of one HTTP/2 connection.

use std::cell::Cell;
use std::future::poll_fn;
use std::time::{Duration, Instant};

use h2::{Ping, PingPong};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::cluster::Cluster;
use crate::policy::ids::BackendId;

#[derive(Default)]
pub struct Liveness {
    last_heard: Cell<Option<Instant>>,
    ping_wanted: Notify,
    /// Someone waits on `revived`.
    awaited: Cell<bool>,
    revived: Notify,
}

impl Liveness {
    pub fn heard(&self) {
        self.last_heard.set(Some(Instant::now()));
        if self.awaited.take() {
            self.revived.notify_waiters();
        }
    }

    /// Waits for a sign of life, unless there has just been one. A killed apiserver keeps its
    /// sockets open while its memory is freed, and a frozen one runs what it finds in them whenever
    /// it wakes. A write that is sent to either has an unknown outcome; one held back can still go
    /// elsewhere.
    pub async fn confirm(&self) {
        if !self.heard_within(JUST_NOW) {
            self.awaited.set(true);
            self.ping_wanted.notify_one();
            self.revived.notified().await;
        }
    }

    /// Resolves when this connection alone stops answering. Clients' pings end at the proxy, so
    /// nobody else would notice. A backend that is silent as a whole is for the fleet to judge.
    pub async fn lost(
        &self,
        mut pings: PingPong,
        streams: &Cell<usize>,
        cluster: &Cluster,
        id: BackendId,
    ) {
        loop {
            let wanted = timeout(PING_INTERVAL, self.ping_wanted.notified()).await.is_ok();
            let due = !self.heard_within(PING_INTERVAL) && streams.get() > 0;
            if !(wanted || due) || pings.send_ping(Ping::opaque()).is_err() {
                continue;
            }
            let mut missed = 0;
            while timeout(PING_INTERVAL, poll_fn(|cx| pings.poll_pong(cx))).await.is_err() {
                let excused = self.heard_within(PING_INTERVAL) || cluster.fleet().is_silent(id);
                missed = if excused { 0 } else { missed + 1 };
                if missed == MOST_MISSED {
                    return;
                }
            }
            self.heard();
            cluster.traffic(id, |traffic| traffic.heard());
        }
    }

    fn heard_within(&self, period: Duration) -> bool {
        self.last_heard.get().is_some_and(|at| at.elapsed() < period)
    }
}

const JUST_NOW: Duration = Duration::from_millis(1);
const PING_INTERVAL: Duration = Duration::from_secs(1);
const MOST_MISSED: u32 = 3;
