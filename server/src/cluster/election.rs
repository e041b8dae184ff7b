//! Takes the leader's lease when it is free, and follows its holder when it is not.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use headroom_client::connect::ServerUrl;
use headroom_store::{Candidate, LeaderLease, StoreError};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{Cluster, Dependencies, Leader, remote_leader::RemoteLeader};
use crate::{execution::ExecutionService, slurm};

const POLL_INTERVAL: Duration = Duration::from_millis(400);
const POLL_TIMEOUT: Duration = Duration::from_secs(4);
/// A leader that is stopping has this long to store the records of its latest actions.
const SAVE_TIMEOUT: Duration = Duration::from_secs(3);

impl Cluster {
    /// Leads or follows until `stopping` is cancelled. The other servers, and the workers that this server starts,
    /// reach it at `url` and are shown `certificate`.
    pub async fn run(&self, url: ServerUrl, certificate: Vec<u8>, stopping: CancellationToken) {
        // A server with an embedded store is the leader from the start.
        if let Ok(execution) = self.execution() {
            stopping.run_until_cancelled(self.provision_workers(&execution, &url)).await;
            stopping.cancelled().await;
            return execution.save_records().await;
        }
        let elections = async {
            while let Some((lease, candidate)) =
                stopping.run_until_cancelled(self.follow(&url, &certificate)).await
            {
                tracing::info!("this server is the scheduler now");
                let why = tokio::select! {
                    // A server that was frozen must learn that its lease has run out before it does anything else.
                    biased;
                    why = lease.keep_renewing() => why,
                    ended = self.lead(&lease, candidate, &url, &stopping) => ended.map_or_else(|error| error.to_string(), String::from),
                };
                tracing::info!("this server is no longer the scheduler: {why}");
                self.set_no_leader(&why);
                lease.resign().await;
                // The pause lets another server take the lease, since that server may do better.
                stopping.run_until_cancelled(sleep(2 * POLL_INTERVAL)).await;
            }
        };
        tokio::select! {
            () = elections => drop(timeout(POLL_INTERVAL, self.send_cache_events()).await),
            never = self.keep_tokens_fresh() => match never {},
            never = self.keep_sending_cache_events() => match never {},
        }
    }

    /// Follows the leader, and returns once this server has taken the lease.
    async fn follow(&self, url: &ServerUrl, certificate: &[u8]) -> (LeaderLease, Candidate) {
        loop {
            let secret = uuid::Uuid::new_v4().simple().to_string();
            let candidate = Candidate { url: url.to_string(), certificate: certificate.into(), secret };
            match timeout(POLL_TIMEOUT, self.poll_lease(&candidate)).await {
                Ok(Ok(Some(lease))) => return (lease, candidate),
                Ok(Ok(None)) => {}
                // The database failed, but the leader may well be alive, so the streams to it are left alone.
                _ if matches!(self.leadership(), Ok(Leader::Remote(_))) => {}
                Ok(Err(error)) => self.set_no_leader(&error.to_string()),
                Err(_) => self.set_no_leader("the farm's database does not answer"),
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Asks the database who holds the lease, and tries to take it for `candidate` if no server does.
    async fn poll_lease(&self, candidate: &Candidate) -> Result<Option<LeaderLease>, StoreError> {
        let Some(holder) = self.dependencies.store.leader().await? else {
            self.set_no_leader("another server is taking over");
            return self.dependencies.store.claim(candidate).await;
        };
        *self.last_poll.lock() = Instant::now();
        if holder.url.is_empty() {
            self.set_no_leader("`headroom migrate` is running");
        } else if holder.url == candidate.url {
            self.set_no_leader(&format!("the last one had this server's address, {}. If this lasts, give each server its own --advertise", candidate.url));
        } else if !matches!(self.leadership(), Ok(Leader::Remote(leader)) if leader.candidate == holder) {
            tracing::info!("the scheduler is at {}", holder.url);
            _ = self.leadership.send_replace(Ok(Leader::Remote(Arc::new(RemoteLeader::new(holder)?))));
        }
        Ok(None)
    }

    fn set_no_leader(&self, why: &str) {
        _ = self.leadership.send_replace(Err(why.into()));
    }

    /// Runs the execution service and the leader's background work. Returns the reason why the term has ended.
    /// Dropping the future ends the term too.
    async fn lead(
        &self,
        lease: &LeaderLease,
        candidate: Candidate,
        url: &ServerUrl,
        stopping: &CancellationToken,
    ) -> Result<&'static str, StoreError> {
        self.dependencies.authenticator.tokens.refresh().await?;
        let term = self.dependencies.begin_term(lease.store.clone(), candidate).await?;
        let execution = term.execution.clone();
        let _shut_down_on_drop = execution.shutdown().clone().drop_guard();
        _ = self.leadership.send_replace(Ok(Leader::Local(term)));
        let collect_garbage = async {
            execution.wait_until_inputs_are_pinned().await;
            lease.collect_garbage().await
        };
        let background_work =
            async { tokio::join!(collect_garbage, self.provision_workers(&execution, url)).0 };
        tokio::select! {
            never = background_work => match never {},
            why = lease.keep_ownership() => {
                self.fatal_error.send_replace(Some(why));
                return Ok("its database does not own the bucket");
            }
            () = execution.shutdown().cancelled() => return Ok("another has taken over, or it has resigned"),
            () = stopping.cancelled() => {}
        }
        _ = timeout(SAVE_TIMEOUT, execution.save_records()).await;
        Ok("it is stopping")
    }

    async fn provision_workers(&self, execution: &ExecutionService, url: &ServerUrl) {
        let Dependencies { authenticator, slurm, .. } = &self.dependencies;
        slurm::provision_workers(execution.clone(), authenticator.clone(), slurm.clone(), url.clone()).await;
    }

    /// Picks up the tokens that the leader makes and revokes. After a failure, which the store logs, the last copy
    /// stays in use.
    async fn keep_tokens_fresh(&self) -> Infallible {
        loop {
            _ = self.dependencies.authenticator.tokens.refresh().await;
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn keep_sending_cache_events(&self) -> Infallible {
        loop {
            sleep(POLL_INTERVAL).await;
            self.send_cache_events().await;
        }
    }
}
