//! Memory per connection that has made one request and gone quiet.

use apilane_kit::Error;

use super::{Figure, Subject};
use crate::payload::OBJECT;

const CONNECTIONS: u32 = 1000;

pub async fn measure(subject: &Subject<'_>) -> Result<Vec<Figure>, Error> {
    let before = subject.meter.resident_kib();
    let mut connections = Vec::new();
    for _ in 0..CONNECTIONS {
        let connection = subject.rig.certificate.connect(subject.address).await?;
        connection.get(&OBJECT).await?;
        connections.push(connection);
    }
    let each = (subject.meter.resident_kib() - before) / f64::from(CONNECTIONS);

    // A front must not look lean by having closed them.
    for connection in &connections {
        connection.get(&OBJECT).await?;
    }
    Ok(vec![Figure::new("Memory per idle connection (KiB)", each)])
}
