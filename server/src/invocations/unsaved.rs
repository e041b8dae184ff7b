//! Chooses the records that the store lacks, and those that are past their limits. This module does no I/O.

use std::sync::Arc;

use headroom_proto::v1;
use uuid::Uuid;

use super::{
    context::BuildKey,
    index::{InvocationIndex, MAX_BUILDS},
};

/// At most this many records of each kind are written, and as many deleted, for each time that the lock is taken.
const SAVE_BATCH_SIZE: usize = 1024;
/// A build's record takes about this much space.
const BUILD_BYTES: u64 = 400;

/// The limits past which the oldest records are deleted.
#[derive(Clone, Copy)]
pub struct Retention {
    pub max_age_ms: u64,
    pub max_bytes: u64,
}

/// A batch of writes to the store. `None` deletes a record.
pub struct Unsaved {
    pub actions: Vec<(Uuid, Option<v1::ActionRecord>)>,
    pub in_progress: Vec<(Uuid, Option<v1::ActionRecord>)>,
    pub builds: Vec<(BuildKey, Option<v1::BuildRecord>)>,
    pub reports: Vec<(BuildKey, Option<Arc<v1::BuildReport>>)>,
    pub is_last_batch: bool,
}

impl InvocationIndex {
    /// Returns the next batch of records that the store lacks, or should no longer have. Call [`Self::unload`] once the
    /// batch is written.
    pub fn take_unsaved(&mut self, retention: Retention, now: u64) -> Unsaved {
        let cutoff_ms = now.saturating_sub(retention.max_age_ms);
        let (expired, build_bytes) = self.expire_builds(cutoff_ms, retention.max_bytes);
        let mut builds: Vec<_> = expired.iter().map(|key| (*key, None)).collect();
        builds.extend(self.changed_builds.drain().map(|key| (key, self.builds.get(&key).cloned())));
        let unsaved_reports = self.unsaved_reports.iter().map(|(key, report)| (*key, Some(report.clone())));
        let reports = unsaved_reports.chain(expired.into_iter().map(|key| (key, None))).collect();

        let max_action_bytes = retention.max_bytes.saturating_sub(build_bytes);
        let (mut actions, mut bytes) = (Vec::new(), self.bytes);
        for row in self.rows.values().filter(|row| !row.state.is_in_progress()).take(SAVE_BATCH_SIZE) {
            if bytes <= max_action_bytes && row.ended_at_ms >= cutoff_ms {
                break;
            }
            bytes -= row.bytes;
            actions.push((row.id, None));
        }
        for (id, _) in &actions {
            self.remove_row(*id);
            self.records.remove(id);
        }
        let is_last_batch = actions.len() < SAVE_BATCH_SIZE
            && self.unsaved_actions.len().max(self.changed_actions.len()) <= SAVE_BATCH_SIZE;
        let ended = std::iter::from_fn(|| self.unsaved_actions.pop_last()).take(SAVE_BATCH_SIZE);
        actions.extend(ended.map(|id| (id, self.records.get(&id).cloned())));

        let changed = std::iter::from_fn(|| self.changed_actions.pop_first()).take(SAVE_BATCH_SIZE);
        let mut in_progress: Vec<_> = changed.map(|id| (id, self.records.get(&id).cloned())).collect();
        in_progress.extend(
            actions.iter().filter(|(id, _)| self.stored_in_progress.contains(id)).map(|(id, _)| (*id, None)),
        );
        for (id, record) in &in_progress {
            if record.is_some() {
                self.stored_in_progress.insert(*id);
            } else {
                self.stored_in_progress.remove(id);
            }
        }
        self.prune_interned();
        Unsaved { actions, in_progress, builds, reports, is_last_batch }
    }

    /// Removes the idle builds that are too old or too many. Returns their keys, and the size of the rest. Builds and
    /// their reports may take a quarter of `max_bytes`.
    fn expire_builds(&mut self, cutoff_ms: u64, max_bytes: u64) -> (Vec<BuildKey>, u64) {
        let size = |build: &v1::BuildRecord| BUILD_BYTES + build.report_bytes;
        let mut bytes: u64 = self.builds.values().map(size).sum();
        let is_over = |bytes, count| bytes > max_bytes / 4 || count > MAX_BUILDS;
        let may_expire = |(key, build): &(&BuildKey, &v1::BuildRecord)| {
            build.queued + build.running == 0
                && !self.report_writers.contains_key(key)
                && (is_over(bytes, self.builds.len()) || build.last_at_ms < cutoff_ms)
        };
        let mut idle: Vec<_> =
            self.builds.iter().filter(may_expire).map(|(key, build)| (build.last_at_ms, *key)).collect();
        idle.sort_unstable_by_key(|(last, _)| *last);
        let mut expired = Vec::new();
        for (last_at_ms, key) in idle {
            if last_at_ms >= cutoff_ms && !is_over(bytes, self.builds.len()) {
                break;
            }
            bytes -= self.builds.remove(&key).as_ref().map_or(0, size);
            self.unsaved_reports.remove(&key);
            expired.push(key);
        }
        (expired, bytes)
    }

    /// Drops these `reports` from memory, now that the store has them, unless they have changed again.
    pub fn unload_reports(&mut self, reports: &[(BuildKey, Option<Arc<v1::BuildReport>>)]) {
        for (key, saved) in reports {
            if self
                .unsaved_reports
                .get(key)
                .zip(saved.as_ref())
                .is_some_and(|(now, saved)| Arc::ptr_eq(now, saved))
            {
                self.unsaved_reports.remove(key);
            }
        }
    }

    /// Drops the whole records of `ids` from memory, now that the store has them. Their rows stay.
    pub fn unload(&mut self, ids: &[Uuid]) {
        // A lost action may have been taken up again meanwhile.
        for id in ids.iter().filter(|id| !self.unsaved_actions.contains(id)) {
            if self.rows.get(id).is_none_or(|row| !row.state.is_in_progress()) {
                self.records.remove(id);
            }
        }
    }
}
