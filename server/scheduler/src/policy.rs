//! This module defines the scheduler's settings.

use std::time::Duration;

/// The scheduler's timeouts, limits and preferences.
#[derive(Debug, Clone)]
pub struct Policy {
    /// How long a worker may be silent before it loses its leases.
    pub worker_timeout: Duration,
    /// How long an action waits while no connected worker could run it.
    pub pool_wait: Duration,
    /// How long an action lives with no client waiting for it.
    pub abandon_after: Duration,
    /// How many runs of one action may be lost with their workers before the action fails.
    pub max_lost_runs: u32,
    /// This says whether to prefer the workers that have an action's large inputs, and to have those fetched early.
    pub prefers_cached_inputs: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            worker_timeout: Duration::from_secs(15),
            pool_wait: Duration::from_mins(5),
            abandon_after: Duration::from_secs(30),
            max_lost_runs: 5,
            prefers_cached_inputs: true,
        }
    }
}
