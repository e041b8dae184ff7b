//! This module defines what the operator configures for a pool.

use std::time::Duration;

use headroom_proto::{ByteSize, PoolName, platform::Facts};

/// The settings of one pool in the server's config.
#[derive(Debug, Clone, Default)]
pub struct PoolConfig {
    /// The name of the pool.
    pub name: PoolName,
    /// The facts that every worker of the pool must have.
    pub facts: Facts,
    /// The `container-image` values that the pool's workers stand in for.
    pub images: Vec<globset::GlobMatcher>,
    /// The capacity of the pool's largest worker, whether or not that worker is running.
    pub capacity: Option<ByteSize>,
    /// This says whether a cached result is served while the pool has no worker to check it. The hosts are then taken
    /// to be as they were last seen.
    pub allows_unchecked_hits: bool,
    /// The limits on new workers, if the pool's workers are started on demand.
    pub provisioning: Option<ProvisioningLimits>,
}

/// The limits that the config sets on the workers that are started on demand for a pool.
#[derive(Debug, Clone, Copy)]
pub struct ProvisioningLimits {
    /// The capacity of the largest worker that may be started.
    pub max_capacity: ByteSize,
    /// The duration of the longest action that a new worker is sure to take.
    pub max_duration: Duration,
    /// How long an action waits for a new worker.
    pub max_wait: Duration,
}
