//! Watches whose fate depends on how long a backend hangs or stays away.

use std::time::Duration;

use apilane_kit::client::{Client, Protocol, request};
use apilane_kit::cluster::{Mode, PODS, SHORT_OUTAGE_WAIT, get, restart, served_by};
use apilane_kit::standin::{Answer, Fault};
use apilane_kit::tunnel::{SPDY, expect_echo, open_tunnel};
use apilane_kit::wait;
use apilane_kit::watch::Watch;
use http::Method;
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::sync::oneshot;
use tokio::time::Instant;
use tokio::time::sleep;

use super::{Cluster, paused};

#[test]
fn informers_of_aggregated_and_legacy_paths_end_cleanly_when_their_backend_hangs() {
    paused(async {
        let (cluster, _proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        let from = format!("allowWatchBookmarks=true&resourceVersion={}", cluster.store.revision());
        let mut watches = [
            Watch::open(&client, &format!("/apis/metrics.k8s.io/v1beta1/pods?watch=true&{from}"))
                .await,
            Watch::open(&client, &format!("/api/v1/watch/pods?{from}")).await,
        ];
        let revision = cluster.store.touch("pods", "web");
        for watch in &mut watches {
            watch.expect(revision).await;
        }
        cluster.a.freeze();
        for watch in &mut watches {
            watch.expect_end().await;
        }
    });
}

/// 400 informers on the first backend, which the others take `delay` each to accept.
async fn slow_to_move(cluster: &Cluster, client: &Client, delay: Duration) -> Vec<Watch> {
    let path = format!("{}&allowWatchBookmarks=true", cluster.watch_path());
    let mut informers = Vec::new();
    for _ in 0..400 {
        informers.push(Watch::open(client, &path).await);
    }
    for server in [&cluster.b, &cluster.c] {
        server.script(move |seen| {
            let (release, held) = oneshot::channel();
            seen.query("watch")?;
            tokio::spawn(async move { (sleep(delay).await, release).0 });
            Some(Fault::Hold(held))
        });
    }
    informers
}

#[test]
fn each_of_more_informers_than_can_move_in_time_has_moved_or_ended_within_two_seconds() {
    paused(async {
        let (cluster, proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        let mut informers = slow_to_move(&cluster, &client, Duration::from_millis(400)).await;
        cluster.a.freeze();
        proxy.wait_for_state(cluster.a.address(), "suspect").await;
        let (began, revision) = (Instant::now(), cluster.store.touch("pods", "web"));
        let mut moved = 0;
        for informer in &mut informers {
            if let Some(event) = informer.next().await.unwrap() {
                assert_eq!(event.revision, revision);
                moved += 1;
            }
        }
        assert!(began.elapsed() <= Duration::from_secs(2), "{:?}", began.elapsed());
        // There is time for two rounds, and this client has its thread's share of the turns.
        let threads = proxy.status().await["thread_connections"].as_array().unwrap().len();
        assert_eq!(moved, 128 / threads.max(1));
    });
}

#[test]
fn informers_that_wait_for_their_turn_end_when_their_degraded_backend_hangs() {
    paused(async {
        let (cluster, proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        let _informers = slow_to_move(&cluster, &client, Duration::from_millis(1200)).await;
        cluster.a.set(|a| a.failing = vec!["etcd"]);
        proxy.wait_for_state(cluster.a.address(), "degraded").await;
        sleep(Duration::from_secs(2)).await;
        let ended = async || proxy.metric("apilane_watches_ended_total", &[]).await;
        assert_eq!(ended().await, 0.0);
        cluster.a.freeze();
        sleep(Duration::from_secs(2)).await;
        assert!(ended().await > 128.0, "{} ended", ended().await);
    });
}

#[test]
fn what_cannot_move_or_recover_outlasts_a_pause_of_its_apiserver() {
    paused(async {
        let (cluster, proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        let from = format!("watch=true&resourceVersion={}", cluster.store.revision());
        let table = client.clone().header("accept", "application/json;as=Table");
        let mut evicted =
            Watch::open(&table, &format!("{PODS}?{from}&labelSelector=app%3Dweb")).await;
        let mut compacted = Watch::open(&client, &format!("/api/v1/events?{from}")).await;
        let mut informer =
            Watch::open(&client, &format!("/api/v1/events?{from}&allowWatchBookmarks=true")).await;
        let mut exec = open_tunnel(&client, SPDY).await;
        let (answer, source) = Answer::stream("text/plain");
        cluster.a.once("/log", Fault::Answer(answer));
        let follow = request(Method::GET, &format!("{PODS}/web/log?follow=true"), "");
        let mut log = client.open(follow).await.unwrap();

        cluster.a.freeze();
        for server in [&cluster.b, &cluster.c] {
            server.set(|server| server.cache_capacity = Some(0));
        }
        cluster.store.touch("pods", "not-selected");
        cluster.store.compact();
        assert_eq!(informer.event().await.object["code"], 410);
        proxy.wait_for_state(cluster.a.address(), "down").await;
        cluster.a.thaw();

        cluster
            .store
            .write("pods", json!({ "metadata": { "name": "a", "labels": { "app": "web" } } }));
        evicted.expect(cluster.store.revision()).await;
        compacted.expect(cluster.store.touch("events", "web")).await;
        expect_echo(&mut exec).await;
        source.send("a line".into()).await.unwrap();
        assert_eq!(log.frame().await.unwrap().unwrap().into_data().unwrap(), "a line");
    });
}

#[test]
fn with_no_backend_a_watch_ends_cleanly_but_not_so_soon_that_it_causes_a_relist() {
    paused(async {
        let (mut cluster, proxy, client) = Cluster::behind(Mode::Http, SHORT_OUTAGE_WAIT).await;
        let began = Instant::now();
        let mut over_http2 = cluster.watch(&client).await;
        let mut over_http1 = cluster.watch(&client.protocol(Protocol::Http1)).await;
        cluster.kill_all();
        over_http2.expect_end().await;
        assert!(began.elapsed() >= Duration::from_secs(1), "ended after {:?}", began.elapsed());
        over_http1.expect_end().await;
        proxy.wait_for_metric("apilane_watches_ended_total", &[], 2.0).await;
    });
}

#[test]
fn a_moved_watch_keeps_its_clients_deadline() {
    paused(async {
        let (mut cluster, _proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        let with_timeout = |seconds| format!("{}&timeoutSeconds={seconds}", cluster.watch_path());
        let mut long = Watch::open(&client, &with_timeout(300)).await;
        let mut short = Watch::open(&client, &with_timeout(1)).await;
        short.expect_end().await;

        cluster.a.kill();
        cluster.expect_alive(&mut long).await;
        let moved = [cluster.b.seen("watch=true"), cluster.c.seen("watch=true")].concat();
        let left: u32 = moved.last().unwrap().query("timeoutSeconds").unwrap().parse().unwrap();
        assert!((298..300).contains(&left), "{left} s are left");
    });
}

#[test]
fn a_websocket_informer_does_not_outlast_its_clients_requests_on_a_slow_backend() {
    paused(async {
        let (cluster, _proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        let switch =
            Answer::text(101, "").header("connection", "Upgrade").header("upgrade", "websocket");
        cluster.a.once("watch=true", Fault::Answer(switch));
        let upgrading = client
            .clone()
            .protocol(Protocol::Http1)
            .header("connection", "Upgrade")
            .header("upgrade", "websocket");
        let path = format!("{}&allowWatchBookmarks=true", cluster.watch_path());
        let response = upgrading.open(request(Method::GET, &path, "")).await.unwrap();
        let mut tunnel = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
        expect_echo(&mut tunnel).await;

        cluster.a.set(|a| a.api_delay = Duration::from_secs(60));
        assert_ne!(served_by(&client).await, cluster.a.address());
        assert!(wait::within("the end", wait::DEADLINE, tunnel.read_u8()).await.is_err());
    });
}

#[test]
fn a_410_is_held_back_briefly_for_a_suspect_that_would_take_the_watch() {
    paused(async {
        for recovers in [true, false] {
            let (mut cluster, proxy, client) = Cluster::behind(Mode::Http, &[]).await;
            let mut watch = cluster.watch(&client).await;
            let revision = cluster.store.revision();
            cluster.a.set(|a| a.cache_stuck_at = Some(revision));
            let missed = cluster.store.touch("pods", "missed");
            restart(&proxy, &mut cluster.b).await;
            cluster.c.freeze();
            proxy.wait_for_state(cluster.c.address(), "suspect").await;
            let asked = cluster.b.seen("watch=true").len();
            cluster.a.kill();
            wait::until("b is asked", async || cluster.b.seen("watch=true").len() > asked).await;
            if recovers {
                sleep(Duration::from_millis(200)).await;
                cluster.c.thaw();
                watch.expect(missed).await;
            } else {
                assert_eq!(watch.event().await.object["code"], 410);
            }
        }
    });
}

#[test]
fn watches_that_wait_for_memory_when_their_apiserver_hangs_move_with_whole_events() {
    paused(async {
        let (cluster, _proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        let mut watches = Vec::new();
        for _ in 0..30 {
            watches.push(cluster.watch(&client.reconnected()).await);
        }
        cluster.a.set(|a| a.tears_events = true);
        let large = json!({ "metadata": { "name": "web" }, "data": "x".repeat(40 << 10) });
        let stored = cluster.store.write("pods", large);
        wait::until("halves are out", async || cluster.a.torn_events() == watches.len()).await;
        // Longer than an event waits for stalled readers.
        sleep(Duration::from_millis(1500)).await;
        cluster.a.freeze();
        for watch in &mut watches {
            assert!(watch.event().await.object == stored);
        }
    });
}

#[test]
fn a_group_that_may_not_list_api_services_delays_no_watch() {
    paused(async {
        let cluster = Cluster::start();
        let forbidden = || Fault::Answer(Answer::status(403, "Forbidden", "forbidden"));
        for server in cluster.all() {
            server.script(move |seen| seen.line().contains("/apiservices").then(forbidden));
        }
        let proxy = cluster.proxy(Mode::Http, &[]).await;
        wait::until("the list is refused", async || {
            cluster.all().iter().any(|server| !server.seen_own("/apiservices").is_empty())
        })
        .await;
        let client = cluster.client(&proxy);
        // A list fills the stand-in's cache.
        get(&client, "/apis/example.com/v1/widgets").await;
        let began = Instant::now();
        Watch::open(&client, "/apis/example.com/v1/widgets?watch=true").await;
        assert!(began.elapsed() < Duration::from_millis(10), "{:?}", began.elapsed());
    });
}
