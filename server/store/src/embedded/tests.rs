//! Tests what only the embedded store does: eviction before each write, packs, and recovery from a crash.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use headroom_proto::{ByteSize, Digest, Instance, reapi};
use proptest::{prelude::*, test_runner::RngSeed};
use strum::VariantArray;

use super::{
    EmbeddedConfig, EmbeddedStore,
    database::{self, Column},
    index::Index,
    packs::MAX_PACKED_BYTES,
};
use crate::{Store, back_end::BackEnd, contract_tests::blob, error::Result, key::Key, record_store::Table};

const KIB: usize = 1024;

struct Fixture {
    store: Store,
    index: Arc<Index>,
    dir: tempfile::TempDir,
}

impl Fixture {
    async fn new(limit: ByteSize) -> Self {
        Self::open(tempfile::tempdir().unwrap(), limit).await
    }

    async fn open(dir: tempfile::TempDir, limit: ByteSize) -> Self {
        let quotas = vec![("small/*".parse().unwrap(), ByteSize::kib(150))];
        let config = EmbeddedConfig {
            max_size: Some(limit),
            rules: crate::InstanceRules { quotas, ..Default::default() }.into(),
            is_cache: false,
        };
        let embedded = EmbeddedStore::open_dir(dir.path(), config).await.unwrap();
        Self { index: embedded.index.clone(), store: Store::new(BackEnd::embedded(embedded)), dir }
    }

    /// Closes the store, calls `meanwhile` with its directory, and opens the store again.
    async fn reopen(self, limit: ByteSize, meanwhile: impl FnOnce(&Path)) -> Self {
        let Self { store, mut index, dir } = self;
        let database = Arc::downgrade(&index.database);
        drop(store);
        while let Err(shared) = Arc::try_unwrap(index) {
            index = shared;
            tokio::task::yield_now().await;
        }
        while database.strong_count() > 0 {
            tokio::task::yield_now().await;
        }
        meanwhile(dir.path());
        Self::open(dir, limit).await
    }

    async fn put(&self, seed: u8, size: usize) -> Result<Digest> {
        let (digest, data) = blob(seed, size);
        self.store.write(&Instance::default(), vec![(digest, data)]).await?.remove(0)?;
        Ok(digest)
    }

    /// Returns whether the store has a blob, without counting that as a use.
    fn has(&self, digest: Digest) -> bool {
        self.index.database.entry(&Key::blob(&Instance::default(), &digest)).unwrap().is_some()
    }
}

fn blob_files(dir: &Path) -> Vec<PathBuf> {
    let list = |dir: PathBuf| fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    list(dir.join("blobs")).flat_map(list).collect()
}

#[test]
fn column_families_and_tables_keep_their_stored_names() {
    let tables = ["pools", "history", "tokens", "journal", "activity"];
    let columns: Vec<&str> = Column::VARIANTS.iter().map(Into::into).collect();
    assert_eq!(columns, [["default", "entries", "packs", "recency", "marks"], tables].concat());
    assert_eq!(Table::VARIANTS.iter().map(Into::into).collect::<Vec<&str>>(), tables);
}

#[tokio::test]
async fn evicts_the_least_recently_used_and_spares_pins() {
    let f = Fixture::new(ByteSize::kib(450)).await;
    let instance = Instance::default();
    let mut digests = Vec::new();
    for seed in 0..4 {
        digests.push(f.put(seed, 100 * KIB).await.unwrap());
    }
    let _pin = f.store.pin(&instance, [digests[0]]);
    assert!(f.store.contains(&instance, digests[1]).await.unwrap());
    f.put(9, 100 * KIB).await.unwrap();
    assert_eq!(digests.iter().map(|digest| f.has(*digest)).collect::<Vec<_>>(), [true, true, false, true]);
    assert_eq!(blob_files(f.dir.path()).len(), 4);
    assert_eq!(f.store.status().await.unwrap().evicted_early, 1);
}

