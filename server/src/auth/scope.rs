//! Ties a caller's roles to the instances and pools in which they hold.

use headroom_proto::{InstancePattern, PoolName, v1};

use super::role::{Permission, Role};

/// Some roles, and where they hold. A caller in two groups has a scope for each, so that a role from one group never
/// applies to the other group's instances.
#[derive(Debug, Clone, Default)]
pub struct Scope {
    pub roles: Vec<Role>,
    pub instances: Vec<InstancePattern>,
    /// Actions may run only in these pools. An empty list allows every pool.
    pub pools: Vec<PoolName>,
}

impl Scope {
    /// Returns the scope of an admin of all instances.
    pub fn unlimited() -> Self {
        Self { roles: vec![Role::Admin], instances: "*".parse().into_iter().collect(), pools: Vec::new() }
    }

    pub fn has_role_for(&self, permission: Permission) -> bool {
        permission.roles().iter().any(|role| self.roles.contains(role))
    }

    pub fn allows(&self, permission: Permission, instance: &str) -> bool {
        self.has_role_for(permission) && self.instances.iter().any(|pattern| pattern.matches(instance))
    }

    pub fn allows_pool(&self, pool: &PoolName) -> bool {
        self.pools.is_empty() || self.pools.contains(pool)
    }

    pub fn describe(&self) -> v1::Scope {
        v1::Scope {
            roles: self.roles.iter().map(|role| role.name().into()).collect(),
            instances: self.instances.iter().map(|pattern| pattern.as_str().into()).collect(),
            pools: self.pools.iter().map(PoolName::to_string).collect(),
        }
    }
}
