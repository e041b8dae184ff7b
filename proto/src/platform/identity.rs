//! Defines what all of a pool's workers must have in common, so that one action never builds against two ABIs.

use std::collections::{BTreeMap, BTreeSet};

use super::Facts;
use crate::v1;

const ABI_FACTS: [&str; 9] = ["os", "arch", "glibc", "glibcxx", "cxxabi", "gcc", "clang", "cuda", "image"];
/// The environment variables that differ from job to job, and change no result.
const PER_JOB_VARIABLES: [&str; 6] =
    ["TMPDIR", "TMP", "TEMP", "CUDA_VISIBLE_DEVICES", "TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"];

/// The environment variables that tell libtpu about one host, and so differ between the workers of a pool. JAX's CI
/// passes the same list.
pub const TPU_VARIABLES: [&str; 13] = [
    "CHIPS_PER_HOST_BOUNDS",
    "HOST_BOUNDS",
    "TPU_ACCELERATOR_TYPE",
    "TPU_CHIPS_PER_HOST_BOUNDS",
    "TPU_HOST_BOUNDS",
    "TPU_RUNTIME_METRICS_PORTS",
    "TPU_SKIP_MDS_QUERY",
    "TPU_TOPOLOGY",
    "TPU_TOPOLOGY_ALT",
    "TPU_TOPOLOGY_WRAP",
    "TPU_WORKER_HOSTNAMES",
    "TPU_WORKER_ID",
    "VBAR_CONTROL_SERVICE_URL",
];

/// The facts, compilers and environment variables that define a pool's platform.
///
/// An identity's fingerprint is stored, and is hashed into cached results. Changing how the fingerprint is computed
/// therefore invalidates all those results.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Identity(BTreeMap<String, String>);

impl Identity {
    /// Returns the identity of a worker that has these facts and this toolset.
    pub fn of(facts: &Facts, toolset: &v1::Toolset) -> Self {
        let facts = ABI_FACTS.into_iter().filter_map(|name| Some((name.into(), facts.get(name)?.into())));
        let compilers = (toolset.compilers.iter()).map(|compiler| {
            (format!("{} program", compiler.kind), format!("{}: {}", compiler.path, compiler.banner))
        });
        let is_significant =
            |name: &str| !PER_JOB_VARIABLES.contains(&name) && !TPU_VARIABLES.contains(&name);
        let variables = toolset.environment.iter().filter(|(name, _)| is_significant(name));
        let variables = variables.map(|(name, value)| (format!("--env {name}"), value.clone()));
        Self(facts.chain(compilers).chain(variables).collect())
    }

    /// Returns a hash of the identity, as 16 hex digits.
    pub fn fingerprint(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for text in self.0.iter().flat_map(|(name, value)| [name, value]) {
            hasher.update(&(text.len() as u64).to_le_bytes()).update(text.as_bytes());
        }
        hex::encode(&hasher.finalize().as_bytes()[..8])
    }

    /// Lists up to 12 differences from `expected`, each as a phrase such as "glibc is 2.28, not 2.17".
    pub fn differences_from(&self, expected: &Self) -> Vec<String> {
        let names: BTreeSet<_> = self.0.keys().chain(expected.0.keys()).collect();
        let value = |identity: &Self, name| {
            identity.0.get(name).map_or("absent".into(), |value| format!("{value:.300}"))
        };
        let differing = names.into_iter().filter(|name| self.0.get(*name) != expected.0.get(*name));
        differing
            .take(12)
            .map(|name| format!("{name} is {}, not {}", value(self, name), value(expected, name)))
            .collect()
    }
}
