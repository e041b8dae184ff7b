//! Which blobs and results exist, when each was last used, and eviction to keep them within the limit.

use std::{
    fs::File,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{SystemTime, UNIX_EPOCH},
};

use headroom_proto::{ByteSize, v1};
use parking_lot::Mutex;
use prost::Message;
use rocksdb::{Direction, IteratorMode, WriteBatch};

use super::{
    Result, StoreError,
    database::{Column, Database, Entry, Key, Totals},
    files::{Files, NewFile},
    layout,
    pins::Pins,
};

const MINUTE: u64 = 60_000_000;
/// A use is written down only if the last one is older than this, or than the current generation.
const USE_RESOLUTION: u64 = 10 * MINUTE;
/// A generation ends when this fraction of the limit has been written. It keeps the order of
/// eviction fine enough in a store that turns over within minutes.
const GENERATIONS: u64 = 64;
/// Bazel assumes that a blob lives this long after its last use.
const EXPECTED_LIFETIME: u64 = 180 * MINUTE;
/// What an entry's keys and values take beside its bytes, roughly.
const ENTRY_OVERHEAD: u64 = 192;
/// The most entries that one hold of the lock looks at for eviction.
const EVICTION_ROUND: usize = 4096;

pub enum Content {
    Inline(Vec<u8>),
    File(NewFile),
}

pub struct Index {
    pub files: Files,
    pub pins: Pins,
    pub database: Arc<Database>,
    limit: u64,
    generation_start: AtomicU64,
    /// Held across every change to entries.
    ledger: Mutex<Ledger>,
    _lock: File,
}

#[derive(Default)]
struct Ledger {
    totals: Totals,
    generation_bytes: u64,
    /// Nothing is left in the recency column before this key, other than tombstones.
    cursor: Vec<u8>,
    evicted: u64,
    evicted_early: u64,
    last_warning: u64,
}

/// Changes that are written together, or not at all.
struct Change<'a> {
    index: &'a Index,
    batch: WriteBatch,
    totals: Totals,
    dead_files: Vec<Vec<u8>>,
}

impl Index {
    /// `limit` is given the bytes in use.
    pub fn open(dir: &Path, lock: File, limit: impl FnOnce(ByteSize) -> ByteSize) -> Result<Self> {
        let database = Arc::new(Database::open(&dir.join(layout::DATABASE))?);
        let totals: Totals = database.message(Column::Totals, &[])?.unwrap_or_default();
        let index = Self {
            files: Files::open(dir.join(layout::BLOBS), database.clone())?,
            pins: Pins::default(),
            database,
            limit: limit(ByteSize(totals.bytes)).0,
            generation_start: AtomicU64::new(totals.clock),
            ledger: Mutex::new(Ledger { totals, ..Ledger::default() }),
            _lock: lock,
        };
        for key in index.files.recover()? {
            tracing::warn!("dropped a blob that had not reached the disk when the machine stopped");
            index.remove(&key, |_| true)?;
        }
        Ok(index)
    }

    /// Looks entries up, and records that they were used.
    pub fn use_entries(&self, keys: &[Key]) -> Result<Vec<Option<Entry>>> {
        self.pins.await_eviction();
        let column = self.database.column(Column::Entries);
        let values = self.database.0.batched_multi_get_cf(column, keys.iter().map(|key| &key.0), false);
        let decoded =
            values.into_iter().map(|value| Ok(value?.map(|value| Entry::decode(&*value)).transpose()?));
        let mut entries = decoded.collect::<Result<Vec<_>>>()?;

        let fresh_after = self.generation_start.load(Relaxed).max(now().saturating_sub(USE_RESOLUTION));
        let is_stale =
            |entry: &Option<Entry>| entry.as_ref().is_some_and(|entry| entry.last_use <= fresh_after);
        if entries.iter().any(is_stale) {
            let mut ledger = self.ledger.lock();
            let mut change = Change::new(self, &ledger);
            let mut touched = std::collections::HashSet::new();
            for (key, entry) in keys.iter().zip(&mut entries).filter(|(_, entry)| is_stale(entry)) {
                // It may have been evicted since the look above.
                *entry = self.database.entry(key)?;
                if let Some(entry) = entry.as_ref().filter(|_| touched.insert(key)) {
                    change.touch(key, entry);
                }
            }
            // A full disk must not turn hits into errors.
            if let Err(error) = change.write(&mut ledger) {
                tracing::debug!("cannot record the use of blobs: {error}");
            }
        }
        Ok(entries)
    }

