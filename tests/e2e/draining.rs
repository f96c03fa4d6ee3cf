//! `apilane drain`, with two control-plane nodes' apilanes and a worker's, all under load.

use std::path::Path;
use std::time::Duration;

use apilane_kit::process::Signal;
use apilane_kit::proxy::Proxy;
use apilane_kit::real::{APISERVERS, Cluster, NODES, audit};
use apilane_kit::wait;
use serde_json::{Value, json};

use crate::support::api::Api;
use crate::support::front::LOCAL;
use crate::support::load::Load;
use crate::support::program::{PROGRAM, run};
use crate::support::watcher::Watcher;

pub async fn a_drained_apiserver_restarts_and_nobody_notices(cluster: &mut Cluster) {
    let api = Api::of(cluster, 2);
    let maps = api.namespace("drain").await + "/configmaps";
    let kubelet = cluster.pki.ca.client("system:node:one", &["system:nodes"]);
    let kubelet = cluster.kubeconfig(APISERVERS[LOCAL], &kubelet);
    let proxies = [
        start(&["--mode=http", "--pki-dir", text(&cluster.node_dir(LOCAL))]).await,
        start(&["--mode=http", "--pki-dir", text(&cluster.node_dir(1))]).await,
        start(&["--supervise", "--kubeconfig", text(&kubelet)]).await,
    ];
    let clients = proxies.each_ref().map(|proxy| cluster.client(proxy.address()));
    let watch = Watcher::open(&clients[0], &api.watch_from_now(&maps).await).await;
    let loads = [
        Load::start(&clients[0], &maps),
        Load::start(&clients[1], &maps),
        // `tcp` mode closes in the middle of a pause, and a busy machine can stall for half a short one.
        Load::with_pause(&clients[2], &maps, Duration::from_secs(1)),
    ];
    for load in &loads {
        load.progress().await;
    }

    let admin = cluster.kubeconfig(APISERVERS[LOCAL], &cluster.admin);
    let command = async |line: &str, node: usize, user: &Path| {
        let (host, own) = (APISERVERS[node], proxies[0].admin);
        let line = format!("{line} {host} -o json --admin {own} --kubeconfig {}", text(user));
        run(&line).await.json()
    };
    let refused = command("drain", LOCAL, &kubelet).await;
    assert!(error(&refused).contains("only a cluster administrator"), "{refused}");
    let drained = command("drain --wait", LOCAL, &admin).await;
    assert_eq!(drained["changed"], true, "{drained}");
    assert!(drained["still_serves"]["watches"].as_u64() > Some(0), "{drained}");
    for proxy in &proxies {
        assert_eq!(local(proxy).await["active"], 0);
    }
    assert_eq!(command("drain", LOCAL, &admin).await["changed"], false);

    cluster.apiservers[LOCAL].signal(Signal::KILL);
    cluster.restart(LOCAL, audit::FLAGS).await;
    for (proxy, load) in proxies.iter().zip(&loads) {
        proxy.wait_for_state(APISERVERS[LOCAL], "ready").await;
        load.progress().await;
        assert_eq!(local(proxy).await["active"], 0);
    }

    let short = command("drain --for 5s --wait", 1, &admin).await;
    assert!(error(&short).contains("give a longer --for"), "{short}");
    assert_eq!(command("drain", 1, &admin).await["changed"], true);
    let last = command("drain", 2, &admin).await;
    assert!(error(&last).contains("would leave no ready apiserver"), "{last}");
    assert_eq!(command("undrain", 1, &admin).await["changed"], true);

    let mut created = 0;
    for (index, load) in loads.into_iter().enumerate() {
        let outcome = load.stop().await;
        assert_eq!(outcome.failures, [""; 0], "through proxy {index}");
        created += outcome.created;
    }
    proxies[2].crash_worker().await;
    wait::until("the next worker follows the drain", async || {
        local(&proxies[2]).await["drain"]["in_force"] == true
    })
    .await;

    assert_eq!(command("undrain", LOCAL, &admin).await["changed"], true);
    for proxy in &proxies {
        proxy.wait_for_metric("apilane_backend_drained", &[], 0.0).await;
    }
    api.create(&maps, json!({"metadata": {"name": "last"}})).await;
    let events = watch.events_until("last").await;
    assert_eq!((events.len(), watch.has_ended()), (created + 1, false));
}

/// Each takes the first apiserver for its local one, so all of them have to leave it.
async fn start(flags: &[&str]) -> Proxy {
    let config = format!("backends = {:?}", APISERVERS.map(|address| address.to_string()));
    let proxy = Proxy::start(PROGRAM, &config, flags).await;
    for node in NODES {
        proxy.wait_for_state(APISERVERS[node], "ready").await;
    }
    proxy
}

async fn local(proxy: &Proxy) -> Value {
    proxy.status().await["backends"][LOCAL].take()
}

fn error(report: &Value) -> &str {
    report["error"].as_str().unwrap_or_default()
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}
