//! CPU per event from real apiservers. The cost depends on how many of them share the watches, so
//! each front is measured with one and with three.

use std::time::{Duration, Instant};

use apilane_kit::Error;
use apilane_kit::proxy::Proxy;
use apilane_kit::real::{APISERVERS, Cluster, NODES};
use apilane_kit::wait;
use tokio::time::sleep;

use crate::common::front::{self, Front, RunningFront};
use crate::common::markdown::{rounded, table, verdict};
use crate::common::meter::Meter;
use crate::common::sample::Sample;
use crate::common::watches::WATCHES_PER_CONNECTION;
use crate::watches::{change, deliver, open};
use crate::{api, config};

const WATCHES: usize = 4000;
const CHANGES: usize = 8;
const REST: Duration = Duration::from_secs(1);
const REPEATS: usize = 5;
const TARGET: f64 = 0.9;
/// The best peer on this metric of `cost`.
pub const PEER: Front = Front::EnvoyL7;

/// The number of apiservers that share the watches.
#[derive(Clone, Copy, Debug)]
enum BackendCount {
    One,
    Three,
}

/// The result of one repeat with one front.
struct Run {
    micros: f64,
    /// The share of the watches that the busiest apiserver had.
    busiest: f64,
}

pub async fn measure(cluster: &Cluster) -> Result<String, Error> {
    use BackendCount::{One, Three};
    let path = api::config_maps(&cluster.client(APISERVERS[0]), "changing").await?;
    let set_ups =
        [(Front::ApilaneHttp, One), (PEER, One), (Front::ApilaneHttp, Three), (PEER, Three)];
    let mut runs = set_ups.map(|_| Vec::new());
    for repeat in 1..=REPEATS {
        for ((front, backend_count), runs) in set_ups.into_iter().zip(&mut runs) {
            let run = run(cluster, &start(cluster, front, backend_count).await, &path).await?;
            eprintln!(
                "events, {repeat} of {REPEATS}: {front}, {backend_count:?}: {:.1} µs",
                run.micros
            );
            runs.push(run);
        }
    }
    let [ours_on_one, theirs_on_one, ours_on_three, theirs_on_three] = &runs;
    let rows = [
        row("Both on one apiserver", ours_on_one, theirs_on_one),
        row("Both on three", ours_on_three, theirs_on_three),
        row("Each as usual: apilane on one, the peer on three", ours_on_one, theirs_on_three),
    ];
    let header = [
        "CPU per watch event (µs)",
        "apilane-http",
        &PEER.to_string(),
        "Ratio",
        "Target",
        "Watches on the busiest apiserver",
    ];
    Ok(table(&header, &rows))
}

async fn start(cluster: &Cluster, front: Front, backend_count: BackendCount) -> RunningFront {
    let backends = match (front, backend_count) {
        (Front::ApilaneHttp, BackendCount::Three) => return start_spreading(cluster).await,
        (PEER, BackendCount::One) => [APISERVERS[0]; 3],
        _ => APISERVERS,
    };
    front.start(&cluster.node_dir(0), backends, &[]).await
}

async fn start_spreading(cluster: &Cluster) -> RunningFront {
    let config = config::http(cluster, &APISERVERS) + "local_backend = 'none'";
    let proxy = Proxy::start(front::apilane(), &config, &[]).await;
    for backend in APISERVERS {
        proxy.wait_for_front_proxy(backend).await;
        proxy.wait_for_state(backend, "ready").await;
    }
    RunningFront::Apilane(proxy)
}

async fn run(cluster: &Cluster, front: &RunningFront, path: &str) -> Result<Run, Error> {
    let (admin, watcher) = (cluster.client(APISERVERS[0]), cluster.client(front.address()));
    let serves = async || watcher.get(path).await.is_ok_and(|answer| answer.status.is_success());
    wait::until("the front serves", serves).await;
    let version = change(&admin, path).await?;
    let watches = open(&watcher, path, version, WATCHES, WATCHES_PER_CONNECTION).await;
    // The first burst pays for buffers that later ones reuse.
    let (mut watches, _) = deliver(watches, &admin, path, Instant::now()).await?;

    let meter = Meter::new(front.process().ok_or("the front is no process")?.id());
    sleep(REST).await;
    let at_rest = meter.stopwatch();
    sleep(REST).await;
    let (resting_load, stopwatch) = (at_rest.read().load(), meter.stopwatch());
    for _ in 0..CHANGES {
        (watches, _) = deliver(watches, &admin, path, Instant::now()).await?;
    }
    let micros = stopwatch.read().micros_beyond(resting_load) / (WATCHES * CHANGES) as f64;
    let mut busiest = 0.0_f64;
    for node in NODES {
        busiest = busiest.max(cluster.watches(node, "configmaps").await? as f64 / WATCHES as f64);
    }
    Ok(Run { micros, busiest })
}

fn row(label: &str, ours: &[Run], theirs: &[Run]) -> Vec<String> {
    let pairs = ours.iter().zip(theirs);
    let ratios = Sample::from_iter(pairs.map(|(ours, theirs)| ours.micros / theirs.micros));
    let busiest = [ours, theirs].map(|runs| {
        let shares = Sample::from_iter(runs.iter().map(|run| run.busiest));
        format!("{:.0}%", shares.median() * 100.0)
    });
    let [ours, theirs] =
        [ours, theirs].map(|runs| Sample::from_iter(runs.iter().map(|run| run.micros)));
    let cell = |costs: &Sample| rounded(costs.median()) + &costs.range(rounded);
    let ratio = ours.median() / theirs.median();
    let target = format!("{TARGET}×: {}", verdict(ratio <= TARGET));
    let ratio = format!("{ratio:.2}×{}", ratios.range(rounded));
    vec![label.to_owned(), cell(&ours), cell(&theirs), ratio, target, busiest.join(", ")]
}
