//! Says what a caller may do, and in which instances and pools.

use std::{
    str::FromStr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, UNIX_EPOCH},
};

use headroom_proto::{Instance, InstancePattern, Invalid, PoolName, invalid, quoted, v1};
use headroom_support::clock;

use super::{
    AuthError,
    role::{Permission, Role},
};

const MAX_NAMES: usize = 64;
/// Every reader of an instance may know this many digits of an action's digest. A search compares no more digits,
/// since otherwise it could be asked for the rest one by one.
pub const PUBLIC_DIGEST_DIGITS: usize = 12;

/// A caller's name and roles, and the instances and pools to which those roles apply.
#[derive(Debug, Clone, Default)]
pub struct Grant {
    pub user: Arc<str>,
    pub roles: Vec<Role>,
    pub instances: Vec<InstancePattern>,
    pub pools: Vec<PoolName>,
    /// The grant ends at this time, in seconds since 1970.
    pub expires: Option<u64>,
    /// Every copy of the grant shares this flag, so that revoking a token also ends the streams that are open.
    pub revoked: Arc<AtomicBool>,
    /// The caller showed no token or certificate, so a refusal asks for one.
    pub is_anonymous: bool,
    /// The caller is the server's Unix user, and may make tokens because no admin token exists yet.
    pub is_bootstrap_admin: bool,
}

impl Grant {
    /// Parses a grant as an operator types it. Each text may list several names, with commas between them.
    pub fn parse(
        user: &str,
        roles: &[String],
        instances: &[String],
        pools: &[String],
    ) -> Result<Self, Invalid> {
        fn list<T: FromStr<Err = Invalid> + PartialEq>(texts: &[String]) -> Result<Vec<T>, Invalid> {
            let mut all = Vec::new();
            for name in texts.iter().flat_map(|text| text.split(',')) {
                all.extend(Some(name.parse()?).filter(|name| !all.contains(name)));
                if all.len() > MAX_NAMES {
                    return Err(invalid!("a token can name {MAX_NAMES} instances and as many pools"));
                }
            }
            Ok(all)
        }
        let mut grant = Self {
            user: user_name(user)?,
            roles: list(roles)?,
            instances: list(instances)?,
            pools: list(pools)?,
            ..Self::default()
        };
        let (is_worker, is_admin) = (grant.roles.contains(&Role::Worker), grant.roles.contains(&Role::Admin));
        let is_client = grant.roles.iter().any(|role| *role != Role::Worker);
        if grant.roles.is_empty() {
            return Err(invalid!("it needs a role: {}", Role::all_names()));
        } else if !is_worker && !grant.pools.is_empty() {
            return Err(invalid!("pools limit only the role worker. Leave them out, or add that role"));
        } else if !is_client && !grant.instances.is_empty() {
            return Err(invalid!(
                "a worker serves every instance that uses its pools. Leave the instances out"
            ));
        }
        if is_client && grant.instances.is_empty() {
            grant.instances.push(if is_admin { "*" } else { "" }.parse()?);
        }
        if is_worker && grant.pools.is_empty() {
            grant.pools.push(PoolName::default());
        }
        Ok(grant)
    }

    /// Returns a grant that lets `user` do anything.
    pub fn unlimited(user: &str) -> Self {
        Self {
            user: user.into(),
            roles: vec![Role::Admin],
            instances: "*".parse().into_iter().collect(),
            ..Self::default()
        }
    }

    pub fn describe(&self) -> v1::Token {
        v1::Token {
            user: self.user.to_string(),
            roles: self.roles.iter().map(|role| role.name().into()).collect(),
            instances: self.instances.iter().map(|pattern| pattern.as_str().into()).collect(),
            pools: self.pools.iter().map(PoolName::to_string).collect(),
            expires_seconds: self.expires.unwrap_or(0),
            ..Default::default()
        }
    }

