//! Removes single entries, and frees the disk space of entries that have been removed or evicted.

use super::{
    database::Entry,
    index::Index,
    transaction::{Garbage, Transaction},
};
use crate::{error::Result, key::Key};

impl Index {
    /// Removes the entry under `key`, if there is one and `predicate` accepts it. Returns whether it was removed.
    pub fn remove(&self, key: &Key, predicate: impl FnOnce(&Entry) -> bool) -> Result<bool> {
        let mut accounting = self.accounting.lock();
        let Some(entry) = self.database.entry(key)?.filter(predicate) else { return Ok(false) };
        let mut transaction = Transaction::new(self, &accounting);
        transaction.delete(key, entry)?;
        let garbage = transaction.commit(&mut accounting)?;
        drop(accounting);
        self.free_garbage(&garbage).map(|()| true)
    }

    /// Removes an entry whose bytes are lost or damaged, unless they are elsewhere by now. Returns whether it was
    /// removed.
    pub fn discard(&self, key: &Key, entry: &Entry) -> Result<bool> {
        let removed = self.remove(key, |current| current.has_same_bytes(entry))?;
        if removed {
            self.pins.release_retained();
            let name = key
                .digest(0)
                .map_or("a value or result".into(), |digest| format!("blob {}", digest.short(64)));
            tracing::warn!("dropped {name}, which is corrupt or has lost its file");
        }
        Ok(removed)
    }

    /// Frees the disk space that a transaction has left unused. The accounting must not be locked.
    pub fn free_garbage(&self, garbage: &Garbage) -> Result<()> {
        if garbage.has_pack_records {
            self.compact_packs();
        }
        self.files.unlink_deleted(&garbage.files)
    }
}
