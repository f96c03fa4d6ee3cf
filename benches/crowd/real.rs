//! The crowd on three real apiservers: directly, and with apilane intercepting on each node.

mod objects;

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use apilane_kit::pki::Pki;
use apilane_kit::process::Signal;
use apilane_kit::proxy::Proxy;
use apilane_kit::real::{APISERVERS, Cluster, NODES};
use apilane_kit::wait;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::common::client::User;
use crate::common::front::{self, Front};
use crate::common::markdown::{rounded, table, verdict};
use crate::common::meter::{Meter, Stopwatch};
use crate::crowd::Crowd;
use crate::mix;

const SETTLING: Duration = Duration::from_secs(10);
/// An apiserver with open watches does not exit by itself for a minute.
const GRACE: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_secs(10);
/// After the last restart, so that the watches' way back is counted too.
const RETURN_TIME: Duration = Duration::from_secs(300);

/// What one front's run gave.
struct Figures {
    steady_load: f64,
    /// The part of it that is apilane's own.
    own_load: Option<f64>,
    restart_cpu: f64,
    expired_watches: f64,
    failed_requests: f64,
    /// The fullest apiserver's watches over its share.
    imbalance: f64,
    hang: Option<Hang>,
}

/// How many watches a hung apiserver had, and the seconds until none was left on it.
struct Hang {
    watches: f64,
    seconds: f64,
}

pub async fn measure(fronts: &[Front], size: usize, steady: Duration) -> String {
    eprintln!("starting etcd and three apiservers");
    let mut cluster = Cluster::start_on_hosts(Pki::like_kubeadm(), &[], front::apilane()).await;
    let users = objects::create(&cluster, size).await.expect("the crowd's objects are made");
    let mut columns = Vec::new();
    for front in [Front::ApilaneHttp, Front::Direct].into_iter().filter(|it| fronts.contains(it)) {
        eprintln!("{size} clients through {front}");
        let mut proxies = Vec::new();
        for node in NODES.into_iter().filter(|_| front != Front::Direct) {
            proxies.push(cluster.intercept(front::apilane(), node, "threads = 1").await);
        }
        columns.push((front, run(&mut cluster, &proxies, &users, steady).await));
        proxies.iter_mut().for_each(|proxy| proxy.process.stop());
    }
    report(size, &columns)
}

async fn run(
    cluster: &mut Cluster,
    proxies: &[Proxy],
    users: &[User],
    steady: Duration,
) -> Figures {
    let mut crowd = Crowd::new(users, &APISERVERS);
    crowd.start().await;
    let mut changer = JoinSet::new();
    changer.spawn(objects::keep_changing(NODES.map(|node| cluster.direct(node))));
    sleep(SETTLING).await;
    crowd.wait_until_all_watch().await;

    let lasting = proxies.iter().map(|proxy| &proxy.process).chain([&cluster.etcd]);
    let lasting = Vec::from_iter(lasting.map(|process| Meter::new(process.id())));
    let first = NODES.map(|node| Meter::new(cluster.apiservers[node].id()));
    let stopwatches = Vec::from_iter(lasting.iter().chain(&first).map(Meter::stopwatch));
    sleep(steady).await;
    let loads = Vec::from_iter(stopwatches.iter().map(|it| it.read().load()));
    let steady_load: f64 = loads.iter().sum();
    let own_load = loads[..proxies.len()].iter().copied().reduce(|sum, load| sum + load);
    eprintln!("  the steady crowd takes {loads:.3?} cores");

    let counters = [&crowd.shared.expired_watches, &crowd.shared.failed_requests];
    counters.iter().for_each(|counter| counter.store(0, Relaxed));
    let (began, mut cpu, mut second) = (Instant::now(), Duration::ZERO, Vec::new());
    let stopwatches = Vec::from_iter(lasting.iter().map(Meter::stopwatch));
    for (node, stopwatch) in NODES.into_iter().zip(first.each_ref().map(Meter::stopwatch)) {
        // A load balancer sends nothing new to an apiserver that is not ready.
        let addresses = &crowd.shared.addresses;
        addresses.write().unwrap().retain(|&it| !proxies.is_empty() || it != APISERVERS[node]);
        cluster.apiservers[node].signal(Signal::TERM);
        sleep(GRACE).await;
        cpu += stopwatch.read().cpu;
        cluster.restart(node, &[]).await;
        let meter = Meter::new(cluster.apiservers[node].id());
        second.push((meter.cpu(), meter));
        *addresses.write().unwrap() = APISERVERS.to_vec();
        sleep(PAUSE).await;
        eprintln!("  restarted {node}: {counters:?} expired watches and failed requests so far");
    }
    sleep(if proxies.is_empty() { PAUSE } else { RETURN_TIME }).await;
    crowd.wait_until_all_watch().await;
    cpu += stopwatches.iter().map(Stopwatch::read).map(|it| it.cpu).sum::<Duration>();
    cpu += second.iter().map(|(for_start, meter)| meter.cpu() - *for_start).sum::<Duration>();
    let restart_cpu = cpu.as_secs_f64() - steady_load * began.elapsed().as_secs_f64();

    let mut watches = Vec::new();
    for node in NODES {
        watches
            .push(f64::from(cluster.watches_in_scope(node, "secrets", "resource").await.unwrap()));
    }
    Figures {
        steady_load,
        own_load,
        restart_cpu,
        expired_watches: crowd.shared.expired_watches.load(Relaxed) as f64,
        failed_requests: crowd.shared.failed_requests.load(Relaxed) as f64,
        imbalance: watches.iter().copied().fold(0.0, f64::max) * 3.0 / watches.iter().sum::<f64>(),
        hang: match proxies.first() {
            Some(proxy) => Some(hang(cluster, proxy).await),
            None => None,
        },
    }
}

