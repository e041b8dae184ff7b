//! Counting, clearing and verifying a shared store.

use std::sync::atomic::Ordering::Relaxed;

use futures::{StreamExt, TryStreamExt, stream};
use headroom_proto::{Digest, Instance, v1};
use headroom_support::blocking;

use super::{
    OBJECTS_AT_ONCE, Shared,
    catalog::{Listing, raw},
};
use crate::{
    Result,
    database::instance_name,
    maintenance::{MAX_INSTANCES_LISTED, Tally},
};

const SHARES: &str = "SELECT scope, sum(bytes)::bigint, sum(entries)::bigint FROM headroom_tallies GROUP BY scope HAVING sum(entries) > 0 ORDER BY 2 DESC";
const CLEAR: &str = "
    DELETE FROM headroom_entries WHERE key = ANY(ARRAY(SELECT key FROM headroom_entries WHERE key = ANY($1) ORDER BY key FOR UPDATE))";

/// What one instance holds.
pub struct Share {
    pub scope: Vec<u8>,
    pub bytes: u64,
    entries: u64,
}

impl Shared {
    /// The largest first.
    pub(super) async fn shares(&self) -> Result<Vec<Share>> {
        let parse = |row: &tokio_postgres::Row| {
            let number = |column| row.try_get(column).map(i64::unsigned_abs);
            Ok(Share { scope: row.try_get(0)?, bytes: number(1)?, entries: number(2)? })
        };
        self.records.read(SHARES, &[], parse).await
    }

    pub async fn status(&self) -> Result<v1::StoreStatus> {
        Ok(self.stats(|_| false).await?.store.unwrap_or_default())
    }

    pub async fn stats(&self, shown: impl Fn(&str) -> bool) -> Result<v1::CacheStats> {
        let shares = self.shares().await?;
        let store = v1::StoreStatus {
            used_bytes: shares.iter().map(|share| share.bytes).sum(),
            max_bytes: self.bounds.limit,
            entries: shares.iter().map(|share| share.entries).sum(),
            evicted: self.evicted.load(Relaxed),
            evicted_early: self.evicted_early.load(Relaxed),
            is_shared: true,
        };
        let instances =
            shares.iter().filter(|share| shown(instance_name(&share.scope))).map(|share| v1::InstanceStats {
                name: instance_name(&share.scope).into(),
                used_bytes: share.bytes,
                entries: share.entries,
                quota_bytes: self.bounds.quota(&share.scope).unwrap_or(0),
            });
        Ok(v1::CacheStats { store: Some(store), instances: instances.take(MAX_INSTANCES_LISTED).collect() })
    }

    pub async fn clear(&self, scope: &[u8], tally: &mut Tally) -> Result<()> {
        let mut page = self.page(scope, &[], false).await?;
        while let Some(last) = page.last() {
            let evicting = self.evicting.write().await;
            self.pins.end_lingering();
            let (pinned, free): (Vec<_>, Vec<_>) =
                page.iter().partition(|listing| self.pins.holds(&listing.key));
            let keys = raw(free.iter().map(|listing| &listing.key));
            self.entries.rows(CLEAR, &[&keys]).await?;
            drop(evicting);
            pinned.iter().try_for_each(|listing| tally.count(listing.size, false))?;
            free.iter().try_for_each(|listing| tally.count(listing.size, true))?;
            page = self.page(scope, &last.key.0, false).await?;
        }
        Ok(())
    }

    pub async fn verify_all(&self, tally: &mut Tally) -> Result<()> {
        let mut page = self.page(&[], &[], true).await?;
        while let Some(last) = page.last().map(|last| last.key.clone()) {
            let check = async |listing: Listing| {
                Ok((listing.size, !self.is_sound(&listing).await? && self.discard(&listing).await?))
            };
            let checks: Vec<_> = page.into_iter().map(check).collect();
            let mut checks = stream::iter(checks).buffer_unordered(OBJECTS_AT_ONCE);
            while let Some::<Result<_>>(checked) = checks.next().await {
                checked.and_then(|(size, is_dropped)| tally.count(size, is_dropped))?;
            }
            page = self.page(&[], &last.0, true).await?;
        }
        Ok(())
    }

    /// Drops those that are corrupt, and returns those that are now missing.
    pub async fn verify(&self, instance: &Instance, mut digests: Vec<Digest>) -> Result<Vec<Digest>> {
        digests.retain(|digest| !digest.is_empty());
        self.cache.local_verify(&Instance::private(), digests.clone()).await?;
        let mut missing = Vec::new();
        for digest in digests {
            match self.blobs(instance, &[digest], true).await?.pop().flatten() {
                Some(listing) if self.is_sound(&listing).await? || !self.discard(&listing).await? => {}
                _ => missing.push(digest),
            }
        }
        Ok(missing)
    }

    /// It reads the bucket, and not the local copy.
    async fn is_sound(&self, listing: &Listing) -> Result<bool> {
        let Some(digest) = listing.digest() else { return Ok(true) };
        let Some(object) = &listing.object else {
            return Ok(listing.data.as_ref().is_some_and(|data| digest.function.digest(data) == digest));
        };
        let (Some(mut pieces), mut hasher) = (self.bucket.get(object).await?, digest.function.hasher())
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
