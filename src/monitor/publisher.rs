//! Keeps apilane's EndpointSlice true, so that a node stays a target of the `kubernetes` Service
//! while its apiserver is away. `policy::publish` has the rules.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::slice_client::{SliceClient, SliceError};
use crate::policy::publish::{INTERVAL, OwnNode, Peers};
use crate::proxy::intercept::InterceptedPort;
use crate::upstream::cluster::Cluster;

/// This node's part in keeping the slice.
pub struct Publisher {
    cluster: &'static Cluster,
    intercepted: &'static InterceptedPort,
    pub is_listed: Cell<bool>,
    /// Why this node is not listed, or cannot keep the slice.
    pub problem: RefCell<Option<String>>,
}

/// What is carried from one round to the next.
struct Rounds {
    client: SliceClient,
    peers: Peers,
    /// The last write was refused, so our checks must not make a peer rely on us.
    is_forbidden: bool,
    began: Instant,
}

impl Publisher {
    pub fn new(cluster: &'static Cluster, intercepted: &'static InterceptedPort) -> Self {
        Self { cluster, intercepted, is_listed: Cell::new(false), problem: RefCell::default() }
    }

    /// Ends when the proxy stops, after any withdrawal of this node's entry. `port` gives the one
    /// that is intercepted at the moment. The entry stays for a successor: while the local apiserver
    /// is away, that has no other way to learn its address.
    pub async fn run(&self, port: impl Fn() -> Option<u16>, has_successor: &Cell<bool>) {
        let client = SliceClient::new(self.cluster);
        let mut rounds =
            Rounds { client, peers: Peers::default(), is_forbidden: false, began: Instant::now() };
        tokio::select! {
            biased;
            () = self.cluster.until(|| self.cluster.is_stopping()) => {}
            () = self.follow(&mut rounds, port) => {}
        }
        if !has_successor.get() && (self.is_wanted() || self.is_listed.get()) {
            let withdrawn = timeout(MAX_WITHDRAWAL, rounds.client.withdraw()).await;
            let late = |_| Err(SliceError::Other("no answer in time".to_owned()));
            if let Err(error) = withdrawn.unwrap_or_else(late) {
                tracing::warn!(
                    why = error.to_string(),
                    "cannot take this node out of the EndpointSlice"
                );
            }
        }
    }

    fn is_wanted(&self) -> bool {
        self.cluster.config().intercept.is_some_and(|it| it.publish)
    }

    async fn follow(&self, rounds: &mut Rounds, port: impl Fn() -> Option<u16>) {
        let mut pause = FIRST_PAUSE;
        loop {
            while !self.is_wanted() && !self.is_listed.get() {
                self.problem.take();
                self.cluster.reconfigured().await;
            }
            let outcome = Box::pin(self.round(rounds, &port)).await;
            pause = match outcome {
                Err(SliceError::Conflict) => FIRST_PAUSE.mul_f32(0.5 + fastrand::f32()),
                _ => (pause * 2).min(INTERVAL),
            };
            match outcome {
                Ok(why_not) => drop(self.problem.replace(why_not.map(str::to_owned))),
                Err(SliceError::Conflict) => {}
                Err(error) => self.report(&error, pause),
            }
            // A node that waits to be checked need not wait for its next round too.
            let checked = self.intercepted.peer_checked.notified();
            let was_unchecked = self
                .intercepted
                .last_peer_check
                .load()
                .is_none_or(|at| at.elapsed() > INTERVAL * 2);
            tokio::select! {
                () = tokio::time::sleep(pause) => {}
                () = checked, if was_unchecked => {}
            }
        }
    }

    /// Returns why this node is not listed, if it should be.
    async fn round(
        &self,
        rounds: &mut Rounds,
        port: impl Fn() -> Option<u16>,
    ) -> Result<Option<&'static str>, SliceError> {
        let (slice, others) = rounds.client.read().await?;
        let is_checking = self.is_wanted() && !rounds.is_forbidden;
        let failed = rounds.client.failing(if is_checking { &others } else { &[] }).await;
        let (now, own) = (Instant::now(), rounds.client.own);
        rounds.peers.checked(&failed, now);

        let is_listed = own.is_some_and(|own| slice.addresses.contains(&own.ip()));
        let node = OwnNode {
            is_listed,
            is_only_one: others.is_empty(),
            // The entry of the worker before us stays until the peers have had time to check us.
            last_checked: self
                .intercepted
                .last_peer_check
                .load()
                .or(is_listed.then_some(rounds.began)),
        };
        self.set_listed(node.is_listed);
        let entry = match (own, port().filter(|_| self.is_wanted())) {
            (_, None) => Err(None),
            (None, _) => {
                Err(Some("the local apiserver has not advertised an address of this host yet"))
            }
            (Some(own), Some(port)) if own.port() != port => {
                Err(Some("the local apiserver advertises another port than intercept.port"))
            }
            _ if !node.may_be_listed(now) => Err(Some(UNCHECKED)),
            (Some(own), _) => Ok(own.ip()),
        };
        let mut addresses = slice.addresses.clone();
        addresses.retain(|&ip| Some(ip) != own.map(|it| it.ip()) && !rounds.peers.is_gone(ip, now));
        addresses.extend(entry.ok());
        addresses.sort();
        let written = rounds.client.write(&slice, addresses).await;
        rounds.is_forbidden = matches!(written, Err(SliceError::Forbidden(_)));
        written?;
        for gone in slice.addresses.iter().filter(|&&ip| rounds.peers.is_gone(ip, now)) {
            tracing::warn!(
                node = gone.to_string(),
                "took a node that does not intercept out of the EndpointSlice"
            );
        }
        self.set_listed(entry.is_ok());
        Ok(entry.err().flatten())
    }

    fn set_listed(&self, is_listed: bool) {
        if self.is_listed.replace(is_listed) != is_listed {
            tracing::info!(published = is_listed, "this node's entry in the EndpointSlice changed");
        }
    }

    /// The first rounds come before any backend is known to be ready, and are not worth a line.
    fn report(&self, error: &SliceError, pause: Duration) {
        let why = error.to_string();
        if pause == INTERVAL && self.problem.replace(Some(why.clone())) != Some(why.clone()) {
            tracing::warn!(why, "cannot keep the EndpointSlice");
        }
    }
}

const UNCHECKED: &str = "no other control-plane node checks this one, so none would remove its entry \
    if it died: turn interception on there too, or take nodes that have left out of `backends`";
const FIRST_PAUSE: Duration = Duration::from_millis(125);
const MAX_WITHDRAWAL: Duration = Duration::from_secs(2);
