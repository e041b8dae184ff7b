//! Holds the builds and actions that are in memory, and counts each action in its builds. This module does no I/O.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use headroom_proto::v1;
use prost::Message;
use uuid::Uuid;

use super::{
    context::{BuildKey, RequestContext},
    row::{Row, State},
};

pub const MAX_BUILDS: usize = 10_000;
/// An action is counted in at most this many builds.
const MAX_BUILDS_PER_ACTION: usize = 8;
/// When this many records wait to be saved, an action that ends is counted in its build, but its record is dropped.
const MAX_UNSAVED_ACTIONS: usize = 50_000;
/// An action's record takes about this much space besides its encoding.
const RECORD_OVERHEAD_BYTES: u64 = 200;

/// The builds, the rows of all actions, and the records that the store does not have yet.
#[derive(Default)]
pub struct InvocationIndex {
    /// The row of each action. The ids are UUIDs of version 7, so the oldest action is first.
    pub rows: BTreeMap<Uuid, Row>,
    /// The whole records of the actions that are in progress, or have ended but are not stored yet.
    pub records: HashMap<Uuid, v1::ActionRecord>,
    pub builds: HashMap<BuildKey, v1::BuildRecord>,
    /// The lost actions, by their first build and their hash. That build may ask for them again.
    pub lost: HashMap<(BuildKey, [u8; 32]), Uuid>,
    /// The actions that have ended, and whose records have yet to be written.
    pub unsaved_actions: BTreeSet<Uuid>,
    /// The actions that are in progress, and have changed since they were last written.
    pub changed_actions: BTreeSet<Uuid>,
    /// The store has a record of each of these actions as being in progress.
    pub stored_in_progress: HashSet<Uuid>,
    pub changed_builds: HashSet<BuildKey>,
    /// The reports that have changed since they were last written.
    pub unsaved_reports: HashMap<BuildKey, Arc<v1::BuildReport>>,
    /// The id of the writer of each build whose events are arriving.
    pub report_writers: HashMap<BuildKey, Uuid>,
    /// The size of the records of all actions that have ended.
    pub bytes: u64,
    /// The rows share these copies of their texts, since many rows have the same texts.
    interned: HashSet<Arc<str>>,
    /// Texts that no row uses are dropped once `interned` has grown past this length.
    prune_interned_at: usize,
}

impl InvocationIndex {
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

    /// Adds an action. If a lost action has the same id, this one takes its place.
    pub fn add(&mut self, id: Uuid, mut record: v1::ActionRecord, context: &RequestContext, now: u64) {
        self.take(id, now);
        if let Some(key) = BuildKey::of(context) {
            self.touch_build(key, context, now);
            record.invocations.push(context.invocation.to_string());
        }
        record.id = id.to_string();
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
        let mut record = self.take(id, now)?;
        let result = update(&mut record);
        self.put(id, record, now);
        Some(result)
    }

    /// Inserts an action's record and row, and counts the action in its builds.
    pub fn put(&mut self, id: Uuid, record: v1::ActionRecord, now: u64) {
        let row = self.row_of(id, &record);
        let is_wanted = !record.is_auxiliary || row.state != State::Succeeded;
        if is_wanted {
            self.adjust_build_counts(&row, u64::saturating_add, now);
        }
        if row.state.is_in_progress() {
            self.changed_actions.insert(id);
        } else if is_wanted && self.unsaved_actions.len() < MAX_UNSAVED_ACTIONS {
            self.unsaved_actions.insert(id);
        } else {
            return self.discard(id, now);
        }
        self.insert_row(row);
        self.records.insert(id, record);
    }

    /// Undoes [`Self::put`]. Returns the action's record, if that was in memory.
    pub fn take(&mut self, id: Uuid, now: u64) -> Option<v1::ActionRecord> {
        let row = self.remove_row(id)?;
        self.adjust_build_counts(&row, u64::saturating_sub, now);
        self.unsaved_actions.remove(&id);
        self.changed_actions.remove(&id);
        self.records.remove(&id)
    }

    /// Drops all trace of an action that was in progress.
    pub fn discard(&mut self, id: Uuid, now: u64) {
        self.take(id, now);
        // The next save finds no record, and so deletes the stored one.
        self.changed_actions.extend(self.stored_in_progress.get(&id));
    }

    pub fn insert_row(&mut self, row: Row) {
        self.bytes += row.bytes;
        self.lost.extend(lost_key(&row).map(|key| (key, row.id)));
        self.rows.insert(row.id, row);
    }

    pub fn remove_row(&mut self, id: Uuid) -> Option<Row> {
        let row = self.rows.remove(&id)?;
        self.bytes -= row.bytes;
        lost_key(&row).and_then(|key| self.lost.remove(&key));
        Some(row)
    }

    /// Drops the shared texts that no row uses, if there may be many.
    pub fn prune_interned(&mut self) {
        if self.interned.len() > self.prune_interned_at {
            self.interned.retain(|text| Arc::strong_count(text) > 1);
            self.prune_interned_at = 2 * self.interned.len() + 64;
        }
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
                State::Lost => &mut build.lost,
                State::Cancelled => &mut build.cancelled,
                State::Uploaded => &mut build.uploaded,
            };
            *count = adjust(*count, 1);

            (build.evictions, build.last_at_ms) = (adjust(build.evictions, row.evictions() as u64), now);
            self.changed_builds.insert(*key);
        }
    }

    pub fn row_of(&mut self, id: Uuid, record: &v1::ActionRecord) -> Row {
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
}

fn lost_key(row: &Row) -> Option<(BuildKey, [u8; 32])> {
    row.builds.first().filter(|_| row.state == State::Lost).map(|build| (*build, row.hash))
}