/// Counted from when the apiserver is no longer taken for ready, and its requests leave.
async fn hang(cluster: &mut Cluster, proxy: &Proxy) -> Hang {
    let local = async || proxy.status().await["backends"][0].take();
    let watches = local().await["watches"].as_f64().unwrap();
    cluster.apiservers[0].signal(Signal::STOP);
    wait::until("the hang is noticed", async || local().await["state"] != "ready").await;
    let began = Instant::now();
    wait::until("the watches have left", async || local().await["watches"] == 0).await;
    let seconds = began.elapsed().as_secs_f64();
    cluster.apiservers[0].signal(Signal::CONT);
    Hang { watches, seconds }
}

fn report(size: usize, columns: &[(Front, Figures)]) -> String {
    let of = |wanted| columns.iter().find(|(front, _)| *front == wanted).map(|(_, it)| it);
    let (ours, direct) = (of(Front::ApilaneHttp), of(Front::Direct));
    let show = |value: f64| if value.fract() == 0.0 { value.to_string() } else { rounded(value) };
    let row = |label: &str, figure: fn(&Figures) -> Option<f64>, target: Option<String>| {
        let cells = columns.iter().map(|(_, it)| figure(it).map(show).unwrap_or_default());
        let cells = [label.to_owned()].into_iter().chain(cells);
        Vec::from_iter(cells.chain([target.unwrap_or_default()]))
    };
    let relative = |label, figure: fn(&Figures) -> Option<f64>, limit: f64| {
        let ratio = ours.and_then(figure).zip(direct.and_then(figure)).map(|(a, b)| a / b);
        let judge = |it| format!("{}× against {limit}×: {}", rounded(it), verdict(it <= limit));
        row(label, figure, ratio.map(judge))
    };
    let absolute = |label, figure: fn(&Figures) -> Option<f64>, limit: f64| {
        let judge = |it| format!("at most {limit}: {}", verdict(it <= limit));
        row(label, figure, ours.and_then(figure).map(judge))
    };
    let rows = [
        relative("CPU for the steady crowd (% of a core)", |it| Some(it.steady_load * 100.0), 1.1),
        row("Of that, the three apilanes", |it| Some(it.own_load? * 100.0), None),
        relative("Extra CPU for a rolling restart (s)", |it| Some(it.restart_cpu), 0.5),
        absolute("Watches that got a 410 in it", |it| Some(it.expired_watches), 0.0),
        row("Requests that failed in it", |it| Some(it.failed_requests), None),
        absolute(
            "The fullest apiserver's watches after it, over its share",
            |it| Some(it.imbalance),
            1.3,
        ),
        row("Watches on an apiserver that hangs", |it| Some(it.hang.as_ref()?.watches), None),
        absolute("Until each has moved or ended (s)", |it| Some(it.hang.as_ref()?.seconds), 2.0),
    ];
    let mut header =
        vec![format!("Real apiservers, {size} clients, {} watches", mix::watches(size))];
    header.extend(columns.iter().map(|(front, _)| front.to_string()));
    header.push("Target".to_owned());
    table(&header, &rows)
}
