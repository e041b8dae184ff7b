//! The front page, which shows each pool's facts and queue, and each worker's memory.

use headroom_proto::{ByteSize, v1};
use headroom_support::{clock, text};
use maud::{Markup, html};

use super::{
    build_summary::lookup_only_notice,
    components::{
        action_link, ago, badge, hit_rate, key_figures, legend, link, number, pager, path, percent, prose,
        sentence, size,
    },
    first_steps,
    layout::{self, Refresh},
    request::{PageRequest, PageResult},
};

const WORKERS_PER_PAGE: usize = 24;
/// This many of a worker's actions are listed by name. The rest appear only in its memory bar.
const MAX_ACTIONS_LISTED: usize = 8;
/// style.css defines this many colours, as the classes `c0` and up.
const COLOUR_COUNT: usize = 6;
/// These facts are always shown, and the others only after a click.
const MAIN_FACTS: [&str; 9] =
    ["arch", "glibc", "gcc", "clang", "cuda", "compute-capability", "gpus", "tpu", "tpu-chips"];

pub async fn page(request: PageRequest) -> PageResult {
    let mut status = request.execution.status(request.may_read()).await?;
    request.caller.redact_status(&mut status);
    let (counts, store) = (status.actions.unwrap_or_default(), status.store.unwrap_or_default());
    let sum = |part: fn(&v1::PoolStatus) -> u64| number(status.pools.iter().map(part).sum());
    let may_read = request.may_read();
    let body = html! {
        h1 { "Farm" }
        p.dim {
            "Headroom " (status.version) ", with a store of " (ByteSize(store.max_bytes)) ". "
            "Counts are since it started, " (ago(clock::now_ms().saturating_sub(status.uptime_seconds * 1000))) "."
        }
        div { @for build in status.lookup_only_builds.iter().take(3) { (lookup_only_notice(build)) } }
        (key_figures(&[
            ("Running", sum(|pool| pool.running)),
            ("Queued", sum(|pool| pool.queued)),
            ("Executed", number(counts.executed)),
            ("Parks", number(counts.parked)),
            ("Evictions", number(counts.evicted)),
            ("Cache hits", hit_rate(counts.cache_hits, counts.cache_misses)),
            ("Stored", ByteSize(store.used_bytes).to_string()),
        ]))
        @if !status.absent_workers.is_empty() { (absent_workers(&status.absent_workers)) }
        @for pool in &status.pools {
            @let workers: Vec<_> = status.workers.iter().filter(|worker| worker.pool == pool.name).collect();
            @let offset = if request.parameter("pool") == pool.name { request.offset() } else { 0 };
            section.pool id={ "pool-" (pool.name) } {
                (heading(pool))
                @if let Some(slurm) = &pool.slurm {
                    p class=(if slurm.error.is_empty() { "dim" } else { "notice bad" }) {
                        "Slurm starts its workers when actions wait. " (text::slurm_progress(slurm))
                    }
                } @else if workers.is_empty() {
                    (first_steps::start_a_worker(&request, &pool.name))
                }
                @if !workers.is_empty() {
                    (legend(&[("used", "In use"), ("reserved", "Reserved"), ("free", "Free"), ("withheld", "Taken by other programs")]))
                }
                div { @for shown in workers.iter().skip(offset).take(WORKERS_PER_PAGE) { (worker(shown)) } }
                (pager("./", &[("pool", &pool.name)], offset, WORKERS_PER_PAGE, workers.len()))
                @if pool.queued > 0 { (queue(pool)) }
            }
        }
        @if request.execution.invocations().builds(|build| may_read(&build.instance), 1).is_empty() {
            section #first-build { h2 { "Your first build" } (first_steps::build(&request)) }
        }
    };
    Ok(layout::page(&request.frame, "Farm", "Farm", Refresh::Often, &body))
}

fn absent_workers(workers: &[v1::AbsentWorker]) -> Markup {
    html! {
        section #absent {
            h2 { "Workers that are gone" }
            @for worker in workers {
                div.absent id={ "absent-" (worker.pool) "-" (worker.name) } {
                    div.heading {
                        h3 { (text::one_line(&worker.name)) } (badge(&worker.state))
                        span.dim { "pool " (worker.pool) " · " (ago(clock::now_ms().saturating_sub(worker.seconds * 1000))) }
                    }
                    p.wrap {
                        (prose(&sentence(&worker.reason)))
                        @if worker.state == "lost" { " " a href=(link("actions", &[("lost-on", &worker.name)])) { "See its lost runs" } }
                    }
                }
            }
        }
    }
}

fn heading(pool: &v1::PoolStatus) -> Markup {
    let main = MAIN_FACTS.iter().filter_map(|name| pool.facts.get_key_value(*name));
    let fact_label = |(name, value): (&String, &String)| html! { span.fact { span.dim { (text::one_line(name)) } " " (text::one_line(value)) } };
    html! {
        div.heading {
            h2 { "Pool " (pool.name) }
            span.dim {
                (text::counted(pool.workers.into(), "worker")) " · " (number(pool.running)) " running · " (number(pool.queued)) " queued"
                @if pool.largest_capacity_bytes > 0 { " · largest " (size(pool.largest_capacity_bytes)) }
            }
        }
        @if !pool.facts.is_empty() {
            details.facts {
                summary { @for fact in main { (fact_label(fact)) } span.more { "All facts" } }
                @for fact in pool.facts.iter().filter(|(name, _)| !MAIN_FACTS.contains(&name.as_str())) { (fact_label(fact)) }
            }
        }
    }
}

