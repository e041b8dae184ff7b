//! The scheduler's upkeep of a shared store: evicting the least recently used, and deleting objects that no entry names.
//!
//! It follows the writes and does not hold them back, so the store can be over its limit for a moment.

use std::{
    convert::Infallible,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, SystemTime},
};

use tokio::time::{Instant, sleep};

use super::{
    LeaderLease,
    catalog::raw,
    ownership::{Deletable, OBJECT_PREFIX},
};
use crate::{Result, StoreError, bounds::EXPECTED_LIFETIME, database::Key};

const ROUND: Duration = Duration::from_millis(500);
/// While all that is left is pinned, going through it again at once would be of no use.
const REST: Duration = Duration::from_secs(5);
const WARNING_GAP: Duration = Duration::from_mins(10);

const FOLD_TALLIES: &str = "
    WITH old AS (DELETE FROM headroom_tallies WHERE scope IN (SELECT scope FROM headroom_tallies GROUP BY scope HAVING count(*) > 1) RETURNING *)
    INSERT INTO headroom_tallies SELECT scope, sum(bytes), sum(entries) FROM old GROUP BY scope HAVING sum(entries) <> 0 OR sum(bytes) <> 0";
const DUE: &str =
    "SELECT object FROM headroom_strays WHERE due <= now() AND starts_with(object, $1) LIMIT 1000";
const OLDEST: &str = "SELECT key, cost, used FROM headroom_entries WHERE used < $1 ORDER BY used LIMIT 1000";
const OLDEST_IN_SCOPE: &str =
    "SELECT key, cost, used FROM headroom_entries WHERE used < $1 AND scope = $2 ORDER BY used LIMIT 1000";
/// It spares what any server has used since it was chosen, and does nothing for a former scheduler.
const EVICT: &str = "
    WITH term AS (SELECT FROM headroom_scheduler WHERE epoch = $1 FOR KEY SHARE),
      chosen AS (SELECT key FROM headroom_entries WHERE key = ANY($2) AND used <= $3 AND EXISTS (SELECT FROM term) FOR UPDATE SKIP LOCKED)
    DELETE FROM headroom_entries WHERE key = ANY(ARRAY(SELECT key FROM chosen)) RETURNING cost, used";

struct Upkeep<'a> {
    lease: &'a LeaderLease,
    last_warning: Option<Instant>,
}

impl LeaderLease {
    /// Start this once all that must stay is pinned. Failures are logged where they happen, and tried again.
    pub async fn collect_garbage(&self) -> Infallible {
        let evicting = async {
            let mut upkeep = Upkeep { lease: self, last_warning: None };
            loop {
                sleep(if let Ok(false) = upkeep.shrink().await { REST } else { ROUND }).await;
            }
        };
        let collecting = async {
            loop {
                if !matches!(self.delete_strays().await, Ok(true)) {
                    sleep(2 * ROUND).await;
                }
            }
        };
        tokio::select! { never = evicting => never, never = collecting => never }
    }

    /// Keeps the bucket's record of its database fresh. It ends, with the reason, if another database owns the bucket.
    pub async fn keep_ownership(&self) -> String {
        self.shared.ownership().keep().await
    }

    /// Says whether there were any. No entry can come to name one that is due, so this needs no fence.
    async fn delete_strays(&self) -> Result<bool> {
        let records = &self.shared.records;
        let is_any_due = !records.rows(DUE, &[&""]).await?.is_empty();
        let prefix = match if is_any_due { self.shared.ownership().check().await? } else { Deletable::None } {
            Deletable::None => return Ok(false),
            Deletable::Newer => OBJECT_PREFIX,
            Deletable::All => "",
        };
        let due: Vec<String> = records.column(DUE, &[&prefix]).await?;
        if !due.is_empty() {
            self.shared.bucket.delete(&due).await?;
            records.rows("DELETE FROM headroom_strays WHERE object = ANY($1)", &[&due]).await?;
        }
        Ok(!due.is_empty())
    }
}

impl Upkeep<'_> {
    /// Says whether the store and every instance are within their bounds now.
    async fn shrink(&mut self) -> Result<bool> {
        let shared = &self.lease.shared;
        shared.records.rows(FOLD_TALLIES, &[]).await?;
        let (mut total, mut fits) = (0, true);
        for share in shared.shares().await? {
            total += share.bytes;
            if let Some(quota) = shared.bounds.quota(&share.scope).filter(|quota| share.bytes > *quota) {
                let freed = self.evict(Some((&share.scope, quota)), share.bytes - quota).await?;
                total = total.saturating_sub(freed);
                fits &= freed >= share.bytes - quota;
            }
        }
        let excess = total.saturating_sub(shared.bounds.limit);
        Ok((excess == 0 || self.evict(None, excess).await? >= excess) && fits)
    }

    /// Returns how much it freed.
    async fn evict(&mut self, quota: Option<(&[u8], u64)>, excess: u64) -> Result<u64> {
        let shared = &self.lease.shared;
        let goal = excess + (quota.map_or(shared.bounds.limit, |(_, quota)| quota) / 256).min(64 << 20);
        let began: SystemTime =
            shared.records.column("SELECT now()", &[]).await?.pop().ok_or(StoreError::NotLeader)?;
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
                Some((scope, _)) => shared.records.read(OLDEST_IN_SCOPE, &[&began, &scope], parse).await?,
                None => shared.records.read(OLDEST, &[&began], parse).await?,
            };
            let evicting = shared.evicting.write().await;
            shared.pins.end_lingering();
            let (mut planned, mut latest, mut chosen, mut pinned) = (freed, began, Vec::new(), Vec::new());
            for (key, cost, used) in &oldest {
                if shared.pins.holds(key) {
                    pinned.push(key);
                } else if planned < goal {
                    (planned, latest) = (planned + cost.unsigned_abs(), *used);
                    chosen.push(key);
                }
            }
            let parse = |row: &tokio_postgres::Row| Ok((row.try_get::<_, i64>(0)?, row.try_get(1)?));
            let evicted =
                shared.records.read(EVICT, &[&self.lease.store.epoch, &raw(chosen), &latest], parse).await?;
            drop(evicting);
            if evicted.is_empty() && pinned.is_empty() {
                break;
            }
            for (cost, used) in evicted {
                let age = began.duration_since(used).unwrap_or_default();
                (freed, youngest) = (freed + cost.unsigned_abs(), youngest.min(age));
                shared.evicted.fetch_add(1, Relaxed);
                shared
                    .evicted_early
                    .fetch_add((age < Duration::from_micros(EXPECTED_LIFETIME)).into(), Relaxed);
            }
            // They count as just used, which takes them out of the way.
            shared.touch(raw(pinned)).await?;
        }
        let is_early = youngest < Duration::from_micros(EXPECTED_LIFETIME);
        if (is_early || freed < excess) && self.last_warning.is_none_or(|last| last.elapsed() > WARNING_GAP) {
            self.last_warning = Some(Instant::now());
            let ((subject, fix), minutes) = (shared.bounds.describe(quota), youngest.as_secs() / 60);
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
