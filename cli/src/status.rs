//! `headroom status`.

use anyhow::Result;
use headroom_proto::{ByteSize, v1};

use crate::client::{Client, print, print_json, seconds, table};

#[derive(clap::Args)]
pub struct Status {
    #[command(flatten)]
    client: Client,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Status {
    pub async fn run(self) -> Result<()> {
        let request = v1::GetStatusRequest { instance: self.client.instance() };
        let status = self.client.call(async |admin| admin.get_status(request).await).await?;
        if self.json {
            return print_json(&status);
        }
        let parts = [
            Some(summary(&status)),
            Some(pools(&status)),
            Some(workers(&status)),
            users(&status),
            running(&status),
            unused_workers(&status),
        ];
        print(parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n"))
    }
}

fn summary(status: &v1::FarmStatus) -> String {
    let actions = status.actions.unwrap_or_default();
    format!(
        "Headroom {}, up {}\n\
         Actions: {} executed, {} merged, {} failed, {} cancelled. Runs: {} stopped for memory, {} lost\n\
         Cache:   {} hits, {} misses. {}",
        status.version,
        seconds(status.uptime_seconds),
        actions.executed,
        actions.merged,
        actions.failed,
        actions.cancelled,
        actions.evicted,
        actions.lost,
        actions.cache_hits,
        actions.cache_misses,
        crate::cache::summary(status.store.unwrap_or_default()),
    )
}

fn pools(status: &v1::FarmStatus) -> String {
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
            crate::pool::main_facts(&pool.facts),
        ]
    });
    table(["POOL", "WORKERS", "QUEUED", "RUNNING", "LARGEST", "FACTS"], rows)
}

fn workers(status: &v1::FarmStatus) -> String {
    if status.workers.is_empty() {
        return "There is no worker. Start one with `headroom worker --server URL`.".into();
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
    table(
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
    )
}

/// A server that serves only its owner has nothing to share.
fn users(status: &v1::FarmStatus) -> Option<String> {
    let rows = status.users.iter().map(|user| {
        [user.name.clone(), user.weight.to_string(), user.queued.to_string(), user.running.to_string()]
    });
    status
        .users
        .iter()
        .any(|user| user.name != "owner")
        .then(|| table(["USER", "WEIGHT", "QUEUED", "RUNNING"], rows))
}

fn running(status: &v1::FarmStatus) -> Option<String> {
    let actions =
        status.workers.iter().flat_map(|worker| worker.running.iter().map(move |action| (worker, action)));
    let rows: Vec<_> = actions
        .map(|(worker, action)| {
            [
                if action.name.is_empty() { "(another instance)".into() } else { action.name.clone() },
                worker.name.clone(),
                action.attempt.to_string(),
                ByteSize(action.usage_bytes).to_string(),
                ByteSize(action.reserved_bytes).to_string(),
                seconds(action.seconds),
            ]
        })
        .collect();
    (!rows.is_empty()).then(|| table(["ACTION", "WORKER", "RUN", "USED", "RESERVED", "TIME"], rows))
}

/// A client that only looks results up, beside idle workers, has probably been told to run locally.
fn unused_workers(status: &v1::FarmStatus) -> Option<String> {
    let counts = status.actions?;
    let asked = counts.executed
        + counts.failed
        + counts.cancelled
        + status.pools.iter().map(|pool| pool.queued + pool.running).sum::<u64>();
    (counts.cache_misses > 0 && asked == 0 && !status.workers.is_empty()).then(|| {
        "Clients have used the cache, but have run nothing here. Check Bazel's --spawn_strategy; for JAX, run `headroom init --jax`.".into()
    })
}
