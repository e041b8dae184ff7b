//! Chooses the unprivileged user that a worker started as root runs its sandboxed actions as.

use std::{fs, io, os::unix::fs::lchown, path::Path};

use headroom_proto::{Invalid, invalid, quoted};
use nix::unistd::{Uid, User, geteuid};
use rustix::thread::{CapabilitySet, capabilities};
use serde::{Deserialize, Serialize};

/// The user and group id of `nobody`, for a container image that has no entry for it.
const NOBODY: u32 = 65534;
/// The capabilities that the worker needs to become another user, and to stage, read and remove that user's files.
const REQUIRED_CAPABILITIES: CapabilitySet = CapabilitySet::SETUID
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::KILL);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ActionUser {
    pub uid: u32,
    pub gid: u32,
}

impl ActionUser {
    /// Finds the user that `--action-user` names, or else `nobody`. Returns `None` if actions keep the worker's
    /// own user: it is not root, or is root only in name, as in a rootless container. This blocks.
    pub fn choose(name: Option<&str>) -> Result<Option<Self>, Invalid> {
        let from_entry = |user: User| Self { uid: user.uid.as_raw(), gid: user.gid.as_raw() };
        let Some(name) = name.map(str::trim) else {
            let nobody = User::from_name("nobody").ok().flatten().map(from_entry);
            return Ok(
                Some(nobody.unwrap_or(Self { uid: NOBODY, gid: NOBODY })).filter(|user| user.can_switch_to())
            );
        };
        let user = match name.parse() {
            Ok(uid) => User::from_uid(Uid::from_raw(uid))
                .ok()
                .flatten()
                .map(from_entry)
                .or(Some(Self { uid, gid: uid })),
            Err(_) => User::from_name(name).ok().flatten().map(from_entry),
        };
        match user {
            None => Err(invalid!(
                "--action-user {} is no user of this host. Give a name or a number",
                quoted(name)
            )),
            Some(user) if user.uid == geteuid().as_raw() => Ok(None),
            Some(user) if user.can_switch_to() => Ok(Some(user)),
            Some(_) => Err(invalid!(
                "only root can run actions as another user. Leave out --action-user, or start the worker as {}",
                quoted(name)
            )),
        }
    }

    fn can_switch_to(self) -> bool {
        let is_mapped =
            |file, id| id_ranges(file).iter().any(|(first, count)| (*first..first + count).contains(&id));
        geteuid().is_root()
            && capabilities(None).is_ok_and(|held| held.effective.contains(REQUIRED_CAPABILITIES))
            && is_mapped("uid_map", self.uid.into())
            && is_mapped("gid_map", self.gid.into())
    }
}

/// Lists the ids that exist in this process's user namespace, as the first of each range and its length.
/// `file` is `uid_map` or `gid_map`. This blocks.
pub fn id_ranges(file: &str) -> Vec<(u64, u64)> {
    // A kernel with no user namespaces has no such file, and every id.
    let map = fs::read_to_string(format!("/proc/self/{file}")).unwrap_or(format!("0 0 {}", u32::MAX));
    let range = |line: &str| {
        let mut numbers = line.split_whitespace().flat_map(str::parse);
        Some((numbers.next()?, numbers.nth(1)?))
    };
    map.lines().filter_map(range).collect()
}

/// Makes `user` the owner of `path`, if actions run as another user. This blocks.
pub fn chown_to(path: &Path, user: Option<ActionUser>) -> io::Result<()> {
    user.map_or(Ok(()), |ActionUser { uid, gid }| lchown(path, Some(uid), Some(gid)))
}

/// Makes a directory in which actions may write. This blocks.
pub fn create_dir_for(path: &Path, user: Option<ActionUser>) -> io::Result<()> {
    fs::create_dir(path)?;
    chown_to(path, user)
}
