//! `cargo bench --bench soak`: whether apilane gives back what it takes, through a long run of
//! load, faults, reloads and clients that vanish. `docs/performance.md` has the method.
//!
//! Start reading at [`Soak::run_for`], which injects each [`fault`] under the load of [`traffic`].
//! [`resources`] measures what apilane holds.

#[path = "../common/mod.rs"]
mod common;
mod dead_clients;
mod fault;
mod resources;
mod testbed;
mod traffic;

use std::process::{self, ExitCode};
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};

use crate::common::checks::Checks;
use crate::common::markdown::{self, rounded, table};
use crate::common::meter::Meter;
use crate::fault::Fault;
use crate::resources::{KEPT_DESCRIPTORS, KEPT_TASKS, Resources};
use crate::testbed::Testbed;
use crate::traffic::Stats;

/// The first lap fills buffers and caches, so memory is held against what it left.
const SPARE_MEBIBYTES: f64 = 1.0;

/// The command-line options.
#[derive(Parser)]
#[command(about = "Troubles apilane for a long time, and fails unless its descriptors, tasks and \
        memory return. It needs root, to intercept")]
struct Options {
    /// How long the load lasts. Waiting for idle connections to close adds about four more.
    #[arg(long, default_value_t = 30)]
    minutes: u16,
    /// apilane's `threads`.
    #[arg(long, default_value_t = 2)]
    threads: usize,
    /// Writes the tables into docs/performance.md.
    #[arg(long)]
    publish: bool,
    /// Set by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    common::prepare().await;
    let options = Options::parse();
    common::node::enter_network();
    let mut soak = Soak {
        testbed: Testbed::start(options.threads).await,
        stats: Arc::default(),
        laps: 0,
        peak: None,
    };
    let everything = Meter::new(process::id());
    let stopwatch = everything.stopwatch();

    let start = Resources::at_rest(&soak.testbed).await;
    let first_lap = soak.run_for(Duration::ZERO).await;
    let warm = Resources::settled(&soak.testbed, start).await;
    soak.run_for(Duration::from_mins(options.minutes.into()).saturating_sub(first_lap)).await;
    let end = Resources::settled(&soak.testbed, start).await;

    let mut checks = Checks::default();
    let more = end.combine(start, |end, start| end - start);
    checks.at_most("Descriptors at the end, less the start", more.descriptors, KEPT_DESCRIPTORS);
    checks.at_most("Tasks at the end, less the start", more.tasks, KEPT_TASKS);
    let growth = end.mebibytes - warm.mebibytes;
    checks.at_most("Memory at the end, less after the first lap (MiB)", growth, SPARE_MEBIBYTES);
    // A new worker would hide any leak.
    let restarts = soak.testbed.proxy.metric("apilane_worker_restarts_total", &[]).await;
    checks.at_most("Workers restarted", restarts, 0.0);
    soak.stats.check(&mut checks);

    let rows = [
        start.row("At the start"),
        warm.row("After the first lap"),
        soak.peak.unwrap_or(end).row("The most under load"),
        end.row("At the end"),
    ];
    let text = format!(
        "{} laps in {} minutes with `threads = {}`, and {}. All of it took {}% of a core.\n{}{}",
        soak.laps,
        stopwatch.read().wall.as_secs() / 60,
        options.threads,
        soak.stats,
        rounded(stopwatch.read().load() * 100.0),
        table(&Resources::HEADER, &rows),
        checks.table(),
    );
    markdown::present("soak", &text, options.publish);
    checks.exit_code()
}

/// The state of the run, which lasts across laps.
struct Soak {
    testbed: Testbed,
    stats: Arc<Stats>,
    laps: usize,
    peak: Option<Resources>,
}

impl Soak {
    /// Whole laps of every fault, at least one, under load. Returns how long they took.
    async fn run_for(&mut self, duration: Duration) -> Duration {
        let (start, mut traffic) = (Instant::now(), traffic::start(&self.testbed, &self.stats));
        loop {
            for &fault in Fault::value_variants() {
                fault.inject(&mut self.testbed).await;
                let now = Resources::now(&self.testbed).await;
                eprintln!("lap {}, {:<12} {now}", self.laps + 1, common::name_of(fault));
                self.peak = Some(self.peak.map_or(now, |peak| peak.combine(now, f64::max)));
            }
            self.laps += 1;
            assert!(traffic.try_join_next().is_none(), "a client has stopped");
            if start.elapsed() >= duration {
                traffic.shutdown().await;
                return start.elapsed();
            }
        }
    }
}
