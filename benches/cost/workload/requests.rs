//! CPU per request, in a closed loop.

use std::time::{Duration, Instant};

use apilane_kit::Error;
use tokio::task::JoinSet;

use super::{Figure, Subject};
use crate::client::{Connection, User};
use crate::payload::{Document, LIST, OBJECT};

/// Lets the front open its upstream connections and grow its buffers.
const WARM_UP: Duration = Duration::from_millis(150);
const WINDOW: Duration = Duration::from_millis(600);

pub async fn serial(subject: &Subject<'_>) -> Result<Vec<Figure>, Error> {
    let load = Load { document: &OBJECT, connections: 1, streams_each: 1 };
    for_both_users(subject, "CPU per 2 KiB GET, one at a time", load).await
}

pub async fn parallel(subject: &Subject<'_>) -> Result<Vec<Figure>, Error> {
    let load = Load { document: &OBJECT, connections: 4, streams_each: 16 };
    for_both_users(subject, "CPU per 2 KiB GET, 64 at a time", load).await
}

pub async fn list(subject: &Subject<'_>) -> Result<Vec<Figure>, Error> {
    let load = Load { document: &LIST, connections: 2, streams_each: 2 };
    let cost = load.cost(subject, &subject.rig.certificate).await?;
    Ok(vec![Figure::new("CPU per 1 MiB list (µs)", cost)])
}

async fn for_both_users(
    subject: &Subject<'_>,
    line: &str,
    load: Load,
) -> Result<Vec<Figure>, Error> {
    let mut figures = Vec::new();
    for (name, user) in [("certificate", &subject.rig.certificate), ("token", &subject.rig.token)] {
        let cost = load.cost(subject, user).await?;
        figures.push(Figure::new(format!("{line}, {name} (µs)"), cost));
    }
    Ok(figures)
}

struct Load {
    document: &'static Document,
    connections: usize,
    streams_each: usize,
}

impl Load {
    async fn cost(&self, subject: &Subject<'_>, user: &User) -> Result<f64, Error> {
        let mut connections = Vec::new();
        for _ in 0..self.connections {
            connections.push(user.connect(subject.address).await?);
        }
        self.drive(&connections, WARM_UP).await?;
        let stopwatch = subject.meter.stopwatch();
        let requests = self.drive(&connections, WINDOW).await?;
        Ok(stopwatch.micros_beyond(subject.resting_load) / f64::from(requests))
    }

    /// Returns how many requests it made.
    async fn drive(&self, connections: &[Connection], duration: Duration) -> Result<u32, Error> {
        let end = Instant::now() + duration;
        let mut streams = JoinSet::new();
        for connection in connections {
            for _ in 0..self.streams_each {
                streams.spawn(repeat(connection.clone(), self.document, end));
            }
        }
        streams.join_all().await.into_iter().sum()
    }
}

async fn repeat(connection: Connection, document: &Document, end: Instant) -> Result<u32, Error> {
    let mut requests = 0;
    while requests == 0 || Instant::now() < end {
        connection.get(document).await?;
        requests += 1;
    }
    Ok(requests)
}
