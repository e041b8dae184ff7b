//! What a caller may do, and where.

use std::{
    str::FromStr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, UNIX_EPOCH},
};

use headroom_proto::{Instance, InstancePattern, Invalid, PoolName, invalid, quoted, suggestion, v1};
use headroom_support::clock;
use tonic::Status;

const MAX_NAMES: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Read,
    Execute,
    Write,
    Worker,
    Admin,
}

/// Something that is done within one instance.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Right {
    ReadBlobs,
    /// Results, values, history and status.
    Read,
    /// A blob is checked against its digest, so no upload can mislead anyone.
    Upload,
    Execute,
    /// Results and values, which everyone in the instance then believes.
    Write,
    Manage,
}

impl Role {
    const ALL: [Self; 5] = [Self::Read, Self::Execute, Self::Write, Self::Worker, Self::Admin];

    pub fn name(self) -> &'static str {
        ["read", "execute", "write", "worker", "admin"][self as usize]
    }
}

impl FromStr for Role {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let typed = text.trim().to_ascii_lowercase();
        Self::ALL.into_iter().find(|role| role.name() == typed).ok_or_else(|| {
            let names = Self::ALL.map(Self::name);
            invalid!(
                "{} is not a role.{} The roles are {}",
                quoted(text),
                suggestion(&typed, names),
                names.join(", ")
            )
        })
    }
}

impl Right {
    /// Those that have it, the weakest first.
    fn roles(self) -> &'static [Role] {
        match self {
            Self::ReadBlobs | Self::Read => &[Role::Read, Role::Execute, Role::Write, Role::Admin],
            Self::Upload => &[Role::Execute, Role::Write, Role::Admin],
            Self::Execute => &[Role::Execute, Role::Admin],
            Self::Write => &[Role::Write, Role::Admin],
            Self::Manage => &[Role::Admin],
        }
    }

    fn deed(self) -> &'static str {
        match self {
            Self::ReadBlobs | Self::Read => "read",
            Self::Upload => "upload",
            Self::Execute => "execute actions",
            Self::Write => "write results",
            Self::Manage => "manage things",
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Grant {
    pub user: Arc<str>,
    pub roles: Vec<Role>,
    pub instances: Vec<InstancePattern>,
    pub pools: Vec<PoolName>,
    /// Seconds since 1970.
    pub expires: Option<u64>,
    /// Shared by every copy, so that streams that are open end too.
    pub revoked: Arc<AtomicBool>,
    /// It showed no token or certificate, so a refusal asks for one.
    pub is_anonymous: bool,
    /// It may make the first admin token, whatever else it may not do.
    pub is_founder: bool,
}

impl Grant {
    /// Each text may list several names, with commas between.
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
            return Err(invalid!("it needs a role: {}", Role::ALL.map(Role::name).join(", ")));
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

    pub fn check_current(&self) -> Result<(), Status> {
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
        Err(Status::unauthenticated(format!(
            "the token of {} {why}. Ask the farm's operator for another",
            quoted(&self.user)
        )))
    }

    pub fn may(&self, right: Right, instance: &str) -> bool {
        self.has_role_for(right) && self.instances.iter().any(|pattern| pattern.matches(instance))
    }

    pub fn check(&self, right: Right, instance: &Instance) -> Result<(), Status> {
        if self.may(right, instance.as_str()) {
            return Ok(());
        }
        let why = if self.has_role_for(right) {
            let names: Vec<_> = self.instances.iter().map(|pattern| quoted(pattern.as_str())).collect();
            format!("it is limited to {:.1000}. Check --remote_instance_name or --instance", names.join(", "))
        } else {
            format!("that takes the role {}", right.roles()[0].name())
        };
        Err(self.refusal(&format!("{} in instance {}", right.deed(), quoted(instance.as_str())), &why))
    }

    /// For what all tenants may know of the farm.
    pub fn check_client(&self) -> Result<(), Status> {
        if self.has_role_for(Right::Read) && !self.is_anonymous {
            return Ok(());
        }
        Err(self.refusal("look at the farm", "that takes the role read"))
    }

    pub fn is_operator(&self) -> bool {
        self.has_role_for(Right::Manage) && self.instances.iter().any(InstancePattern::is_all)
    }

    pub fn may_know_of(&self, user: &str) -> bool {
        self.is_operator() || *self.user == *user
    }

    /// Says whether the caller may see the values of an action's variables, which may be secrets.
    pub fn may_see_values(&self, action: &v1::ActionRecord) -> bool {
        self.may(Right::Manage, &action.instance) || (!self.is_anonymous && *self.user == *action.user)
    }

    /// Removes from `action` what the caller may not know. A whole digest would fetch its variables from the store.
    pub fn redact_action(&self, action: &mut v1::ActionRecord) {
        if !self.may_see_values(action) {
            action.digest.truncate(crate::activity::PUBLIC_DIGITS);
        }
        self.redact(&mut action.user);
    }

    pub fn redact(&self, user: &mut String) {
        if !self.may_know_of(user) {
            user.clear();
        }
    }

    /// For what affects all tenants. `deed` completes "may not".
    pub fn check_operator(&self, deed: &str) -> Result<(), Status> {
        self.is_operator()
            .then_some(())
            .ok_or_else(|| self.refusal(deed, "that takes the role admin, for all instances"))
    }

    pub fn may_work_in(&self, pool: &PoolName) -> bool {
        self.pools.contains(pool) || self.is_operator()
    }

    /// For any pool, if none is given.
    pub fn check_worker(&self, pool: Option<&PoolName>) -> Result<(), Status> {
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

    fn has_role_for(&self, right: Right) -> bool {
        right.roles().iter().any(|role| self.roles.contains(role))
    }

    fn refusal(&self, deed: &str, why: &str) -> Status {
        if self.is_anonymous {
            return no_token();
        }
        let roles = self.describe().roles.join(", ");
        Status::permission_denied(format!("user {} ({roles}) may not {deed}: {why}", quoted(&self.user)))
    }
}

pub fn no_token() -> Status {
    Status::unauthenticated(
        "this farm needs a token, which its operator makes with `headroom token create`. \
         Give it with --token-file; for Bazel, run `headroom init --token-file FILE`",
    )
}

/// In lower case, so that one person has one share however their name was typed.
pub fn user_name(text: &str) -> Result<Arc<str>, Invalid> {
    let name = text.trim().to_lowercase();
    if name.is_empty() || name.len() > 128 || name.chars().any(char::is_control) {
        return Err(invalid!("{} is not a user's name; use 1 to 128 printable bytes", quoted(text)));
    }
    Ok(name.into())
}
