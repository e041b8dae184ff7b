//! Encodes the list of paths that a result carries. The list is stored, so its format must not change: zstd over
//! entries that each have a letter for the kind of access, the path, and a NUL.

use std::{collections::BTreeMap, io::Read};

use crate::run::FileAccess;

/// The size of the largest encoded list. A larger one would not fit in a report beside the largest result.
const MAX_ENCODED_BYTES: usize = 512 * 1024;
const MAX_DECODED_BYTES: u64 = 16 << 20;

pub type Paths = BTreeMap<String, FileAccess>;

/// Encodes `paths`. Returns `None` if the list is too long.
pub fn encode(paths: &Paths) -> Option<Vec<u8>> {
    let entries = paths
        .iter()
        .flat_map(|(path, access)| [if *access == FileAccess::Opened { "o" } else { "l" }, path, "\0"]);
    let encoded = zstd::bulk::compress(entries.collect::<String>().as_bytes(), 1).ok()?;
    (encoded.len() <= MAX_ENCODED_BYTES).then_some(encoded)
}

pub fn decode(encoded: &[u8]) -> Option<Paths> {
    let mut text = String::new();
    zstd::Decoder::with_buffer(encoded).ok()?.take(MAX_DECODED_BYTES).read_to_string(&mut text).ok()?;
    let entry = |entry: &str| match entry.split_at_checked(1)? {
        ("o", path) => Some((path.into(), FileAccess::Opened)),
        ("l", path) => Some((path.into(), FileAccess::Stat)),
        _ => None,
    };
    text.split_terminator('\0').map(entry).collect()
}
