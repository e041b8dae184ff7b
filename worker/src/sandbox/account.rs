//! Supplies the names of the actions' user, group and host, for a sandbox that can ask no directory service.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use nix::unistd::{Gid, Group, Uid, User, getegid, geteuid};

use super::view::View;
use crate::sys::user::ActionUser;

#[derive(Clone)]
pub struct Account {
    uid: Uid,
    gid: Gid,
    pub user: String,
    group: String,
    /// The home directory that the user's entry gives.
    pub home: PathBuf,
}

impl Account {
    /// Asks the host's name services, which may be LDAP or sssd, about `other` or else the worker's own user. This
    /// blocks.
    pub fn look_up(other: Option<ActionUser>) -> Self {
        let (uid, gid) = other.map_or((geteuid(), getegid()), |user| (user.uid.into(), user.gid.into()));
        let (user, group) = (User::from_uid(uid).ok().flatten(), Group::from_gid(gid).ok().flatten());
        // A container may run as a user that has no name anywhere.
        let home = user.as_ref().map(|user| user.dir.clone()).or_else(std::env::home_dir);
        let user = user.map_or("headroom".into(), |user| user.name);
        Self {
            uid,
            gid,
            group: group.map_or(user.clone(), |group| group.name),
            home: home.filter(|home| home.is_absolute()).unwrap_or(Path::new("/home").join(&user)),
            user,
        }
    }

    /// Writes into `dir` a copy of each of /etc/passwd, /etc/group and /etc/hosts that lacks an entry, with that entry
    /// added. Returns each copy with its destination in the sandbox. Only the files that `may_read` accepts are
    /// copied. This blocks.
    pub fn write_etc_files(
        &self,
        view: &View,
        dir: &Path,
        may_read: fn(&Path) -> bool,
    ) -> io::Result<Vec<(PathBuf, PathBuf)>> {
        let Self { uid, gid, user, group, home } = self;
        let (uid, gid, host) = (uid.to_string(), gid.to_string(), crate::facts::host_name());
        let is_entry = |name: &str, line: &str| match name {
            "passwd" => line.split(':').nth(2) == Some(&uid),
            "group" => line.split(':').nth(2) == Some(&gid),
            _ => line.starts_with("127.") && line.split_whitespace().any(|arg| arg == host),
        };
        let files = [
            ("passwd", format!("{user}:x:{uid}:{gid}::{}:/bin/sh", home.display())),
            ("group", format!("{group}:x:{gid}:")),
            // The host's real address is not in the sandbox's network.
            ("hosts", format!("127.0.1.1 {host}")),
        ];
        let mut copies = Vec::new();
        for (name, entry) in files {
            let destination = Path::new("/etc").join(name);
            let source = view.source_of(&destination).filter(|source| may_read(source));
            let Some(present) = source.and_then(|source| fs::read(source).ok()) else {
                continue;
            };
            if !String::from_utf8_lossy(&present).lines().any(|line| is_entry(name, line)) {
                fs::write(dir.join(name), [entry.as_bytes(), b"\n", &present].concat())?;
                copies.push((dir.join(name), destination));
            }
        }
        Ok(copies)
    }
}
