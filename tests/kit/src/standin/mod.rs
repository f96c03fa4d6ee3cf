//! A stand-in for kube-apiserver that fails on command.
//!
//! Start at [`StandIn`]. [`host`] or [`memory`] runs each incarnation of it, so that killing or
//! freezing it acts on every socket and handler at once, as a signal does on a process.

mod answer;
mod api;
mod auth;
mod endpoints;
mod events;
mod health;
mod host;
mod memory;
mod script;
mod serve;
mod store;
mod tls;

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;

pub use self::answer::Answer;
pub use self::auth::{HeaderNames, User};
pub use self::script::{Fault, Seen};
pub use self::store::Store;
use crate::network::Network;
use crate::pki::{Authority, Credential, Pki};

/// The header in which a stand-in signs its answers with its address.
pub const SERVED_BY: &str = "x-served-by";

/// One apiserver. It keeps its port while it is dead, and refuses dials there.
pub struct StandIn {
    shared: Arc<Shared>,
    network: Network,
    running: Option<(Arc<Incarnation>, Box<dyn Runner>)>,
    _reservation: Option<socket2::Socket>,
}

/// How a stand-in behaves. Settings outlive a restart.
#[derive(Clone)]
pub struct Settings {
    /// 34 for Kubernetes 1.34. With `None`, `/version` is forbidden.
    pub minor: Option<u32>,
    /// As in `--emulated-version`.
    pub emulated_minor: Option<u32>,
    /// Its post-start hooks have not finished, and it answers every API call with a false 404.
    pub starting: bool,
    /// The checks of `/readyz` that fail.
    pub failing: Vec<&'static str>,
    pub probe_delay: Duration,
    /// For everything but `/readyz`.
    pub api_delay: Duration,
    pub header_names: HeaderNames,
    /// Names that its ConfigMap lists after its own, and that it does not believe.
    pub stale_header_names: Option<HeaderNames>,
    /// As in `--requestheader-allowed-names`.
    pub front_proxy_name: &'static str,
    /// The rest of that flag.
    pub other_front_proxy_names: Vec<&'static str>,
    /// Its watch cache stands still at this revision.
    pub cache_stuck_at: Option<u64>,
    /// Its watch caches keep only this many changes.
    pub cache_capacity: Option<usize>,
    /// The `WatchList` gate, with which a bookmark ends the snapshot of a watch with no version.
    pub watch_list: bool,
    /// Each watch sends half of its next event and nothing more.
    pub tears_events: bool,
    /// The apiservers in the `kubernetes` EndpointSlice and Endpoints.
    pub published: Vec<SocketAddr>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            minor: Some(34),
            emulated_minor: None,
            starting: false,
            failing: Vec::new(),
            probe_delay: Duration::ZERO,
            api_delay: Duration::ZERO,
            header_names: HeaderNames::USUAL,
            stale_header_names: None,
            front_proxy_name: "front-proxy-client",
            other_front_proxy_names: Vec::new(),
            cache_stuck_at: None,
            cache_capacity: None,
            watch_list: true,
            tears_events: false,
            published: Vec::new(),
        }
    }
}

/// The two ways in which an apiserver stops taking work. In both its watches go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shutdown {
    /// kubeadm's flags: the port closes, connections get GOAWAY, and stragglers get 503.
    ClosePort,
    /// `--shutdown-send-retry-after`: the port stays open, and requests get 429.
    RetryAfter,
}

impl StandIn {
    /// Listens on a free loopback port, with a serving certificate of its own.
    pub fn start(pki: &Pki, store: &Store) -> Self {
        Self::start_on(&Network::Host, pki, store)
    }

    pub fn start_on(network: &Network, pki: &Pki, store: &Store) -> Self {
        Self::start_with(network, Ipv4Addr::LOCALHOST.into(), pki, store)
    }

    /// Listens on a free port of another of the host's addresses.
    pub fn start_at(address: IpAddr, pki: &Pki, store: &Store) -> Self {
        Self::start_with(&Network::Host, address, pki, store)
    }

    fn start_with(network: &Network, host: IpAddr, pki: &Pki, store: &Store) -> Self {
        let (address, reservation) = match network {
            Network::Host => {
                let socket = host::bind((host, 0).into());
                (socket.local_addr().unwrap().as_socket().unwrap(), Some(socket))
            }
            Network::Memory(network) => (network.unused_address(), None),
            Network::Namespace(_) => panic!("a stand-in runs only in its test's own namespace"),
        };
        let shared = Shared {
            address,
            store: store.clone(),
            acceptor: tls::Acceptor::new(pki.ca.server(&[]), &[&pki.ca, &pki.front_proxy_ca]),
            authenticator: auth::Authenticator::new(pki),
            settings: watch::Sender::default(),
            script: Mutex::default(),
            seen: Mutex::default(),
            counters: Counters::default(),
        };
        let mut server = Self {
            shared: Arc::new(shared),
            network: network.clone(),
            running: None,
            _reservation: reservation,
        };
        server.restart();
        server
    }

    pub fn address(&self) -> SocketAddr {
        self.shared.address
    }

