//! Holds the builds and actions that are in memory, and keeps them within their limits. This module does no I/O.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use headroom_proto::v1;
use prost::Message;
use uuid::Uuid;

use super::{
    context::{BuildKey, RequestContext},
    row::{Row, State},
};

const MAX_BUILDS: usize = 10_000;
/// An action is counted in at most this many builds.
const MAX_BUILDS_PER_ACTION: usize = 8;
/// When this many records wait to be saved, an action that ends is counted in its build, but its record is dropped.
const MAX_UNSAVED_ACTIONS: usize = 50_000;
/// At most this many records are written, and as many deleted, for each time that the lock is taken.
const SAVE_BATCH_SIZE: usize = 1024;
/// An action's record takes about this much space besides its encoding.
const RECORD_OVERHEAD_BYTES: u64 = 200;
/// A build's record takes about this much space.
const BUILD_BYTES: u64 = 400;

/// The limits past which the oldest records are deleted.
#[derive(Clone, Copy)]
pub struct Retention {
    pub max_age_ms: u64,
    pub max_bytes: u64,
}

/// The builds, the rows of all actions, and the records that the store does not have yet.
#[derive(Default)]
pub struct InvocationIndex {
    /// The row of each action. The ids are UUIDs of version 7, so the oldest action is first.
    pub rows: BTreeMap<Uuid, Row>,
    /// The whole records of the actions that are in progress, or have ended but are not stored yet.
    pub records: HashMap<Uuid, v1::ActionRecord>,
    pub builds: HashMap<BuildKey, v1::BuildRecord>,
    /// The actions that have ended, and whose records have yet to be written.
    unsaved_actions: Vec<Uuid>,
    changed_builds: HashSet<BuildKey>,
    /// The size of the records of all actions that have ended.
    bytes: u64,
    /// The rows share these copies of their texts, since many rows have the same texts.
    interned: HashSet<Arc<str>>,
    /// Texts that no row uses are dropped once `interned` has grown past this length.
    prune_interned_at: usize,
}

/// A batch of writes to the store. `None` deletes a record.
pub struct Unsaved {
    pub actions: Vec<(Uuid, Option<v1::ActionRecord>)>,
    pub builds: Vec<(BuildKey, Option<v1::BuildRecord>)>,
    pub is_last_batch: bool,
}

impl InvocationIndex {
    /// Adds a build from the store. Its counts of actions in progress start at zero, since [`Self::resume`] counts
    /// those that go on.
    pub fn restore_build(&mut self, build: v1::BuildRecord) {
        let key = BuildKey::new(&build.instance, &build.invocation);
        self.builds.insert(key, v1::BuildRecord { queued: 0, running: 0, ..build });
    }

    /// Adds the row of an action from the store, unless the action has one already.
    pub fn restore_action(&mut self, record: &v1::ActionRecord) {
        if let Some(id) = record.id.parse().ok().filter(|id| !self.rows.contains_key(id)) {
            let row = self.row_of(id, record);
            self.bytes += row.bytes;
            self.rows.insert(id, row);
        }
    }

    /// Returns the request's build, after creating it if need be and marking it as active `now`. Returns `None` if
    /// builds are arriving faster than old ones can be deleted.
    pub fn touch_build(
        &mut self,
        key: BuildKey,
        context: &RequestContext,
        now: u64,
    ) -> Option<&mut v1::BuildRecord> {
        if self.builds.len() >= 2 * MAX_BUILDS && !self.builds.contains_key(&key) {
            return None;
        }
        self.changed_builds.insert(key);
        let build = self.builds.entry(key).or_insert_with(|| v1::BuildRecord {
            invocation: context.invocation.to_string(),
            instance: context.instance.as_str().into(),
            user: context.user.to_string(),
            tool: context.tool.clone(),
            first_at_ms: now,
            ..Default::default()
        });
        build.last_at_ms = now;
        Some(build)
    }

    pub fn add(&mut self, id: Uuid, mut record: v1::ActionRecord, context: &RequestContext, now: u64) {
        if let Some(key) = BuildKey::of(context) {
            self.touch_build(key, context, now);
            record.invocations.push(context.invocation.to_string());
        }
        record.id = id.to_string();
        self.put(id, record, now);
    }

    pub fn resume(&mut self, id: Uuid, record: v1::ActionRecord, now: u64) {
        if !State::of(&record).is_in_progress() {
            return;
        }
        let evictions = self.row_of(id, &record).evictions() as u64;
        for invocation in &record.invocations {
            let build = self.builds.entry(BuildKey::new(&record.instance, invocation)).or_insert_with(|| {
                v1::BuildRecord {
                    invocation: invocation.clone(),
                    instance: record.instance.clone(),
                    first_at_ms: record.queued_at_ms,
                    ..Default::default()
                }
            });
            // The stored build includes the action's evictions, which `put` is about to count again.
            build.evictions = build.evictions.saturating_sub(evictions);
        }
        self.put(id, record, now);
    }

