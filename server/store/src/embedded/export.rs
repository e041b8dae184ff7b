//! Reads a whole embedded store in pages, for a migration, and retires its directory afterwards.

use std::{
    io,
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use prost::Message;

use super::{
    authority, backup,
    database::{Column, Entry},
    layout,
    store::EmbeddedStore,
};
use crate::{error::Result, key::Key, reader::Reader, record_store::Table};

/// An entry that has been opened for copying.
pub struct ExportedEntry {
    pub key: Key,
    pub size: u64,
    pub last_use: Option<SystemTime>,
    /// The entry's bytes, or `None` if they are lost or damaged.
    pub bytes: Option<Reader>,
}

impl EmbeddedStore {
    /// Returns whether `dir` holds the database of an embedded store.
    pub async fn exists(dir: &Path) -> io::Result<bool> {
        tokio::fs::try_exists(dir.join(layout::DATABASE)).await
    }

    /// Opens and verifies at most `max` entries, from the key `from` on. This does not count as a use.
    pub async fn export_entries(&self, from: Vec<u8>, max: usize) -> Result<Vec<ExportedEntry>> {
        self.run(move |index| {
            let export = |(key, entry): (Vec<u8>, Vec<u8>)| {
                let (key, entry) = (Key(key.into()), Entry::decode(&*entry)?);
                let last_use = UNIX_EPOCH.checked_add(Duration::from_micros(entry.last_use));
                Ok(ExportedEntry {
                    bytes: index.open_verified(&key, &entry)?,
                    key,
                    size: entry.size,
                    last_use,
                })
            };
            index.database.page(Column::Entries, &from, max)?.into_iter().map(export).collect()
        })
        .await
    }

    /// Returns at most `max` records of `table`, from the key `from` on.
    pub async fn export_records(
        &self,
        table: Table,
        from: Vec<u8>,
        max: usize,
    ) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        self.run(move |index| index.database.page(table.into(), &from, max)).await
    }

    pub async fn export_authority(&self) -> Result<Option<Vec<u8>>> {
        self.run(|index| Ok(authority::read(index.dir())?)).await
    }

    /// Marks the directory as the cache of a shared store, and suspends its tokens. Someone may go back to the
    /// directory after tokens have been revoked in the shared store.
    pub async fn retire(&self) -> Result<()> {
        self.run(|index| {
            layout::mark_as_cache(index.dir())?;
            backup::suspend_tokens(&index.database)
        })
        .await
    }
}
