//! Implements [`BlobStore`] on the index. A small request is answered from memory if that needs no waiting, and any
//! other goes to a thread that may block.

use std::{io, path::PathBuf, sync::Arc};

use async_trait::async_trait;
use headroom_proto::{ByteSize, Digest, Instance, Invalid, v1};
use tokio::sync::oneshot;

use super::{backup, index::Index, packs::MAX_PACKED_BYTES, store::EmbeddedStore};
use crate::{
    blob_store::{BlobStore, InstanceFilter, MaintenanceJob},
    error::Result,
    key::{Key, scope},
    pins::Pins,
    progress::Progress,
    reader::Reader,
    upload::{Expected, Upload},
};

/// The most entries that one call looks up on an async thread.
const MAX_NONBLOCKING_LOOK_UPS: usize = 64;
/// The most blobs that one call reads on an async thread.
const MAX_NONBLOCKING_READS: usize = 16;

#[async_trait]
impl BlobStore for EmbeddedStore {
    async fn sizes(&self, keys: Vec<Key>) -> Result<Vec<Option<u64>>> {
        if keys.len() <= MAX_NONBLOCKING_LOOK_UPS
            && let Some(entries) = self.index.look_up_nonblocking(&keys)
        {
            return Ok(entries.into_iter().map(|entry| Some(entry.size)).collect());
        }
        self.run(move |index| Ok(index.look_up(&keys)?.into_iter().map(|entry| Some(entry?.size)).collect()))
            .await
    }

    async fn open(&self, key: Key, size: Option<u64>) -> Result<Option<Reader>> {
        let has_size = move |reader: &Reader| size.is_none_or(|size| reader.size() == size);
        if size.is_none_or(|size| size <= MAX_PACKED_BYTES)
            && let Some(reader) = self.index.read_nonblocking(&key).map(Reader::from_bytes).filter(has_size)
        {
            return Ok(Some(reader));
        }
        self.run(move |index| Ok(index.open_key(&key)?.filter(has_size))).await
    }

    async fn read(&self, instance: &Instance, digests: Vec<Digest>) -> Result<Vec<Option<Vec<u8>>>> {
        let read_nonblocking =
            |digest: &Digest| self.index.read_blob_nonblocking(instance, *digest).map(Some);
        if digests.len() <= MAX_NONBLOCKING_READS
            && digests.iter().map(|digest| ByteSize(digest.size)).sum::<ByteSize>().0 <= 2 * MAX_PACKED_BYTES
            && let Some(all) = digests.iter().map(read_nonblocking).collect()
        {
            return Ok(all);
        }
        let instance = instance.clone();
        self.run(move |index| {
            let read =
                |digest| index.open_blob(&instance, digest)?.map_or(Ok(None), Reader::read_all_blocking);
            digests.into_iter().map(read).collect()
        })
        .await
    }

    async fn put(&self, instance: &Instance, blobs: Vec<(Digest, Vec<u8>)>) -> Result<Vec<Result<()>>> {
        let instance = instance.clone();
        self.run(move |index| {
            let (mut small, mut outcomes) = (Vec::new(), Vec::new());
            for (digest, data) in blobs {
                let key = Key::blob(&instance, &digest);
                outcomes.push(match (digest.verify(&digest.function.digest(&data)), digest.size) {
                    (Err(mismatch), _) => Some(Err(mismatch.into())),
                    (_, 0) => Some(Ok(())),
                    (_, 1..=MAX_PACKED_BYTES) => {
                        small.push((key, data));
                        None
                    }
                    _ => Some(
                        index
                            .create_file(&key, digest.size)
                            .and_then(|file| index.insert_file(&key, index.append(&key, file, &data)?)),
                    ),
                });
            }
            let mut packed = index.insert_each(&small).into_iter();
            Ok(outcomes.into_iter().filter_map(|outcome| outcome.or_else(|| packed.next())).collect())
        })
        .await
    }

    async fn put_one(&self, instance: &Instance, digest: Digest, data: Vec<u8>) -> Result<()> {
        if !(1..=MAX_PACKED_BYTES).contains(&(data.len() as u64)) {
            return self.put(instance, vec![(digest, data)]).await?.into_iter().collect();
        }
        digest.verify(&digest.function.digest(&data))?;
        self.writer.write(self.index.clone(), Key::blob(instance, &digest), data).await
    }

    async fn put_result(&self, key: Key, data: Vec<u8>) -> Result<()> {
        self.writer.write(self.index.clone(), key, data).await
    }

    fn upload(self: Arc<Self>, key: Key, expected: Expected, announced_size: u64) -> Result<Upload> {
        self.limits().check_fits(key.scope(), announced_size)?;
        Ok(Upload::new(self.start_upload(key, expected, announced_size)))
    }

    async fn remove(&self, key: Key) -> Result<bool> {
        self.run(move |index| index.remove(&key, |_| true)).await
    }

    async fn verify(&self, instance: &Instance, digests: Vec<Digest>) -> Result<Vec<Digest>> {
        let instance = instance.clone();
        self.run(move |index| index.verify(&instance, digests)).await
    }

    fn pins(&self) -> &Pins {
        &self.index.pins
    }

    fn max_blob_size(&self, instance: &Instance) -> u64 {
        self.limits().max_blob_size(&scope(instance))
    }

    fn check_fits(&self, instance: &Instance, size: u64) -> Result<(), Invalid> {
        self.limits().check_fits(&scope(instance), size)
    }

    fn disk_limit(&self) -> u64 {
        self.limits().total
    }

    async fn status(&self) -> Result<v1::StoreStatus> {
        self.run(|index| index.status()).await
    }

    async fn stats(&self, is_listed: InstanceFilter, max: usize) -> Result<v1::CacheStats> {
        self.run(move |index| index.stats(is_listed, max)).await
    }

    fn clear(self: Arc<Self>, instance: &Instance, progress: Progress) -> MaintenanceJob {
        let scope = scope(instance);
        job(self.index.clone(), progress, move |index, progress| index.clear(&scope, progress))
    }

    fn verify_all(self: Arc<Self>, progress: Progress) -> MaintenanceJob {
        job(self.index.clone(), progress, Index::verify_all)
    }

    fn back_up(self: Arc<Self>, dir: PathBuf, progress: Progress) -> Result<MaintenanceJob> {
        Ok(job(self.index.clone(), progress, move |index, progress| backup::back_up(index, &dir, progress)))
    }
}

/// Returns a job that runs `work` on a thread of its own. The work may take hours, which is too long to borrow one of
/// the runtime's threads for.
fn job(
    index: Arc<Index>,
    mut progress: Progress,
    work: impl FnOnce(&Arc<Index>, &mut Progress) -> Result<()> + Send + 'static,
) -> MaintenanceJob {
    Box::pin(async move {
        let (sender, receiver) = oneshot::channel();
        std::thread::Builder::new().name("store-job".into()).spawn(move || {
            let outcome = work(&index, &mut progress);
            drop(index);
            _ = sender.send(outcome.map(|()| progress.into_totals()));
        })?;
        receiver.await.map_err(io::Error::other)?
    })
}
