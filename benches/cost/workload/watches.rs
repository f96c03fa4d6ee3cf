//! Memory per idle watch, and CPU per event when one change reaches them all.

use apilane_kit::Error;
use tokio::task::JoinSet;

use super::{Figure, Subject};
use crate::client::{Body, Connection};
use crate::payload::{OBJECT, modified_event};

const CONNECTIONS: u32 = 80;
const WATCHES_EACH: u32 = 50;
const WATCHES: u32 = CONNECTIONS * WATCHES_EACH;
const CHANGES: u32 = 8;

pub async fn measure(subject: &Subject<'_>) -> Result<Vec<Figure>, Error> {
    let mut connections = Vec::new();
    for _ in 0..CONNECTIONS {
        let connection = subject.rig.certificate.connect(subject.address).await?;
        connection.get(&OBJECT).await?;
        connections.push(connection);
    }

    let before = subject.meter.resident_kib();
    let memory_each = || (subject.meter.resident_kib() - before) / f64::from(WATCHES);
    let version = subject.rig.origin.feed.version();
    let mut watches = Vec::new();
    for connection in &connections {
        watches.extend(open_watches(connection, version).await?);
    }
    let idle = memory_each();

    // The first burst pays for buffers that later ones reuse.
    change(subject, &mut watches).await?;
    let stopwatch = subject.meter.stopwatch();
    for _ in 0..CHANGES {
        change(subject, &mut watches).await?;
    }
    let cpu = stopwatch.micros_beyond(subject.resting_load) / f64::from(CHANGES * WATCHES);

    let mut figures = vec![Figure::new("CPU per 2 KiB watch event, JSON (µs)", cpu)];
    if subject.sees_requests {
        figures.push(Figure::new("Memory per idle watch (KiB)", idle));
        figures.push(Figure::new("Memory per watch after bursts of events (KiB)", memory_each()));
    }
    Ok(figures)
}

/// All at once, as a component starts its informers. Each starts one event back and reads that
/// event, because nginx may hold a response's head until some of its body comes.
async fn open_watches(connection: &Connection, version: u64) -> Result<Vec<Body>, Error> {
    let mut opening = JoinSet::new();
    for _ in 0..WATCHES_EACH {
        let connection = connection.clone();
        opening.spawn(async move {
            let mut watch = connection.watch(version - 1).await?;
            watch.expect(&modified_event(version)).await?;
            Ok(watch)
        });
    }
    opening.join_all().await.into_iter().collect()
}

/// Returns once every watch has had the event.
async fn change(subject: &Subject<'_>, watches: &mut [Body]) -> Result<(), Error> {
    let event = subject.rig.origin.feed.publish();
    for watch in watches {
        watch.expect(&event).await?;
    }
    Ok(())
}
