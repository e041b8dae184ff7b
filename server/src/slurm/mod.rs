//! Provisions workers from Slurm: submits jobs while actions wait, and ends them when they are idle.
//!
//! Each job has a worker token of its own, whose id is in the job's name. The token is stored before the job is
//! submitted, so after a restart `squeue` and the tokens together say which jobs are this farm's.

mod autoscaler;
mod commands;
mod config;
mod failure;
mod logs;
mod plan;
mod script;
mod size_status;
mod trial;

use std::sync::Arc;

use headroom_client::connect::ServerUrl;

use autoscaler::Autoscaler;
pub use config::{JobSize, SlurmConfig};

use crate::{auth::Authenticator, execution::ExecutionService};

/// The jobs' tokens belong to this user.
pub const USER: &str = "(slurm)";

/// Runs an autoscaler for each of `pools` until the execution service stops. Workers connect to `url`, unless their
/// pool's config names another address.
pub async fn provision_workers(
    execution: ExecutionService,
    authenticator: Arc<Authenticator>,
    pools: Vec<SlurmConfig>,
    url: ServerUrl,
) {
    let cleanup = cancel_jobs_of_removed_pools(
        &execution,
        &authenticator,
        pools.iter().map(|config| config.pool.to_string()).collect(),
    );
    let own_uses_tls = url.uses_tls();
    let autoscalers = pools.into_iter().map(|config| {
        let url = config.server.clone().unwrap_or_else(|| url.clone());
        // A job uses TLS if its server does, unless the address in the config has a scheme.
        let url = url.with_default_scheme(own_uses_tls);
        if url.is_loopback() {
            tracing::warn!(
                "the Slurm jobs of pool \"{}\" will look for {url}, which works only on this host. Give --auth and --listen 0.0.0.0",
                config.pool
            );
        }
        Autoscaler::new(config, url, execution.clone(), authenticator.clone()).run()
    });
    tokio::join!(cleanup, futures::future::join_all(autoscalers));
}

/// Cancels the jobs, and revokes the tokens, of pools that an earlier config had but that are no longer `configured`.
async fn cancel_jobs_of_removed_pools(
    execution: &ExecutionService,
    authenticator: &Authenticator,
    configured: Vec<String>,
) {
    let tokens = authenticator.tokens.list().into_iter();
    let stale = tokens
        .filter(|token| token.user == USER && !token.pools.iter().any(|pool| configured.contains(pool)));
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
