//! Tells an action's own files from its host's.

use std::{
    collections::BTreeMap,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::sys::disk::MAX_SYMLINKS;

/// A map that says for some directories whether they are the action's own. The nearest one above a path decides, and a
/// path with none above it is the host's.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct PathOwnership(BTreeMap<PathBuf, bool>);

impl PathOwnership {
    pub fn add_action_dir(&mut self, dir: impl AsRef<Path>) {
        self.0.insert(dir.as_ref().components().collect(), true);
    }

    /// Records that `path` is the host's, even if it lies within one of the action's own directories.
    pub fn add_host_path(&mut self, path: impl AsRef<Path>) {
        let path: PathBuf = path.as_ref().components().collect();
        if self.belongs_to_action(&path) {
            self.0.insert(path, false);
        }
    }

    fn belongs_to_action(&self, path: &Path) -> bool {
        let ancestor = self.0.iter().rev().find(|(dir, _)| is_within(path, dir));
        ancestor.is_some_and(|(_, belongs_to_action)| *belongs_to_action)
    }

    /// Follows the absolute `path` through the action's own directories, in which `read_link` gives a link's target.
    /// Returns the path by which it goes on among the host's files, if it does.
    pub fn host_path(&self, path: &Path, read_link: impl Fn(&Path) -> Option<PathBuf>) -> Option<PathBuf> {
        let (mut reached, mut links) = (PathBuf::new(), 0);
        let mut remaining: Vec<_> = path.iter().rev().map(PathBuf::from).collect();
        while let Some(part) = remaining.pop().filter(|_| links < MAX_SYMLINKS) {
            if part == Path::new("..") {
                reached.pop();
                continue;
            }
            reached.push(part);
            if self.belongs_to_action(&reached) {
                if let Some(target) = read_link(&reached) {
                    remaining.extend(target.iter().rev().filter(|part| *part != ".").map(PathBuf::from));
                    reached.pop();
                    links += 1;
                }
            } else if !self
                .0
                .iter()
                .any(|(dir, belongs_to_action)| *belongs_to_action && is_within(dir, &reached))
            {
                // The host's links are followed later, so what is left keeps its `..`.
                return Some(
                    reached.iter().chain(remaining.iter().rev().map(|part| part.as_os_str())).collect(),
                );
            }
        }
        // A directory that holds the action's own, such as a work directory, has another name on each worker.
        self.0.get(&reached).is_some_and(|belongs_to_action| !belongs_to_action).then_some(reached)
    }
}

/// Does the same as [`Path::starts_with`] for paths in their normal form, and far sooner. A compile has each part of tens
/// of thousands of paths checked.
fn is_within(path: &Path, dir: &Path) -> bool {
    let (path, dir) = (path.as_os_str().as_bytes(), dir.as_os_str().as_bytes());
    path.strip_prefix(dir).is_some_and(|rest| matches!(rest, [] | [b'/', ..]) || dir == b"/")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_a_path_until_it_is_among_the_hosts_files() {
        let mut ownership = PathOwnership::default();
        for dir in ["/tmp/", "/tmp//sw/work", "/scratch/job/root"] {
            ownership.add_action_dir(dir);
        }
        ownership.add_host_path("/tmp/sw");
        let read_link = |path: &Path| match path.to_str()? {
            "/scratch/job/root/cuda" => Some("/opt/cuda".into()),
            "/scratch/job/root/near" => Some("./cuda/bin".into()),
            "/tmp/loop" => Some("loop".into()),
            _ => None,
        };
        for (path, expected) in [
            ("/usr/lib/gcc/../x.h", Some("/usr/lib/gcc/../x.h")),
            ("/scratch/job/root/a/../b.h", None),
            ("/scratch/job", None),
            ("/scratch/job/root/../../data", Some("/scratch/data")),
            ("/scratch/job/root/near/../x.h", Some("/opt/cuda/bin/../x.h")),
            ("/tmp/cc1.s", None),
            ("/tmp/loop", None),
            ("/tmpfile", Some("/tmpfile")),
            ("/tmp/software", None),
            ("/tmp/sw", Some("/tmp/sw")),
            ("/tmp/sw/x.h", Some("/tmp/sw/x.h")),
            ("/tmp/sw/work/x.h", None),
        ] {
            assert_eq!(
                ownership.host_path(Path::new(path), read_link).as_deref(),
                expected.map(Path::new),
                "{path}"
            );
        }
    }
}
