//! Taking the scheduler's lease when it is free, and following its holder when it is not.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use headroom_client::connect::ServerUrl;
use headroom_store::{Candidate, LeaderLease, StoreError};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{Holder, Leader, Office, Term};
use crate::slurm;

const POLL: Duration = Duration::from_millis(400);
const ANSWER_WAIT: Duration = Duration::from_secs(4);
/// For the last records, when the server stops.
const SAVE_WAIT: Duration = Duration::from_secs(3);

impl Office {
    /// Does the server's part until `stopping`. The others, and workers that it starts, reach it at `url`.
    pub async fn serve(&self, url: ServerUrl, certificate: Vec<u8>, stopping: CancellationToken) {
        if let Ok(farm) = self.farm() {
            let hiring =
                slurm::supply(farm.clone(), self.charter.gate.clone(), self.charter.slurm.clone(), url);
            stopping.run_until_cancelled(hiring).await;
            stopping.cancelled().await;
            return farm.activity().save().await;
        }
        let elections = async {
            while let Some((lease, own)) = stopping.run_until_cancelled(self.follow(&url, &certificate)).await
            {
                tracing::info!("this server is the scheduler now");
                let why = tokio::select! {
                    // After a freeze, this comes before anything else.
                    biased;
                    why = lease.keep() => why,
                    ended = self.lead(&lease, own, &url, &stopping) => ended.map_or_else(|error| error.to_string(), String::from),
                };
                tracing::info!("this server is no longer the scheduler: {why}");
                self.holder.send_replace(Holder::Vacant(why.into()));
                lease.resign().await;
                // Another may do better.
                stopping.run_until_cancelled(sleep(2 * POLL)).await;
            }
        };
        tokio::select! {
            () = elections => drop(timeout(POLL, self.send_notes()).await),
            never = self.keep_tokens_fresh() => match never {},
            never = self.keep_sending_notes() => match never {},
        }
    }

    /// Ends once this server has the lease.
    async fn follow(&self, url: &ServerUrl, certificate: &[u8]) -> (LeaderLease, Candidate) {
        loop {
            let secret = uuid::Uuid::new_v4().simple().to_string();
            let own = Candidate { url: url.to_string(), certificate: certificate.into(), secret };
            match timeout(ANSWER_WAIT, self.look(&own)).await {
                Ok(Ok(Some(lease))) => return (lease, own),
                Ok(Ok(None)) => {}
                // The scheduler may well be there still, so its streams are left alone.
                _ if matches!(self.holder(), Holder::Other(_)) => {}
                Ok(Err(error)) => self.vacate(&error.to_string()),
                Err(_) => self.vacate("the farm's database does not answer"),
            }
            sleep(POLL).await;
        }
    }

    async fn look(&self, own: &Candidate) -> Result<Option<LeaderLease>, StoreError> {
        let Some(found) = self.charter.store.leader().await? else {
            self.vacate("another server is taking over");
            return self.charter.store.claim(own).await;
        };
        *self.last_look.lock() = Instant::now();
        if found.url.is_empty() {
            self.vacate("`headroom migrate` is running");
        } else if found.url == own.url {
            self.vacate(&format!("the last one had this server's address, {}. If this lasts, give each server its own --advertise", own.url));
        } else if !matches!(self.holder(), Holder::Other(leader) if leader.candidate == found) {
            tracing::info!("the scheduler is at {}", found.url);
            self.holder.send_replace(Holder::Other(Arc::new(Leader::new(found)?)));
        }
        Ok(None)
    }

    fn vacate(&self, why: &str) {
        self.holder.send_replace(Holder::Vacant(why.into()));
    }

    /// Runs the farm, until this is dropped or says why it has ended.
    async fn lead(
        &self,
        lease: &LeaderLease,
        own: Candidate,
        url: &ServerUrl,
        stopping: &CancellationToken,
    ) -> Result<&'static str, StoreError> {
        let charter = &self.charter;
        charter.gate.tokens.refresh().await?;
        let farm = charter.start_farm(lease.store.clone()).await?;
        let _ending = farm.over().clone().drop_guard();
        self.holder.send_replace(Holder::Own(Arc::new(Term { farm: farm.clone(), own })));
        let duties = async {
            let tidying = async {
                farm.repinned().await;
                lease.collect_garbage().await
            };
            tokio::join!(
                tidying,
                slurm::supply(farm.clone(), charter.gate.clone(), charter.slurm.clone(), url.clone())
            )
            .0
        };
        tokio::select! {
            never = duties => match never {},
            why = lease.keep_ownership() => {
                self.disowned.send_replace(Some(why));
                return Ok("its database does not own the bucket");
            }
            () = farm.over().cancelled() => return Ok("another has taken over"),
            () = stopping.cancelled() => {}
        }
        _ = timeout(SAVE_WAIT, farm.activity().save()).await;
        Ok("it is stopping")
    }

    /// A failure has been logged, and the last copy stands.
    async fn keep_tokens_fresh(&self) -> Infallible {
        loop {
            _ = self.charter.gate.tokens.refresh().await;
            sleep(POLL).await;
        }
    }

    async fn keep_sending_notes(&self) -> Infallible {
        loop {
            sleep(POLL).await;
            self.send_notes().await;
        }
    }
}
