//! Appends small blobs, values and results to packs, which are part of the data format. RocksDB would write such data
//! several times over, and free it late.
//!
//! A record is the length of its key (2 bytes) and of its data (4 bytes), little-endian, and then the key and the
//! data. The record's entry holds its [`PackLocation`].

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufReader, Read},
    num::NonZero,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use headroom_support::process;
use lru::LruCache;
use parking_lot::Mutex;
use rocksdb::{IteratorMode, WriteBatch};
use rustix::io::Errno;

use super::{
    checksums::read_from_page_cache,
    database::{Column, Database, PackLocation},
    layout::ignore_not_found,
};
use crate::{error::Result, key::Key};

/// The size of the largest blob that goes in a pack. A larger blob gets a file of its own. Hashing this many bytes
/// takes 50 µs, which an async thread can spare.
pub const MAX_PACKED_BYTES: u64 = 64 * 1024;
const HEADER_BYTES: u64 = 6;
/// The key, in [`Column::Packs`], of the clock up to which all appended records have been synced. In the value, the
/// kernel's boot id follows the clock.
const SYNCED: &[u8] = b"";

pub struct Packs {
    root: PathBuf,
    /// A pack that has reached this size takes no more records.
    max_pack_bytes: u64,
    state: Mutex<State>,
    open: Mutex<LruCache<u64, Arc<File>>>,
    /// The clock that was last stored as synced. This lock is held while syncing.
    synced: Mutex<u64>,
    boot_id: Vec<u8>,
    /// The clock after which a power loss may have taken records. The value is `None` if the kernel has not restarted,
    /// and so has lost nothing.
    pub unsynced_after: Option<u64>,
}

#[derive(Default)]
struct State {
    packs: BTreeMap<u64, PackSize>,
    /// The bytes of all packs that no entry refers to.
    garbage_bytes: u64,
    active: Option<(u64, Arc<File>)>,
    unsynced: BTreeMap<u64, Arc<File>>,
    /// The clock of the latest change to entries.
    clock: u64,
}

#[derive(Clone, Copy, Default)]
struct PackSize {
    length: u64,
    live: u64,
}

/// The amounts by which a transaction changes the live bytes of each pack.
pub type LiveByteDeltas = BTreeMap<u64, i64>;

pub struct Record {
    pub key: Key,
    pub offset: u64,
    pub data: Vec<u8>,
}

pub fn record_bytes(key: &Key, size: u64) -> u64 {
    HEADER_BYTES + key.0.len() as u64 + size
}

fn checksum(key: &Key, data: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&key.0);
    hasher.update(data);
    hasher.finalize()
}

pub fn path(root: &Path, pack: u64) -> PathBuf {
    root.join(format!("{pack:016x}"))
}

