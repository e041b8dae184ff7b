//! Which blobs, results and values exist, and when each was last used.

use std::{
    fs::File,
    path::Path,
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

use headroom_proto::{ByteSize, Digest, Instance, v1};
use headroom_support::{clock, dirs};
use parking_lot::Mutex;
use prost::Message;

use super::{
    Result, StoreConfig,
    bounds::Bounds,
    change::{Change, Dead},
    database::{Column, Database, Entry, Key, Share, Totals, overhead},
    files::{Files, NewFile},
    layout,
    packs::Packs,
    pins::Pins,
    recent::Recent,
    room::Arriving,
};

pub const MINUTE: u64 = 60_000_000;
/// A use is written down only if the last one is older than this, or than the current generation.
const USE_RESOLUTION: u64 = 10 * MINUTE;
/// A generation ends when this fraction of the limit has been written. It keeps the order of
/// eviction fine enough in a store that turns over within minutes.
const GENERATIONS: u64 = 64;
/// A smaller store is mostly the database's fixed cost, which evicting would not lessen.
const MIN_WITH_SLACK: ByteSize = ByteSize::mib(16);

/// The part of an entry's overhead that is in the database.
const INDEX_BYTES: u64 = 150;

pub struct Index {
    pub files: Files,
    pub packs: Arc<Packs>,
    pub recent: Recent,
    /// Held while packs are emptied. It is taken before the ledger.
    pub repacking: Mutex<()>,
    pub pins: Pins,
    pub database: Arc<Database>,
    pub bounds: Bounds,
    /// It holds only copies of what a shared store has.
    pub is_cache: bool,
    pub arriving: Arriving,
    generation_start: AtomicU64,
    /// How many times entries have been added. While it stays the same, what was absent still is.
    additions: AtomicU64,
    /// Held across every change to entries.
    pub ledger: Mutex<Ledger>,
    _lock: File,
}

#[derive(Default)]
pub struct Ledger {
    pub totals: Totals,
    /// What the database takes on disk beyond its entries.
    slack: u64,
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
        let limit = limit(ByteSize(totals.bytes)).0;
        let packs = Arc::new(Packs::open(dir.join(layout::PACKS), &database, limit)?);
        let index = Self {
            files: Files::open(dir.join(layout::BLOBS), database.clone(), packs.clone())?,
            packs,
            recent: Recent::default(),
            repacking: Mutex::new(()),
            pins: Pins::default(),
            database,
            bounds: Bounds { limit, quotas: config.quotas, flag: "--max-size" },
            is_cache: config.shared.is_some(),
            arriving: Arriving::default(),
            generation_start: AtomicU64::new(totals.clock),
            additions: AtomicU64::new(0),
            ledger: Mutex::new(Ledger { totals, ..Ledger::default() }),
            _lock: lock,
        };
        // The directory that the operator chose may be open to other users.
        for part in super::PARTS.map(|part| dir.join(part)).into_iter().filter(|part| part.is_dir()) {
            std::fs::set_permissions(part, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        }
        for key in index.torn_records()?.into_iter().chain(index.files.recover()?) {
            tracing::warn!("dropped a blob that had not been written whole");
            index.remove(&key, |_| true)?;
        }
        Ok(index)
    }

    /// As [`Self::use_entries`], if all are in memory and their use need not be written down. This does not block.
    pub fn use_entries_now(&self, keys: &[Key]) -> Option<Vec<Entry>> {
        let fresh_after = self.pins.is_between_evictions().then(|| self.fresh_after())?;
        self.recent
            .get(keys)
            .into_iter()
            .map(|entry| entry.filter(|entry| entry.last_use > fresh_after))
            .collect()
    }

    /// The bytes of a small entry, if they are in memory too.
    pub fn read_now(&self, key: &Key) -> Option<Vec<u8>> {
        let entry = self
            .use_entries_now(std::slice::from_ref(key))?
            .pop()
            .filter(|entry| entry.size <= super::PACKED_BYTES)?;
        self.packs.read_now(key, entry.spot?, entry.size)
    }

    /// The same for a blob. `None` does not mean that it is missing.
    pub fn read_blob_now(&self, instance: &Instance, digest: Digest) -> Option<Vec<u8>> {
        if !(1..=super::PACKED_BYTES).contains(&digest.size) {
            return digest.is_empty().then(Vec::new);
        }
        self.read_now(&Key::blob(instance, &digest)).filter(|data| data.len() as u64 == digest.size)
    }

    /// Looks entries up, and records that they were used.
    pub fn use_entries(&self, keys: &[Key]) -> Result<Vec<Option<Entry>>> {
        self.pins.await_eviction();
        let (version, mut entries) = (self.recent.version(), self.recent.get(keys));
        let mut unknown: Vec<_> =
            keys.iter().zip(&mut entries).filter(|(_, entry)| entry.is_none()).collect();
        let column = self.database.column(Column::Entries);
        let values =
            self.database.0.batched_multi_get_cf(column, unknown.iter().map(|(key, _)| &key.0), false);
        for ((_, entry), value) in unknown.iter_mut().zip(values) {
            **entry = value?.map(|value| Entry::decode(&*value)).transpose()?;
        }
        let read: Vec<_> = unknown.iter().filter_map(|(key, entry)| Some((*key, entry.as_ref()?))).collect();
        self.recent.note(version, &read);

        let fresh_after = self.fresh_after();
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

    pub fn share(&self, scope: &[u8]) -> Result<Option<Share>> {
        self.database.message(Column::Totals, scope)
    }

    /// Adds `data` to the file for `key`, or to a new one, and evicts to make room for it.
    pub fn append(&self, key: &Key, file: Option<NewFile>, data: &[u8]) -> Result<NewFile> {
        let mut file = file.map_or_else(|| self.files.create(key, self.arriving.begin(key)), Ok)?;
        let size = file.size() + data.len() as u64;
        self.bounds.check_fits(key.scope(), size)?;
        let ledger = self.make_room(key, data.len() as u64)?;
        file.arrival.resize(size);
        drop(ledger);
        file.append(data)?;
        Ok(file)
    }

    /// Adds or replaces the entry under `key`, evicting others as needed.
    pub fn insert_file(&self, key: &Key, mut file: NewFile) -> Result<()> {
        file.seal()?;
        // The one that it replaces is about to be removed.
        if self.database.entry(key)?.is_some() {
            file.sync()?;
        }
        let entry = Entry { size: file.size(), file: file.id().to_vec(), ..Entry::default() };
        self.bounds.check_fits(key.scope(), entry.size)?;
        let mut ledger = self.make_room(key, entry.cost(key) - entry.size)?;
        file.arrival.resize(0);
        let dead = self.add(&mut ledger, [(key, entry)], false)?;
        drop(ledger);
        self.files.keep(file);
        self.bury(&dead)
    }

    /// The same for small ones, which must be of one instance and have no key twice.
    pub fn insert_packed(&self, records: &[(Key, Vec<u8>)]) -> Result<()> {
        // What is there already stays, since it may have been synced.
        let keys: Vec<_> = records.iter().map(|(key, _)| key.clone()).collect();
        let is_stored = |(key, data): &(Key, Vec<u8>), entry: &Entry| {
            let read = entry
                .spot
                .filter(|_| entry.size == data.len() as u64)
                .map(|spot| self.packs.read(key, spot, entry.size));
            matches!(read, Some(Ok(Some(stored))) if stored == *data)
        };
        let additions = self.additions.load(Acquire);
        let records: Vec<_> = records
            .iter()
            .zip(self.use_entries(&keys)?)
            .filter(|(record, entry)| entry.as_ref().is_none_or(|entry| !is_stored(record, entry)))
            .collect();
        let were_absent = records.iter().all(|(_, entry)| entry.is_none());
        let records: Vec<_> = records.into_iter().map(|(record, _)| record).collect();
        let Some((first, _)) = records.first() else { return Ok(()) };
        let sizes = records.iter().map(|(_, data)| data.len() as u64);
        self.bounds.check_fits(first.scope(), sizes.clone().sum())?;
        let mut ledger =
            self.make_room(first, sizes.clone().map(|size| size + overhead(first.scope())).sum())?;
        let spots = self
            .packs
            .append(records.iter().map(|(key, data)| (key, data.as_slice())), clock::now_micros())?;
        let entries =
            sizes.zip(spots).map(|(size, spot)| Entry { size, spot: Some(spot), ..Entry::default() });
        let are_absent = were_absent && self.additions.load(Acquire) == additions;
        let dead = self.add(&mut ledger, records.iter().map(|(key, _)| key).zip(entries), are_absent)?;
        drop(ledger);
        self.bury(&dead)
    }

    fn add<'a>(
        &self,
        ledger: &mut Ledger,
        entries: impl IntoIterator<Item = (&'a Key, Entry)>,
        are_absent: bool,
    ) -> Result<Dead> {
        let mut change = Change::new(self, ledger);
        for (key, entry) in entries {
            ledger.generation_bytes += entry.cost(key);
            if !are_absent && let Some(old) = self.database.entry(key)? {
                change.delete(key, old)?;
            }
            change.add(key, entry)?;
        }
        let dead = change.write(ledger);
        self.additions.fetch_add(1, Release);
        let dead = dead?;
        if ledger.generation_bytes > self.bounds.limit / GENERATIONS {
            ledger.generation_bytes = 0;
            self.generation_start.store(ledger.totals.clock, Relaxed);
            self.measure_slack(ledger);
        }
        Ok(dead)
    }

    pub fn bury(&self, dead: &Dead) -> Result<()> {
        if dead.has_records {
            self.repack();
        }
        self.files.bury(&dead.files)
    }

    /// Removes the entry under `key`, if there is one and `wanted` agrees.
    pub fn remove(&self, key: &Key, wanted: impl FnOnce(&Entry) -> bool) -> Result<bool> {
        let mut ledger = self.ledger.lock();
        let Some(entry) = self.database.entry(key)?.filter(wanted) else { return Ok(false) };
        let mut change = Change::new(self, &ledger);
        change.delete(key, entry)?;
        let dead = change.write(&mut ledger)?;
        drop(ledger);
        self.bury(&dead).map(|()| true)
    }

    /// Evicts until the store is within its limit.
    pub fn shrink(&self) -> Result<()> {
        self.repack();
        self.measure_slack(&mut self.ledger.lock());
        // No entry has this key, which is in the default instance.
        self.make_room(&Key(Box::new([0; 35])), 0).map(drop)
    }

    pub fn status(&self) -> v1::StoreStatus {
        let ledger = self.ledger.lock();
        v1::StoreStatus {
            used_bytes: ledger.totals.bytes,
            max_bytes: self.bounds.limit,
            entries: ledger.totals.entries,
            evicted: ledger.evicted,
            evicted_early: ledger.evicted_early,
            is_shared: false,
        }
    }

    /// What takes room beside the entries. Evicting does not lessen it at once, so it is capped, or it could
    /// feed on itself.
    pub fn slack(&self, ledger: &Ledger) -> u64 {
        if self.bounds.limit < MIN_WITH_SLACK.0 {
            0
        } else {
            (ledger.slack + self.packs.waste()).min(self.bounds.limit / 3)
        }
    }

    fn measure_slack(&self, ledger: &mut Ledger) {
        ledger.slack = self.database.disk_bytes().saturating_sub(ledger.totals.entries * INDEX_BYTES);
    }

    fn fresh_after(&self) -> u64 {
        self.generation_start.load(Relaxed).max(clock::now_micros().saturating_sub(USE_RESOLUTION))
    }
}
