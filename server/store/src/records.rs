//! Small records that the server keeps about the farm. They are outside the size limit, and
//! whoever writes a table bounds it.

use futures::FutureExt;
use headroom_support::try_blocking;
use prost::Message;
use rocksdb::{Direction, IteratorMode, WriteBatch};

use super::{Result, Store, database::Column, index::Index};

/// The key of a suspended token begins with this. No release takes such a key for a token's hash.
pub const SUSPENDED: &[u8] = b"suspended token:";

#[derive(Debug, Clone, Copy)]
pub enum Table {
    Pools,
    History,
    Tokens,
    Journal,
    Activity,
}

impl Table {
    pub(super) const ALL: [Self; 5] =
        [Self::Pools, Self::History, Self::Tokens, Self::Journal, Self::Activity];

    /// As a shared store has it.
    pub(super) fn name(self) -> &'static str {
        ["pools", "history", "tokens", "journal", "activity"][self as usize]
    }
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
        if let Some(shared) = &self.shared {
            let found = shared.records(table, &keys).boxed().await?.into_iter();
            return Ok(found
                .map(|value| value.map(|value| T::decode(&*value)).transpose())
                .collect::<Result<_, _>>()?);
        }
        self.run(move |index| get(index, table, &keys)).await
    }

    /// Writes records together. `None` deletes one.
    pub async fn put_records<T: Message + 'static>(
        &self,
        table: Table,
        records: Vec<(Vec<u8>, Option<T>)>,
    ) -> Result<()> {
        if let Some(shared) = &self.shared {
            let encoded =
                records.into_iter().map(|(key, record)| (key, record.map(|record| record.encode_to_vec())));
            return shared.put_records(self.epoch, table, encoded.collect()).boxed().await;
        }
        self.run(move |index| put(index, table, records)).await
    }

    /// Reads the records under `keys`, and writes those that `change` makes of them. Two such calls must not overlap.
    pub async fn change_records<T: Message + Default + 'static, R: Send + 'static>(
        &self,
        table: Table,
        keys: Vec<Vec<u8>>,
        change: impl FnOnce(Vec<Option<T>>) -> (Vec<(Vec<u8>, Option<T>)>, R) + Send + 'static,
    ) -> Result<R> {
        if self.shared.is_some() {
            let (records, outcome) = change(self.records(table, keys).await?);
            return self.put_records(table, records).await.map(|()| outcome);
        }
        self.run(move |index| {
            let (records, outcome) = change(get(index, table, &keys)?);
            put(index, table, records).map(|()| outcome)
        })
        .await
    }

    /// For tokens and pools in a shared store: a number that changes whenever another server may have changed them.
    pub(super) async fn revision(&self, table: Table) -> Result<i64> {
        match &self.shared {
            Some(shared) => shared.revision(table).boxed().await,
            None => Ok(0),
        }
    }

    /// Fails if another server has become the scheduler since this handle's term began.
    pub async fn check_leadership(&self) -> Result<()> {
        match &self.shared {
            Some(shared) => shared.put_records(self.epoch, Table::Journal, [].into()).boxed().await,
            None => Ok(()),
        }
    }

    /// Passes every record whose key starts with `prefix`, and that key, through `visit`.
    pub async fn fold_records<T: Message + Default, S: Send + 'static>(
        &self,
        table: Table,
        prefix: Vec<u8>,
        mut state: S,
        mut visit: impl FnMut(&mut S, &[u8], T) + Send + 'static,
    ) -> Result<S> {
        if let Some(shared) = &self.shared {
            let mut from = prefix.clone();
            loop {
                let page = shared.page_of_records(table, &prefix, &from).boxed().await?;
                let Some((last, _)) = page.last() else { return Ok(state) };
                from = [last.as_slice(), &[0]].concat();
                let read = try_blocking(move || {
                    for (key, value) in page {
                        visit(&mut state, &key, T::decode(&*value)?);
                    }
                    Ok::<_, crate::StoreError>((state, visit))
                });
                (state, visit) = read.await?;
            }
        }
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
