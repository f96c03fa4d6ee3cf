//! Says when a `tcp` connection must be closed, so that its client goes to another backend.

use std::cell::Cell;
use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::close::Close;
use crate::net::relay::Side;
use crate::policy::idle_limit::IdleLimit;
use crate::policy::ids::BackendId;
use crate::policy::traffic_pattern::{AwaitedAnswer, TrafficPattern, may_be_close_notify};
use crate::upstream::cluster::{Cluster, Interest};
use crate::upstream::guards::RequestGuard;

/// The monitor of one `tcp` connection, which says when to close it.
pub struct Evictor {
    cluster: &'static Cluster,
    pub backend: BackendId,
    version_was_unknown: bool,
    pattern: Cell<TrafficPattern>,
    pub from_client: Cell<u64>,
    pub to_client: Cell<u64>,
    answer: Cell<AwaitedAnswer>,
    was_close_announced: Cell<bool>,
}

impl Evictor {
    pub fn begin(cluster: &'static Cluster, backend: BackendId) -> Self {
        let version_was_unknown = !cluster.fleet().knows_node_version();
        Self {
            cluster,
            backend,
            version_was_unknown,
            pattern: Cell::default(),
            from_client: Cell::new(0),
            to_client: Cell::new(0),
            answer: Cell::default(),
            was_close_announced: Cell::new(false),
        }
    }

    pub fn record_read(&self, side: Side, length: usize, request_guard: &mut RequestGuard) {
        let mut pattern = self.pattern.get();
        match side {
            Side::Client => {
                self.from_client.update(|bytes| bytes + length as u64);
                if pattern.client_sent(length, Instant::now) {
                    self.answer.update(|answer| answer.after_request(length));
                    request_guard.expect_answer();
                }
            }
            Side::Backend => {
                self.to_client.update(|bytes| bytes + length as u64);
                self.answer.update(|answer| answer.after_backend_sent(length));
                self.was_close_announced.set(may_be_close_notify(length));
                request_guard.heard(pattern.backend_sent(length, Instant::now));
            }
        }
        self.pattern.set(pattern);
    }

    pub fn was_close_announced(&self) -> bool {
        self.was_close_announced.get()
    }

    /// To be polled after the relay and in its task, since `record_read` wakes nobody.
    pub fn end(&self, handshake_deadline: Instant) -> impl Future<Output = Close> {
        // Boxed, so that an idle connection keeps no room for it.
        let ends_handshake = Box::pin(self.ends_handshake(handshake_deadline));
        async move {
            if let Err(close) = ends_handshake.await {
                return close;
            }
            loop {
                while !self.must_close() && self.pause().is_none() {
                    self.cluster.changed(self.interest()).await;
                }
                if Box::pin(self.leaves()).await {
                    return Close::Evicted;
                }
            }
        }
    }

    /// Waits for the moment to close. False if the connection may stay after all.
    async fn leaves(&self) -> bool {
        let is_forced = self.must_close();
        let spread = self.cluster.fleet().drain_delay(self.backend);
        sleep(spread.mul_f32(fastrand::f32())).await;
        let mut limit = IdleLimit::new(fastrand::f32());
        while let Some(pause) = self.pause().filter(|_| !is_forced) {
            let (began, is_pause) = (Instant::now(), self.answer.get().has_begun());
            tokio::select! {
                biased;
                () = self.next_read() => {
                    if is_pause {
                        limit.record_pause(began.elapsed(), pause);
                    }
                }
                () = self.cluster.until(|| self.must_close()) => return true,
                () = sleep(limit.duration()), if is_pause => return self.pause().is_some(),
            }
        }
        is_forced
    }

    fn next_read(&self) -> impl Future<Output = ()> {
        let traffic = || self.from_client.get() + self.to_client.get();
        let before = traffic();
        poll_fn(move |_| if traffic() == before { Poll::Pending } else { Poll::Ready(()) })
    }

    fn interest(&self) -> Interest {
        // The node's version may yet rule its backend out.
        if self.version_was_unknown { Interest::AnyChange } else { Interest::WorkOn(self.backend) }
    }

    fn pause(&self) -> Option<Duration> {
        self.cluster.fleet().pause_to_close(self.backend)
    }

    /// An apiserver that closes its port sends no GOAWAY on a connection that is still in its
    /// handshake, and answers every request there with a 503. Closing one loses no request.
    async fn ends_handshake(&self, deadline: Instant) -> Result<(), Close> {
        let ended = poll_fn(|_| match self.pattern.get() {
            TrafficPattern::Handshake => Poll::Pending,
            _ => Poll::Ready(()),
        });
        let is_futile = || self.cluster.fleet().routing(self.backend).closed || self.must_close();
        tokio::select! {
            biased;
            () = ended => Ok(()),
            () = self.cluster.until(is_futile) => Err(Close::Evicted),
            () = sleep_until(deadline) => Err(Close::HandshakeTimeout),
        }
    }

    fn must_close(&self) -> bool {
        self.cluster.fleet().must_close_connections(self.backend, self.version_was_unknown)
    }
}
