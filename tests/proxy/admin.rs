//! The admin routes, the log, and SIGTERM.

use std::time::Duration;

use apilane_kit::process::Signal;
use apilane_kit::standin::Fault;
use apilane_kit::wait;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::oneshot;

use crate::cluster::{Cluster, Mode, PODS, create, get, more_probes, named, served_by};

in_both_modes!(sigterm_lets_a_write_in_flight_finish, sigterm_gives_up_on_a_hung_request);

#[tokio::test]
async fn readyz_follows_the_backends_and_livez_does_not() {
    let (mut cluster, proxy, _) = Cluster::behind(Mode::Tcp, &[]).await;
    assert_eq!(proxy.admin_get("/readyz").await.status, 200);

    cluster.kill_all();
    wait::until("/readyz fails", async || proxy.admin_get("/readyz").await.status == 503).await;
    assert_eq!(proxy.admin_get("/livez").await.status, 200);
    let page = proxy.admin_get("/readyz").await;
    for server in cluster.all() {
        assert!(page.text().contains(&server.address().to_string()), "{page:?}");
    }

    cluster.c.restart();
    wait::until("/readyz passes", async || proxy.admin_get("/readyz").await.status == 200).await;
}

#[tokio::test]
async fn the_admin_listener_is_no_way_to_the_api() {
    let (cluster, proxy, _) = Cluster::behind(Mode::Http, &[]).await;
    assert_eq!(proxy.admin_get(PODS).await.status, 404);

    let mut socket = TcpStream::connect(proxy.admin).await.unwrap();
    socket.write_all(b"POST /livez HTTP/1.1\r\nhost: admin\r\n\r\n").await.unwrap();
    let mut status_line = [0; 12];
    socket.read_exact(&mut status_line).await.unwrap();
    assert!(status_line.starts_with(b"HTTP/1.1 4"), "{status_line:?}");
    assert!(cluster.seen("").is_empty());
}

#[tokio::test]
async fn a_change_of_state_is_one_log_line_that_says_why() {
    let (cluster, proxy, _) = Cluster::behind(Mode::Tcp, &[]).await;
    cluster.b.set(|b| b.failing = vec!["etcd"]);
    proxy.wait_for_state(cluster.b.address(), "degraded").await;
    more_probes(&cluster.b, 3).await;

    let mut changes = proxy.logged("backend state changed");
    changes.retain(|line| line["from"] == "ready");
    assert_eq!(changes.len(), 1, "{changes:?}");
    assert_eq!(changes[0]["backend"], cluster.b.address().to_string());
    assert_eq!(changes[0]["to"], "degraded");
    assert!(changes[0]["why"].as_str().unwrap().contains("etcd"), "{changes:?}");
}

#[tokio::test]
async fn metrics_count_clients_work_by_kind() {
    let (cluster, proxy, client) = Cluster::behind(Mode::Http, &[]).await;
    create(&client, "web").await;
    served_by(&client).await;
    served_by(&client).await;
    let _watch = cluster.watch(&client).await;

    for (kind, count) in [("read", 2.0), ("write", 1.0), ("watch", 1.0), ("upgrade", 0.0)] {
        proxy.wait_for_metric("apilane_requests_total", &[("kind", kind)], count).await;
    }
    proxy.wait_for_metric("apilane_connections_total", &[("mode", "http")], 1.0).await;
    let local = [("backend", &*cluster.a.address().to_string())];
    proxy.wait_for_metric("apilane_backend_active", &local, 1.0).await;
    proxy.wait_for_metric("apilane_backend_local", &local, 1.0).await;
    assert_eq!(proxy.metric("apilane_backend_local", &[]).await, 1.0);
}

#[tokio::test]
async fn nothing_secret_reaches_the_log_or_the_metrics() {
    let (cluster, proxy, _) = Cluster::behind(Mode::Http, &[]).await;
    let client = cluster.anonymous(&proxy).token("token-hunter2");
    cluster.a.once("POST", Fault::RunThenClose);
    assert_eq!(create(&client, "web").await.status, 504);
    assert_eq!(get(&client, &format!("{PODS}/private-name")).await.status, 404);

    let metrics = proxy.admin_get("/metrics").await;
    assert!(!metrics.text().contains("hunter2") && !metrics.text().contains("private-name"));
    let log = proxy.process.log();
    assert!(!log.contains("hunter2") && !log.contains("PRIVATE KEY"), "{log}");
}

async fn sigterm_lets_a_write_in_flight_finish(mode: Mode) {
    let (cluster, mut proxy, client) =
        Cluster::behind(mode, &[("shutdown_timeout", "'15s'")]).await;
    let (release, held) = oneshot::channel();
    cluster.a.once("POST", Fault::Hold(held));
    let write = tokio::spawn(async move { create(&client, "web").await });
    wait::until("the write arrives", async || !cluster.seen("POST").is_empty()).await;

    proxy.process.signal(Signal::TERM);
    wait::until("the port closes", async || TcpStream::connect(proxy.address()).await.is_err())
        .await;
    release.send(()).unwrap();
    assert_eq!(write.await.unwrap().status, 201);
    assert!(proxy.process.exited(Duration::from_secs(10)).await.success());
}

async fn sigterm_gives_up_on_a_hung_request(mode: Mode) {
    let (cluster, mut proxy, client) =
        Cluster::behind(mode, &[("shutdown_timeout", "'200ms'")]).await;
    cluster.a.once("POST", Fault::Hang);
    tokio::spawn(async move { client.post(PODS, &named("web")).await });
    wait::until("the write arrives", async || !cluster.seen("POST").is_empty()).await;

    proxy.process.signal(Signal::TERM);
    assert!(proxy.process.exited(wait::DEADLINE).await.success());
}

#[tokio::test]
async fn sigterm_ends_watches_cleanly() {
    let (cluster, mut proxy, client) =
        Cluster::behind(Mode::Http, &[("shutdown_timeout", "'5s'")]).await;
    let mut watch = cluster.watch(&client).await;
    cluster.expect_alive(&mut watch).await;

    proxy.process.signal(Signal::TERM);
    watch.expect_end().await;
    assert!(proxy.process.exited(wait::DEADLINE).await.success());
}
