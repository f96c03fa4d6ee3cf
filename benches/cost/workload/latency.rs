//! The latency that a front adds to a direct connection, at half load.
//!
//! Every front gets the same rate: half of what the slowest of them sustains with 64 requests at a
//! time. Each runs alone, since one front's health checks would show in another's p99.

use std::net::SocketAddr;

use apilane_kit::Error;
use tokio::task::JoinSet;

use super::requests::PARALLEL;
use super::{Contest, must};
use crate::common::client::User;
use crate::common::front::Front;
use crate::common::pace::open_loop;
use crate::common::payload::OBJECT;
use crate::common::sample::Sample;
use crate::line::Line;

const CONNECTIONS: usize = 4;
const BURST: usize = 200;
const WARM_UP_SECONDS: f64 = 0.2;
/// Holds several health checks of every front.
const SECONDS: f64 = 2.0;
/// So that a hundred lie beyond the p99.
const FEWEST_REQUESTS: usize = 10_000;

pub async fn measure(contest: &mut Contest<'_>) {
    let rate = half_load(contest).await;
    let user = &contest.rig.certificate;
    let direct = must(Front::Direct, latencies(user, contest.rig.origin.backends[0], rate)).await;
    contest.results.record(Front::Direct, Line::HalfLoad, rate);
    contest.results.record(Front::Direct, Line::MedianLatency, direct.median());
    contest.results.record(Front::Direct, Line::TailLatency, direct.p99());
    contest
        .one_by_one(contest.rig, async |front, _| {
            let fronted = latencies(user, front.address, rate).await?;
            Ok(vec![
                (Line::MedianLatency, fronted.median() - direct.median()),
                (Line::TailLatency, fronted.p99() - direct.p99()),
            ])
        })
        .await;
}

async fn half_load(contest: &mut Contest<'_>) -> f64 {
    if let Some(rate) = contest.half_load {
        return rate;
    }
    let mut slowest = f64::INFINITY;
    for &front in &contest.fronts {
        let mounted = contest.rig.mount(front).await;
        let rate = PARALLEL.throughput(&contest.rig.certificate, mounted.address);
        slowest = slowest.min(must(front, rate).await);
    }
    *contest.half_load.insert(slowest / 2.0)
}

async fn latencies(user: &User, address: SocketAddr, rate: f64) -> Result<Sample, Error> {
    let connections = user.connect_many(address, CONNECTIONS).await?;
    let get = |index: usize| {
        let connection = connections[index % CONNECTIONS].clone();
        async move { connection.get(&OBJECT).await }
    };
    // A front with a connection for each request opens them now, not at the first hiccup.
    let burst = JoinSet::from_iter((0..BURST).map(get)).join_all().await;
    burst.into_iter().collect::<Result<(), _>>()?;
    open_loop(rate, (rate * WARM_UP_SECONDS) as usize, get).await?;
    open_loop(rate, FEWEST_REQUESTS.max((rate * SECONDS) as usize), get).await
}
