//! `headroom status` shows the farm's pools, workers, actions and cache.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::Result;
use headroom_proto::{ByteSize, v1};
use headroom_support::text;

use crate::{
    client::Client,
    output::{format_seconds, key_facts, print, print_json, store_summary, table},
    terminal::{ERROR_STYLE, WARNING_STYLE, styled},
};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Status {
    #[command(flatten)]
    client: Client,
    /// Show it again each second, until Ctrl-C
    #[arg(long, short)]
    watch: bool,
    /// Print JSON. With --watch, each report is one line
    #[arg(long)]
    json: bool,
}

impl Status {
    pub async fn run(self) -> Result<()> {
        let request = v1::GetStatusRequest { instance: self.client.instance() };
        let fetch = async || self.client.call(async |admin| admin.get_status(request.clone()).await).await;
        let server = self.client.connect.url().to_string();
        let mut status = anyhow::Ok(fetch().await?);
        loop {
            match (status, self.json, self.watch) {
                (status, true, false) => return print_json(&status?),
                (status, false, false) => return print(render(&status?, &server)),
                (Ok(status), true, true) => print(text::json(&serde_json::to_string(&status)?))?,
                (Ok(status), false, true) => redraw(&render(&status, &server))?,
                // A watch reports an error and goes on, so that it survives a restart of the server.
                (Err(error), true, true) => eprintln!("headroom: {}", text::one_line(&error.to_string())),
                (Err(error), false, true) => redraw(&styled(ERROR_STYLE, &error.to_string()))?,
            }
            tokio::time::sleep(WATCH_INTERVAL).await;
            status = fetch().await;
        }
    }
}

/// Replaces the terminal's contents with as much of `report` as fits. If standard output is not a terminal, it appends
/// the report.
fn redraw(report: &str) -> Result<()> {
    if !io::stdout().is_terminal() {
        return print(format_args!("{report}\n"));
    }
    let size =
        rustix::termios::tcgetwinsize(io::stdout()).ok().filter(|size| size.ws_row > 2 && size.ws_col > 0);
    let (mut rows_left, width) =
        size.map_or((usize::MAX, usize::MAX), |size| (usize::from(size.ws_row) - 2, size.ws_col.into()));
    let fits = |line: &&str| {
        rows_left
            .checked_sub(line.chars().count().div_ceil(width).max(1))
            .map(|rest| rows_left = rest)
            .is_some()
    };
    let shown: Vec<_> = report.lines().take_while(fits).collect();
    let ellipsis = if shown.len() < report.lines().count() { "\n..." } else { "" };
    print(format_args!("\x1b[H\x1b[J{}{ellipsis}", shown.join("\n")))
}

fn render(status: &v1::FarmStatus, server: &str) -> String {
    let parts = [
        Some(render_summary(status)),
        (!status.config_error.is_empty()).then(|| {
            styled(
                ERROR_STYLE,
                &format!(
                    "The server keeps its earlier settings, since the new ones are wrong: {}",
                    status.config_error
                ),
            )
        }),
        Some(render_pools(status)),
        render_slurm(status),
        render_workers(status, server),
        render_absent_workers(status),
        render_users(status),
        render_running(status),
        render_parked(status),
        render_waiting(status),
    ];
    let advice = |build: &v1::BuildRecord| {
        styled(WARNING_STYLE, &format!("Build {} {}", build.invocation, text::lookup_only_advice(build)))
    };
    parts
        .into_iter()
        .flatten()
        .chain(status.lookup_only_builds.first().map(advice))
        .collect::<Vec<_>>()
        .join("\n\n")
}

fn render_summary(status: &v1::FarmStatus) -> String {
    let actions = status.actions.unwrap_or_default();
    format!(
        "Headroom {}, up {}{}\n\
         Actions: {} executed, {} merged, {} failed, {} cancelled. Runs: {} parked, {} stopped for memory, {} lost\n\
         Cache:   {} hits, {} misses. {}",
        status.version,
        format_seconds(status.uptime_seconds),
        if status.scheduler.is_empty() {
            String::new()
        } else {
            format!(" as the scheduler, at {}", text::one_line(&status.scheduler))
        },
        actions.executed,
        actions.merged,
        actions.failed,
        actions.cancelled,
        actions.parked,
        actions.evicted,
        actions.lost,
        actions.cache_hits,
        actions.cache_misses,
        store_summary(status.store.unwrap_or_default()),
    )
}

fn render_pools(status: &v1::FarmStatus) -> String {
    let rows = status.pools.iter().map(|pool| {
        [
            pool.name.clone(),
            pool.workers.to_string(),
            pool.queued.to_string(),
            pool.running.to_string(),
            if pool.largest_capacity_bytes == 0 {
                "-".into()
            } else {
                ByteSize(pool.largest_capacity_bytes).to_string()
            },
            key_facts(&pool.facts),
        ]
    });
    table(["POOL", "WORKERS", "QUEUED", "RUNNING", "LARGEST", "FACTS"], rows)
}

