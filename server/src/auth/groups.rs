//! Works out what a person may do from the rules of the groups that they are in.

use headroom_proto::{InstancePattern, Invalid, invalid, quoted};

use super::{
    AuthError,
    grant::{Grant, LimitOverrides, user_name},
    role::Role,
    scope::Scope,
};

/// In a rule's instances, this word stands for the member's name.
const USER: &str = "$USER";
/// The rule of this name applies to every Unix user.
const EVERYONE: &str = "*";

/// The contents of one `[groups.NAME]` table.
#[derive(Debug)]
pub struct GroupRule {
    pub name: String,
    /// The instances of this scope may hold [`USER`].
    scope: Scope,
    limits: LimitOverrides,
}

impl GroupRule {
    /// Checks a rule as the operator has written it.
    pub fn parse(
        name: &str,
        [roles, instances, pools]: [Vec<String>; 3],
        limits: LimitOverrides,
    ) -> Result<Self, Invalid> {
        let instances: Vec<_> = instances.iter().map(|text| with_usual_placeholder(text)).collect();
        if let Some(text) = instances.iter().find(|text| text.replace(USER, "").contains('$')) {
            return Err(invalid!("instance {} has a variable other than {USER}", quoted(text)));
        }
        if instances.iter().any(|text| text.contains("$USER*")) {
            return Err(invalid!("{USER}* would give ada the instances of adam too. Write {USER}/*"));
        }
        let scope = Grant::parse(name, &roles, &instances, &pools)?.scopes.pop().unwrap_or_default();
        if scope.roles.contains(&Role::Worker) {
            return Err(invalid!("a group cannot have the role worker. Make a token for the workers"));
        }
        Ok(Self { name: name.trim().into(), scope, limits })
    }

    /// Returns patterns that match the instances of all members, for the group's quota.
    pub fn instances_of_all(&self) -> Result<Vec<InstancePattern>, Invalid> {
        let of_all = |pattern: &InstancePattern| match pattern.as_str().split_once(USER) {
            None => Ok(pattern.clone()),
            Some(("", _)) => {
                Err(invalid!("a quota for {USER} would apply to every instance. Write {}/{USER}", self.name))
            }
            Some((start, _)) => format!("{start}*").parse(),
        };
        self.scope.instances.iter().map(of_all).collect()
    }

    fn scope_of(&self, member: &str) -> Result<Scope, Invalid> {
        let fill = |pattern: &InstancePattern| {
            // With such a name, a member's instance would be a pattern, or lie within another member's.
            if pattern.as_str().contains(USER) && member.contains(['*', '/']) {
                return Err(invalid!("{} cannot be part of an instance's name", quoted(member)));
            }
            pattern.as_str().replace(USER, member).parse()
        };
        Ok(Scope {
            instances: self.scope.instances.iter().map(fill).collect::<Result<_, _>>()?,
            ..self.scope.clone()
        })
    }
}

/// Turns `${USER}` and `$user` into [`USER`].
fn with_usual_placeholder(text: &str) -> String {
    ["${USER}", "${user}", "$user"].iter().fold(text.into(), |text, spelling| text.replace(spelling, USER))
}

/// Returns the grant of `member`, who is in `groups`. The server's own Unix user `is_owner`, and is an admin.
pub fn grant_of(
    rules: &[GroupRule],
    member: &str,
    groups: &[String],
    is_owner: bool,
) -> Result<Grant, AuthError> {
    let mut grant = Grant { user: user_name(member)?, ..Grant::default() };
    grant.scopes.extend(is_owner.then(Scope::unlimited));
    for rule in rules.iter().filter(|rule| rule.name == EVERYONE || groups.contains(&rule.name)) {
        grant.scopes.push(rule.scope_of(member)?);
        grant.groups.push(rule.name.clone());
        grant.limits = grant.limits.or(rule.limits);
    }
    if grant.scopes.is_empty() {
        let allowed: Vec<_> = rules.iter().map(|rule| rule.name.as_str()).collect();
        return Err(AuthError::PermissionDenied(format!(
            "user {} is in none of the groups that may use this farm: {:.1000}. That user's groups are: {:.1000}. \
             Ask to be added to a group, or ask the farm's operator for an invitation",
            quoted(member),
            allowed.join(", "),
            groups.join(", ")
        )));
    }
    Ok(grant)
}

#[cfg(test)]
mod tests {
    use super::{super::Permission, *};

    fn rule(name: &str, role: &str, instance: &str) -> Result<GroupRule, Invalid> {
        GroupRule::parse(
            name,
            [vec![role.into()], vec![instance.into()], Vec::new()],
            LimitOverrides::default(),
        )
    }

    #[test]
    fn a_role_from_one_group_does_not_reach_the_instances_of_another() {
        let rules = [rule("staff", "admin", "staff").unwrap(), rule("all", "read", "*").unwrap()];
        let grant = grant_of(&rules, "ada", &["all".into(), "staff".into()], false).unwrap();
        assert!(grant.may(Permission::Manage, "staff") && grant.may(Permission::Read, "other"));
        assert!(!grant.may(Permission::Write, "other") && !grant.is_operator());
    }

    #[test]
    fn a_members_name_is_only_ever_text() {
        let rules = [rule("*", "execute", "class/${USER}").unwrap()];
        let grant = grant_of(&rules, "a,b", &[], false).unwrap();
        assert!(grant.may(Permission::Execute, "class/a,b") && !grant.may(Permission::Read, "b"));
        for name in ["*", "ada/x", "blobs"] {
            assert!(grant_of(&rules, name, &[], false).is_err(), "{name}");
        }
    }

    #[test]
    fn rules_that_would_give_too_much_are_refused() {
        for (role, instance) in [("execute", "$USER*"), ("execute", "$GROUP/x"), ("worker,read", "x")] {
            assert!(rule("class", role, instance).is_err(), "{role} {instance}");
        }
        assert!(rule("class", "execute", "$USER").unwrap().instances_of_all().is_err());
    }
}
