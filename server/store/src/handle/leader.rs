//! Lets a server become the leader of a shared store, and gives the leader a handle that may write records.

use std::{convert::Infallible, sync::Arc};

use super::store::Store;
use crate::{
    blob_store::BlobStore,
    error::Result,
    shared::{Candidate, Lease},
};

/// The right to be the leader of a shared store, for one term. The leader schedules, writes records and evicts.
pub struct LeaderLease {
    /// A handle whose records are fenced: it may write them until another server becomes the leader.
    pub store: Store,
    lease: Lease,
}

impl Store {
    /// Returns the server that holds the lease of a shared store now, if any does.
    pub async fn leader(&self) -> Result<Option<Candidate>> {
        let Some(election) = &self.election else { return Ok(None) };
        election.leader().await
    }

    /// Takes the lease of a shared store for `own`. Returns `None` if another server holds it, or the store is embedded.
    pub async fn claim(&self, own: &Candidate) -> Result<Option<LeaderLease>> {
        let Some(election) = &self.election else { return Ok(None) };
        let Some(lease) = election.claim(own).await? else { return Ok(None) };
        // The last leader knew nothing of this server's pins, and may have evicted what they hold.
        self.blobs.pins().release_retained();
        self.trees.clear();
        Ok(Some(LeaderLease { store: Self { records: Arc::new(lease.records()), ..self.clone() }, lease }))
    }
}

impl LeaderLease {
    /// Keeps renewing the lease. Returns, with the reason, once the lease may have passed to another server.
    pub async fn keep_renewing(&self) -> String {
        self.lease.keep_renewing().await
    }

    /// Ends the lease, so that another server can take it at once.
    pub async fn resign(self) {
        self.lease.resign().await;
    }

    /// Evicts entries and deletes the objects that no entry names, until the future is dropped. Start this only once
    /// all that must stay is pinned. A failure is logged where it happens, and tried again.
    pub async fn collect_garbage(&self) -> Infallible {
        self.lease.collect_garbage().await
    }

    /// Keeps the bucket's record of its database fresh. Returns, with the reason, if another database owns the bucket.
    pub async fn keep_ownership(&self) -> String {
        self.lease.keep_ownership().await
    }
}
