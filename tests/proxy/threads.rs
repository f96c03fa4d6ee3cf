//! The real threads of `threads = 2`.

use std::fs;
use std::process::Command;

use apilane_kit::process::Signal;
use apilane_kit::proxy::Proxy;
use apilane_kit::traffic::Traffic;
use serde_json::json;

use crate::cluster::{Cluster, Mode, PROGRAM, served_by};

const TWO: &[(&str, &str)] = &[("threads", "2")];

fn status_page(proxy: &Proxy) -> String {
    let admin = proxy.admin.to_string();
    let output = Command::new(PROGRAM).args(["status", "--admin", &admin]).output().unwrap();
    String::from_utf8(output.stdout).unwrap()
}

/// How often each data thread beside the main one has waited for something.
async fn waits(proxy: &Proxy) -> Vec<u64> {
    let threads = fs::read_dir(format!("/proc/{}/task", proxy.status().await["pid"])).unwrap();
    let statuses = threads.filter_map(|it| fs::read_to_string(it.ok()?.path().join("status")).ok());
    let waits = statuses.filter(|it| it.starts_with("Name:\tdata-")).map(|status| {
        let line = status.lines().find_map(|it| it.strip_prefix("voluntary_ctxt_switches:"));
        line.unwrap().trim().parse().unwrap()
    });
    waits.collect()
}

#[tokio::test]
async fn both_threads_carry_work_and_top_adds_it_up() {
    let (_cluster, proxy, client) = Cluster::behind(Mode::Http, TWO).await;
    let (clients, before) = ([client.reconnected(), client], waits(&proxy).await);
    for client in clients.iter().cycle().take(200) {
        served_by(client).await;
    }
    let waited =
        Vec::from_iter(waits(&proxy).await.iter().zip(before).map(|(now, then)| now - then));
    assert!(waited.len() == 2 && waited.iter().all(|&count| count >= 20), "{waited:?}");
    let callers = &proxy.admin_get("/top").await.json()["callers"];
    assert_eq!((&callers[0]["requests"], &callers[1]), (&json!(200), &json!(null)));
}

#[tokio::test]
async fn no_thread_loses_a_read_or_an_event_in_a_crash() {
    let (mut cluster, proxy, client) = Cluster::behind(Mode::Http, TWO).await;
    let other = client.reconnected();
    let mut watches = [cluster.watch(&client).await, cluster.watch(&other).await];
    let readers = [Traffic::reads(&client).await, Traffic::reads(&other).await];
    assert_eq!(proxy.status().await["thread_connections"], json!([1, 1]));
    cluster.a.kill();
    let revision = cluster.store.touch("pods", "web");
    for (watch, reader) in watches.iter_mut().zip(readers) {
        watch.expect(revision).await;
        reader.expect_no_failure().await;
    }
}

#[tokio::test]
async fn status_counts_the_connections_of_each_thread() {
    let (_cluster, proxy, client) = Cluster::behind(Mode::Http, TWO).await;
    let other = client.reconnected();
    tokio::join!(served_by(&client), served_by(&other));
    let page = status_page(&proxy);
    assert!(page.contains("\n2 threads beside the main one, 1 + 1 connections\n"), "{page}");
}

#[tokio::test]
async fn a_reload_says_that_the_number_of_threads_needs_a_restart() {
    let (cluster, mut proxy, _client) = Cluster::behind(Mode::Http, TWO).await;
    proxy.reload(&cluster.toml(Mode::Http, &[("threads", "3")])).await;
    proxy.wait_for_log("the number of threads changes only at a restart").await;
    assert_eq!(proxy.status().await["thread_connections"], json!([0, 0]));
    let page = status_page(&proxy);
    assert!(page.contains("\n! the number of threads changes to 3 only at a restart\n"), "{page}");

    proxy.reload(&cluster.toml(Mode::Http, TWO)).await;
    assert_eq!(proxy.status().await["pending_threads"], json!(null));
}

#[tokio::test]
async fn a_worker_that_is_told_to_stop_comes_back_with_the_new_number_of_threads() {
    let cluster = Cluster::start();
    let mut proxy = cluster.proxy_with(Mode::Http, TWO, &["--supervise"]).await;
    proxy.reload(&cluster.toml(Mode::Http, &[("threads", "3")])).await;
    proxy.signal_worker(Signal::TERM).await;
    proxy.wait_for_log("restarting the worker").await;

    served_by(&cluster.client(&proxy)).await;
    assert_eq!(waits(&proxy).await.len(), 3);
    assert_eq!(proxy.status().await["pending_threads"], json!(null));
}
