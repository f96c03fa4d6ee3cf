//! The usual `process_` metrics. Written by hand, since the exporter's counters are whole numbers.

use std::fs;

use rustix::param::{clock_ticks_per_second, page_size};
use rustix::process::{Resource, getrlimit};

pub fn render() -> String {
    let stat = fs::read_to_string("/proc/self/stat").unwrap_or_default();
    // Numbered as in proc(5). The second field is the name, which may hold anything.
    let field = |number: usize| -> Option<f64> {
        stat.rsplit_once(") ")?.1.split(' ').nth(number - 3)?.parse().ok()
    };
    let ticks = field(14).zip(field(15)).map(|(user, system)| user + system);
    let cpu = ticks.map(|ticks| ticks / clock_ticks_per_second() as f64);
    let resident = field(24).map(|pages| pages * page_size() as f64);
    let open = fs::read_dir("/proc/self/fd").ok().map(|open| open.count() as f64);
    let most = getrlimit(Resource::Nofile).current.map(|limit| limit as f64);
    let series = [
        ("process_cpu_seconds_total", "counter", "CPU time used.", cpu),
        ("process_resident_memory_bytes", "gauge", "Resident memory.", resident),
        ("process_open_fds", "gauge", "Open descriptors.", open),
        ("process_max_fds", "gauge", "The limit on open descriptors.", most),
    ];
    let known = series.into_iter().filter_map(|(name, kind, help, value)| {
        Some(format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{name} {}\n\n", value?))
    });
    known.collect()
}
