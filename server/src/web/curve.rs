//! An action's memory over time, against what was reserved for it.

use std::fmt::Write;

use headroom_proto::{ByteSize, v1};
use headroom_support::clock;
use maud::{Markup, html};

use super::{
    parts::{percent, share},
    timeline::time_axis,
};
use crate::invocations::Outcome;

/// How long a run may take to die.
const KILL_MS: u64 = 500;

/// The axes, which all of an action's runs share so that they can be compared.
pub struct Scale {
    length_ms: u64,
    top: u64,
    step: u64,
}

pub fn length_ms(run: &v1::RunRecord) -> u64 {
    (if Outcome::of(run) == Outcome::Running { clock::now_ms() } else { run.ended_at_ms })
        .saturating_sub(run.started_at_ms)
}

impl Scale {
    pub fn of(runs: &[v1::RunRecord]) -> Self {
        let most = runs.iter().map(|run| run.peak_bytes.max(run.reserved_bytes)).max().unwrap_or(0);
        let top = ByteSize(most.clamp(1 << 20, 1 << 60)).percent(118).0;
        Self {
            length_ms: runs.iter().map(length_ms).max().unwrap_or(0).max(1),
            top,
            step: (top / 4).next_power_of_two(),
        }
    }

    pub fn chart(&self, run: &v1::RunRecord) -> Markup {
        let y = |bytes: u64| percent(self.top.saturating_sub(bytes), self.top);
        let (end, is_evicted) = (length_ms(run).min(self.length_ms), Outcome::of(run) == Outcome::Evicted);
        let mut points: Vec<_> =
            run.curve_ms.iter().zip(&run.curve_kib).map(|(at, kib)| (end.min(*at), kib << 10)).collect();
        // An eviction comes at the peak, and a sample may catch the kill. Of other ends, only the last sample is known.
        while is_evicted
            && matches!(points[..], [.., (_, before), (at, last)] if last < before && at + KILL_MS > end)
        {
            points.pop();
        }
        points.push((
            end,
            if is_evicted { run.peak_bytes } else { points.last().map_or(0, |(_, bytes)| *bytes) },
        ));
        let mut line = String::from("M0 100");
        for (at, bytes) in points {
            _ = write!(line, "L{:.2} {:.2}", share(at, self.length_ms), 100.0 - share(bytes, self.top));
        }
        let levels = || (0..5).map(|index| index * self.step).take_while(|level| *level < self.top);
        html! {
            div.chart {
                svg.sizes aria-hidden="true" { @for level in levels().skip(1) { text x="100%" dx="-6" y=(y(level)) { (ByteSize(level)) } } }
                svg.plot role="img" aria-label={ "Memory over time, up to " (ByteSize(run.peak_bytes)) } {
                    @for level in levels() { line.grid x2="100%" y1=(y(level)) y2=(y(level)) {} }
                    svg viewBox="0 0 100 100" preserveAspectRatio="none" {
                        path.area d={ (line) "V100z" } {}
                        path.usage d=(line) {}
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
