//! Many quiet watches of one resource, whose cursors one second watch brings up to date.

use std::time::Duration;

use apilane_kit::client::Client;
use apilane_kit::cluster::{Mode, PODS, restart};
use apilane_kit::proxy::Proxy;
use apilane_kit::standin::{Answer, Fault, Seen, StandIn, Store};
use apilane_kit::watch::Watch;
use serde_json::json;
use tokio::time::sleep;

use super::{Cluster, paused};

const WATCHES: usize = 60;
const PAUSE: Duration = Duration::from_secs(5);

/// Each is of the one pod whose name is its index.
async fn watch_each(cluster: &Cluster, client: &Client) -> Vec<Watch> {
    let (from, mut watches) = (cluster.store.revision(), Vec::new());
    for name in 0..WATCHES {
        let query =
            format!("watch=true&resourceVersion={from}&fieldSelector=metadata.name%3D{name}");
        watches.push(Watch::open(client, &format!("{PODS}?{query}")).await);
    }
    watches
}

fn touch_pod(store: &Store, name: &str) -> u64 {
    store.write("pods", json!({ "metadata": { "namespace": "default", "name": name } }));
    store.revision()
}

async fn expect_all_alive(cluster: &Cluster, watches: &mut [Watch]) {
    for (name, watch) in watches.iter_mut().enumerate() {
        watch.expect(touch_pod(&cluster.store, &name.to_string())).await;
    }
}

/// Returns its path, and the version that its client last saw.
async fn end_a_refreshed_watch<P>(
    cluster: &mut Cluster,
    proxy: &Proxy<P>,
    client: &Client,
) -> (String, String) {
    let (path, from) = (cluster.watch_path(), cluster.store.revision().to_string());
    let watch = Watch::open(client, &path).await;
    cluster.store.touch("leases", "scheduler");
    restart(proxy, &mut cluster.b).await;
    sleep(PAUSE).await;
    assert_eq!(proxy.metric("apilane_watch_cursors_refreshed_total", &[]).await, 1.0);
    drop(watch);
    sleep(PAUSE).await;
    (path, from)
}

fn is_of_all_pods(seen: &Seen) -> bool {
    seen.is_own() && seen.head.uri.path() == "/api/v1/pods"
}

