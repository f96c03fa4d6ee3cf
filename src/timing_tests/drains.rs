//! An apiserver that an operator has drained.

use std::cell::Cell;
use std::time::{Duration, SystemTime};

use apilane_kit::cluster::{Mode, create, served_by};
use apilane_kit::proxy::Proxy;
use apilane_kit::standin::{Answer, Fault, StandIn};
use apilane_kit::tasks::Tasks;
use apilane_kit::traffic::Traffic;
use apilane_kit::wait;
use serde_json::json;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::{Cluster, paused};
use crate::kube::drains::{Drain, Metadata};
use crate::status::Time;

in_both_modes!(
    new_work_avoids_it_through_a_restart_until_it_is_undrained,
    it_is_used_when_nothing_else_is_left,
    a_drain_ends_on_time_even_if_nothing_can_be_read,
);

const LENGTH: Duration = Duration::from_secs(600);

/// With credentials in either mode.
async fn start(mode: Mode) -> (Cluster, Proxy<Tasks>) {
    let cluster = Cluster::start();
    let kubelet = cluster.pki.ca.client("system:node:one", &["system:nodes"]);
    let kubeconfig = cluster.kubeconfig(cluster.a.address(), &kubelet);
    let proxy = cluster.proxy(mode, &[("kubeconfig", &kubeconfig)]).await;
    (cluster, proxy)
}

/// Returns once the proxy has read them.
async fn set_drains(cluster: &Cluster, proxy: &Proxy<Tasks>, servers: &[&StandIn]) {
    let (since, until) = (Time::now(), Time(SystemTime::now() + LENGTH));
    let drains =
        Vec::from_iter(servers.iter().map(|it| Drain { address: it.address(), since, until }));
    let patch: serde_json::Value =
        serde_json::from_str(&Metadata::default().patch(&drains)).unwrap();
    let annotations = Some(&patch["metadata"]["annotations"]).filter(|_| !servers.is_empty());
    let metadata =
        json!({ "name": "kubernetes", "annotations": annotations.unwrap_or(&json!({})) });
    cluster.store.write("endpoints", json!({ "metadata": metadata }));
    proxy.wait_for_metric("apilane_backend_drained", &[], servers.len() as f64).await;
}

async fn new_work_avoids_it_through_a_restart_until_it_is_undrained(mode: Mode) {
    let (mut cluster, proxy) = start(mode).await;
    let local = cluster.a.address();
    set_drains(&cluster, &proxy, &[&cluster.a]).await;
    assert_ne!(served_by(&cluster.client(&proxy)).await, local);

    apilane_kit::cluster::restart(&proxy, &mut cluster.a).await;
    sleep(Duration::from_secs(90)).await;
    assert_ne!(served_by(&cluster.client(&proxy)).await, local);

    set_drains(&cluster, &proxy, &[]).await;
    assert_eq!(served_by(&cluster.client(&proxy)).await, local);
}

async fn it_is_used_when_nothing_else_is_left(mode: Mode) {
    let (mut cluster, proxy) = start(mode).await;
    set_drains(&cluster, &proxy, &[&cluster.a]).await;
    cluster.b.kill();
    cluster.c.kill();
    let client = cluster.client(&proxy);
    assert_eq!(served_by(&client).await, cluster.a.address());
    let mut watch = cluster.watch(&client).await;
    sleep(Duration::from_secs(60)).await;
    cluster.expect_alive(&mut watch).await;
    assert_eq!(proxy.status().await["backends"][0]["drain"]["in_force"], false);

    cluster.b.restart();
    wait::until("the watch leaves", async || cluster.a.watches() == 0).await;
    assert_eq!(served_by(&cluster.client(&proxy)).await, cluster.b.address());
}

async fn a_drain_ends_on_time_even_if_nothing_can_be_read(mode: Mode) {
    let (cluster, proxy) = start(mode).await;
    set_drains(&cluster, &proxy, &[&cluster.a]).await;
    for server in cluster.all() {
        let error = || Fault::Answer(Answer::status(500, "InternalError", "etcd is away"));
        server.script(move |seen| seen.line().contains("/endpoint").then(error));
    }
    sleep(LENGTH - Duration::from_secs(30)).await;
    assert_ne!(served_by(&cluster.client(&proxy)).await, cluster.a.address());
    sleep(Duration::from_secs(32)).await;
    assert_eq!(served_by(&cluster.client(&proxy)).await, cluster.a.address());
}

