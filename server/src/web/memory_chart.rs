//! Draws a run's memory over time, against what was reserved for it.

use std::fmt::Write;

use headroom_proto::{ByteSize, v1};
use headroom_support::clock;
use maud::{Markup, html};

use super::components::{percent, percentage, time_axis};
use crate::invocations::{MAX_SAMPLE_INTERVAL_MS, Outcome};

/// A run may take this long to die once it has been killed.
const MAX_KILL_MS: u64 = 500;

/// The axes of a chart. All of an action's runs share them, so that the runs can be compared.
pub struct Scale {
    length_ms: u64,
    max_bytes: u64,
    /// The distance between two grid lines.
    step_bytes: u64,
}

/// Returns how long `run` took, or has taken so far.
pub fn length_ms(run: &v1::RunRecord) -> u64 {
    (if Outcome::of(run) == Outcome::Running { clock::now_ms() } else { run.ended_at_ms })
        .saturating_sub(run.started_at_ms)
}

/// Returns the start and the end of each time before `end` in which no sample of `run` came.
fn gaps(run: &v1::RunRecord, end: u64) -> impl Iterator<Item = (u64, u64)> {
    let since_last =
        run.curve_ms.last().filter(|last| end > **last + MAX_SAMPLE_INTERVAL_MS).map(|last| (*last, end));
    let recorded = run.gap_ms.as_chunks().0.iter().map(move |&[from, to]| (from, to.min(end)));
    recorded.chain(since_last).filter(|(from, to)| from < to)
}

impl Scale {
    pub fn of(runs: &[v1::RunRecord]) -> Self {
        let max = runs.iter().map(|run| run.peak_bytes.max(run.reserved_bytes)).max().unwrap_or(0);
        let max_bytes = ByteSize(max.clamp(1 << 20, 1 << 60)).percent(118).0;
        Self {
            length_ms: runs.iter().map(length_ms).max().unwrap_or(0).max(1),
            max_bytes,
            step_bytes: (max_bytes / 4).next_power_of_two(),
        }
    }

    pub fn chart(&self, run: &v1::RunRecord) -> Markup {
        let y = |bytes: u64| percent(self.max_bytes.saturating_sub(bytes), self.max_bytes);
        let (end, is_evicted) = (length_ms(run).min(self.length_ms), Outcome::of(run) == Outcome::Evicted);
        let mut points: Vec<_> =
            run.curve_ms.iter().zip(&run.curve_kib).map(|(at, kib)| (end.min(*at), kib << 10)).collect();
        // An evicted run's curve ends at its peak, so samples that caught the run dying are dropped. Any other run's
        // curve ends at its last sample, since nothing later is known.
        while is_evicted
            && matches!(points[..], [.., (_, before), (at, last)] if last < before && at + MAX_KILL_MS > end)
        {
            points.pop();
        }
        points.push((
            end,
            if is_evicted { run.peak_bytes } else { points.last().map_or(0, |(_, bytes)| *bytes) },
        ));
        let mut line = String::from("M0 100");
        for (at, bytes) in points {
            _ = write!(
                line,
                "L{:.2} {:.2}",
                percentage(at, self.length_ms),
                100.0 - percentage(bytes, self.max_bytes)
            );
        }
        let levels =
            || (0..5).map(|index| index * self.step_bytes).take_while(|level| *level < self.max_bytes);
        html! {
            div.chart {
                svg.sizes aria-hidden="true" { @for level in levels().skip(1) { text x="100%" dx="-6" y=(y(level)) { (ByteSize(level)) } } }
                svg.plot role="img" aria-label={ "Memory over time, up to " (ByteSize(run.peak_bytes)) } {
                    @for level in levels() { line.grid x2="100%" y1=(y(level)) y2=(y(level)) {} }
                    svg viewBox="0 0 100 100" preserveAspectRatio="none" {
                        path.area d={ (line) "V100z" } {}
                        path.usage d=(line) {}
                    }
                    @for (from, to) in gaps(run, end) {
                        svg x=(percent(from, self.length_ms)) width=(percent(to - from, self.length_ms)) {
                            rect.gap width="100%" height="100%" {}
                            text x="50%" y="50%" text-anchor="middle" { "not measured" }
                        }
                    }
                    line.peak x2="100%" y1=(y(run.peak_bytes)) y2=(y(run.peak_bytes)) {}
                    line.estimate x2="100%" y1=(y(run.reserved_bytes)) y2=(y(run.reserved_bytes)) {}
                    @if is_evicted {
                        svg.mark.evicted x=(percent(end, self.length_ms)) y=(y(run.peak_bytes)) { circle r="7" {} path d="M-3-3 3 3M3-3-3 3" {} }
                    }
                }
                div {}
                (time_axis(self.length_ms))
            }
        }
    }
}
