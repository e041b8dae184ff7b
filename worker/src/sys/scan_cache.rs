//! Keeps the outcome of a slow look at the disk for a time in proportion to its cost.

use std::time::Instant;

use parking_lot::Mutex;

/// An outcome is kept for this many times as long as it took, so looking takes a twentieth of a core at most.
const LIFETIME_FACTOR: u32 = 20;

pub struct Memo<T>(Mutex<Option<(T, Instant)>>);

impl<T> Default for Memo<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Clone> Memo<T> {
    /// Returns the last outcome if it is recent, and otherwise calls `look`. Other callers block meanwhile.
    pub fn get(&self, look: impl FnOnce() -> T) -> T {
        let mut kept = self.0.lock();
        let began = Instant::now();
        match &*kept {
            Some((outcome, until)) if began < *until => outcome.clone(),
            _ => kept.insert((look(), began + LIFETIME_FACTOR * began.elapsed())).0.clone(),
        }
    }
}
