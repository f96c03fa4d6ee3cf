//! Backends that go silent or slow, and things that only look like it.

use std::time::Duration;

use apilane_kit::cluster::{
    Mode, PODS, create, expect_final_status, get, more_probes, named, served_by,
};
use apilane_kit::standin::{Fault, SERVED_BY, StandIn};
use apilane_kit::traffic::{LEASE, Traffic};
use apilane_kit::wait;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::{Cluster, paused};

in_both_modes!(
    the_lease_survives_a_frozen_apiserver,
    clients_leave_a_host_that_vanished,
    clients_find_the_one_backend_that_returns_from_silence,
    a_slow_webhook_is_no_hang,
    time_in_which_the_proxy_did_not_run_is_held_against_nobody
);

/// <https://github.com/rancher/rke2/issues/6376>
async fn the_lease_survives_a_frozen_apiserver(mode: Mode) {
    let (cluster, proxy, client) = Cluster::behind(mode, &[]).await;
    let leader = Traffic::leader(&client).await;
    cluster.a.freeze();
    leader.expect_lease_kept().await;
    cluster.a.thaw();
    proxy.wait_for_state(cluster.a.address(), "ready").await;
}

/// <https://github.com/kubernetes-sigs/kubespray/issues/2150>
async fn clients_leave_a_host_that_vanished(mode: Mode) {
    let (cluster, _proxy, client) = Cluster::behind(mode, &[]).await;
    let established = Traffic::reads(&client).await;
    cluster.a.vanish();
    assert_ne!(served_by(&client.reconnected()).await, cluster.a.address());
    match mode {
        Mode::Http => established.expect_no_failure().await,
        Mode::Tcp => established.progress().await,
    }
}

