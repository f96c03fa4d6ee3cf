//! Past each limit comes a quick refusal, while a leader can still renew.

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use apilane_kit::client::{Client, Protocol, Response, request};
use apilane_kit::proxy::Proxy;
use apilane_kit::standin::Fault;
use apilane_kit::traffic::{LEASE, Traffic};
use apilane_kit::wait;
use http::Method;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::cluster::{
    Cluster, Mode, PODS, PROGRAM, expect_final_status, get, listeners, more_probes, named,
    served_by, unused_address,
};

in_both_modes!(running_out_of_descriptors_blames_no_backend);

#[tokio::test]
async fn a_full_tcp_listener_closes_connections_and_leaves_the_other_listener_alone() {
    let both = listeners(&[(); 2].map(|()| (unused_address(), Mode::Tcp)));
    let (cluster, proxy, client) =
        Cluster::behind(Mode::Tcp, &[("listener", &both), ("limits.connections", "2")]).await;
    let held = [client.dial().await.unwrap(), client.dial().await.unwrap()];

    expect_closed(proxy.address()).await;
    assert_eq!(refusals(&proxy, "connections").await, 1.0);
    renew(&cluster.client_of(proxy.listeners[1])).await;
    drop(held);
    proxy.wait_for_metric("apilane_listener_connections", &[], 0.0).await;
    served_by(&client).await;
}

#[tokio::test]
async fn a_full_http_listener_keeps_a_reserve_for_lease_calls() {
    let (cluster, mut proxy, client) =
        Cluster::behind(Mode::Http, &[("limits.connections", "1")]).await;
    served_by(&client).await;
    let late = [Protocol::Http2, Protocol::Http1].map(|protocol| client.clone().protocol(protocol));
    for late in &late {
        expect_overloaded(&get(late, PODS).await, "limits.connections");
        renew(late).await;
    }
    let open = proxy.metric("apilane_listener_connections", &[]).await as usize;
    let _silent = connect(proxy.address(), 1 + 256 - open).await;
    proxy.wait_for_metric("apilane_listener_connections", &[], 257.0).await;
    expect_closed(proxy.address()).await;
    served_by(&client).await;

    proxy.reload(&cluster.toml(Mode::Http, &[("limits.connections", "300")])).await;
    served_by(&client.reconnected()).await;
}

#[tokio::test]
async fn past_the_limit_on_requests_only_lease_calls_get_through() {
    let (cluster, proxy, client) = Cluster::behind(Mode::Http, &[("limits.requests", "2")]).await;
    let watches = [cluster.watch(&client).await, cluster.watch(&client).await];
    let (leases, _) = LEASE.rsplit_once('/').unwrap();
    for path in [PODS, &cluster.watch_path(), leases] {
        expect_overloaded(&get(&client, path).await, "limits.requests");
    }
    renew(&client).await;
    assert_eq!(refusals(&proxy, "requests").await, 3.0);

    drop(watches);
    wait::until("there is room", async || get(&client, PODS).await.status == 200).await;
}

#[tokio::test]
async fn a_full_queue_refuses_all_but_lease_calls() {
    let both = listeners(&[(unused_address(), Mode::Http), (unused_address(), Mode::Tcp)]);
    let config = [("listener", &*both), ("limits.queued_requests", "1")];
    let (mut cluster, proxy, client) = Cluster::behind(Mode::Http, &config).await;
    cluster.kill_all();
    proxy.wait_for_metric("apilane_backend_state", &[("state", "down")], 3.0).await;
    let (reader, leader) = (client.clone(), client.clone());
    let read = tokio::spawn(async move { served_by(&reader).await });
    proxy.wait_for_metric("apilane_requests_total", &[], 1.0).await;
    let renewal = tokio::spawn(async move { renew(&leader).await });
    proxy.wait_for_metric("apilane_requests_total", &[], 2.0).await;

    expect_final_status(&get(&client, PODS).await, 503);
    assert_eq!(get(&client, &cluster.watch_path()).await.status, 429);
    expect_closed(proxy.listeners[1]).await;
    assert_eq!(refusals(&proxy, "queued_requests").await, 3.0);

    cluster.b.restart();
    read.await.unwrap();
    renewal.await.unwrap();
}

