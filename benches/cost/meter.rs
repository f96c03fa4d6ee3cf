//! What a front has used, as the kernel counts it.

use std::fs;
use std::time::{Duration, Instant};

/// Covers a process and its descendants, so that a front gains nothing by forking workers.
pub struct Meter {
    family: Vec<u32>,
}

impl Meter {
    pub fn new(process: u32) -> Self {
        let entries = fs::read_dir("/proc").unwrap().flatten();
        let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let parents: Vec<_> = ids.filter_map(|id| Some((id, status_field(id, "PPid:")?))).collect();
        let mut family = vec![process];
        let mut searched = 0;
        while let Some(&member) = family.get(searched) {
            let children = parents.iter().filter(|(_, parent)| *parent == member);
            family.extend(children.map(|(child, _)| child));
            searched += 1;
        }
        Self { family }
    }

    pub fn resident_kib(&self) -> f64 {
        let resident = |&id| status_field(id, "VmRSS:").expect("the front is running");
        self.family.iter().map(resident).map(f64::from).sum()
    }

    pub fn stopwatch(&self) -> Stopwatch<'_> {
        Stopwatch { meter: self, cpu: self.cpu(), wall: Instant::now() }
    }

    fn cpu(&self) -> Duration {
        self.family.iter().copied().map(cpu_time).sum()
    }
}

pub struct Stopwatch<'a> {
    meter: &'a Meter,
    cpu: Duration,
    wall: Instant,
}

impl Stopwatch<'_> {
    /// The share of one core that the front has used.
    pub fn load(&self) -> f64 {
        (self.meter.cpu() - self.cpu).div_duration_f64(self.wall.elapsed())
    }

    /// Microseconds of CPU beyond `resting_load`, so that a peer's frequent health checks are not
    /// charged to its requests.
    pub fn micros_beyond(&self, resting_load: f64) -> f64 {
        let extra_load = self.load() - resting_load;
        assert!(extra_load > 0.0, "the load was lost in the noise: is the machine busy?");
        extra_load * self.wall.elapsed().as_secs_f64() * 1e6
    }
}

/// User and system time. `/proc` has it only in ticks of 10 ms, or without the threads that ended.
#[allow(unsafe_code)]
fn cpu_time(process: u32) -> Duration {
    let mut clock = 0;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: each call only writes through a pointer to a local of the right type.
    let is_read = unsafe {
        libc::clock_getcpuclockid(process.cast_signed(), &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    assert!(is_read, "the front has exited");
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn status_field(process: u32, name: &str) -> Option<u32> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(name))?;
    value.split_whitespace().next()?.parse().ok()
}
