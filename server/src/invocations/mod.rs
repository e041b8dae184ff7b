//! The records of builds and actions, which the pages and `headroom explain` show.
//!
//! Each action has a [`Row`] in memory, for lists and searches. Its whole record is in memory until it
//! ends, and then in the store. No build ever waits for that, or fails with it.

mod advice;
mod changes;
mod curve;
mod index;
mod row;
mod search;

use std::{collections::HashSet, ops::Bound, sync::Arc, time::Duration};

use headroom_proto::{ByteSize, Instance, reapi::RequestMetadata, v1, wire};
use headroom_store::{Store, StoreError, Table};
use headroom_support::{blocking, clock, text};
use parking_lot::Mutex;
use prost::Message;
use uuid::Uuid;

pub use advice::Demand;
pub use changes::{Definition, compare, directory};
pub use index::BuildKey;
use index::{InvocationIndex, Limits};
pub use row::{Outcome, Row, Span, State};
pub use search::Match;

/// Start the keys of the two kinds of record: part of data format 1. A UUID or a [`BuildKey`] follows.
const ACTION: u8 = b'a';
const BUILD: u8 = b'b';
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
/// The lock is given up after this many rows, since async threads take it too.
const ROWS_AT_ONCE: usize = 512;
/// A client that means to execute an action does so this soon after it has missed the cache.
const EXECUTES_WITHIN_MS: u64 = 60_000;

#[derive(Debug, Clone)]
pub struct InvocationsConfig {
    pub max_age: Duration,
    pub max_size: Option<ByteSize>,
}

impl Default for InvocationsConfig {
    fn default() -> Self {
        Self { max_age: Duration::from_hours(14 * 24), max_size: None }
    }
}

/// Who sent a request, and for which build.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct RequestContext {
    pub user: Arc<str>,
    pub instance: Instance,
    /// Empty if the client names none.
    pub invocation: Arc<str>,
    pub tool: String,
}

impl RequestContext {
    pub fn new(user: Arc<str>, instance: Instance, metadata: &RequestMetadata) -> Self {
        let tool = metadata
            .tool_details
            .as_ref()
            .map(|tool| format!("{:.40} {:.40}", tool.tool_name, tool.tool_version));
        let invocation = text::shortened(&text::one_line(metadata.tool_invocation_id.trim()), 100).into();
        Self { user, instance, invocation, tool: text::one_line(tool.unwrap_or_default().trim()).into() }
    }
}

/// A handle to the records. Clones share them.
#[derive(Clone)]
pub struct Invocations {
    index: Arc<Mutex<InvocationIndex>>,
    store: Store,
    limits: Limits,
    /// Held while records are read at start-up, and while they are written.
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl Invocations {
    /// The actions are read in the background.
    pub async fn open(store: Store, config: &InvocationsConfig) -> Result<Self, StoreError> {
        // They are on the store's disk.
        let usual = (store.status().await?.max_bytes / 32).min(ByteSize::mib(100).0);
        let limits = Limits {
            age_ms: wire::millis(config.max_age),
            bytes: config.max_size.map_or(usual, |size| size.0),
        };
        let restore = |index: &mut InvocationIndex, _: &[u8], build| index.restore_build(build);
        let index =
            store.fold_records(Table::Activity, vec![BUILD], InvocationIndex::default(), restore).await?;
        let invocations = Self { index: Arc::new(Mutex::new(index)), store, limits, turn: Arc::default() };
        let (own, turn) = (invocations.clone(), invocations.turn.clone().lock_owned().await);
        tokio::spawn(async move {
            let restore = |index: &mut Arc<Mutex<InvocationIndex>>, _: &[u8], record| {
                index.lock().restore_action(&record);
            };
            if let Err(error) =
                own.store.fold_records(Table::Activity, vec![ACTION], own.index.clone(), restore).await
            {
                tracing::warn!("cannot read the records of earlier builds: {error}");
            }
            drop(turn);
            while Arc::strong_count(&own.index) > 1 {
                own.save().await;
                tokio::time::sleep(SAVE_INTERVAL).await;
            }
        });
        Ok(invocations)
    }

    /// Stores what has ended or changed, and drops what is past the limits.
    pub async fn save(&self) {
        let _turn = self.turn.lock().await;
        loop {
            let index::Unsaved { actions, builds, is_all } =
                self.index.lock().take_unsaved(self.limits, clock::now_ms());
            let ids: Vec<_> = actions.iter().map(|(id, _)| *id).collect();
            let actions = actions.into_iter().map(|(id, record)| (key(ACTION, id.as_bytes()), record));
            let builds = builds.into_iter().map(|(name, record)| (key(BUILD, &name.0), record));
            if let Err(error) = self.put(actions.collect()).await.and(self.put(builds.collect()).await) {
                tracing::debug!("cannot store the records of builds: {error}");
            }
            self.index.lock().close(&ids);
            if is_all {
                return;
            }
        }
    }

    async fn put<T: Message + 'static>(&self, records: Vec<(Vec<u8>, Option<T>)>) -> Result<(), StoreError> {
        if records.is_empty() { Ok(()) } else { self.store.put_records(Table::Activity, records).await }
    }

    pub fn looked_up(&self, context: &RequestContext, hits: u64, misses: u64) {
        if let Some(name) = BuildKey::of(context)
            && let Some(build) = self.index.lock().touch(name, context, clock::now_ms())
        {
            build.cache_hits += hits;
            build.cache_misses += misses;
        }
    }

