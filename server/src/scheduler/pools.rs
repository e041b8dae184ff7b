//! The pools that the farm knows of, whether or not they have workers now, and which one an action
//! belongs in.

use std::{collections::BTreeMap, fmt::Write, time::Duration};

use headroom_proto::{
    ByteSize, PoolName,
    platform::{Constraints, Facts, Requirements},
    suggestion,
};

use super::{Time, WorkerSpec};

/// A worker counts towards its pool's largest capacity for this long after it was last seen.
const CAPACITY_LIFETIME: Duration = Duration::from_hours(24);
const MOST_POOLS: usize = 256;
const MOST_KINDS: usize = 256;
/// Facts on which all of a pool's workers must agree, or one action could mean two ABIs.
const IDENTITY: [&str; 2] = ["os", "arch"];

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
}

/// What is stored about a pool, under its name: the kinds of worker that it has had.
#[derive(Clone, PartialEq, prost::Message)]
pub struct PoolRecord {
    #[prost(message, repeated, tag = "1")]
    kinds: Vec<KindRecord>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct KindRecord {
    #[prost(btree_map = "string, string", tag = "1")]
    facts: BTreeMap<String, String>,
    #[prost(uint64, tag = "2")]
    capacity: u64,
    #[prost(uint64, tag = "3")]
    last_seen_seconds: u64,
    #[prost(string, tag = "4")]
    last_worker: String,
}

#[derive(Debug, Clone)]
struct Kind {
    facts: Facts,
    capacity: ByteSize,
    last_seen: Time,
    last_worker: String,
}

#[derive(Debug, Clone, Default)]
pub struct Pools {
    /// In the operator's order.
    configured: Vec<PoolConfig>,
    /// Has an entry for every known pool.
    kinds: BTreeMap<PoolName, Vec<Kind>>,
}

impl Pools {
    pub fn new(configured: Vec<PoolConfig>, stored: Vec<(PoolName, PoolRecord)>) -> Self {
        let names = configured.iter().map(|pool| pool.name.clone()).chain([PoolName::default()]);
        let mut kinds: BTreeMap<_, _> = names.map(|name| (name, Vec::new())).collect();
        for (name, record) in stored {
            let restore = |kind: KindRecord| {
                Some(Kind {
                    facts: Facts::parse(kind.facts).ok()?,
                    capacity: ByteSize(kind.capacity),
                    last_seen: Time(Duration::from_secs(kind.last_seen_seconds)),
                    last_worker: kind.last_worker,
                })
            };
            kinds.insert(name, record.kinds.into_iter().filter_map(restore).collect());
        }
        Self { configured, kinds }
    }

    pub fn record(&self, pool: &PoolName) -> PoolRecord {
        let kinds = self.kinds_of(pool).iter().map(|kind| KindRecord {
            facts: kind.facts.as_map().clone(),
            capacity: kind.capacity.0,
            last_seen_seconds: kind.last_seen.0.as_secs(),
            last_worker: kind.last_worker.clone(),
        });
        PoolRecord { kinds: kinds.collect() }
    }

    pub fn names(&self) -> impl Iterator<Item = &PoolName> {
        self.kinds.keys()
    }

    /// Checks that a worker belongs in the pool that it names.
    pub fn admit(&self, worker: &WorkerSpec) -> Result<(), String> {
        let pool = &worker.pool;
        if !self.kinds.contains_key(pool) && self.kinds.len() >= MOST_POOLS {
            return Err(format!(
                "the farm has {MOST_POOLS} pools, and can have no more. Join one of them with --pool"
            ));
        }
        let declared = self.config(pool).into_iter().flat_map(|config| config.facts.as_map());
        let declared = declared.map(|(name, value)| (name.as_str(), value.as_str()));
        let first = self.kinds_of(pool).first();
        let inherited = IDENTITY.into_iter().filter_map(|name| Some((name, first?.facts.get(name)?)));
        match declared.chain(inherited).find(|(name, value)| !worker.facts.provides(name, value)) {
            None => Ok(()),
            Some((name, value)) => Err(format!(
                "pool \"{pool}\" has {name}={value}, but worker {} has {}. \
                 Join another pool with --pool, or correct the fact with --fact",
                worker.name,
                worker
                    .facts
                    .get(name)
                    .map_or_else(|| format!("no fact {name:?}"), |own| format!("{name}={own}"))
            )),
        }
    }

    /// Remembers a worker. What the same worker was before is forgotten.
    pub(super) fn note(&mut self, worker: &WorkerSpec, now: Time) {
        let kinds = self.kinds.entry(worker.pool.clone()).or_default();
        kinds.retain(|kind| {
            kind.last_worker != worker.name
                && (kind.capacity, &kind.facts) != (worker.capacity, &worker.facts)
        });
        kinds.push(Kind {
            facts: Facts::clone(&worker.facts),
            capacity: worker.capacity,
            last_seen: now,
            last_worker: worker.name.clone(),
        });
        if kinds.len() > MOST_KINDS {
            kinds.remove(0);
        }
    }

