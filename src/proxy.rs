//! The data path, from an accepted connection to a backend.

mod attempt;
mod body;
mod client;
pub mod drain;
mod exchange;
pub mod gateway;
mod http1;
mod http2;
mod outbound;
mod pipe;
mod queue;
mod refresh;
mod relocate;
mod reply;
mod request;
mod stream;
mod subscription;
pub mod tcp;
mod tunnel;
mod watch;

use self::drain::Drain;
use self::queue::Queue;
use crate::telemetry::Counters;
use crate::upstream::cluster::Cluster;

/// What both modes share.
pub struct Proxy {
    pub cluster: &'static Cluster,
    pub drain: Drain,
    counters: Counters,
    queue: Queue,
}

impl Proxy {
    pub fn new(cluster: &'static Cluster) -> Self {
        Self {
            cluster,
            drain: Drain::default(),
            counters: Counters::new(),
            queue: Queue::new(cluster),
        }
    }
}