/// In bare frames, since a real client obeys the announcement.
#[tokio::test]
async fn a_thousand_streams_are_announced_and_one_more_is_refused() {
    const HEADERS: u8 = 1;
    const RST_STREAM: u8 = 3;
    const SETTINGS: u8 = 4;
    let frame = |kind, flags, stream: u32, payload: &[u8]| {
        [&[0, 0, payload.len() as u8, kind, flags], &stream.to_be_bytes()[..], payload].concat()
    };
    let (_cluster, _proxy, client) = Cluster::behind(Mode::Http, &[]).await;
    let mut bytes =
        [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frame(SETTINGS, 0, 0, &[])].concat();
    // A POST over https, whose body never comes.
    let head = [b"\x83\x87\x01\x01k\x04", &[PODS.len() as u8][..], PODS.as_bytes()].concat();
    bytes.extend((0..=1000).flat_map(|number| frame(HEADERS, 4, 2 * number + 1, &head)));
    let mut connection = client.dial().await.unwrap();
    connection.write_all(&bytes).await.unwrap();

    let mut next = async |wanted| loop {
        let mut header = [0; 9];
        wait::within("a frame", wait::DEADLINE, connection.read_exact(&mut header)).await.unwrap();
        let mut payload = vec![0; u16::from_be_bytes([header[1], header[2]]).into()];
        connection.read_exact(&mut payload).await.unwrap();
        if header[3] == wanted {
            break (u32::from_be_bytes(*header.last_chunk().unwrap()), payload);
        }
    };
    let most_streams = [&[0, 3][..], &1000_u32.to_be_bytes()].concat();
    assert!(next(SETTINGS).await.1.chunks(6).any(|setting| setting == most_streams));
    let refused = u32::from(h2::Reason::REFUSED_STREAM).to_be_bytes();
    assert_eq!(next(RST_STREAM).await, (2001, refused.to_vec()));
    renew(&client).await;
}

#[tokio::test]
async fn a_head_may_have_a_mebibyte_in_a_thousand_lines() {
    let (cluster, _proxy, client) = Cluster::behind(Mode::Http, &[]).await;
    for protocol in [Protocol::Http2, Protocol::Http1] {
        for (lines, length, fits) in
            [(990, 1, true), (1001, 1, false), (10, 100_000, true), (11, 100_000, false)]
        {
            let mut request = request(Method::GET, PODS, "");
            for _ in 0..lines {
                request.headers_mut().append("x-filler", "x".repeat(length).parse().unwrap());
            }
            let status = client.clone().protocol(protocol).send(request).await.unwrap().status;
            let expected = if fits { &[200][..] } else { &[400, 431] };
            assert!(expected.contains(&status.as_u16()), "{protocol:?} {lines}: {status}");
        }
    }
    assert_eq!(cluster.seen(PODS).len(), 4);
}

#[tokio::test]
async fn with_the_memory_for_resends_used_up_only_a_small_body_is_resent() {
    let (cluster, _proxy, client) = Cluster::behind(Mode::Http, &[]).await;
    let is_resent = async |size: usize| {
        cluster.a.once("/refused", Fault::Refuse);
        let object = json!({ "metadata": { "name": "refused" }, "data": "x".repeat(size) });
        let before = cluster.seen("/refused").len();
        let answer = client.put(&format!("{PODS}/refused"), &object).await.unwrap();
        let is_resent = cluster.seen("/refused").len() - before > 1;
        assert_eq!(answer.header("retry-after").is_none(), is_resent, "{answer:?}");
        is_resent
    };
    assert!(is_resent(100 << 10).await);
    assert!(!is_resent(4 << 20).await);

    cluster.a.always("/stuck", || Fault::Hang);
    for _ in 0..3 {
        let (client, path) = (client.clone(), format!("{PODS}/stuck"));
        tokio::spawn(async move {
            client.send(request(Method::PUT, &path, vec![0; (2 << 20) + (16 << 10)])).await
        });
    }
    wait::until("all arrive", async || cluster.a.seen("/stuck").len() == 3).await;
    assert!(!is_resent(100 << 10).await);
    assert!(is_resent(3 << 10).await);
}

