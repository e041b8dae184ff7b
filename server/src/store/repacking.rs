//! Giving back the room of dead records in packs, and checking the newest records after a crash.

use rocksdb::{Direction, IteratorMode};

use super::{
    Result,
    change::Change,
    database::{Column, Key},
    index::{Index, now},
    packs::Record,
};

/// Live records are moved only once packs waste this fraction of the limit. Eviction goes by age, as
/// packs do, so most die whole before that.
pub const WASTE_PARTS: u64 = 16;
/// The most records, and about the most bytes, that are moved under one hold of the ledger.
const MOVED_AT_ONCE: (usize, usize) = (512, 1 << 20);

impl Index {
    /// Removes the packs that are worth it. A failure leaves them for next time.
    pub fn repack(&self) {
        let _turn = self.repacking.lock();
        let condemn = || {
            let _ledger = self.ledger.lock();
            self.packs.condemn(self.limit / WASTE_PARTS)
        };
        while let Some((pack, has_live)) = condemn() {
            let moved = if has_live { self.move_out_of(pack) } else { Ok(()) };
            let removed = moved.and_then(|()| {
                self.database.0.flush_wal(true)?;
                self.packs.remove(pack, &self.database)
            });
            if let Err(error) = removed {
                tracing::debug!("cannot free a pack: {error}");
                return;
            }
        }
    }

    /// An entry whose record is damaged stays behind, and is dropped when it is next read.
    fn move_out_of(&self, pack: u64) -> Result<()> {
        let mut records = match self.packs.records(pack) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(()),
            records => records?.peekable(),
        };
        while records.peek().is_some() {
            let (mut group, mut bytes) = (Vec::new(), 0);
            while let Some(record) =
                records.next_if(|_| group.len() < MOVED_AT_ONCE.0 && bytes < MOVED_AT_ONCE.1)
            {
                let record = record?;
                bytes += record.data.len();
                group.push(record);
            }
            self.move_live(pack, group)?;
        }
        self.packs.sync(&self.database)
    }

    fn move_live(&self, pack: u64, records: Vec<Record>) -> Result<()> {
        let mut ledger = self.ledger.lock();
        let mut live = Vec::new();
        for record in records {
            let entry = self.database.entry(&record.key)?;
            let entry = entry.filter(|entry| {
                entry.spot.is_some_and(|spot| (spot.pack, spot.offset) == (pack, record.offset))
            });
            live.extend(entry.map(|entry| (record, entry)));
        }
        if live.is_empty() {
            return Ok(());
        }
        let spots =
            self.packs.append(live.iter().map(|(record, _)| (&record.key, record.data.as_slice())), now())?;
        let mut change = Change::new(self, &ledger);
        for ((record, entry), spot) in live.into_iter().zip(spots) {
            if entry.spot.is_some_and(|old| old.checksum == spot.checksum) {
                change.relocate(&record.key, entry, spot);
            } else {
                change.delete(&record.key, entry)?;
            }
        }
        change.write(&mut ledger).map(drop)
    }

    /// The keys of entries whose records a power loss has taken. Only the last moments are looked at.
    pub fn torn_records(&self) -> Result<Vec<Key>> {
        let start = (self.packs.synced_until() + 1).to_be_bytes();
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
