//! Writing to the shared store: the object first, and then the entry that names it.

use std::time::SystemTime;

use futures::{StreamExt, TryStreamExt, stream};
use headroom_proto::{Digest, DigestFunction, Instance};
use headroom_support::{blocking, try_blocking};
use uuid::Uuid;

use super::{OBJECTS_AT_ONCE, Shared, catalog::Listing, reads::lost_copy};
use crate::{Reader, Result, database::Key};

/// Results, and anything up to this size, stay in the database. Most directories and actions are smaller, and a
/// request to the bucket would cost more than they do.
const INLINE_BYTES: u64 = 4096;

pub struct Arrival {
    pub key: Key,
    /// A blob's has been checked against its digest.
    pub bytes: Reader,
    /// `None` is now.
    pub used: Option<SystemTime>,
}

impl Shared {
    /// Where the local store keeps an upload on its way here. A blob stays there as the cached copy.
    pub fn staging_key(key: &Key) -> Key {
        let instance = Instance::private();
        key.digest(0).map_or_else(
            || Key::value(&instance, &Uuid::new_v4().to_string()),
            |digest| Key::blob(&instance, &digest),
        )
    }

    pub async fn put_staged(&self, key: Key, staged: Key) -> Result<()> {
        let open = move |index: &_| {
            let reader = Reader::open(index, &staged)?;
            if staged.digest(0).is_none() {
                index.remove(&staged, |_| true)?;
            }
            reader.ok_or_else(lost_copy)
        };
        self.put(vec![Arrival { key, bytes: self.cache.run(open).await?, used: None }]).await
    }

    pub async fn put_bytes(&self, key: Key, data: Vec<u8>) -> Result<()> {
        self.bounds.check_fits(key.scope(), data.len() as u64)?;
        self.keep_copies(key.digest(data.len() as u64).map(|digest| (digest, &data))).await;
        self.put(vec![Arrival { key, bytes: Reader::of_bytes(data), used: None }]).await
    }

    pub async fn write(&self, instance: &Instance, blobs: Vec<(Digest, Vec<u8>)>) -> Result<Vec<Result<()>>> {
        let hash =
            |(digest, data): (Digest, Vec<u8>)| (digest.verify(&digest.function.digest(&data)), digest, data);
        let (mut outcomes, mut sound) = (Vec::new(), Vec::new());
        for (checked, digest, data) in
            blocking(move || blobs.into_iter().map(hash).collect::<Vec<_>>()).await?
        {
            let key = Key::blob(instance, &digest);
            let checked = checked
                .and_then(|()| self.bounds.check_fits(key.scope(), digest.size))
                .and_then(|()| self.cache.check_fits(&key, digest.size));
            sound.extend((checked.is_ok() && digest.size > 0).then_some((key, digest, data)));
            outcomes.push(checked.map_err(Into::into));
        }
        self.keep_copies(sound.iter().map(|(_, digest, data)| (*digest, data)).collect::<Vec<_>>()).await;
        let arrivals = sound.into_iter().map(|(key, _, data)| Arrival {
            key,
            bytes: Reader::of_bytes(data),
            used: None,
        });
        self.put(arrivals.collect()).await.map(|()| outcomes)
    }

    /// What has just been uploaded is about to be read.
    async fn keep_copies(&self, blobs: impl IntoIterator<Item = (Digest, &Vec<u8>)>) {
        let objects: Vec<_> = blobs
            .into_iter()
            .filter(|(digest, _)| digest.size > INLINE_BYTES)
            .map(|(digest, data)| (digest, data.clone()))
            .collect();
        if !objects.is_empty() {
            _ = self.cache.local_write(&Instance::private(), objects).await;
        }
    }

    /// Adds blobs that are not there yet, and adds or replaces anything else.
    pub(super) async fn put(&self, mut arrivals: Vec<Arrival>) -> Result<()> {
        arrivals.sort_by(|a, b| a.key.0.cmp(&b.key.0));
        arrivals.dedup_by(|a, b| a.key == b.key);
        let blobs: Vec<_> =
            arrivals.iter().filter(|it| it.key.digest(0).is_some()).map(|it| it.key.clone()).collect();
        let present = self.look_up(&blobs, false).await?;
        arrivals.retain(|arrival| !present.contains_key(&arrival.key));
        if arrivals.is_empty() {
            return Ok(());
        }
        let name = |it: &Arrival| {
            (it.bytes.size() > INLINE_BYTES && !it.key.is_result())
                .then(|| format!("{}{}", super::ownership::OBJECT_PREFIX, Uuid::new_v4().simple()))
        };
        let objects: Vec<_> = arrivals.iter().map(name).collect();
        self.announce(objects.iter().flatten().map(String::as_str).collect()).await?;
        let sends: Vec<_> =
            arrivals.into_iter().zip(objects).map(|(arrival, object)| self.send(arrival, object)).collect();
        let entries: Vec<_> = stream::iter(sends).buffer_unordered(OBJECTS_AT_ONCE).try_collect().await?;
        self.insert(&entries).await
    }

    async fn send(
        &self,
        Arrival { key, bytes, used }: Arrival,
        object: Option<String>,
    ) -> Result<(Listing, Option<SystemTime>)> {
        let mut listing = Listing { key, size: bytes.size(), object, hash: None, data: None };
        if let Some(object) = &listing.object {
            self.bucket.put(object, &bytes).await?;
            if listing.digest().is_none() {
                listing.hash = Some(sha256(bytes).await?.hash.into());
            }
        } else {
            listing.data = Some(bytes.read_at(0, listing.size.try_into().unwrap_or(usize::MAX)).await?);
        }
        Ok((listing, used))
    }
}

async fn sha256(bytes: Reader) -> Result<Digest> {
    try_blocking(move || {
        let (mut hasher, mut offset) = (DigestFunction::Sha256.hasher(), 0);
        while offset < bytes.size() {
            let piece = bytes.read_blocking(offset, bytes.next_length(offset, u64::MAX))?;
            hasher.update(&piece);
            offset += piece.len() as u64;
        }
        Ok(hasher.finish())
    })
    .await
}
