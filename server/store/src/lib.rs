//! The content-addressed store and the action cache, on RocksDB and files. With a [`shared`] store, those only cache its blobs.
//!
//! [`Store`] is async, and works in batches. Everything beneath it blocks, but for the functions that
//! end in `_now`, which answer from memory or not at all.

mod authority;
mod bounds;
mod change;
mod checksums;
mod database;
mod error;
mod files;
mod freshness;
mod index;
mod layout;
mod maintenance;
mod packs;
mod pins;
mod reader;
mod recent;
mod records;
mod repacking;
mod results;
mod room;
mod shared;
mod trees;
mod upload;
mod writer;

use std::{path::Path, sync::Arc};

use futures::FutureExt;
use headroom_proto::{ByteSize, Digest, Instance, InstancePattern, Invalid, v1};
use headroom_support::try_blocking;

use database::{Key, scope};
pub use error::StoreError;
pub use freshness::RevisionTracker;
use index::Index;
pub use maintenance::ProgressReports;
pub use pins::Pin;
pub use reader::Reader;
pub use records::{SUSPENDED, Table};
pub use results::{Inline, Origin};
use shared::Shared;
pub use shared::{BucketConfig, Candidate, LeaderLease, Provenance, SharedConfig, adopt, migrate};
pub use trees::{InputTree, TreeWalk};
use upload::Expected;
pub use upload::Upload;

/// The entries of the data directory that hold what is stored.
pub const PARTS: [&str; 4] = [layout::DATABASE, layout::BLOBS, layout::PACKS, authority::AUTHORITY];
/// Blobs up to this size go in packs; larger ones are files. It takes 50 µs to hash, which an async thread can spare.
const PACKED_BYTES: u64 = 64 * 1024;
/// The most entries that one call looks for on an async thread.
const QUICK_LOOKUPS: usize = 64;

type Result<T, E = StoreError> = std::result::Result<T, E>;

#[derive(Debug, Clone, Default)]
pub struct StoreConfig {
    pub max_size: Option<ByteSize>,
    /// An instance has the one under its own name, or else the first that matches.
    pub quotas: Vec<(InstancePattern, ByteSize)>,
    pub shared: Option<SharedConfig>,
}

/// What an HTTP client reads or writes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Item {
    /// The digest's size is not known, and is ignored.
    Blob(Digest),
    /// Any bytes, under a name of the client's.
    Value(String),
}

impl Item {
    fn key(&self, instance: &Instance) -> Key {
        match self {
            Self::Blob(digest) => Key::blob(instance, digest),
            Self::Value(name) => Key::value(instance, name),
        }
    }
}

/// A handle to the store. Clones share it.
#[derive(Clone)]
pub struct Store {
    index: Arc<Index>,
    writer: writer::Writer,
    trees: Arc<trees::Checked>,
    /// Held by whatever goes through every entry.
    chore: Arc<tokio::sync::Mutex<()>>,
    shared: Option<Arc<Shared>>,
    /// The scheduler's term in which this handle writes records to a shared store. No term is 0.
    epoch: i64,
}

impl Store {
    /// Opens or creates the data directory `dir`.
    pub async fn open(dir: &Path, mut config: StoreConfig) -> Result<Self> {
        let Some(settings) = config.shared.clone() else { return Self::open_local(dir, config).await };
        let quotas = std::mem::take(&mut config.quotas);
        let shared = Shared::open(Self::open_local(dir, config), settings, quotas).await?;
        let cache = shared.cache.clone();
        Ok(Self { shared: Some(Arc::new(shared)), trees: Arc::default(), ..cache })
    }

    async fn open_local(dir: &Path, config: StoreConfig) -> Result<Self> {
        let dir = dir.to_owned();
        let index = try_blocking(move || {
            let (lock, is_cache) = (layout::prepare(&dir)?, config.shared.is_some());
            layout::check_use(&dir, is_cache)?;
            let index = Index::open(&dir, lock, config)?;
            maintenance::suspend_if_restored(&index.database).map(|()| index)
        });
        let store = Self {
            index: Arc::new(index.await?),
            writer: writer::Writer::start(),
            trees: Arc::default(),
            chore: Arc::default(),
            shared: None,
            epoch: 0,
        };
        // The limit may be lower than last time.
        let index = store.index.clone();
        tokio::task::spawn_blocking(move || {
            if let Err(error) = index.shrink() {
                tracing::warn!("cannot shrink the store to its limit: {error}");
            }
        });
        Ok(store)
    }

