//! `cargo bench`: what apilane costs in CPU, memory and latency, beside its peers.
//! `docs/performance.md` has the method.

mod client;
#[path = "../common/mod.rs"]
mod common;
mod feed;
mod meter;
mod origin;
mod payload;
mod report;
mod rig;
mod tls;
mod workload;

use std::time::Duration;

use apilane_kit::wait;
use clap::{Parser, ValueEnum, value_parser};

use crate::common::front::Front;
use crate::report::Report;
use crate::rig::Rig;
use crate::workload::{Figure, Subject, Workload, rest};

/// Like is compared with like. apilane comes first.
const L7: [Front; 4] = [Front::ApilaneHttp, Front::HaproxyL7, Front::NginxL7, Front::EnvoyL7];
const L4: [Front; 3] = [Front::ApilaneTcp, Front::HaproxyL4, Front::NginxL4];

/// A workload takes seconds, so one that takes this long has hung.
const WORKLOAD_LIMIT: Duration = Duration::from_secs(120);

/// Measures apilane beside whichever of HAProxy, nginx and Envoy are on PATH.
#[derive(Parser)]
struct Options {
    /// Only these fronts, separated by commas.
    #[arg(long, value_delimiter = ',')]
    fronts: Vec<Front>,
    /// Only these workloads. The cost at rest is always measured, since the others subtract it.
    #[arg(long, value_delimiter = ',')]
    workloads: Vec<Workload>,
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    repeats: u32,
    /// Set by `cargo bench`, and not by `cargo test --all-targets`.
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let mut options = Options::parse();
    if !options.bench {
        return;
    }
    if options.fronts.is_empty() {
        options.fronts = [&L7[..], &L4].concat();
    }
    if options.workloads.is_empty() {
        options.workloads = Workload::value_variants().to_vec();
    }
    assert!(!options.fronts.contains(&Front::Direct), "`direct` has no cost to measure");
    common::allow_many_open_files();

    let mut fronts = Front::installed(&options.fronts);
    assert!(!fronts.is_empty(), "none of these fronts is installed");
    let rig = Rig::start();
    let mut report = Report::default();
    for repeat in 1..=options.repeats {
        let announce = |step: &str| eprintln!("repeat {repeat} of {}: {step}", options.repeats);
        announce("rest");
        let rests = rest::measure(&rig, &fronts).await;
        for (&front, rest) in fronts.iter().zip(&rests) {
            report.record(front, rest.figures());
        }
        // The figures to be compared are taken seconds apart, since a machine's speed drifts.
        for &workload in &options.workloads {
            announce(&common::name_of(workload));
            for (&front, rest) in fronts.iter().zip(&rests) {
                report.record(front, measure(&rig, front, rest.load, workload).await);
            }
        }
        // So that no front always follows the same one.
        fronts.reverse();
    }

    println!("\nMedians of {} repeats, with their range. Lower is better.", options.repeats);
    report.print(L7[0], &L7[1..]);
    report.print(L4[0], &L4[1..]);
}

/// In a new process, so that no workload inherits the heap or the connections of another.
async fn measure(rig: &Rig, front: Front, resting_load: f64, workload: Workload) -> Vec<Figure> {
    let mounted = rig.mount(front).await;
    let subject = Subject {
        rig,
        address: mounted.running.address(),
        meter: &mounted.meter,
        resting_load,
        sees_requests: L7.contains(&front),
    };
    let what = format!("{} through {front}", common::name_of(workload));
    let figures = wait::within(&what, WORKLOAD_LIMIT, workload.run(&subject)).await;
    figures.unwrap_or_else(|error| panic!("{what} failed: {error}"))
}
