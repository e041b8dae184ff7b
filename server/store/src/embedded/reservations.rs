//! Counts the bytes of files that are still being written, so that eviction makes space for them too.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use crate::key::Key;

/// The bytes of files that are still being written, by scope.
#[derive(Clone, Default)]
pub struct Reservations(Arc<Mutex<HashMap<Vec<u8>, u64>>>);

/// The part of [`Reservations`] that belongs to one file. Dropping it releases the bytes.
pub struct Reservation {
    all: Reservations,
    scope: Vec<u8>,
    bytes: u64,
}

impl Reservations {
    pub fn begin(&self, key: &Key) -> Reservation {
        Reservation { all: self.clone(), scope: key.scope().into(), bytes: 0 }
    }

    /// Returns the bytes that are reserved in `scope`, and in all scopes.
    pub fn bytes(&self, scope: &[u8]) -> (u64, u64) {
        let all = self.0.lock();
        (all.get(scope).copied().unwrap_or(0), all.values().sum())
    }
}

impl Reservation {
    pub fn resize(&mut self, bytes: u64) {
        let mut all = self.all.0.lock();
        let others = all.remove(&self.scope).unwrap_or(0).saturating_sub(self.bytes);
        all.extend((others + bytes > 0).then(|| (self.scope.clone(), others + bytes)));
        self.bytes = bytes;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}
