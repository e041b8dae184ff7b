//! The advice page, which shows what each pool is short of, and the compiles that take the most memory.

use headroom_proto::{ByteSize, v1};
use headroom_scheduler::WaitCause;
use headroom_support::{clock, text};
use maud::{Markup, html};
use tonic::Status;

use super::{
    components::{ago, legend, link, number, path, percent, size, stacked_bar},
    layout::{self, Refresh},
    request::{PageRequest, PageResult},
};
use crate::{history::Selection, http::OrStatus, invocations::PoolUsage};

/// The advice is drawn from the actions of this long a time before now.
const WINDOW_MS: u64 = 24 * 3_600_000;
const MAX_HEAVIEST_ENTRIES: usize = 30;
const MAX_INSTANCES_SEARCHED: usize = 50;
/// A pool whose actions have waited less than this in all gets no advice about that wait.
const MIN_NOTABLE_WAIT_MS: u64 = 2000;

pub async fn page(request: PageRequest) -> PageResult {
    let status = request.execution.status(|_| false).await?;
    let usage = request
        .execution
        .invocations()
        .pool_usage(clock::now_ms().saturating_sub(WINDOW_MS))
        .await
        .or_status()?;
    let heaviest = heaviest(&request).await?;
    let max = heaviest.first().map_or(0, peak_bytes);
    let body = html! {
        h1 { "Advice" }
        p.dim { "From the actions of the last 24 hours. Waits are summed over the actions, and count once they end." }
        @for pool in &status.pools {
            section.advice {
                div.heading { h2 { "Pool " (pool.name) } }
                @if let Some(usage) = usage.get(pool.name.as_str()) {
                    @let largest = status.workers.iter().filter(|worker| worker.pool == pool.name).max_by_key(|worker| worker.capacity_bytes);
                    (advice(usage, largest))
                } @else {
                    p.empty { "It has had no actions in that time." }
                }
            }
        }
        section #heaviest {
            h2 { "Heaviest compiles" }
            @if heaviest.is_empty() { p.empty { "Nothing has been measured yet." } } @else {
                table {
                    tr { th.wide { "Action" } th.optional {} th.number { "Peak" } th.number { "Time" } th.optional { "Pool" } th.number.optional { "Last run" } }
                    @for entry in &heaviest {
                        tr {
                            td.wide { a href=(link("actions", &[("q", &entry.name)])) { (path(&entry.name)) } }
                            td.optional { svg.weight aria-hidden="true" { rect width=(percent(peak_bytes(entry), max)) height="100%" {} } }
                            td.number { @if entry.at_least_bytes > entry.peak_bytes { "over " } (size(peak_bytes(entry))) }
                            td.number { @if entry.cpus > 0 { (text::duration(entry.duration_ms)) } @else { "–" } }
                            td.optional { (entry.pool) }
                            td.number.optional { (ago(entry.updated_seconds.saturating_mul(1000))) }
                        }
                    }
                }
            }
        }
    };
    Ok(layout::page(&request.frame, "Advice", "Advice", Refresh::Seldom, &body))
}

fn peak_bytes(entry: &v1::HistoryEntry) -> u64 {
    entry.peak_bytes.max(entry.at_least_bytes)
}

/// Returns the outputs with the highest peaks, each once for a pool. They come from the history, which outlasts the
/// records of builds.
async fn heaviest(request: &PageRequest) -> Result<Vec<v1::HistoryEntry>, Status> {
    // The server's own instances, such as those of sharing groups, have no history.
    let may_read = request.may_read();
    let has_history = move |name: &str| may_read(name) && name.parse::<headroom_proto::Instance>().is_ok();
    let stats = request.store.stats(has_history, MAX_INSTANCES_SEARCHED).await.or_status()?;
    let mut all = Vec::new();
    for instance in stats.instances {
        let selection = Selection { instance: instance.name.parse()?, pool: None, pattern: None };
        all.extend(request.execution.history().list(selection, MAX_HEAVIEST_ENTRIES).await.or_status()?);
    }
    all.sort_by_key(|entry| std::cmp::Reverse(peak_bytes(entry)));
    let mut seen = std::collections::HashSet::new();
    all.retain(|entry| peak_bytes(entry) > 0 && seen.insert((entry.pool.clone(), entry.name.clone())));
    all.truncate(MAX_HEAVIEST_ENTRIES);
    Ok(all)
}

