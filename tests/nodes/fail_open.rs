//! Who has the port, through each thing that can happen to apilane itself.

use std::fs;
use std::time::Duration;

use apilane_kit::process::{Signal, signal_id};
use apilane_kit::real::{APISERVERS, Cluster};
use apilane_kit::wait;
use apilane_kit::watch::Watch;
use tokio::time::sleep;

use crate::support::{
    Interceptor, await_interception, change, is_intercepted, pod_at, read, watch_from_now,
};

/// The longest that a frozen apilane may keep the port.
const PROMISED: Duration = Duration::from_secs(2);

pub async fn a_killed_or_frozen_apilane_loses_the_port(cluster: &mut Cluster) {
    let mut proxy = Interceptor::start(cluster, 0, "").await;
    let (pod, supervisor) = (pod_at(cluster, 0), proxy.process.id().into());
    let worker = proxy.status().await["pid"].as_u64().unwrap();
    for frozen in [&[supervisor][..], &[worker], &[supervisor, worker]] {
        frozen.iter().for_each(|&id| signal_id(id, Signal::STOP));
        sleep(PROMISED).await;
        assert!(!is_intercepted(&pod).await, "{frozen:?}");
        read(&pod.reconnected(), "/api").await;
        frozen.iter().for_each(|&id| signal_id(id, Signal::CONT));
        await_interception(&pod).await;
    }
    proxy.kill().await;
    assert!(!is_intercepted(&pod).await);
    read(&pod.reconnected(), "/api").await;
}

pub async fn a_workers_restart_and_an_upgrade_keep_the_port(cluster: &mut Cluster) {
    let mut old = Interceptor::start_with_whole_config(cluster, 0, "shutdown_timeout = '8s'").await;
    let pod = pod_at(cluster, 0);
    for _ in 0..3 {
        let killed = old.signal_worker(Signal::KILL).await;
        wait::until("the worker is gone", async || !fs::exists(format!("/proc/{killed}")).unwrap())
            .await;
        assert!(is_intercepted(&pod).await);
    }
    // To wait for a silent client would take longer than the port is held without renewals.
    let _silent = pod.dial().await.unwrap();
    let path = watch_from_now(&pod).await;
    let mut watch = Watch::open(&pod, &path).await;
    // apilane ends no watch in its first second.
    sleep(Duration::from_secs(1)).await;
    old.signal_worker(Signal::TERM).await;
    watch.expect_end().await;
    let again = pod.reconnected();
    let (mut watch, ()) = tokio::join!(Watch::open(&again, &path), async {
        sleep(PROMISED).await;
        assert!(is_intercepted(&pod).await);
    });
    // So the old worker has not taken it.
    watch.expect(change(&pod.reconnected()).await).await;
    let _new = Interceptor::start(cluster, 0, "").await;
    old.process.signal(Signal::TERM);
    wait::until("the old one exits", async || {
        let has_exited = old.process.exit_status().is_some();
        assert!(is_intercepted(&pod).await);
        has_exited
    })
    .await;
}

pub async fn capabilities_are_dropped_and_the_confined_worker_still_works(cluster: &mut Cluster) {
    let state = cluster.scratch("state");
    let config = format!("state_dir = {state:?}\ndiscovery.dns = ['localhost']");
    let mut proxy = Interceptor::start(cluster, 0, &config).await;
    // The first worker began with the capabilities, and a later one could get them back as root.
    for _ in 0..2 {
        let worker = proxy.status().await["pid"].as_u64().unwrap();
        assert_eq!(of_each_thread(proxy.process.id().into(), "CapPrm"), ["0000000000000000"]);
        assert_eq!(of_each_thread(worker, "CapPrm"), ["0000000000000000"]);
        assert_eq!(of_each_thread(worker, "Seccomp"), ["2"]);
        proxy.crash_worker().await;
    }

    proxy.reload_after(|_| cluster.renew_keys(0)).await;
    wait::until("it has looked up a name and saved its list", async || {
        let status = proxy.status().await;
        let mut sources = status["discovery"].as_array().unwrap().iter();
        sources.clone().all(|source| source["error"].is_null())
            && sources.any(|source| source["source"] == "dns")
            && state.join("backends.json").exists()
    })
    .await;
    read(&pod_at(cluster, 0), "/api").await;
    assert_eq!(proxy.metric("apilane_worker_restarts_total", &[]).await, 2.0);
}

/// The different values that a field of `/proc/PID/status` has.
fn of_each_thread(process: u64, field: &str) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten();
    let pages = threads.filter_map(|thread| fs::read_to_string(thread.path().join("status")).ok());
    let value = |page: String| {
        page.lines().find_map(|line| line.strip_prefix(&format!("{field}:\t"))).unwrap().to_owned()
    };
    let mut values = Vec::from_iter(pages.map(value));
    values.dedup();
    values
}

pub async fn older_connections_are_counted(cluster: &mut Cluster) {
    let connect = async |cluster: &Cluster| {
        let mut clients = Vec::new();
        for _ in 0..MANY {
            clients.push(cluster.client(APISERVERS[0]));
            read(clients.last().unwrap(), "/api").await;
        }
        clients
    };
    let older = connect(cluster).await;
    let proxy = Interceptor::start(cluster, 0, "").await;
    let _newer = connect(cluster).await;
    let expect = async |name, count| {
        wait::until(name, async || proxy.metric(name, &[]).await as usize / MANY == count).await;
    };
    expect("apilane_intercept_connections", 1).await;
    expect("apilane_intercept_direct_connections", 1).await;
    drop(older);
    expect("apilane_intercept_direct_connections", 0).await;
}

/// More connections than kube-proxy and its apilane have.
const MANY: usize = 10;
