//! `--supervise`: the port stays open through crashes, hangs and upgrades.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use apilane_kit::client::{Client, Protocol};
use apilane_kit::process::{Process, Signal, signal_id};
use apilane_kit::proxy::Proxy;
use apilane_kit::traffic::Traffic;
use apilane_kit::wait;
use http::Request;
use tokio::io::{self, AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use crate::cluster::{Cluster, Mode, PODS, PROGRAM, list, listeners, served_by, unused_address};

in_both_modes!(ten_crashes_refuse_no_dial, an_upgrade_fails_no_new_connection);

const RESTARTS: &str = "apilane_worker_restarts_total";

async fn supervised(mode: Mode) -> (Cluster, Proxy, Client) {
    let cluster = Cluster::start();
    let proxy = cluster.proxy_with(mode, &[], &["--supervise"]).await;
    let client = cluster.client(&proxy);
    (cluster, proxy, client)
}

async fn ten_crashes_refuse_no_dial(mode: Mode) {
    let (_cluster, proxy, client) = supervised(mode).await;
    let (dials, leader) = (Traffic::dials(&client).await, Traffic::leader(&client).await);
    for _ in 0..10 {
        proxy.crash_worker().await;
        dials.progress().await;
    }

    // Each crash may cost the one request that was in flight.
    let failures = dials.failures();
    assert!(failures.len() <= 10, "{failures:?}");
    assert!(failures.iter().all(|why| !why.contains("refused")), "{failures:?}");
    leader.expect_lease_kept().await;
    assert_eq!(proxy.metric(RESTARTS, &[("cause", "exited")]).await, 10.0);
    let lines = proxy.logged("restarting the worker");
    assert_eq!((lines.len(), lines[9]["cause"].as_str()), (10, Some("exited")));
}

#[tokio::test]
async fn a_stopped_worker_is_replaced_and_the_dials_that_waited_are_served() {
    let (_cluster, proxy, client) = supervised(Mode::Http).await;
    let stopped = proxy.signal_worker(Signal::STOP).await;
    wait::until("it has stopped", async || state_of(stopped) == Some('T')).await;

    served_by(&client).await;
    assert_eq!(proxy.metric(RESTARTS, &[("cause", "stuck")]).await, 1.0);
    assert_eq!(proxy.logged("restarting the worker")[0]["cause"], "stuck");
    wait::until("it is reaped", async || state_of(stopped).is_none()).await;
}

#[tokio::test]
async fn a_worker_restarts_with_what_last_loaded_while_the_disk_is_bad() {
    let (cluster, mut proxy, client) = supervised(Mode::Http).await;
    proxy.reload(&cluster.toml(Mode::Http, &[("backends", &list(&[&cluster.b]))])).await;
    proxy.rewrite("bakends = []");
    fs::write(cluster.pki.path("apiserver.key"), "").unwrap();

    proxy.crash_worker().await;
    assert_eq!(served_by(&client).await, cluster.b.address());
    proxy.expect_reload_refused("bakends").await;
}

#[tokio::test]
async fn a_listener_that_a_reload_adds_outlives_a_crash_and_one_that_it_removes_closes() {
    let cluster = Cluster::start();
    let [old, new] = [(); 2].map(|()| (unused_address(), Mode::Tcp));
    let config = [("listener", &*listeners(&[old]))];
    let mut proxy = cluster.proxy_with(Mode::Tcp, &config, &["--supervise"]).await;
    proxy.reload(&cluster.toml(Mode::Tcp, &[("listener", &listeners(&[new]))])).await;
    wait::until("the old port closes", async || TcpStream::connect(old.0).await.is_err()).await;

    proxy.signal_worker(Signal::KILL).await;
    TcpStream::connect(new.0).await.unwrap();
    proxy.wait_for_log("restarting the worker").await;
    served_by(&cluster.client_of(new.0)).await;
}

#[tokio::test]
async fn a_first_worker_that_cannot_start_ends_the_parent_with_its_error() {
    let cluster = Cluster::start();
    let occupant = TcpListener::bind("127.0.0.1:0").unwrap();
    let (taken, backend) = (occupant.local_addr().unwrap(), cluster.a.address());
    for (flags, hint) in [
        (String::new(), "no backends"),
        (format!("--backend {backend} --listen {taken}"), "in use"),
    ] {
        let mut command = Command::new(PROGRAM);
        command.args(["run", "--supervise"]).args(flags.split_whitespace());
        let mut parent = Process::spawn(command, &cluster.pki.path(hint));
        assert_eq!(parent.exited(wait::DEADLINE).await.code(), Some(1));
        let log = parent.log();
        assert!(log.contains(hint) && log.lines().count() == 1, "{log}");
    }
}

#[tokio::test]
async fn a_hang_up_does_not_kill_a_worker_that_is_still_starting() {
    let (_cluster, mut proxy, _) = supervised(Mode::Tcp).await;
    let killed = proxy.signal_worker(Signal::KILL).await;
    wait::within("the next worker", wait::DEADLINE, async {
        while proxy.logged("restarting the worker").is_empty() {
            proxy.process.signal(Signal::HUP);
            tokio::task::yield_now().await;
        }
    })
    .await;
    assert_eq!(state_of(killed), None);
    assert_eq!(proxy.metric(RESTARTS, &[]).await, 1.0);
}

/// h2 answers a GOAWAY with its own, and reports only the broken pipe if the server has closed by then.
fn ignoring_write_errors(
    stream: impl AsyncRead + AsyncWrite + Send + 'static,
) -> impl AsyncRead + AsyncWrite + Unpin {
    let ((reader, mut writer), (near, mut far)) = (io::split(stream), io::duplex(1 << 16));
    tokio::spawn(async move {
        let _closed = io::copy(&mut far, &mut writer).await;
        io::copy(&mut far, &mut io::sink()).await
    });
    io::join(reader, near)
}

#[tokio::test]
async fn a_planned_stop_sends_goaway_ends_watches_cleanly_and_leaves_nothing() {
    for signal in [Signal::TERM, Signal::INT] {
        let (cluster, mut proxy, client) = supervised(Mode::Http).await;
        let worker = proxy.status().await["pid"].as_u64().unwrap();
        let old_style = client.clone().protocol(Protocol::Http1);
        let mut watches = [cluster.watch(&client).await, cluster.watch(&old_style).await];
        let stream = ignoring_write_errors(client.dial().await.unwrap());
        let (mut idle, connection) = h2::client::handshake(stream).await.unwrap();
        let connection = tokio::spawn(connection);
        let head = || Request::get(format!("https://kubernetes{PODS}")).body(()).unwrap();
        idle.send_request(head(), true).unwrap().0.await.unwrap();

        proxy.process.signal(signal);
        for watch in &mut watches {
            watch.expect_end().await;
        }
        wait::within("the connection ends", wait::DEADLINE, connection).await.unwrap().unwrap();
        let error = idle.send_request(head(), true).unwrap_err();
        assert!(error.is_go_away() && error.is_remote(), "{error:?}");
        assert!(proxy.process.exited(wait::DEADLINE).await.success());
        assert_eq!(state_of(worker), None);
        assert!(proxy.logged("closing what is still open").is_empty());
    }
}

#[tokio::test]
async fn only_a_stop_of_the_whole_waits_for_a_lingering_client() {
    let cluster = Cluster::start();
    let settings = [("shutdown_timeout", "'10m'")];
    let mut proxy = cluster.proxy_with(Mode::Tcp, &settings, &["--supervise"]).await;
    let lingering = cluster.client(&proxy);
    served_by(&lingering).await;

    proxy.signal_worker(Signal::TERM).await;
    proxy.wait_for_log("restarting the worker").await;
    assert_eq!(proxy.logged("restarting the worker")[0]["end"], "exit status: 0");
    let lingering = lingering.reconnected();
    served_by(&lingering).await;

    proxy.process.signal(Signal::TERM);
    let limits =
        || Vec::from_iter(proxy.logged("shutting down").into_iter().map(|it| it["limit"].clone()));
    wait::until("the second worker stops", async || limits().len() == 2).await;
    assert_eq!(limits(), ["500ms", "600s"]);
    drop(lingering);
    assert!(proxy.process.exited(wait::DEADLINE).await.success());
}

#[tokio::test]
async fn a_worker_does_not_outlive_its_parent() {
    let (cluster, mut proxy, client) = supervised(Mode::Http).await;
    let worker = proxy.status().await["pid"].as_u64().unwrap();
    let mut watch = cluster.watch(&client).await;

    proxy.process.kill();
    watch.expect_end().await;
    wait::until("it exits", async || matches!(state_of(worker), None | Some('Z'))).await;
    assert!(TcpStream::connect(proxy.address()).await.is_err());
}

async fn an_upgrade_fails_no_new_connection(mode: Mode) {
    let cluster = Cluster::start();
    let listener = listeners(&[(unused_address(), mode)]);
    let instance = async |name| {
        let flags = ["--supervise", "--instance", name];
        let proxy = cluster.proxy_with(mode, &[("listener", &listener)], &flags).await;
        assert_eq!(proxy.status().await["instance"], name);
        proxy
    };
    let mut old = instance("old").await;
    let client = cluster.client(&old).protocol(Protocol::Http1);
    let traffic = Traffic::dials(&client).await;
    let new = instance("new").await;
    wait::until("they share", async || new.metric("apilane_connections_total", &[]).await > 0.0)
        .await;

    // Some of these are still in the old backlog when it closes.
    let worker = old.signal_worker(Signal::STOP).await;
    let dial = |_| {
        let client = client.reconnected();
        tokio::spawn(async move { served_by(&client).await })
    };
    let waiting: Vec<_> = (0..40).map(dial).collect();
    wait::until("the new one has had its share", async || {
        waiting.iter().any(|it| it.is_finished())
    })
    .await;
    old.process.signal(Signal::TERM);
    signal_id(worker, Signal::CONT);

    for dial in waiting {
        dial.await.unwrap();
    }
    assert!(old.process.exited(wait::DEADLINE).await.success());
    traffic.expect_no_failure().await;
}

/// As `ps` shows it; `None` once the process has been reaped.
fn state_of(process: u64) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}