fn advice(usage: &PoolUsage, largest: Option<&v1::WorkerStatus>) -> Markup {
    let waits = WaitCause::ALL.map(|cause| (cause.name(), usage.waited_for(cause)));
    let keys = waits.iter().enumerate().filter(|(index, (_, ms))| *index < 2 || *ms > 0);
    let keys: Vec<_> = keys
        .map(|(_, (cause, ms))| {
            (*cause, format!("{} waiting for {}", text::duration(*ms), text::awaited(cause)))
        })
        .collect();
    html! {
        div.notice { @for line in conclusions(usage, largest) { p { (line) } } }
        (stacked_bar(&waits))
        (legend(&keys))
        p.dim {
            (number(usage.actions)) @if usage.actions == 1 { " action" } @else { " actions" }
            @if usage.evictions > 0 {
                ", and " (text::counted(usage.evictions, "eviction")) " that threw away " (text::duration(usage.wasted_ms)) " of work"
            }
            "."
        }
    }
}

/// Returns the sentences of advice for a pool whose `largest` worker is given.
fn conclusions(usage: &PoolUsage, largest: Option<&v1::WorkerStatus>) -> Vec<String> {
    let [memory, cores, devices, worker] = usage.waited_ms;
    let memory = memory + usage.wasted_ms;
    let mut lines = Vec::new();
    if usage.too_large > 0 {
        lines.push(format!(
            "{} failed for lack of memory. How much would do is unknown, so the size below is only a lower bound.",
            text::counted(usage.too_large, "action")
        ));
    }
    if memory >= MIN_NOTABLE_WAIT_MS || usage.evictions > 0 {
        let slots = largest.map_or(1, |worker| worker.slots);
        let (size, current_size) = (
            usage.advised_memory(slots),
            largest.map_or(ByteSize::ZERO, |worker| ByteSize(worker.capacity_bytes)),
        );
        let lead = if memory >= cores && memory - usage.wasted_ms < cores {
            "With the work that evictions threw away, memory costs this pool more time than cores do."
        } else if memory >= cores {
            "Memory costs this pool more time than cores do."
        } else {
            "Memory costs this pool some time."
        };
        lines.push(match largest {
            None => format!("{lead} Its heaviest action needs a worker with {size}."),
            Some(_) if size > current_size => format!(
                "{lead} A worker with {size} for its {} would end that, since it could run the heaviest actions all at once. The largest now has {current_size}.",
                text::counted(slots.into(), "slot")
            ),
            Some(_) => format!(
                "{lead} It takes {size} to fill {} with the heaviest actions, and the largest worker has that. Give the others as much for \
                 each slot, and look for other programs that take the workers' memory.",
                text::counted(slots.into(), "slot")
            ),
        });
    }
    for (lost, line) in [
        (
            if cores > memory { cores } else { 0 },
            "Actions wait longer for cores than for memory. More workers or more slots would shorten that.",
        ),
        (
            devices,
            "Actions have waited for GPUs or TPU chips. Add some, or lease them only to the actions that use them.",
        ),
        (
            worker,
            "Actions have waited while no worker could take them. Keep one connected, or start it before the build.",
        ),
    ] {
        lines.extend((lost >= MIN_NOTABLE_WAIT_MS).then(|| line.to_owned()));
    }
    if lines.is_empty() {
        lines.push("Its actions have hardly waited, so it needs nothing.".into());
    }
    lines
}
