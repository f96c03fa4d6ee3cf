//! One downstream connection: who is on it, and which backend it stays with.

mod certificate;
mod credential;
mod watch_headers;

use std::cell::{Cell, RefCell};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::{Rc, Weak};

use http::{HeaderMap, header};
use rustls::pki_types::CertificateDer;
use tokio::sync::{Mutex, Notify};
use tokio::time::timeout;

use self::certificate::Certificate;
pub use self::credential::Credential;
use self::credential::has_token;
use self::watch_headers::WatchHeaders;
use super::HttpProxy;
use super::memory::Memory;
use crate::kube::status::{LocalError, Reason};
use crate::policy::fleet::balance::{Constraints, VersionFloor};
use crate::policy::ids::{BackendId, BackendSet};
use crate::policy::watch::quiet_spans::QuietSpans;
use crate::proxy::intercept::connection::Connection;
use crate::proxy::permit::{ConnectionPermit, OVER_LIMIT_TIMEOUT};
use crate::upstream::cluster::{Cluster, Interest};
use crate::upstream::pool::AuthKind;

/// One downstream connection, which all of its requests share.
pub struct Client {
    pub http_proxy: &'static HttpProxy,
    pub address: IpAddr,
    pub port: u16,
    /// Gone when its connection is, though some of its work may still be winding up.
    pub permit: Weak<ConnectionPermit>,
    pub is_over_limit: bool,
    pub backend: Cell<Option<BackendId>>,
    /// Its requests have gone to another backend.
    pub moved: Notify,
    certificate: Option<Certificate>,
    /// Random. It also breaks ties between backends.
    pub id: u64,
    /// Held while a new token of its is being checked.
    pub token_check: Mutex<()>,
    pub memory: Memory,
    pub watch_headers: WatchHeaders,
    pub quiet_spans: RefCell<QuietSpans>,
    pub intercepted: Option<Rc<Connection>>,
}

impl Client {
    pub fn new(
        http_proxy: &'static HttpProxy,
        chain: &[CertificateDer<'static>],
        peer: SocketAddr,
        permit: &Rc<ConnectionPermit>,
        intercepted: Option<Rc<Connection>>,
    ) -> Self {
        Self {
            address: peer.ip().to_canonical(),
            port: peer.port(),
            permit: Rc::downgrade(permit),
            is_over_limit: permit.is_over_limit,
            certificate: Certificate::new(http_proxy.shared.cluster, chain),
            intercepted,
            ..Self::own(http_proxy)
        }
    }

    /// For apilane's own requests, which come from no connection.
    pub fn own(http_proxy: &'static HttpProxy) -> Self {
        Self {
            http_proxy,
            address: Ipv4Addr::LOCALHOST.into(),
            port: 0,
            permit: Weak::new(),
            is_over_limit: false,
            backend: Cell::new(None),
            moved: Notify::new(),
            certificate: None,
            id: fastrand::u64(..),
            token_check: Mutex::new(()),
            memory: Memory::for_client(&http_proxy.shared.totals.memory),
            watch_headers: WatchHeaders::default(),
            quiet_spans: RefCell::default(),
            intercepted: None,
        }
    }

    pub fn cluster(&self) -> &'static Cluster {
        self.http_proxy.shared.cluster
    }

    /// Starts a task that works for this client.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        match &self.intercepted {
            Some(connection) => connection.spawn(Box::pin(task)),
            None => drop(tokio::task::spawn_local(task)),
        }
    }

    /// Whether its requests go only to the local apiserver.
    pub fn is_pinned(&self) -> bool {
        self.intercepted.as_ref().is_some_and(|it| it.is_pinned.get())
    }

    /// Whether its watchdog wants it gone. Whoever retires it also wakes the connection's task.
    pub fn is_retired(&self) -> bool {
        self.intercepted.as_ref().is_some_and(|it| it.watchdog().is_retired())
    }

    /// Resolves when the connection is to take no more requests.
    pub async fn until_draining(&self) {
        let cluster = self.cluster();
        // With no client CA the listener passes TLS through, so only a new connection can work.
        let is_unjudged = || {
            let keys = &cluster.config().keys;
            self.certificate.is_some() && keys.is_front_proxy() && keys.client_cas().is_empty()
        };
        let stopping = async move {
            while !cluster.is_stopping() && !is_unjudged() {
                cluster.changed(Interest::Config).await;
            }
        };
        match self.is_over_limit {
            true => drop(Box::pin(timeout(OVER_LIMIT_TIMEOUT, stopping)).await),
            false => stopping.await,
        }
    }

    pub fn constraints(&self, floor: VersionFloor, auth_kind: AuthKind) -> Constraints {
        let certificate = auth_kind == AuthKind::FrontProxy;
        let shown = self.certificate.as_ref().filter(|_| certificate);
        let mut excluded = shown.map(Certificate::refusing).unwrap_or_default();
        if self.is_pinned() {
            excluded = excluded.union(self.cluster().fleet().all_but_local());
        }
        let current = self.backend.get();
        Constraints {
            current,
            floor,
            certificate,
            excluded,
            tie_breaker: self.id as usize,
            ..Constraints::default()
        }
    }

    /// The backends that would take a request for someone else's, beyond those that `constraints` excludes.
    pub fn disagreeing(&self, credential: &Credential, headers: &HeaderMap) -> BackendSet {
        let shown =
            self.certificate.as_ref().filter(|_| credential.auth_kind() == AuthKind::FrontProxy);
        shown.map(|shown| shown.disagreeing(credential, headers)).unwrap_or_default()
    }

    /// In the apiserver's order: a good certificate wins, a bad one yields to a token, and a bad
    /// one alone is an error rather than anonymous.
    pub fn authenticate(&self, headers: &HeaderMap) -> Result<Credential, LocalError> {
        let Some(certificate) = &self.certificate else {
            return Ok(if has_token(headers) { self.token(headers) } else { Credential::Nothing });
        };
        let current = self.backend.get();
        let constraints = Constraints {
            current,
            certificate: true,
            tie_breaker: self.id as usize,
            ..Constraints::default()
        };
        match certificate.authenticate(headers, constraints) {
            Some(Ok(credential)) => Ok(credential),
            Some(Err(error)) if error.yields_to_token() && has_token(headers) => {
                Ok(self.token(headers))
            }
            Some(Err(error)) => {
                Err(Reason::Unauthorized.because(format!("the client certificate {error}")))
            }
            None => Err(Reason::NoBackend.because(format!(
                "no apiserver is available: {}",
                self.cluster().explain(&constraints)
            ))),
        }
    }

    fn token(&self, headers: &HeaderMap) -> Credential {
        let tokens = self.http_proxy.tokens.borrow();
        Credential::Token(headers.get(header::AUTHORIZATION).map(|it| tokens.id(it.as_bytes())))
    }
}
