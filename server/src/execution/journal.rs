//! Stores the leases that workers hold, so that a restarted server or a new leader can take up their runs.

use std::{collections::HashSet, ops::ControlFlow, time::Duration};

use backon::{ConstantBuilder, Retryable};
use headroom_proto::{reapi, v1, wire};
use headroom_scheduler::{RunningLease, estimator::Signature};
use headroom_store::{Store, StoreError, Table};
use headroom_support::clock;
use uuid::Uuid;

use super::action::Action;

/// The leader resigns if one write of the journal takes this long. The limit matters only if the database still renews
/// the leader's lease but takes no records. If the database is wholly down, the leader's lease runs out sooner.
const MAX_OUTAGE: Duration = Duration::from_secs(30);

/// One running action, stored under the UUID of its operation. This message is part of data format 1. It holds all that
/// is needed to handle the worker's report, so that start-up reads no blob.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Record {
    /// This is the lease as the worker got it.
    #[prost(message, required, tag = "1")]
    pub lease: v1::Lease,
    #[prost(bytes = "vec", tag = "2")]
    pub worker: Vec<u8>,
    #[prost(message, optional, tag = "3")]
    pub action: Option<reapi::Digest>,
    #[prost(bool, tag = "4")]
    pub do_not_cache: bool,
    #[prost(message, repeated, tag = "5")]
    pub properties: Vec<reapi::platform::Property>,
    #[prost(string, tag = "6")]
    pub user: String,
    #[prost(int32, tag = "7")]
    pub priority: i32,
    /// The times are in milliseconds since 1970.
    #[prost(uint64, tag = "8")]
    pub queued_ms: u64,
    #[prost(uint64, tag = "9")]
    pub started_ms: u64,
    #[prost(uint64, tag = "10")]
    pub reserved: u64,
    /// This field and the next five are the action's signature.
    #[prost(string, tag = "11")]
    pub pool: String,
    #[prost(string, tag = "12")]
    pub label: String,
    #[prost(string, tag = "13")]
    pub output: String,
    #[prost(fixed64, tag = "14")]
    pub flags: u64,
    #[prost(string, tag = "15")]
    pub target: String,
    #[prost(string, tag = "16")]
    pub tool: String,
    /// This is what the pages show of the action. Its last run is this one.
    #[prost(message, required, tag = "17")]
    pub timeline: v1::ActionRecord,
    /// This is the source in the action's signature.
    #[prost(string, tag = "18")]
    pub source: String,
}

impl Record {
    pub fn new(action: &Action, lease: v1::Lease, run: &RunningLease, timeline: v1::ActionRecord) -> Self {
        let Signature { pool, label, output, source, flags, target, tool, .. } = action.signature.clone();
        Self {
            lease,
            worker: run.worker.0.to_be_bytes().into(),
            action: Some(action.digest.to_wire()),
            do_not_cache: action.do_not_cache,
            properties: action.properties.clone(),
            user: action.context.user.to_string(),
            priority: action.priority,
            queued_ms: wire::millis(clock::since_epoch(action.queued_at)),
            started_ms: wire::millis(run.started.0),
            reserved: run.reserved.0,
            pool: pool.to_string(),
            label: label.to_string(),
            output,
            flags,
            target,
            tool,
            timeline,
            source,
        }
    }
}

/// The driver's writer of the journal. It gathers changes, and writes them together and in order.
pub struct Journal {
    store: Store,
    /// The operations with these ids have a record, in the store or in `unwritten`.
    recorded: HashSet<Uuid>,
    /// `None` deletes a record.
    unwritten: Vec<(Vec<u8>, Option<Record>)>,
}

impl Journal {
    pub fn new(store: Store) -> Self {
        Self { store, recorded: HashSet::new(), unwritten: Vec::new() }
    }

    /// Takes charge of a record that an earlier leader wrote.
    pub fn adopt(&mut self, operation: Uuid) {
        self.recorded.insert(operation);
    }

    pub fn insert(&mut self, operation: Uuid, record: Record) {
        self.recorded.insert(operation);
        self.unwritten.push((operation.into(), Some(record)));
    }

    /// Deletes an operation's record, if it has one.
    pub fn remove(&mut self, operation: Uuid) {
        if self.recorded.remove(&operation) {
            self.unwritten.push((operation.into(), None));
        }
    }

    /// Writes the changes. Breaks if this server must stop being the leader, so that nothing more reaches a worker:
    /// either another server has taken over, or a shared store has refused the write for [`MAX_OUTAGE`].
    pub async fn flush(&mut self) -> ControlFlow<()> {
        if self.unwritten.is_empty() {
            return ControlFlow::Continue(());
        }
        let write = write_with_retry(&self.store, Table::Journal, std::mem::take(&mut self.unwritten));
        let outcome = if self.store.is_shared() {
            tokio::time::timeout(MAX_OUTAGE, write).await
        } else {
            Ok(write.await)
        };
        match outcome {
            Err(_) => {
                let outage = humantime::format_duration(MAX_OUTAGE);
                tracing::warn!(
                    "the database has refused the journal for {outage}, so this server resigns as the scheduler"
                );
                return ControlFlow::Break(());
            }
            Ok(Err(StoreError::NotLeader)) => return ControlFlow::Break(()),
            Ok(Err(error)) => {
                tracing::warn!(
                    "cannot write the journal, so a restart would run some actions again: {error}"
                );
            }
            Ok(Ok(())) => {}
        }
        ControlFlow::Continue(())
    }
}

/// Writes `records`, and tries again for as long as a shared store is unavailable.
pub async fn write_with_retry<T: prost::Message + Clone + 'static>(
    store: &Store,
    table: Table,
    records: Vec<(Vec<u8>, Option<T>)>,
) -> Result<(), StoreError> {
    // An embedded store is never unavailable, so its records need no copy.
    if !store.is_shared() {
        return store.put_records(table, records).await;
    }
    let pauses =
        ConstantBuilder::new().with_delay(Duration::from_millis(130)).with_jitter().without_max_times();
    let write = move || store.put_records(table, records.clone());
    write.retry(pauses).when(|error| matches!(error, StoreError::Unavailable(_))).await
}
