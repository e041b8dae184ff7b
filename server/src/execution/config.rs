//! The settings of the execution service.

use std::{collections::BTreeMap, time::Duration};

use headroom_scheduler::{Policy, PoolConfig};
use headroom_support::Reloadable;

use crate::{auth::LimitOverrides, images::ImagesConfig};

/// The pools, and the limits on actions and users.
#[derive(Debug, Clone)]
pub struct ExecutionConfig {
    pub policy: Policy,
    pub pools: Vec<PoolConfig>,
    /// An action gets this timeout if it sets none. Bazel sets one only for tests.
    pub default_timeout: Duration,
    pub max_timeout: Duration,
    /// This many actions may be queued or running.
    pub max_actions: usize,
    pub default_user_limits: UserLimits,
    /// The users with these names have limits of their own.
    pub user_limits: Reloadable<BTreeMap<String, LimitOverrides>>,
    pub images: Reloadable<ImagesConfig>,
}

/// One user's share of the workers, and how many actions that user may have queued.
#[derive(Debug, Clone, Copy)]
pub struct UserLimits {
    pub weight: u32,
    pub max_queued: usize,
}

impl UserLimits {
    /// Returns these limits, but with those that `overrides` sets.
    #[must_use]
    pub fn with(self, overrides: LimitOverrides) -> Self {
        Self {
            weight: overrides.weight.unwrap_or(self.weight),
            max_queued: overrides.max_queued.unwrap_or(self.max_queued),
        }
    }
}

impl ExecutionConfig {
    /// Returns the limits of `user`. The user's own table comes before the limits `of_groups`.
    pub(super) fn limits_of(&self, user: &str, of_groups: LimitOverrides) -> UserLimits {
        self.default_user_limits
            .with(of_groups)
            .with(self.user_limits.get().get(user).copied().unwrap_or_default())
    }
}

impl Default for ExecutionConfig {
    fn default() -> Self {
        Self {
            policy: Policy::default(),
            pools: Vec::new(),
            default_timeout: Duration::from_hours(4),
            max_timeout: Duration::from_hours(24),
            max_actions: 100_000,
            default_user_limits: UserLimits { weight: 1, max_queued: 20_000 },
            user_limits: Reloadable::default(),
            images: Reloadable::default(),
        }
    }
}
