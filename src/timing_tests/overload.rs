//! Apiservers that queue requests or stall by turns, where a direct connection would only be slow.

use std::time::Duration;

use apilane_kit::cluster::{Mode, create, served_by, times_in};
use apilane_kit::standin::{Fault, Seen, StandIn};
use apilane_kit::wait;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::{Cluster, paused};

in_both_modes!(stalls_by_turns_fail_no_write_and_add_no_handshake);

#[test]
fn a_full_queue_is_no_hang_whoever_apilane_is() {
    paused(async {
        tokio::join!(
            a_queued_write_is_left_alone(Mode::Tcp, None),
            a_queued_write_is_left_alone(Mode::Tcp, Some("kubeconfig")),
            a_queued_write_is_left_alone(Mode::Http, None),
            a_queued_write_is_left_alone(Mode::Http, Some("identity.group")),
        );
    });
}

async fn a_queued_write_is_left_alone(mode: Mode, identity_key: Option<&str>) {
    let cluster = Cluster::start();
    let node = cluster.pki.ca.client("system:node:one", &["system:nodes"]);
    let kubeconfig = cluster.kubeconfig(cluster.a.address(), &node);
    let identity =
        identity_key.map(|key| (key, if key == "kubeconfig" { &*kubeconfig } else { "'apilane'" }));
    let proxy = cluster.launch_proxy(mode, identity.as_slice()).await;
    proxy.wait_for_metric("apilane_backend_state", &[("state", "ready")], 3.0).await;
    let client = cluster.anonymous(&proxy).token("token-bob");

    let (release, held) = oneshot::channel();
    cluster.a.once("POST", Fault::Hold(held));
    cluster.a.script(|seen| (!is_exempt(seen)).then_some(Fault::Hang));
    let (answer, ()) = tokio::join!(create(&client, "web"), async {
        sleep(LONG).await;
        drop(release);
    });
    assert_eq!(answer.status, 201);
    assert_eq!(times_in(&proxy, &cluster.a, "suspect").await, 0.0, "{mode:?} {identity_key:?}");
}

/// As in the flow schemas `probes` and `exempt`.
fn is_exempt(seen: &Seen) -> bool {
    let mut groups = seen.user.iter().flat_map(|user| &user.groups);
    ["/healthz", "/livez", "/readyz"].contains(&seen.head.uri.path())
        || groups.any(|group| group == "system:masters")
}

#[test]
fn a_backend_that_waits_for_etcd_is_not_taken_for_a_silent_one() {
    paused(async {
        let (cluster, proxy, _) = Cluster::behind(Mode::Http, &[]).await;
        cluster.a.script(|seen| (seen.head.uri.path() != "/livez").then_some(Fault::Hang));
        proxy.wait_for_state(cluster.a.address(), "suspect").await;
        sleep(LONG).await;
        assert_eq!(times_in(&proxy, &cluster.a, "down").await, 0.0);
    });
}

#[test]
fn the_connection_that_showed_a_backend_to_be_alive_is_not_kept_for_ever() {
    paused(async {
        let (cluster, proxy, _) = Cluster::behind(Mode::Http, &[]).await;
        cluster.a.script(|seen| (seen.head.uri.path() != "/livez").then_some(Fault::Hang));
        sleep(LONG).await;
        cluster.a.clear_script();
        proxy.wait_for_state(cluster.a.address(), "ready").await;
        sleep(Duration::from_secs(30)).await;
        let soon_after = cluster.a.connections();
        sleep(Duration::from_secs(40)).await;
        assert_eq!(cluster.a.connections(), soon_after - 1);
    });
}

#[test]
fn a_watch_follows_its_client_off_a_backend_that_keeps_its_work() {
    paused(async {
        let (cluster, proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        let mut watch = cluster.watch(&client).await;
        cluster.all().into_iter().for_each(StandIn::freeze);
        sleep(Duration::from_secs(4)).await;
        cluster.all().into_iter().for_each(StandIn::thaw);
        served_by(&client).await;
        let revision = cluster.store.revision();
        cluster.a.set(|a| (a.failing, a.cache_stuck_at) = (vec!["etcd"], Some(revision)));
        proxy.wait_for_state(cluster.a.address(), "degraded").await;
        sleep(Duration::from_millis(1600)).await;
        assert_eq!(served_by(&client).await, cluster.a.address());

        cluster.a.once("GET", Fault::RunThenReset);
        assert_ne!(served_by(&client).await, cluster.a.address());
        let follows = cluster.expect_alive(&mut watch);
        wait::within("the watch follows", Duration::from_millis(200), follows).await;
    });
}

async fn stalls_by_turns_fail_no_write_and_add_no_handshake(mode: Mode) {
    let (cluster, proxy, client) = Cluster::behind(mode, &[]).await;
    let mut watch = cluster.watch(&client).await;
    served_by(&client).await;
    cluster.all().into_iter().for_each(StandIn::freeze);
    sleep(STALL).await;
    cluster.all().into_iter().for_each(StandIn::thaw);
    served_by(&client).await;

    let (release, held) = oneshot::channel();
    cluster.a.once("POST", Fault::Hold(held));
    let newcomer = client.reconnected();
    let (answer, ()) = tokio::join!(create(&client, "web"), async {
        wait::until("it arrives", async || !cluster.seen("POST").is_empty()).await;
        cluster.a.freeze();
        tokio::join!(served_by(&newcomer), async {
            sleep(STALL).await;
            drop(release);
            cluster.a.thaw();
        });
    });
    assert_eq!(answer.status, 201);
    watch.expect(cluster.store.revision()).await;
    assert_eq!(client.dials(), 1);
    assert_eq!(times_in(&proxy, &cluster.a, "down").await, 0.0);
    for server in cluster.all() {
        assert_eq!(server.failed_handshakes(), 0);
    }
}

/// Longer than it takes to cut the connections to a backend that hangs.
const LONG: Duration = Duration::from_secs(5);
/// Long enough for that too, but over before a dial that began with it times out.
const STALL: Duration = Duration::from_millis(2500);
