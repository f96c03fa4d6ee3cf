//! The bounds on an intercepted connection.

use std::time::Duration;

use apilane_kit::client::Protocol;
use apilane_kit::cluster::{Config, Mode, PODS, get, named, restart, served_by};
use apilane_kit::standin::{Answer, Fault};
use apilane_kit::traffic::LEASE;
use apilane_kit::wait;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep};

use super::{Cluster, paused};

pub const INTERCEPT: Config = &[("intercept", "{}")];
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

async fn seconds_until_closed(mut connection: impl AsyncRead + Unpin) -> u64 {
    let (began, mut sent) = (Instant::now(), Vec::new());
    let end = connection.read_to_end(&mut sent);
    let _reset = wait::within("it is closed", Duration::from_secs(600), end).await;
    began.elapsed().as_secs()
}

#[test]
fn a_connection_that_is_idle_or_slow_with_a_head_is_closed() {
    paused(async {
        let (_cluster, _proxy, client) = Cluster::behind(Mode::Http, INTERCEPT).await;
        // A HEADERS frame that promises a CONTINUATION.
        let open_head = [PREFACE, b"\0\0\x01\x01\0\0\0\0\x01\x82"].concat();
        for (protocol, sent, seconds) in [
            (Protocol::Http2, PREFACE, 90..=105),
            (Protocol::Http2, &open_head, 32..=47),
            (Protocol::Http1, b"", 1..=105),
            (Protocol::Http1, b"GET /version HTTP/1.1\r\nhost: a\r\n\r\n", 1..=105),
            (Protocol::Http1, b"GET /ver", 1..=47),
        ] {
            let mut connection = client.clone().protocol(protocol).dial().await.unwrap();
            connection.write_all(sent).await.unwrap();
            let lasted = seconds_until_closed(connection).await;
            assert!(seconds.contains(&lasted), "{protocol:?}, {sent:?}: {lasted} s");
        }
    });
}

#[test]
fn a_quiet_watch_is_not_idle() {
    paused(async {
        let (cluster, _proxy, client) = Cluster::behind(Mode::Http, INTERCEPT).await;
        for protocol in [Protocol::Http2, Protocol::Http1] {
            let mut watch = cluster.watch(&client.clone().protocol(protocol)).await;
            sleep(Duration::from_secs(320)).await;
            cluster.expect_alive(&mut watch).await;
        }
    });
}

#[test]
fn a_401_that_only_apilane_has_seen_does_not_retire_the_clients_connection() {
    paused(async {
        let (mut cluster, proxy, client) = Cluster::behind(Mode::Http, INTERCEPT).await;
        let mut watch = cluster.watch(&client).await;
        // As when the watch's token has expired since it began.
        cluster.a.script(|seen| {
            let expired = || Fault::Answer(Answer::status(401, "Unauthorized", "Unauthorized"));
            (seen.is_own() && seen.line().contains("/pods")).then(expired)
        });
        let asked = cluster.a.seen_own("/pods").len();
        restart(&proxy, &mut cluster.b).await;
        sleep(Duration::from_secs(40)).await;
        assert!(cluster.a.seen_own("/pods").len() > asked);

        get(&client, PODS).await;
        cluster.expect_alive(&mut watch).await;
        assert_eq!(client.dials(), 1);
    });
}

#[test]
fn frames_that_ask_for_nothing_end_a_connection() {
    paused(async {
        let (_cluster, _proxy, client) = Cluster::behind(Mode::Http, INTERCEPT).await;
        let mut connection = client.dial().await.unwrap();
        let unknown_frame = b"\0\0\0\x63\0\0\0\0\0";
        connection.write_all(&[PREFACE, &unknown_frame.repeat(6000)].concat()).await.unwrap();
        assert_eq!(seconds_until_closed(connection).await, 0);
    });
}

