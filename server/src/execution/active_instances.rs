//! Counts each instance's actions in each pool. A worker may reach the blobs of only those instances that have an
//! action in its pool.

use std::{collections::HashMap, sync::Arc};

use headroom_proto::{Instance, PoolName};
use parking_lot::Mutex;

type Key = (PoolName, Instance);

/// The number of actions in progress, for each pool and instance that has any.
#[derive(Clone, Default)]
pub struct ActiveInstances(Arc<Mutex<HashMap<Key, usize>>>);

/// Counts one action in [`ActiveInstances`] until it is dropped.
pub struct ActiveAction {
    counts: ActiveInstances,
    key: Key,
}

impl ActiveInstances {
    pub fn add(&self, pool: &PoolName, instance: &Instance) -> ActiveAction {
        let key = (pool.clone(), instance.clone());
        *self.0.lock().entry(key.clone()).or_default() += 1;
        ActiveAction { counts: self.clone(), key }
    }

    pub fn contains(&self, pool: &PoolName, instance: &Instance) -> bool {
        self.0.lock().contains_key(&(pool.clone(), instance.clone()))
    }
}

impl Drop for ActiveAction {
    fn drop(&mut self) {
        let mut counts = self.counts.0.lock();
        let count = counts.remove(&self.key).filter(|count| *count > 1);
        counts.extend(count.map(|count| (self.key.clone(), count - 1)));
    }
}