#[tokio::test]
async fn a_write_that_cannot_fit_evicts_nothing() {
    let f = Fixture::new(ByteSize::kib(300)).await;
    let small = f.put(1, KIB).await.unwrap();
    let pinned = f.put(2, 200 * KIB).await.unwrap();
    let pin = f.store.pin(&Instance::default(), [pinned]);
    assert!(f.put(3, 200 * KIB).await.unwrap_err().to_string().contains("pinned"));
    assert!(f.put(3, 400 * KIB).await.unwrap_err().to_string().contains("400 KiB does not fit"));
    assert!(f.has(small) && f.has(pinned));
    drop(pin);
    f.put(3, 200 * KIB).await.unwrap();
    assert!(!f.has(pinned));
}

#[tokio::test]
async fn start_up_checks_the_files_that_a_power_loss_left_unsynced() {
    let limit = ByteSize::mib(10);
    let f = Fixture::new(limit).await;
    let (torn, whole) = (f.put(1, 100 * KIB).await.unwrap(), f.put(2, 100 * KIB).await.unwrap());
    let f = f
        .reopen(limit, |dir| {
            // This is the state if neither file had been synced, one was torn, and a third had no entry yet.
            let database = database::Database::open(&dir.join("db"), limit).unwrap();
            let mark = |id: &[u8], key: &Key| {
                database.0.put_cf(database.column(Column::Marks), [b"u", id].concat(), &key.0).unwrap();
            };
            for digest in [torn, whole] {
                let key = Key::blob(&Instance::default(), &digest);
                mark(&database.entry(&key).unwrap().unwrap().file, &key);
            }
            let path = blob_files(dir).into_iter().find(|path| fs::read(path).unwrap()[0] == 1).unwrap();
            fs::write(path, vec![0; 100 * KIB]).unwrap();
            fs::create_dir_all(dir.join("blobs/ab")).unwrap();
            fs::write(dir.join("blobs/ab/abcd"), "orphan").unwrap();
            mark(&[0xAB, 0xCD], &Key::blob(&Instance::default(), &blob(3, 1).0));
        })
        .await;
    assert!(!f.has(torn) && f.has(whole));
    assert_eq!(blob_files(f.dir.path()).len(), 1);
    assert_eq!(f.store.status().await.unwrap().entries, 1);
}

#[tokio::test]
async fn a_lower_limit_takes_effect_after_a_restart() {
    let f = Fixture::new(ByteSize::mib(10)).await;
    let (old, new) = (f.put(1, 200 * KIB).await.unwrap(), f.put(2, 200 * KIB).await.unwrap());
    let f = f.reopen(ByteSize::kib(300), |_| ()).await;
    while f.has(old) {
        tokio::task::yield_now().await;
    }
    assert!(f.has(new));
}

#[tokio::test]
async fn results_are_evicted_like_blobs() {
    let f = Fixture::new(ByteSize::kib(100)).await;
    let (instance, action) = (Instance::default(), blob(1, 1).0);
    let result = reapi::ActionResult { stdout_raw: vec![1; 60 * KIB], ..Default::default() };
    f.store.put_result(&instance, action, result.clone(), None).await.unwrap();
    assert_eq!(f.store.result(&instance, action, |_| true).await.unwrap(), Some(result));
    f.put(1, 60 * KIB).await.unwrap();
    assert_eq!(f.store.result(&instance, action, |_| true).await.unwrap(), None);
}

fn pack_bytes(dir: &Path) -> u64 {
    fs::read_dir(dir.join("packs")).unwrap().map(|pack| pack.unwrap().metadata().unwrap().len()).sum()
}

fn first_pack(dir: &Path) -> PathBuf {
    fs::read_dir(dir.join("packs")).unwrap().map(|pack| pack.unwrap().path()).min().unwrap()
}

