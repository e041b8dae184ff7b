//! Opens RocksDB, and defines the columns and values that are stored in it.

use std::{os::unix::fs::MetadataExt, path::Path};

use headroom_proto::ByteSize;
use headroom_support::process;
use rocksdb::{
    BlockBasedIndexType, BlockBasedOptions, Cache, ColumnFamily, ColumnFamilyDescriptor, DB,
    DBCompressionType, Direction, IteratorMode, LogLevel, Options,
};
use strum::{IntoStaticStr, VariantArray};

use crate::{
    error::Result,
    key::{Key, entry_overhead},
    record_store::Table,
};

const MIB: usize = 1 << 20;
const DISK_BLOCK_BYTES: u64 = 4096;

/// RocksDB's column families. Their names are stored.
#[derive(Debug, Clone, Copy, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Column {
    /// Holds [`Totals`] under the empty key, and an [`InstanceUsage`] under each instance's scope.
    #[strum(serialize = "default")]
    Totals,
    /// Maps a [`Key`] to its [`Entry`].
    Entries,
    /// Maps a pack's id to how many of its bytes are live. Both are big-endian.
    Packs,
    /// Holds the order of eviction. Each key is an entry's last use, big-endian, and then its [`Key`].
    Recency,
    /// Lists the files that start-up must check or unlink after a crash.
    Marks,
    /// Holds the records of [`Table::Pools`], as each column below does for the table of its name.
    Pools,
    History,
    Tokens,
    Journal,
    Activity,
}

impl From<Table> for Column {
    fn from(table: Table) -> Self {
        match table {
            Table::Pools => Self::Pools,
            Table::History => Self::History,
            Table::Tokens => Self::Tokens,
            Table::Journal => Self::Journal,
            Table::Activity => Self::Activity,
        }
    }
}

/// The index's description of one blob, result or value.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Entry {
    #[prost(uint64, tag = "1")]
    pub size: u64,
    /// The time of the last use, in microseconds since 1970.
    #[prost(fixed64, tag = "2")]
    pub last_use: u64,
    /// The id of the file that holds the bytes. The id is empty if they are in a pack.
    #[prost(bytes = "vec", tag = "3")]
    pub file: Vec<u8>,
    #[prost(message, optional, tag = "4")]
    pub location: Option<PackLocation>,
    /// The place in the file at which each block ends. The list is empty unless a block is compressed.
    #[prost(uint64, repeated, tag = "5")]
    pub block_ends: Vec<u64>,
}

/// The place of a record in a pack.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct PackLocation {
    #[prost(fixed64, tag = "1")]
    pub pack: u64,
    #[prost(uint64, tag = "2")]
    pub offset: u64,
    /// The CRC-32 of the record's key and data.
    #[prost(fixed32, tag = "3")]
    pub checksum: u32,
}

impl Entry {
    /// Returns how many bytes the entry counts for against the size limits.
    pub fn cost(&self, key: &Key) -> u64 {
        let stored = self.block_ends.last().copied().unwrap_or(self.size);
        entry_overhead(key.scope())
            + if self.file.is_empty() { stored } else { stored.next_multiple_of(DISK_BLOCK_BYTES) }
    }

    pub fn has_same_bytes(&self, other: &Self) -> bool {
        self.file == other.file && self.location == other.location
    }
}

/// The part of the [`Totals`] that belongs to one instance.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct InstanceUsage {
    #[prost(uint64, tag = "1")]
    pub bytes: u64,
    #[prost(uint64, tag = "2")]
    pub entries: u64,
    /// No entry of the instance was last used before this time.
    #[prost(fixed64, tag = "3")]
    pub oldest_use: u64,
}

/// The size of the whole store. Every write updates it, so that start-up need not count.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Totals {
    #[prost(uint64, tag = "1")]
    pub bytes: u64,
    #[prost(uint64, tag = "2")]
    pub entries: u64,
    /// The latest `last_use`, which never goes back even if the clock does.
    #[prost(fixed64, tag = "3")]
    pub clock: u64,
}

pub struct Database(pub DB);

