//! Keeps copies of the bucket's objects on this host's disk, under their digests. The cache never says what exists:
//! only the catalogue does.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use futures::TryStreamExt;
use headroom_proto::{Digest, Instance};
use tokio::sync::{Mutex, Semaphore};
use uuid::Uuid;

use super::{bucket::Bucket, objects};
use crate::{
    blob_store::BlobStore,
    embedded::EmbeddedStore,
    error::{Result, StoreError},
    key::Key,
    reader::Reader,
    upload::{Expected, Upload},
};

const DOWNLOAD_CONCURRENCY: usize = 64;

pub struct ObjectCache {
    /// The store that holds the copies, all in the private instance.
    pub disk: EmbeddedStore,
    bucket: Arc<Bucket>,
    /// A lock for each blob that is being fetched, so that requests for the same blob wait for the first.
    fetch_locks: parking_lot::Mutex<HashMap<Digest, Weak<Mutex<()>>>>,
    download_permits: Arc<Semaphore>,
}

impl ObjectCache {
    pub fn new(disk: EmbeddedStore, bucket: Arc<Bucket>) -> Self {
        let download_permits = Arc::new(Semaphore::new(DOWNLOAD_CONCURRENCY));
        Self { disk, bucket, fetch_locks: parking_lot::Mutex::default(), download_permits }
    }

    /// Returns the key under which the cache keeps an upload to `key` on its way to the bucket. A blob stays there as
    /// the cached copy.
    pub fn staging_key(key: &Key) -> Key {
        let instance = Instance::private();
        key.digest(0).map_or_else(
            || Key::value(&instance, &Uuid::new_v4().to_string()),
            |digest| Key::blob(&instance, &digest),
        )
    }

    /// Opens an upload that has just been stored under its [`Self::staging_key`].
    pub async fn open_staged(&self, staging_key: Key) -> Result<Reader> {
        self.disk.open_staged(staging_key).await?.ok_or_else(lost_copy)
    }

    /// Stores copies of blobs. A failure is ignored, since the bucket has them too.
    pub async fn insert(&self, blobs: Vec<(Digest, Vec<u8>)>) {
        if !blobs.is_empty() {
            _ = self.disk.put(&Instance::private(), blobs).await;
        }
    }

    /// Drops the copies among `digests` that are corrupt.
    pub async fn verify(&self, digests: Vec<Digest>) -> Result<()> {
        self.disk.verify(&Instance::private(), digests).await.map(drop)
    }

    /// Opens the copy of an object, downloading it if need be. Returns `None` if the object is gone or corrupt.
    pub async fn fetch(self: &Arc<Self>, object: String, digest: Digest) -> Result<Option<Reader>> {
        let lock = self.fetch_lock(digest).lock_owned().await;
        let key = Key::blob(&Instance::private(), &digest);
        if let Some(reader) = self.disk.open(key.clone(), Some(digest.size)).await? {
            return Ok(Some(reader));
        }
        let (cache, permit) = (self.clone(), self.download_permits.clone().acquire_owned().await);
        // The download goes on if the client gives up, so that the client's next try gets further.
        let download = tokio::spawn(async move {
            let _held = (lock, permit);
            cache.download(&object, key, digest).await
        });
        download.await.map_err(std::io::Error::other)?
    }

    fn fetch_lock(&self, digest: Digest) -> Arc<Mutex<()>> {
        let mut locks = self.fetch_locks.lock();
        if locks.len() == locks.capacity() {
            locks.retain(|_, lock| lock.strong_count() > 0);
        }
        let lock = locks.get(&digest).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(digest, Arc::downgrade(&lock));
        lock
    }

    async fn download(&self, object: &str, key: Key, digest: Digest) -> Result<Option<Reader>> {
        let fits = self.disk.limits().check_fits(key.scope(), digest.size);
        fits.map_err(|error| StoreError::Full(error.to_string()))?;
        let mut copy =
            Upload::new(self.disk.start_upload(key.clone(), Expected::Digest(digest), digest.size));
        let _pin = self.disk.pins().pin(vec![key.clone()]);
        let Some(mut pieces) = objects::read(&self.bucket, object).await? else { return Ok(None) };
        let copied = async {
            while let Some(piece) = pieces.try_next().await? {
                copy.append(piece).await?;
            }
            copy.commit().await
        };
        match copied.await {
            Err(StoreError::Invalid(_)) => Ok(None),
            Err(StoreError::Full(_)) => Err(StoreError::Unavailable(
                "the server's cache of the bucket is full of blobs that are on their way. Try again, or raise its --max-size".into(),
            )),
            Err(error) => Err(error),
            Ok(()) => Ok(Some(self.disk.open(key, Some(digest.size)).await?.ok_or_else(lost_copy)?)),
        }
    }
}

fn lost_copy() -> StoreError {
    StoreError::Unavailable("the server's disk lost a blob that it had just written. Try again".into())
}
