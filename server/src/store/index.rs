//! Which blobs, results and values exist, and when each was last used.

use std::{
    fs::File,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{SystemTime, UNIX_EPOCH},
};

use headroom_proto::{ByteSize, startup::dirs, v1};
use parking_lot::Mutex;
use prost::Message;

use super::{
    Result, StoreConfig,
    change::Change,
    database::{Column, Database, Entry, Key, Share, Totals},
    files::{Files, NewFile},
    layout,
    pins::Pins,
    room::Arriving,
};
use crate::pattern::InstancePattern;

pub const MINUTE: u64 = 60_000_000;
/// A use is written down only if the last one is older than this, or than the current generation.
const USE_RESOLUTION: u64 = 10 * MINUTE;
/// A generation ends when this fraction of the limit has been written. It keeps the order of
/// eviction fine enough in a store that turns over within minutes.
const GENERATIONS: u64 = 64;
/// A smaller store is mostly the database's fixed cost, which evicting would not lessen.
const LEAST_WITH_SLACK: ByteSize = ByteSize::mib(16);

pub enum Content {
    Inline(Vec<u8>),
    File(NewFile),
}

pub struct Index {
    pub files: Files,
    pub pins: Pins,
    pub database: Arc<Database>,
    pub limit: u64,
    pub quotas: Vec<(InstancePattern, ByteSize)>,
    pub arriving: Arriving,
    generation_start: AtomicU64,
    /// Held across every change to entries.
    pub ledger: Mutex<Ledger>,
    _lock: File,
}

#[derive(Default)]
pub struct Ledger {
    pub totals: Totals,
    /// What the database takes on disk beyond its entries. It counts against the limit too.
    pub slack: u64,
    generation_bytes: u64,
    /// Nothing is left in the recency column before this, other than tombstones.
    pub oldest_use: u64,
    pub evicted: u64,
    pub evicted_early: u64,
    pub last_warning: u64,
}

impl Index {
    pub fn open(dir: &Path, lock: File, config: StoreConfig) -> Result<Self> {
        // By default take half of what the disk can give, up to 100 GiB.
        let (free, _) = dirs::free_space(dir)?;
        let limit = |used| config.max_size.unwrap_or((free + used).percent(50).min(ByteSize::gib(100)));
        let database = Arc::new(Database::open(&dir.join(layout::DATABASE), limit(ByteSize::ZERO))?);
        let totals: Totals = database.message(Column::Totals, &[])?.unwrap_or_default();
        let index = Self {
            files: Files::open(dir.join(layout::BLOBS), database.clone())?,
            pins: Pins::default(),
            database,
            limit: limit(ByteSize(totals.bytes)).0,
            quotas: config.quotas,
            arriving: Arriving::default(),
            generation_start: AtomicU64::new(totals.clock),
            ledger: Mutex::new(Ledger { totals, ..Ledger::default() }),
            _lock: lock,
        };
        for key in index.files.recover()? {
            tracing::warn!("dropped a blob whose file had not been written whole");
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

    /// `None` too if RocksDB finds it corrupt. Then it is dropped.
    pub fn inline_data(&self, key: &Key) -> Result<Option<Vec<u8>>> {
        match self.database.0.get_cf(self.database.column(Column::Data), &key.0) {
            Err(error) if error.kind() == rocksdb::ErrorKind::Corruption => {
                tracing::error!(
                    "the store's database is damaged; restore a backup, or start afresh: {error}"
                );
                self.remove(key, |entry| entry.file.is_empty()).map(|_| None)
            }
            data => Ok(data?),
        }
    }

    pub fn share(&self, scope: &[u8]) -> Result<Option<Share>> {
        self.database.message(Column::Totals, scope)
    }

    /// Adds `data` to the file for `key`, or to a new one, and evicts to make room for it.
    pub fn append(&self, key: &Key, file: Option<NewFile>, data: &[u8]) -> Result<NewFile> {
        let mut file = file.map_or_else(|| self.files.create(key, self.arriving.begin(key)), Ok)?;
        let size = file.size() + data.len() as u64;
        self.check_fits(key.scope(), size)?;
        let ledger = self.make_room(key, data.len() as u64)?;
        file.arrival.resize(size);
        drop(ledger);
        file.append(data)?;
        Ok(file)
    }

    /// Adds or replaces the entry under `key`, evicting others as needed.
    pub fn insert(&self, key: &Key, mut content: Content) -> Result<()> {
        let (size, file, counted) = match &mut content {
            Content::Inline(data) => (data.len() as u64, Vec::new(), 0),
            Content::File(file) => file.seal().map(|()| (file.size(), file.id().to_vec(), file.size()))?,
        };
        self.check_fits(key.scope(), size)?;
        let entry = Entry { size, last_use: 0, file };
        let mut ledger = self.make_room(key, entry.cost() - counted)?;
        ledger.generation_bytes += entry.cost();
        let mut change = Change::new(self, &ledger);
        if let Some(old) = self.database.entry(key)? {
            change.delete(key, old)?;
        }
        change.add(key, entry)?;
        match &mut content {
            Content::Inline(data) => change.batch.put_cf(self.database.column(Column::Data), &key.0, data),
            Content::File(file) => file.arrival.resize(0),
        }
        let dead_files = change.write(&mut ledger)?;
        if ledger.generation_bytes > self.limit / GENERATIONS {
            ledger.generation_bytes = 0;
            self.generation_start.store(ledger.totals.clock, Relaxed);
            self.measure_slack(&mut ledger);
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
        change.delete(key, entry)?;
        let dead_files = change.write(&mut ledger)?;
        drop(ledger);
        self.files.bury(&dead_files)?;
        Ok(true)
    }

    /// Evicts until the store is within its limit.
    pub fn shrink(&self) -> Result<()> {
        self.measure_slack(&mut self.ledger.lock());
        // No entry has this key, which is in the default instance.
        self.make_room(&Key(Box::new([0; 35])), 0).map(drop)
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

    /// Evicting small blobs frees nothing until RocksDB compacts, so this is capped, or it could
    /// feed on itself.
    fn measure_slack(&self, ledger: &mut Ledger) {
        if self.limit >= LEAST_WITH_SLACK.0 {
            let live = ledger.totals.bytes.saturating_sub(ledger.totals.file_bytes);
            ledger.slack = self.database.disk_bytes().saturating_sub(live).min(self.limit / 3);
        }
    }
}

pub fn now() -> u64 {
    let since = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    since.as_micros().try_into().unwrap_or(u64::MAX)
}
