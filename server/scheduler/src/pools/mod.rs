//! This module holds the pools that the farm knows of, whether or not they have workers now.

mod admission;
mod config;
mod record;
mod resolve;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use headroom_proto::{
    ByteSize, PoolName,
    platform::{Constraints, Facts, PROPERTIES},
    v1,
};

pub use config::{PoolConfig, ProvisioningLimits};
pub use record::PoolRecord;

use crate::{
    reasons::CommandError,
    spec::{Platform, WorkerSpec},
    time::Time,
};

/// How long a worker counts towards its pool's largest capacity after it was last seen.
const CAPACITY_LIFETIME: Duration = Duration::from_hours(24);
const MAX_WORKER_TYPES: usize = 256;

/// The farm's pools: what the config says of them, and what their workers have shown.
#[derive(Debug, Clone, Default)]
pub struct Pools {
    /// The configured pools, in the operator's order.
    configured: Vec<PoolConfig>,
    /// Every pool: the default one, the configured ones, and those that workers have created.
    known: BTreeMap<PoolName, KnownPool>,
}

/// The knowledge of one pool that comes from its workers.
#[derive(Debug, Clone, Default)]
struct KnownPool {
    worker_types: Vec<WorkerType>,
    /// The platform of the latest worker that joined, whose fingerprint is the pool's.
    accepted: Option<Platform>,
    /// A worker for each fingerprint that was refused, the latest last.
    refused: Vec<WorkerSpec>,
    /// The wall-clock time at which a worker last found that files of its host had changed.
    host_changed_at_ms: u64,
}

/// A combination of facts and capacity that a worker of the pool has had.
#[derive(Debug, Clone)]
struct WorkerType {
    facts: Facts,
    capacity: ByteSize,
    last_seen: Time,
    /// The name of the latest worker of this type.
    last_worker: String,
}

impl Pools {
    /// Creates the pools from the config and from the records that an earlier server stored. The default pool always
    /// exists.
    pub fn new(configured: Vec<PoolConfig>, stored: Vec<(PoolName, PoolRecord)>) -> Self {
        let names = configured.iter().map(|pool| pool.name.clone()).chain([PoolName::default()]);
        let stored = stored.into_iter().map(|(name, record)| (name, record.into()));
        let known = names.map(|name| (name, KnownPool::default())).chain(stored).collect();
        Self { configured, known }
    }

    /// Returns the record to store for `pool`, or `None` if there is nothing to remember.
    pub fn record(&self, pool: &PoolName) -> Option<PoolRecord> {
        self.known.get(pool).filter(|known| known.accepted.is_some()).map(PoolRecord::from)
    }

    /// Returns the names of all pools, in sorted order.
    pub fn names(&self) -> impl Iterator<Item = &PoolName> {
        self.known.keys()
    }

    /// Returns the name and the platform of each pool that has had a worker.
    pub fn platforms(&self) -> impl Iterator<Item = (&PoolName, &Platform)> {
        self.known.iter().filter_map(|(name, known)| Some((name, known.accepted.as_ref()?)))
    }

    /// Returns the platform of `pool`, or `None` if the pool has had no worker.
    pub fn platform(&self, pool: &PoolName) -> Option<&Platform> {
        self.known.get(pool)?.accepted.as_ref()
    }

    /// Returns whether the config sets [`PoolConfig::allows_unchecked_hits`] for `pool`.
    pub fn allows_unchecked_hits(&self, pool: &PoolName) -> bool {
        self.config(pool).is_some_and(|config| config.allows_unchecked_hits)
    }

    /// Returns the wall-clock time at which host files of `pool` were last found changed, or zero if they never were.
    pub fn host_changed_at_ms(&self, pool: &PoolName) -> u64 {
        self.known.get(pool).map_or(0, |known| known.host_changed_at_ms)
    }

    /// Describes `pool` as `headroom pool` shows it, or fails with a message if there is no such pool. The toolset is
    /// left to the caller, since it is slow to copy.
    pub fn describe(&self, pool: &PoolName) -> Result<v1::Pool, String> {
        let known = self.known.get(pool).ok_or_else(|| self.unknown_pool(pool).to_string())?;
        let accepted = known.accepted.clone().unwrap_or_default();
        let refused = known.refused.iter().map(|worker| v1::RefusedWorker {
            name: worker.name.clone(),
            fingerprint: worker.platform.fingerprint.to_string(),
            differences: worker.platform.differences_from(&accepted),
        });
        Ok(v1::Pool {
            name: pool.to_string(),
            fingerprint: accepted.fingerprint.to_string(),
            facts: self.common_facts(pool),
            images: self.images(pool).iter().map(|image| image.glob().to_string()).collect(),
            refused: refused.collect(),
            ..Default::default()
        })
    }

