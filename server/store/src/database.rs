//! RocksDB's settings, and the keys and values that are stored in it: data format 1.

use std::{os::unix::fs::MetadataExt, path::Path};

use headroom_proto::{ByteSize, Digest, DigestFunction, Instance};
use headroom_support::process;
use rocksdb::{
    BlockBasedIndexType, BlockBasedOptions, Cache, ColumnFamily, ColumnFamilyDescriptor, DB,
    DBCompressionType, Direction, IteratorMode, LogLevel, Options,
};

use super::Result;

const MIB: usize = 1 << 20;
const DISK_BLOCK: u64 = 4096;
/// The length of the rest of a [`Key`].
const AFTER_SCOPE: usize = 34;

/// The column families.
#[derive(Debug, Clone, Copy)]
pub enum Column {
    /// [`Totals`] under the empty key, and a [`Share`] under each instance's [`scope`].
    Totals,
    /// [`Key`] to [`Entry`].
    Entries,
    /// A pack's name to how many of its bytes are live, both big-endian.
    Packs,
    /// Last use, big-endian, and then [`Key`]: the order of eviction.
    Recency,
    /// Files that a crash would leave in doubt.
    Marks,
    Pools,
    History,
    Tokens,
    Journal,
    Activity,
}

const COLUMNS: [&str; 10] =
    ["default", "entries", "packs", "recency", "marks", "pools", "history", "tokens", "journal", "activity"];

/// Starts every key of `instance`: the length of its name, and that name.
pub fn scope(instance: &Instance) -> Vec<u8> {
    let name = instance.as_str().as_bytes();
    let mut scope = Vec::with_capacity(1 + name.len() + AFTER_SCOPE);
    scope.push(u8::try_from(name.len()).unwrap_or(u8::MAX));
    scope.extend(name);
    scope
}

/// What an entry takes beside its bytes, roughly. Its key is stored twice in the database, and in its record.
pub fn overhead(scope: &[u8]) -> u64 {
    192 + 3 * instance_name(scope).len() as u64
}

pub fn instance_name(scope: &[u8]) -> &str {
    std::str::from_utf8(scope.get(1..).unwrap_or_default()).unwrap_or_default()
}

/// Names a blob, a result or a value: the instance's [`scope`], a kind, the function, the hash.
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

    pub fn value(instance: &Instance, name: &str) -> Self {
        Self::new(instance, b'v', &DigestFunction::Sha256.digest(name.as_bytes()))
    }

    fn new(instance: &Instance, kind: u8, digest: &Digest) -> Self {
        let function = match digest.function {
            DigestFunction::Sha256 => b's',
            DigestFunction::Blake3 => b'3',
        };
        let mut key = scope(instance);
        key.extend([kind, function]);
        key.extend(digest.hash);
        Self(key.into())
    }

    pub fn scope(&self) -> &[u8] {
        self.0.split_last_chunk::<AFTER_SCOPE>().map_or(&[], |(scope, _)| scope)
    }

    pub fn is_result(&self) -> bool {
        self.0.get(self.scope().len()) == Some(&b'r')
    }

    /// The digest under this key, given its size. `None` unless it is a blob.
    pub fn digest(&self, size: u64) -> Option<Digest> {
        let (start, hash) = self.0.split_last_chunk()?;
        let function = match start.last_chunk()? {
            b"bs" => DigestFunction::Sha256,
            b"b3" => DigestFunction::Blake3,
            _ => return None,
        };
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
    /// The id of the file with the bytes, unless they are in a pack.
    #[prost(bytes = "vec", tag = "3")]
    pub file: Vec<u8>,
    #[prost(message, optional, tag = "4")]
    pub spot: Option<Spot>,
}

/// Where a record is.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Spot {
    #[prost(fixed64, tag = "1")]
    pub pack: u64,
    #[prost(uint64, tag = "2")]
    pub offset: u64,
    /// The CRC-32 of its key and data.
    #[prost(fixed32, tag = "3")]
    pub checksum: u32,
}

impl Entry {
    /// What it counts for against the limits.
    pub fn cost(&self, key: &Key) -> u64 {
        overhead(key.scope())
            + if self.file.is_empty() { self.size } else { self.size.next_multiple_of(DISK_BLOCK) }
    }

    pub fn has_same_bytes(&self, other: &Self) -> bool {
        self.file == other.file && self.spot == other.spot
    }
}

/// One instance's part of the [`Totals`].
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Share {
    #[prost(uint64, tag = "1")]
    pub bytes: u64,
    #[prost(uint64, tag = "2")]
    pub entries: u64,
    /// None of its entries was last used before this.
    #[prost(fixed64, tag = "3")]
    pub oldest_use: u64,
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
    /// Its logs and the files that it rewrites are sized to be a small part of `limit`.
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
        // Also bounds the log that start-up replays.
        options.set_max_total_wal_size((2 * buffer).min(12 * MIB) as u64);
        options.set_target_file_size_base(buffer as u64);
        options.set_max_bytes_for_level_base(4 * buffer as u64);
        options.set_max_manifest_file_size(buffer);
        options.set_manifest_preallocation_size(0);
        options.set_max_open_files((process::file_limit() / 8).min(512).try_into().unwrap_or(512));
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

    /// The entries whose keys start with `prefix`, as they are now.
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

    /// What its files take, with all that it has yet to clear away.
    pub fn disk_bytes(&self) -> u64 {
        let files = std::fs::read_dir(self.0.path()).into_iter().flatten().flatten();
        files.filter_map(|file| file.metadata().ok()).map(|file| file.blocks() * 512).sum()
    }

    pub fn message<T: prost::Message + Default>(&self, column: Column, key: &[u8]) -> Result<Option<T>> {
        let value = self.0.get_pinned_cf(self.column(column), key)?;
        Ok(value.map(|value| T::decode(&*value)).transpose()?)
    }
}
