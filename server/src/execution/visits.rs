//! Which instances have actions in which pools. A worker may reach only those instances' blobs.

use std::{collections::HashMap, sync::Arc};

use headroom_proto::{Instance, PoolName};
use parking_lot::Mutex;

type Pair = (PoolName, Instance);

#[derive(Clone, Default)]
pub struct Visits(Arc<Mutex<HashMap<Pair, usize>>>);

/// One action's, until this is dropped.
pub struct Visit(Visits, Pair);

impl Visits {
    pub fn begin(&self, pool: &PoolName, instance: &Instance) -> Visit {
        let pair = (pool.clone(), instance.clone());
        *self.0.lock().entry(pair.clone()).or_default() += 1;
        Visit(self.clone(), pair)
    }

    pub fn includes(&self, pool: &PoolName, instance: &Instance) -> bool {
        self.0.lock().contains_key(&(pool.clone(), instance.clone()))
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let mut counts = self.0.0.lock();
        let left = counts.remove(&self.1).filter(|count| *count > 1);
        counts.extend(left.map(|count| (self.1.clone(), count - 1)));
    }
}