    pub fn join(&mut self, id: Uuid, context: &RequestContext, now: u64) {
        let Some(key) = BuildKey::of(context) else { return };
        self.touch_build(key, context, now);
        let join = |record: &mut v1::ActionRecord| {
            let builds = &mut record.invocations;
            if builds.len() < MAX_BUILDS_PER_ACTION
                && !builds.iter().any(|build| *build == *context.invocation)
            {
                builds.push(context.invocation.to_string());
            }
        };
        self.update(id, join, now);
    }

    pub fn update<T>(
        &mut self,
        id: Uuid,
        update: impl FnOnce(&mut v1::ActionRecord) -> T,
        now: u64,
    ) -> Option<T> {
        self.rows.get(&id).filter(|row| row.state.is_in_progress())?;
        let (row, mut record) = (self.rows.remove(&id)?, self.records.remove(&id)?);
        self.adjust_build_counts(&row, u64::saturating_sub, now);
        let result = update(&mut record);
        self.put(id, record, now);
        Some(result)
    }

    /// Inserts an action's record and row, and counts the action in its builds.
    fn put(&mut self, id: Uuid, record: v1::ActionRecord, now: u64) {
        let row = self.row_of(id, &record);
        self.adjust_build_counts(&row, u64::saturating_add, now);
        if !row.state.is_in_progress() {
            if self.unsaved_actions.len() >= MAX_UNSAVED_ACTIONS {
                return;
            }
            self.unsaved_actions.push(id);
        }
        self.bytes += row.bytes;
        self.bytes -= self.rows.insert(id, row).map_or(0, |earlier| earlier.bytes);
        self.records.insert(id, record);
    }

    /// Adds `row` to the counts of its builds, or subtracts it, depending on `adjust`.
    fn adjust_build_counts(&mut self, row: &Row, adjust: fn(u64, u64) -> u64, now: u64) {
        for key in &row.builds {
            let Some(build) = self.builds.get_mut(key) else { continue };
            let count = match row.state {
                State::Queued => &mut build.queued,
                State::Running => &mut build.running,
                State::Succeeded => &mut build.succeeded,
                State::Failed => &mut build.failed,
                State::Cancelled => &mut build.cancelled,
                State::Uploaded => &mut build.uploaded,
            };
            *count = adjust(*count, 1);

            (build.evictions, build.last_at_ms) = (adjust(build.evictions, row.evictions() as u64), now);
            self.changed_builds.insert(*key);
        }
    }

    fn row_of(&mut self, id: Uuid, record: &v1::ActionRecord) -> Row {
        let mut row = Row::new(id, record, |text| {
            self.interned.get(text).cloned().unwrap_or_else(|| {
                let text = Arc::<str>::from(text);
                self.interned.insert(text.clone());
                text
            })
        });
        row.bytes =
            if row.state.is_in_progress() { 0 } else { record.encoded_len() as u64 + RECORD_OVERHEAD_BYTES };
        row
    }

    /// Returns the next batch of records that the store lacks, or should no longer have. Call [`Self::unload`] once the
    /// batch is written.
    pub fn take_unsaved(&mut self, retention: Retention, now: u64) -> Unsaved {
        let cutoff_ms = now.saturating_sub(retention.max_age_ms);
        let mut builds: Vec<_> =
            self.expire_builds(cutoff_ms, retention.max_bytes).into_iter().map(|key| (key, None)).collect();
        builds.extend(self.changed_builds.drain().map(|key| (key, self.builds.get(&key).cloned())));

        let max_action_bytes = retention.max_bytes.saturating_sub(self.builds.len() as u64 * BUILD_BYTES);
        let mut actions = Vec::new();
        for row in self.rows.values().filter(|row| !row.state.is_in_progress()).take(SAVE_BATCH_SIZE) {
            if self.bytes <= max_action_bytes && row.ended_at_ms >= cutoff_ms {
                break;
            }
            self.bytes -= row.bytes;
            actions.push((row.id, None));
        }
        for (id, _) in &actions {
            self.rows.remove(id);
            self.records.remove(id);
        }
        let is_last_batch = actions.len() < SAVE_BATCH_SIZE && self.unsaved_actions.len() <= SAVE_BATCH_SIZE;
        let unsaved_actions =
            self.unsaved_actions.drain(self.unsaved_actions.len().saturating_sub(SAVE_BATCH_SIZE)..);
        actions.extend(unsaved_actions.map(|id| (id, self.records.get(&id).cloned())));
        if self.interned.len() > self.prune_interned_at {
            self.interned.retain(|text| Arc::strong_count(text) > 1);
            self.prune_interned_at = 2 * self.interned.len() + 64;
        }
        Unsaved { actions, builds, is_last_batch }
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
        for id in ids {
            self.records.remove(id);
        }
    }
}
