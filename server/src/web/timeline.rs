//! Draws a build's runs by worker, over time. However many runs there are, the picture has a bounded number of
//! elements.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    fmt::Write,
    sync::Arc,
};

use headroom_proto::{ByteSize, v1};
use headroom_store::StoreError;
use headroom_support::{clock, text};
use maud::{Markup, html};
use uuid::Uuid;

use super::components::{action_link, legend, number, percent, short_name, time_axis};
use crate::invocations::{BuildKey, Invocations, Outcome, Row, RunSummary, State};

/// At most this many runs get a bar: first the evicted and the failed, and then the longest. Every run counts in its
/// worker's load.
const MAX_RUNS_DRAWN: usize = 1000;
const MAX_WORKERS_DRAWN: usize = 40;
const MAX_WORKERS_COUNTED: usize = 5000;
/// The band that shows a worker's load divides the build's time into this many columns.
const LOAD_COLUMNS: u64 = 120;

/// What has been collected of one build's runs.
pub struct Timeline {
    start_ms: u64,
    length_ms: u64,
    runs: u64,
    /// The runs that get a bar. The first is the one to drop when a more important run is added.
    drawn: BTreeMap<(bool, u64, Uuid, u64), Bar>,
    /// The milliseconds of runs in each column, for each worker.
    load: HashMap<Arc<str>, Vec<u64>>,
}

/// The bar of a run. Its start is measured from the start of the build.
struct Bar {
    id: Uuid,
    name: Arc<str>,
    class: &'static str,
    run: RunSummary,
    start_ms: u64,
    length_ms: u64,
}

impl Timeline {
    pub async fn collect(invocations: &Invocations, build: &v1::BuildRecord) -> Result<Self, StoreError> {
        let (key, now) = (BuildKey::new(&build.instance, &build.invocation), clock::now_ms());
        let end = if build.queued + build.running > 0 { now } else { build.last_at_ms };
        let length_ms = end.saturating_sub(build.first_at_ms).max(LOAD_COLUMNS);
        let empty = Self {
            start_ms: build.first_at_ms,
            length_ms,
            runs: 0,
            drawn: BTreeMap::new(),
            load: HashMap::new(),
        };
        let add = move |timeline: &mut Self, row: &Row| {
            if row.builds.contains(&key) {
                row.runs.iter().for_each(|run| timeline.add(row, run, now));
            }
        };
        invocations.fold(empty, add).await
    }

    fn add(&mut self, row: &Row, run: &RunSummary, now: u64) {
        let within = |at: u64| at.saturating_sub(self.start_ms).min(self.length_ms);
        let (start, end) = (within(run.started_at_ms), within(run.started_at_ms + run.length_ms(now)));
        if !self.load.contains_key(&run.worker) && self.load.len() < MAX_WORKERS_COUNTED {
            self.load.insert(run.worker.clone(), (0..LOAD_COLUMNS).map(|_| 0).collect());
        }
        let width = self.length_ms.div_ceil(LOAD_COLUMNS);
        let first = start / width;
        let columns =
            self.load.get_mut(&run.worker).and_then(|load| load.get_mut(usize::try_from(first).ok()?..));
        let lefts = (first..).map(|column| column * width).take_while(|left| *left < end);
        for (left, load) in lefts.zip(columns.into_iter().flatten()) {
            *load += end.min(left + width) - start.max(left);
        }
        self.runs += 1;
        let class = match run.outcome {
            Outcome::Finished if row.state == State::Failed => "failed",
            Outcome::Finished => "succeeded",
            Outcome::Lost | Outcome::Stopped => "cancelled",
            Outcome::Running | Outcome::Evicted => run.outcome.name(),
        };
        let rank = (class != "succeeded", end - start, row.id, run.started_at_ms);
        if self.drawn.len() >= MAX_RUNS_DRAWN {
            match self.drawn.first_entry().filter(|lowest| *lowest.key() < rank) {
                Some(lowest) => drop(lowest.remove()),
                None => return,
            }
        }
        let bar = Bar {
            id: row.id,
            name: row.name.clone(),
            class,
            run: run.clone(),
            start_ms: start,
            length_ms: end - start,
        };
        self.drawn.insert(rank, bar);
    }

    pub fn is_empty(&self) -> bool {
        self.runs == 0
    }

