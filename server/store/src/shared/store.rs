//! Opens a shared store, and holds its parts.

use std::sync::{Arc, atomic::AtomicU64};

use headroom_proto::ByteSize;
use headroom_support::Reloadable;

use super::{
    bucket::Bucket,
    cache::ObjectCache,
    catalog::Catalog,
    connections::Connections,
    free_space::FreeSpace,
    ownership::{Deletable, Ownership},
    postgres::Postgres,
    record_store::SharedRecords,
};
use crate::{embedded::EmbeddedStore, error::Result, instance_rules::InstanceRules, size_limits::SizeLimits};

/// A store that several servers share, as one of them sees it.
pub struct SharedStore {
    pub(super) limits: SizeLimits,
    pub(super) catalog: Catalog,
    pub(super) bucket: Arc<Bucket>,
    pub(super) cache: Arc<ObjectCache>,
    pub(super) records_pool: Postgres,
    pub(super) election_pool: Postgres,
    /// The number of entries that this server has evicted.
    pub(super) evicted: AtomicU64,
    /// The number of entries that were evicted sooner after their last use than Bazel expects.
    pub(super) evicted_early: AtomicU64,
}

impl SharedStore {
    /// Checks that the database owns the bucket, and only then awaits `cache`, so that no directory becomes a cache
    /// unless the shared store works.
    pub async fn new(
        Connections { bucket, entries, records, election }: Connections,
        cache: impl Future<Output = Result<EmbeddedStore>>,
        max_size: ByteSize,
        rules: Reloadable<InstanceRules>,
    ) -> Result<Self> {
        if (Ownership { database: &records, bucket: &bucket }).check().await? == Deletable::Newer {
            tracing::warn!(
                "the bucket has objects from before it knew its database, and they are never deleted. If this is the \
                 farm's own database and not a copy, run `headroom adopt original` once, with this server's flags"
            );
        }
        let bucket = Arc::new(bucket);
        let cache = Arc::new(ObjectCache::new(cache.await?, bucket.clone()));
        let limits = SizeLimits { total: max_size.0, rules, flag: "--bucket-size" };
        Ok(Self {
            catalog: Catalog::new(entries, FreeSpace::watch(records.clone(), limits.clone())),
            limits,
            bucket,
            cache,
            records_pool: records,
            election_pool: election,
            evicted: AtomicU64::new(0),
            evicted_early: AtomicU64::new(0),
        })
    }

    /// Returns the records as any server may use them: for reading, and for writing tokens.
    pub fn records(&self) -> SharedRecords {
        SharedRecords::new(self.records_pool.clone())
    }

    pub(super) fn ownership(&self) -> Ownership<'_> {
        Ownership { database: &self.records_pool, bucket: &self.bucket }
    }
}
