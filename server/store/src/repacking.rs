//! Giving back the room of dead records in packs, and checking the newest records after a crash.

use headroom_support::clock;
use rocksdb::{Direction, IteratorMode};

use super::{
    Result,
    change::Change,
    database::{Column, Entry, Key},
    index::Index,
    packs::Record,
};

/// Live records are moved only once packs waste this fraction of the limit. Eviction goes by age, as
/// packs do, so most die whole before that.
const WASTE_PARTS: u64 = 16;
/// The most records, and about the most bytes, that are moved under one hold of the ledger.
const MOVED_AT_ONCE: (usize, usize) = (4096, 4 << 20);

impl Index {
    /// Removes the packs that are worth it. A failure leaves them for next time.
    pub fn repack(&self) {
        let _turn = self.repacking.lock();
        let condemn = || {
            let _ledger = self.ledger.lock();
            self.packs.condemn(self.bounds.limit / WASTE_PARTS)
        };
        while let Some((pack, has_live)) = condemn() {
            let moved = if has_live { self.move_out_of(pack) } else { Ok(()) };
            let removed = moved.and_then(|()| {
                // Its records may have been replaced by newer ones.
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
            let Some(spot) = entry.spot.filter(|spot| spot.pack == pack) else { return Ok(None) };
            // What cannot be read fails its checksum below.
            let data = self.packs.read(&key, spot, entry.size)?.unwrap_or_default();
            Ok(Some(Record { key, offset: spot.offset, data }))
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
            if group.len() >= MOVED_AT_ONCE.0 || bytes >= MOVED_AT_ONCE.1 {
                self.move_group(pack, &std::mem::take(&mut group))?;
                bytes = 0;
            }
        }
        if group.is_empty() { Ok(()) } else { self.move_group(pack, &group) }
    }

    /// The copies are synced before any entry refers to them, since start-up checks only the newest entries.
    fn move_group(&self, pack: u64, records: &[Record]) -> Result<()> {
        let spots = self.packs.append(
            records.iter().map(|record| (&record.key, record.data.as_slice())),
            clock::now_micros(),
        )?;
        self.packs.sync(&self.database)?;
        let mut ledger = self.ledger.lock();
        let mut change = Change::new(self, &ledger);
        for (record, spot) in records.iter().zip(spots) {
            match self.entry_of(pack, record)? {
                Some(entry) if entry.spot.is_some_and(|old| old.checksum == spot.checksum) => {
                    change.relocate(&record.key, entry, spot);
                }
                Some(entry) => change.delete(&record.key, entry)?,
                None => {}
            }
        }
        change.write(&mut ledger).map(drop)
    }

    /// The one that refers to `record`, if any still does.
    fn entry_of(&self, pack: u64, record: &Record) -> Result<Option<Entry>> {
        let is_its =
            |entry: &Entry| entry.spot.is_some_and(|spot| (spot.pack, spot.offset) == (pack, record.offset));
        Ok(self.database.entry(&record.key)?.filter(is_its))
    }

    /// The keys of entries whose records a power loss has taken. Only the last moments are looked at.
    pub fn torn_records(&self) -> Result<Vec<Key>> {
        let Some(start) = self.packs.doubtful_after.map(|clock| (clock + 1).to_be_bytes()) else {
            return Ok(Vec::new());
        };
        let newest = IteratorMode::From(&start, Direction::Forward);
        let mut torn = Vec::new();
        for item in self.database.0.iterator_cf(self.database.column(Column::Recency), newest) {
            let key = Key(item?.0.get(start.len()..).unwrap_or_default().into());
            if let Some(entry) = self.database.entry(&key)?
                && let Some(spot) = entry.spot
                && self.packs.read(&key, spot, entry.size)?.is_none()
            {
                torn.push(key);
            }
        }
        Ok(torn)
    }
}
