//! The work directory, and file operations that are safe on whatever an action left behind.
//! All of it blocks.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
    path::{Path, PathBuf},
};

use headroom_proto::{Invalid, invalid};
use headroom_support::dirs;

use crate::user::ActionUser;

/// A worker started as root works here if its actions' user cannot reach the default directory.
const SYSTEM_BASE: &str = "/var/cache/headroom";
/// Everything goes under this name, so that clearing it harms nothing in a directory that has other uses.
const OWN: &str = "headroom-work";
/// A directory with a longer path is moved up before it is emptied, to keep within `PATH_MAX`.
const DEEP_BYTES: usize = 2048;

/// A locked directory that starts empty, and is emptied again when this is dropped.
pub struct WorkDir {
    path: PathBuf,
    _lock: File,
}

impl WorkDir {
    pub fn claim(chosen: Option<PathBuf>) -> Result<Self, Invalid> {
        chosen.map_or_else(|| Self::claim_within(&dirs::default_base()?), |dir| Self::claim_exactly(&dir))
    }

    /// Takes the first free directory in `base`, so that several workers on one host need no flags to keep apart.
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
            let path = dir.canonicalize()?.join(OWN);
            crate::leftovers::end(&path);
            make_empty(&path)?;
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

    /// Lets `user` reach the directory by its path. If those above it are closed, it moves, unless it `is_chosen`.
    pub fn open_to(&mut self, user: ActionUser, is_chosen: bool) -> io::Result<()> {
        let is_closed = |dir: &&Path| {
            dir.metadata().is_ok_and(|found| found.mode() & 0o001 == 0 && found.uid() != user.uid)
        };
        if let Some(closed) = self.path.ancestors().skip(2).find(is_closed) {
            if is_chosen {
                let closed = closed.display();
                return Err(io::Error::other(format!(
                    "the actions' user cannot enter {closed}, so choose another --work-dir"
                )));
            }
            fs::create_dir_all(SYSTEM_BASE)?;
            *self = Self::claim_within(Path::new(SYSTEM_BASE)).map_err(io::Error::other)?;
        }
        let above = self.path.with_file_name("");
        fs::set_permissions(&above, Permissions::from_mode(above.metadata()?.mode() | 0o001))?;
        chown(&self.path, None, Some(user.gid))?;
        fs::set_permissions(&self.path, Permissions::from_mode(0o710))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for WorkDir {
    fn drop(&mut self) {
        if let Err(error) = remove(&self.path) {
            tracing::warn!("cannot remove {}: {error}", self.path.display());
        }
    }
}

/// Leaves an empty directory at `path`, whatever was there.
pub fn make_empty(path: &Path) -> io::Result<()> {
    remove(path)?;
    fs::create_dir_all(path)
}

/// Removes whatever is at `path`, however deep or read-only. It follows no symlink.
pub fn remove(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        Err(error) => return Err(error),
        Ok(found) if !found.is_dir() => return fs::remove_file(path),
        Ok(_) => {}
    }
    let mut pending = vec![path.to_owned()];
    while let Some(dir) = pending.pop() {
        match fs::remove_dir(&dir) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::DirectoryNotEmpty | io::ErrorKind::AlreadyExists
                ) => {}
            removed => {
                removed?;
                continue;
            }
        }
        open_up(&dir)?;
        pending.push(dir.clone());
        for entry in fs::read_dir(&dir)? {
            let entry = entry?;
            let mut child = entry.path();
            if !entry.file_type()?.is_dir() {
                fs::remove_file(child)?;
                continue;
            }
            if child.as_os_str().len() > DEEP_BYTES && dir != path {
                let shallow = path.join(uuid::Uuid::new_v4().simple().to_string());
                open_up(&child)?;
                fs::rename(std::mem::replace(&mut child, shallow.clone()), shallow)?;
            }
            pending.push(child);
        }
    }
    Ok(())
}

/// Lets this process list and change the directory `dir`.
pub fn open_up(dir: &Path) -> io::Result<()> {
    fs::set_permissions(dir, Permissions::from_mode(0o755))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removes_deep_and_read_only_trees_without_following_links() {
        let dir = tempfile::tempdir().unwrap();
        let (root, outside) = (dir.path().join("root"), dir.path().join("outside"));
        fs::create_dir_all(outside.join("kept")).unwrap();
        fs::create_dir_all(root.join("locked")).unwrap();
        std::os::unix::fs::symlink(&outside, root.join("locked/link")).unwrap();
        fs::set_permissions(root.join("locked"), Permissions::from_mode(0o0)).unwrap();
        // Built from the inside out, since no call takes a path of this length.
        fs::create_dir(root.join("deep")).unwrap();
        for _ in 0..100 {
            fs::create_dir(root.join("outer")).unwrap();
            fs::rename(root.join("deep"), root.join("outer").join("n".repeat(200))).unwrap();
            fs::rename(root.join("outer"), root.join("deep")).unwrap();
        }
        remove(&root).unwrap();
        assert!(!root.exists() && outside.join("kept").exists());
    }
}
