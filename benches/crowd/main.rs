//! `cargo bench --bench crowd`: thousands of clients that behave as kubelets and in-cluster informers
//! do. `docs/performance.md` has the method.
//!
//! Start reading at [`mix`], which says what the clients ask for. [`canned`] sets them on the origin
//! beside the peers, and [`real`] on real apiservers. [`threads`] compares two threads with one.

mod canned;
#[path = "../common/mod.rs"]
mod common;
mod crowd;
mod informer;
mod link;
mod mix;
mod real;
mod threads;
mod writer;

use std::time::Duration;

use clap::{Parser, ValueEnum};

use crate::common::front::Front;
use crate::common::markdown;

/// The command-line options.
#[derive(Parser)]
#[command(
    about = "Measures apilane under a crowd of kubelets and pods. It needs root, to intercept"
)]
struct Options {
    #[arg(long, value_delimiter = ',', default_value = "canned,threads,real")]
    parts: Vec<Part>,
    /// The real apiservers take only direct and apilane-http.
    #[arg(long, value_delimiter = ',')]
    #[arg(default_value = "direct,apilane-http,baseline-http,haproxy-l7,nginx-l7,envoy-l7,\
        apilane-tcp,haproxy-l4,nginx-l4")]
    fronts: Vec<Front>,
    /// The sizes of the crowd on the origin. Too low a limit on open files lowers them.
    #[arg(long, value_delimiter = ',', default_value = "500,5000")]
    clients: Vec<usize>,
    /// The size of the crowd on real apiservers. The default makes over 10,000 watches.
    #[arg(long, default_value_t = 640)]
    real_clients: usize,
    /// How long the steady crowd is measured on the origin. On real apiservers it is thrice as long.
    #[arg(long, default_value_t = 20)]
    seconds: u64,
    /// Writes the tables into docs/performance.md.
    #[arg(long, conflicts_with_all = ["parts", "fronts", "clients", "real_clients", "seconds"])]
    publish: bool,
    /// Set by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

/// A measurement that `--parts` can select.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    Canned,
    Threads,
    Real,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    common::prepare().await;
    let options = Options::parse();
    common::node::enter_network();
    let (fronts, steady) =
        (Front::installed(&options.fronts), Duration::from_secs(options.seconds));
    let mut text = String::new();
    let sizes = Vec::from_iter(options.clients.iter().map(|&it| it.min(canned::most_clients())));
    let testbed = canned::Testbed::start(sizes.iter().copied().fold(0, usize::max));
    if options.parts.contains(&Part::Canned) {
        text += &testbed.measure(&fronts, &sizes, steady).await;
    }
    if options.parts.contains(&Part::Threads) {
        text += &threads::measure([testbed.with_clients(1).await, testbed.with_clients(2).await])
            .await
            .unwrap();
    }
    drop(testbed);
    if options.parts.contains(&Part::Real) {
        text += &real::measure(&fronts, options.real_clients, steady * 3).await;
    }
    markdown::present("crowd", &text, options.publish);
}
