//! Chooses the records that the store lacks, and those that are past their limits. This module does no I/O.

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
    pub is_last_batch: bool,
}

impl InvocationIndex {
    /// Returns the next batch of records that the store lacks, or should no longer have. Call [`Self::unload`] once the
    /// batch is written.
    pub fn take_unsaved(&mut self, retention: Retention, now: u64) -> Unsaved {
        let cutoff_ms = now.saturating_sub(retention.max_age_ms);
        let mut builds: Vec<_> =
            self.expire_builds(cutoff_ms, retention.max_bytes).into_iter().map(|key| (key, None)).collect();
        builds.extend(self.changed_builds.drain().map(|key| (key, self.builds.get(&key).cloned())));

        let max_action_bytes = retention.max_bytes.saturating_sub(self.builds.len() as u64 * BUILD_BYTES);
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
        Unsaved { actions, in_progress, builds, is_last_batch }
    }

    /// Removes the idle builds that are too old or too many, and returns their keys. Builds may take a quarter of
    /// `max_bytes`.
    fn expire_builds(&mut self, cutoff_ms: u64, max_bytes: u64) -> Vec<BuildKey> {
        let max = usize::try_from(max_bytes / 4 / BUILD_BYTES).unwrap_or(usize::MAX).min(MAX_BUILDS);
        let excess = self.builds.len().saturating_sub(max);
        let may_expire = |build: &v1::BuildRecord| {
            build.queued + build.running == 0 && (excess > 0 || build.last_at_ms < cutoff_ms)
        };
        let idle = self.builds.iter().filter(|(_, build)| may_expire(build));
        let mut idle: Vec<_> = idle.map(|(key, build)| (build.last_at_ms, *key)).collect();
        idle.sort_unstable_by_key(|(last, _)| *last);
        idle.truncate(excess.max(idle.partition_point(|(last, _)| *last < cutoff_ms)));
        idle.into_iter().map(|(_, key)| key).inspect(|key| _ = self.builds.remove(key)).collect()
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
