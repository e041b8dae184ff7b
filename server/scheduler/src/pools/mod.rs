//! The pools that the farm knows of, whether or not they have workers now.

mod membership;
mod record;
mod resolve;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use headroom_proto::{
    ByteSize, PoolName,
    platform::{Constraints, Facts, Identity},
    suggestion, v1,
};

pub use record::PoolRecord;

use super::{ProvisioningLimits, Time, WorkerSpec};

/// A worker counts towards its pool's largest capacity for this long after it was last seen.
const CAPACITY_LIFETIME: Duration = Duration::from_hours(24);
const MAX_KINDS: usize = 256;

/// What the operator says about a pool.
#[derive(Debug, Clone, Default)]
pub struct PoolConfig {
    pub name: PoolName,
    /// Every worker must have these.
    pub facts: Facts,
    /// The `container-image` values that its workers stand in for.
    pub images: Vec<globset::GlobMatcher>,
    /// Its largest worker's capacity, whether or not that one is running.
    pub capacity: Option<ByteSize>,
    /// While it has no worker to check a cached result, its hosts are taken to be as they were last seen.
    pub allows_unchecked_hits: bool,
    /// Set if its workers are started when actions wait.
    pub hiring: Option<ProvisioningLimits>,
}

/// What one worker has. It is cheap to clone.
#[derive(Debug, Clone, Default)]
pub struct Platform {
    pub facts: Arc<Facts>,
    pub toolset: Arc<v1::Toolset>,
    pub fingerprint: Arc<str>,
}

impl Platform {
    pub fn new(facts: Arc<Facts>, toolset: Arc<v1::Toolset>) -> Self {
        Self { fingerprint: Identity::of(&facts, &toolset).fingerprint().into(), facts, toolset }
    }

    fn differences_from(&self, expected: &Self) -> Vec<String> {
        Identity::of(&self.facts, &self.toolset)
            .differences_from(&Identity::of(&expected.facts, &expected.toolset))
    }
}

#[derive(Debug, Clone)]
struct Kind {
    facts: Facts,
    capacity: ByteSize,
    last_seen: Time,
    last_worker: String,
}

#[derive(Debug, Clone, Default)]
struct Known {
    kinds: Vec<Kind>,
    accepted: Option<Platform>,
    /// One for each fingerprint that was turned away, the latest last.
    refused: Vec<WorkerSpec>,
    /// When a worker last found that files of its host had changed.
    host_changed_at_ms: u64,
}

#[derive(Debug, Clone, Default)]
pub struct Pools {
    /// In the operator's order.
    configured: Vec<PoolConfig>,
    known: BTreeMap<PoolName, Known>,
}

impl Pools {
    pub fn new(configured: Vec<PoolConfig>, stored: Vec<(PoolName, PoolRecord)>) -> Self {
        let names = configured.iter().map(|pool| pool.name.clone()).chain([PoolName::default()]);
        let stored = stored.into_iter().map(|(name, record)| (name, record.into()));
        let known = names.map(|name| (name, Known::default())).chain(stored).collect();
        Self { configured, known }
    }

    /// `None` if there is nothing to remember.
    pub fn record(&self, pool: &PoolName) -> Option<PoolRecord> {
        self.known.get(pool).filter(|known| known.accepted.is_some()).map(PoolRecord::from)
    }

    pub fn names(&self) -> impl Iterator<Item = &PoolName> {
        self.known.keys()
    }

    /// Those of the pools that have had a worker.
    pub fn platforms(&self) -> impl Iterator<Item = (&PoolName, &Platform)> {
        self.known.iter().filter_map(|(name, known)| Some((name, known.accepted.as_ref()?)))
    }

    pub fn platform(&self, pool: &PoolName) -> Option<&Platform> {
        self.known.get(pool)?.accepted.as_ref()
    }

    pub fn allows_unchecked_hits(&self, pool: &PoolName) -> bool {
        self.config(pool).is_some_and(|config| config.allows_unchecked_hits)
    }

