//! Small records that the server keeps about the farm. They are outside the size limit, and
//! whoever writes a table bounds it.

use prost::Message;
use rocksdb::{Direction, IteratorMode, WriteBatch};

use super::{Result, Store, database::Column, index::Index};

#[derive(Debug, Clone, Copy)]
pub enum Table {
    Pools,
    History,
    Tokens,
    Journal,
    Activity,
}

impl From<Table> for Column {
    fn from(table: Table) -> Self {
        match table {
            Table::Pools => Self::Pools,
            Table::History => Self::History,
            Table::Tokens => Self::Tokens,
            Table::Journal => Self::Journal,
            Table::Activity => Self::Activity,
        }
    }
}

impl Store {
    pub async fn records<T: Message + Default + 'static>(
        &self,
        table: Table,
        keys: Vec<Vec<u8>>,
    ) -> Result<Vec<Option<T>>> {
        self.run(move |index| get(index, table, &keys)).await
    }

    /// Writes records together. `None` deletes one.
    pub async fn put_records<T: Message + 'static>(
        &self,
        table: Table,
        records: Vec<(Vec<u8>, Option<T>)>,
    ) -> Result<()> {
        self.run(move |index| put(index, table, records)).await
    }

    /// Reads the records under `keys`, and writes those that `change` makes of them. Two such calls must not overlap.
    pub async fn change_records<T: Message + Default + 'static, R: Send + 'static>(
        &self,
        table: Table,
        keys: Vec<Vec<u8>>,
        change: impl FnOnce(Vec<Option<T>>) -> (Vec<(Vec<u8>, Option<T>)>, R) + Send + 'static,
    ) -> Result<R> {
        self.run(move |index| {
            let (records, outcome) = change(get(index, table, &keys)?);
            put(index, table, records).map(|()| outcome)
        })
        .await
    }

    /// Passes every record whose key starts with `prefix`, and that key, through `visit`.
    pub async fn fold_records<T: Message + Default, S: Send + 'static>(
        &self,
        table: Table,
        prefix: Vec<u8>,
        mut state: S,
        mut visit: impl FnMut(&mut S, &[u8], T) + Send + 'static,
    ) -> Result<S> {
        self.run(move |index| {
            let start = IteratorMode::From(&prefix, Direction::Forward);
            for item in index.database.0.iterator_cf(index.database.column(table.into()), start) {
                let (key, value) = item?;
                if !key.starts_with(&prefix) {
                    break;
                }
                visit(&mut state, &key, T::decode(&*value)?);
            }
            Ok(state)
        })
        .await
    }
}

fn get<T: Message + Default>(index: &Index, table: Table, keys: &[Vec<u8>]) -> Result<Vec<Option<T>>> {
    keys.iter().map(|key| index.database.message(table.into(), key)).collect()
}

fn put<T: Message>(index: &Index, table: Table, records: Vec<(Vec<u8>, Option<T>)>) -> Result<()> {
    let column = index.database.column(table.into());
    let mut batch = WriteBatch::default();
    for (key, record) in records {
        match record {
            Some(record) => batch.put_cf(column, key, record.encode_to_vec()),
            None => batch.delete_cf(column, key),
        }
    }
    index.database.0.write(batch)?;
    // A revoked token must not come back with the power.
    if let Table::Tokens = table {
        index.database.0.flush_wal(true)?;
    }
    Ok(())
}
