//! Defines [`BlobStore`], the interface to blobs, action results and values.

use std::{path::PathBuf, sync::Arc};

use async_trait::async_trait;
use futures::future::BoxFuture;
use headroom_proto::{Digest, Instance, Invalid, v1};

use crate::{
    error::Result,
    key::Key,
    pins::{Pin, Pins},
    progress::Progress,
    reader::Reader,
    upload::{Expected, Upload},
};

/// A job that goes through every entry, and gives its totals. The job does nothing until it is polled.
pub type MaintenanceJob = BoxFuture<'static, Result<v1::CacheProgress>>;

/// A test of whether to list the instance that has a given name.
pub type InstanceFilter = Box<dyn Fn(&str) -> bool + Send>;

/// A store of entries that is bounded in size and evicts the least recently used. An entry is a blob, an action
/// result or a value, under a [`Key`].
///
/// The trait exists so that input trees, the completeness check and the public handle are written once, for a store
/// on one disk and for a store that several servers share. A back end is not a layer to stack on another: in a shared
/// store only PostgreSQL says what exists.
///
/// # Contract
///
/// - Instances are separate. What one instance stores, no other can find.
/// - A blob is stored only if it matches its digest. A result or a value replaces the one under the same key.
/// - The empty blob is never stored. [`Self::put`], [`Self::read`] and [`Self::verify`] treat it as present.
/// - A write is visible to every call that starts after the write returns.
/// - [`Self::sizes`], [`Self::open`] and [`Self::read`] count as a use, which postpones eviction.
/// - An entry that is pinned in [`Self::pins`], and then found, is neither evicted nor cleared until it is unpinned.
/// - The entries of [`Instance::archives`] are never evicted, and do not count towards the size limit or the status.
/// - An entry that turns out to be lost or damaged is dropped, and is missing from then on.
/// - An outage is an error, and never a miss.
/// - No method blocks the calling thread.
///
/// The tests in `contract_tests` run against every implementation.
#[async_trait]
pub trait BlobStore: Send + Sync {
    /// Returns the size of the entry under each of `keys`, which must be of one instance, or `None` if there is none.
    async fn sizes(&self, keys: Vec<Key>) -> Result<Vec<Option<u64>>>;

    /// Opens the entry under `key`. If `size` is given, an entry of another size counts as missing.
    async fn open(&self, key: Key, size: Option<u64>) -> Result<Option<Reader>>;

    /// Reads whole blobs into memory, and returns `None` for each that is missing. The caller bounds their sizes.
    async fn read(&self, instance: &Instance, digests: Vec<Digest>) -> Result<Vec<Option<Vec<u8>>>>;

    /// Stores whole blobs, and returns the outcome for each. A blob that is refused does not hold back the others.
    async fn put(&self, instance: &Instance, blobs: Vec<(Digest, Vec<u8>)>) -> Result<Vec<Result<()>>>;

    /// Stores one whole blob. A back end may group the write with others that arrive at the same time.
    async fn put_one(&self, instance: &Instance, digest: Digest, data: Vec<u8>) -> Result<()> {
        self.put(instance, vec![(digest, data)]).await?.into_iter().collect()
    }

    /// Stores or replaces an encoded action result, a manifest or a link.
    async fn put_result(&self, key: Key, data: Vec<u8>) -> Result<()>;

    /// Starts writing an entry in pieces. Fails if an entry of `announced_size` bytes could never fit.
    fn upload(self: Arc<Self>, key: Key, expected: Expected, announced_size: u64) -> Result<Upload>;

    /// Deletes the entry under `key`, even if it is pinned. Returns false if there was none.
    async fn remove(&self, key: Key) -> Result<bool>;

    /// Hashes blobs again, and drops the corrupt ones. Returns the digests of the blobs that are now missing.
    async fn verify(&self, instance: &Instance, digests: Vec<Digest>) -> Result<Vec<Digest>>;

    /// Returns the pins that eviction respects.
    fn pins(&self) -> &Pins;

    /// Keeps blobs from being evicted until the pin is dropped.
    fn pin(&self, instance: &Instance, digests: &[Digest]) -> Pin {
        self.pins().pin(Key::blobs(instance, digests))
    }

    /// Returns the size of the largest blob that `instance` could store.
    fn max_blob_size(&self, instance: &Instance) -> u64;

    /// Fails, naming the limit to raise, if `size` is over [`Self::max_blob_size`].
    fn check_fits(&self, instance: &Instance, size: u64) -> Result<(), Invalid>;

    /// Returns the most bytes that the store may keep on this host's disk.
    fn disk_limit(&self) -> u64;

    /// Returns the store's size, its limit and its counts of evictions.
    async fn status(&self) -> Result<v1::StoreStatus>;

    /// Returns the status, and the usage of the `max` largest instances that `is_listed` accepts, the largest first.
    async fn stats(&self, is_listed: InstanceFilter, max: usize) -> Result<v1::CacheStats>;

    /// Returns a job that deletes every entry of `instance` that is not pinned.
    fn clear(self: Arc<Self>, instance: &Instance, progress: Progress) -> MaintenanceJob;

    /// Returns a job that reads every entry, and drops the corrupt ones. The reads do not count as uses.
    fn verify_all(self: Arc<Self>, progress: Progress) -> MaintenanceJob;

    /// Returns a job that makes `dir` a data directory with a copy of the back end, records included. Fails if the
    /// back end must be backed up with other tools.
    fn back_up(self: Arc<Self>, dir: PathBuf, progress: Progress) -> Result<MaintenanceJob>;
}