impl Database {
    /// Opens the database. Its memory is bounded by the cache and the write buffers, whatever it holds. Its logs and
    /// the files that it rewrites are sized to be a small part of `limit`.
    pub fn open(path: &Path, limit: ByteSize) -> Result<Self> {
        let buffer = usize::try_from(limit.0 / 256).unwrap_or(usize::MAX).clamp(MIB / 4, 16 * MIB);
        let mut table = BlockBasedOptions::default();
        table.set_block_cache(&Cache::new_lru_cache(32 * MIB));
        table.set_bloom_filter(10.0, false);
        table.set_index_type(BlockBasedIndexType::TwoLevelIndexSearch);
        table.set_partition_filters(true);
        table.set_cache_index_and_filter_blocks(true);
        table.set_pin_top_level_index_and_filter(true);

        let mut options = Options::default();
        options.create_if_missing(true);
        options.create_missing_column_families(true);
        options.set_block_based_table_factory(&table);
        // A bundled RocksDB has no compressors, and must be able to open what a prebuilt one wrote.
        options.set_compression_type(DBCompressionType::None);
        options.set_write_buffer_size(buffer);
        // Half of all look-ups are for what is not there.
        options.set_memtable_prefix_bloom_ratio(0.02);
        options.set_memtable_whole_key_filtering(true);
        options.set_db_write_buffer_size(32 * MIB);
        // This limit also bounds the log that start-up replays.
        options.set_max_total_wal_size((2 * buffer).min(12 * MIB) as u64);
        options.set_target_file_size_base(buffer as u64);
        options.set_max_bytes_for_level_base(4 * buffer as u64);
        options.set_max_manifest_file_size(buffer);
        options.set_manifest_preallocation_size(0);
        options.set_max_open_files((process::file_limit() / 8).min(512).try_into().unwrap_or(512));
        options.set_log_level(LogLevel::Warn);
        options.set_max_log_file_size(MIB);
        options.set_keep_log_file_num(4);
        let columns = Column::VARIANTS
            .iter()
            .map(|column| ColumnFamilyDescriptor::new(<&str>::from(column), options.clone()));
        Ok(Self(DB::open_cf_descriptors(&options, path, columns)?))
    }

    #[allow(clippy::expect_used, reason = "open() creates every column")]
    pub fn column(&self, column: Column) -> &ColumnFamily {
        self.0.cf_handle(column.into()).expect("an open column")
    }

    pub fn entry(&self, key: &Key) -> Result<Option<Entry>> {
        self.message(Column::Entries, &key.0)
    }

    /// Iterates over a snapshot of the entries whose keys start with `prefix`.
    pub fn entries<'a>(&'a self, prefix: &'a [u8]) -> impl Iterator<Item = Result<(Key, Entry)>> + 'a {
        let all =
            self.0.iterator_cf(self.column(Column::Entries), IteratorMode::From(prefix, Direction::Forward));
        all.take_while(move |item| item.as_ref().map_or(true, |(key, _)| key.starts_with(prefix))).map(
            |item| {
                let (key, value) = item?;
                Ok((Key(key), prost::Message::decode(&*value)?))
            },
        )
    }

    /// Returns at most `max` keys of `column` with their values, from the key `from` on.
    pub fn page(&self, column: Column, from: &[u8], max: usize) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let all = self.0.iterator_cf(self.column(column), IteratorMode::From(from, Direction::Forward));
        all.take(max).map(|item| Ok(item.map(|(key, value)| (key.into(), value.into()))?)).collect()
    }

    /// Returns the size of the database's files, including data that it has yet to compact away.
    pub fn disk_bytes(&self) -> u64 {
        let files = std::fs::read_dir(self.0.path()).into_iter().flatten().flatten();
        files.filter_map(|file| file.metadata().ok()).map(|file| file.blocks() * 512).sum()
    }

    pub fn message<T: prost::Message + Default>(&self, column: Column, key: &[u8]) -> Result<Option<T>> {
        let value = self.0.get_pinned_cf(self.column(column), key)?;
        Ok(value.map(|value| T::decode(&*value)).transpose()?)
    }
}
