//! Keeps the records of builds and actions, which the pages and `headroom explain` show. A build is what Bazel calls an
//! invocation.
//!
//! Each action has a [`Row`] in memory, for lists and searches. Its whole record stays in memory until the action ends,
//! and [`persistence`] copies it to the store. No build ever waits for that write, or fails because of it.

mod builds;
mod changes;
mod context;
mod definition;
mod index;
mod input_search;
mod memory_curve;
mod output;
mod persistence;
mod pool_usage;
mod predecessors;
mod reports;
mod restore;
mod row;
mod search;
mod unsaved;

use std::{ops::Bound, sync::Arc, time::Duration};

use headroom_proto::{ByteSize, v1};
use headroom_store::{Store, StoreError};
use headroom_support::{blocking, clock};
use parking_lot::Mutex;
use uuid::Uuid;

pub use builds::is_lookup_only;
pub use changes::compare;
pub use context::{BuildKey, RequestContext};
pub use definition::{ActionDefinition, read_directory};
use index::InvocationIndex;
pub use input_search::MAX_SEARCHED_ACTIONS;
pub use memory_curve::MAX_SAMPLE_INTERVAL_MS;
pub use output::plain_text;
pub use pool_usage::PoolUsage;
pub use reports::Verdict;
pub use row::{Outcome, Row, RunSummary, State};
pub use search::Match;
use unsaved::Retention;

/// A scan releases the index's lock after this many rows, since async threads take that lock too.
const SCAN_BATCH_SIZE: usize = 512;

/// The contents of the `[builds]` table, which bounds the age and the total size of the records.
#[derive(Debug, Clone)]
pub struct InvocationsConfig {
    pub max_age: Duration,
    /// The default is a thirty-second of the store's size, up to 100 MiB.
    pub max_size: Option<ByteSize>,
}

impl Default for InvocationsConfig {
    fn default() -> Self {
        Self { max_age: Duration::from_hours(14 * 24), max_size: None }
    }
}

/// A handle to the records. Clones share them.
#[derive(Clone)]
pub struct Invocations {
    index: Arc<Mutex<InvocationIndex>>,
    store: Store,
    retention: Retention,
    /// This lock is held while records are read at start-up, and while they are written.
    store_lock: Arc<tokio::sync::Mutex<()>>,
}

impl Invocations {
    /// Adds look-ups in the action cache to the counts of the request's build.
    pub fn count_lookups(&self, context: &RequestContext, hits: u64, misses: u64) {
        if let Some(key) = BuildKey::of(context)
            && let Some(build) = self.index.lock().touch_build(key, context, clock::now_ms())
        {
            build.cache_hits += hits;
            build.cache_misses += misses;
        }
    }

    /// Turns a miss of the request's build into a hit. The build could get that result only by asking for the action to
    /// be executed, since another instance had made it. Like any hit, action `id` then has no record.
    pub fn count_shared_result(&self, id: Uuid, context: &RequestContext) {
        self.index.lock().discard(id, clock::now_ms());
        if let Some(key) = BuildKey::of(context)
            && let Some(build) = self.index.lock().touch_build(key, context, clock::now_ms())
        {
            build.cache_hits += 1;
            build.cache_misses = build.cache_misses.saturating_sub(1);
        }
    }

    /// Adds the record of a new action, and counts it in the request's build.
    pub fn add(&self, id: Uuid, record: v1::ActionRecord, context: &RequestContext) {
        self.index.lock().add(id, record, context, clock::now_ms());
    }

    /// Adds the record of an action that was running when the server stopped.
    pub fn resume(&self, id: Uuid, record: v1::ActionRecord) {
        self.index.lock().resume(id, record, clock::now_ms());
    }

    /// Counts action `id` in the request's build too, which has asked for an action that is in progress already.
    pub fn join(&self, id: Uuid, context: &RequestContext) {
        self.index.lock().join(id, context, clock::now_ms());
    }

    /// Applies `update` to the record of action `id`. Returns `None`, and changes nothing, unless the action is in
    /// progress.
    pub fn update<T>(&self, id: Uuid, update: impl FnOnce(&mut v1::ActionRecord) -> T) -> Option<T> {
        self.index.lock().update(id, update, clock::now_ms())
    }

    /// Adds a sample to the memory curve of the action's latest run, and raises that run's peak.
    pub fn record_memory(&self, id: Uuid, usage: Option<ByteSize>, peak: ByteSize) {
        let index = &mut *self.index.lock();
        let Some(run) = index.records.get_mut(&id).and_then(|record| record.runs.last_mut()) else { return };
        run.peak_bytes = run.peak_bytes.max(peak.0);
        if let Some(summary) = index.rows.get_mut(&id).and_then(|row| row.runs.last_mut()) {
            summary.peak_bytes = run.peak_bytes;
        }
        // A run that is still fetching its inputs, or has just ended, reports no usage.
        if let Some(usage) = usage.filter(|usage| *usage > ByteSize::ZERO || run.parked_at_ms > 0) {
            memory_curve::add(run, clock::now_ms().saturating_sub(run.started_at_ms), usage);
        }
    }

    /// Returns the record of action `id` if it is in memory, which it always is while the action is in progress.
    pub fn in_memory(&self, id: Uuid) -> Option<v1::ActionRecord> {
        self.index.lock().records.get(&id).cloned()
    }

    pub fn row(&self, id: Uuid) -> Option<Row> {
        self.index.lock().rows.get(&id).cloned()
    }

    /// Passes every row to `visit`, the latest first, on a blocking thread. It first waits until the stored rows have
    /// been loaded.
    pub async fn fold<S: Send + 'static>(
        &self,
        mut state: S,
        mut visit: impl FnMut(&mut S, &Row) + Send + 'static,
    ) -> Result<S, StoreError> {
        drop(self.store_lock.lock().await);
        let index = self.index.clone();
        let scan = move || {
            let mut end = Bound::Unbounded;
            loop {
                let index = index.lock();
                let rows = index.rows.range((Bound::Unbounded, end)).rev().take(SCAN_BATCH_SIZE);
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
        Ok(blocking(scan).await?)
    }
}

#[cfg(test)]
mod tests;
