//! Watches even out again after their backends have been away.

use std::time::Duration;

use apilane_kit::client::Client;
use apilane_kit::cluster::{Mode, restart};
use apilane_kit::standin::{Answer, Fault, StandIn};
use apilane_kit::watch::Watch;
use tokio::time::sleep;

use super::{Cluster, paused};

const WATCHES: usize = 30;

async fn open(cluster: &Cluster, client: &Client) -> Vec<Watch> {
    let mut watches = Vec::new();
    for _ in 0..WATCHES {
        watches.push(cluster.watch(&client.reconnected()).await);
    }
    watches
}

/// Every watch must get each change of those minutes once, and nothing else.
async fn keep_changing(cluster: &Cluster, watches: &mut [Watch], minutes: u32) {
    for _ in 0..minutes * 20 {
        let revision = cluster.store.touch("pods", "web");
        for watch in &mut *watches {
            watch.expect(revision).await;
        }
        sleep(Duration::from_secs(3)).await;
    }
}

#[test]
fn watches_return_to_the_local_backend() {
    paused(async {
        let (mut cluster, proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        let mut watches = open(&cluster, &client).await;
        restart(&proxy, &mut cluster.a).await;
        sleep(Duration::from_secs(50)).await;
        assert_eq!(cluster.a.watches(), 0);
        keep_changing(&cluster, &mut watches, 2).await;
        assert_eq!(cluster.all().map(StandIn::watches), [WATCHES, 0, 0]);
    });
}

#[test]
fn a_watch_that_soon_ends_is_not_moved_back_but_its_successor_goes_there() {
    paused(async {
        let (mut cluster, proxy, client) = Cluster::behind(Mode::Http, &[]).await;
        let path = format!("{}&timeoutSeconds=", cluster.watch_path());
        let mut short = Watch::open(&client, &format!("{path}290")).await;
        let _long = Watch::open(&client, &format!("{path}600")).await;
        restart(&proxy, &mut cluster.a).await;
        sleep(Duration::from_secs(285)).await;
        assert_eq!(cluster.a.watches(), 1);
        short.expect_end().await;
        let _successor = cluster.watch(&client).await;
        assert_eq!(cluster.all().map(StandIn::watches), [2, 0, 0]);
    });
}

#[test]
fn with_no_local_backend_they_even_out_and_then_stay() {
    paused(async {
        let (mut cluster, proxy, client) =
            Cluster::behind(Mode::Http, &[("local_backend", "'none'")]).await;
        let mut watches = open(&cluster, &client).await;
        for server in cluster.all_mut() {
            restart(&proxy, server).await;
            sleep(Duration::from_secs(10)).await;
        }
        assert_eq!(cluster.c.watches(), 0);
        keep_changing(&cluster, &mut watches, 4).await;
        let spread = cluster.all().map(StandIn::watches);
        assert!(spread.iter().all(|&count| count * 10 <= WATCHES / 3 * 13), "{spread:?}");

        let asked = cluster.seen("watch=true").len();
        sleep(Duration::from_secs(200)).await;
        assert_eq!(cluster.seen("watch=true").len(), asked);
    });
}

#[test]
fn a_watch_that_the_local_backend_refuses_stays_and_soon_stops_asking() {
    paused(async {
        let faults: [fn() -> Fault; 3] = [
            || Fault::Hang,
            || Fault::Answer(Answer::status(401, "Unauthorized", "Unauthorized")),
            || Fault::Answer(Answer::status(429, "TooManyRequests", "try again")),
        ];
        for fault in faults {
            let (mut cluster, proxy, client) = Cluster::behind(Mode::Http, &[]).await;
            let path = format!("{}&allowWatchBookmarks=true", cluster.watch_path());
            let mut informer = Watch::open(&client, &path).await;
            restart(&proxy, &mut cluster.a).await;
            let asked = cluster.a.seen("watch=true").len();
            cluster.a.always("watch=true", fault);
            sleep(Duration::from_secs(600)).await;
            assert_eq!(cluster.a.seen("watch=true").len(), asked + 3);
            cluster.expect_alive(&mut informer).await;
        }
    });
}