    pub fn set(&self, change: impl FnOnce(&mut Settings)) {
        self.shared.settings.send_modify(change);
    }

    /// Like a reload of `--client-ca-file` and `--requestheader-client-ca-file`. Its ConfigMap
    /// keeps the earlier CAs too.
    pub fn trust(&self, clients: &[&Authority], front_proxies: &[&Authority]) {
        self.shared.authenticator.trust(clients, front_proxies);
        self.shared.acceptor.ask_for(&[clients, front_proxies].concat());
    }

    /// Like `--tls-sni-cert-key`.
    pub fn add_certificate(&self, name: &str, credential: &Credential) {
        self.shared.acceptor.add_certificate(name, credential);
    }

    /// Like SIGKILL.
    pub fn kill(&mut self) {
        if let Some((_, runner)) = self.running.take() {
            runner.kill();
        }
    }

    /// Kills it if it lives, and starts it with no history: an older cursor gets 410.
    pub fn restart(&mut self) {
        self.kill();
        let incarnation = Arc::new(Incarnation {
            start_revision: self.shared.store.revision(),
            shared: self.shared.clone(),
            caches: Mutex::default(),
            shutdown: watch::Sender::default(),
            bookmarks: watch::Sender::default(),
        });
        let runner: Box<dyn Runner> = match &self.network {
            Network::Host | Network::Namespace(_) => {
                Box::new(host::OnHost::start(incarnation.clone()))
            }
            Network::Memory(network) => {
                Box::new(memory::InMemory::start(network, incarnation.clone()))
            }
        };
        self.running = Some((incarnation, runner));
    }

    /// Like SIGTERM. It lingers until it is killed, as an apiserver with open watches does.
    pub fn shut_down(&self, how: Shutdown) {
        self.incarnation().shutdown.send_replace(Some(how));
        if how == Shutdown::ClosePort {
            self.runner().close_port();
        }
    }

    /// Like SIGSTOP: sockets stay open, and the kernel still completes dials.
    pub fn freeze(&self) {
        self.runner().freeze();
    }

    /// Like a lost host: frozen, and dials hang too.
    pub fn vanish(&self) {
        self.freeze();
        self.runner().ignore_dials();
    }

    /// Undoes [`freeze`](Self::freeze) or [`vanish`](Self::vanish).
    pub fn thaw(&self) {
        self.runner().thaw();
    }

    /// Sends a bookmark, now, on each watch that allows them.
    pub fn send_bookmarks(&self) {
        self.incarnation().bookmarks.send_replace(());
    }

    /// Open watches, apart from those that apilane makes for itself.
    pub fn watches(&self) -> usize {
        self.shared.counters.watches.load(SeqCst)
    }

    pub fn connections(&self) -> usize {
        self.shared.counters.connections.load(SeqCst)
    }

    pub fn failed_handshakes(&self) -> usize {
        self.shared.counters.failed_handshakes.load(SeqCst)
    }

    /// Those of clients' watches. See [`Settings::tears_events`].
    pub fn torn_events(&self) -> usize {
        self.shared.counters.torn_events.load(SeqCst)
    }

    fn incarnation(&self) -> &Incarnation {
        &self.running.as_ref().expect("the stand-in is dead").0
    }

    fn runner(&self) -> &dyn Runner {
        &*self.running.as_ref().expect("the stand-in is dead").1
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        self.kill();
    }
}

/// What runs one incarnation of a stand-in.
trait Runner: Send {
    fn close_port(&self);
    fn freeze(&self);
    fn ignore_dials(&self);
    /// Undoes both of those.
    fn thaw(&self);
    fn kill(self: Box<Self>);
}

/// What outlives a restart.
struct Shared {
    address: SocketAddr,
    store: Store,
    acceptor: tls::Acceptor,
    authenticator: auth::Authenticator,
    settings: watch::Sender<Settings>,
    script: Mutex<Vec<script::Rule>>,
    seen: Mutex<Vec<Arc<Seen>>>,
    counters: Counters,
}

/// What tests can count of a stand-in.
#[derive(Default)]
struct Counters {
    accepted: AtomicUsize,
    failed_handshakes: AtomicUsize,
    torn_events: AtomicUsize,
    connections: Arc<AtomicUsize>,
    watches: Arc<AtomicUsize>,
}

/// A guard that adds one to a counter while it lives.
struct CountGuard(Arc<AtomicUsize>);

impl CountGuard {
    fn new(counter: &Arc<AtomicUsize>) -> Self {
        counter.fetch_add(1, SeqCst);
        Self(counter.clone())
    }
}

impl Drop for CountGuard {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

/// One run of a stand-in, which holds what a restart loses.
struct Incarnation {
    shared: Arc<Shared>,
    start_revision: u64,
    caches: Mutex<HashMap<String, events::Cache>>,
    shutdown: watch::Sender<Option<Shutdown>>,
    bookmarks: watch::Sender<()>,
}

impl Incarnation {
    fn settings(&self) -> Settings {
        self.shared.settings.borrow().clone()
    }
}