impl Packs {
    pub fn open(root: PathBuf, database: &Database, limit: u64) -> Result<Self> {
        fs::create_dir_all(&root)?;
        let mut packs = BTreeMap::new();
        for file in fs::read_dir(&root)? {
            let file = file?;
            if let Ok(pack) = u64::from_str_radix(&file.file_name().to_string_lossy(), 16) {
                packs.insert(pack, PackSize { length: file.metadata()?.len(), live: 0 });
            }
        }
        let boot_id =
            fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| uuid::Uuid::new_v4().into());
        let (mut synced, mut is_same_boot) = (0, false);
        for item in database.0.iterator_cf(database.column(Column::Packs), IteratorMode::Start) {
            let (key, value) = item?;
            let Some((number, rest)) = value.split_first_chunk() else { continue };
            if let Some(pack) = key.first_chunk() {
                packs.entry(u64::from_be_bytes(*pack)).or_default().live = u64::from_be_bytes(*number);
            } else {
                (synced, is_same_boot) = (u64::from_be_bytes(*number), rest == boot_id);
            }
        }
        // A pack is named for when it was begun, so these are all that a killed server can have left unsynced.
        let first = packs.range(..=synced).next_back().map_or(0, |(pack, _)| *pack);
        let reopen = |(pack, _): (&u64, _)| Some((*pack, Arc::new(File::open(path(&root, *pack)).ok()?)));
        let unsynced =
            packs.range(first..).rev().take(process::file_limit() / 32).filter_map(reopen).collect();
        let garbage_bytes = packs.values().map(|size| size.length.saturating_sub(size.live)).sum();
        let max_open = NonZero::new((process::file_limit() / 32).min(1024)).unwrap_or(NonZero::<usize>::MIN);
        Ok(Self {
            root,
            max_pack_bytes: (limit / 256).clamp(4096, 64 << 20),
            state: Mutex::new(State { packs, garbage_bytes, unsynced, clock: synced, ..State::default() }),
            open: Mutex::new(LruCache::new(max_open)),
            synced: Mutex::new(synced),
            boot_id,
            unsynced_after: (!is_same_boot).then_some(synced),
        })
    }

    /// Appends records, which count as garbage until entries refer to them. Until then the caller must keep
    /// [`Self::choose_for_compaction`] from being called. A new pack is named for `clock`, so that no id comes twice.
    pub fn append<'a>(
        &self,
        records: impl Iterator<Item = (&'a Key, &'a [u8])> + Clone,
        clock: u64,
    ) -> io::Result<Vec<PackLocation>> {
        let mut state = self.state.lock();
        let length = |state: &State, pack| state.packs.get(&pack).map_or(0, |size| size.length);
        let (pack, file) = match state.active.clone() {
            Some(active) if length(&state, active.0) < self.max_pack_bytes => active,
            _ => {
                let pack = clock.max(state.packs.last_key_value().map_or(0, |(last, _)| last + 1));
                let file = Arc::new(File::create_new(path(&self.root, pack))?);
                state.packs.insert(pack, PackSize::default());
                self.open.lock().put(pack, file.clone());
                state.active.insert((pack, file)).clone()
            }
        };
        let start = length(&state, pack);
        let mut bytes =
            Vec::with_capacity(records.clone().map(|(key, data)| key.0.len() + data.len() + 6).sum());
        let mut locations = Vec::new();
        for (key, data) in records {
            locations.push(PackLocation {
                pack,
                offset: start + bytes.len() as u64,
                checksum: checksum(key, data),
            });
            bytes.extend(u16::try_from(key.0.len()).map_err(io::Error::other)?.to_le_bytes());
            bytes.extend(u32::try_from(data.len()).map_err(io::Error::other)?.to_le_bytes());
            bytes.extend_from_slice(&key.0);
            bytes.extend_from_slice(data);
        }
        file.write_all_at(&bytes, start).inspect_err(|_| _ = file.set_len(start))?;
        state.update(pack, |size| size.length += bytes.len() as u64);
        state.unsynced.insert(pack, file);
        Ok(locations)
    }

    /// Writes `batch` to the database together with the packs' new live sizes.
    pub fn write_with_live_bytes(
        &self,
        deltas: &LiveByteDeltas,
        clock: u64,
        database: &Database,
        mut batch: WriteBatch,
    ) -> Result<()> {
        let mut state = self.state.lock();
        let live = |(pack, delta): (&u64, &i64)| {
            Some((*pack, state.packs.get(pack)?.live.saturating_add_signed(*delta)))
        };
        let live_sizes: Vec<_> = deltas.iter().filter_map(live).collect();
        for (pack, live) in &live_sizes {
            batch.put_cf(database.column(Column::Packs), pack.to_be_bytes(), live.to_be_bytes());
        }
        database.0.write(batch)?;
        for (pack, live) in live_sizes {
            state.update(pack, |size| size.live = live);
        }
        state.clock = clock;
        Ok(())
    }

    /// Reads a record's data. Returns `None` if the record is gone or damaged.
    pub fn read(&self, key: &Key, location: PackLocation, size: u64) -> io::Result<Option<Vec<u8>>> {
        let mut data = vec![0; size.try_into().map_err(io::Error::other)?];
        let read = self
            .file(location.pack)
            .and_then(|file| file.read_exact_at(&mut data, location.offset + record_bytes(key, 0)));
        match read {
            Err(error) if [io::ErrorKind::NotFound, io::ErrorKind::UnexpectedEof].contains(&error.kind()) => {
                Ok(None)
            }
            // EIO means a bad sector.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::IO) => Ok(None),
            read => read.map(|()| (checksum(key, &data) == location.checksum).then_some(data)),
        }
    }

    /// Does the same as [`Self::read`] without blocking. Returns `None` also if the kernel lacks the record in memory.
    pub fn read_nonblocking(&self, key: &Key, location: PackLocation, size: u64) -> Option<Vec<u8>> {
        let file = self.open.lock().get(&location.pack)?.clone();
        let (mut data, start) = (vec![0; size.try_into().ok()?], location.offset + record_bytes(key, 0));
        read_from_page_cache(&file, &mut data, start).ok()?;
        (checksum(key, &data) == location.checksum).then_some(data)
    }

    /// Iterates over the records of `pack`, and stops at the first that cannot be read.
    pub fn records(&self, pack: u64) -> io::Result<impl Iterator<Item = Record> + use<>> {
        let (mut file, mut next) =
            (BufReader::with_capacity(256 << 10, File::open(path(&self.root, pack))?), 0);
        let mut read = move || {
            let mut take = |length: u64| {
                let mut bytes = Vec::new();
                let found = file.by_ref().take(length).read_to_end(&mut bytes)?;
                if found as u64 == length {
                    Ok(bytes)
                } else {
                    Err(io::Error::from(io::ErrorKind::UnexpectedEof))
                }
            };
            let number = |bytes: Vec<u8>| bytes.iter().rev().fold(0, |sum, byte| sum << 8 | u64::from(*byte));
            let (key_length, size) = (number(take(2)?), number(take(4)?));
            let record = Record { key: Key(take(key_length)?.into()), offset: next, data: take(size)? };
            next += record_bytes(&record.key, size);
            io::Result::Ok(record)
        };
        Ok(std::iter::from_fn(move || read().ok()))
    }

    pub fn live_bytes(&self, pack: u64) -> u64 {
        self.state.lock().packs.get(&pack).map_or(0, |size| size.live)
    }

    pub fn garbage_bytes(&self) -> u64 {
        self.state.lock().garbage_bytes
    }

    /// Chooses a pack with nothing live, or else the one with the largest share of garbage if all packs together hold
    /// more garbage than `allowed`. Returns the pack and whether any of it is live. The chosen pack takes no more
    /// records. The accounting must be locked.
    pub fn choose_for_compaction(&self, allowed: u64) -> Option<(u64, bool)> {
        let mut state = self.state.lock();
        let active = state.active.as_ref().map(|(pack, _)| *pack);
        let candidates = state
            .packs
            .iter()
            .filter(|(pack, size)| state.garbage_bytes > allowed || size.live == 0 && active != Some(**pack));
        let (&pack, size) = candidates.min_by_key(|(_, size)| 1024 * size.live / size.length.max(1))?;
        let has_live = size.live > 0;
        state.active.take_if(|(active, _)| *active == pack);
        Some((pack, has_live))
    }

    /// Removes a pack. The database's log must have been synced, or a power loss could bring back entries that refer
    /// to the pack.
    pub fn remove(&self, pack: u64, database: &Database) -> Result<()> {
        ignore_not_found(fs::remove_file(path(&self.root, pack)))?;
        self.open.lock().pop(&pack);
        let mut state = self.state.lock();
        state.update(pack, |size| *size = PackSize::default());
        state.packs.remove(&pack);
        state.unsynced.remove(&pack);
        Ok(database.0.delete_cf(database.column(Column::Packs), pack.to_be_bytes())?)
    }

    /// Syncs all appended records, and stores the clock up to which they are synced.
    pub fn sync(&self, database: &Database) -> Result<()> {
        let mut synced = self.synced.lock();
        let mut state = self.state.lock();
        let (files, clock) = (std::mem::take(&mut state.unsynced), state.clock);
        drop(state);
        if !files.is_empty() {
            let outcome = files
                .values()
                .try_for_each(|file| file.sync_data())
                .and_then(|()| File::open(&self.root)?.sync_all());
            outcome.inspect_err(|_| self.state.lock().unsynced.extend(files))?;
        }
        if clock != *synced {
            database.0.put_cf(
                database.column(Column::Packs),
                SYNCED,
                [&clock.to_be_bytes(), &*self.boot_id].concat(),
            )?;
            *synced = clock;
        }
        Ok(())
    }

    pub fn ids(&self) -> Vec<u64> {
        self.state.lock().packs.keys().copied().collect()
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    fn file(&self, pack: u64) -> io::Result<Arc<File>> {
        if let Some(file) = self.open.lock().get(&pack) {
            return Ok(file.clone());
        }
        let file = Arc::new(File::open(path(&self.root, pack))?);
        self.open.lock().put(pack, file.clone());
        // If the pack has been removed meanwhile, a cached descriptor would keep its space on disk.
        if !path(&self.root, pack).exists() {
            self.open.lock().pop(&pack);
        }
        Ok(file)
    }
}

impl State {
    fn update(&mut self, pack: u64, update: impl FnOnce(&mut PackSize)) {
        if let Some(size) = self.packs.get_mut(&pack) {
            self.garbage_bytes -= size.length.saturating_sub(size.live);
            update(size);
            self.garbage_bytes += size.length.saturating_sub(size.live);
        }
    }
}