#[tokio::test]
async fn blobs_in_use_outlive_their_packs_which_stay_near_the_limit() {
    let limit = ByteSize::mib(1);
    let mut f = Fixture::new(limit).await;
    let (instance, mut kept) = (Instance::default(), Vec::new());
    for round in 0..2500 {
        let digest = f.put(1, 500 + round).await.unwrap();
        kept.extend((round % 10 == 0).then_some(digest));
        if round % 50 == 0 {
            assert_eq!(f.store.find_missing(&instance, kept.clone()).await.unwrap(), []);
        }
        if round == 1000 {
            f = f.reopen(limit, |_| ()).await;
        }
    }
    assert!(pack_bytes(f.dir.path()) <= limit.percent(110).0);
    for (digest, data) in kept.iter().zip(f.store.read(&instance, kept.clone()).await.unwrap()) {
        assert!(data == Some(blob(1, digest.size.try_into().unwrap()).1));
    }
}

#[tokio::test]
async fn a_record_that_is_damaged_is_a_miss_and_its_neighbours_are_not() {
    let f = Fixture::new(ByteSize::mib(10)).await;
    let digests = vec![f.put(1, 900).await.unwrap(), f.put(2, 900).await.unwrap()];
    let mut pack = fs::read(first_pack(f.dir.path())).unwrap();
    pack[500] ^= 1;
    fs::write(first_pack(f.dir.path()), pack).unwrap();
    assert_eq!(
        f.store.read(&Instance::default(), digests.clone()).await.unwrap(),
        [None, Some(vec![2; 900])]
    );
    assert_eq!(f.store.find_missing(&Instance::default(), digests.clone()).await.unwrap(), digests[..1]);
}

#[tokio::test]
async fn a_damaged_header_costs_no_other_record_when_its_pack_is_compacted() {
    let f = Fixture::new(ByteSize::mib(100)).await;
    let (instance, mut digests) = (Instance::default(), Vec::new());
    for seed in 0..20 {
        digests.push(f.put(seed, 900).await.unwrap());
    }
    let path = first_pack(f.dir.path());
    let mut pack = fs::read(&path).unwrap();
    pack[..100].fill(0x7F);
    fs::write(&path, pack).unwrap();
    for round in (0..).take_while(|_| path.exists()) {
        // The first pack becomes mostly garbage, and then others do too, but less so.
        let key = Key::blob(&instance, &f.put(99, 60 * KIB).await.unwrap());
        f.index.remove(&key, |_| true).unwrap();
        if round >= 7 {
            f.put(98, 30 * KIB + round).await.unwrap();
        }
    }
    assert_eq!(f.store.find_missing(&instance, digests.clone()).await.unwrap(), digests[..1]);
    assert!(f.store.read(&instance, digests[1..].into()).await.unwrap().iter().all(Option::is_some));
}

#[tokio::test]
async fn a_blob_that_is_written_again_keeps_its_record_unless_that_is_damaged() {
    let f = Fixture::new(ByteSize::mib(10)).await;
    let (digest, length) = (f.put(1, 900).await.unwrap(), pack_bytes(f.dir.path()));
    f.put(1, 900).await.unwrap();
    assert_eq!(pack_bytes(f.dir.path()), length);
    fs::write(first_pack(f.dir.path()), vec![0; length.try_into().unwrap()]).unwrap();
    f.put(1, 900).await.unwrap();
    assert_eq!(f.store.read(&Instance::default(), vec![digest]).await.unwrap(), [Some(vec![1; 900])]);
}

#[tokio::test]
async fn start_up_drops_the_records_that_a_power_loss_took() {
    let limit = ByteSize::mib(10);
    let f = Fixture::new(limit).await;
    let (whole, torn) = (f.put(1, 900).await.unwrap(), f.put(2, 900).await.unwrap());
    let f = f
        .reopen(limit, |dir| {
            let database = database::Database::open(&dir.join("db"), limit).unwrap();
            database.0.delete_cf(database.column(Column::Packs), []).unwrap();
            fs::File::options().write(true).open(first_pack(dir)).unwrap().set_len(1500).unwrap();
        })
        .await;
    assert!(f.has(whole) && !f.has(torn));
}

