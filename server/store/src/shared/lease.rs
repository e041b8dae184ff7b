//! The right to be the scheduler. It is timed by PostgreSQL's clock alone.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Shared;
use crate::{Result, Store};

const LIFETIME: Duration = Duration::from_secs(5);
const RENEW_EVERY: Duration = Duration::from_millis(500);

const CLAIM: &str = "
    UPDATE headroom_scheduler SET (epoch, url, certificate, secret, expires) = ($5, $1, $2, $3, now() + make_interval(secs => $4))
    WHERE expires <= now() RETURNING epoch";
const EXTEND: &str = "UPDATE headroom_scheduler SET expires = now() + make_interval(secs => $2) WHERE epoch = $1 AND expires > now() RETURNING 1";

/// How the other servers reach one that is, or would be, the scheduler.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Candidate {
    /// Empty for `headroom migrate`.
    pub url: String,
    /// DER, or empty without TLS.
    pub certificate: Vec<u8>,
    /// They show this, which is new for each term.
    pub secret: String,
}

pub struct LeaderLease {
    /// It may write records for as long as the lease is held.
    pub store: Store,
    pub(super) shared: Arc<Shared>,
    asked_at: Instant,
}

impl Store {
    /// Whoever holds the lease of a shared store now.
    pub async fn leader(&self) -> Result<Option<Candidate>> {
        let Some(shared) = &self.shared else { return Ok(None) };
        let sql = "SELECT url, certificate, secret FROM headroom_scheduler WHERE expires > now()";
        let parse = |row: &tokio_postgres::Row| {
            Ok(Candidate { url: row.try_get(0)?, certificate: row.try_get(1)?, secret: row.try_get(2)? })
        };
        Ok(shared.election.read(sql, &[], parse).await?.pop())
    }

    /// Takes the lease, unless another holds it.
    pub async fn claim(&self, own: &Candidate) -> Result<Option<LeaderLease>> {
        let (Some(shared), asked_at) = (self.shared.clone(), Instant::now()) else { return Ok(None) };
        let fresh = uuid::Uuid::new_v4().as_u64_pair().0.cast_signed();
        let epoch = shared
            .election
            .column(CLAIM, &[&own.url, &own.certificate, &own.secret, &LIFETIME.as_secs_f64(), &fresh])
            .await?
            .pop();
        Ok(epoch.map(|epoch| {
            // The last scheduler knew nothing of this server's pins.
            shared.pins.end_lingering();
            self.trees.forget();
            LeaderLease { store: Self { epoch, ..self.clone() }, shared, asked_at }
        }))
    }
}

impl LeaderLease {
    /// Renews it. Ends, with the reason, once it may have passed to another.
    pub async fn keep(&self) -> String {
        let (mut renewed, mut why) = (self.asked_at, None);
        let lapse = || "it could not renew its lease in time".to_owned();
        loop {
            let (asked_at, end) = (Instant::now(), renewed + LIFETIME);
            // A dead connection must leave time to try another.
            match timeout_at(end.min(asked_at + LIFETIME / 2), self.extend(LIFETIME)).await {
                Ok(Ok(true)) => (renewed, why) = (asked_at, None),
                Ok(Ok(false)) => return lapse(),
                Ok(Err(error)) => why = Some(error.to_string()),
                Err(_) => {}
            }
            if Instant::now() >= renewed + LIFETIME {
                return why.unwrap_or_else(lapse);
            }
            sleep(RENEW_EVERY).await;
        }
    }

    /// Lets another have it at once.
    pub async fn resign(self) {
        _ = timeout(Duration::from_secs(1), self.extend(Duration::ZERO)).await;
    }

    async fn extend(&self, by: Duration) -> Result<bool> {
        Ok(!self.shared.election.rows(EXTEND, &[&self.store.epoch, &by.as_secs_f64()]).await?.is_empty())
    }
}
