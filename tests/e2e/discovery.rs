//! An apiserver joins and leaves, as seen with each kind of credentials under real RBAC.

use std::time::Duration;

use apilane_kit::client::Client;
use apilane_kit::process::Signal;
use apilane_kit::proxy::Proxy;
use apilane_kit::real::{APISERVERS, Cluster, FOURTH};
use apilane_kit::wait;
use apilane_kit::watch::Watch;

use crate::support::components::START_LIMIT;
use crate::support::front::LOCAL;
use crate::support::kubectl::Kubectl;

const CONFIG: &str = "local_backend = 'none'
health = { interval = '250ms', hold = '250ms' }
discovery = { interval = '250ms', forget_after = '1s' }
identity.group = 'apilane'";

pub async fn fourth_apiserver_is_found_used_and_forgotten(cluster: &mut Cluster) {
    let (seed, keys) = (APISERVERS[LOCAL].to_string(), cluster.node_dir(LOCAL));
    let start =
        async |flags: &[&str]| Proxy::start(env!("CARGO_BIN_EXE_apilane"), CONFIG, flags).await;
    let http =
        start(&["--mode=http", "--backend", &seed, "--pki-dir", keys.to_str().unwrap()]).await;
    http.wait_for_log("let apilane's user list EndpointSlices").await;
    let rbac = concat!("apply -f ", env!("CARGO_MANIFEST_DIR"), "/config/rbac.yaml");
    let mut apply = Kubectl::admin(cluster, APISERVERS[LOCAL]).spawn(rbac);
    assert!(apply.exited(wait::DEADLINE).await.success());

    let mut proxies = vec![http];
    for (user, groups) in
        [("system:kube-controller-manager", &[][..]), ("system:node:one", &["system:nodes"])]
    {
        let kubeconfig =
            cluster.kubeconfig(APISERVERS[LOCAL], &cluster.pki.ca.client(user, groups));
        proxies.push(start(&["--kubeconfig", kubeconfig.to_str().unwrap()]).await);
    }
    for proxy in &proxies {
        proxy.wait_for_metric("apilane_backend_state", &[("state", "ready")], 3.0).await;
    }

    let mut fourth = cluster.spawn_fourth();
    for proxy in &proxies {
        let found = async || (metric(proxy, "apilane_backend_listed").await == 1.0).then_some(());
        wait::some("the fourth is found", START_LIMIT, found).await;
        expect_used(proxy, &cluster.client(proxy.address())).await;
    }

    fourth.signal(Signal::TERM);
    for proxy in &proxies {
        wait::some("the fourth is forgotten", Duration::from_secs(30), async || {
            let lines = proxy.logged("backend forgotten");
            lines.iter().any(|line| line["backend"] == FOURTH.to_string()).then_some(())
        })
        .await;
        assert_eq!(proxy.status().await["backends"].as_array().unwrap().len(), 3);
        assert_eq!(proxy.metric("apilane_discovery_failing", &[]).await, 0.0);
    }
}

/// New connections are spread, so one soon gets its events from the fourth.
async fn expect_used(proxy: &Proxy, client: &Client) {
    wait::until("the fourth serves a watch", async || {
        let client = client.reconnected();
        let mut watch = Watch::open(&client, "/api/v1/namespaces?watch=true").await;
        assert_eq!(watch.event().await.kind, "ADDED");
        metric(proxy, "apilane_backend_active").await > 0.0
    })
    .await;
}

async fn metric(proxy: &Proxy, name: &str) -> f64 {
    proxy.metric(name, &[("backend", &FOURTH.to_string())]).await
}
