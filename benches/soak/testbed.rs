//! Three stand-in apiservers behind a supervised apilane with a listener in each mode. It also
//! intercepts the port of the first.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use apilane_kit::client::Client;
use apilane_kit::pki::Pki;
use apilane_kit::proxy::Proxy;
use apilane_kit::standin::{StandIn, Store};
use apilane_kit::wait;
use socket2::Socket;
use tokio::time::sleep;

use crate::common::front;
use crate::common::meter::Meter;
use crate::common::node::NODE;

/// Between looks at apilane. Looking more often would be most of the load.
pub const POLL_INTERVAL: Duration = Duration::from_millis(250);
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// How a client reaches apilane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Http,
    Tcp,
    Intercepted,
}

impl Route {
    pub const ALL: [Self; 3] = [Self::Http, Self::Tcp, Self::Intercepted];
}

/// The proxy under test, its backends and their keys.
pub struct Testbed {
    pub proxy: Proxy,
    pub meter: Meter,
    pub servers: [StandIn; 3],
    pub store: Store,
    pub pki: Pki,
    threads: usize,
    /// The sockets of clients that have vanished. Closing one would tell apilane.
    pub dead_sockets: Vec<Socket>,
}

impl Testbed {
    pub async fn start(threads: usize) -> Self {
        let (pki, store) = (Pki::generate(), Store::default());
        let servers = [NODE, Ipv4Addr::LOCALHOST, Ipv4Addr::LOCALHOST]
            .map(|address| StandIn::start_at(address.into(), &pki, &store));
        let config = config(&pki, &servers, None, threads);
        let proxy = Proxy::start(front::apilane(), &config, &["--supervise"]).await;
        for server in &servers {
            proxy.wait_for_front_proxy(server.address()).await;
        }
        proxy.wait_for_metric("apilane_intercept_active", &[], 1.0).await;
        let meter = Meter::new(proxy.process.id());
        let testbed = Self { proxy, meter, servers, store, pki, threads, dead_sockets: Vec::new() };
        testbed.wait_ready().await;
        testbed
    }

    pub fn address(&self, route: Route) -> SocketAddr {
        match route {
            Route::Http => self.proxy.listeners[0],
            Route::Tcp => self.proxy.listeners[1],
            Route::Intercepted => self.servers[0].address(),
        }
    }

    /// The config file, less the server with that index.
    pub fn config(&self, without: Option<usize>) -> String {
        config(&self.pki, &self.servers, without, self.threads)
    }

    /// With a new certificate, so that whatever apilane keeps for each user would pile up.
    pub fn client(&self, route: Route) -> Client {
        let credential = self.pki.ca.client(&format!("user-{}", fastrand::u32(..)), &["team"]);
        Client::new(self.address(route), &self.pki).certificate(&credential)
    }

    /// Waits until every backend is ready.
    pub async fn wait_ready(&self) {
        let ready =
            async || self.proxy.metric("apilane_backend_state", &[("state", "ready")]).await;
        until("every backend is ready", async || ready().await == 3.0).await;
    }
}

/// A backend returns sooner than by default, since these flap all the time.
fn config(pki: &Pki, servers: &[StandIn; 3], without: Option<usize>, threads: usize) -> String {
    let kept = (0..3).filter(|&index| Some(index) != without);
    let backends = Vec::from_iter(kept.map(|index| servers[index].address().to_string()));
    let port = servers[0].address().port();
    format!(
        r#"
backends = {backends:?}
threads = {threads}
tls.pki_dir = {:?}
intercept = {{ port = {port}, publish = false }}
health = {{ hold = "100ms", return_after = "2s" }}

[[listener]]
address = "127.0.0.1:0"
mode = "http"

[[listener]]
address = "127.0.0.2:0"
mode = "tcp"
"#,
        pki.dir()
    )
}

pub async fn until(what: &str, condition: impl AsyncFn() -> bool) {
    let waiting = async {
        while !condition().await {
            sleep(POLL_INTERVAL).await;
        }
    };
    wait::within(what, WAIT_TIMEOUT, waiting).await;
}
