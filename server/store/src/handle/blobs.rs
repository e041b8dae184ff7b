//! Reads, writes and pins blobs, values and trees.

use std::sync::Arc;

use headroom_proto::{Digest, Instance};

use super::store::Store;
use crate::{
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
        cas::find_missing(&*self.blobs, instance, digests).await
    }

    /// Returns whether `instance` has a blob. Finding the blob counts as using it.
    pub async fn contains(&self, instance: &Instance, digest: Digest) -> Result<bool> {
        Ok(self.find_missing(instance, vec![digest]).await?.is_empty())
    }

    /// Opens a blob for streaming. Returns `None` if it is missing.
    pub async fn reader(&self, instance: &Instance, digest: Digest) -> Result<Option<Reader>> {
        cas::open(&*self.blobs, instance, digest).await
    }

    /// Opens a blob of unknown size, or a value, for streaming. Returns `None` if it is missing.
    pub async fn item_reader(&self, instance: &Instance, item: &Item) -> Result<Option<Reader>> {
        match item {
            Item::Blob(digest) if digest.is_empty() => self.reader(instance, *digest).await,
            _ => self.blobs.open(item.key(instance), None).await,
        }
    }

    /// Reads whole blobs into memory, and returns `None` for each that is missing. The caller bounds their sizes.
    pub async fn read(&self, instance: &Instance, digests: Vec<Digest>) -> Result<Vec<Option<Vec<u8>>>> {
        self.blobs.read(instance, digests).await
    }

    /// Reads a blob that holds a message of at most `limit` bytes. `what` names the message in an error.
    pub async fn read_message(
        &self,
        instance: &Instance,
        digest: Digest,
        limit: usize,
        what: &str,
    ) -> Result<Vec<u8>> {
        cas::read_message(&*self.blobs, instance, digest, limit, what).await
    }

    /// Stores whole blobs, each only if it matches its digest. Returns the outcome for each.
    pub async fn write(&self, instance: &Instance, blobs: Vec<(Digest, Vec<u8>)>) -> Result<Vec<Result<()>>> {
        self.blobs.put(instance, blobs).await
    }

    /// Stores one whole blob if it matches its digest. Small blobs that arrive together may be stored as a group.
    pub async fn write_one(&self, instance: &Instance, digest: Digest, data: Vec<u8>) -> Result<()> {
        self.blobs.put_one(instance, digest, data).await
    }

    /// Starts writing a blob in pieces. Fails if the blob could never fit.
    pub fn upload(&self, instance: &Instance, digest: Digest) -> Result<Upload> {
        self.blobs.clone().upload(Key::blob(instance, &digest), Expected::Digest(digest), digest.size)
    }

    /// Starts writing a blob of unknown size, or a value, in pieces. `size` is what the client has announced, if
    /// anything.
    pub fn upload_item(&self, instance: &Instance, item: &Item, size: Option<u64>) -> Result<Upload> {
        let expected =
            if let Item::Blob(digest) = item { Expected::Hash(*digest) } else { Expected::Anything };
        self.blobs.clone().upload(item.key(instance), expected, size.unwrap_or(0))
    }

    /// Deletes a blob, even if it is pinned. Returns false if there was none.
    pub async fn delete_blob(&self, instance: &Instance, digest: Digest) -> Result<bool> {
        self.blobs.remove(Key::blob(instance, &digest)).await
    }

    /// Deletes the value `name`. Returns false if there was none.
    pub async fn delete_value(&self, instance: &Instance, name: &str) -> Result<bool> {
        self.blobs.remove(Key::value(instance, name)).await
    }

    /// Hashes blobs that someone failed to read, and drops the corrupt ones, so that clients upload them again.
    /// Returns the digests of the blobs that are now missing.
    pub async fn verify(&self, instance: &Instance, digests: Vec<Digest>) -> Result<Vec<Digest>> {
        self.trees.verify(&*self.blobs, instance, digests).await
    }

    /// Keeps blobs from being evicted until the pin is dropped. Pin the blobs first, and then look for them.
    pub fn pin(&self, instance: &Instance, digests: impl IntoIterator<Item = Digest>) -> Pin {
        cas::pin(&*self.blobs, instance, digests)
    }

    /// Checks that the tree at `root` is valid, within the limits and wholly in `instance`, and pins it.
    pub async fn pin_tree(&self, instance: &Instance, root: Digest) -> Result<Arc<InputTree>> {
        self.trees.pin_tree(&*self.blobs, instance, root).await
    }

    /// Keeps a tree checked and pinned for a while after its action, since the next action is likely to share most of
    /// it. The store lets go of the tree as soon as it has to evict.
    pub fn keep_pinned(&self, tree: Arc<InputTree>) {
        tree.retain(self.blobs.pins());
    }

    /// Starts listing the directories under `root`. Fails if `root` is missing.
    pub async fn walk_tree(&self, instance: &Instance, root: Digest) -> Result<TreeWalk> {
        TreeWalk::start(self.blobs.clone(), instance, root).await
    }
}