    /// Those of `digests` that `instance` lacks. Finding a blob counts as using it.
    pub async fn find_missing(&self, instance: &Instance, mut digests: Vec<Digest>) -> Result<Vec<Digest>> {
        digests.retain(|digest| !digest.is_empty());
        if let Some(shared) = &self.shared {
            return shared.find_missing(instance, digests).boxed().await;
        }
        let keys: Vec<_> = digests.iter().map(|digest| Key::blob(instance, digest)).collect();
        if digests.len() <= QUICK_LOOKUPS
            && let Some(entries) = self.index.use_entries_now(&keys)
            && entries.iter().zip(&digests).all(|(entry, digest)| entry.size == digest.size)
        {
            return Ok(Vec::new());
        }
        self.run(move |index| {
            let found = digests.iter().zip(index.use_entries(&keys)?);
            let missing =
                found.filter(|(digest, entry)| entry.as_ref().is_none_or(|entry| entry.size != digest.size));
            Ok(missing.map(|(digest, _)| *digest).collect())
        })
        .await
    }

    pub async fn contains(&self, instance: &Instance, digest: Digest) -> Result<bool> {
        Ok(self.find_missing(instance, vec![digest]).await?.is_empty())
    }

    /// Opens a blob for streaming.
    pub async fn reader(&self, instance: &Instance, digest: Digest) -> Result<Option<Reader>> {
        if let Some(shared) = &self.shared {
            return shared.blob_reader(instance, digest).boxed().await;
        }
        self.local_reader(instance, digest).await
    }

    async fn local_reader(&self, instance: &Instance, digest: Digest) -> Result<Option<Reader>> {
        if let Some(data) = self.index.read_blob_now(instance, digest) {
            return Ok(Some(Reader::of_bytes(data)));
        }
        let instance = instance.clone();
        self.run(move |index| Reader::of_blob(index, &instance, digest)).await
    }

    pub async fn item_reader(&self, instance: &Instance, item: &Item) -> Result<Option<Reader>> {
        if let Item::Blob(digest) = item
            && digest.is_empty()
        {
            return self.reader(instance, *digest).await;
        }
        let key = item.key(instance);
        if let Some(shared) = &self.shared {
            return shared.reader(&key).boxed().await;
        }
        self.run(move |index| Reader::open(index, &key)).await
    }

    /// Says whether it was there.
    pub async fn delete_value(&self, instance: &Instance, name: &str) -> Result<bool> {
        self.remove(Key::value(instance, name)).await
    }

    async fn remove(&self, key: Key) -> Result<bool> {
        if let Some(shared) = &self.shared {
            return shared.remove(&key).boxed().await;
        }
        self.run(move |index| index.remove(&key, |_| true)).await
    }

    /// Reads whole blobs into memory. The caller bounds their sizes.
    pub async fn read(&self, instance: &Instance, digests: Vec<Digest>) -> Result<Vec<Option<Vec<u8>>>> {
        if let Some(shared) = &self.shared {
            return shared.read(instance, digests).boxed().await;
        }
        let read_now = |digest: &Digest| self.index.read_blob_now(instance, *digest).map(Some);
        if digests.len() <= QUICK_LOOKUPS / 4
            && digests.iter().map(|digest| ByteSize(digest.size)).sum::<ByteSize>().0 <= 2 * PACKED_BYTES
            && let Some(all) = digests.iter().map(read_now).collect()
        {
            return Ok(all);
        }
        let instance = instance.clone();
        self.run(move |index| {
            let read =
                |digest| Reader::of_blob(index, &instance, digest)?.map_or(Ok(None), Reader::into_bytes);
            digests.into_iter().map(read).collect()
        })
        .await
    }

    /// Reads a blob that holds a message, of at most `limit` bytes. `what` names it in an error.
    pub async fn read_message(
        &self,
        instance: &Instance,
        digest: Digest,
        limit: usize,
        what: &str,
    ) -> Result<Vec<u8>> {
        check_message_size(digest, limit, what)?;
        let data = self.read(instance, vec![digest]).await?.pop().flatten();
        data.ok_or_else(|| StoreError::Missing(vec![digest]))
    }

    /// Stores whole blobs, each only if it matches its digest. Gives each blob's outcome.
    pub async fn write(&self, instance: &Instance, blobs: Vec<(Digest, Vec<u8>)>) -> Result<Vec<Result<()>>> {
        if let Some(shared) = &self.shared {
            return shared.write(instance, blobs).boxed().await;
        }
        self.local_write(instance, blobs).await
    }

    async fn local_write(
        &self,
        instance: &Instance,
        blobs: Vec<(Digest, Vec<u8>)>,
    ) -> Result<Vec<Result<()>>> {
        let instance = instance.clone();
        self.run(move |index| {
            let (mut small, mut outcomes) = (Vec::new(), Vec::new());
            for (digest, data) in blobs {
                let key = Key::blob(&instance, &digest);
                outcomes.push(match (digest.verify(&digest.function.digest(&data)), digest.size) {
                    (Err(mismatch), _) => Some(Err(mismatch.into())),
                    (_, 0) => Some(Ok(())),
                    (_, 1..=PACKED_BYTES) => {
                        small.push((key, data));
                        None
                    }
                    _ => Some(index.append(&key, None, &data).and_then(|file| index.insert_file(&key, file))),
                });
            }
            let mut packed = index.insert_each(&small).into_iter();
            Ok(outcomes.into_iter().filter_map(|outcome| outcome.or_else(|| packed.next())).collect())
        })
        .await
    }

