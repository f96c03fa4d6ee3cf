//! The descriptors, tasks and memory that apilane holds, over all of its processes.

use std::fmt;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use crate::common::markdown::rounded;
use crate::testbed::{POLL_INTERVAL, Testbed};

/// apilane opens a connection to each backend for its test requests when first needed, and keeps it.
pub const KEPT_TASKS: f64 = 3.0;
/// Those connections, and both ends of two spare pipes for `splice`.
pub const KEPT_DESCRIPTORS: f64 = 3.0 + 4.0;

/// A vanished client is noticed within 60 s, and the connection that served it closes 45 s later.
const SETTLING_LIMIT: Duration = Duration::from_secs(150);
/// apilane returns free memory to the system every 10 s.
const UNTIL_TRIMMED: Duration = Duration::from_secs(11);
const SAMPLES_AT_REST: usize = 20;

/// A snapshot of apilane's descriptors, tasks and anonymous memory.
#[derive(Clone, Copy)]
pub struct Resources {
    pub descriptors: f64,
    pub tasks: f64,
    /// Without the code, whose pages the kernel may drop at any time. That could hide a leak.
    pub mebibytes: f64,
}

impl Resources {
    pub const HEADER: [&str; 4] = ["", "Descriptors", "Tasks", "Anonymous memory (MiB)"];

    pub async fn now(testbed: &Testbed) -> Self {
        Self {
            descriptors: testbed.meter.descriptors() as f64,
            tasks: testbed.proxy.metric("apilane_tasks", &[]).await,
            mebibytes: testbed.meter.anonymous_kib() / 1024.0,
        }
    }

    /// The least over a few seconds, which leaves out what a probe or a scrape holds for a moment.
    pub async fn at_rest(testbed: &Testbed) -> Self {
        let mut min = Self::now(testbed).await;
        for _ in 0..SAMPLES_AT_REST {
            sleep(POLL_INTERVAL).await;
            min = min.combine(Self::now(testbed).await, f64::min);
        }
        min
    }

    /// Once descriptors and tasks are back near `start`, or should long have been.
    pub async fn settled(testbed: &Testbed, start: Self) -> Self {
        let mut deadline = Instant::now() + SETTLING_LIMIT;
        loop {
            let now = Self::at_rest(testbed).await;
            eprintln!("{:<19} {now}", "settling");
            if Instant::now() > deadline {
                return now;
            }
            if now.descriptors <= start.descriptors + KEPT_DESCRIPTORS
                && now.tasks <= start.tasks + KEPT_TASKS
            {
                deadline = deadline.min(Instant::now() + UNTIL_TRIMMED);
            }
        }
    }

    pub fn combine(self, other: Self, pick: fn(f64, f64) -> f64) -> Self {
        Self {
            descriptors: pick(self.descriptors, other.descriptors),
            tasks: pick(self.tasks, other.tasks),
            mebibytes: pick(self.mebibytes, other.mebibytes),
        }
    }

    pub fn row(self, label: &str) -> Vec<String> {
        let Self { descriptors, tasks, mebibytes } = self;
        vec![label.to_owned(), descriptors.to_string(), tasks.to_string(), rounded(mebibytes)]
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { descriptors, tasks, mebibytes } = self;
        write!(out, "{descriptors:>4} descriptors, {tasks:>4} tasks, {mebibytes:.1} MiB")
    }
}
