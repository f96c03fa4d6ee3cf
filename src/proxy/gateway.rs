//! `http` mode: terminates TLS and hands the connection to the driver for its protocol.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustls::pki_types::CertificateDer;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::spawn_local;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::client::Client;
use super::refresh::Refresher;
use super::{Proxy, http1, http2};
use crate::config::Config;
use crate::config::keys::HttpKeys;
use crate::net::read_ahead::ReadAhead;
use crate::policy::retry::{Budget, DeadGroups};
use crate::tls;
use crate::tls::client::Connector;
use crate::upstream::pool::Pool;

pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// As much as an apiserver takes.
pub const LARGEST_HEAD: usize = 1 << 20;

/// What all clients of `http` mode share.
pub struct Gateway {
    pub(super) proxy: &'static Proxy,
    acceptor: TlsAcceptor,
    pub(super) client_cas: Vec<CertificateDer<'static>>,
    pub(super) pool: Pool,
    /// HTTP/1.1, for upgrades: with the front-proxy certificate, and with none.
    pub(super) upgrade_connectors: (Connector, Connector),
    pub(super) budget: RefCell<Budget>,
    pub(super) dead_groups: RefCell<DeadGroups>,
    /// A permit for each byte of request bodies that is kept for a resend.
    pub(super) replay_memory: Semaphore,
    /// Paces watches that move, so that the apiserver they move to still has time for leases.
    pub(super) moves: Semaphore,
    pub(super) refresher: Refresher,
    pub(super) last_end_logged: Cell<Option<Instant>>,
}

impl Gateway {
    pub fn new(proxy: &'static Proxy, config: &Config, keys: &HttpKeys) -> Self {
        let connectors = |protocol| {
            let trust = &config.keys.backends;
            (trust.connector(Some(&keys.front_proxy), protocol), trust.connector(None, protocol))
        };
        let (front_proxy, bare) = connectors("h2");
        Self {
            proxy,
            acceptor: tls::server::acceptor(&keys.serving, &keys.client_cas),
            client_cas: keys.client_cas.clone(),
            pool: Pool::new(proxy.cluster, front_proxy, bare),
            upgrade_connectors: connectors("http/1.1"),
            budget: Budget::new(Instant::now()).into(),
            dead_groups: RefCell::default(),
            replay_memory: Semaphore::new(REPLAY_MEMORY),
            moves: Semaphore::new(MOVES_AT_ONCE),
            refresher: Refresher::new(config.warm_custom_resources),
            last_end_logged: Cell::new(None),
        }
    }

    pub async fn serve(&'static self, socket: TcpStream, peer: SocketAddr) {
        let _open = self.proxy.drain.hold();
        self.proxy.counters.http_connections.increment(1);
        let handshake = timeout(HANDSHAKE_TIMEOUT, self.acceptor.accept(ReadAhead::new(socket)));
        let Ok(Ok(tls)) = handshake.await else { return };
        let session = tls.get_ref().1;
        let client =
            Rc::new(Client::new(self, session.peer_certificates().unwrap_or_default(), peer.ip()));
        // A task of its own, so that a connection keeps the state of one protocol and no handshake.
        match session.alpn_protocol() {
            Some(b"h2") => spawn_local(http2::serve(client, tls, self.proxy.drain.hold())),
            _ => spawn_local(http1::serve(client, tls, self.proxy.drain.hold())),
        };
    }
}

const REPLAY_MEMORY: usize = 64 << 20;
const MOVES_AT_ONCE: usize = 64;