    pub fn inline_data(&self, key: &Key) -> Result<Option<Vec<u8>>> {
        Ok(self.database.0.get_cf(self.database.column(Column::Data), &key.0)?)
    }

    /// Refuses a blob that could not be stored even alone.
    pub fn check_fits(&self, size: u64) -> Result<()> {
        if size.saturating_add(ENTRY_OVERHEAD) > self.limit {
            let (size, limit) = (ByteSize(size), ByteSize(self.limit));
            return Err(StoreError::Full(format!(
                "a blob of {size} does not fit the store, whose limit is {limit}. Raise the server's --max-size"
            )));
        }
        Ok(())
    }

    /// Adds or replaces the entry under `key`, evicting others as needed.
    pub fn insert(&self, key: &Key, content: Content) -> Result<()> {
        let (size, file) = match &content {
            Content::Inline(data) => (data.len() as u64, Vec::new()),
            Content::File(file) => (file.size(), file.id().to_vec()),
        };
        self.check_fits(size)?;
        let mut ledger = self.make_room(size + ENTRY_OVERHEAD, Some(key))?;
        let mut change = Change::new(self, &ledger);
        if let Some(old) = self.database.entry(key)? {
            change.delete(key, old);
        }
        change.add(key, Entry { size, last_use: 0, file });
        if let Content::Inline(data) = &content {
            change.batch.put_cf(self.database.column(Column::Data), &key.0, data);
        }
        let dead_files = change.write(&mut ledger)?;
        ledger.generation_bytes += size + ENTRY_OVERHEAD;
        if ledger.generation_bytes > self.limit / GENERATIONS {
            ledger.generation_bytes = 0;
            self.generation_start.store(ledger.totals.clock, Relaxed);
        }
        drop(ledger);
        if let Content::File(file) = content {
            self.files.keep(file);
        }
        self.files.bury(&dead_files)
    }

    /// Removes the entry under `key`, if there is one and `wanted` agrees.
    pub fn remove(&self, key: &Key, wanted: impl FnOnce(&Entry) -> bool) -> Result<bool> {
        let mut ledger = self.ledger.lock();
        let Some(entry) = self.database.entry(key)?.filter(wanted) else { return Ok(false) };
        let mut change = Change::new(self, &ledger);
        change.delete(key, entry);
        let dead_files = change.write(&mut ledger)?;
        drop(ledger);
        self.files.bury(&dead_files)?;
        Ok(true)
    }

    /// Evicts until the store is within its limit.
    pub fn shrink(&self) -> Result<()> {
        self.make_room(0, None).map(drop)
    }

    pub fn status(&self) -> v1::StoreStatus {
        let ledger = self.ledger.lock();
        v1::StoreStatus {
            used_bytes: ledger.totals.bytes,
            max_bytes: self.limit,
            entries: ledger.totals.entries,
            evicted: ledger.evicted,
            evicted_early: ledger.evicted_early,
        }
    }

