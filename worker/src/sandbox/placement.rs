//! Decides where an action finds its inputs: at the usual path, also at paths of its own choice, or as the whole of its
//! file system. Everything here blocks.
//!
//! A sandbox is built from outside, where a link among the inputs would lead to the host's files. So no link is ever
//! part of a mount's source, or of a destination other than those of the sandbox's own view.

use std::{
    fs,
    path::{Component, Path, PathBuf},
};

use headroom_proto::{Invalid, invalid};

use super::{Kind, Mount, PRELOAD_FILE, Sandbox, view::covers_private_dir};
use crate::{facts::is_system, run::MountStep, sys::disk::MAX_SYMLINKS};

/// The sandbox mounts its runtime bundle in this directory at the top of its file system.
const OWN_DIR: &str = "headroom";

/// The place of an action's inputs in its sandbox.
#[derive(Default)]
pub enum Placement {
    /// The inputs are only at the usual path.
    #[default]
    Usual,
    /// Each of these directories of the input root is also at a path of its own.
    Mounts(Vec<InputMount>),
    /// The input root is `/`, and nothing of the host is visible.
    AtRoot,
}

pub struct InputMount {
    /// The directory's path in the input root. The action finds it at the same path beneath `/`.
    relative: PathBuf,
    /// That path leads here, through the sandbox's links.
    destination: PathBuf,
}

impl Placement {
    /// Places the input root `root`, of which `mounts` are to appear at their own paths.
    pub fn with_mounts(sandbox: &Sandbox, root: &Path, mounts: &[String]) -> Result<Self, Invalid> {
        let mut placed: Vec<InputMount> = Vec::new();
        for relative in mounts.iter().map(PathBuf::from) {
            let refused = |why: &str| invalid!("its input-mount /{} {why}", relative.display());
            if !relative.ancestors().all(|part| is_real_dir(&root.join(part))) {
                return Err(refused("is not a directory among its inputs"));
            }
            let destination = sandbox.resolve_destination(&relative).map_err(refused)?;
            let overlaps = |other: &InputMount| {
                other.destination.starts_with(&destination) || destination.starts_with(&other.destination)
            };
            if placed.iter().any(overlaps) {
                return Err(refused("leads to the same place as another, through a link on the worker"));
            }
            placed.push(InputMount { relative, destination });
        }
        Ok(if placed.is_empty() { Self::Usual } else { Self::Mounts(placed) })
    }

    /// Checks that the input root `root`, which has the directories dev, proc and tmp, can be `/`.
    pub fn at_root(sandbox: Option<&Sandbox>, root: &Path) -> Result<Self, Invalid> {
        let refused = |why: &str| invalid!("its inputs are a root file system, {why}");
        let exists = |path: &str| fs::symlink_metadata(root.join(path.trim_start_matches('/'))).is_ok();
        if !sandbox.is_some_and(|sandbox| [Kind::Namespaces, Kind::Bwrap].contains(&sandbox.kind)) {
            Err(refused("which only a worker with the sandbox namespaces or bwrap can run"))
        } else if exists(OWN_DIR) {
            Err(refused("and have /headroom, which the sandbox needs for itself"))
        } else if root.join("etc").is_symlink() || exists(PRELOAD_FILE) {
            Err(refused(
                "and have /etc/ld.so.preload or a link at /etc, which could load code into the sandbox itself",
            ))
        } else {
            Ok(Self::AtRoot)
        }
    }

    /// Returns the directory that stands for the input root in the path of `working_directory`, if it is not the usual.
    pub fn root_for(&self, working_directory: &str) -> Option<&'static Path> {
        let is_mounted = match self {
            Self::Usual => false,
            Self::Mounts(mounts) => {
                mounts.iter().any(|mount| Path::new(working_directory).starts_with(&mount.relative))
            }
            Self::AtRoot => true,
        };
        is_mounted.then_some(Path::new("/"))
    }

    /// Lists the paths at which the action finds its mounts.
    pub fn mounted_paths(&self) -> Vec<PathBuf> {
        let Self::Mounts(mounts) = self else { return Vec::new() };
        mounts
            .iter()
            .flat_map(|mount| [Path::new("/").join(&mount.relative), mount.destination.clone()])
            .collect()
    }

    /// Removes the mount points that the sandbox has made in the input root `root`, so that they are no outputs.
    pub fn clean_up(&self, root: &Path) -> std::io::Result<()> {
        let Self::AtRoot = self else { return Ok(()) };
        crate::sys::disk::remove(&root.join(OWN_DIR))
    }

    /// Lists the steps that mount directories of the input root `root`. They come after all others.
    pub(super) fn mount_steps(&self, root: &Path) -> Vec<MountStep> {
        let Self::Mounts(mounts) = self else { return Vec::new() };
        mounts
            .iter()
            .map(|mount| MountStep::Writable(root.join(&mount.relative), mount.destination.clone()))
            .collect()
    }
}

impl Sandbox {
    /// Follows `relative` from `/` through the links of the view. Fails if nothing can be mounted where it ends.
    fn resolve_destination(&self, relative: &Path) -> Result<PathBuf, &'static str> {
        let (mut reached, mut links) = (PathBuf::from("/"), 0);
        let mut remaining: Vec<_> = relative.iter().rev().map(PathBuf::from).collect();
        while let Some(part) = remaining.pop() {
            if part.components().next() == Some(Component::ParentDir) {
                reached.pop();
                continue;
            }
            let next: PathBuf = reached.join(part).components().collect();
            let target = match (self.view.0.get(&next), self.view.source_of(&next)) {
                (Some(Mount::Symlink(target)), _) => Some(target.clone()),
                (_, Some(source)) => fs::read_link(source).ok(),
                _ => None,
            };
            match target {
                Some(_) if links == MAX_SYMLINKS => return Err("leads through too many links"),
                Some(target) => {
                    remaining.extend(target.iter().rev().map(PathBuf::from));
                    links += 1;
                }
                None => reached = next,
            }
        }
        let is_hidden =
            self.view.destinations_of(&self.secrets()).keys().any(|hidden| reached.starts_with(hidden));
        if covers_private_dir(&reached) || is_system(&reached) || reached.starts_with("/dev") {
            Err("would cover a directory of the system or of the sandbox")
        } else if is_hidden || self.view.source_of(&reached).is_some_and(|source| !source.is_dir()) {
            Err("lies in a read-only directory of the worker's, which has no directory of that name")
        } else {
            Ok(reached)
        }
    }
}

fn is_real_dir(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.is_dir())
}
