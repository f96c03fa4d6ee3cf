//! The metrics in the report, and apilane's target for each.

use crate::common::front::Mode;
use crate::common::payload::Format;

/// A measured quantity, which is one row of the report. They are in the report's order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Metric {
    Serial(Credential),
    Parallel(Credential),
    List(Credential),
    Event(Format),
    Create,
    IdleWatch,
    BusyWatch,
    IdleConnection,
    RestingMemory,
    SupervisedMemory,
    RestingCpu,
    SupervisedCpu,
    HalfLoad,
    MedianLatency,
    TailLatency,
    CreateLatency,
    LeaseRise,
    DirectLeaseRise,
    OwnLeaseRise,
    LargeList,
}

/// The way in which the client authenticates.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Credential {
    Certificate,
    Token,
}

/// The upper limit that apilane should meet on a metric.
#[derive(Clone, Copy)]
pub enum Target {
    /// At most this many times the figure of the metric's best peer.
    Ratio(f64),
    /// In the metric's own unit.
    Under(f64),
}

impl Metric {
    pub fn target(self, mode: Mode) -> Option<Target> {
        let ratio = |http, tcp| Some(Target::Ratio(if mode == Mode::Http { http } else { tcp }));
        let http_ratio = |http| (mode == Mode::Http).then_some(Target::Ratio(http));
        match self {
            Self::Serial(_) => ratio(0.8, 1.1),
            Self::Parallel(_) => ratio(0.6, 1.1),
            Self::List(_) => ratio(0.8, 1.1),
            Self::Event(_) => ratio(0.9, 1.1),
            Self::CreateLatency => http_ratio(1.0),
            Self::IdleWatch => http_ratio(0.17),
            Self::IdleConnection => ratio(0.7, 0.5),
            Self::MedianLatency | Self::TailLatency => ratio(1.0, 1.0),
            Self::RestingCpu => Some(Target::Under(0.3)),
            Self::LeaseRise | Self::OwnLeaseRise => Some(Target::Under(5.0)),
            _ => None,
        }
    }

    pub fn label(self) -> String {
        let by = |credential| match credential {
            Credential::Certificate => "certificate",
            Credential::Token => "token",
        };
        let fixed = match self {
            Self::Serial(user) => return format!("CPU per GET, one at a time, {} (µs)", by(user)),
            Self::Parallel(user) => return format!("CPU per GET, 64 at a time, {} (µs)", by(user)),
            Self::List(user) => return format!("CPU per 1 MiB list, {} (µs)", by(user)),
            Self::Event(Format::Json) => "CPU per watch event, JSON (µs)",
            Self::Event(Format::Protobuf) => "CPU per watch event, protobuf (µs)",
            Self::Create => "CPU per create, 400 a second (µs)",
            Self::IdleWatch => "Memory per idle watch (KiB)",
            Self::BusyWatch => "Memory per watch after bursts of events (KiB)",
            Self::IdleConnection => "Memory per idle connection (KiB)",
            Self::RestingMemory => "Resident memory at rest (MiB)",
            Self::SupervisedMemory => "Resident memory at rest, `--supervise` (MiB)",
            Self::RestingCpu => "CPU at rest (% of a core)",
            Self::SupervisedCpu => "CPU at rest, `--supervise` (% of a core)",
            Self::HalfLoad => "Half load (GETs a second)",
            Self::MedianLatency => "Added latency at half load, median (µs)",
            Self::TailLatency => "Added latency at half load, p99 (µs)",
            Self::CreateLatency => "Added latency of a create, median (µs)",
            Self::LeaseRise => "Rise of a lease's p99 under 100 MiB lists (ms)",
            Self::DirectLeaseRise => "Rise for a direct lease meanwhile (ms)",
            Self::OwnLeaseRise => "Rise of a lease's p99, less the direct one (ms)",
            Self::LargeList => "Time per 100 MiB list meanwhile (ms)",
        };
        fixed.to_owned()
    }
}
