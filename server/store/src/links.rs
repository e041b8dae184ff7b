//! Lets the instances of a sharing group use blobs that are stored once, in the group's own instance.
//!
//! An instance has such a blob only while it has a *link* to it, which is a small entry of that instance. So the group's
//! other blobs stay as unknown to the instance as those of a stranger.

use std::{collections::HashSet, path::PathBuf, sync::Arc};

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use headroom_proto::{Digest, Instance, Invalid, v1};
use headroom_support::Reloadable;

use crate::{
    blob_store::{BlobStore, InstanceFilter, MaintenanceJob},
    error::Result,
    instance_rules::InstanceRules,
    key::{Key, instance_name, scope},
    pins::{Pin, Pins},
    progress::Progress,
    reader::Reader,
    upload::{Expected, Upload},
};

const LINK_CONCURRENCY: usize = 16;
/// A link says all that it has to say by its key.
const LINK_DATA: [u8; 1] = [1];

/// A back end in which a blob that an instance has a link to counts as one of that instance's.
pub struct LinkedStore {
    pub back_end: Arc<dyn BlobStore>,
    pub rules: Reloadable<InstanceRules>,
}

impl LinkedStore {
    pub fn group_of(&self, instance: &str) -> Option<Instance> {
        self.rules.get().sharing_group(instance)
    }

    /// Links `instance` to blobs of `group`, and deletes the instance's own copies of them.
    pub async fn link(&self, instance: &Instance, group: &Instance, digests: Vec<Digest>) -> Result<()> {
        let own_sizes = self.back_end.sizes(Key::blobs(instance, &digests)).await?;
        let link = |(digest, own_size): (Digest, Option<u64>)| async move {
            self.back_end.put_result(Key::link(&scope(instance), group, &digest), LINK_DATA.into()).await?;
            if own_size.is_some() {
                self.back_end.remove(Key::blob(instance, &digest)).await?;
            }
            Ok(())
        };
        stream::iter(digests.into_iter().zip(own_sizes))
            .map(Ok)
            .try_for_each_concurrent(LINK_CONCURRENCY, link)
            .await
    }

    /// Returns the group of the instance whose scope is `scope`, and those of `missing` that the instance has links to,
    /// each with its index. Returns `None` if there are none.
    async fn linked(
        &self,
        scope: &[u8],
        missing: impl Iterator<Item = (usize, Digest)>,
    ) -> Result<Option<(Instance, Vec<usize>, Vec<Digest>)>> {
        let mut missing = missing.peekable();
        let Some(group) = missing.peek().and_then(|_| self.group_of(instance_name(scope))) else {
            return Ok(None);
        };
        let missing: Vec<_> = missing.collect();
        let links = self
            .back_end
            .sizes(missing.iter().map(|(_, digest)| Key::link(scope, &group, digest)).collect())
            .await?;
        let (indices, digests): (Vec<_>, _) =
            missing.into_iter().zip(links).filter_map(|(blob, link)| link.map(|_| blob)).unzip();
        Ok((!indices.is_empty()).then_some((group, indices, digests)))
    }
}

/// Returns the indices and digests of the blobs that were not `found`.
fn not_found<T>(
    digests: impl Iterator<Item = Option<Digest>>,
    found: &[Option<T>],
) -> std::vec::IntoIter<(usize, Digest)> {
    let missing = digests.enumerate().zip(found).filter(|(_, found)| found.is_none());
    missing.filter_map(|((index, digest), _)| Some((index, digest?))).collect::<Vec<_>>().into_iter()
}

#[async_trait]
impl BlobStore for LinkedStore {
    async fn sizes(&self, keys: Vec<Key>) -> Result<Vec<Option<u64>>> {
        let Some(first) = keys.first().filter(|first| self.group_of(instance_name(first.scope())).is_some())
        else {
            return self.back_end.sizes(keys).await;
        };
        let mut sizes = self.back_end.sizes(keys.clone()).await?;
        let missing = not_found(keys.iter().map(|key| key.digest(0)), &sizes);
        if let Some((group, indices, digests)) = self.linked(first.scope(), missing).await? {
            for (index, size) in
                indices.into_iter().zip(self.back_end.sizes(Key::blobs(&group, &digests)).await?)
            {
                sizes[index] = size;
            }
        }
        Ok(sizes)
    }

