//! Reads and writes records as protobuf messages. The messages are decoded and encoded inside the callbacks that the
//! back end runs.

use std::{io, iter, sync::Arc};

use parking_lot::Mutex;
use prost::Message;

use super::store::Store;
use crate::{
    error::Result,
    record_store::{Table, ValueVisitor},
};

/// A value that a callback works on, and that the caller takes once the back end has returned.
struct Slot<T>(Arc<Mutex<Option<T>>>);

impl Store {
    /// Returns the record under each of `keys`, or `None` where there is none.
    pub async fn records<T: Message + Default + 'static>(
        &self,
        table: Table,
        keys: Vec<Vec<u8>>,
    ) -> Result<Vec<Option<T>>> {
        let found = Slot::new(Some(Vec::with_capacity(keys.len())));
        self.records.get(table, keys, decode_into(found.share())).await?;
        found.take()
    }

    /// Writes records together. `None` deletes a record. Records are outside the size limit, so whoever writes a table
    /// must bound it.
    pub async fn put_records<T: Message + 'static>(
        &self,
        table: Table,
        records: Vec<(Vec<u8>, Option<T>)>,
    ) -> Result<()> {
        self.records.write(table, Box::new(records.into_iter().map(encode))).await
    }

    /// Reads the records under `keys`, and writes the records that `change` makes of them. Returns the second value
    /// that `change` gives. Two such calls must not overlap.
    pub async fn change_records<T: Message + Default + 'static, R: Send + 'static>(
        &self,
        table: Table,
        keys: Vec<Vec<u8>>,
        change: impl FnOnce(Vec<Option<T>>) -> (Vec<(Vec<u8>, Option<T>)>, R) + Send + 'static,
    ) -> Result<R> {
        let (found, outcome) = (Slot::new(Some(Vec::with_capacity(keys.len()))), Slot::new(None));
        let (visit, callback_outcome) = (decode_into(found.share()), outcome.share());
        let changes = iter::once_with(move || {
            let (records, outcome) = change(found.take().unwrap_or_default());
            *callback_outcome.0.lock() = Some(outcome);
            records
        });
        let changes = Box::new(changes.flatten().map(encode));
        self.records.update(table, keys, visit, changes).await?;
        outcome.take()
    }

    /// Calls `visit` with `state`, the key and the record, for every record whose key starts with `prefix`, in the
    /// order of the keys. Returns the final state.
    pub async fn fold_records<T: Message + Default, S: Send + 'static>(
        &self,
        table: Table,
        prefix: Vec<u8>,
        state: S,
        mut visit: impl FnMut(&mut S, &[u8], T) + Send + 'static,
    ) -> Result<S> {
        let state = Slot::new(Some(state));
        let callback_state = state.share();
        let visit = move |key: &[u8], value: &[u8]| {
            let record = T::decode(value)?;
            callback_state.update(|state| visit(state, key, record));
            Ok(())
        };
        self.records.scan(table, prefix, Box::new(visit)).await?;
        state.take()
    }

    /// Returns the farm's certificate authority. If the farm has none yet, `fresh` becomes it.
    pub async fn authority(&self, fresh: Vec<u8>) -> Result<Vec<u8>> {
        self.records.get_or_insert_authority(fresh).await
    }

    /// Fails if another server has become the leader since this handle's term began. The check always passes for an
    /// embedded store.
    pub async fn check_leadership(&self) -> Result<()> {
        self.records.check_fence().await
    }

    pub(crate) async fn revision(&self, table: Table) -> Result<i64> {
        self.records.revision(table).await
    }
}

impl<T> Slot<T> {
    fn new(value: Option<T>) -> Self {
        Self(Arc::new(Mutex::new(value)))
    }

    fn share(&self) -> Self {
        Self(self.0.clone())
    }

    fn update(&self, change: impl FnOnce(&mut T)) {
        if let Some(value) = self.0.lock().as_mut() {
            change(value);
        }
    }

    fn take(self) -> Result<T> {
        self.0.lock().take().ok_or_else(|| io::Error::other("a callback on records was not run").into())
    }
}

fn decode_into<T: Message + Default + 'static>(found: Slot<Vec<Option<T>>>) -> ValueVisitor {
    Box::new(move |value| {
        let record = value.map(T::decode).transpose()?;
        found.update(|found| found.push(record));
        Ok(())
    })
}

fn encode<T: Message>((key, record): (Vec<u8>, Option<T>)) -> (Vec<u8>, Option<Vec<u8>>) {
    (key, record.map(|record| record.encode_to_vec()))
}
