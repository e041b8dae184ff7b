//! Reading from the shared store, through the local one.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use futures::{StreamExt, TryStreamExt, stream};
use headroom_proto::{Digest, Instance};
use headroom_support::try_blocking;
use tokio::sync::{Mutex, Semaphore};

use super::{OBJECTS_AT_ONCE, Shared, catalog::Listing, outage};
use crate::{Reader, Result, StoreError, database::Key};

const FETCHES_AT_ONCE: usize = 64;

pub struct Fetches {
    /// Those who want the same blob wait for the first.
    turns: parking_lot::Mutex<HashMap<Digest, Weak<Mutex<()>>>>,
    room: Arc<Semaphore>,
}

impl Default for Fetches {
    fn default() -> Self {
        Self { turns: parking_lot::Mutex::default(), room: Arc::new(Semaphore::new(FETCHES_AT_ONCE)) }
    }
}

impl Fetches {
    fn turn(&self, digest: Digest) -> Arc<Mutex<()>> {
        let mut turns = self.turns.lock();
        if turns.len() == turns.capacity() {
            turns.retain(|_, turn| turn.strong_count() > 0);
        }
        let turn = turns.get(&digest).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(digest, Arc::downgrade(&turn));
        turn
    }
}

impl Shared {
    pub async fn find_missing(&self, instance: &Instance, mut digests: Vec<Digest>) -> Result<Vec<Digest>> {
        let mut found = self.blobs(instance, &digests, false).await?.into_iter();
        digests.retain(|_| found.next().flatten().is_none());
        Ok(digests)
    }

    pub(super) async fn blobs(
        &self,
        instance: &Instance,
        digests: &[Digest],
        with_data: bool,
    ) -> Result<Vec<Option<Listing>>> {
        let keys: Vec<_> = digests.iter().map(|digest| Key::blob(instance, digest)).collect();
        let found = self.look_up(&keys, with_data).await?;
        Ok(keys
            .iter()
            .zip(digests)
            .map(|(key, digest)| found.get(key).filter(|it| it.size == digest.size).cloned())
            .collect())
    }

    pub async fn reader(self: &Arc<Self>, key: &Key) -> Result<Option<Reader>> {
        self.clone().open_listed(self.look_up(std::slice::from_ref(key), true).await?.remove(key)).await
    }

    pub async fn blob_reader(
        self: &Arc<Self>,
        instance: &Instance,
        digest: Digest,
    ) -> Result<Option<Reader>> {
        if digest.is_empty() {
            return Ok(Some(Reader::of_bytes(Vec::new())));
        }
        self.clone().open_listed(self.blobs(instance, &[digest], true).await?.pop().flatten()).await
    }

    pub async fn read(
        self: &Arc<Self>,
        instance: &Instance,
        digests: Vec<Digest>,
    ) -> Result<Vec<Option<Vec<u8>>>> {
        let found = self.blobs(instance, &digests, true).await?;
        let read = |(digest, listing): (Digest, Option<Listing>)| {
            let shared = self.clone();
            async move {
                let is_object = listing.as_ref().is_some_and(|listing| listing.object.is_some());
                match shared.open_listed(listing).await? {
                    None => Ok(digest.is_empty().then(Vec::new)),
                    Some(reader) if is_object => try_blocking(move || reader.into_bytes()).await,
                    Some(reader) => reader.into_bytes(),
                }
            }
        };
        stream::iter(digests.into_iter().zip(found)).map(read).buffered(OBJECTS_AT_ONCE).try_collect().await
    }

    async fn open_listed(self: Arc<Self>, mut found: Option<Listing>) -> Result<Option<Reader>> {
        // Its object may go between the look-up and the fetch, and the entry then have another.
        for _ in 0..3 {
            let Some(listing) = found else { return Ok(None) };
            let Some((object, digest)) = listing.object.clone().zip(listing.digest()) else {
                return Ok(listing.data.map(Reader::of_bytes));
            };
            if let Some(reader) = self.fetch(object, digest).await? {
                return Ok(Some(reader));
            }
            self.discard(&listing).await?;
            found = self.look_up(std::slice::from_ref(&listing.key), true).await?.remove(&listing.key);
        }
        Err(outage("bucket", "it keeps losing an object"))
    }

    /// `None` if the object is gone or corrupt.
    async fn fetch(self: &Arc<Self>, object: String, digest: Digest) -> Result<Option<Reader>> {
        let turn = self.fetches.turn(digest).lock_owned().await;
        if let Some(reader) = self.cache.local_reader(&Instance::private(), digest).await? {
            return Ok(Some(reader));
        }
        let (shared, room) = (self.clone(), self.fetches.room.clone().acquire_owned().await);
        // It goes on if the client gives up, so that the client's next try gets further.
        let download = tokio::spawn(async move {
            let _held = (turn, room);
            shared.download(&object, digest).await
        });
        download.await.map_err(std::io::Error::other)?
    }

    async fn download(&self, object: &str, digest: Digest) -> Result<Option<Reader>> {
        let instance = Instance::private();
        let mut copy =
            self.cache.upload(&instance, digest).map_err(|error| StoreError::Full(error.to_string()))?;
        let _pin = self.cache.pin(&instance, [digest]);
        let Some(mut pieces) = self.bucket.get(object).await? else { return Ok(None) };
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
            Ok(()) => Ok(Some(self.cache.local_reader(&instance, digest).await?.ok_or_else(lost_copy)?)),
        }
    }
}

pub fn lost_copy() -> StoreError {
    StoreError::Unavailable("the server's disk lost a blob that it had just written. Try again".into())
}
