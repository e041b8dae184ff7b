//! This module chooses the one pool in which an action belongs, or finds the reason why there is none.

use headroom_proto::{
    PoolName,
    platform::{Constraints, Facts, ImageRequest, Requirements},
};

use super::Pools;
use crate::{
    reasons::{PoolSummary, ResolveError},
    time::Time,
};

const XLA_GPU_POOL: &str = "gpu-pool";

impl Pools {
    /// Returns the pool of an action, and checks that the pool has a worker with the memory that the action declares.
    /// An error completes a sentence that begins with the action's name.
    pub fn resolve(&self, wanted: &Requirements, now: Time) -> Result<PoolName, String> {
        let pool = self.select(wanted).and_then(|pool| self.check_declared_memory(pool, wanted, now));
        pool.cloned().map_err(|error| error.to_string())
    }

    /// Returns the pool of an action as [`Self::resolve`] does, but ignores the memory that the action declares.
    pub fn resolve_ignoring_memory(&self, wanted: &Requirements) -> Result<PoolName, String> {
        self.select(wanted).cloned().map_err(|error| error.to_string())
    }

    /// Takes the image out of `wanted` if a worker has to run the action in it. The image stays if the config lets a
    /// pool stand in for it.
    pub fn take_image(&self, wanted: &mut Requirements) -> Option<ImageRequest> {
        let named = wanted.pool.as_ref().filter(|name| self.known.contains_key(*name));
        let mut pools = self.names().filter(|pool| named.is_none_or(|named| named == *pool));
        let image = wanted.image.as_ref()?;
        let has_stand_in = pools.any(|pool| self.images(pool).iter().any(|glob| glob.is_match(image)));
        if has_stand_in { None } else { wanted.take_image() }
    }

    /// Returns the architecture of the workers of `pool`, as they have reported it or else as the config declares it.
    pub fn arch(&self, pool: &PoolName) -> Option<&str> {
        self.fact_sets(pool).find_map(|facts| facts.get("arch"))
    }

    /// Returns whether `pool` has GPUs to lease, or may turn out to have them because it has had no worker yet.
    pub fn may_have_gpus(&self, pool: &PoolName) -> bool {
        let worker_types = self.worker_types(pool);
        worker_types.is_empty() || worker_types.iter().any(|worker_type| worker_type.facts.count("gpus") > 0)
    }

    /// Selects among the pools that match `wanted`: the default pool, or else the only match, or else the first match
    /// in the config.
    fn select<'a>(&'a self, wanted: &'a Requirements) -> Result<&'a PoolName, ResolveError<'a>> {
        // The test macros of JAX and XLA name Google's pool, and their users cannot change that.
        let means_any_gpu_pool = |name: &PoolName| {
            name.as_str() == XLA_GPU_POOL
                && !self.known.contains_key(name)
                && wanted.constraints.iter().any(|pair| pair == ("dockerruntime", "nvidia"))
        };
        let required = wanted.pool.as_ref().filter(|name| !means_any_gpu_pool(name));
        let has_required_name = |pool: &&PoolName| required.is_none_or(|name| name == *pool);
        let provides_image = |pool: &&PoolName| {
            wanted
                .image
                .as_ref()
                .is_none_or(|image| self.images(pool).iter().any(|glob| glob.is_match(image)))
        };
        let candidates = || self.names().filter(has_required_name).filter(provides_image);
        let mut matches: Vec<_> =
            candidates().filter(|pool| self.matches(pool, &wanted.constraints)).collect();
        if matches.is_empty() {
            matches =
                candidates().filter(|pool| self.may_match_later(pool, wanted, required.is_some())).collect();
        }
        if matches.is_empty() {
            let pools = self.names().map(|name| self.summary(name)).collect();
            return Err(ResolveError::NoMatch { wanted, pools, known_facts: self.known_fact_names() });
        }

        let default = matches.iter().copied().find(|pool| **pool == PoolName::default());
        let only = matches.first().copied().filter(|_| matches.len() == 1);
        let first_configured =
            self.configured.iter().map(|pool| &pool.name).find(|pool| matches.contains(pool));
        let Some(pool) = default.or(only).or(first_configured) else {
            return Err(ResolveError::Ambiguous { wanted, pools: matches });
        };
        if let Some((_, expected)) = wanted.fingerprint.as_ref().filter(|(named, _)| named == pool)
            && self.platform(pool).is_some_and(|platform| *platform.fingerprint != **expected)
        {
            return Err(ResolveError::StaleFingerprint { pool });
        }
        Ok(pool)
    }

    /// Returns `pool`, unless the action declares more memory than the pool's largest worker has.
    fn check_declared_memory<'a>(
        &self,
        pool: &'a PoolName,
        wanted: &Requirements,
        now: Time,
    ) -> Result<&'a PoolName, ResolveError<'a>> {
        match self.max_capacity(pool, &wanted.constraints, now) {
            Some(max_capacity) if wanted.memory > max_capacity => {
                Err(ResolveError::DeclaredMemoryTooLarge { declared: wanted.memory, pool, max_capacity })
            }
            _ => Ok(pool),
        }
    }

    fn matches(&self, pool: &PoolName, constraints: &Constraints) -> bool {
        constraints.iter().next().is_none() || self.fact_sets(pool).any(|facts| constraints.met_by(facts))
    }

    /// Returns whether an action should wait for the first worker of `pool`. Until that worker joins, the pool may turn
    /// out to have any fact that is not declared. The wait is worthwhile only if something points to this pool, or if
    /// no pool has had a worker.
    fn may_match_later(&self, pool: &PoolName, wanted: &Requirements, is_named: bool) -> bool {
        let no_facts = Facts::default();
        let declared = self.config(pool).map_or(&no_facts, |config| &config.facts);
        let declared_constraints: Vec<_> =
            wanted.constraints.iter().filter(|(name, _)| declared.get(name).is_some()).collect();
        let is_worth_waiting = is_named
            || wanted.image.is_some()
            || declared_constraints.iter().any(|(name, _)| *name != "os")
            || self.platforms().next().is_none();
        is_worth_waiting
            && self.worker_types(pool).is_empty()
            && declared_constraints.iter().all(|(name, value)| declared.provides(name, value))
    }

    fn summary<'a>(&'a self, name: &'a PoolName) -> PoolSummary<'a> {
        PoolSummary { name, facts: self.fact_sets(name).collect(), images: self.images(name) }
    }
}
