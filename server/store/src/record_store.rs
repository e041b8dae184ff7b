//! Defines [`RecordStore`], the interface to the small records that the server keeps about the farm.

use async_trait::async_trait;
use strum::{IntoStaticStr, VariantArray};

use crate::error::Result;

/// The prefix of a suspended token's key. No release takes such a key for a token's hash.
pub const SUSPENDED_TOKEN_PREFIX: &[u8] = b"suspended token:";

/// A table of records. A shared store keeps the table's name, in lower case, with each record.
#[derive(Debug, Clone, Copy, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Table {
    /// The pools of workers.
    Pools,
    /// The memory and time that earlier actions took.
    History,
    /// The access tokens.
    Tokens,
    /// The running actions, which the next leader takes over.
    Journal,
    /// The records of what has happened on the farm, such as recent invocations. The first byte of a key says which kind
    /// of record it is, so a new kind needs no change to the database.
    Activity,
}

/// The changes of one write: each is a key with its new value, or with `None` to delete the record.
pub type Changes = Box<dyn Iterator<Item = (Vec<u8>, Option<Vec<u8>>)> + Send>;

/// A callback that is given a record's value, or `None` if the record does not exist.
pub type ValueVisitor = Box<dyn FnMut(Option<&[u8]>) -> Result<()> + Send>;

/// A callback that is given a record's key and value.
pub type RecordVisitor = Box<dyn FnMut(&[u8], &[u8]) -> Result<()> + Send>;

/// Tables of keys and values. Records are outside the size limit and are never evicted, so whoever writes a table must
/// bound it.
///
/// The trait exists so that the server keeps its state in the same way in RocksDB and in PostgreSQL, and so that the
/// leader's lease can hand out a store that is fenced. Its methods take callbacks and iterators, so that a back end
/// can decode and encode values on the thread that reads and writes them, without a copy.
///
/// # Contract
///
/// - Tables are separate, and keys are ordered as bytes.
/// - A write is visible to every call that starts after the write returns.
/// - A write is atomic, except that a large one to [`Table::History`] or [`Table::Activity`] may be split.
/// - A write to [`Table::Tokens`] outlasts a power loss. The last writes to other tables may be lost.
/// - Where several servers share the store, any of them may read, and may write [`Table::Tokens`]. Other writes need
///   the store of the current leader's lease, and otherwise fail with `StoreError::NotLeader` and change nothing.
/// - An error from a callback ends the call, which returns that error.
/// - No method blocks the calling thread.
///
/// The tests in `contract_tests` run against every implementation.
#[async_trait]
pub trait RecordStore: Send + Sync {
    /// Calls `visit` once for each of `keys`, in their order.
    async fn get(&self, table: Table, keys: Vec<Vec<u8>>, visit: ValueVisitor) -> Result<()>;

    /// Applies `changes`. If a key comes twice, the later change wins.
    async fn write(&self, table: Table, changes: Changes) -> Result<()>;

    /// Does a [`Self::get`] and then a [`Self::write`]. `changes` is not advanced until the last visit is over, so it
    /// may depend on what was read. The two steps are not one transaction.
    async fn update(
        &self,
        table: Table,
        keys: Vec<Vec<u8>>,
        visit: ValueVisitor,
        changes: Changes,
    ) -> Result<()> {
        self.get(table, keys, visit).await?;
        self.write(table, changes).await
    }

    /// Calls `visit` for every record whose key starts with `prefix`, in the order of the keys.
    async fn scan(&self, table: Table, prefix: Vec<u8>, visit: RecordVisitor) -> Result<()>;

    /// Returns a number that changes whenever another server may have changed `table`. Only [`Table::Tokens`] and
    /// [`Table::Pools`] have revisions.
    async fn revision(&self, table: Table) -> Result<i64>;

    /// Fails with `StoreError::NotLeader` unless this store may write every table.
    async fn check_fence(&self) -> Result<()>;

    /// Returns the farm's certificate authority. If there is none yet, `fresh` becomes it, durably.
    async fn get_or_insert_authority(&self, fresh: Vec<u8>) -> Result<Vec<u8>>;
}