#[test]
fn in_http_mode_watches_move_and_a_slow_request_finishes_with_no_second_copy() {
    paused(async {
        let (cluster, proxy) = start(Mode::Http).await;
        let client = cluster.client(&proxy);
        let (mut watch, reads) = (cluster.watch(&client).await, Traffic::reads(&client).await);
        let (release, held) = oneshot::channel();
        cluster.a.once("/version", Fault::Hold(held));
        let slow = tokio::spawn(async move { client.get("/version").await });
        wait::until("it arrives", async || !cluster.seen("/version").is_empty()).await;

        set_drains(&cluster, &proxy, &[&cluster.a]).await;
        sleep(Duration::from_secs(2)).await;
        assert_eq!(cluster.a.watches(), 0);
        cluster.expect_alive(&mut watch).await;
        release.send(()).unwrap();
        assert_eq!(slow.await.unwrap().unwrap().status, 200);
        assert_eq!(cluster.seen("/version").len(), 1);
        reads.expect_no_failure().await;
    });
}

#[test]
fn in_tcp_mode_a_connection_closes_in_a_pause_or_else_at_the_deadline() {
    paused(async {
        let (cluster, proxy) = start(Mode::Tcp).await;
        let [busy, stuck] = [(); 2].map(|()| cluster.client(&proxy));
        let mut watches = [cluster.watch(&busy).await, cluster.watch(&stuck).await];
        let (release, held) = oneshot::channel();
        cluster.a.once("POST", Fault::Hold(held));
        cluster.a.once("/stuck", Fault::Hang);
        let write = tokio::spawn(async move { create(&busy, "slow").await });
        let read = tokio::spawn(async move { stuck.get("/stuck").await.map(drop) });

        set_drains(&cluster, &proxy, &[&cluster.a]).await;
        let began = Instant::now();
        sleep(Duration::from_secs(3)).await;
        cluster.a.set(|settings| settings.cache_stuck_at = Some(0));
        release.send(()).unwrap();
        assert_eq!(write.await.unwrap().status, 201);
        while watches[0].next().await.is_ok() {}
        assert!(began.elapsed() < Duration::from_secs(7), "{:?}", began.elapsed());

        assert!(read.await.unwrap().is_err());
        assert!((14..17).contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());
    });
}

#[test]
fn in_tcp_mode_a_client_with_a_steady_pace_is_not_closed_just_before_its_next_request() {
    for gap in [100, 250, 500, 1000, 1500, 2000].map(Duration::from_millis) {
        paused(async {
            let (cluster, proxy) = start(Mode::Tcp).await;
            let client = cluster.client(&proxy);
            let mut watch = cluster.watch(&client).await;
            let next_request = Cell::new(Instant::now());
            let requests = async {
                loop {
                    served_by(&client).await;
                    next_request.set(Instant::now() + gap);
                    sleep(gap).await;
                }
            };
            let margin = async {
                while watch.next().await.is_ok() {}
                next_request.get() - Instant::now()
            };
            let drained = [&cluster.a];
            tokio::select! {
                (margin, ()) = async { tokio::join!(margin, set_drains(&cluster, &proxy, &drained)) } => {
                    assert!(margin >= gap / 4, "{margin:?} before the end of a gap of {gap:?}");
                }
                () = requests => {}
            }
        });
    }
}

#[test]
fn in_tcp_mode_idle_connections_close_after_silences_that_differ() {
    paused(async {
        let (cluster, proxy) = start(Mode::Tcp).await;
        cluster.a.set(|settings| settings.cache_stuck_at = Some(0));
        let mut ends = JoinSet::new();
        for _ in 0..40 {
            let mut watch = cluster.watch(&cluster.client(&proxy)).await;
            ends.spawn(async move {
                while watch.next().await.is_ok() {}
                Instant::now()
            });
        }
        set_drains(&cluster, &proxy, &[&cluster.a]).await;
        let ends = ends.join_all().await;
        let span = *ends.iter().max().unwrap() - *ends.iter().min().unwrap();
        assert!(span > Duration::from_millis(600), "{span:?}");
    });
}

#[test]
fn in_tcp_mode_a_window_update_is_not_taken_for_the_answer() {
    paused(async {
        let (cluster, proxy) = start(Mode::Tcp).await;
        let stream = cluster.client(&proxy).dial().await.unwrap();
        let (mut sender, connection) = h2::client::handshake(stream).await.unwrap();
        tokio::spawn(connection);
        set_drains(&cluster, &proxy, &[&cluster.a]).await;

        let request = http::Request::get("https://kubernetes/version").body(()).unwrap();
        let (answer, mut body) = sender.send_request(request, false).unwrap();
        // Over half of the stand-in's window.
        body.send_data(vec![0; 130 << 10].into(), false).unwrap();
        sleep(Duration::from_secs(5)).await;
        body.send_data(Default::default(), true).unwrap();
        assert_eq!(answer.await.unwrap().status(), 200);
    });
}
