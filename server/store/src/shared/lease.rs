//! Elects the leader, which is the one server that schedules. The leader holds a lease that PostgreSQL's clock alone
//! times.

use std::{convert::Infallible, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{
    eviction, gc,
    record_store::{Epoch, SharedRecords},
    store::SharedStore,
};
use crate::error::Result;

const LEASE_DURATION: Duration = Duration::from_secs(5);
const RENEW_INTERVAL: Duration = Duration::from_millis(500);

const CLAIM: &str = "
    UPDATE headroom_scheduler SET (epoch, url, certificate, secret, expires) = ($5, $1, $2, $3, now() + make_interval(secs => $4))
    WHERE expires <= now() RETURNING epoch";
const EXTEND: &str = "UPDATE headroom_scheduler SET expires = now() + make_interval(secs => $2) WHERE epoch = $1 AND expires > now() RETURNING 1";

/// The way in which other servers reach a server that is, or would be, the leader.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Candidate {
    /// The server's URL, which is empty for `headroom migrate`.
    pub url: String,
    /// The server's certificate in DER, which is empty without TLS.
    pub certificate: Vec<u8>,
    /// The secret that the other servers show to this one. Each term has a new secret.
    pub secret: String,
}

/// The election among the servers of one shared store.
#[derive(Clone)]
pub struct Election(pub Arc<SharedStore>);

/// This server's lease for one term.
pub struct Lease {
    store: Arc<SharedStore>,
    epoch: Epoch,
    requested_at: Instant,
}

impl Election {
    /// Returns the server that holds the lease now, if any does.
    pub async fn leader(&self) -> Result<Option<Candidate>> {
        let sql = "SELECT url, certificate, secret FROM headroom_scheduler WHERE expires > now()";
        let parse = |row: &tokio_postgres::Row| {
            Ok(Candidate { url: row.try_get(0)?, certificate: row.try_get(1)?, secret: row.try_get(2)? })
        };
        Ok(self.0.election_pool.read(sql, &[], parse).await?.pop())
    }

    /// Takes the lease for `own`. Returns `None` if another server holds it.
    pub async fn claim(&self, own: &Candidate) -> Result<Option<Lease>> {
        let (store, requested_at) = (self.0.clone(), Instant::now());
        let fresh = uuid::Uuid::new_v4().as_u64_pair().0.cast_signed();
        let epoch = store
            .election_pool
            .column(CLAIM, &[&own.url, &own.certificate, &own.secret, &LEASE_DURATION.as_secs_f64(), &fresh])
            .await?
            .pop();
        Ok(epoch.map(|epoch| Lease { store, epoch: Epoch(epoch), requested_at }))
    }
}

impl Lease {
    /// Returns the records, fenced by this lease: writes to them fail once another server has become the leader.
    pub fn records(&self) -> SharedRecords {
        self.store.records().fenced(self.epoch)
    }

    /// Keeps renewing the lease. Returns, with the reason, once the lease may have passed to another server.
    pub async fn keep_renewing(&self) -> String {
        let (mut renewed, mut last_error) = (self.requested_at, None);
        let expired = || "it could not renew its lease in time".to_owned();
        loop {
            let (requested_at, end) = (Instant::now(), renewed + LEASE_DURATION);
            // A dead connection must leave time to try another.
            match timeout_at(end.min(requested_at + LEASE_DURATION / 2), self.extend(LEASE_DURATION)).await {
                Ok(Ok(true)) => (renewed, last_error) = (requested_at, None),
                Ok(Ok(false)) => return expired(),
                Ok(Err(error)) => last_error = Some(error.to_string()),
                Err(_) => {}
            }
            if Instant::now() >= renewed + LEASE_DURATION {
                return last_error.unwrap_or_else(expired);
            }
            sleep(RENEW_INTERVAL).await;
        }
    }

    /// Ends the lease, so that another server can take it at once.
    pub async fn resign(self) {
        _ = timeout(Duration::from_secs(1), self.extend(Duration::ZERO)).await;
    }

    /// Evicts entries and deletes orphaned objects, until the future is dropped.
    pub async fn collect_garbage(&self) -> Infallible {
        tokio::select! {
            never = eviction::run(&self.store, self.epoch) => never,
            never = gc::run(&self.store) => never,
        }
    }

    /// Keeps the bucket's record of its database fresh. Returns, with the reason, if another database owns the bucket.
    pub async fn keep_ownership(&self) -> String {
        self.store.ownership().keep_renewing().await
    }

    /// Makes the lease end `by` from now. Returns false if it has ended already.
    async fn extend(&self, by: Duration) -> Result<bool> {
        Ok(!self.store.election_pool.rows(EXTEND, &[&self.epoch.0, &by.as_secs_f64()]).await?.is_empty())
    }
}