    /// As [`Self::write`], for one. Small ones share their work with others that are written meanwhile.
    pub async fn write_one(&self, instance: &Instance, digest: Digest, data: Vec<u8>) -> Result<()> {
        if self.shared.is_some() || !(1..=PACKED_BYTES).contains(&(data.len() as u64)) {
            return self.write(instance, vec![(digest, data)]).await?.into_iter().collect();
        }
        digest.verify(&digest.function.digest(&data))?;
        self.writer.write(self.index.clone(), Key::blob(instance, &digest), data).await
    }

    /// Starts writing a blob in pieces.
    pub fn upload(&self, instance: &Instance, digest: Digest) -> Result<Upload> {
        let key = Key::blob(instance, &digest);
        self.check_fits(&key, digest.size)?;
        Ok(Upload::new(self, key, Expected::Digest(digest)))
    }

    /// As [`Self::upload`]. `size` is what the client has announced, if anything.
    pub fn upload_item(&self, instance: &Instance, item: &Item, size: Option<u64>) -> Result<Upload> {
        let key = item.key(instance);
        self.check_fits(&key, size.unwrap_or(0))?;
        let expected =
            if let Item::Blob(digest) = item { Expected::Hash(*digest) } else { Expected::Anything };
        Ok(Upload::new(self, key, expected))
    }

    /// The largest blob that `instance` could store.
    pub fn max_blob_size(&self, instance: &Instance) -> u64 {
        let scope = scope(instance);
        self.index
            .bounds
            .largest(&scope)
            .min(self.shared.as_ref().map_or(u64::MAX, |shared| shared.bounds.largest(&scope)))
    }

    pub fn is_shared(&self) -> bool {
        self.shared.is_some()
    }

    /// What this host's disk may hold. Every upload passes through it.
    pub fn local_limit(&self) -> u64 {
        self.index.bounds.limit
    }

    fn check_fits(&self, key: &Key, size: u64) -> Result<(), Invalid> {
        self.shared.iter().try_for_each(|shared| shared.bounds.check_fits(key.scope(), size))?;
        self.index.bounds.check_fits(key.scope(), size)
    }

    /// Hashes blobs that someone failed to read, and drops the corrupt ones, so that clients
    /// upload them again. Returns those that are now missing.
    pub async fn verify(&self, instance: &Instance, digests: Vec<Digest>) -> Result<Vec<Digest>> {
        let missing = match &self.shared {
            Some(shared) => shared.verify(instance, digests).boxed().await,
            None => self.local_verify(instance, digests).await,
        };
        // Trees that were checked earlier may count on a blob that has gone.
        self.trees.forget();
        missing
    }

    async fn local_verify(&self, instance: &Instance, mut digests: Vec<Digest>) -> Result<Vec<Digest>> {
        let instance = instance.clone();
        let missing = self.run(move |index| {
            let mut missing = Vec::new();
            for digest in digests.drain(..) {
                let key = Key::blob(&instance, &digest);
                match Reader::of_blob(index, &instance, digest)? {
                    Some(reader) if reader.is_sound(&key)? => continue,
                    Some(_) => {
                        tracing::warn!("dropped blob {digest}, which is corrupt");
                        index.remove(&key, |_| true)?;
                    }
                    None => {}
                }
                missing.push(digest);
            }
            Ok(missing)
        });
        missing.await
    }

    /// Keeps blobs from eviction until the pin is dropped. Pin first, and then look for them.
    pub fn pin(&self, instance: &Instance, digests: impl IntoIterator<Item = Digest>) -> Pin {
        self.pins().hold(digests.into_iter().map(|digest| Key::blob(instance, &digest)).collect())
    }

    fn pins(&self) -> &pins::Pins {
        self.shared.as_ref().map_or(&self.index.pins, |shared| &shared.pins)
    }

    pub async fn status(&self) -> Result<v1::StoreStatus> {
        if let Some(shared) = &self.shared {
            return shared.status().boxed().await;
        }
        self.run(|index| Ok(index.status())).await
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Arc<Index>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let index = self.index.clone();
        try_blocking(move || work(&index)).await
    }
}

fn check_message_size(digest: Digest, limit: usize, what: &str) -> Result<(), Invalid> {
    if digest.size > limit as u64 {
        let (size, limit) = (ByteSize(digest.size), ByteSize(limit as u64));
        return Err(headroom_proto::invalid!("{what} {digest} takes {size}; the limit is {limit}"));
    }
    Ok(())
}

#[cfg(test)]
mod tests;
