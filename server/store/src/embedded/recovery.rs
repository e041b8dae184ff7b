//! Opens the index, and drops the entries that a crash or a power loss has left without their bytes.

use std::{fs::File, path::Path};

use rocksdb::{Direction, IteratorMode};

use super::{
    database::Column,
    index::{EmbeddedConfig, Index},
};
use crate::{error::Result, key::Key};

impl Index {
    pub fn open(dir: &Path, lock: File, config: EmbeddedConfig) -> Result<Self> {
        let index = Self::load(dir, lock, config)?;
        for key in index.torn_records()?.into_iter().chain(index.files.recover()?) {
            tracing::warn!("dropped a blob that had not been written whole");
            index.remove(&key, |_| true)?;
        }
        Ok(index)
    }

    /// Returns the keys of the entries whose records a power loss has taken. Only entries that were used after the
    /// last sync are checked.
    fn torn_records(&self) -> Result<Vec<Key>> {
        let Some(start) = self.packs.unsynced_after.map(|clock| (clock + 1).to_be_bytes()) else {
            return Ok(Vec::new());
        };
        let newest = IteratorMode::From(&start, Direction::Forward);
        let mut torn = Vec::new();
        for item in self.database.0.iterator_cf(self.database.column(Column::Recency), newest) {
            let key = Key(item?.0.get(start.len()..).unwrap_or_default().into());
            if let Some(entry) = self.database.entry(&key)?
                && let Some(location) = entry.location
                && self.packs.read(&key, location, entry.size)?.is_none()
            {
                torn.push(key);
            }
        }
        Ok(torn)
    }
}
