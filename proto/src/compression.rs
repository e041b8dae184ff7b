//! Compresses and expands data that is whole in memory, with zstd.

use std::io;

/// Build outputs are written once and seldom read, so speed matters more than the last tenth of their size.
pub const LEVEL: i32 = 1;

/// Compresses `data`. Returns `None` unless that saves an eighth, which is worth the time to expand it.
pub fn compress(data: &[u8]) -> Option<Vec<u8>> {
    zstd::bulk::compress(data, LEVEL).ok().filter(|compressed| compressed.len() < data.len() - data.len() / 8)
}

/// Expands `data`, and fails if it would take over `max_bytes`. The caller must bound that size.
pub fn decompress(data: &[u8], max_bytes: u64) -> io::Result<Vec<u8>> {
    zstd::bulk::decompress(data, max_bytes.try_into().map_err(io::Error::other)?)
}
