//! What a front costs while it only checks the health of three backends.

use std::time::Duration;

use tokio::time::sleep;

use super::Figure;
use crate::common::front::Front;
use crate::rig::Rig;

const SETTLE: Duration = Duration::from_secs(1);
/// Several probe intervals of every front.
const WINDOW: Duration = Duration::from_secs(5);

pub struct Rest {
    /// As a share of one core.
    pub load: f64,
    resident_kib: f64,
}

impl Rest {
    pub fn figures(&self) -> Vec<Figure> {
        vec![
            Figure::new("Resident memory at rest (MiB)", self.resident_kib / 1024.0),
            Figure::new("CPU at rest (% of a core)", self.load * 100.0),
        ]
    }
}

/// Resting fronts do not disturb each other, so they share one window.
pub async fn measure(rig: &Rig, fronts: &[Front]) -> Vec<Rest> {
    let mut mounted = Vec::new();
    for &front in fronts {
        mounted.push(rig.mount(front).await);
    }
    sleep(SETTLE).await;
    let stopwatches: Vec<_> = mounted.iter().map(|front| front.meter.stopwatch()).collect();
    sleep(WINDOW).await;
    let readings = mounted.iter().zip(stopwatches).map(|(front, stopwatch)| Rest {
        load: stopwatch.load(),
        resident_kib: front.meter.resident_kib(),
    });
    readings.collect()
}
