//! Packs: the files that small blobs, values and results are appended to. Part of data format 1.
//!
//! A record is the length of its key (2 bytes) and of its data (4 bytes), little-endian, and then both.
//! Its entry has its [`Spot`]. RocksDB would write such data several times over, and free it late.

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
    Result,
    checksums::read_from_memory,
    database::{Column, Database, Key, Spot},
    files::absent_is_fine,
};

const HEADER_BYTES: u64 = 6;
/// The key, in [`Column::Packs`], of the clock up to which all that was appended has been synced. The kernel's
/// boot id follows it.
const SYNCED: &[u8] = b"";

pub struct Packs {
    root: PathBuf,
    /// A pack that has reached this takes no more.
    full_bytes: u64,
    state: Mutex<State>,
    open: Mutex<LruCache<u64, Arc<File>>>,
    /// The clock that was last stored as synced. It is held while syncing.
    synced: Mutex<u64>,
    boot: Vec<u8>,
    /// That clock at start-up, unless the kernel is the same, and so has lost nothing.
    pub doubtful_after: Option<u64>,
}

#[derive(Default)]
struct State {
    fills: BTreeMap<u64, Fill>,
    /// The bytes of all packs that no entry refers to.
    waste: u64,
    active: Option<(u64, Arc<File>)>,
    unsynced: BTreeMap<u64, Arc<File>>,
    /// That of the latest change to entries.
    clock: u64,
}

#[derive(Clone, Copy, Default)]
struct Fill {
    length: u64,
    live: u64,
}