#[tokio::test]
async fn a_low_limit_on_descriptors_is_raised_and_then_lowers_the_limit_on_connections() {
    let cluster = Cluster::start();
    let mut command = Command::new("prlimit");
    command.args(["--nofile=32:128", PROGRAM]);
    let proxy = Proxy::start_by(command, &cluster.toml(Mode::Tcp, &[]), &[]).await;
    let traffic = Traffic::leader(&cluster.client(&proxy)).await;
    assert_eq!(proxy.metric("process_max_fds", &[]).await, 128.0);
    let limit = proxy.metric("apilane_listener_connection_limit", &[]).await;
    assert_eq!(proxy.logged("too few descriptors")[0]["limit"], limit);

    let _crowd = connect(proxy.address(), 200).await;
    proxy.wait_for_metric("apilane_refusals_total", &[], 201.0 - limit).await;
    traffic.expect_no_failure().await;
    assert!(proxy.logged("cannot accept").is_empty());
}

async fn running_out_of_descriptors_blames_no_backend(mode: Mode) {
    let (cluster, proxy, client) = Cluster::behind(mode, &[]).await;
    let mut watch = cluster.watch(&client).await;
    served_by(&client).await;

    renew(&client).await;
    proxy.process.limit_descriptors(3);
    let late = client.reconnected();
    let waiting = tokio::spawn(async move { served_by(&late).await });
    // Its probe now needs a new connection, and cannot have one.
    let (closing, closed) = tokio::sync::oneshot::channel::<()>();
    let mut closing = Some(closing);
    cluster.b.script(move |seen| {
        closing.take_if(|_| seen.line().contains("/readyz")).map(|_| Fault::RunThenClose)
    });
    let _dropped = wait::within("a probe loses its connection", wait::DEADLINE, closed).await;
    proxy.wait_for_log("cannot accept connections").await;
    more_probes(&cluster.a, 7).await;
    cluster.expect_alive(&mut watch).await;
    renew(&client).await;
    assert!(!waiting.is_finished());

    proxy.process.limit_descriptors(1024);
    assert_eq!(waiting.await.unwrap(), cluster.a.address());
    let changes = proxy.logged("backend state changed");
    assert!(changes.iter().all(|line| line["to"] != "down"), "{changes:?}");
}

/// A get and an update, as a leader makes them.
async fn renew(client: &Client) {
    let put =
        wait::within("a renewal", wait::DEADLINE, client.put(LEASE, &named("scheduler"))).await;
    assert_eq!(put.unwrap().status, 200);
    assert_eq!(get(client, LEASE).await.status, 200);
}

async fn connect(address: SocketAddr, count: usize) -> Vec<TcpStream> {
    let mut connections = Vec::new();
    for _ in 0..count {
        // The refusal can come before the dial has returned.
        connections.extend(TcpStream::connect(address).await);
    }
    connections
}

/// Sooner than any of the proxy's timers would close it.
async fn expect_closed(address: SocketAddr) {
    let first_byte = async { TcpStream::connect(address).await?.read_u8().await };
    wait::within("it is closed", Duration::from_secs(4), first_byte).await.unwrap_err();
}

#[track_caller]
fn expect_overloaded(answer: &Response, setting: &str) {
    assert_eq!((answer.status.as_u16(), answer.header("retry-after")), (429, Some("1")));
    assert!(answer.json()["message"].as_str().unwrap().contains(setting), "{answer:?}");
}

async fn refusals(proxy: &Proxy, limit: &str) -> f64 {
    proxy.metric("apilane_refusals_total", &[("limit", limit)]).await
}
