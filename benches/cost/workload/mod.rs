//! The loads that a front is measured under. Each yields one or more lines of the report.

mod connections;
mod latency;
mod requests;
pub mod rest;
mod watches;

use std::net::SocketAddr;

use apilane_kit::Error;
use clap::ValueEnum;

use crate::meter::Meter;
use crate::rig::Rig;

#[derive(Clone, Copy, ValueEnum)]
pub enum Workload {
    /// 2 KiB GETs, one at a time.
    Serial,
    /// 2 KiB GETs, 64 at a time.
    Parallel,
    /// 1 MiB lists.
    List,
    /// 4,000 watches, idle and then busy.
    Watches,
    /// 1,000 idle connections.
    Connections,
    /// 2,000 GETs a second, in an open loop.
    Latency,
}

impl Workload {
    /// Fails if any request does.
    pub async fn run(self, subject: &Subject<'_>) -> Result<Vec<Figure>, Error> {
        match self {
            Self::Serial => requests::serial(subject).await,
            Self::Parallel => requests::parallel(subject).await,
            Self::List => requests::list(subject).await,
            Self::Watches => watches::measure(subject).await,
            Self::Connections => connections::measure(subject).await,
            Self::Latency => latency::measure(subject).await,
        }
    }
}

/// The front being measured.
pub struct Subject<'a> {
    pub rig: &'a Rig,
    pub address: SocketAddr,
    pub meter: &'a Meter,
    /// The share of a core that it uses with no traffic.
    pub resting_load: f64,
    pub sees_requests: bool,
}

/// Lower is better.
pub struct Figure {
    pub line: String,
    pub value: f64,
}

impl Figure {
    fn new(line: impl Into<String>, value: f64) -> Self {
        let line = line.into();
        Self { line, value }
    }
}
