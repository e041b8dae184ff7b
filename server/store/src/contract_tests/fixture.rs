//! Opens an empty back end for one case.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use headroom_proto::{ByteSize, Digest, DigestFunction, Instance, v1};
use tokio::task::JoinSet;

use super::services::Services;
use crate::{
    InstanceRules,
    back_end::{BackEnd, StoreConfig},
    blob_store::{BlobStore, MaintenanceJob},
    embedded::{EmbeddedConfig, EmbeddedStore},
    handle::Store,
    key::Key,
    progress::Progress,
    record_store::RecordStore,
    shared::{Candidate, Election, SharedConfig, SharedStore},
};
use headroom_support::Reloadable;

pub const KIB: usize = 1024;
pub const LIMIT: ByteSize = ByteSize::mib(2);
/// The quota of the instance `small`.
pub const QUOTA: ByteSize = ByteSize::kib(250);

/// A back end as its leader sees it: the records can be written, and eviction runs.
pub struct Fixture {
    pub blobs: Arc<dyn BlobStore>,
    pub records: Arc<dyn RecordStore>,
    /// A handle over the two traits above.
    pub store: Store,
    _background: JoinSet<()>,
    _dir: tempfile::TempDir,
}

impl Fixture {
    pub async fn embedded() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let config = StoreConfig { max_size: Some(LIMIT), rules: rules(), shared: None };
        Self::new(BackEnd::open(dir.path(), config).await.unwrap(), JoinSet::new(), dir)
    }

    pub async fn shared(services: &Services) -> Self {
        let (store, dir) = open_shared(services, &services.new_farm(LIMIT).await).await;
        let lease = Election(store.clone()).claim(&Candidate::default()).await.unwrap().unwrap();
        let back_end = BackEnd { records: Arc::new(lease.records()), ..BackEnd::shared(store) };
        let mut background = JoinSet::new();
        background.spawn(async move { match lease.collect_garbage().await {} });
        Self::new(back_end, background, dir)
    }

    fn new(back_end: BackEnd, background: JoinSet<()>, dir: tempfile::TempDir) -> Self {
        let (blobs, records) = (back_end.blobs.clone(), back_end.records.clone());
        Self { blobs, records, store: Store::new(back_end), _background: background, _dir: dir }
    }

    /// Stores the [`blob`] of this `seed` and `size`.
    pub async fn put(&self, instance: &Instance, seed: u8, size: usize) -> Digest {
        let (digest, data) = blob(seed, size);
        self.blobs.put_one(instance, digest, data).await.unwrap();
        digest
    }

    /// Returns whether each blob is stored.
    pub async fn has(&self, instance: &Instance, digests: &[Digest]) -> Vec<bool> {
        self.blobs.sizes(Key::blobs(instance, digests)).await.unwrap().iter().map(Option::is_some).collect()
    }

    pub async fn read(&self, key: &Key) -> Option<Vec<u8>> {
        self.blobs.open(key.clone(), None).await.unwrap()?.read_all().await.unwrap()
    }

    /// Runs a job to its end, and returns its totals.
    pub async fn run(
        &self,
        prepare: impl FnOnce(Arc<dyn BlobStore>, Progress) -> MaintenanceJob,
    ) -> v1::CacheProgress {
        let (progress, _final_report, _reports) = Progress::start();
        prepare(self.blobs.clone(), progress).await.unwrap()
    }

    /// Waits until the store and its instances are within their limits. A back end may evict just after a write.
    pub async fn wait_for_eviction(&self) {
        let began = Instant::now();
        loop {
            let stats = self.blobs.stats(Box::new(|_| true), 1000).await.unwrap();
            if stats.store.is_some_and(|store| store.used_bytes <= store.max_bytes)
                && stats.instances.iter().all(|own| own.quota_bytes == 0 || own.used_bytes <= own.quota_bytes)
            {
                return;
            }
            assert!(began.elapsed() < Duration::from_mins(1), "the store stays over its limits: {stats:?}");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

/// Opens one more server's view of a shared store, with the directory of its cache.
pub async fn open_shared(
    services: &Services,
    config: &SharedConfig,
) -> (Arc<SharedStore>, tempfile::TempDir) {
    let dir = tempfile::tempdir().unwrap();
    let cache_config =
        EmbeddedConfig { max_size: Some(ByteSize::mib(8)), rules: Reloadable::default(), is_cache: true };
    let cache = EmbeddedStore::open_dir(dir.path(), cache_config);
    let store =
        SharedStore::new(services.connect(config).await, cache, config.max_size, rules()).await.unwrap();
    (Arc::new(store), dir)
}

/// Returns a blob that starts with 1,000 bytes of `seed`. The rest cannot be compressed, so the blob takes its whole size.
pub fn blob(seed: u8, size: usize) -> (Digest, Vec<u8>) {
    let mut state = u64::from(seed);
    let noise = std::iter::repeat_with(|| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        state.to_be_bytes()[0]
    });
    let data: Vec<_> = std::iter::repeat_n(seed, 1000).chain(noise).take(size).collect();
    (DigestFunction::Sha256.digest(&data), data)
}

fn rules() -> Reloadable<InstanceRules> {
    InstanceRules { quotas: vec![("small".parse().unwrap(), QUOTA)], ..InstanceRules::default() }.into()
}
