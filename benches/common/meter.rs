//! Meters of a front's CPU time, memory and descriptors, as the kernel counts them.

use std::fs;
use std::ops::AddAssign;
use std::time::{Duration, Instant};

/// A reader of the CPU time, memory and descriptors of a process. It covers the descendants too, so
/// that a front gains nothing by forking workers.
pub struct Meter {
    process_tree: Vec<u32>,
}

impl Meter {
    pub fn new(process: u32) -> Self {
        let entries = fs::read_dir("/proc").unwrap().flatten();
        let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let parents: Vec<_> = ids.filter_map(|id| Some((id, status_field(id, "PPid:")?))).collect();
        let mut process_tree = vec![process];
        let mut searched = 0;
        while let Some(&member) = process_tree.get(searched) {
            let children = parents.iter().filter(|(_, parent)| *parent == member);
            process_tree.extend(children.map(|(child, _)| child));
            searched += 1;
        }
        Self { process_tree }
    }

    pub fn resident_kib(&self) -> f64 {
        self.total_kib("VmRSS:")
    }

    /// What is resident and belongs to no file: the heap and the stacks, but not the code.
    pub fn anonymous_kib(&self) -> f64 {
        self.total_kib("RssAnon:")
    }

    /// The proportional set size, which counts a page that the processes share only once.
    pub fn proportional_kib(&self) -> f64 {
        let kib = |&id| field(id, "smaps_rollup", "Pss:").expect("the front is running");
        self.process_tree.iter().map(kib).map(f64::from).sum()
    }

    /// The most that was resident since the start, or since [`Self::reset_peak`].
    pub fn peak_kib(&self) -> f64 {
        self.total_kib("VmHWM:")
    }

    pub fn reset_peak(&self) {
        for id in &self.process_tree {
            fs::write(format!("/proc/{id}/clear_refs"), "5").expect("the front is running");
        }
    }

    pub fn descriptors(&self) -> usize {
        let open = |id| fs::read_dir(format!("/proc/{id}/fd")).expect("the front is running");
        self.process_tree.iter().flat_map(open).count()
    }

    pub fn stopwatch(&self) -> Stopwatch<'_> {
        Stopwatch { meter: self, cpu: self.cpu(), wall: Instant::now() }
    }

    fn total_kib(&self, field: &str) -> f64 {
        let kib = |&id| status_field(id, field).expect("the front is running");
        self.process_tree.iter().map(kib).map(f64::from).sum()
    }

    pub fn cpu(&self) -> Duration {
        self.process_tree.iter().copied().map(cpu_time).sum()
    }
}

/// A timer of both CPU time and wall time.
pub struct Stopwatch<'a> {
    meter: &'a Meter,
    cpu: Duration,
    wall: Instant,
}

impl Stopwatch<'_> {
    pub fn read(&self) -> Usage {
        Usage { cpu: self.meter.cpu() - self.cpu, wall: self.wall.elapsed() }
    }
}

/// The CPU time and wall time of an interval.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub cpu: Duration,
    pub wall: Duration,
}

impl Usage {
    /// As a share of one core.
    pub fn load(self) -> f64 {
        self.cpu.div_duration_f64(self.wall)
    }

    /// Microseconds of CPU beyond `resting_load`, so that a peer's frequent health checks are not
    /// charged to its requests.
    pub fn micros_beyond(self, resting_load: f64) -> f64 {
        let extra_load = self.load() - resting_load;
        assert!(extra_load > 0.0, "the load was lost in the noise: is the machine busy?");
        extra_load * self.wall.as_secs_f64() * 1e6
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        self.cpu += more.cpu;
        self.wall += more.wall;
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
    field(process, "status", name)
}

fn field(process: u32, file: &str, name: &str) -> Option<u32> {
    let text = fs::read_to_string(format!("/proc/{process}/{file}")).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(name))?;
    value.split_whitespace().next()?.parse().ok()
}