fn render_slurm(status: &v1::FarmStatus) -> Option<String> {
    let line = |pool: &v1::PoolStatus| {
        let slurm = pool.slurm.as_ref()?;
        let line = format!("Pool {} is on Slurm. {}", pool.name, text::slurm_progress(slurm));
        Some(if slurm.error.is_empty() { text::one_line(&line).into() } else { styled(ERROR_STYLE, &line) })
    };
    Some(status.pools.iter().filter_map(line).collect::<Vec<_>>().join("\n"))
        .filter(|lines| !lines.is_empty())
}

fn render_workers(status: &v1::FarmStatus, server: &str) -> Option<String> {
    if status.workers.is_empty() {
        let advice = format!("There is no worker. Start one with `headroom worker --server {server}`.");
        return status.pools.iter().all(|pool| pool.slurm.is_none()).then_some(advice);
    }
    let rows = status.workers.iter().map(|worker| {
        let size = |bytes| ByteSize(bytes).to_string();
        [
            worker.name.clone(),
            worker.pool.clone(),
            format!("{}/{}", worker.slots_used, worker.slots),
            size(worker.usage_bytes),
            size(worker.reserved_bytes),
            size(worker.budget_bytes),
            size(worker.capacity_bytes),
            worker.memory_backend.clone(),
            worker.sandbox.clone(),
            if worker.reason.is_empty() {
                worker.state.clone()
            } else {
                format!("{}: {}", worker.state, worker.reason)
            },
        ]
    });
    Some(table(
        [
            "WORKER",
            "POOL",
            "SLOTS",
            "USED",
            "RESERVED",
            "BUDGET",
            "CAPACITY",
            "MEASURED BY",
            "SANDBOX",
            "STATE",
        ],
        rows,
    ))
}

fn render_absent_workers(status: &v1::FarmStatus) -> Option<String> {
    let line = |v1::AbsentWorker { name, pool, state, reason, seconds }: &v1::AbsentWorker| {
        styled(
            WARNING_STYLE,
            &format!("Worker {name} of pool {pool} was {state} {} ago: {reason}", format_seconds(*seconds)),
        )
    };
    Some(status.absent_workers.iter().map(line).collect::<Vec<_>>().join("\n"))
        .filter(|lines| !lines.is_empty())
}

/// Formats the table of users. It is left out if the only user is the server's owner, who shares with no one.
fn render_users(status: &v1::FarmStatus) -> Option<String> {
    let rows = status.users.iter().map(|user| {
        [user.name.clone(), user.weight.to_string(), user.queued.to_string(), user.running.to_string()]
    });
    status
        .users
        .iter()
        .any(|user| user.name != "owner")
        .then(|| table(["USER", "WEIGHT", "QUEUED", "RUNNING"], rows))
}

/// Lists the actions on workers that are parked, or those that are not.
fn started_actions(
    status: &v1::FarmStatus,
    parked: bool,
) -> impl Iterator<Item = (&v1::WorkerStatus, &v1::RunningAction)> {
    let all =
        status.workers.iter().flat_map(|worker| worker.running.iter().map(move |action| (worker, action)));
    all.filter(move |(_, action)| action.is_parked == parked)
}

fn render_running(status: &v1::FarmStatus) -> Option<String> {
    let rows: Vec<_> = started_actions(status, false)
        .map(|(worker, action)| {
            [
                action_label(&action.name),
                worker.name.clone(),
                action.attempt.to_string(),
                ByteSize(action.usage_bytes).to_string(),
                ByteSize(action.reserved_bytes).to_string(),
                format_seconds(action.seconds),
            ]
        })
        .collect();
    (!rows.is_empty()).then(|| table(["RUNNING", "WORKER", "RUN", "USED", "RESERVED", "TIME"], rows))
}

fn render_parked(status: &v1::FarmStatus) -> Option<String> {
    let row = |(worker, action): (&v1::WorkerStatus, &v1::RunningAction)| {
        let [used, size] = [action.usage_bytes, action.parked_bytes].map(|bytes| ByteSize(bytes).to_string());
        [action_label(&action.name), worker.name.clone(), used, size, format_seconds(action.seconds)]
    };
    let rows: Vec<_> = started_actions(status, true).map(row).collect();
    (!rows.is_empty()).then(|| table(["PARKED", "WORKER", "USED", "RESUMES WITH", "AGE"], rows))
}

fn render_waiting(status: &v1::FarmStatus) -> Option<String> {
    let actions = status.pools.iter().flat_map(|pool| pool.queue.iter().map(move |action| (pool, action)));
    let rows: Vec<_> = actions
        .map(|(pool, action)| {
            [
                action_label(&action.name),
                pool.name.clone(),
                text::awaited(&action.waits_for).into(),
                ByteSize(action.estimate_bytes).to_string(),
                format_seconds(action.seconds),
            ]
        })
        .collect();
    let more = status.pools.iter().map(|pool| pool.queued).sum::<u64>().saturating_sub(rows.len() as u64);
    let more = if more > 0 { format!("\nand {more} more") } else { String::new() };
    (!rows.is_empty()).then(|| table(["WAITING", "POOL", "WAITS FOR", "ESTIMATE", "TIME"], rows) + &more)
}

/// Shortens an action's name for a table, keeping its end, which says the most about a path. The server sends no name
/// for another instance's action.
fn action_label(name: &str) -> String {
    if name.is_empty() { "(another instance)".into() } else { text::shortened(name, 60).into() }
}
