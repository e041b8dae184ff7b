//! Compacts packs, to free the space of records that no entry refers to.

use headroom_support::clock;

use super::{database::Entry, index::Index, packs::Record, transaction::Transaction};
use crate::{error::Result, key::Key};

/// Live records are moved only once the garbage in packs exceeds the limit divided by this. Eviction goes by age, as
/// packs do, so most packs become wholly garbage before that.
const GARBAGE_DIVISOR: u64 = 16;
/// The most records that are moved under one hold of the accounting lock.
const MOVE_BATCH_SIZE: usize = 4096;
/// Roughly the most bytes that are moved under one hold of the accounting lock.
const MOVE_BATCH_BYTES: usize = 4 << 20;

impl Index {
    /// Removes the packs that are worth removing, after moving their live records. A failure leaves them for next
    /// time.
    pub fn compact_packs(&self) {
        let _compacting = self.compaction_lock.lock();
        let choose_pack = || {
            let _accounting = self.accounting.lock();
            self.packs.choose_for_compaction(self.limits.total / GARBAGE_DIVISOR)
        };
        while let Some((pack, has_live)) = choose_pack() {
            let moved = if has_live { self.move_out_of(pack) } else { Ok(()) };
            let removed = moved.and_then(|()| {
                // The pack's records may have been replaced by newer ones, which must be synced first.
                self.packs.sync(&self.database)?;
                self.database.0.flush_wal(true)?;
                self.packs.remove(pack, &self.database)
            });
            if let Err(error) = removed {
                tracing::debug!("cannot free a pack: {error}");
                return;
            }
        }
    }

    fn move_out_of(&self, pack: u64) -> Result<()> {
        self.move_all(pack, self.packs.records(pack).into_iter().flatten().map(Ok))?;
        if self.packs.live_bytes(pack) == 0 {
            return Ok(());
        }
        tracing::warn!(
            "pack {pack:016x} is damaged, so the whole index is searched for what it held. Check the disk"
        );
        let record = |item: Result<(Key, Entry)>| {
            let (key, entry) = item?;
            let Some(location) = entry.location.filter(|location| location.pack == pack) else {
                return Ok(None);
            };
            // A record that cannot be read fails its checksum in `move_group`.
            let data = self.packs.read(&key, location, entry.size)?.unwrap_or_default();
            Ok(Some(Record { key, offset: location.offset, data }))
        };
        self.move_all(pack, self.database.entries(&[]).filter_map(|item| record(item).transpose()))
    }

    fn move_all(&self, pack: u64, records: impl Iterator<Item = Result<Record>>) -> Result<()> {
        let (mut group, mut bytes) = (Vec::new(), 0);
        for record in records {
            let record = record?;
            if self.entry_of(pack, &record)?.is_some() {
                bytes += record.data.len();
                group.push(record);
            }
            if group.len() >= MOVE_BATCH_SIZE || bytes >= MOVE_BATCH_BYTES {
                self.move_group(pack, &std::mem::take(&mut group))?;
                bytes = 0;
            }
        }
        if group.is_empty() { Ok(()) } else { self.move_group(pack, &group) }
    }

    /// Moves records to the active pack. The copies are synced before any entry refers to them, since start-up checks
    /// only the newest entries.
    fn move_group(&self, pack: u64, records: &[Record]) -> Result<()> {
        let locations = self.packs.append(
            records.iter().map(|record| (&record.key, record.data.as_slice())),
            clock::now_micros(),
        )?;
        self.packs.sync(&self.database)?;
        let mut accounting = self.accounting.lock();
        let mut transaction = Transaction::new(self, &accounting);
        for (record, location) in records.iter().zip(locations) {
            match self.entry_of(pack, record)? {
                Some(entry) if entry.location.is_some_and(|old| old.checksum == location.checksum) => {
                    transaction.relocate(&record.key, entry, location);
                }
                Some(entry) => transaction.delete(&record.key, entry)?,
                None => {}
            }
        }
        transaction.commit(&mut accounting).map(drop)
    }

    /// Returns the entry that refers to `record`, if one still does.
    fn entry_of(&self, pack: u64, record: &Record) -> Result<Option<Entry>> {
        let refers_to_record = |entry: &Entry| {
            entry.location.is_some_and(|location| (location.pack, location.offset) == (pack, record.offset))
        };
        Ok(self.database.entry(&record.key)?.filter(refers_to_record))
    }
}