    pub(crate) fn record_host_change(&mut self, pool: &PoolName, at_ms: u64) {
        self.known.entry(pool.clone()).and_modify(|known| known.host_changed_at_ms = at_ms);
    }

    /// Records that `worker` was seen in its pool at `now`, and creates the pool if it is new.
    pub(crate) fn record_worker(&mut self, worker: &WorkerSpec, now: Time) {
        let KnownPool { worker_types, accepted, .. } = self.known.entry(worker.pool.clone()).or_default();
        let facts = &*worker.platform.facts;
        *accepted = Some(worker.platform.clone());
        worker_types.retain(|other| (other.capacity, &other.facts) != (worker.capacity, facts));
        worker_types.push(WorkerType {
            facts: facts.clone(),
            capacity: worker.capacity,
            last_seen: now,
            last_worker: worker.name.clone(),
        });
        if worker_types.len() > MAX_WORKER_TYPES {
            worker_types.remove(0);
        }
    }

    /// Forgets the facts and the capacity that a worker of this name had before.
    pub(crate) fn forget_worker(&mut self, worker: &WorkerSpec) {
        if let Some(known) = self.known.get_mut(&worker.pool) {
            known.worker_types.retain(|worker_type| worker_type.last_worker != worker.name);
        }
    }

    /// Drops all that was learned of `pool`, and keeps the pool itself.
    pub(crate) fn reset(&mut self, pool: &PoolName) {
        self.known.insert(pool.clone(), KnownPool::default());
    }

    /// Removes `pool`. The default pool and the configured pools are only reset.
    pub(crate) fn forget_pool(&mut self, pool: &PoolName) -> Result<(), CommandError> {
        self.known.remove(pool).ok_or_else(|| self.unknown_pool(pool))?;
        if *pool == PoolName::default() || self.config(pool).is_some() {
            self.reset(pool);
        }
        Ok(())
    }

    /// Returns the greatest capacity that is configured for `pool`, or that a worker which meets `constraints` has had
    /// within [`CAPACITY_LIFETIME`].
    pub(crate) fn max_capacity(
        &self,
        pool: &PoolName,
        constraints: &Constraints,
        now: Time,
    ) -> Option<ByteSize> {
        let recent = self.worker_types(pool).iter().filter(|worker_type| {
            now.since(worker_type.last_seen) <= CAPACITY_LIFETIME && constraints.met_by(&worker_type.facts)
        });
        let provisionable = self.provisioning_limits(pool).map(|limits| limits.max_capacity);
        let configured = self.config(pool).and_then(|config| config.capacity).max(provisionable);
        recent.map(|worker_type| worker_type.capacity).chain(configured).max()
    }

    /// Returns the limits on new workers, if the workers of `pool` are started on demand.
    pub(crate) fn provisioning_limits(&self, pool: &PoolName) -> Option<ProvisioningLimits> {
        self.config(pool)?.provisioning
    }

    /// Returns the facts that all workers of `pool` have had.
    pub(crate) fn common_facts(&self, pool: &PoolName) -> BTreeMap<String, String> {
        let mut fact_sets = self.fact_sets(pool);
        let mut common = fact_sets.next().map(|facts| facts.as_map().clone()).unwrap_or_default();
        for facts in fact_sets {
            common.retain(|name, value| facts.get(name) == Some(value));
        }
        common
    }

    /// Returns the names of the facts of all pools, and of the exec properties that Headroom itself reads.
    pub(crate) fn known_fact_names(&self) -> BTreeSet<String> {
        let facts =
            self.names().flat_map(|pool| self.fact_sets(pool)).flat_map(|facts| facts.as_map().keys());
        let distinct: BTreeSet<_> = facts.map(String::as_str).chain(PROPERTIES).collect();
        distinct.into_iter().map(str::to_owned).collect()
    }

    fn unknown_pool(&self, pool: &PoolName) -> CommandError {
        CommandError::UnknownPool { pool: pool.clone(), known: self.names().cloned().collect() }
    }

    /// Returns the facts of each type of worker in `pool`, or the declared facts until the pool has had a worker.
    fn fact_sets(&self, pool: &PoolName) -> impl Iterator<Item = &Facts> {
        let worker_types = self.worker_types(pool);
        let declared = self.config(pool).filter(|_| worker_types.is_empty()).map(|config| &config.facts);
        worker_types.iter().map(|worker_type| &worker_type.facts).chain(declared)
    }

    fn worker_types(&self, pool: &PoolName) -> &[WorkerType] {
        self.known.get(pool).map(|known| known.worker_types.as_slice()).unwrap_or_default()
    }

    fn images(&self, pool: &PoolName) -> &[globset::GlobMatcher] {
        self.config(pool).map(|config| config.images.as_slice()).unwrap_or_default()
    }

    fn config(&self, pool: &PoolName) -> Option<&PoolConfig> {
        self.configured.iter().find(|config| config.name == *pool)
    }
}
