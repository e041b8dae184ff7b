//! Implements [`RecordStore`] on RocksDB, with a column family for each table. One server has the store to itself, so
//! there is no fence.

use async_trait::async_trait;
use rocksdb::{Direction, IteratorMode, WriteBatch};

use super::{authority, database::Database, store::EmbeddedStore};
use crate::{
    error::Result,
    record_store::{Changes, RecordStore, RecordVisitor, Table, ValueVisitor},
};

#[async_trait]
impl RecordStore for EmbeddedStore {
    async fn get(&self, table: Table, keys: Vec<Vec<u8>>, visit: ValueVisitor) -> Result<()> {
        self.run(move |index| get(&index.database, table, &keys, visit)).await
    }

    async fn write(&self, table: Table, changes: Changes) -> Result<()> {
        self.run(move |index| write(&index.database, table, changes)).await
    }

    async fn update(
        &self,
        table: Table,
        keys: Vec<Vec<u8>>,
        visit: ValueVisitor,
        changes: Changes,
    ) -> Result<()> {
        self.run(move |index| {
            get(&index.database, table, &keys, visit)?;
            write(&index.database, table, changes)
        })
        .await
    }

    async fn scan(&self, table: Table, prefix: Vec<u8>, mut visit: RecordVisitor) -> Result<()> {
        self.run(move |index| {
            let start = IteratorMode::From(&prefix, Direction::Forward);
            for item in index.database.0.iterator_cf(index.database.column(table.into()), start) {
                let (key, value) = item?;
                if !key.starts_with(&prefix) {
                    break;
                }
                visit(&key, &value)?;
            }
            Ok(())
        })
        .await
    }

    async fn revision(&self, _: Table) -> Result<i64> {
        Ok(0)
    }

    async fn check_fence(&self) -> Result<()> {
        Ok(())
    }

    async fn get_or_insert_authority(&self, fresh: Vec<u8>) -> Result<Vec<u8>> {
        self.run(move |index| match authority::read(index.dir())? {
            Some(stored) => Ok(stored),
            None => Ok(authority::write(index.dir(), &fresh).map(|()| fresh)?),
        })
        .await
    }
}

fn get(database: &Database, table: Table, keys: &[Vec<u8>], mut visit: ValueVisitor) -> Result<()> {
    let column = database.column(table.into());
    keys.iter().try_for_each(|key| visit(database.0.get_pinned_cf(column, key)?.as_deref()))
}

fn write(database: &Database, table: Table, changes: Changes) -> Result<()> {
    let column = database.column(table.into());
    let mut batch = WriteBatch::default();
    for (key, value) in changes {
        match value {
            Some(value) => batch.put_cf(column, key, value),
            None => batch.delete_cf(column, key),
        }
    }
    database.0.write(batch)?;
    // A revoked token must not come back after a power loss.
    if let Table::Tokens = table {
        database.0.flush_wal(true)?;
    }
    Ok(())
}