/// By how much a change alters the live bytes of each pack.
pub type Deltas = BTreeMap<u64, i64>;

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
        let mut fills = BTreeMap::new();
        for file in fs::read_dir(&root)? {
            let file = file?;
            if let Ok(pack) = u64::from_str_radix(&file.file_name().to_string_lossy(), 16) {
                fills.insert(pack, Fill { length: file.metadata()?.len(), live: 0 });
            }
        }
        let boot =
            fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| uuid::Uuid::new_v4().into());
        let (mut synced, mut is_same_boot) = (0, false);
        for item in database.0.iterator_cf(database.column(Column::Packs), IteratorMode::Start) {
            let (key, value) = item?;
            let Some((number, rest)) = value.split_first_chunk() else { continue };
            if let Some(pack) = key.first_chunk() {
                fills.entry(u64::from_be_bytes(*pack)).or_default().live = u64::from_be_bytes(*number);
            } else {
                (synced, is_same_boot) = (u64::from_be_bytes(*number), rest == boot);
            }
        }
        // A pack is named for when it was begun, so these are all that a killed server can have left unsynced.
        let first = fills.range(..=synced).next_back().map_or(0, |(pack, _)| *pack);
        let reopen = |(pack, _): (&u64, _)| Some((*pack, Arc::new(File::open(path(&root, *pack)).ok()?)));
        let unsynced =
            fills.range(first..).rev().take(process::file_limit() / 32).filter_map(reopen).collect();
        let waste = fills.values().map(|fill| fill.length.saturating_sub(fill.live)).sum();
        let most_open = NonZero::new((process::file_limit() / 32).min(1024)).unwrap_or(NonZero::<usize>::MIN);
        Ok(Self {
            root,
            full_bytes: (limit / 256).clamp(4096, 64 << 20),
            state: Mutex::new(State { fills, waste, unsynced, clock: synced, ..State::default() }),
            open: Mutex::new(LruCache::new(most_open)),
            synced: Mutex::new(synced),
            boot,
            doubtful_after: (!is_same_boot).then_some(synced),
        })
    }

    /// Writes records, which count as waste until entries refer to them. Until then the caller must
    /// keep [`Self::condemn`] from being called. A new pack is named for `clock`, so that no name comes twice.
    pub fn append<'a>(
        &self,
        records: impl Iterator<Item = (&'a Key, &'a [u8])> + Clone,
        clock: u64,
    ) -> io::Result<Vec<Spot>> {
        let mut state = self.state.lock();
        let length = |state: &State, pack| state.fills.get(&pack).map_or(0, |fill| fill.length);
        let (pack, file) = match state.active.clone() {
            Some(active) if length(&state, active.0) < self.full_bytes => active,
            _ => {
                let pack = clock.max(state.fills.last_key_value().map_or(0, |(last, _)| last + 1));
                let file = Arc::new(File::create_new(path(&self.root, pack))?);
                state.fills.insert(pack, Fill::default());
                self.open.lock().put(pack, file.clone());
                state.active.insert((pack, file)).clone()
            }
        };
        let start = length(&state, pack);
        let mut bytes =
            Vec::with_capacity(records.clone().map(|(key, data)| key.0.len() + data.len() + 6).sum());
        let mut spots = Vec::new();
        for (key, data) in records {
            spots.push(Spot { pack, offset: start + bytes.len() as u64, checksum: checksum(key, data) });
            bytes.extend(u16::try_from(key.0.len()).map_err(io::Error::other)?.to_le_bytes());
            bytes.extend(u32::try_from(data.len()).map_err(io::Error::other)?.to_le_bytes());
            bytes.extend_from_slice(&key.0);
            bytes.extend_from_slice(data);
        }
        file.write_all_at(&bytes, start).inspect_err(|_| _ = file.set_len(start))?;
        state.change(pack, |fill| fill.length += bytes.len() as u64);
        state.unsynced.insert(pack, file);
        Ok(spots)
    }

    /// Writes `batch` together with `deltas`.
    pub fn account(
        &self,
        deltas: &Deltas,
        clock: u64,
        database: &Database,
        mut batch: WriteBatch,
    ) -> Result<()> {
        let mut state = self.state.lock();
        let live = |(pack, delta): (&u64, &i64)| {
            Some((*pack, state.fills.get(pack)?.live.saturating_add_signed(*delta)))
        };
        let lives: Vec<_> = deltas.iter().filter_map(live).collect();
        for (pack, live) in &lives {
            batch.put_cf(database.column(Column::Packs), pack.to_be_bytes(), live.to_be_bytes());
        }
        database.0.write(batch)?;
        for (pack, live) in lives {
            state.change(pack, |fill| fill.live = live);
        }
        state.clock = clock;
        Ok(())
    }

    /// `None` if the record is gone or damaged.
    pub fn read(&self, key: &Key, spot: Spot, size: u64) -> io::Result<Option<Vec<u8>>> {
        let mut data = vec![0; size.try_into().map_err(io::Error::other)?];
        let read = self
            .file(spot.pack)
            .and_then(|file| file.read_exact_at(&mut data, spot.offset + record_bytes(key, 0)));
        match read {
            Err(error) if [io::ErrorKind::NotFound, io::ErrorKind::UnexpectedEof].contains(&error.kind()) => {
                Ok(None)
            }
            // A bad sector.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::IO) => Ok(None),
            read => read.map(|()| (checksum(key, &data) == spot.checksum).then_some(data)),
        }
    }

    /// As [`Self::read`], if the kernel has the record in memory. This does not block.
    pub fn read_now(&self, key: &Key, spot: Spot, size: u64) -> Option<Vec<u8>> {
        let file = self.open.lock().get(&spot.pack)?.clone();
        let (mut data, start) = (vec![0; size.try_into().ok()?], spot.offset + record_bytes(key, 0));
        read_from_memory(&file, &mut data, start).ok()?;
        (checksum(key, &data) == spot.checksum).then_some(data)
    }

    /// Those of `pack`, up to any that cannot be read.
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
        self.state.lock().fills.get(&pack).map_or(0, |fill| fill.live)
    }

    pub fn waste(&self) -> u64 {
        self.state.lock().waste
    }

    /// A pack with nothing live, or else the most wasteful if all waste more than `allowed`, and whether
    /// any of it is live. It takes no more records. The ledger must be locked.
    pub fn condemn(&self, allowed: u64) -> Option<(u64, bool)> {
        let mut state = self.state.lock();
        let active = state.active.as_ref().map(|(pack, _)| *pack);
        let candidates = state
            .fills
            .iter()
            .filter(|(pack, fill)| state.waste > allowed || fill.live == 0 && active != Some(**pack));
        let (&pack, fill) = candidates.min_by_key(|(_, fill)| 1024 * fill.live / fill.length.max(1))?;
        let has_live = fill.live > 0;
        state.active.take_if(|(active, _)| *active == pack);
        Some((pack, has_live))
    }

    /// The database's log must have been synced, or a power loss could bring back entries that refer to it.
    pub fn remove(&self, pack: u64, database: &Database) -> Result<()> {
        absent_is_fine(fs::remove_file(path(&self.root, pack)))?;
        self.open.lock().pop(&pack);
        let mut state = self.state.lock();
        state.change(pack, |fill| *fill = Fill::default());
        state.fills.remove(&pack);
        state.unsynced.remove(&pack);
        Ok(database.0.delete_cf(database.column(Column::Packs), pack.to_be_bytes())?)
    }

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
                [&clock.to_be_bytes(), &*self.boot].concat(),
            )?;
            *synced = clock;
        }
        Ok(())
    }

    pub fn names(&self) -> Vec<u64> {
        self.state.lock().fills.keys().copied().collect()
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
        // It would keep its room on disk, if it has been removed meanwhile.
        if !path(&self.root, pack).exists() {
            self.open.lock().pop(&pack);
        }
        Ok(file)
    }
}

impl State {
    fn change(&mut self, pack: u64, change: impl FnOnce(&mut Fill)) {
        if let Some(fill) = self.fills.get_mut(&pack) {
            self.waste -= fill.length.saturating_sub(fill.live);
            change(fill);
            self.waste += fill.length.saturating_sub(fill.live);
        }
    }
}