#[tokio::test]
async fn writes_that_are_stored_together_each_get_their_own_outcome() {
    let f = Fixture::new(ByteSize::mib(10)).await;
    let instances: [Instance; 2] = ["", "small/a"].map(|name| name.parse().unwrap());
    let _pin = f.store.pin(&instances[1], (0..3).map(|seed| blob(seed, 60 * KIB).0));
    let writes = [(0, 0), (0, 0), (1, 0), (1, 1), (1, 2), (0, 1)].map(|(instance, seed)| {
        let (digest, data) = blob(seed, 60 * KIB);
        f.store.write_one(&instances[instance], digest, data)
    });
    let outcomes = futures::future::join_all(writes).await;
    assert_eq!(outcomes.iter().map(Result::is_ok).collect::<Vec<_>>(), [true, true, true, true, false, true]);
    assert_eq!(f.store.status().await.unwrap().entries, 4);
}

fn cost(size: u64) -> u64 {
    192 + if size > MAX_PACKED_BYTES { size.next_multiple_of(4096) } else { size }
}

#[tokio::test]
async fn an_upload_in_progress_reserves_space_until_it_is_dropped() {
    let f = Fixture::new(ByteSize::kib(500)).await;
    let (digest, data) = blob(1, 400 * KIB);
    let mut upload = f.store.upload(&Instance::default(), digest).unwrap();
    // The second piece waits for the first to be written.
    upload.append(data[..260 * KIB].to_vec().into()).await.unwrap();
    upload.append(data[..130 * KIB].to_vec().into()).await.unwrap();
    assert!(f.put(2, 300 * KIB).await.unwrap_err().to_string().contains("uploads in progress"));
    assert!(upload.commit().await.is_err());
    f.put(2, 300 * KIB).await.unwrap();
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn an_instance_at_its_quota_evicts_only_its_own(steps in prop::collection::vec((0..2_usize, 0..12_u8), 1..60)) {
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let f = Fixture::new(ByteSize::mib(1)).await;
            let other = f.put(0, 200 * KIB).await.unwrap();
            let instances: [Instance; 2] = ["small/a", "small/b"].map(|name| name.parse().unwrap());
            for (instance, seed) in steps {
                let (digest, data) = blob(seed, (usize::from(seed) + 1) * 9 * KIB);
                f.store.write(&instances[instance], vec![(digest, data)]).await.unwrap().remove(0).unwrap();
                assert!(f.has(other) && f.store.contains(&instances[instance], digest).await.unwrap());
                let stats = f.store.stats(|_| true, 1000).await.unwrap();
                assert!(stats.instances.iter().all(|it| it.name.is_empty() || it.used_bytes <= 150 << 10));
                assert_eq!(stats.instances.iter().map(|it| it.used_bytes).sum::<u64>(), stats.store.unwrap().used_bytes);
            }
        });
    }

    #[test]
    fn the_totals_stay_true_and_within_the_limit(steps in prop::collection::vec((0..12_u8, any::<bool>()), 1..60)) {
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let f = Fixture::new(ByteSize::kib(300)).await;
            let size = |seed: u8| (usize::from(seed) + 1) * 9 * KIB;
            for (seed, write) in steps {
                let (digest, data) = blob(seed, size(seed));
                if write {
                    f.put(seed, size(seed)).await.unwrap();
                }
                let read = f.store.read(&Instance::default(), vec![digest, digest]).await.unwrap().remove(0);
                assert!(read.map_or(!write, |read| read == data));
                let stored: Vec<_> = (0..12).map(|seed| blob(seed, size(seed)).0).filter(|digest| f.has(*digest)).collect();
                let status = f.store.status().await.unwrap();
                assert_eq!(status.used_bytes, stored.iter().map(|digest| cost(digest.size)).sum::<u64>());
                assert!(status.used_bytes <= status.max_bytes);
                let large = stored.iter().filter(|digest| digest.size > MAX_PACKED_BYTES).count();
                assert_eq!(blob_files(f.dir.path()).len(), large);
            }
        });
    }
}