#[test]
fn a_401_costs_its_sender_the_connection() {
    paused(async {
        let (cluster, proxy, _) = Cluster::behind(Mode::Http, INTERCEPT).await;
        for (protocol, token, status, dials) in [
            (Protocol::Http2, "token-bob", 200, 1),
            (Protocol::Http2, "wrong", 401, 3),
            (Protocol::Http1, "token-bob", 200, 1),
            (Protocol::Http1, "wrong", 401, 3),
        ] {
            let client = cluster.anonymous(&proxy).protocol(protocol).token(token);
            for _ in 0..3 {
                assert_eq!(get(&client, PODS).await.status, status);
                sleep(Duration::from_millis(10)).await;
            }
            assert_eq!(client.dials(), dials);
        }
    });
}

#[test]
fn the_lease_reserve_is_only_for_a_connection_that_has_renewed_one() {
    paused(async {
        let config = [INTERCEPT, &[("limits.requests", "5")]].concat();
        let (cluster, _proxy, leader) = Cluster::behind(Mode::Http, &config).await;
        leader.put(LEASE, &named("scheduler")).await.unwrap().success().unwrap();
        let (other, mut watches) = (leader.reconnected(), Vec::new());
        // One source gets four fifths.
        for _ in 0..4 {
            watches.push(cluster.watch(&other).await);
        }
        assert_eq!(get(&other, LEASE).await.status, 429);
        assert_eq!(get(&leader, PODS).await.status, 429);
        assert_eq!(get(&leader, LEASE).await.status, 200);
    });
}

#[test]
fn a_source_is_refused_beyond_its_share_of_connections() {
    paused(async {
        let config = [INTERCEPT, &[("limits.connections", "5")]].concat();
        let (_cluster, _proxy, client) = Cluster::behind(Mode::Http, &config).await;
        let clients = [(); 4].map(|()| client.reconnected());
        for client in &clients {
            served_by(client).await;
        }
        assert!(client.dial().await.is_err());
        drop(clients);
        wait::until("there is room again", async || client.dial().await.is_ok()).await;
    });
}

#[test]
fn a_health_check_with_an_sslv3_hello_gets_an_alert() {
    paused(async {
        let (cluster, proxy, _) = Cluster::behind(Mode::Http, INTERCEPT).await;
        let hello =
            [&[22, 3, 0, 0, 45, 1, 0, 0, 41, 3, 0][..], &[7; 32], &[0, 0, 2, 0, 0x2f, 1, 0]];
        let mut socket = cluster.network.connect(proxy.address()).await.unwrap();
        socket.write_all(&hello.concat()).await.unwrap();
        assert_eq!(socket.read_u8().await.unwrap(), 21);
    });
}

#[test]
fn answers_that_a_client_does_not_read_count_against_it() {
    paused(async {
        let config = [INTERCEPT, &[("limits.requests", "5")]].concat();
        let (_cluster, _proxy, client) = Cluster::behind(Mode::Http, &config).await;
        let mut shut = h2::client::Builder::new();
        let opened =
            shut.initial_window_size(0).handshake::<_, &[u8]>(client.dial().await.unwrap());
        let (mut sender, connection) = opened.await.unwrap();
        tokio::spawn(connection);
        let mut answers = Vec::new();
        for _ in 0..50 {
            let request = http::Request::get(format!("https://kubernetes{PODS}")).body(()).unwrap();
            answers.push(sender.send_request(request, true).unwrap().0.await.unwrap());
        }
        let count = |status: u16, has_body| {
            let same = answers.iter().filter(|it| it.status() == status);
            same.filter(|it| it.body().is_end_stream() != has_body).count()
        };
        assert_eq!([count(200, true), count(429, true), count(429, false)], [4, 32, 14]);
        sleep(Duration::from_secs(301)).await;
        served_by(&client).await;
    });
}

#[test]
fn a_connection_gets_as_many_streams_as_from_an_apiserver() {
    paused(async {
        let (_cluster, _proxy, client) = Cluster::behind(Mode::Http, INTERCEPT).await;
        let (mut sender, connection) =
            h2::client::handshake(client.dial().await.unwrap()).await.unwrap();
        tokio::spawn(connection);
        let request = http::Request::get("https://kubernetes/version").body(()).unwrap();
        sender.send_request(request, true).unwrap().0.await.unwrap();
        assert_eq!(sender.current_max_send_streams(), 100);
    });
}
