//! Claims the directory in which a worker caches inputs and runs actions. Everything here blocks.

mod orphan_cleanup;

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
    path::{Path, PathBuf},
};

use headroom_proto::{Invalid, invalid};
use headroom_support::dirs;

pub use orphan_cleanup::record_cgroup;

use crate::sys::{disk, user::ActionUser};

/// The base directory of a worker that was started as root, if its actions' user cannot reach the default one.
const SYSTEM_BASE: &str = "/var/cache/headroom";
/// The subdirectory that holds all of the worker's files, so that clearing it harms nothing in a directory that has
/// other uses.
const SUBDIRECTORY: &str = "headroom-work";

/// A locked directory that starts empty, and is emptied again when this is dropped.
pub struct WorkDir {
    path: PathBuf,
    _lock: File,
}

impl WorkDir {
    /// Locks and empties the `chosen` directory, or else the first free default one.
    pub fn claim(chosen: Option<PathBuf>) -> Result<Self, Invalid> {
        chosen.map_or_else(|| Self::claim_within(&dirs::default_base()?), |dir| Self::claim_exactly(&dir))
    }

    /// Claims the first free directory in `base`, so that several workers on one host need no flags to keep apart.
    fn claim_within(base: &Path) -> Result<Self, Invalid> {
        Self::claim_exactly(&base.join("worker")).or_else(|error| {
            (2..=64)
                .find_map(|number| Self::claim_exactly(&base.join(format!("worker-{number}"))).ok())
                .ok_or(error)
        })
    }

    fn claim_exactly(dir: &Path) -> Result<Self, Invalid> {
        let lock = dirs::claim(dir, "--work-dir")?;
        let prepare = || {
            let path = dir.canonicalize()?.join(SUBDIRECTORY);
            orphan_cleanup::kill_orphans(&path);
            disk::make_empty(&path)?;
            // The directory that the operator chose may be open to other users, and this one holds everyone's inputs.
            fs::set_permissions(&path, Permissions::from_mode(0o700)).map(|()| path)
        };
        let path = prepare()
            .map_err(|error| invalid!("cannot use {}: {error}. Choose another --work-dir", dir.display()))?;
        if path.as_os_str().len() > 900 {
            return Err(invalid!(
                "{} is too long a path to hold actions' trees. Choose another --work-dir",
                dir.display()
            ));
        }
        Ok(Self { path, _lock: lock })
    }

    /// Lets `user` reach the directory by its path. If `user` cannot enter an ancestor, the work directory moves to
    /// [`SYSTEM_BASE`], or this fails if the directory `is_chosen` by the operator.
    pub fn grant_access(&mut self, user: ActionUser, is_chosen: bool) -> io::Result<()> {
        let is_inaccessible = |dir: &&Path| {
            dir.metadata().is_ok_and(|metadata| metadata.mode() & 0o001 == 0 && metadata.uid() != user.uid)
        };
        if let Some(inaccessible) = self.path.ancestors().skip(2).find(is_inaccessible) {
            if is_chosen {
                let inaccessible = inaccessible.display();
                return Err(io::Error::other(format!(
                    "the actions' user cannot enter {inaccessible}, so choose another --work-dir"
                )));
            }
            fs::create_dir_all(SYSTEM_BASE)?;
            *self = Self::claim_within(Path::new(SYSTEM_BASE)).map_err(io::Error::other)?;
        }
        let parent = self.path.with_file_name("");
        fs::set_permissions(&parent, Permissions::from_mode(parent.metadata()?.mode() | 0o001))?;
        chown(&self.path, None, Some(user.gid))?;
        fs::set_permissions(&self.path, Permissions::from_mode(0o710))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for WorkDir {
    fn drop(&mut self) {
        if let Err(error) = disk::remove(&self.path) {
            tracing::warn!("cannot remove {}: {error}", self.path.display());
        }
    }
}
