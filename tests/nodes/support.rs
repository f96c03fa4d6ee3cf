//! What the tests share. Nothing here checks apilane.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use apilane_kit::client::Client;
use apilane_kit::cluster::get;
use apilane_kit::process::Signal;
use apilane_kit::proxy::Proxy;
use apilane_kit::real::{APISERVERS, Cluster, NODES};
use apilane_kit::wait;
use serde_json::{Value, json};
use tokio::time::timeout;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_apilane");
pub const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";

/// An apilane that intercepts. Dropping it stops it cleanly, so that it leaves nothing in the slice.
pub struct Interceptor(Proxy);

impl Interceptor {
    /// Returns once it has the port, and can use each apiserver that runs.
    pub async fn start(cluster: &mut Cluster, node: usize, config: &str) -> Self {
        Self::start_with_whole_config(
            cluster,
            node,
            &format!("shutdown_timeout = '200ms'\n{config}"),
        )
        .await
    }

    pub async fn start_with_whole_config(cluster: &mut Cluster, node: usize, config: &str) -> Self {
        let proxy = cluster.intercept(PROGRAM, node, config).await;
        for backend in NODES {
            if cluster.apiservers[backend].exit_status().is_none() {
                proxy.wait_for_front_proxy(APISERVERS[backend]).await;
            }
        }
        await_interception(&cluster.client(APISERVERS[node])).await;
        Self(proxy)
    }

    pub async fn everywhere(cluster: &mut Cluster, config: &str) -> [Self; 3] {
        [
            Self::start(cluster, 0, config).await,
            Self::start(cluster, 1, config).await,
            Self::start(cluster, 2, config).await,
        ]
    }

    /// Kills the supervisor and the worker, before either can tidy up.
    pub async fn kill(&mut self) {
        let worker = self.signal_worker(Signal::STOP).await;
        self.process.signal(Signal::STOP);
        apilane_kit::process::signal_id(worker, Signal::KILL);
        self.process.kill();
    }
}

impl Deref for Interceptor {
    type Target = Proxy;

    fn deref(&self) -> &Proxy {
        &self.0
    }
}

impl DerefMut for Interceptor {
    fn deref_mut(&mut self) -> &mut Proxy {
        &mut self.0
    }
}

impl Drop for Interceptor {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.process.stop();
        }
    }
}

/// Whether apilane answers a new connection. No apiserver agrees to this ALPN name.
pub async fn is_intercepted(client: &Client) -> bool {
    let asking = client.clone().also_offering("apilane-publishes");
    let tls = wait::within("a handshake", wait::DEADLINE, asking.dial()).await.unwrap();
    tls.get_ref().1.alpn_protocol() == Some(b"apilane-publishes")
}

pub async fn await_interception(client: &Client) {
    wait::until("apilane has the port", async || {
        let asking = client.clone().also_offering("apilane-publishes");
        let dialed = timeout(Duration::from_secs(5), asking.dial()).await;
        matches!(dialed, Ok(Ok(tls)) if tls.get_ref().1.alpn_protocol() == Some(b"apilane-publishes"))
    })
    .await;
}

/// The pod's client of one node, as when kube-proxy has chosen that one.
pub fn pod_at(cluster: &Cluster, node: usize) -> Client {
    let client = Client::new(APISERVERS[node], &cluster.pki).on(&cluster.hosts().pod.network());
    client.authority("10.96.0.1").token(cluster.token())
}

pub async fn read(client: &Client, path: &str) -> Value {
    get(client, path).await.success().unwrap().json()
}

pub async fn watch_from_now(client: &Client) -> String {
    let list = read(client, CONFIG_MAPS).await;
    let version = list["metadata"]["resourceVersion"].as_str().unwrap();
    format!("{CONFIG_MAPS}?watch=true&allowWatchBookmarks=true&resourceVersion={version}")
}

/// Creates a ConfigMap, and returns its revision.
pub async fn change(client: &Client) -> u64 {
    let map = json!({"metadata": {"generateName": "change-"}});
    let created = client.post(CONFIG_MAPS, &map).await.unwrap().success().unwrap().json();
    created["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
}
