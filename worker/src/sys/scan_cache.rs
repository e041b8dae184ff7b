//! Caches the result of a slow scan of the disk, for a time in proportion to its cost.

use std::time::Instant;

use parking_lot::Mutex;

/// A result is kept for this many times as long as its scan took, so scanning takes a twentieth of a core at most.
const TTL_FACTOR: u32 = 20;

pub struct ScanCache<T>(Mutex<Option<(T, Instant)>>);

impl<T> Default for ScanCache<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Clone> ScanCache<T> {
    /// Returns the last result if it is recent, and otherwise calls `scan`. Other callers block meanwhile.
    pub fn get(&self, scan: impl FnOnce() -> T) -> T {
        let mut cached = self.0.lock();
        let started_at = Instant::now();
        match &*cached {
            Some((result, until)) if started_at < *until => result.clone(),
            _ => cached.insert((scan(), started_at + TTL_FACTOR * started_at.elapsed())).0.clone(),
        }
    }
}
