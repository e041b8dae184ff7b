//! Workers from Slurm: jobs are submitted while actions wait, and end when they are idle.
//!
//! Each job has a worker's token of its own, whose id is in the job's name. The token is stored before the job
//! is submitted, so after a restart `squeue` and the tokens together say which jobs are this farm's.

mod commands;
mod crew;
mod logs;
mod plan;
mod script;
mod standing;

use std::{path::PathBuf, sync::Arc, time::Duration};

use headroom_client::connect::ServerUrl;
use headroom_proto::{ByteSize, PoolName, limits::memory_margin};
use headroom_scheduler::ProvisioningLimits;

use crate::{auth::Authenticator, execution::ExecutionService};

/// Whom the jobs' tokens belong to.
pub const USER: &str = "(slurm)";

#[derive(Debug, Clone)]
pub struct SlurmConfig {
    pub pool: PoolName,
    /// The smallest first. There is at least one.
    pub sizes: Vec<Size>,
    pub max_jobs: u32,
    /// In whole minutes.
    pub time: Duration,
    pub account: Option<String>,
    pub qos: Option<String>,
    pub gres: Option<String>,
    /// Lines of Bash.
    pub setup: String,
    /// It may hold variables.
    pub scratch: Option<String>,
    pub program: Option<PathBuf>,
    pub server: Option<ServerUrl>,
    pub log_dir: PathBuf,
    pub sbatch_args: Vec<String>,
    pub worker_args: Vec<String>,
    pub idle_timeout: Duration,
    pub max_wait: Duration,
    pub submit_interval: Duration,
}

#[derive(Debug, Clone)]
pub struct Size {
    pub name: String,
    pub memory: ByteSize,
    pub cores: u32,
    pub partition: Option<String>,
    pub max_jobs: u32,
}

impl Size {
    /// What its worker will have for actions.
    fn capacity(&self) -> ByteSize {
        self.memory - memory_margin(self.memory)
    }
}

impl SlurmConfig {
    pub fn hiring(&self) -> ProvisioningLimits {
        ProvisioningLimits {
            largest: self.sizes.iter().map(Size::capacity).max().unwrap_or_default(),
            // The rest goes to setting up and cleaning up.
            lasts: self.time.saturating_sub((self.time / 5).min(Duration::from_mins(5))),
            max_wait: self.max_wait,
        }
    }

    /// What `gres` gives each job: 2 for `gpu:a100:2`. GPUs may be asked for in other ways, so it is at least 1.
    fn gpus(&self) -> u32 {
        let items = self.gres.iter().flat_map(|gres| gres.split(','));
        let gpus =
            items.filter(|item| item.trim().trim_start_matches("gres/").split(':').next() == Some("gpu"));
        let count =
            |item: &str| item.rsplit(':').next().and_then(|count| count.trim().parse().ok()).unwrap_or(1);
        gpus.map(count).fold(0, u32::saturating_add).max(1)
    }
}

/// Keeps the pools in workers until the farm stops. They reach it at `url`, unless their config names another.
pub async fn supply(
    execution: ExecutionService,
    authenticator: Arc<Authenticator>,
    pools: Vec<SlurmConfig>,
    url: ServerUrl,
) {
    let retiring =
        retire(&execution, &authenticator, pools.iter().map(|config| config.pool.to_string()).collect());
    let own_uses_tls = url.uses_tls();
    let crews = pools.into_iter().map(|config| {
        let url = config.server.clone().unwrap_or_else(|| url.clone());
        // Unless the config spells out otherwise, a job uses TLS if its server does.
        let url = url.with_default_scheme(own_uses_tls);
        if url.is_loopback() {
            tracing::warn!(
                "the Slurm jobs of pool \"{}\" will look for {url}, which works only on this host. Give --auth and --listen 0.0.0.0",
                config.pool
            );
        }
        crew::Crew::new(config, url, execution.clone(), authenticator.clone()).run()
    });
    tokio::join!(retiring, futures::future::join_all(crews));
}

/// Ends the jobs of every pool but `hiring`, which an earlier config had.
async fn retire(execution: &ExecutionService, authenticator: &Authenticator, hiring: Vec<String>) {
    let tokens = authenticator.tokens.list().into_iter();
    let stale =
        tokens.filter(|token| token.user == USER && !token.pools.iter().any(|pool| hiring.contains(pool)));
    let stale: Vec<_> = stale.map(|token| token.id).collect();
    if stale.is_empty() || !execution.is_still_leader().await {
        return;
    }
    let cancelled = async {
        let has_stale_token = |name: &str| stale.iter().any(|id| name.rsplit(':').next() == Some(id));
        let jobs = commands::list().await?.into_iter().filter(|job| has_stale_token(&job.name));
        let ids: Vec<_> = jobs.map(|job| job.id).collect();
        if ids.is_empty() { Ok(()) } else { commands::cancel(&ids, false).await }
    };
    if let Err(failure) = cancelled.await {
        tracing::warn!(
            "the jobs of a pool that has left the config may still be queued: {}",
            failure.message
        );
    }
    _ = authenticator.tokens.revoke(&stale, "").await;
}
