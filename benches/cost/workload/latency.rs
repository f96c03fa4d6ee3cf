//! The latency that a front adds to a direct connection.
//!
//! The loop is open: requests leave on a schedule and are timed from when they were due, so a
//! stall counts against every request that it delays.

use std::thread;
use std::time::{Duration, Instant};

use apilane_kit::Error;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::{Figure, Subject};
use crate::client::Connection;
use crate::payload::OBJECT;

const GAP: Duration = Duration::from_micros(500);
/// The two paths take turns, so that both meet the same noise.
const TURNS: u32 = 5;
const REQUESTS_A_TURN: u32 = 400;

pub async fn measure(subject: &Subject<'_>) -> Result<Vec<Figure>, Error> {
    let user = &subject.rig.certificate;
    let direct = user.connect(subject.rig.origin.backends[0]).await?;
    let fronted = user.connect(subject.address).await?;
    turn(&fronted).await?;

    let (mut without, mut with) = (Vec::new(), Vec::new());
    for _ in 0..TURNS {
        without.extend(turn(&direct).await?);
        with.extend(turn(&fronted).await?);
    }
    without.sort();
    with.sort();
    let added = |percent| percentile_micros(&with, percent) - percentile_micros(&without, percent);
    Ok(vec![
        Figure::new("Added latency, median (µs)", added(50)),
        Figure::new("Added latency, p99 (µs)", added(99)),
    ])
}

async fn turn(connection: &Connection) -> Result<Vec<Duration>, Error> {
    let mut schedule = schedule();
    let mut requests = JoinSet::new();
    while let Some(due) = schedule.recv().await {
        let connection = connection.clone();
        requests.spawn(async move { connection.get(&OBJECT).await.map(|()| due.elapsed()) });
    }
    requests.join_all().await.into_iter().collect()
}

/// Yields each request's time when it comes. A thread keeps it, since tokio's timers are no finer
/// than a millisecond.
fn schedule() -> mpsc::UnboundedReceiver<Instant> {
    let (sender, receiver) = mpsc::unbounded_channel();
    thread::spawn(move || {
        let start = Instant::now();
        (1..=REQUESTS_A_TURN).try_for_each(|index| {
            let due = start + GAP * index;
            thread::sleep(due.saturating_duration_since(Instant::now()));
            sender.send(due)
        })
    });
    receiver
}

fn percentile_micros(sorted: &[Duration], percent: usize) -> f64 {
    sorted[sorted.len() * percent / 100].as_secs_f64() * 1e6
}