    /// The greatest capacity that is configured, or was seen within a day.
    pub fn largest(&self, pool: &PoolName, constraints: &Constraints, now: Time) -> Option<ByteSize> {
        let recent = (self.kinds_of(pool).iter())
            .filter(|kind| now.since(kind.last_seen) <= CAPACITY_LIFETIME && constraints.met_by(&kind.facts));
        recent.map(|kind| kind.capacity).chain(self.config(pool).and_then(|config| config.capacity)).max()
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

    /// The one pool for an action. The error completes a sentence that begins with the action's name.
    pub fn resolve(&self, wanted: &Requirements, now: Time) -> Result<PoolName, String> {
        let is_asked_for = |pool: &&PoolName| wanted.pool.as_ref().is_none_or(|name| name == *pool);
        let provides_image = |pool: &&PoolName| {
            let images = self.config(pool).map(|config| config.images.as_slice()).unwrap_or_default();
            wanted.image.as_ref().is_none_or(|image| images.iter().any(|glob| glob.is_match(image)))
        };
        let possible = || self.names().filter(is_asked_for).filter(provides_image);
        let mut matches: Vec<_> = possible().filter(|pool| self.matches(pool, &wanted.constraints)).collect();
        if matches.is_empty() && (wanted.pool.is_some() || self.kinds.values().all(Vec::is_empty)) {
            // Until its first worker joins, a pool may turn out to have anything that is not declared.
            matches = possible().filter(|pool| self.may_come_to_match(pool, &wanted.constraints)).collect();
        }

        let default = matches.iter().copied().find(|pool| **pool == PoolName::default());
        let only = matches.first().copied().filter(|_| matches.len() == 1);
        let first_configured =
            self.configured.iter().map(|pool| &pool.name).find(|pool| matches.contains(pool));
        let Some(pool) = default.or(only).or(first_configured) else {
            if matches.is_empty() {
                return Err(self.explain_no_match(wanted));
            }
            let names: Vec<_> = matches.iter().map(|pool| pool.as_str()).collect();
            return Err(format!(
                "asks for {wanted}, which several pools have: {}. Choose one with the exec property Pool.",
                names.join(", ")
            ));
        };
        match self.largest(pool, &wanted.constraints, now) {
            Some(largest) if wanted.memory > largest => Err(format!(
                "declares {} of memory, but the largest worker in pool \"{pool}\" has {largest}. \
                 Add a larger worker, or lower the action's `memory` property.",
                wanted.memory
            )),
            _ => Ok(pool.clone()),
        }
    }

    fn matches(&self, pool: &PoolName, constraints: &Constraints) -> bool {
        constraints.iter().next().is_none() || self.facts_of(pool).any(|facts| constraints.met_by(facts))
    }

    fn may_come_to_match(&self, pool: &PoolName, constraints: &Constraints) -> bool {
        let agrees = |declared: &Facts| {
            constraints
                .iter()
                .all(|(name, value)| declared.get(name).is_none() || declared.provides(name, value))
        };
        self.kinds_of(pool).is_empty() && self.facts_of(pool).all(agrees)
    }

    fn explain_no_match(&self, wanted: &Requirements) -> String {
        let mut text = format!("asks for {wanted}, which no pool has.");
        if let Some(pool) = wanted.pool.as_ref().filter(|pool| !self.kinds.contains_key(pool)) {
            text += &suggestion(pool.as_str(), self.names().map(PoolName::as_str));
        }
        for pool in self.names().take(32) {
            let mut has: Vec<_> =
                self.common_facts(pool).iter().map(|(name, value)| format!("{name}={value}")).collect();
            let images = self.config(pool).into_iter().flat_map(|config| &config.images);
            has.extend(images.map(|image| format!("container-image={}", image.glob())));
            let has = if has.is_empty() {
                "has had no worker yet".into()
            } else {
                format!("has {}", has.join(", "))
            };
            _ = write!(text, "\n  pool \"{pool}\" {has}");
        }
        text +=
            "\nChange the action's exec properties, or start a worker that has them (see --pool and --fact).";
        if wanted.image.is_some() {
            text += " To let a pool stand in for an image, list it under `images` for that pool in the server's config.";
        }
        text
    }

    /// Those of its workers, or until it has had one, those declared.
    fn facts_of(&self, pool: &PoolName) -> impl Iterator<Item = &Facts> {
        let kinds = self.kinds_of(pool);
        let declared = self.config(pool).filter(|_| kinds.is_empty()).map(|config| &config.facts);
        kinds.iter().map(|kind| &kind.facts).chain(declared)
    }

    fn kinds_of(&self, pool: &PoolName) -> &[Kind] {
        self.kinds.get(pool).map(Vec::as_slice).unwrap_or_default()
    }

    fn config(&self, pool: &PoolName) -> Option<&PoolConfig> {
        self.configured.iter().find(|config| config.name == *pool)
    }
}