    /// Fails if the caller's token has expired or has been revoked.
    pub fn check_current(&self) -> Result<(), AuthError> {
        let why = match self.expires {
            _ if self.revoked.load(Relaxed) => "has been revoked".into(),
            Some(end) if end <= clock::now_seconds() => {
                format!(
                    "expired at {}",
                    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(end))
                )
            }
            _ => return Ok(()),
        };
        Err(AuthError::Unauthenticated(format!(
            "the token of {} {why}. Ask the farm's operator for another",
            quoted(&self.user)
        )))
    }

    pub fn may(&self, permission: Permission, instance: &str) -> bool {
        self.has_role_for(permission) && self.instances.iter().any(|pattern| pattern.matches(instance))
    }

    pub fn check(&self, permission: Permission, instance: &Instance) -> Result<(), AuthError> {
        if self.may(permission, instance.as_str()) {
            return Ok(());
        }
        let why = if self.has_role_for(permission) {
            let names: Vec<_> = self.instances.iter().map(|pattern| quoted(pattern.as_str())).collect();
            format!("it is limited to {:.1000}. Check --remote_instance_name or --instance", names.join(", "))
        } else {
            format!("that takes the role {}", permission.roles()[0].name())
        };
        Err(self.refusal(&format!("{} in instance {}", permission.verb(), quoted(instance.as_str())), &why))
    }

    /// Fails unless the caller may see what all tenants may know of the farm, such as its pools.
    pub fn check_client(&self) -> Result<(), AuthError> {
        if self.has_role_for(Permission::Read) && !self.is_anonymous {
            return Ok(());
        }
        Err(self.refusal("look at the farm", "that takes the role read"))
    }

    /// Returns whether the caller is an admin of all instances.
    pub fn is_operator(&self) -> bool {
        self.has_role_for(Permission::Manage) && self.instances.iter().any(InstancePattern::is_all)
    }

    pub fn may_know_of(&self, user: &str) -> bool {
        self.is_operator() || *self.user == *user
    }

    /// Returns whether the caller may see the values of an action's variables, which may be secrets.
    pub fn may_see_values(&self, action: &v1::ActionRecord) -> bool {
        self.may(Permission::Manage, &action.instance) || (!self.is_anonymous && *self.user == *action.user)
    }

    /// Removes from `action` what the caller may not know. The digest is cut short, since with all of it the caller
    /// could fetch the action's variables from the store.
    pub fn redact_action(&self, action: &mut v1::ActionRecord) {
        if !self.may_see_values(action) {
            action.digest.truncate(PUBLIC_DIGEST_DIGITS);
        }
        self.redact(&mut action.user);
    }

    /// Clears the name `user`, unless the caller may know it.
    pub fn redact(&self, user: &mut String) {
        if !self.may_know_of(user) {
            user.clear();
        }
    }

    /// Fails unless the caller may do what affects all tenants. `verb` follows "may not" in the refusal.
    pub fn check_operator(&self, verb: &str) -> Result<(), AuthError> {
        self.is_operator()
            .then_some(())
            .ok_or_else(|| self.refusal(verb, "that takes the role admin, for all instances"))
    }

    pub fn may_work_in(&self, pool: &PoolName) -> bool {
        self.pools.contains(pool) || self.is_operator()
    }

    /// Fails unless the caller may act for the workers of `pool`, or of some pool if none is given.
    pub fn check_worker(&self, pool: Option<&PoolName>) -> Result<(), AuthError> {
        match pool {
            _ if self.pools.is_empty() && !self.is_operator() => {
                Err(self.refusal("act for workers", "that takes the role worker"))
            }
            Some(pool) if !self.may_work_in(pool) => {
                let why =
                    format!("it is limited to {:.1000}. Check --pool", self.describe().pools.join(", "));
                Err(self.refusal(&format!("work in pool \"{pool}\""), &why))
            }
            _ => Ok(()),
        }
    }

    fn has_role_for(&self, permission: Permission) -> bool {
        permission.roles().iter().any(|role| self.roles.contains(role))
    }

    fn refusal(&self, verb: &str, why: &str) -> AuthError {
        if self.is_anonymous {
            return AuthError::no_token();
        }
        let roles = self.describe().roles.join(", ");
        AuthError::PermissionDenied(format!("user {} ({roles}) may not {verb}: {why}", quoted(&self.user)))
    }
}

/// Parses a user's name into lower case, so that one person has one share however their name was typed.
pub fn user_name(text: &str) -> Result<Arc<str>, Invalid> {
    let name = text.trim().to_lowercase();
    if name.is_empty() || name.len() > 128 || name.chars().any(char::is_control) {
        return Err(invalid!("{} is not a user's name; use 1 to 128 printable bytes", quoted(text)));
    }
    Ok(name.into())
}
