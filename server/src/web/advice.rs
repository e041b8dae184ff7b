//! The advice page, which shows what each pool is short of, and the compiles that take the most memory.

use headroom_proto::{ByteSize, v1, wire};
use headroom_scheduler::{WaitCause, replay::WorkerSize};
use headroom_support::{clock, text};
use maud::{Markup, html};
use tonic::Status;

use super::{
    components::{ago, legend, link, number, path, percent, size, stacked_bar},
    forecasts::PoolForecast,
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
    request.forecasts.retain(|name| status.pools.iter().any(|pool| pool.name == name));
    let (unused, mut sections) = (PoolUsage::default(), Vec::new());
    let largest = status.pools.iter().map(|pool| pool.largest_capacity_bytes).max().unwrap_or(0);
    let refused_by_all =
        usage.get("").map(|usage| usage.refused).filter(|asked| asked.0 > largest).unwrap_or_default();
    for pool in &status.pools {
        let usage = usage.get(pool.name.as_str()).unwrap_or(&unused);
        let workers = status.workers.iter().filter(|worker| worker.pool == pool.name);
        let sizes = workers
            .map(|worker| WorkerSize { capacity: ByteSize(worker.capacity_bytes), slots: worker.slots });
        let forecast = request.forecasts.of(&pool.name, usage, sizes.collect()).await;
        let mut lines = shortages(pool, usage, usage.refused.max(refused_by_all));
        lines.extend(forecast.iter().flat_map(savings));
        sections.push(advice(pool, usage, &lines));
    }
    let body = html! {
        h1 { "Advice" }
        p.dim { "From the actions of the last 24 hours. The times come from replaying the latest of them through the scheduler." }
        @for section in sections { (section) }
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

fn advice(pool: &v1::PoolStatus, usage: &PoolUsage, lines: &[String]) -> Markup {
    let waits = WaitCause::ALL.map(|cause| (cause.name(), usage.waited_for(cause)));
    let keys = waits.iter().enumerate().filter(|(index, (_, ms))| *index < 2 || *ms > 0);
    let keys: Vec<_> = keys
        .map(|(_, (cause, ms))| {
            (*cause, format!("{} waiting for {}", text::duration(*ms), text::awaited(cause)))
        })
        .collect();
    html! {
        section.advice id={ "pool-" (pool.name) } {
            div.heading { h2 { "Pool " (pool.name) } }
            @if !lines.is_empty() {
                div.notice { @for line in lines { p { (line) } } }
            } @else if usage.actions > 0 {
                div.notice { p { "More workers or larger ones would have saved little time." } }
            }
            @if usage.actions == 0 { p.empty { "It has had no actions in that time." } } @else {
                (stacked_bar(&waits))
                (legend(&keys))
                p.dim {
                    (text::counted(usage.actions, "action"))
                    @if usage.evictions > 0 {
                        ", and " (text::counted(usage.evictions, "eviction")) " that threw away " (text::duration(usage.wasted_ms)) " of work"
                    }
                    ". The waits are summed over the actions, and count once they end."
                }
            }
        }
    }
}

/// Returns a sentence for each thing that the pool lacks, and that no replay can show. An action was `refused` that much.
fn shortages(pool: &v1::PoolStatus, usage: &PoolUsage, refused: ByteSize) -> Vec<String> {
    let has_waited_for = |cause| usage.waited_for(cause) >= MIN_NOTABLE_WAIT_MS;
    let causes = pool
        .waiting_for
        .iter()
        .map(|(cause, count)| format!("{} for {}", number(*count), text::awaited(cause)));
    let lines = [
        (pool.queued > 0).then(|| format!("Actions are waiting now: {}.", causes.collect::<Vec<_>>().join(", "))),
        (pool.workers == 0 && pool.slurm.is_none()).then(|| "The pool has no worker now, so any action has to wait for one.".into()),
        pool.slurm.as_ref().filter(|slurm| pool.queued > 0 || !slurm.error.is_empty()).map(|slurm| format!("Slurm starts its workers. {}", text::slurm_progress(slurm))),
        (usage.too_large > ByteSize::ZERO).then(|| {
            format!("An action failed for lack of memory at {}. It needs more than that, and only a run on a larger worker can tell how much.", usage.too_large)
        }),
        (refused.0 > pool.largest_capacity_bytes).then(|| format!("An action asked for {refused}, and was refused. It needs a worker with that much.")),
        has_waited_for(WaitCause::Devices).then(|| {
            "Actions have waited for GPUs or TPU chips. Add some, or lease them only to the actions that use them.".into()
        }),
        has_waited_for(WaitCause::Worker).then(|| {
            "Actions have waited while no worker could take them. Keep one connected, or start it before the build.".into()
        }),
    ];
    lines.into_iter().flatten().collect()
}

/// Returns a sentence for each change to the pool's workers that has saved time, or would have.
fn savings(&PoolForecast { actions, now, earlier_time }: &PoolForecast) -> Vec<String> {
    let work = format!("the time of the last {}", text::counted(actions as u64, "action"));
    let from_to = |before, after| {
        format!("from {} to {}", text::duration(wire::millis(before)), text::duration(wire::millis(after)))
    };
    let lines = [
        earlier_time.map(|earlier| {
            format!(
                "The change to the pool's workers has helped: they cut {work} {}.",
                from_to(earlier, now.time)
            )
        }),
        now.larger_workers.map(|(capacity, time)| {
            format!("Workers of {capacity} would have cut {work} {}.", from_to(now.time, time))
        }),
        now.another_worker.map(|(WorkerSize { capacity, slots }, time)| {
            format!(
                "One more worker of {capacity} with {} would have cut {work} {}.",
                text::counted(slots.into(), "slot"),
                from_to(now.time, time)
            )
        }),
    ];
    lines.into_iter().flatten().collect()
}
