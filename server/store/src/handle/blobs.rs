//! Reads, writes and pins blobs, values and trees.

use std::sync::Arc;

use headroom_proto::{Digest, Instance};

use super::store::Store;
use crate::{
    blob_store::BlobStore,
    cas::{self, InputTree, TreeWalk},
    error::Result,
    key::{Item, Key},
    pins::Pin,
    reader::Reader,
    upload::{Expected, Upload},
};

impl Store {
    /// Returns the digests of the blobs that `instance` lacks. Finding a blob counts as using it.
    pub async fn find_missing(&self, instance: &Instance, digests: Vec<Digest>) -> Result<Vec<Digest>> {
        self.cas.find_missing(instance, digests).await
    }

    /// Returns whether `instance` has a blob. Finding the blob counts as using it.
    pub async fn contains(&self, instance: &Instance, digest: Digest) -> Result<bool> {
        Ok(self.find_missing(instance, vec![digest]).await?.is_empty())
    }

    /// Opens a blob for streaming. Returns `None` if it is missing.
    pub async fn reader(&self, instance: &Instance, digest: Digest) -> Result<Option<Reader>> {
        self.cas.open(instance, digest).await
    }

    /// Opens a blob of unknown size, or a value, for streaming. Returns `None` if it is missing.
    pub async fn item_reader(&self, instance: &Instance, item: &Item) -> Result<Option<Reader>> {
        match item {
            Item::Blob(digest) => self.cas.open_by_hash(instance, *digest).await,
            Item::Value(name) => self.blobs.open(Key::value(instance, name), None).await,
        }
    }

    /// Reads whole blobs into memory, and returns `None` for each that is missing. The caller bounds their sizes.
    pub async fn read(&self, instance: &Instance, digests: Vec<Digest>) -> Result<Vec<Option<Vec<u8>>>> {
        self.cas.read(instance, digests).await
    }

    /// Reads a blob that holds a message of at most `limit` bytes. `what` names the message in an error.
    pub async fn read_message(
        &self,
        instance: &Instance,
        digest: Digest,
        limit: usize,
        what: &str,
    ) -> Result<Vec<u8>> {
        cas::read_message(&self.cas, instance, digest, limit, what).await
    }

    /// Stores whole blobs, each only if it matches its digest. Returns the outcome for each.
    pub async fn write(&self, instance: &Instance, blobs: Vec<(Digest, Vec<u8>)>) -> Result<Vec<Result<()>>> {
        self.cas.put(instance, blobs).await
    }

    /// Stores one whole blob if it matches its digest. Small blobs that arrive together may be stored as a group.
    pub async fn write_one(&self, instance: &Instance, digest: Digest, data: Vec<u8>) -> Result<()> {
        self.cas.put_one(instance, digest, data).await
    }

    /// Starts writing a blob in pieces. Fails if the blob could never fit.
    pub fn upload(&self, instance: &Instance, digest: Digest) -> Result<Upload> {
        self.cas.upload(instance, digest)
    }

    /// Starts writing a blob of unknown size, or a value, in pieces. `size` is what the client has announced, if
    /// anything.
    pub fn upload_item(&self, instance: &Instance, item: &Item, size: Option<u64>) -> Result<Upload> {
        match item {
            Item::Blob(digest) => self.cas.upload_by_hash(instance, *digest, size.unwrap_or(0)),
            Item::Value(name) => {
                self.blobs.clone().upload(Key::value(instance, name), Expected::Anything, size.unwrap_or(0))
            }
        }
    }

    /// Returns the chunks of a large blob, each of which is a blob of `instance` too. Returns `None` if the blob is
    /// missing, or is only to be had whole.
    pub async fn split(&self, instance: &Instance, digest: Digest) -> Result<Option<Vec<Digest>>> {
        self.cas.split(instance, digest).await
    }

    /// Stores the blob that the blobs `parts` make in their order, if it matches `digest`. `claims_fastcdc` says whether
    /// the client has cut the blob as the store would.
    pub async fn splice(
        &self,
        instance: &Instance,
        digest: Digest,
        parts: &[Digest],
        claims_fastcdc: bool,
    ) -> Result<()> {
        self.cas.splice(instance, digest, parts, claims_fastcdc).await
    }

    /// Deletes an archive's blob, even if it is pinned. Returns false if there was none.
    pub async fn delete_archive(&self, digest: Digest) -> Result<bool> {
        self.blobs.remove(Key::blob(&Instance::archives(), &digest)).await
    }

    /// Deletes the value `name`. Returns false if there was none.
    pub async fn delete_value(&self, instance: &Instance, name: &str) -> Result<bool> {
        self.blobs.remove(Key::value(instance, name)).await
    }

    /// Hashes blobs that someone failed to read, and drops the corrupt ones, so that clients upload them again.
    /// Returns the digests of the blobs that are now missing.
    pub async fn verify(&self, instance: &Instance, digests: Vec<Digest>) -> Result<Vec<Digest>> {
        self.trees.verify(&self.cas, instance, digests).await
    }

    /// Keeps blobs from being evicted until the pin is dropped. Pin the blobs first, and then look for them.
    pub fn pin(&self, instance: &Instance, digests: impl IntoIterator<Item = Digest>) -> Pin {
        self.cas.pin(instance, &Vec::from_iter(digests))
    }

    /// Checks that the tree at `root` is valid, within the limits and wholly in `instance`, and pins it.
    pub async fn pin_tree(&self, instance: &Instance, root: Digest) -> Result<Arc<InputTree>> {
        self.trees.pin_tree(&self.cas, instance, root).await
    }

    /// Keeps a tree checked and pinned for a while after its action, since the next action is likely to share most of
    /// it. The store lets go of the tree as soon as it has to evict.
    pub fn keep_pinned(&self, tree: Arc<InputTree>) {
        tree.retain(self.blobs.pins());
    }

    /// Starts listing the directories under `root`. Fails if `root` is missing.
    pub async fn walk_tree(&self, instance: &Instance, root: Digest) -> Result<TreeWalk> {
        TreeWalk::start(self.cas.clone(), instance, root).await
    }
}
