//! What each pool is short of, and the heaviest compiles.

use headroom_proto::{ByteSize, v1};
use headroom_scheduler::WaitCause;
use headroom_support::{clock, text};
use maud::{Markup, html};
use tonic::Status;

use super::{
    Page, Visit,
    layout::{self, Refresh},
    parts::{ago, legend, link, number, path, percent, size, stacked},
};
use crate::{history::Selection, http::OrStatus, invocations::Demand};

const SPAN_MS: u64 = 24 * 3_600_000;
const HEAVIEST: usize = 30;
const INSTANCES_SEARCHED: usize = 50;
/// Less waiting than this, in all, calls for nothing.
const NEGLIGIBLE_MS: u64 = 2000;

pub async fn page(visit: Visit) -> Page {
    let status = visit.execution.status(|_| false).await?;
    let demand =
        visit.execution.invocations().demand(clock::now_ms().saturating_sub(SPAN_MS)).await.or_status()?;
    let heaviest = heaviest(&visit).await?;
    let most = heaviest.first().map_or(0, weight);
    let body = html! {
        h1 { "Advice" }
        p.dim { "From the actions of the last 24 hours. Waits are summed over the actions, and count once they end." }
        @for pool in &status.pools {
            section.advice {
                div.heading { h2 { "Pool " (pool.name) } }
                @if let Some(demand) = demand.get(pool.name.as_str()) {
                    @let largest = status.workers.iter().filter(|worker| worker.pool == pool.name).max_by_key(|worker| worker.capacity_bytes);
                    (advice(demand, largest))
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
                            td.optional { svg.weight aria-hidden="true" { rect width=(percent(weight(entry), most)) height="100%" {} } }
                            td.number { @if entry.at_least_bytes > entry.peak_bytes { "over " } (size(weight(entry))) }
                            td.number { @if entry.cpus > 0 { (text::duration(entry.duration_ms)) } @else { "–" } }
                            td.optional { (entry.pool) }
                            td.number.optional { (ago(entry.updated_seconds.saturating_mul(1000))) }
                        }
                    }
                }
            }
        }
    };
    Ok(layout::page("Advice", "Advice", Refresh::Seldom, &body))
}

fn weight(entry: &v1::HistoryEntry) -> u64 {
    entry.peak_bytes.max(entry.at_least_bytes)
}

/// From the history, which outlasts the records of builds. Each file appears once for a pool.
async fn heaviest(visit: &Visit) -> Result<Vec<v1::HistoryEntry>, Status> {
    let stats = visit.store.stats(visit.may_read()).await.or_status()?;
    let mut all = Vec::new();
    for instance in stats.instances.iter().take(INSTANCES_SEARCHED) {
        let selection = Selection { instance: instance.name.parse()?, pool: None, pattern: None };
        all.extend(visit.execution.history().list(selection, HEAVIEST).await.or_status()?);
    }
    all.sort_by_key(|entry| std::cmp::Reverse(weight(entry)));
    let mut seen = std::collections::HashSet::new();
    all.retain(|entry| weight(entry) > 0 && seen.insert((entry.pool.clone(), entry.name.clone())));
    all.truncate(HEAVIEST);
    Ok(all)
}

fn advice(demand: &Demand, largest: Option<&v1::WorkerStatus>) -> Markup {
    let waits = WaitCause::ALL.map(|cause| (cause.name(), demand.waited_for(cause)));
    let keys = waits.iter().enumerate().filter(|(index, (_, ms))| *index < 2 || *ms > 0);
    let keys: Vec<_> = keys
        .map(|(_, (cause, ms))| {
            (*cause, format!("{} waiting for {}", text::duration(*ms), text::awaited(cause)))
        })
        .collect();
    html! {
        div.notice { @for line in conclusions(demand, largest) { p { (line) } } }
        (stacked(&waits))
        (legend(&keys))
        p.dim {
            (number(demand.actions)) @if demand.actions == 1 { " action" } @else { " actions" }
            @if demand.evictions > 0 {
                ", and " (text::counted(demand.evictions, "eviction")) " that threw away " (text::duration(demand.wasted_ms)) " of work"
            }
            "."
        }
    }
}

fn conclusions(demand: &Demand, largest: Option<&v1::WorkerStatus>) -> Vec<String> {
    let [memory, cores, devices, worker] = demand.waited_ms;
    let memory = memory + demand.wasted_ms;
    let mut lines = Vec::new();
    if demand.too_large > 0 {
        lines.push(format!(
            "{} failed for lack of memory. How much would do is unknown, so the size below is only a lower bound.",
            text::counted(demand.too_large, "action")
        ));
    }
    if memory >= NEGLIGIBLE_MS || demand.evictions > 0 {
        let slots = largest.map_or(1, |worker| worker.slots);
        let (size, has) = (
            demand.size_for(slots),
            largest.map_or(ByteSize::ZERO, |worker| ByteSize(worker.capacity_bytes)),
        );
        let lead = if memory >= cores && memory - demand.wasted_ms < cores {
            "With the work that evictions threw away, memory costs this pool more time than cores do."
        } else if memory >= cores {
            "Memory costs this pool more time than cores do."
        } else {
            "Memory costs this pool some time."
        };
        lines.push(match largest {
            None => format!("{lead} Its heaviest action needs a worker with {size}."),
            Some(_) if size > has => format!(
                "{lead} A worker with {size} for its {} would end that, since it could run the heaviest actions all at once. The largest now has {has}.",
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
        lines.extend((lost >= NEGLIGIBLE_MS).then(|| line.to_owned()));
    }
    if lines.is_empty() {
        lines.push("Its actions have hardly waited, so it needs nothing.".into());
    }
    lines
}
