//! Watches whether the shared store is far from full. The order of eviction then hardly matters, so a use of an entry
//! need seldom be written down.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use headroom_proto::ByteSize;

use super::postgres::Postgres;
use crate::{key::ARCHIVES_SCOPE, size_limits::SizeLimits};

/// Writing this much takes far longer than the time between checks.
const AMPLE: ByteSize = ByteSize::gib(8);
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const USED_BYTES: &str = "SELECT coalesce(sum(bytes), 0)::bigint FROM headroom_tallies WHERE scope <> $1";

pub struct FreeSpace {
    limits: SizeLimits,
    is_ample: AtomicBool,
}

impl FreeSpace {
    /// Starts checking, until the returned value is dropped.
    pub fn watch(database: Postgres, limits: SizeLimits) -> Arc<Self> {
        let (total, free_space) = (limits.total, Arc::new(Self { limits, is_ample: AtomicBool::new(false) }));
        let watched = Arc::downgrade(&free_space);
        tokio::spawn(async move {
            while let Some(free_space) = watched.upgrade().filter(|_| total > AMPLE.0) {
                let used = database
                    .column::<i64>(USED_BYTES, &[&*ARCHIVES_SCOPE])
                    .await
                    .ok()
                    .and_then(|mut rows| rows.pop());
                free_space
                    .is_ample
                    .store(used.is_some_and(|used| used.unsigned_abs() < total - AMPLE.0), Relaxed);
                drop(free_space);
                tokio::time::sleep(CHECK_INTERVAL).await;
            }
        });
        free_space
    }

    /// Returns whether nothing of the instance that has this `scope` can be evicted soon.
    pub fn is_ample_for(&self, scope: &[u8]) -> bool {
        self.is_ample.load(Relaxed) && self.limits.quota(scope).is_none()
    }
}