    async fn open(&self, key: Key, size: Option<u64>) -> Result<Option<Reader>> {
        if let Some(own) = self.back_end.open(key.clone(), size).await? {
            return Ok(Some(own));
        }
        match self.linked(key.scope(), key.digest(0).into_iter().enumerate()).await? {
            Some((group, _, digests)) => self.back_end.open(Key::blob(&group, &digests[0]), size).await,
            None => Ok(None),
        }
    }

    async fn read(&self, instance: &Instance, digests: Vec<Digest>) -> Result<Vec<Option<Vec<u8>>>> {
        let mut blobs = self.back_end.read(instance, digests.clone()).await?;
        let missing = not_found(digests.into_iter().map(Some), &blobs);
        if let Some((group, indices, digests)) = self.linked(&scope(instance), missing).await? {
            for (index, blob) in indices.into_iter().zip(self.back_end.read(&group, digests).await?) {
                blobs[index] = blob;
            }
        }
        Ok(blobs)
    }

    async fn verify(&self, instance: &Instance, digests: Vec<Digest>) -> Result<Vec<Digest>> {
        let mut missing = self.back_end.verify(instance, digests).await?;
        if let Some((group, _, linked)) =
            self.linked(&scope(instance), missing.clone().into_iter().enumerate()).await?
        {
            let mut sound: HashSet<_> = linked.iter().copied().collect();
            for gone in self.back_end.verify(&group, linked).await? {
                sound.remove(&gone);
            }
            missing.retain(|digest| !sound.contains(digest));
        }
        Ok(missing)
    }

    /// Pins each blob in all three places that it may depend on, since it may be shared while it is pinned.
    fn pin(&self, instance: &Instance, digests: &[Digest]) -> Pin {
        let mut keys = Key::blobs(instance, digests);
        if let Some(group) = self.group_of(instance.as_str()) {
            let scope = scope(instance);
            keys.extend(
                digests
                    .iter()
                    .flat_map(|digest| [Key::link(&scope, &group, digest), Key::blob(&group, digest)]),
            );
        }
        self.pins().pin(keys)
    }

    async fn put(&self, instance: &Instance, blobs: Vec<(Digest, Vec<u8>)>) -> Result<Vec<Result<()>>> {
        self.back_end.put(instance, blobs).await
    }

    async fn put_one(&self, instance: &Instance, digest: Digest, data: Vec<u8>) -> Result<()> {
        self.back_end.put_one(instance, digest, data).await
    }

    async fn put_result(&self, key: Key, data: Vec<u8>) -> Result<()> {
        self.back_end.put_result(key, data).await
    }

    fn upload(self: Arc<Self>, key: Key, expected: Expected, announced_size: u64) -> Result<Upload> {
        self.back_end.clone().upload(key, expected, announced_size)
    }

    async fn remove(&self, key: Key) -> Result<bool> {
        self.back_end.remove(key).await
    }

    fn pins(&self) -> &Pins {
        self.back_end.pins()
    }

    fn max_blob_size(&self, instance: &Instance) -> u64 {
        self.back_end.max_blob_size(instance)
    }

    fn check_fits(&self, instance: &Instance, size: u64) -> Result<(), Invalid> {
        self.back_end.check_fits(instance, size)
    }

    fn disk_limit(&self) -> u64 {
        self.back_end.disk_limit()
    }

    async fn status(&self) -> Result<v1::StoreStatus> {
        self.back_end.status().await
    }

    async fn stats(&self, is_listed: InstanceFilter, max: usize) -> Result<v1::CacheStats> {
        self.back_end.stats(is_listed, max).await
    }

    fn clear(self: Arc<Self>, instance: &Instance, progress: Progress) -> MaintenanceJob {
        self.back_end.clone().clear(instance, progress)
    }

    fn verify_all(self: Arc<Self>, progress: Progress) -> MaintenanceJob {
        self.back_end.clone().verify_all(progress)
    }

    fn back_up(self: Arc<Self>, dir: PathBuf, progress: Progress) -> Result<MaintenanceJob> {
        self.back_end.clone().back_up(dir, progress)
    }
}