    /// Returns the locked ledger once `cost` more bytes fit, counting those freed by replacing an entry.
    fn make_room(&self, cost: u64, replaced: Option<&Key>) -> Result<parking_lot::MutexGuard<'_, Ledger>> {
        let mut began = None;
        loop {
            let mut ledger = self.ledger.lock();
            let mut excess = (ledger.totals.bytes + cost).saturating_sub(self.limit);
            if excess > 0
                && let Some(old) = replaced.map(|key| self.database.entry(key)).transpose()?.flatten()
            {
                excess = excess.saturating_sub(old.size + ENTRY_OVERHEAD);
            }
            if excess == 0 {
                return Ok(ledger);
            }
            let began = *began.get_or_insert(ledger.totals.clock);
            let dead_files = self.evict(&mut ledger, excess, began)?;
            drop(ledger);
            self.files.bury(&dead_files)?;
        }
    }

    /// One round of eviction towards freeing `excess` bytes. Pinned entries count as just used, so
    /// to meet one that was used after `began` is to have been through the whole store.
    fn evict(&self, ledger: &mut Ledger, excess: u64, began: u64) -> Result<Vec<Vec<u8>>> {
        let _evicting = self.pins.begin_eviction();
        // Go a little further than is needed, so that most writes evict nothing.
        let goal = excess + (self.limit / 256).min(64 << 20);
        let mut change = Change::new(self, ledger);
        let start = IteratorMode::From(&ledger.cursor, Direction::Forward);
        let mut oldest = self.database.0.iterator_cf(self.database.column(Column::Recency), start);
        let (mut cursor, mut freed, mut early, mut youngest, mut exhausted) = (Vec::new(), 0, 0, 0, false);
        for _ in 0..EVICTION_ROUND {
            let Some((position, _)) = oldest.next().transpose()? else {
                exhausted = true;
                break;
            };
            let key = Key(position.get(8..).unwrap_or_default().into());
            match self.database.entry(&key)? {
                None => change.batch.delete_cf(self.database.column(Column::Recency), &position),
                Some(entry) if !self.pins.holds(&key) => {
                    freed += entry.size + ENTRY_OVERHEAD;
                    early += u64::from(entry.last_use + EXPECTED_LIFETIME > now());
                    youngest = entry.last_use;
                    change.delete(&key, entry);
                }
                Some(entry) if entry.last_use > began && freed == 0 => {
                    exhausted = true;
                    break;
                }
                Some(entry) => change.touch(&key, &entry),
            }
            cursor = position.into();
            if freed >= goal {
                break;
            }
        }
        if exhausted && freed < excess {
            return Err(StoreError::Full(format!(
                "the store is at its limit of {}, and what it holds is pinned as inputs of queued and running actions. \
                 Raise the server's --max-size, or build with fewer --jobs",
                ByteSize(self.limit)
            )));
        }
        let evicted = ledger.totals.entries.saturating_sub(change.totals.entries);
        let dead_files = change.write(ledger)?;
        ledger.cursor = cursor;
        ledger.evicted += evicted;
        ledger.evicted_early += early;
        if early > 0 && ledger.last_warning + 10 * MINUTE < now() {
            ledger.last_warning = now();
            tracing::warn!(
                "the store is evicting blobs used {} minutes ago, and Bazel counts on three hours. Raise --max-size above {}",
                now().saturating_sub(youngest) / MINUTE,
                ByteSize(self.limit)
            );
        }
        Ok(dead_files)
    }
}

impl<'a> Change<'a> {
    fn new(index: &'a Index, ledger: &Ledger) -> Self {
        Self { index, batch: WriteBatch::default(), totals: ledger.totals, dead_files: Vec::new() }
    }

    fn add(&mut self, key: &Key, entry: Entry) {
        self.totals.bytes += entry.size + ENTRY_OVERHEAD;
        self.totals.entries += 1;
        self.put_as_newest(key, entry);
    }

    fn touch(&mut self, key: &Key, entry: &Entry) {
        self.batch.delete_cf(self.index.database.column(Column::Recency), position(key, entry));
        self.put_as_newest(key, entry.clone());
    }

    fn delete(&mut self, key: &Key, entry: Entry) {
        let database = &self.index.database;
        self.totals.bytes = self.totals.bytes.saturating_sub(entry.size + ENTRY_OVERHEAD);
        self.totals.entries = self.totals.entries.saturating_sub(1);
        self.batch.delete_cf(database.column(Column::Entries), &key.0);
        self.batch.delete_cf(database.column(Column::Recency), position(key, &entry));
        if entry.file.is_empty() {
            self.batch.delete_cf(database.column(Column::Data), &key.0);
        } else {
            self.index.files.condemn(&entry.file, &mut self.batch);
            self.dead_files.push(entry.file);
        }
    }

    fn put_as_newest(&mut self, key: &Key, mut entry: Entry) {
        let database = &self.index.database;
        self.totals.clock = now().max(self.totals.clock + 1);
        entry.last_use = self.totals.clock;
        self.batch.put_cf(database.column(Column::Entries), &key.0, entry.encode_to_vec());
        self.batch.put_cf(database.column(Column::Recency), position(key, &entry), []);
    }

    /// Returns the files to bury once the ledger is unlocked.
    fn write(mut self, ledger: &mut Ledger) -> Result<Vec<Vec<u8>>> {
        let database = &self.index.database;
        self.batch.put_cf(database.column(Column::Totals), [], self.totals.encode_to_vec());
        database.0.write(self.batch)?;
        ledger.totals = self.totals;
        Ok(self.dead_files)
    }
}

/// An entry's key in the recency column.
fn position(key: &Key, entry: &Entry) -> Vec<u8> {
    [&entry.last_use.to_be_bytes(), &*key.0].concat()
}

fn now() -> u64 {
    let since = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    since.as_micros().try_into().unwrap_or(u64::MAX)
}
