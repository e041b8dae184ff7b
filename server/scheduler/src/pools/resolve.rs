//! The one pool that an action belongs in, or why there is none.

use std::{collections::BTreeSet, fmt::Write};

use headroom_proto::{
    PoolName,
    platform::{Constraints, Facts, PROPERTIES, Requirements},
    suggestion,
};

use super::Pools;
use crate::Time;

const XLA_GPU_POOL: &str = "gpu-pool";

impl Pools {
    /// The action's pool, if that is large enough. An error completes a sentence that begins with
    /// the action's name.
    pub fn resolve(&self, wanted: &Requirements, now: Time) -> Result<PoolName, String> {
        let pool = self.choose(wanted)?;
        match self.largest(&pool, &wanted.constraints, now) {
            Some(largest) if wanted.memory > largest => Err(format!(
                "declares {} of memory, but the largest worker in pool \"{pool}\" has {largest}. \
                 Add a larger worker, or lower the action's `memory` property.",
                wanted.memory
            )),
            _ => Ok(pool),
        }
    }

    /// As [`Self::resolve`], whatever memory the action declares.
    pub fn choose(&self, wanted: &Requirements) -> Result<PoolName, String> {
        // JAX's and XLA's test macros name Google's pool, and their users cannot change that.
        let means_any_gpu_pool = |name: &PoolName| {
            name.as_str() == XLA_GPU_POOL
                && !self.known.contains_key(name)
                && wanted.constraints.iter().any(|pair| pair == ("dockerruntime", "nvidia"))
        };
        let required = wanted.pool.as_ref().filter(|name| !means_any_gpu_pool(name));
        let is_asked_for = |pool: &&PoolName| required.is_none_or(|name| name == *pool);
        let provides_image = |pool: &&PoolName| {
            wanted
                .image
                .as_ref()
                .is_none_or(|image| self.images(pool).iter().any(|glob| glob.is_match(image)))
        };
        let possible = || self.names().filter(is_asked_for).filter(provides_image);
        let mut matches: Vec<_> = possible().filter(|pool| self.matches(pool, &wanted.constraints)).collect();
        if matches.is_empty() {
            matches =
                possible().filter(|pool| self.may_come_to_match(pool, wanted, required.is_some())).collect();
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
        if let Some((_, expected)) = wanted.fingerprint.as_ref().filter(|(named, _)| named == pool)
            && self.platform(pool).is_some_and(|platform| *platform.fingerprint != **expected)
        {
            return Err(format!(
                "is set up for pool \"{pool}\" as it was before its compiler or system changed. \
                 Run `headroom init` again, with the same flags."
            ));
        }
        Ok(pool.clone())
    }

    /// Whether the pool has GPUs to lease, or may turn out to.
    pub fn may_have_gpus(&self, pool: &PoolName) -> bool {
        let kinds = self.kinds_of(pool);
        kinds.is_empty() || kinds.iter().any(|kind| kind.facts.count("gpus") > 0)
    }

    /// A sentence for each of `constraints` whose name looks like a slip.
    pub fn suggest_names(&self, constraints: &Constraints) -> String {
        let facts = self.names().flat_map(|pool| self.facts_of(pool)).flat_map(|facts| facts.as_map().keys());
        let known: BTreeSet<_> = facts.map(String::as_str).chain(PROPERTIES).collect();
        let unknown = constraints.iter().filter(|(name, _)| !known.contains(name));
        unknown.map(|(name, _)| suggestion(name, known.iter().copied())).collect()
    }

    fn matches(&self, pool: &PoolName, constraints: &Constraints) -> bool {
        constraints.iter().next().is_none() || self.facts_of(pool).any(|facts| constraints.met_by(facts))
    }

    /// Until its first worker joins, a pool may turn out to have anything that is not declared. That
    /// is worth waiting for only if something points to this pool, or there is no other.
    fn may_come_to_match(&self, pool: &PoolName, wanted: &Requirements, is_named: bool) -> bool {
        let none = Facts::default();
        let declared = self.config(pool).map_or(&none, |config| &config.facts);
        let stated: Vec<_> =
            wanted.constraints.iter().filter(|(name, _)| declared.get(name).is_some()).collect();
        let is_meant = is_named
            || wanted.image.is_some()
            || stated.iter().any(|(name, _)| *name != "os")
            || self.platforms().next().is_none();
        is_meant
            && self.kinds_of(pool).is_empty()
            && stated.iter().all(|(name, value)| declared.provides(name, value))
    }

    fn explain_no_match(&self, wanted: &Requirements) -> String {
        let mut text = format!("asks for {wanted}, which no pool has.");
        if let Some(pool) = wanted.pool.as_ref().filter(|pool| !self.known.contains_key(pool)) {
            text += &suggestion(pool.as_str(), self.names().map(PoolName::as_str));
        }
        text += &self.suggest_names(&wanted.constraints);
        let asked: BTreeSet<_> = wanted.constraints.iter().map(|(name, _)| name).chain(["arch"]).collect();
        for pool in self.names() {
            // A gRPC trailer is small.
            if text.len() > 3000 {
                text += "\n  and more, which `headroom pool` lists";
                break;
            }
            let mut has: Vec<_> = asked.iter().map(|name| self.fact_in(pool, name)).collect();
            if self.facts_of(pool).all(|facts| facts.as_map().is_empty()) {
                has = vec!["had no worker yet".into()];
            }
            has.extend(self.images(pool).iter().map(|image| format!("container-image={}", image.glob())));
            _ = write!(text, "\n  pool \"{pool}\" has {:.600}", has.join(", "));
        }
        text += "\nChange the action's exec properties, or start a worker that has them (see --pool, --env and --fact).";
        if wanted.image.is_some() {
            text += " To let a pool stand in for an image, list it under `images` for that pool in the server's config.";
        }
        text
    }

    fn fact_in(&self, pool: &PoolName, name: &str) -> String {
        let values: BTreeSet<_> = self.facts_of(pool).filter_map(|facts| facts.get(name)).collect();
        if values.is_empty() {
            format!("no {name}")
        } else {
            format!("{name}={}", Vec::from_iter(values).join(" or "))
        }
    }
}