    pub fn host_changed_at_ms(&self, pool: &PoolName) -> u64 {
        self.known.get(pool).map_or(0, |known| known.host_changed_at_ms)
    }

    pub(super) fn note_host_change(&mut self, pool: &PoolName, at_ms: u64) {
        self.known.entry(pool.clone()).and_modify(|known| known.host_changed_at_ms = at_ms);
    }

    /// Forgets what a worker of this name was before.
    pub(super) fn forget_worker(&mut self, worker: &WorkerSpec) {
        if let Some(known) = self.known.get_mut(&worker.pool) {
            known.kinds.retain(|kind| kind.last_worker != worker.name);
        }
    }

    pub(super) fn note(&mut self, worker: &WorkerSpec, now: Time) {
        let Known { kinds, accepted, .. } = self.known.entry(worker.pool.clone()).or_default();
        let facts = &*worker.platform.facts;
        *accepted = Some(worker.platform.clone());
        kinds.retain(|kind| (kind.capacity, &kind.facts) != (worker.capacity, facts));
        kinds.push(Kind {
            facts: facts.clone(),
            capacity: worker.capacity,
            last_seen: now,
            last_worker: worker.name.clone(),
        });
        if kinds.len() > MAX_KINDS {
            kinds.remove(0);
        }
    }

    /// The greatest capacity that is configured, or was seen within a day.
    pub fn largest(&self, pool: &PoolName, constraints: &Constraints, now: Time) -> Option<ByteSize> {
        let recent = (self.kinds_of(pool).iter())
            .filter(|kind| now.since(kind.last_seen) <= CAPACITY_LIFETIME && constraints.met_by(&kind.facts));
        let hirable = self.hiring(pool).map(|hiring| hiring.largest);
        let configured = self.config(pool).and_then(|config| config.capacity).max(hirable);
        recent.map(|kind| kind.capacity).chain(configured).max()
    }

    pub(super) fn hiring(&self, pool: &PoolName) -> Option<ProvisioningLimits> {
        self.config(pool)?.hiring
    }

    /// The facts that all of a pool's workers have had.
    pub fn common_facts(&self, pool: &PoolName) -> BTreeMap<String, String> {
        let mut all = self.facts_of(pool);
        let mut common = all.next().map(|facts| facts.as_map().clone()).unwrap_or_default();
        for facts in all {
            common.retain(|name, value| facts.get(name) == Some(value));
        }
        common
    }

    /// As `headroom pool` shows it. The toolset is left to the caller, since it is slow to copy.
    pub fn describe(&self, pool: &PoolName) -> Result<v1::Pool, String> {
        let known = self.known.get(pool).ok_or_else(|| self.unknown(pool))?;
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

    fn unknown(&self, pool: &PoolName) -> String {
        let names: Vec<_> = self.names().map(PoolName::as_str).take(32).collect();
        let hint = suggestion(pool.as_str(), self.names().map(PoolName::as_str));
        format!("there is no pool \"{pool}\".{hint} The farm has: {}", names.join(", "))
    }

    /// Those of its workers, or until it has had one, those declared.
    fn facts_of(&self, pool: &PoolName) -> impl Iterator<Item = &Facts> {
        let kinds = self.kinds_of(pool);
        let declared = self.config(pool).filter(|_| kinds.is_empty()).map(|config| &config.facts);
        kinds.iter().map(|kind| &kind.facts).chain(declared)
    }

    fn kinds_of(&self, pool: &PoolName) -> &[Kind] {
        self.known.get(pool).map(|known| known.kinds.as_slice()).unwrap_or_default()
    }

    fn images(&self, pool: &PoolName) -> &[globset::GlobMatcher] {
        self.config(pool).map(|config| config.images.as_slice()).unwrap_or_default()
    }

    fn config(&self, pool: &PoolName) -> Option<&PoolConfig> {
        self.configured.iter().find(|config| config.name == *pool)
    }
}
