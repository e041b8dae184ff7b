//! Evicts the least recently used entries of a shared store. Only the leader does this.
//!
//! Eviction follows the writes and does not hold them back, so the store can be over its limit for a moment.

use std::{
    convert::Infallible,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, SystemTime},
};

use tokio::time::{Instant, sleep};

use super::{catalog::key_bytes, record_store::Epoch, store::SharedStore};
use crate::{
    error::{Result, StoreError},
    key::{ARCHIVES_SCOPE, Key},
    size_limits::EXPECTED_LIFETIME_MICROS,
};

const INTERVAL: Duration = Duration::from_millis(500);
/// The wait after a round that found only pinned entries, since going through them again at once would be of no use.
const PINNED_INTERVAL: Duration = Duration::from_secs(5);
const MIN_WARNING_INTERVAL: Duration = Duration::from_mins(10);

/// Merges the rows that writers have added to each instance's usage.
const MERGE_USAGE_ROWS: &str = "
    WITH old AS (DELETE FROM headroom_tallies WHERE scope IN (SELECT scope FROM headroom_tallies GROUP BY scope HAVING count(*) > 1) RETURNING *)
    INSERT INTO headroom_tallies SELECT scope, sum(bytes), sum(entries) FROM old GROUP BY scope HAVING sum(entries) <> 0 OR sum(bytes) <> 0";
const OLDEST: &str =
    "SELECT key, cost, used FROM headroom_entries WHERE used < $1 AND scope <> $2 ORDER BY used LIMIT 1000";
const OLDEST_IN_SCOPE: &str =
    "SELECT key, cost, used FROM headroom_entries WHERE used < $1 AND scope = $2 ORDER BY used LIMIT 1000";
/// Deletes the chosen entries, except those that any server has used since they were chosen. The statement does
/// nothing for a former leader.
const EVICT: &str = "
    WITH term AS (SELECT FROM headroom_scheduler WHERE epoch = $1 FOR KEY SHARE),
      chosen AS (SELECT key FROM headroom_entries WHERE key = ANY($2) AND used <= $3 AND EXISTS (SELECT FROM term) FOR UPDATE SKIP LOCKED)
    DELETE FROM headroom_entries WHERE key = ANY(ARRAY(SELECT key FROM chosen)) RETURNING cost, used";

/// The state of eviction during one term.
struct Evictor<'a> {
    store: &'a SharedStore,
    epoch: Epoch,
    last_warning: Option<Instant>,
}

/// Keeps the store within its limits, for as long as `epoch` is the current term. A failure is logged where it happens,
/// and the next round tries again.
pub async fn run(store: &SharedStore, epoch: Epoch) -> Infallible {
    let mut evictor = Evictor { store, epoch, last_warning: None };
    loop {
        sleep(if let Ok(false) = evictor.shrink().await { PINNED_INTERVAL } else { INTERVAL }).await;
    }
}

impl Evictor<'_> {
    /// Evicts from each instance that is over its quota, and then from the whole store. Returns whether all are within
    /// their limits now.
    async fn shrink(&mut self) -> Result<bool> {
        let store = self.store;
        store.records_pool.rows(MERGE_USAGE_ROWS, &[]).await?;
        let (mut total, mut fits) = (0, true);
        for usage in
            store.usage_by_instance().await?.into_iter().filter(|usage| usage.scope != *ARCHIVES_SCOPE)
        {
            total += usage.bytes;
            if let Some(quota) = store.limits.quota(&usage.scope).filter(|quota| usage.bytes > *quota) {
                let freed = self.evict(Some((&usage.scope, quota)), usage.bytes - quota).await?;
                total = total.saturating_sub(freed);
                fits &= freed >= usage.bytes - quota;
            }
        }
        let excess = total.saturating_sub(store.limits.total);
        Ok((excess == 0 || self.evict(None, excess).await? >= excess) && fits)
    }

    /// Evicts a little more than `excess` bytes, from the instance in `quota` or else from the whole store. Returns
    /// how many bytes were freed.
    async fn evict(&mut self, quota: Option<(&[u8], u64)>, excess: u64) -> Result<u64> {
        let store = self.store;
        let goal = excess + (quota.map_or(store.limits.total, |(_, quota)| quota) / 256).min(64 << 20);
        let began: SystemTime =
            store.records_pool.column("SELECT now()", &[]).await?.pop().ok_or(StoreError::NotLeader)?;
        let (mut freed, mut youngest) = (0, Duration::MAX);
        let parse = |row: &tokio_postgres::Row| {
            Ok((
                Key(row.try_get::<_, &[u8]>(0)?.into()),
                row.try_get::<_, i64>(1)?,
                row.try_get::<_, SystemTime>(2)?,
            ))
        };
        while freed < goal {
            let oldest = match quota {
                Some((scope, _)) => {
                    store.records_pool.read(OLDEST_IN_SCOPE, &[&began, &scope], parse).await?
                }
                None => store.records_pool.read(OLDEST, &[&began, &*ARCHIVES_SCOPE], parse).await?,
            };
            let evicting = store.catalog.begin_eviction().await;
            let (mut planned, mut latest, mut chosen, mut pinned) = (freed, began, Vec::new(), Vec::new());
            for (key, cost, used) in &oldest {
                if store.catalog.pins.is_pinned(key) {
                    pinned.push(key);
                } else if planned < goal {
                    (planned, latest) = (planned + cost.unsigned_abs(), *used);
                    chosen.push(key);
                }
            }
            let parse = |row: &tokio_postgres::Row| Ok((row.try_get::<_, i64>(0)?, row.try_get(1)?));
            let evicted =
                store.records_pool.read(EVICT, &[&self.epoch.0, &key_bytes(chosen), &latest], parse).await?;
            drop(evicting);
            if evicted.is_empty() && pinned.is_empty() {
                break;
            }
            for (cost, used) in evicted {
                let age = began.duration_since(used).unwrap_or_default();
                (freed, youngest) = (freed + cost.unsigned_abs(), youngest.min(age));
                store.evicted.fetch_add(1, Relaxed);
                store
                    .evicted_early
                    .fetch_add((age < Duration::from_micros(EXPECTED_LIFETIME_MICROS)).into(), Relaxed);
            }
            // Pinned entries count as just used, which keeps them out of the next batch.
            store.catalog.touch(key_bytes(pinned)).await?;
        }
        let is_early = youngest < Duration::from_micros(EXPECTED_LIFETIME_MICROS);
        if (is_early || freed < excess)
            && self.last_warning.is_none_or(|last| last.elapsed() > MIN_WARNING_INTERVAL)
        {
            self.last_warning = Some(Instant::now());
            let ((subject, fix), minutes) = (store.limits.describe(quota), youngest.as_secs() / 60);
            if is_early {
                tracing::warn!(
                    "{subject} is evicting blobs used {minutes} minutes ago, and Bazel counts on three hours. {fix}"
                );
            } else {
                tracing::warn!(
                    "{subject} has grown past that, since it holds only the inputs of actions in progress. {fix}"
                );
            }
        }
        Ok(freed)
    }
}
