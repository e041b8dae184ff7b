//! Opens a store, and says what it can hold.

use std::{path::Path, sync::Arc};

use headroom_proto::Instance;

use crate::{
    back_end::{BackEnd, StoreConfig},
    blob_store::BlobStore,
    cas::TreeCache,
    error::Result,
    record_store::RecordStore,
    shared::Election,
};

/// A handle to the blobs, action results and records of a farm. Clones share the store.
#[derive(Clone)]
pub struct Store {
    pub(super) blobs: Arc<dyn BlobStore>,
    pub(super) records: Arc<dyn RecordStore>,
    pub(super) election: Option<Election>,
    pub(super) trees: Arc<TreeCache>,
    /// The lock that a clear, a verification or a backup holds, so that only one runs at a time.
    pub(super) maintenance_lock: Arc<tokio::sync::Mutex<()>>,
}

impl Store {
    /// Opens or creates the data directory `dir`, and connects to the shared store if `config` names one.
    pub async fn open(dir: &Path, config: StoreConfig) -> Result<Self> {
        Ok(Self::new(BackEnd::open(dir, config).await?))
    }

    pub(crate) fn new(BackEnd { blobs, records, election }: BackEnd) -> Self {
        Self { blobs, records, election, trees: Arc::default(), maintenance_lock: Arc::default() }
    }

    /// Returns whether other servers may use the store too, so that they must elect a leader.
    pub fn is_shared(&self) -> bool {
        self.election.is_some()
    }

    /// Returns the size of the largest blob that `instance` could store.
    pub fn max_blob_size(&self, instance: &Instance) -> u64 {
        self.blobs.max_blob_size(instance)
    }

    /// Returns the most bytes that the store may keep on this host's disk. Every upload passes through that disk.
    pub fn disk_limit(&self) -> u64 {
        self.blobs.disk_limit()
    }
}
