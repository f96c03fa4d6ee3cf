//! Gathers the figures of every repeat, and sets apilane beside its peers.

use std::collections::HashMap;

use crate::common::front::Front;
use crate::common::markdown::print_table;
use crate::workload::Figure;

#[derive(Default)]
pub struct Report {
    /// In the order in which they were first measured.
    lines: Vec<String>,
    /// One value for each repeat.
    samples: HashMap<(Front, String), Vec<f64>>,
}

impl Report {
    pub fn record(&mut self, front: Front, figures: Vec<Figure>) {
        for Figure { line, value } in figures {
            eprintln!("  {front:<12} {:>7}  {line}", rounded(value));
            if !self.lines.contains(&line) {
                self.lines.push(line.clone());
            }
            self.samples.entry((front, line)).or_default().push(value);
        }
    }

    /// Leaves out the fronts and lines that were not measured.
    pub fn print(&self, apilane: Front, peers: &[Front]) {
        let mut fronts = [&[apilane], peers].concat();
        fronts.retain(|front| self.samples.keys().any(|(measured, _)| measured == front));
        let Some(&first) = fronts.first() else { return };

        let mut header = vec![String::new()];
        header.extend(fronts.iter().map(Front::to_string));
        header.push("Ratio to the best peer".to_owned());
        let lines = self.lines.iter().filter(|line| self.samples(first, line).is_some());
        let rows = lines.map(|line| {
            let mut row = vec![line.clone()];
            let samples = fronts.iter().filter_map(|&front| self.samples(front, line));
            row.extend(samples.map(|values| with_range(rounded(median(values)), values, rounded)));
            row.push(self.ratio(line, apilane, peers).unwrap_or_else(|| "n/a".to_owned()));
            row
        });
        print_table(&header, &rows.collect::<Vec<_>>());
    }

    /// The ratio of the medians, then the range of the ratios within each repeat.
    fn ratio(&self, line: &str, apilane: Front, peers: &[Front]) -> Option<String> {
        let ours = self.samples(apilane, line)?;
        let theirs = peers.iter().filter_map(|&peer| self.samples(peer, line));
        let best = theirs.min_by(|a, b| median(a).total_cmp(&median(b)))?;
        // A difference that noise has taken to zero or below has no meaningful ratio.
        if median(ours) <= 0.0 || median(best) <= 0.0 {
            return None;
        }
        let overall = format!("{:.2}×", median(ours) / median(best));
        if ours.iter().chain(best).any(|&value| value <= 0.0) {
            return Some(overall + " (noisy)");
        }
        let ratios: Vec<_> = ours.iter().zip(best).map(|(ours, best)| ours / best).collect();
        Some(with_range(overall, &ratios, |ratio| format!("{ratio:.2}")))
    }

    fn samples(&self, front: Front, line: &str) -> Option<&[f64]> {
        self.samples.get(&(front, line.to_owned())).map(Vec::as_slice)
    }
}

fn with_range(middle: String, values: &[f64], show: fn(f64) -> String) -> String {
    match sorted(values)[..] {
        [least, .., most] => format!("{middle} ({} to {})", show(least), show(most)),
        _ => middle,
    }
}

fn median(values: &[f64]) -> f64 {
    let values = sorted(values);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

fn sorted(values: &[f64]) -> Vec<f64> {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    values
}

fn rounded(value: f64) -> String {
    match value.abs() {
        ..1.0 => format!("{value:.2}"),
        ..20.0 => format!("{value:.1}"),
        _ => format!("{value:.0}"),
    }
}