    pub fn add(&self, id: Uuid, record: v1::ActionRecord, context: &RequestContext) {
        self.index.lock().add(id, record, context, clock::now_ms());
    }

    /// Takes up an action that was running when the server stopped.
    pub fn resume(&self, id: Uuid, record: v1::ActionRecord) {
        self.index.lock().resume(id, record, clock::now_ms());
    }

    /// Another build wants the action too.
    pub fn join(&self, id: Uuid, context: &RequestContext) {
        self.index.lock().join(id, context, clock::now_ms());
    }

    /// Only an action in progress can be changed.
    pub fn change<T>(&self, id: Uuid, change: impl FnOnce(&mut v1::ActionRecord) -> T) -> Option<T> {
        self.index.lock().change(id, change, clock::now_ms())
    }

    /// Adds to the memory curve of the action's latest run.
    pub fn measure(&self, id: Uuid, usage: Option<ByteSize>, peak: ByteSize) {
        if let Some(run) = self.index.lock().open.get_mut(&id).and_then(|record| record.runs.last_mut()) {
            run.peak_bytes = run.peak_bytes.max(peak.0);
            // A run that is still fetching its inputs, or has just ended, reports none.
            if let Some(usage) = usage.filter(|usage| *usage > ByteSize::ZERO) {
                curve::add(run, clock::now_ms().saturating_sub(run.started_at_ms), usage);
            }
        }
    }

    /// Every action in progress is.
    pub fn in_memory(&self, id: Uuid) -> Option<v1::ActionRecord> {
        self.index.lock().open.get(&id).cloned()
    }

    pub async fn action(&self, id: Uuid) -> Result<Option<v1::ActionRecord>, StoreError> {
        if let Some(record) = self.in_memory(id) {
            return Ok(Some(record));
        }
        Ok(self.store.records(Table::Activity, vec![key(ACTION, id.as_bytes())]).await?.pop().flatten())
    }

    pub fn row(&self, id: Uuid) -> Option<Row> {
        self.index.lock().rows.get(&id).cloned()
    }

    /// The latest first.
    pub fn builds(&self, wanted: impl Fn(&v1::BuildRecord) -> bool, most: usize) -> Vec<v1::BuildRecord> {
        self.page_of_builds(wanted, 0, most).0
    }

    /// Those that only looked up the cache, unless a later build shows that their user has changed the flags.
    pub fn lookup_only_builds(
        &self,
        wanted: impl Fn(&v1::BuildRecord) -> bool,
        most: usize,
    ) -> Vec<v1::BuildRecord> {
        let mut mended = HashSet::new();
        let mut all =
            self.builds(|build| wanted(build) && (has_executed(build) || is_lookup_only(build)), usize::MAX);
        all.retain(|build| {
            let who = (build.user.clone(), build.instance.clone());
            if has_executed(build) {
                mended.insert(who.clone());
            }
            !mended.contains(&who)
        });
        all.truncate(most);
        all
    }

    /// As [`Self::builds`], after the first `skipped`, and how many there are in all.
    pub fn page_of_builds(
        &self,
        wanted: impl Fn(&v1::BuildRecord) -> bool,
        skipped: usize,
        most: usize,
    ) -> (Vec<v1::BuildRecord>, usize) {
        let index = self.index.lock();
        let mut all: Vec<_> = index.builds.values().filter(|build| wanted(build)).collect();
        all.sort_unstable_by_key(|build| std::cmp::Reverse((build.first_at_ms, &build.invocation)));
        (all.iter().skip(skipped).take(most).map(|build| (*build).clone()).collect(), all.len())
    }

    /// Passes every row through `visit`, the latest first.
    pub async fn fold<S: Send + 'static>(
        &self,
        mut state: S,
        mut visit: impl FnMut(&mut S, &Row) + Send + 'static,
    ) -> Result<S, StoreError> {
        drop(self.turn.lock().await);
        let index = self.index.clone();
        let walk = move || {
            let mut end = Bound::Unbounded;
            loop {
                let index = index.lock();
                let rows = index.rows.range((Bound::Unbounded, end)).rev().take(ROWS_AT_ONCE);
                let Some(last) = rows.fold(None, |_, (id, row)| {
                    visit(&mut state, row);
                    Some(*id)
                }) else {
                    return state;
                };
                end = Bound::Excluded(last);
                parking_lot::MutexGuard::unlock_fair(index);
            }
        };
        Ok(blocking(walk).await?)
    }
}

fn has_executed(build: &v1::BuildRecord) -> bool {
    build.queued + build.running + build.succeeded + build.failed + build.cancelled > 0
}

/// Whether it has missed the cache, and then run those actions itself.
pub fn is_lookup_only(build: &v1::BuildRecord) -> bool {
    build.cache_misses > 0
        && !has_executed(build)
        && (build.uploaded > 0 || clock::now_ms() > build.last_at_ms + EXECUTES_WITHIN_MS)
}

/// What a command printed, less its colours. An escape that never ends takes only its own line with it.
pub fn readable(output: &[u8]) -> String {
    let output = String::from_utf8_lossy(output);
    let lines: Vec<_> = output
        .split('\n')
        .map(|line| anstream::adapter::strip_str(line.trim_end_matches('\r')).to_string())
        .collect();
    text::lines(&lines.join("\n")).into_owned()
}

fn key(kind: u8, name: &[u8; 16]) -> Vec<u8> {
    [&[kind], name.as_slice()].concat()
}

#[cfg(test)]
mod tests;