#[test]
fn a_rolling_restart_costs_a_few_requests_however_many_watch() {
    paused(async {
        let (mut cluster, proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        let (mut watches, store) = (watch_each(&cluster, &client).await, cluster.store.clone());
        for server in cluster.all_mut() {
            touch_pod(&store, "not-watched");
            store.touch("leases", "scheduler");
            restart(&proxy, server).await;
            sleep(PAUSE).await;
        }
        expect_all_alive(&cluster, &mut watches).await;

        let own = cluster.all().map(|server| server.seen_own("/pods")).concat();
        assert!(own.len() < WATCHES / 2, "{} requests", own.len());
        for seen in own.iter().filter(|seen| is_of_all_pods(seen)) {
            assert_eq!(seen.user.as_ref().unwrap().username, "system:apilane");
            assert!(seen.header("accept").unwrap().contains("as=PartialObjectMetadata;"));
        }
    });
}

#[test]
fn the_next_watch_from_the_clients_own_old_version_gets_no_410() {
    paused(async {
        let (mut cluster, proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        let (path, store) = (cluster.watch_path(), cluster.store.clone());
        let first = Watch::open(&client, &path).await;
        for server in cluster.all_mut() {
            store.touch("leases", "scheduler");
            restart(&proxy, server).await;
            sleep(PAUSE).await;
        }
        drop(first);
        sleep(PAUSE).await;
        let missed = store.touch("pods", "web");
        Watch::open(&client, &path).await.expect(missed).await;
    });
}

#[test]
fn after_an_outage_that_could_be_a_restore_the_next_watch_starts_where_its_client_says() {
    paused(async {
        for asks_during_outage in [false, true] {
            let (mut cluster, proxy, client) = Cluster::behind(Mode::Http, &[]).await;
            let (path, from) = end_a_refreshed_watch(&mut cluster, &proxy, &client).await;
            cluster.all_mut().into_iter().for_each(StandIn::kill);
            sleep(PAUSE / 5).await;

            let asked = cluster.a.seen("watch=true").len();
            let next = async {
                sleep(if asks_during_outage { Duration::ZERO } else { PAUSE * 2 }).await;
                Watch::open(&client, &path).await
            };
            tokio::join!(next, async {
                sleep(Duration::from_millis(10)).await;
                cluster.a.restart();
            });
            assert_eq!(cluster.a.seen("watch=true")[asked].query("resourceVersion"), Some(&*from));
        }
    });
}

#[test]
fn an_outage_of_etcd_alone_could_be_a_restore_too() {
    paused(async {
        let (mut cluster, proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        let (path, from) = end_a_refreshed_watch(&mut cluster, &proxy, &client).await;
        for (failing, state) in [(vec!["etcd"], "degraded"), (vec![], "ready")] {
            cluster.all().into_iter().for_each(|it| it.set(|it| it.failing = failing.clone()));
            for server in cluster.all() {
                proxy.wait_for_state(server.address(), state).await;
            }
        }
        let _next = Watch::open(&client, &format!("{path}&timeoutSeconds=77")).await;
        assert_eq!(cluster.seen("timeoutSeconds=77")[0].query("resourceVersion"), Some(&*from));
    });
}

#[test]
fn a_watch_that_has_yet_to_get_a_change_keeps_its_cursor() {
    paused(async {
        let (mut cluster, proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        let from = cluster.store.revision();
        // This stream stays silent, whatever changes.
        let (silent, _source) = Answer::stream("application/json");
        cluster.a.once("metadata.name%3D0", Fault::Answer(silent));
        let mut watches = watch_each(&cluster, &client).await;
        let unsent = touch_pod(&cluster.store, "0");
        cluster.store.touch("leases", "scheduler");
        restart(&proxy, &mut cluster.b).await;
        sleep(PAUSE).await;
        let refreshed = proxy.metric("apilane_watch_cursors_refreshed_total", &[]).await;
        assert_eq!(refreshed, (WATCHES - 1) as f64);

        cluster.a.kill();
        watches[0].expect(unsent).await;
        let moved = cluster.c.seen("metadata.name%3D0");
        assert_eq!(moved[0].query("resourceVersion"), Some(&*from.to_string()));
        expect_all_alive(&cluster, &mut watches).await;
    });
}

#[test]
fn a_change_that_names_no_namespace_could_be_in_any() {
    paused(async {
        let (mut cluster, proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        let (silent, _source) = Answer::stream("application/json");
        cluster.a.once("metadata.name%3D0", Fault::Answer(silent));
        let mut watches = watch_each(&cluster, &client).await;
        let unsent = cluster.store.touch("pods", "0");
        cluster.store.touch("leases", "scheduler");
        restart(&proxy, &mut cluster.b).await;
        sleep(PAUSE).await;
        cluster.a.kill();
        watches[0].expect(unsent).await;
    });
}

#[test]
fn each_watch_is_refreshed_alone_if_apilane_may_not_watch_the_resource() {
    paused(async {
        let (mut cluster, proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        let forbidden = || Fault::Answer(Answer::status(403, "Forbidden", "forbidden"));
        cluster.a.script(move |seen| is_of_all_pods(seen).then(forbidden));
        let mut watches = watch_each(&cluster, &client).await;
        cluster.store.touch("leases", "scheduler");
        restart(&proxy, &mut cluster.b).await;
        restart(&proxy, &mut cluster.c).await;
        sleep(PAUSE).await;
        assert!(cluster.a.seen_own("/pods").iter().any(|seen| is_of_all_pods(seen)));
        cluster.a.kill();
        expect_all_alive(&cluster, &mut watches).await;
    });
}

#[test]
fn one_cursor_that_the_cache_has_dropped_does_not_spoil_the_batch() {
    paused(async {
        let (mut cluster, proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        let path = format!("{}&fieldSelector=metadata.name%3Dold", cluster.watch_path());
        let _old = Watch::open(&client, &path).await;
        sleep(PAUSE).await;
        touch_pod(&cluster.store, "first");
        touch_pod(&cluster.store, "second");
        cluster.a.set(|a| a.cache_capacity = Some(1));
        let _watches = watch_each(&cluster, &client).await;
        cluster.store.touch("leases", "scheduler");
        restart(&proxy, &mut cluster.b).await;
        sleep(PAUSE).await;

        let refreshed = proxy.metric("apilane_watch_cursors_refreshed_total", &[]).await;
        let own = cluster.a.seen_own("/pods").len();
        assert!(refreshed == WATCHES as f64 && own < WATCHES / 2, "{refreshed}, {own}");
    });
}
