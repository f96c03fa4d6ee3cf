//! CPU per event from real apiservers. Several of them deliver in larger bursts than one does, which
//! changes the cost more than the front does. So each front is measured both ways.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use apilane_kit::Error;
use apilane_kit::proxy::Proxy;
use apilane_kit::real::{APISERVERS, Cluster};
use apilane_kit::wait;
use tokio::time::sleep;

use crate::common::front::{self, Front, Running};
use crate::common::markdown::{rounded, table};
use crate::common::meter::Meter;
use crate::common::sample::Sample;
use crate::common::watches::WATCHES_A_CONNECTION;
use crate::watches::{change, deliver, open};
use crate::{api, config};

const WATCHES: usize = 4000;
const CHANGES: usize = 8;
const REPEATS: usize = 5;
/// The best peer on this line of `cost`.
const PEER: Front = Front::EnvoyL7;

/// Nothing if the peer is not installed.
pub async fn measure(cluster: &Cluster) -> Result<String, Error> {
    if Front::installed(&[PEER]).is_empty() {
        return Ok(String::new());
    }
    let path = api::config_maps(&cluster.client(APISERVERS[0]), "changing").await?;
    let set_ups = [(Front::ApilaneHttp, 1), (PEER, 1), (Front::ApilaneHttp, 3), (PEER, 3)];
    let mut costs = set_ups.map(|_| Vec::new());
    for repeat in 1..=REPEATS {
        for ((front, sources), costs) in set_ups.into_iter().zip(&mut costs) {
            let running = start(cluster, front, &APISERVERS[..sources]).await;
            let cost = micros_per_event(cluster, &running, &path).await?;
            eprintln!("events, {repeat} of {REPEATS}: {front} before {sources}: {cost:.1} µs");
            costs.push(cost);
        }
    }
    let [ours_on_one, theirs_on_one, ours_on_three, theirs_on_three] = &costs;
    let rows = [
        row("Both on one apiserver", ours_on_one, theirs_on_one),
        row("Both on three", ours_on_three, theirs_on_three),
        row("apilane on one and the peer on three", ours_on_one, theirs_on_three),
    ];
    Ok(table(&["CPU per watch event (µs)", "apilane-http", &PEER.to_string(), "Ratio"], &rows))
}

async fn start(cluster: &Cluster, front: Front, backends: &[SocketAddr]) -> Running {
    if front == PEER {
        let three = [0, 1, 2].map(|index| backends[index % backends.len()]);
        return front.start(&cluster.node_dir(0), three, &[]).await;
    }
    let spread = "discovery.endpoints = false\nlocal_backend = 'none'";
    let proxy =
        Proxy::start(front::apilane(), &(config::http(cluster, backends) + spread), &[]).await;
    for &backend in backends {
        proxy.wait_for_front_proxy(backend).await;
        proxy.wait_for_state(backend, "ready").await;
    }
    Running::Apilane(proxy)
}

async fn micros_per_event(cluster: &Cluster, front: &Running, path: &str) -> Result<f64, Error> {
    let (admin, watcher) = (cluster.client(APISERVERS[0]), cluster.client(front.address()));
    let serves = async || watcher.get(path).await.is_ok_and(|answer| answer.status.is_success());
    wait::until("the front serves", serves).await;
    let version = change(&admin, path).await?;
    let watches = open(&watcher, path, version, WATCHES, WATCHES_A_CONNECTION).await;
    // The first burst pays for buffers that later ones reuse.
    let (mut watches, _) = deliver(watches, &admin, path, Instant::now()).await?;

    let meter = Meter::new(front.process().ok_or("the front is no process")?.id());
    let at_rest = meter.stopwatch();
    sleep(Duration::from_secs(1)).await;
    let (resting_load, stopwatch) = (at_rest.read().load(), meter.stopwatch());
    for _ in 0..CHANGES {
        (watches, _) = deliver(watches, &admin, path, Instant::now()).await?;
    }
    Ok(stopwatch.read().micros_beyond(resting_load) / (WATCHES * CHANGES) as f64)
}

fn row(label: &str, ours: &[f64], theirs: &[f64]) -> Vec<String> {
    let ratios = Sample::from_iter(ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs));
    let [ours, theirs] = [ours, theirs].map(|costs| Sample::from_iter(costs.iter().copied()));
    let cell = |costs: &Sample| rounded(costs.median()) + &costs.range(rounded);
    let ratio = format!("{:.2}×{}", ours.median() / theirs.median(), ratios.range(rounded));
    vec![label.to_owned(), cell(&ours), cell(&theirs), ratio]
}
