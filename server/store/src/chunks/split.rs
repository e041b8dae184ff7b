//! Cuts a blob into chunks and stores them: when a client asks for its chunks, or else in the background.

use std::{
    collections::HashSet,
    io,
    sync::{Arc, Weak},
};

use futures::{StreamExt, TryStreamExt, stream};
use headroom_proto::{Digest, Instance, chunking};
use headroom_support::blocking;
use tokio::{
    sync::{MutexGuard, RwLock, mpsc},
    time::{Instant, sleep_until},
};

use super::{
    backlog::{Backlog, WholeBlob},
    store::{CUT_CONCURRENCY, ChunkedStore},
};
use crate::{
    blob_store::BlobStore,
    error::{Result, StoreError},
    key::Key,
    links::LinkedStore,
    pins::Pin,
    reader::Reader,
};

/// This many groups of a blob's chunks are on their way to a bucket at once.
const REMOTE_GROUP_CONCURRENCY: usize = 4;

impl ChunkedStore {
    /// Returns a store over `entries`. Unless other servers share those, a task cuts whole blobs for as long as it lives.
    pub fn start(entries: Arc<LinkedStore>, is_shared: bool) -> Arc<Self> {
        let (backlog, queue) = (!is_shared).then(Backlog::new).unzip();
        let store = Arc::new(Self {
            entries,
            backlog,
            cut_locks: Default::default(),
            replacement_lock: RwLock::new(()),
        });
        if let Some(queue) = queue {
            tokio::spawn(work_through(queue, Arc::downgrade(&store)));
        }
        store
    }

    /// Returns the chunks of a blob, after cutting it if need be. Returns `None` if the blob is missing, or stays whole.
    pub async fn split(&self, instance: &Instance, digest: Digest) -> Result<Option<Vec<Digest>>> {
        if let Some(chunks) = self.chunks_of(instance, digest).await? {
            return Ok(Some(chunks));
        }
        let may_replace = self.backlog.is_some() && self.is_to_cut(instance, digest.size);
        // A backup may hold the lock for hours.
        let Some(_replacing) = self.replacement_lock.try_read().ok().filter(|_| may_replace) else {
            return Ok(None);
        };
        match self.replace(instance, digest).await {
            Ok(()) => self.chunks_of(instance, digest).await,
            Err(StoreError::Full(_) | StoreError::DiskFull(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Stores the chunks of the blob in `whole`, which has been checked against `digest`, and its manifest.
    pub(super) async fn put_as_chunks(
        &self,
        instance: &Instance,
        digest: Digest,
        whole: Reader,
    ) -> Result<()> {
        let _cutting = self.lock_for_cutting(digest).await;
        if self.chunks_of(instance, digest).await?.is_none() {
            let (chunks, _pin) = self.put_chunks(instance, digest, whole).await?;
            self.put_manifest(instance, digest, &chunks).await?;
        }
        Ok(())
    }

    /// Replaces a whole blob by its chunks. The caller holds the `replacement_lock`. A blob that is in chunks already is
    /// left alone, since looking it up would postpone its eviction.
    async fn replace(&self, instance: &Instance, digest: Digest) -> Result<()> {
        // Whoever has pinned the whole blob shares this pin of the manifest, to which the chunks' pin gets attached.
        let (key, _pin) = (Key::blob(instance, &digest), self.pin(instance, &[digest]));
        // A blob to which the instance has only a link is not its own to cut.
        if let Some(whole) = self.entries.back_end.open(key.clone(), Some(digest.size)).await? {
            self.put_as_chunks(instance, digest, whole).await?;
            self.entries.remove(key).await?;
        }
        Ok(())
    }

    /// Stores those chunks of `whole` that are missing. Returns all its chunks, and a pin on them.
    async fn put_chunks(
        &self,
        instance: &Instance,
        digest: Digest,
        whole: Reader,
    ) -> Result<(Vec<Digest>, Pin)> {
        let (sender, mut groups) = mpsc::channel(1);
        let cut = blocking(move || {
            chunking::groups(digest.function, whole.into_stream())
                .try_for_each(|group| sender.blocking_send(group).ok())
        });
        let put = async move {
            let (mut chunks, mut seen, mut pin) =
                (Vec::new(), HashSet::new(), self.entries.pin(instance, &[]));
            let start = |group: io::Result<Vec<(Digest, Vec<u8>)>>| {
                let mut group = group.map_err(|error| error.downcast().unwrap_or_else(StoreError::from))?;
                chunks.extend(group.iter().map(|(digest, _)| *digest));
                group.retain(|(digest, _)| seen.insert(*digest));
                let digests: Vec<_> = group.iter().map(|(digest, _)| *digest).collect();
                pin.merge(self.entries.pin(instance, &digests));
                Ok(async move {
                    let missing = self.find_missing_whole(instance, digests).await?;
                    group.retain(|(digest, _)| missing.contains(digest));
                    self.entries.put(instance, group).await?.into_iter().collect::<Result<()>>()
                })
            };
            // The background cutting of an embedded store is in no hurry, and must leave the cores to clients.
            let concurrency = if self.backlog.is_some() { 1 } else { REMOTE_GROUP_CONCURRENCY };
            let puts = stream::poll_fn(move |context| groups.poll_recv(context)).map(start);
            puts.try_buffer_unordered(concurrency).try_collect::<()>().await?;
            Ok((chunks, pin))
        };
        let (cut, put) = tokio::join!(cut, put);
        cut?;
        put
    }

    async fn lock_for_cutting(&self, digest: Digest) -> MutexGuard<'_, ()> {
        self.cut_locks[usize::from(digest.hash[0]) % CUT_CONCURRENCY].lock().await
    }
}

/// Cuts each blob of the `queue` when it is due, until the store is dropped.
async fn work_through(mut queue: mpsc::Receiver<WholeBlob>, store: Weak<ChunkedStore>) -> Option<()> {
    loop {
        let blob = queue.recv().await?;
        let due_at = || Some(store.upgrade()?.backlog.as_ref()?.due_at(&blob));
        while let Some(later) = due_at().filter(|due_at| *due_at > Instant::now()) {
            sleep_until(later).await;
        }
        let store = store.upgrade()?;
        let _replacing = store.replacement_lock.read().await;
        store.backlog.as_ref()?.forget(&blob);
        if let Err(error) = store.replace(&blob.instance, blob.digest).await {
            tracing::debug!("blob {} stays whole for now: {error}", blob.digest);
        }
    }
}
