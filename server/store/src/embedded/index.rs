//! Defines the state of an embedded store: which blobs, results and values exist, and when each was last used.

use std::{
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::{Arc, atomic::AtomicU64},
};

use headroom_proto::{ByteSize, v1};
use headroom_support::{Reloadable, dirs};
use parking_lot::{Mutex, RwLock, RwLockWriteGuard};

use super::{
    database::{Column, Database, InstanceUsage, Totals},
    entry_cache::EntryCache,
    files::Files,
    layout,
    packs::Packs,
    reservations::Reservations,
};
use crate::{
    error::Result, instance_rules::InstanceRules, key::ARCHIVES_SCOPE, pins::Pins, size_limits::SizeLimits,
};

/// The smallest limit against which disk overhead counts. A smaller store is mostly the database's fixed cost, which
/// evicting would not lessen.
const MIN_LIMIT_WITH_OVERHEAD: ByteSize = ByteSize::mib(16);

/// The part of an entry's overhead that is in the database.
const DATABASE_BYTES_PER_ENTRY: u64 = 150;

/// The settings of an embedded store.
#[derive(Default)]
pub struct EmbeddedConfig {
    pub max_size: Option<ByteSize>,
    pub rules: Reloadable<InstanceRules>,
    /// This says whether the store is only the cache of a shared one.
    pub is_cache: bool,
}

/// An open data directory. Assume that a method blocks, unless its name ends in `_nonblocking`.
pub struct Index {
    pub files: Files,
    pub packs: Arc<Packs>,
    pub entry_cache: EntryCache,
    /// The lock that is held while packs are compacted. Take it before `accounting`.
    pub compaction_lock: Mutex<()>,
    pub pins: Pins,
    /// The lock that is held for writing during each round of eviction.
    eviction_lock: RwLock<()>,
    pub database: Arc<Database>,
    pub limits: SizeLimits,
    /// This says whether the directory holds only copies of what a shared store has.
    pub is_cache: bool,
    pub reservations: Reservations,
    /// The clock at which the current generation began.
    pub generation_start: AtomicU64,
    /// The number of times that entries have been added. While it stays the same, what was absent still is.
    pub additions: AtomicU64,
    /// The sizes and counters. This lock is held across every change to entries.
    pub accounting: Mutex<Accounting>,
    _lock: File,
}

/// The sizes and counters that change together with the entries.
#[derive(Default)]
pub struct Accounting {
    pub totals: Totals,
    /// The bytes that the database takes on disk beyond its entries.
    database_overhead: u64,
    /// The bytes that have been added in the current generation.
    pub generation_bytes: u64,
    /// The recency column holds only tombstones before this time.
    pub oldest_use: u64,
    pub evicted: u64,
    /// The number of entries that were evicted sooner after their last use than Bazel expects.
    pub evicted_early: u64,
    /// The time of the last warning about early eviction.
    pub last_warning: u64,
}

impl Index {
    /// Opens the parts of `dir`, whose lock is `lock`. Use `Index::open`, which also recovers from a crash.
    pub fn load(dir: &Path, lock: File, config: EmbeddedConfig) -> Result<Self> {
        // The default limit is half of what the disk can give, up to 100 GiB.
        let (free, _) = dirs::free_space(dir)?;
        let limit = |used| config.max_size.unwrap_or((free + used).percent(50).min(ByteSize::gib(100)));
        let database = Arc::new(Database::open(&dir.join(layout::DATABASE), limit(ByteSize::ZERO))?);
        let totals: Totals = database.message(Column::Totals, &[])?.unwrap_or_default();
        let limit = limit(ByteSize(totals.bytes)).0;
        let packs = Arc::new(Packs::open(dir.join(layout::PACKS), &database, limit)?);
        let index = Self {
            files: Files::open(dir.join(layout::BLOBS), database.clone(), packs.clone())?,
            packs,
            entry_cache: EntryCache::default(),
            compaction_lock: Mutex::new(()),
            pins: Pins::default(),
            eviction_lock: RwLock::new(()),
            database,
            limits: SizeLimits { total: limit, rules: config.rules, flag: "--max-size" },
            is_cache: config.is_cache,
            reservations: Reservations::default(),
            generation_start: AtomicU64::new(totals.clock),
            additions: AtomicU64::new(0),
            accounting: Mutex::new(Accounting { totals, ..Accounting::default() }),
            _lock: lock,
        };
        // The directory that the operator chose may be open to other users.
        for part in layout::DATA_DIR_PARTS.map(|part| dir.join(part)).into_iter().filter(|part| part.is_dir())
        {
            fs::set_permissions(part, fs::Permissions::from_mode(0o700))?;
        }
        Ok(index)
    }

    /// Returns the data directory.
    pub fn dir(&self) -> &Path {
        self.database.0.path().parent().unwrap_or(Path::new("."))
    }

    /// Releases the retained trees, and locks out look-ups for one round of eviction.
    pub fn begin_eviction(&self) -> RwLockWriteGuard<'_, ()> {
        self.pins.release_retained();
        self.eviction_lock.write()
    }

    /// Waits out a round of eviction that may have missed a pin just taken. A pinned blob that is found after this
    /// is safe.
    pub fn wait_for_eviction(&self) {
        drop(self.eviction_lock.read());
    }

    /// Returns true if [`Self::wait_for_eviction`] would not have waited.
    pub fn is_between_evictions(&self) -> bool {
        self.eviction_lock.try_read().is_some()
    }

    pub fn usage(&self, scope: &[u8]) -> Result<Option<InstanceUsage>> {
        self.database.message(Column::Totals, scope)
    }

    /// Returns the part of the totals that is outside the size limit.
    pub fn archives(&self) -> Result<InstanceUsage> {
        Ok(self.usage(&ARCHIVES_SCOPE)?.unwrap_or_default())
    }

    pub fn status(&self) -> Result<v1::StoreStatus> {
        let accounting = self.accounting.lock();
        let archives = self.archives()?;
        Ok(v1::StoreStatus {
            used_bytes: accounting.totals.bytes.saturating_sub(archives.bytes),
            max_bytes: self.limits.total,
            entries: accounting.totals.entries.saturating_sub(archives.entries),
            evicted: accounting.evicted,
            evicted_early: accounting.evicted_early,
            is_shared: false,
        })
    }

    /// Returns the bytes that the database and the packs take beside the entries. Evicting does not lessen them at
    /// once, so the figure is capped, or eviction could feed on itself.
    pub fn disk_overhead(&self, accounting: &Accounting) -> u64 {
        if self.limits.total < MIN_LIMIT_WITH_OVERHEAD.0 {
            0
        } else {
            (accounting.database_overhead + self.packs.garbage_bytes()).min(self.limits.total / 3)
        }
    }

    pub fn measure_database_overhead(&self, accounting: &mut Accounting) {
        accounting.database_overhead =
            self.database.disk_bytes().saturating_sub(accounting.totals.entries * DATABASE_BYTES_PER_ENTRY);
    }
}
