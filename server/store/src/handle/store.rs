//! Opens a store, and says what it can hold.

use std::{path::Path, sync::Arc};

use headroom_proto::Instance;
use headroom_support::Reloadable;

use crate::{
    back_end::{BackEnd, StoreConfig},
    blob_store::BlobStore,
    cas::TreeCache,
    chunks::ChunkedStore,
    error::Result,
    instance_rules::InstanceRules,
    links::LinkedStore,
    record_store::RecordStore,
    shared::Election,
};

/// A handle to the blobs, action results and records of a farm. Clones share the store.
#[derive(Clone)]
pub struct Store {
    /// The entries of every kind, as they are stored.
    pub(super) blobs: Arc<LinkedStore>,
    /// The blobs among those entries, as clients see them.
    pub(super) cas: Arc<ChunkedStore>,
    pub(super) records: Arc<dyn RecordStore>,
    pub(super) election: Option<Election>,
    pub(super) trees: Arc<TreeCache>,
    /// The lock that a clear, a verification or a backup holds, so that only one runs at a time.
    pub(super) maintenance_lock: Arc<tokio::sync::Mutex<()>>,
}

impl Store {
    /// Opens or creates the data directory `dir`, and connects to the shared store if `config` names one.
    pub async fn open(dir: &Path, config: StoreConfig) -> Result<Self> {
        let rules = config.rules.clone();
        Ok(Self::with_rules(BackEnd::open(dir, config).await?, rules))
    }

    /// Returns a handle to a back end in which no instances share results.
    pub(crate) fn new(back_end: BackEnd) -> Self {
        Self::with_rules(back_end, Reloadable::default())
    }

    fn with_rules(BackEnd { blobs, records, election }: BackEnd, rules: Reloadable<InstanceRules>) -> Self {
        let links = Arc::new(LinkedStore { back_end: blobs, rules });
        Self {
            cas: ChunkedStore::start(links.clone(), election.is_some()),
            blobs: links,
            records,
            election,
            trees: Arc::default(),
            maintenance_lock: Arc::default(),
        }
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
