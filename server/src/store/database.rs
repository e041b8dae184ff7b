//! RocksDB's settings, and the keys and values that are stored in it: data format 1.

use std::path::Path;

use headroom_proto::{Digest, DigestFunction, Instance};
use rocksdb::{
    BlockBasedIndexType, BlockBasedOptions, Cache, ColumnFamily, ColumnFamilyDescriptor, DB,
    DBCompressionType, LogLevel, Options,
};

use super::Result;

const MIB: usize = 1 << 20;

/// The column families.
#[derive(Debug, Clone, Copy)]
pub enum Column {
    /// [`Totals`], under the empty key.
    Totals,
    /// [`Key`] to [`Entry`].
    Entries,
    /// [`Key`] to the bytes of a small blob or a result.
    Data,
    /// Last use, big-endian, and then [`Key`]: the order of eviction.
    Recency,
    /// Files that a crash would leave in doubt.
    Marks,
    Pools,
    History,
}

const COLUMNS: [&str; 7] = ["default", "entries", "data", "recency", "marks", "pools", "history"];

/// Names a blob or a result: the instance's length and name, a kind, the function, the hash.
/// It leaves out the size, which HTTP clients do not send.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Key(pub Box<[u8]>);

impl Key {
    pub fn blob(instance: &Instance, digest: &Digest) -> Self {
        Self::new(instance, b'b', digest)
    }

    pub fn result(instance: &Instance, action: &Digest) -> Self {
        Self::new(instance, b'r', action)
    }

    fn new(instance: &Instance, kind: u8, digest: &Digest) -> Self {
        let name = instance.as_str().as_bytes();
        let length = u8::try_from(name.len()).unwrap_or(u8::MAX);
        let function = match digest.function {
            DigestFunction::Sha256 => b's',
            DigestFunction::Blake3 => b'3',
        };
        Self([&[length], name, &[kind, function], &digest.hash].concat().into())
    }

    /// The digest of the blob under this key, given its size.
    pub fn digest(&self, size: u64) -> Option<Digest> {
        let (start, hash) = self.0.split_last_chunk()?;
        let function = if start.ends_with(b"3") { DigestFunction::Blake3 } else { DigestFunction::Sha256 };
        Some(Digest { function, hash: *hash, size })
    }
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Entry {
    #[prost(uint64, tag = "1")]
    pub size: u64,
    /// Microseconds since 1970.
    #[prost(fixed64, tag = "2")]
    pub last_use: u64,
    /// The id of the file with the bytes. Empty if they are in [`Column::Data`].
    #[prost(bytes = "vec", tag = "3")]
    pub file: Vec<u8>,
}

/// Kept with every write, so that start-up need not count.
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
    /// Opens the database. Its memory is bounded by the cache and the write buffers, whatever it holds.
    pub fn open(path: &Path) -> Result<Self> {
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
        options.set_write_buffer_size(16 * MIB);
        options.set_db_write_buffer_size(32 * MIB);
        // Bounds the log that start-up replays.
        options.set_max_total_wal_size(64 * MIB as u64);
        options.set_max_open_files(512);
        options.set_log_level(LogLevel::Warn);
        options.set_max_log_file_size(MIB);
        options.set_keep_log_file_num(4);
        let columns = COLUMNS.map(|name| ColumnFamilyDescriptor::new(name, options.clone()));
        Ok(Self(DB::open_cf_descriptors(&options, path, columns)?))
    }

    #[allow(clippy::expect_used, reason = "open() creates every column")]
    pub fn column(&self, column: Column) -> &ColumnFamily {
        self.0.cf_handle(COLUMNS[column as usize]).expect("an open column")
    }

    pub fn entry(&self, key: &Key) -> Result<Option<Entry>> {
        self.message(Column::Entries, &key.0)
    }

    pub fn message<T: prost::Message + Default>(&self, column: Column, key: &[u8]) -> Result<Option<T>> {
        let value = self.0.get_pinned_cf(self.column(column), key)?;
        Ok(value.map(|value| T::decode(&*value)).transpose()?)
    }
}