    pub fn render(&self) -> Markup {
        let mut bars = HashMap::<_, Vec<_>>::new();
        self.drawn.values().for_each(|bar| bars.entry(&bar.run.worker).or_default().push(bar));
        let mut workers: Vec<_> = self
            .load
            .iter()
            .map(|(name, load)| (name, load, bars.remove(name).unwrap_or_default()))
            .collect();
        workers.sort_by_cached_key(|(name, load, bars)| {
            (!bars.iter().any(|bar| bar.class == "evicted"), Reverse(load.iter().sum::<u64>()), *name)
        });
        workers.truncate(MAX_WORKERS_DRAWN);
        workers.sort_by_key(|(name, ..)| *name);
        let is_partial = self.runs > self.drawn.len() as u64;
        html! {
            (legend(&[("succeeded", "Succeeded"), ("running", "Running"), ("evicted", "Evicted for memory"), ("failed", "Failed"), ("cancelled", "Lost or stopped")]))
            div.timeline {
                @for (name, load, bars) in workers {
                    div.name { (text::one_line(name)) }
                    div { (self.lanes(bars)) @if is_partial { (load_band(load)) } }
                }
                div {}
                (time_axis(self.length_ms))
            }
            @if is_partial {
                p.dim { "Of " (number(self.runs)) " runs, the longest and those that went wrong are drawn. The band under each worker shows how busy all of them kept it." }
            }
            @if self.load.len() > MAX_WORKERS_DRAWN { p.dim { "These are the busiest " (MAX_WORKERS_DRAWN) " of " (self.load.len()) " workers." } }
        }
    }

    /// Renders one worker's bars, each in the first lane that is free at its start.
    fn lanes(&self, mut bars: Vec<&Bar>) -> Markup {
        bars.sort_by_key(|bar| (bar.start_ms, bar.id));
        let mut ends = Vec::new();
        let mut lane_of = |bar: &Bar| {
            let lane = ends.iter().position(|end| *end <= bar.start_ms).unwrap_or(ends.len());
            ends.resize(ends.len().max(lane + 1), 0);
            ends[lane] = bar.start_ms + bar.length_ms;
            lane
        };
        let mut placed: Vec<_> = bars.into_iter().map(|bar| (lane_of(bar), bar)).collect();
        // Evicted runs are drawn last, so that their marks lie on top.
        placed.sort_by_key(|(_, bar)| bar.class == "evicted");
        let height = (160 / ends.len().max(1)).clamp(3, 24);
        html! {
            svg.lanes height=(height * ends.len()) {
                @for (lane, bar) in placed {
                    @let (x, y) = (percent(bar.start_ms, self.length_ms), lane * height);
                    // A bar has a minimum width, so that even the briefest run shows.
                    @let width = percent((1000 * bar.length_ms).max(2 * self.length_ms), 1000 * self.length_ms);
                    a id={ "run-" (bar.id) "-" (bar.run.started_at_ms) } href=(action_link(&bar.id.to_string())) class=(bar.class) {
                        title { (bar.name) ": " (if bar.run.outcome == Outcome::Finished { bar.class } else { bar.run.outcome.name() }) ", " (text::duration(bar.length_ms)) ", " (ByteSize(bar.run.peak_bytes)) }
                        svg x=(x) y=(y) width=(width) height=(height - 1) {
                            rect width="100%" height="100%" {}
                            @if height >= 16 && bar.length_ms > self.length_ms / 20 {
                                text x="9" y="50%" { (short_name(&bar.name)) }
                            }
                        }
                        @if bar.class == "evicted" {
                            svg.mark x=(percent(bar.start_ms + bar.length_ms, self.length_ms)) y=(y + height / 2) {
                                circle r="7" {} path d="M-3-3 3 3M3-3-3 3" {}
                            }
                        }
                    }
                }
            }
        }
    }
}

/// Renders how busy a worker was in each column.
fn load_band(load: &[u64]) -> Markup {
    let (max, mut outline) = (load.iter().max().copied().unwrap_or(0).max(1), String::from("M0 20"));
    for amount in load {
        _ = write!(outline, "V{}h1", 20 - (20 * amount).div_ceil(max));
    }
    html! { svg.band viewBox={ "0 0 " (LOAD_COLUMNS) " 20" } preserveAspectRatio="none" { path d={ (outline) "V20z" } {} } }
}
