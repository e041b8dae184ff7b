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
    scope::Scope,
    token_kind::TokenKind,
};

const MAX_NAMES: usize = 64;
/// Every reader of an instance may know this many digits of an action's digest. A search compares no more digits,
/// since otherwise it could be asked for the rest one by one.
pub const PUBLIC_DIGEST_DIGITS: usize = 12;

/// A user's share of the farm, as far as the config sets it for that user or for a group.
#[derive(Debug, Clone, Copy, Default)]
pub struct LimitOverrides {
    pub weight: Option<u32>,
    pub max_queued: Option<usize>,
}

impl LimitOverrides {
    /// Returns these limits, with those of `other` where these have none.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        Self { weight: self.weight.or(other.weight), max_queued: self.max_queued.or(other.max_queued) }
    }
}

/// A caller's name and roles, and the instances and pools to which those roles apply.
#[derive(Debug, Clone, Default)]
pub struct Grant {
    pub user: Arc<str>,
    /// The caller may do whatever one of these scopes allows.
    pub scopes: Vec<Scope>,
    /// The caller may join these pools as a worker.
    pub pools: Vec<PoolName>,
    /// The rules of these groups gave the scopes and the limits.
    pub groups: Vec<String>,
    pub limits: LimitOverrides,
    /// This is the record of the token that the caller showed, if any.
    pub token: Option<Arc<v1::Token>>,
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
        let user = user_name(user)?;
        let mut scope = Scope { roles: list(roles)?, instances: list(instances)?, pools: list(pools)? };
        let (is_worker, is_admin) = (scope.roles.contains(&Role::Worker), scope.roles.contains(&Role::Admin));
        let is_client = scope.roles.iter().any(|role| *role != Role::Worker);
        if scope.roles.is_empty() {
            return Err(invalid!("it needs a role: {}", Role::all_names()));
        } else if !is_worker && !scope.roles.contains(&Role::Execute) && !scope.pools.is_empty() {
            return Err(invalid!(
                "pools limit only the roles worker and execute. Leave them out, or add such a role"
            ));
        } else if !is_client && !scope.instances.is_empty() {
            return Err(invalid!(
                "a worker serves every instance that uses its pools. Leave the instances out"
            ));
        }
        if is_client && scope.instances.is_empty() {
            scope.instances.push(if is_admin { "*" } else { "" }.parse()?);
        }
        if is_worker && scope.pools.is_empty() {
            scope.pools.push(PoolName::default());
        }
        let pools = if is_worker { std::mem::take(&mut scope.pools) } else { Vec::new() };
        Ok(Self { user, scopes: vec![scope], pools, ..Self::default() })
    }

    /// Returns a grant that lets `user` do anything.
    pub fn unlimited(user: &str) -> Self {
        Self { user: user.into(), scopes: vec![Scope::unlimited()], ..Self::default() }
    }

    /// Returns the record of a token that has this grant's first scope.
    pub fn describe(&self) -> v1::Token {
        let v1::Scope { roles, instances, pools } =
            self.scopes.first().map(Scope::describe).unwrap_or_default();
        v1::Token {
            user: self.user.to_string(),
            roles,
            instances,
            pools: self.pools.iter().map(PoolName::to_string).collect(),
            action_pools: pools,
            ..Default::default()
        }
    }

    /// Returns what the caller is told about themselves.
    pub fn identity(&self) -> v1::Identity {
        let patterns = || self.scopes.iter().flat_map(|scope| &scope.instances).map(InstancePattern::as_str);
        // A caller who has only `physics/*` gets an instance of their own name there.
        let own = patterns().find_map(|pattern| pattern.strip_suffix('*').filter(|start| !start.is_empty()));
        let own = own.filter(|_| !self.is_operator()).map(|start| format!("{start}{}", self.user));
        let named = patterns().find(|pattern| !pattern.ends_with('*')).map(String::from);
        v1::Identity {
            user: self.user.to_string(),
            scopes: self.scopes.iter().map(Scope::describe).collect(),
            worker_pools: self.describe().pools,
            groups: self.groups.clone(),
            default_instance: named.or(own).unwrap_or_default(),
            token: self.token.as_deref().cloned(),
        }
    }

    /// Fails if the caller's token has expired or has been revoked.
    pub fn check_current(&self) -> Result<(), AuthError> {
        let Some(token) = &self.token else { return Ok(()) };
        let why = match token.expires_seconds {
            _ if self.revoked.load(Relaxed) => "has been revoked".into(),
            end if end > 0 && end <= clock::now_seconds() => {
                format!(
                    "expired at {}",
                    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(end))
                )
            }
            _ => return Ok(()),
        };
        let fix = match TokenKind::of(token) {
            Some(TokenKind::Login) if token.unix_user_id.is_some() => "Run `headroom login` again",
            Some(TokenKind::Link | TokenKind::Session) => "Run `headroom web` again",
            _ => "Ask the farm's operator for another",
        };
        let noun = if TokenKind::of(token) == Some(TokenKind::Invitation) { "invitation" } else { "token" };
        Err(AuthError::Unauthenticated(format!("the {noun} of {} {why}. {fix}", quoted(&self.user))))
    }

    pub fn may(&self, permission: Permission, instance: &str) -> bool {
        self.scopes.iter().any(|scope| scope.allows(permission, instance))
    }

    /// Returns whether the caller's actions may run in `pool`, in any of the caller's instances.
    pub fn may_use_pool(&self, pool: &PoolName) -> bool {
        let executing = || self.scopes.iter().filter(|scope| scope.has_role_for(Permission::Execute));
        executing().next().is_none() || executing().any(|scope| scope.allows_pool(pool))
    }

    /// Fails unless the caller's actions in `instance` may run in `pool`. The error follows an action's name.
    pub fn check_pool(&self, instance: &Instance, pool: &PoolName) -> Result<(), String> {
        let scopes =
            || self.scopes.iter().filter(|scope| scope.allows(Permission::Execute, instance.as_str()));
        if scopes().any(|scope| scope.allows_pool(pool)) {
            return Ok(());
        }
        let allowed: Vec<_> = scopes().flat_map(|scope| scope.describe().pools).collect();
        Err(format!(
            "would run in pool \"{pool}\", but user {} may use only {:.1000}. Choose such a pool with --pool",
            quoted(&self.user),
            allowed.join(", ")
        ))
    }

    pub fn check(&self, permission: Permission, instance: &Instance) -> Result<(), AuthError> {
        if self.may(permission, instance.as_str()) {
            return Ok(());
        }
        let why = if self.has_role_for(permission) {
            let scopes = self.scopes.iter().filter(|scope| scope.has_role_for(permission));
            let names: Vec<_> =
                scopes.flat_map(|scope| &scope.instances).map(|pattern| quoted(pattern.as_str())).collect();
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

    /// Returns whether the caller is an admin of some instance.
    pub fn is_admin(&self) -> bool {
        self.has_role_for(Permission::Manage)
    }

    /// Returns whether the caller is an admin of all instances.
    pub fn is_operator(&self) -> bool {
        let mut managed = self.scopes.iter().filter(|scope| scope.has_role_for(Permission::Manage));
        managed.any(|scope| scope.instances.iter().any(InstancePattern::is_all))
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

    /// Removes from `status` what the caller may not know.
    pub fn redact_status(&self, status: &mut v1::FarmStatus) {
        status.users.retain(|user| self.may_know_of(&user.name));
        status.lookup_only_builds.iter_mut().for_each(|build| self.redact(&mut build.user));
        for worker in
            status.absent_workers.iter_mut().filter(|worker| worker.state == "refused" && !self.is_operator())
        {
            worker.reason = "An admin can see why.".into();
        }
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

    /// Fails unless the caller is `user`, or is an admin of some instance.
    pub fn check_may_act_for(&self, user: &str) -> Result<(), AuthError> {
        if user_name(user)? == self.user || self.is_admin() {
            return Ok(());
        }
        Err(self.refusal(&format!("act for {}", quoted(user)), "that takes the role admin"))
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
        self.scopes.iter().any(|scope| scope.has_role_for(permission))
    }

    fn refusal(&self, verb: &str, why: &str) -> AuthError {
        if self.is_anonymous {
            return AuthError::no_token();
        }
        let mut roles: Vec<_> = self.scopes.iter().flat_map(|scope| scope.describe().roles).collect();
        roles.dedup();
        let roles = roles.join(", ");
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
