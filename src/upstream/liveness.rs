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
    /// Since when a request has waited with nothing at all arriving.
    quiet_since: Cell<Option<Instant>>,
    heard_lately: Cell<bool>,
    ping_wanted: Notify,
    revived: Notify,
}

impl Liveness {
    pub fn asked(&self) {
        self.quiet_since
            .update(|since| since.or_else(|| Some(Instant::now())));
    }

    pub fn heard(&self) {
        self.heard_lately.set(true);
        if self.quiet_since.take().is_some() {
            self.revived.notify_waiters();
        }
    }

    /// Waits for a sign of life if the connection has gone quiet. A killed apiserver keeps its
    /// sockets open while its memory is freed, and a frozen one for good; a write that is sent to
    /// either has an unknown outcome, while one that is held back can still go elsewhere.
    pub async fn confirm(&self, round_trip: Duration) {
        if self
            .quiet_since
            .get()
            .is_some_and(|since| since.elapsed() > QUIET + round_trip * 2)
        {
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
            let wanted = timeout(PING_INTERVAL, self.ping_wanted.notified())
                .await
                .is_ok();
            let due = !self.heard_lately.take() && streams.get() > 0;
            if !(wanted || due) || pings.send_ping(Ping::opaque()).is_err() {
                continue;
            }
            let mut missed = 0;
            while timeout(PING_INTERVAL, poll_fn(|cx| pings.poll_pong(cx)))
                .await
                .is_err()
            {
                let excused = self.heard_lately.take() || cluster.fleet().is_silent(id);
                missed = if excused { 0 } else { missed + 1 };
                if missed == MOST_MISSED {
                    return;
                }
            }
            self.heard();
            cluster.traffic(id, |traffic| traffic.heard());
        }
    }
}

const QUIET: Duration = Duration::from_millis(10);
const PING_INTERVAL: Duration = Duration::from_secs(1);
const MOST_MISSED: u32 = 3;
