//! This module holds the first guesses that Headroom ships, so that a new farm knows the heavy files of XLA.
//!
//! `make record-xla-guesses` measures the files, and writes xla.tsv.

use std::{collections::HashMap, sync::LazyLock, time::Duration};

use headroom_proto::ByteSize;

/// The peak and the time of each file, by its path from the directory `xla` or `tsl`.
static GUESSES: LazyLock<HashMap<&str, (ByteSize, Duration)>> = LazyLock::new(|| {
    let parse = |row: &'static str| {
        let [source, peak, millis] = row.split('\t').collect::<Vec<_>>()[..] else { return None };
        Some((source, (ByteSize(peak.parse().ok()?), Duration::from_millis(millis.parse().ok()?))))
    };
    include_str!("xla.tsv").lines().skip(1).filter_map(parse).collect()
});

/// Returns the peak and the time of compiling `source`, if it is a file of XLA. Each project has XLA under another
/// prefix, such as `tensorflow/compiler/`, so any prefix is ignored.
pub fn guess_for(source: &str) -> Option<(ByteSize, Duration)> {
    let mut suffixes = std::iter::successors(Some(source), |path| Some(path.split_once('/')?.1));
    suffixes.find_map(|suffix| GUESSES.get(suffix).copied())
}
