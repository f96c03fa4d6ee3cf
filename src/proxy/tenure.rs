//! A `tcp` connection's time on its backend, and when it is up.

use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::task::Poll;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use crate::net::relay::Side;
use crate::policy::fleet::Fleet;
use crate::policy::ids::BackendId;
use crate::policy::talk::Talk;
use crate::upstream::cluster::Cluster;
use crate::upstream::usage::Work;

pub struct Tenure {
    cluster: &'static Cluster,
    pub backend: BackendId,
    placed_blindly: bool,
    talk: Cell<Talk>,
}

impl Tenure {
    pub fn begin(cluster: &'static Cluster, backend: BackendId) -> Self {
        let placed_blindly = !cluster.fleet().knows_node_version();
        Self { cluster, backend, placed_blindly, talk: Talk::new(Instant::now()).into() }
    }

    pub fn overhear(&self, side: Side, length: usize, work: &mut Work) {
        let mut talk = self.talk.get();
        match side {
            Side::Client if talk.client_sent(length, Instant::now) => work.expect_answer(),
            Side::Client => {}
            Side::Backend => work.heard(talk.backend_sent(length, Instant::now)),
        }
        self.talk.set(talk);
    }

    /// To be polled after the relay and in its task, since what is overheard wakes nobody.
    pub async fn end(&self) {
        self.cluster.until(move |fleet| self.came_late(fleet) || self.is_condemned(fleet)).await;
        Box::pin(async move {
            tokio::select! {
                () = self.turn_to_leave() => {}
                () = self.turned_away(), if self.came_late(&self.cluster.fleet()) => {}
            }
        })
        .await;
    }

    fn is_condemned(&self, fleet: &Fleet) -> bool {
        fleet.condemns(self.backend, self.placed_blindly)
    }

    async fn turn_to_leave(&self) {
        self.cluster.until(|fleet| self.is_condemned(fleet)).await;
        let spread = self.cluster.fleet().time_to_leave(self.backend);
        sleep(spread.mul_f32(fastrand::f32())).await;
    }

    /// An apiserver that closes its port sends no GOAWAY on a connection that is still in its
    /// handshake, and answers every request there with a 503.
    fn came_late(&self, fleet: &Fleet) -> bool {
        fleet.standing(self.backend).closed && self.talk.get().is_new(Instant::now())
    }

    /// A client that did get a GOAWAY makes no more requests.
    async fn turned_away(&self) {
        self.overheard(Talk::has_ended_handshake).await;
        sleep(GOAWAY_ARRIVES).await;
        loop {
            self.talk.update(Talk::afresh);
            self.overheard(Talk::is_being_refused).await;
            // Time enough for a longer answer to show, and less than client-go waits after a 503.
            sleep(ANSWER_ARRIVES).await;
            if !self.talk.get().is_being_refused() {
                return pending().await;
            }
            if self.cluster.fleet().has_closed_beside_another(self.backend) {
                let backend = self.cluster.backend(self.backend).address.to_string();
                return tracing::info!(backend, "cut a connection that seems to get only refusals");
            }
        }
    }

    async fn overheard(&self, test: fn(&Talk) -> bool) {
        poll_fn(|_| if test(&self.talk.get()) { Poll::Ready(()) } else { Poll::Pending }).await;
    }
}

const GOAWAY_ARRIVES: Duration = Duration::from_millis(250);
const ANSWER_ARRIVES: Duration = Duration::from_millis(100);
