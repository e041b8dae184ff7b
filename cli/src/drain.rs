//! `headroom drain` tells workers to finish their actions and exit.

use std::time::Duration;

use anyhow::{Context, Result};
use headroom_proto::{PoolName, v1, wire};
use headroom_support::{config_file::parse_duration, text};

use crate::{
    client::Client,
    output::{print, print_json},
};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true).multiple(true))]
pub struct Drain {
    /// The workers' names, as `headroom status` shows them
    #[arg(group = "which", value_name = "WORKER")]
    workers: Vec<String>,
    /// Only this pool's, or all of them if none is named
    #[arg(long, group = "which")]
    pool: Option<PoolName>,
    /// Hand back what still runs after this long [default: let everything finish]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Hand everything back at once
    #[arg(long, conflicts_with = "timeout")]
    now: bool,
    /// Return only once the workers have left
    #[arg(long)]
    wait: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: Client,
}

impl Drain {
    pub async fn run(self) -> Result<()> {
        let pool = self.pool.as_ref().map(PoolName::to_string).unwrap_or_default();
        let timeout_ms = self.timeout.map(wire::millis).or(self.now.then_some(0));
        let status = v1::GetStatusRequest { instance: self.client.instance() };
        let workers = async || {
            self.client
                .call(async |admin| admin.get_status(status.clone()).await)
                .await
                .map(|status| status.workers)
        };
        if self.wait {
            workers().await.context("nothing was drained, since --wait has to look at the farm")?;
        }
        let request = v1::DrainRequest { workers: self.workers.clone(), pool: pool.clone(), timeout_ms };
        let drained = self.client.call(async |admin| admin.drain(request).await).await?;
        if self.json {
            print_json(&drained)?;
        } else {
            print(format!("draining {}", drained.workers.join(", ")))?;
        }
        let is_leaving = |worker: &v1::WorkerStatus| {
            drained.workers.contains(&worker.name)
                && (pool.is_empty() || worker.pool == pool)
                && ["draining", "disconnected", "silent"].contains(&worker.state.as_str())
        };
        if !self.wait {
            return Ok(());
        }
        let bar = crate::terminal::progress("", Some(drained.workers.len() as u64));
        loop {
            let remaining: Vec<_> = workers().await?.into_iter().filter(is_leaving).collect();
            if remaining.is_empty() {
                break;
            }
            bar.set_position(drained.workers.len().saturating_sub(remaining.len()) as u64);
            let running = remaining.iter().map(|worker| worker.running.len() as u64).sum();
            bar.set_message(format!(
                "{} on {}",
                text::counted(running, "action"),
                text::counted(remaining.len() as u64, "worker")
            ));
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }
}
