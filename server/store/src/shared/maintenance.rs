//! Counts, clears and verifies the entries of a shared store.

use std::sync::atomic::Ordering::Relaxed;

use futures::{StreamExt, TryStreamExt, stream};
use headroom_proto::{Digest, Instance, v1};
use headroom_support::blocking;

use super::{
    bucket::OBJECT_CONCURRENCY,
    catalog::{CatalogEntry, key_bytes},
    objects,
    store::SharedStore,
};
use crate::{
    error::Result,
    key::{ARCHIVES_SCOPE, instance_name},
    progress::Progress,
};

const USAGE_BY_INSTANCE: &str = "SELECT scope, sum(bytes)::bigint, sum(entries)::bigint FROM headroom_tallies GROUP BY scope HAVING sum(entries) > 0 ORDER BY 2 DESC";

/// The size of what one instance holds.
pub struct InstanceUsage {
    pub scope: Vec<u8>,
    pub bytes: u64,
    entries: u64,
}

impl SharedStore {
    /// Returns the usage of each instance, the largest first.
    pub(super) async fn usage_by_instance(&self) -> Result<Vec<InstanceUsage>> {
        let parse = |row: &tokio_postgres::Row| {
            let number = |column| row.try_get(column).map(i64::unsigned_abs);
            Ok(InstanceUsage { scope: row.try_get(0)?, bytes: number(1)?, entries: number(2)? })
        };
        self.records_pool.read(USAGE_BY_INSTANCE, &[], parse).await
    }

    pub(super) async fn collect_stats(
        &self,
        is_listed: impl Fn(&str) -> bool,
        max: usize,
    ) -> Result<v1::CacheStats> {
        let usages = self.usage_by_instance().await?;
        let limited = || usages.iter().filter(|usage| usage.scope != *ARCHIVES_SCOPE);
        let store = v1::StoreStatus {
            used_bytes: limited().map(|usage| usage.bytes).sum(),
            max_bytes: self.limits.total,
            entries: limited().map(|usage| usage.entries).sum(),
            evicted: self.evicted.load(Relaxed),
            evicted_early: self.evicted_early.load(Relaxed),
            is_shared: true,
        };
        let instances = usages.iter().filter(|usage| is_listed(instance_name(&usage.scope))).map(|usage| {
            v1::InstanceStats {
                name: instance_name(&usage.scope).into(),
                used_bytes: usage.bytes,
                entries: usage.entries,
                quota_bytes: self.limits.quota(&usage.scope).unwrap_or(0),
            }
        });
        Ok(v1::CacheStats { store: Some(store), instances: instances.take(max).collect() })
    }

    /// Deletes the entries in `scope` that are not pinned.
    pub(super) async fn clear_scope(&self, scope: &[u8], progress: &mut Progress) -> Result<()> {
        let mut page = self.catalog.page(scope, &[], false).await?;
        while let Some(last) = page.last() {
            let evicting = self.catalog.begin_eviction().await;
            let (pinned, unpinned): (Vec<_>, Vec<_>) =
                page.iter().partition(|entry| self.catalog.pins.is_pinned(&entry.key));
            let keys = key_bytes(unpinned.iter().map(|entry| &entry.key));
            self.catalog.remove_all(keys).await?;
            drop(evicting);
            pinned.iter().try_for_each(|entry| progress.count(entry.size, false))?;
            unpinned.iter().try_for_each(|entry| progress.count(entry.size, true))?;
            page = self.catalog.page(scope, &last.key.0, false).await?;
        }
        Ok(())
    }

    pub(super) async fn verify_entries(&self, progress: &mut Progress) -> Result<()> {
        let mut page = self.catalog.page(&[], &[], true).await?;
        while let Some(last) = page.last().map(|last| last.key.clone()) {
            let check = async |entry: CatalogEntry| {
                Ok((entry.size, !self.is_intact(&entry).await? && self.catalog.discard(&entry).await?))
            };
            let checks: Vec<_> = page.into_iter().map(check).collect();
            let mut checks = stream::iter(checks).buffer_unordered(OBJECT_CONCURRENCY);
            while let Some::<Result<_>>(checked) = checks.next().await {
                checked.and_then(|(size, is_dropped)| progress.count(size, is_dropped))?;
            }
            page = self.catalog.page(&[], &last.0, true).await?;
        }
        Ok(())
    }

    /// Drops the blobs among `digests` that are corrupt, and returns those that are now missing.
    pub(super) async fn verify_blobs(
        &self,
        instance: &Instance,
        mut digests: Vec<Digest>,
    ) -> Result<Vec<Digest>> {
        digests.retain(|digest| !digest.is_empty());
        self.cache.verify(digests.clone()).await?;
        let mut missing = Vec::new();
        for digest in digests {
            match self.catalog.look_up_blobs(instance, &[digest]).await?.pop().flatten() {
                Some(entry) if self.is_intact(&entry).await? || !self.catalog.discard(&entry).await? => {}
                _ => missing.push(digest),
            }
        }
        Ok(missing)
    }

    /// Returns whether an entry's bytes match its digest. The check reads the bucket, and not the cached copy.
    async fn is_intact(&self, entry: &CatalogEntry) -> Result<bool> {
        let Some(digest) = entry.digest() else { return Ok(true) };
        let Some(object) = &entry.object else {
            return Ok(entry.data.as_ref().is_some_and(|data| digest.function.digest(data) == digest));
        };
        let (Some(mut pieces), mut hasher) =
            (objects::read(&self.bucket, object).await?, digest.function.hasher())
        else {
            return Ok(false);
        };
        while let Some(piece) = pieces.try_next().await? {
            hasher = blocking(move || {
                hasher.update(&piece);
                hasher
            })
            .await?;
        }
        Ok(hasher.finish() == digest)
    }
}
