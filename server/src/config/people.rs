//! Reads the tables that describe the people who use a farm: `[users]`, `[groups]` and `[login]`.

use std::collections::BTreeMap;

use headroom_proto::{ByteSize, InstancePattern, Invalid, invalid, quoted};
use headroom_support::config_file::Table;

use super::values::{read_count, read_size};
use crate::auth::{GroupRule, LimitOverrides, LoginConfig, user_name};

/// The contents of the `[groups]` tables.
#[derive(Default)]
pub struct Groups {
    pub rules: Vec<GroupRule>,
    /// The quotas of the groups' instances.
    pub quotas: Vec<(InstancePattern, ByteSize)>,
}

/// Reads the keys that `[scheduler]`, `[users.NAME]` and `[groups.NAME]` have in common.
pub fn read_limits(table: &mut Table) -> Result<LimitOverrides, Invalid> {
    Ok(LimitOverrides {
        weight: read_count(table, "weight", 1)?,
        max_queued: read_count(table, "max-queued", 1)?.map(|max| max as usize),
    })
}

pub fn read_users(file: &mut Table) -> Result<BTreeMap<String, LimitOverrides>, Invalid> {
    let mut users = BTreeMap::new();
    for (name, mut table) in file.tables("users")? {
        let name = user_name(&name).map_err(|error| table.locate(error))?.to_string();
        if users.insert(name, read_limits(&mut table)?).is_some() {
            return Err(table.locate(invalid!("this user is described twice; keep one")));
        }
        table.finish()?;
    }
    Ok(users)
}

pub fn read_groups(file: &mut Table) -> Result<Groups, Invalid> {
    let mut groups = Groups::default();
    for (name, mut table) in file.tables("groups")? {
        let lists = [table.list("roles")?, table.list("instances")?, table.list("pools")?];
        let (quota, limits) = (read_size(&mut table, "quota")?, read_limits(&mut table)?);
        let add = || {
            let rule = GroupRule::parse(&name, lists, limits)?;
            if let Some(quota) = quota {
                for pattern in rule.instances_of_all()? {
                    if let Some((_, other)) =
                        groups.quotas.iter().find(|(known, other)| *known == pattern && *other != quota)
                    {
                        return Err(invalid!(
                            "another group gives the instances {} a quota of {other}. Give this group instances of its own, such as {}/$USER",
                            quoted(pattern.as_str()),
                            rule.name
                        ));
                    }
                    groups.quotas.push((pattern, quota));
                }
            }
            groups.rules.push(rule);
            Ok(())
        };
        // A mistyped key is the likely cause of any other error, so it is reported first.
        let added = add().map_err(|error| table.locate(error));
        table.finish().and(added)?;
    }
    Ok(groups)
}

pub fn read_login(mut table: Table) -> Result<LoginConfig, Invalid> {
    let default = LoginConfig::default();
    let config = LoginConfig {
        lifetime: table.duration("lifetime")?.unwrap_or(default.lifetime),
        recheck_interval: table.duration("recheck-interval")?.unwrap_or(default.recheck_interval),
    };
    table.finish().map(|()| config)
}
