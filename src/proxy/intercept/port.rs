//! What all threads know of the intercepted port, and the admission of its connections.

use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;

use crossbeam_utils::atomic::AtomicCell;
use tokio::sync::{Notify, Semaphore};
use tokio::time::Instant;

use super::named_certificates::KnownNames;
use super::sources::{Resource, Share, Source, Sources};
use crate::policy::intercept::{LET_GO_FOR, Origin, must_let_go};
use crate::proxy::in_flight::InFlight;
use crate::proxy::permit::ConnectionPermit;
use crate::proxy::totals::Totals;
use crate::upstream::cluster::Cluster;

/// The state of the intercepted port.
pub struct InterceptedPort {
    pub totals: Totals,
    pub connections: InFlight,
    /// When another node last asked whether we intercept.
    pub last_peer_check: AtomicCell<Option<Instant>>,
    pub peer_checked: Notify,
    /// Health checks of a local apiserver that takes no work. Each has a connection of its own.
    /// The second is for this node's kubelet, which nobody else must crowd out.
    pub(super) local_checks: [Semaphore; 2],
    pub(super) known_names: Mutex<KnownNames>,
    sources: Sources,
    overloaded_at: AtomicCell<Option<Instant>>,
}

/// Where an admitted connection comes from, and what it holds of its source's share.
pub struct Arrival {
    pub(super) peer: SocketAddr,
    pub(super) dialed: IpAddr,
    pub(super) connection_share: Share,
    pub(super) handshake_share: Share,
}

impl InterceptedPort {
    pub fn new(shards: usize) -> Self {
        Self {
            totals: Totals::new(),
            connections: InFlight::default(),
            last_peer_check: AtomicCell::default(),
            peer_checked: Notify::new(),
            local_checks: [MAX_LOCAL_CHECKS; 2].map(Semaphore::new),
            known_names: Mutex::default(),
            sources: Sources::new(shards),
            overloaded_at: AtomicCell::default(),
        }
    }

    /// `limit` is for the connections of all sources together.
    pub fn admit(
        &'static self,
        cluster: &Cluster,
        peer: SocketAddr,
        dialed: IpAddr,
        limit: usize,
    ) -> Option<(ConnectionPermit, Arrival)> {
        let (source, dialed) = (peer.ip().to_canonical(), dialed.to_canonical());
        let source = self.sources.get(source, origin(cluster, source, dialed));
        // That bound is on memory, so too few descriptors do not lower it.
        let handshakes = cluster.config().limits.connections.get().div_ceil(2);
        let shares = source
            .take(Resource::Connections, limit)
            .zip(source.take(Resource::Handshakes, handshakes));
        let Some((connection_share, handshake_share)) = shares else {
            self.turned_away(&source);
            return None;
        };
        let permit = ConnectionPermit {
            _on_listener: self.connections.track(),
            _in_mode: self.totals.http_clients.track(),
            _on_shard: None,
            is_over_limit: false,
        };
        Some((permit, Arrival { peer, dialed, connection_share, handshake_share }))
    }

    /// How many addresses have a connection.
    pub fn sources(&self) -> usize {
        self.sources.count()
    }

    /// Whether clients that need the port have lately been turned away.
    pub fn is_overloaded(&self) -> bool {
        self.overloaded_at.load().is_some_and(|at| at.elapsed() < LET_GO_FOR)
    }

    pub(super) fn turned_away(&self, source: &Source) {
        if must_let_go(source.origin.load(), source.connections()) {
            self.overloaded_at.store(Some(Instant::now()));
        }
    }
}

fn origin(cluster: &Cluster, source: IpAddr, dialed: IpAddr) -> Origin {
    match cluster.apiserver_addresses().find(|(_, at)| at.ip() == source) {
        _ if source == dialed => Origin::ThisNode,
        Some((id, _)) if cluster.fleet().local() == Some(id) => Origin::ThisNode,
        Some(_) => Origin::Peer,
        None => Origin::Other,
    }
}

const MAX_LOCAL_CHECKS: usize = 64;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::leak::leak;
    use crate::net::network::Network;
    use crate::testing::config;

    #[tokio::test(start_paused = true)]
    async fn too_few_descriptors_limit_connections_but_not_also_handshakes() {
        let config = config("backends = ['a']\nlimits.connections = 100");
        let (cluster, port) = (Cluster::new(config, Network::Host), leak(InterceptedPort::new(1)));
        for (limit, expected) in [(30, 30), (100, 50)] {
            let sources = (1..=100).map(|host| ([10, 244, 1, host], 40000).into());
            let admit = |source| port.admit(&cluster, source, [192, 0, 2, 11].into(), limit);
            assert_eq!(Vec::from_iter(sources.filter_map(admit)).len(), expected);
        }
    }
}
