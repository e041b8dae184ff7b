//! What is in memory of builds and actions, and what keeps it within its limits. It does no I/O.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use headroom_proto::v1;
use prost::Message;
use uuid::Uuid;

use super::{RequestContext, Row, State};

const MAX_BUILDS: usize = 10_000;
const MAX_INVOCATIONS: usize = 8;
/// Past this many, an action that ends is counted in its build, but not kept.
const MAX_UNSAVED: usize = 50_000;
/// How many records are written, and how many dropped, under one hold of the lock.
const AT_ONCE: usize = 1024;
/// What a record takes beside its encoding, roughly.
const OVERHEAD: u64 = 200;
const BUILD_BYTES: u64 = 400;

#[derive(Clone, Copy)]
pub struct Limits {
    pub age_ms: u64,
    pub bytes: u64,
}

/// A hash of a build's instance and invocation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BuildKey(pub [u8; 16]);

impl BuildKey {
    pub fn new(instance: &str, invocation: &str) -> Self {
        let mut hash = [0; 16];
        let mut hasher = blake3::Hasher::new();
        hasher
            .update(instance.as_bytes())
            .update(b"\0")
            .update(invocation.as_bytes())
            .finalize_xof()
            .fill(&mut hash);
        Self(hash)
    }

    pub(super) fn of(context: &RequestContext) -> Option<Self> {
        (!context.invocation.is_empty()).then(|| Self::new(context.instance.as_str(), &context.invocation))
    }
}

#[derive(Default)]
pub struct InvocationIndex {
    /// The ids are UUIDs of version 7, so the oldest is first.
    pub rows: BTreeMap<Uuid, Row>,
    /// Those in progress, and those that have ended but are not stored yet.
    pub open: HashMap<Uuid, v1::ActionRecord>,
    pub builds: HashMap<BuildKey, v1::BuildRecord>,
    ended: Vec<Uuid>,
    changed_builds: HashSet<BuildKey>,
    /// Of the actions that have ended.
    bytes: u64,
    /// The rows' texts, most of which many share.
    names: HashSet<Arc<str>>,
    prune_names_at: usize,
}

/// `None` deletes a record.
pub struct Unsaved {
    pub actions: Vec<(Uuid, Option<v1::ActionRecord>)>,
    pub builds: Vec<(BuildKey, Option<v1::BuildRecord>)>,
    pub is_all: bool,
}

impl InvocationIndex {
    /// What was in progress is counted again if it is taken up again.
    pub fn restore_build(&mut self, build: v1::BuildRecord) {
        let name = BuildKey::new(&build.instance, &build.invocation);
        self.builds.insert(name, v1::BuildRecord { queued: 0, running: 0, ..build });
    }

    pub fn restore_action(&mut self, record: &v1::ActionRecord) {
        if let Some(id) = record.id.parse().ok().filter(|id| !self.rows.contains_key(id)) {
            let row = self.row_of(id, record);
            self.bytes += row.bytes;
            self.rows.insert(id, row);
        }
    }