/// <https://github.com/deckhouse/deckhouse/issues/9106>
///
/// Only a canary that is exempt from priority and fairness can tell this from a queue.
#[test]
fn the_lease_survives_slow_calls_behind_a_passing_readyz() {
    paused(async {
        let (cluster, _proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        let leader = Traffic::leader(&client).await;
        cluster.a.set(|a| a.api_delay = Duration::from_secs(8));
        leader.expect_lease_kept().await;
        more_probes(&cluster.a, 3).await;
        assert_ne!(served_by(&client.reconnected()).await, cluster.a.address());
    });
}

/// <https://github.com/kubernetes/kubernetes/issues/107678>
async fn clients_find_the_one_backend_that_returns_from_silence(mode: Mode) {
    let (cluster, _proxy, client) = Cluster::behind(mode, &[]).await;
    let leader = Traffic::leader(&client).await;
    cluster.all().into_iter().for_each(StandIn::freeze);
    sleep(LONG).await;
    cluster.b.thaw();
    leader.expect_lease_kept().await;
}

async fn a_slow_webhook_is_no_hang(mode: Mode) {
    let (cluster, _proxy, client) = Cluster::behind(mode, &[]).await;
    let (release, held) = oneshot::channel();
    cluster.a.once("POST", Fault::Hold(held));
    let (answer, ()) = tokio::join!(create(&client, "web"), async {
        sleep(LONG).await;
        drop(release);
    });
    assert_eq!(answer.status, 201);
    assert_eq!(served_by(&client).await, cluster.a.address());
}

async fn time_in_which_the_proxy_did_not_run_is_held_against_nobody(mode: Mode) {
    let (cluster, proxy, client) = Cluster::behind(mode, &[]).await;
    let reads = Traffic::reads(&client).await;
    // The local backend owes an answer when the proxy stops, and is the last to give one.
    cluster.a.set(|a| a.probe_delay = Duration::from_millis(100));
    more_probes(&cluster.a, 1).await;
    proxy.process.freeze();
    cluster.a.freeze();
    sleep(LONG).await;
    proxy.process.thaw();
    more_probes(&cluster.b, 2).await;
    cluster.a.thaw();

    more_probes(&cluster.a, 2).await;
    reads.expect_no_failure().await;
    assert_eq!(proxy.metric("apilane_backend_ejections_total", &[]).await, 0.0);
}

/// <https://github.com/kubernetes/kubernetes/issues/121793>
#[test]
fn a_watch_leaves_a_silent_backend_with_no_request_to_reveal_it() {
    paused(async {
        let (cluster, _proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        let mut watch = cluster.watch(&client).await;
        cluster.a.freeze();
        cluster.expect_alive(&mut watch).await;
        // What the old stream says on waking must not get through.
        cluster.a.thaw();
        wait::until("the old stream is cancelled", async || cluster.a.watches() == 0).await;
        cluster.expect_alive(&mut watch).await;
    });
}

#[test]
fn a_watch_leaves_a_connection_that_alone_has_fallen_silent() {
    paused(async {
        let (cluster, proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        let mut watch = cluster.watch(&client).await;
        sleep(LONG).await;
        cluster.a.once("watch=true", Fault::HangConnection);
        let both = async {
            let mut second = cluster.watch(&client).await;
            cluster.expect_alive(&mut watch).await;
            second.expect(cluster.store.revision()).await;
        };
        wait::within("both watches work", Duration::from_secs(5), both).await;
        assert_eq!(proxy.metric("apilane_backend_ejections_total", &[]).await, 0.0);
    });
}

#[test]
fn tcp_mode_cuts_an_idle_watch_on_a_silent_backend() {
    paused(async {
        let (cluster, _proxy, client) = Cluster::behind(Mode::Tcp, &[]).await;
        let mut watch = cluster.watch(&client).await;
        cluster.a.freeze();
        let end = wait::within("the connection closes", wait::DEADLINE, watch.next()).await;
        assert!(end.is_err(), "{end:?}");
    });
}

#[test]
fn watches_follow_the_lease_off_a_slow_backend() {
    paused(async {
        let (cluster, _proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        let mut watch = cluster.watch(&client).await;
        let leader = Traffic::leader(&client).await;
        let revision = cluster.store.revision();
        cluster.a.set(|a| {
            a.api_delay = Duration::from_secs(8);
            a.cache_stuck_at = Some(revision);
        });
        leader.expect_lease_kept().await;
        wait::within("the watch follows", Duration::from_secs(2), cluster.expect_alive(&mut watch))
            .await;
    });
}

#[test]
fn reads_are_hedged_and_writes_stay_away_long_before_a_backend_is_down() {
    paused(async {
        let (cluster, proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        served_by(&client).await;
        cluster.a.freeze();
        assert_ne!(served_by(&client).await, cluster.a.address());
        proxy.wait_for_state(cluster.a.address(), "suspect").await;
        proxy.wait_for_metric("apilane_retries_total", &[("reason", "hedge")], 1.0).await;
        assert_eq!(create(&client.reconnected(), "web").await.status, 201);
    });
}

#[test]
fn a_client_moves_with_its_hedged_read_from_the_cache() {
    paused(async {
        let (cluster, proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        served_by(&client).await;
        cluster.a.freeze();
        let list = get(&client, &format!("{PODS}?resourceVersion=0")).await;
        cluster.a.thaw();
        proxy.wait_for_state(cluster.a.address(), "ready").await;
        assert_eq!(list.header(SERVED_BY).unwrap(), served_by(&client).await.to_string());
    });
}

#[test]
fn a_renewal_on_a_frozen_backend_is_replayed_and_a_create_is_not() {
    paused(async {
        let (cluster, _proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        let lease = cluster.store.write("leases", named("scheduler"));
        cluster.a.once("PUT", Fault::Hang);
        cluster.a.once("POST", Fault::Hang);
        let (renewal, creation, ()) =
            tokio::join!(client.put(LEASE, &lease), create(&client, "web"), async {
                wait::until("both arrive", async || cluster.a.seen("").len() == 2).await;
                cluster.a.freeze();
            });
        assert_eq!(renewal.unwrap().status, 200);
        expect_final_status(&creation, 504);
        assert_eq!(cluster.seen("POST").len(), 1);
    });
}

/// Longer than it takes to judge a silent backend down, and shorter than a lease.
const LONG: Duration = Duration::from_secs(6);