fn worker(worker: &v1::WorkerStatus) -> Markup {
    let mut actions: Vec<_> = worker.running.iter().enumerate().collect();
    actions.sort_by_key(|(_, action)| std::cmp::Reverse(action.reserved_bytes.max(action.parked_bytes)));
    html! {
        div.worker id={ "worker-" (worker.name) } {
            div.heading {
                h3 { (text::one_line(&worker.name)) }
                @if worker.state != "ready" { (badge(&worker.state)) }
                span.dim { (worker.slots_used) " of " (text::counted(worker.slots.into(), "slot")) }
                (devices(worker, "gpus", "GPU", |action| action.gpus))
                (devices(worker, "tpu-chips", "TPU chip", |action| action.tpu_chips))
                span.dim.last {
                    (ByteSize(worker.usage_bytes)) " in use · " (ByteSize(worker.reserved_bytes)) " reserved · " (ByteSize(worker.budget_bytes)) " budget"
                }
            }
            (memory_bar(worker))
            @if !worker.reason.is_empty() { p.notice.bad { (text::one_line(&worker.reason)) } }
            ul.running {
                @for (index, action) in actions.iter().take(MAX_ACTIONS_LISTED) {
                    li id=[row_id("running", &action.id)] {
                        span.name { span class={ "key c" (index % COLOUR_COUNT) } {} (action_name(&action.name, &action.id)) }
                        span.dim {
                            @if action.is_parked { (badge("parked")) " at " (ByteSize(action.parked_bytes)) " · " }
                            @if action.attempt > 1 { "run " (action.attempt) " · " }
                            @if action.gpus > 0 { (text::counted(action.gpus.into(), "GPU")) " · " }
                            @if action.tpu_chips > 0 { (text::counted(action.tpu_chips.into(), "chip")) " · " }
                            (ByteSize(action.usage_bytes)) " of " (ByteSize(action.reserved_bytes)) " · " (action.seconds) "s"
                        }
                    }
                }
                @if actions.len() > MAX_ACTIONS_LISTED { li.dim { "and " (actions.len() - MAX_ACTIONS_LISTED) " smaller" } }
            }
        }
    }
}

/// Renders a worker's memory as a bar. Its length stands for the worker's capacity, or for the reservations if short
/// actions have borrowed beyond that.
fn memory_bar(worker: &v1::WorkerStatus) -> Markup {
    let whole = worker.capacity_bytes.max(worker.reserved_bytes);
    let starts = worker.running.iter().scan(0, |end: &mut u64, action| {
        Some(std::mem::replace(end, end.saturating_add(action.reserved_bytes)))
    });
    html! {
        svg.memory role="img" aria-label={ "The memory of " (worker.name) } {
            rect.withheld x=(percent(worker.budget_bytes, whole)) width=(percent(whole.saturating_sub(worker.budget_bytes), whole)) height="100%" {}
            @for (index, (action, start)) in worker.running.iter().zip(starts).enumerate() {
                a id=[row_id("bar", &action.id)] href=[(!action.id.is_empty()).then(|| action_link(&action.id))] class={ "c" (index % COLOUR_COUNT) } {
                    title { (text::one_line(&action.name)) " " (ByteSize(action.usage_bytes)) " of " (ByteSize(action.reserved_bytes)) }
                    rect.reserved x=(percent(start, whole)) width=(percent(action.reserved_bytes, whole)) height="100%" {}
                    rect.used x=(percent(start, whole)) width=(percent(action.usage_bytes, whole)) height="100%" {}
                }
            }
        }
    }
}

/// Renders how many of a worker's devices are leased. `fact` names the fact that holds their number.
fn devices(
    worker: &v1::WorkerStatus,
    fact: &str,
    noun: &str,
    leased: fn(&v1::RunningAction) -> u32,
) -> Markup {
    let count: u32 = worker.facts.get(fact).and_then(|count| count.parse().ok()).unwrap_or(0);
    let busy: u32 = worker.running.iter().map(leased).sum();
    html! {
        @if count > 0 {
            span.dim.devices {
                @for index in 0..count.min(16) { span.key.used[index < busy].free[index >= busy] {} }
                " " (busy) " of " (text::counted(count.into(), noun))
            }
        }
    }
}

fn queue(pool: &v1::PoolStatus) -> Markup {
    let causes: Vec<_> = pool
        .waiting_for
        .iter()
        .map(|(cause, count)| format!("{} for {}", number(*count), text::awaited(cause)))
        .collect();
    html! {
        div.heading { h3 { "Waiting" } span.dim { (causes.join(", ")) } }
        table.queue {
            tr { th.wide { "Action" } th { "Waits for" } th.number.optional { "Estimate" } th.number { "Waited" } }
            @for action in &pool.queue {
                tr id=[row_id("queued", &action.id)] {
                    td.wide { (action_name(&action.name, &action.id)) }
                    td { (badge(&action.waits_for)) }
                    td.number.optional { (size(action.estimate_bytes)) }
                    td.number { @if action.seconds < 60 { (action.seconds) "s" } @else { (text::duration(action.seconds * 1000)) } }
                }
            }
        }
        @if let Some(more @ 1..) = pool.queued.checked_sub(pool.queue.len() as u64) {
            p.pager { a href="actions?state=queued" { "and " (number(more)) " more" } }
        }
    }
}

/// Returns the HTML id by which live.js follows an action's element. An action that the caller may not see has none.
fn row_id(kind: &str, id: &str) -> Option<String> {
    (!id.is_empty()).then(|| format!("{kind}-{id}"))
}

/// Renders a link to an action. An action that the caller may not see has an empty `id`.
fn action_name(name: &str, id: &str) -> Markup {
    html! { @if id.is_empty() { span.dim { "Another instance's action" } } @else { a href=(action_link(id)) { (path(name)) } } }
}