    /// The asker's build, unless builds are arriving faster than old ones can be dropped.
    pub fn touch(
        &mut self,
        name: BuildKey,
        context: &RequestContext,
        now: u64,
    ) -> Option<&mut v1::BuildRecord> {
        if self.builds.len() >= 2 * MAX_BUILDS && !self.builds.contains_key(&name) {
            return None;
        }
        self.changed_builds.insert(name);
        let build = self.builds.entry(name).or_insert_with(|| v1::BuildRecord {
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
        if let Some(name) = BuildKey::of(context) {
            self.touch(name, context, now);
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
            // They are about to be counted again.
            build.evictions = build.evictions.saturating_sub(evictions);
        }
        self.put(id, record, now);
    }

    pub fn join(&mut self, id: Uuid, context: &RequestContext, now: u64) {
        let Some(name) = BuildKey::of(context) else { return };
        self.touch(name, context, now);
        let join = |record: &mut v1::ActionRecord| {
            let builds = &mut record.invocations;
            if builds.len() < MAX_INVOCATIONS && !builds.iter().any(|build| *build == *context.invocation) {
                builds.push(context.invocation.to_string());
            }
        };
        self.change(id, join, now);
    }

    pub fn change<T>(
        &mut self,
        id: Uuid,
        change: impl FnOnce(&mut v1::ActionRecord) -> T,
        now: u64,
    ) -> Option<T> {
        self.rows.get(&id).filter(|row| row.state.is_in_progress())?;
        let (row, mut record) = (self.rows.remove(&id)?, self.open.remove(&id)?);
        self.tally(&row, u64::saturating_sub, now);
        let outcome = change(&mut record);
        self.put(id, record, now);
        Some(outcome)
    }

    fn put(&mut self, id: Uuid, record: v1::ActionRecord, now: u64) {
        let row = self.row_of(id, &record);
        self.tally(&row, u64::saturating_add, now);
        if !row.state.is_in_progress() {
            if self.ended.len() >= MAX_UNSAVED {
                return;
            }
            self.ended.push(id);
        }
        self.bytes += row.bytes;
        self.bytes -= self.rows.insert(id, row).map_or(0, |earlier| earlier.bytes);
        self.open.insert(id, record);
    }

    fn tally(&mut self, row: &Row, how: fn(u64, u64) -> u64, now: u64) {
        for name in &row.builds {
            let Some(build) = self.builds.get_mut(name) else { continue };
            let count = match row.state {
                State::Queued => &mut build.queued,
                State::Running => &mut build.running,
                State::Succeeded => &mut build.succeeded,
                State::Failed => &mut build.failed,
                State::Cancelled => &mut build.cancelled,
                State::Uploaded => &mut build.uploaded,
            };
            *count = how(*count, 1);

            (build.evictions, build.last_at_ms) = (how(build.evictions, row.evictions() as u64), now);
            self.changed_builds.insert(*name);
        }
    }

    fn row_of(&mut self, id: Uuid, record: &v1::ActionRecord) -> Row {
        let mut row = Row::new(id, record, |name| {
            self.names.get(name).cloned().unwrap_or_else(|| {
                let name = Arc::<str>::from(name);
                self.names.insert(name.clone());
                name
            })
        });
        row.bytes = if row.state.is_in_progress() { 0 } else { record.encoded_len() as u64 + OVERHEAD };
        row
    }

    /// Some of what the store lacks, and of what it should no longer have. Follow it with [`Self::close`].
    pub fn take_unsaved(&mut self, limits: Limits, now: u64) -> Unsaved {
        let oldest = now.saturating_sub(limits.age_ms);
        let mut builds: Vec<_> =
            self.drop_builds(oldest, limits.bytes).into_iter().map(|name| (name, None)).collect();
        builds.extend(self.changed_builds.drain().map(|name| (name, self.builds.get(&name).cloned())));

        let room = limits.bytes.saturating_sub(self.builds.len() as u64 * BUILD_BYTES);
        let mut actions = Vec::new();
        for row in self.rows.values().filter(|row| !row.state.is_in_progress()).take(AT_ONCE) {
            if self.bytes <= room && row.ended_at_ms >= oldest {
                break;
            }
            self.bytes -= row.bytes;
            actions.push((row.id, None));
        }
        for (id, _) in &actions {
            self.rows.remove(id);
            self.open.remove(id);
        }
        let is_all = actions.len() < AT_ONCE && self.ended.len() <= AT_ONCE;
        let ended = self.ended.drain(self.ended.len().saturating_sub(AT_ONCE)..);
        actions.extend(ended.map(|id| (id, self.open.get(&id).cloned())));
        if self.names.len() > self.prune_names_at {
            self.names.retain(|name| Arc::strong_count(name) > 1);
            self.prune_names_at = 2 * self.names.len() + 64;
        }
        Unsaved { actions, builds, is_all }
    }

    /// They may take a quarter of the size.
    fn drop_builds(&mut self, oldest: u64, bytes: u64) -> Vec<BuildKey> {
        let most = usize::try_from(bytes / 4 / BUILD_BYTES).unwrap_or(usize::MAX).min(MAX_BUILDS);
        let excess = self.builds.len().saturating_sub(most);
        let may_go = |build: &v1::BuildRecord| {
            build.queued + build.running == 0 && (excess > 0 || build.last_at_ms < oldest)
        };
        let idle = self.builds.iter().filter(|(_, build)| may_go(build));
        let mut idle: Vec<_> = idle.map(|(name, build)| (build.last_at_ms, *name)).collect();
        idle.sort_unstable_by_key(|(last, _)| *last);
        idle.truncate(excess.max(idle.partition_point(|(last, _)| *last < oldest)));
        idle.into_iter().map(|(_, name)| name).inspect(|name| _ = self.builds.remove(name)).collect()
    }

    /// These are in the store now.
    pub fn close(&mut self, ids: &[Uuid]) {
        for id in ids {
            self.open.remove(id);
        }
    }
}
