//! `headroom pool` lists and shows pools, accepts a new platform for one, or forgets one.

use std::fmt::Write;

use anyhow::Result;
use headroom_proto::{PoolName, v1};

use crate::{
    client::Client,
    output::{key_facts, print, print_json, table},
};

#[derive(clap::Args)]
pub struct Pool {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    client: Client,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the pools. This is the default
    List,
    /// Show one pool's facts, compilers and variables, and the workers that it has refused
    Show { pool: PoolName },
    /// Make a refused worker's platform the pool's. Its cached results and present workers are retired
    Accept {
        pool: PoolName,
        /// Needed if the pool has refused several kinds of worker
        fingerprint: Option<String>,
    },
    /// Forget a pool that has no workers. Its next worker sets its fingerprint afresh
    Forget { pool: PoolName },
}

impl Pool {
    pub async fn run(self) -> Result<()> {
        let client = &self.client;
        match self.action.unwrap_or(Action::List) {
            Action::List => {
                let pools = client.pools(None, false).await?;
                if self.json { print_json(&pools) } else { print(render_list(&pools)) }
            }
            Action::Show { pool } => {
                let pool = client.pools(Some(&pool), false).await?.pop().unwrap_or_default();
                if self.json { print_json(&pool) } else { print(render_pool(&pool)) }
            }
            Action::Accept { pool, fingerprint } => {
                let fingerprint = fingerprint.unwrap_or_default().trim().to_ascii_lowercase();
                let request = v1::AcceptPoolRequest { pool: pool.to_string(), fingerprint };
                let accepted = client.call(async |admin| admin.accept_pool(request).await).await?;
                if self.json { print_json(&accepted) } else { print(render_accepted(&pool, &accepted)) }
            }
            Action::Forget { pool } => {
                let request = v1::ForgetPoolRequest { pool: pool.to_string() };
                let forgotten = client.call(async |admin| admin.forget_pool(request).await).await?;
                if self.json { print_json(&forgotten) } else { print(format!("forgot pool \"{pool}\"")) }
            }
        }
    }
}

fn render_list(pools: &[v1::Pool]) -> String {
    let rows = pools.iter().map(|pool| {
        let fingerprint = if pool.fingerprint.is_empty() { "-" } else { &pool.fingerprint };
        let refused = pool.refused.len().to_string();
        [pool.name.clone(), pool.workers.to_string(), refused, fingerprint.into(), key_facts(&pool.facts)]
    });
    table(["POOL", "WORKERS", "REFUSED", "FINGERPRINT", "FACTS"], rows)
}

fn render_pool(pool: &v1::Pool) -> String {
    let fingerprint =
        if pool.fingerprint.is_empty() { "none, since it has had no worker" } else { &pool.fingerprint };
    let mut text = format!(
        "Pool \"{}\"\n  {:20}{}\n  {:20}{fingerprint}",
        pool.name, "workers", pool.workers, "fingerprint"
    );
    let mut line = |name: &str, value: &str| _ = write!(text, "\n  {name:20}{value}");
    pool.facts.iter().for_each(|(name, value)| line(name, value));
    pool.images.iter().for_each(|image| line("container-image", image));
    if let Some(toolset) = &pool.toolset {
        toolset
            .compilers
            .iter()
            .for_each(|compiler| line("compiler", &format!("{}: {}", compiler.path, compiler.banner)));
        toolset.environment.iter().for_each(|(name, value)| line("--env", &format!("{name}={value}")));
    }
    for v1::RefusedWorker { name, fingerprint, differences } in &pool.refused {
        _ = write!(
            text,
            "\n\nIt refused {name}, with fingerprint {fingerprint}:\n  {}",
            differences.join("\n  ")
        );
    }
    text
}

fn render_accepted(pool: &PoolName, accepted: &v1::AcceptPoolResponse) -> String {
    let v1::AcceptPoolResponse { fingerprint, differences, dismissed_workers } = accepted;
    if differences.is_empty() {
        return format!("pool \"{pool}\" has fingerprint {fingerprint} already");
    }
    format!(
        "pool \"{pool}\" now has fingerprint {fingerprint}:\n  {}\n\
         Its earlier results are retired, and {dismissed_workers} workers were dismissed. Start the new ones, \
         and run `headroom init` again wherever it was run.",
        differences.join("\n  ")
    )
}
