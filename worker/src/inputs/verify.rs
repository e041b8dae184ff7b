//! Clears an input root of what an action added, and checks that the rest is unchanged. Everything here blocks.

use std::{fs, io, os::fd::OwnedFd, path::Path};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, Stat, openat, readlinkat, statat};

use super::{
    blob::Copies,
    change_time::ChangeTime,
    trees::{Item, Tree},
};
use crate::sys::disk;

pub struct Verifier<'a> {
    pub copies: &'a Copies,
    /// This says whether all files are copies, in which case each must be older than `staged_at`. That cannot be asked
    /// of a hard link, whose change time moves with each new link.
    pub copies_only: bool,
    pub staged_at: ChangeTime,
}

impl Verifier<'_> {
    /// Returns true if all of `tree` is at `path`, unchanged.
    pub fn check_root(&self, path: &Path, tree: &Tree) -> io::Result<bool> {
        let stat = statat(CWD, path, AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(self.remove_additions(path, &stat, tree)?
            && self.check_entries(&open(CWD, path)?, path, tree, true)?)
    }

    /// Removes the entries of `path` that `tree` lacks. Returns false if `path` is no longer a directory.
    fn remove_additions(&self, path: &Path, stat: &Stat, tree: &Tree) -> io::Result<bool> {
        if FileType::from_raw_mode(stat.st_mode) != FileType::Directory {
            return Ok(false);
        }
        if stat.st_mode & 0o777 != 0o755 {
            disk::make_accessible(path)?;
        }
        if self.copies_only {
            // A default ACL would set the modes of the next action's outputs.
            _ = rustix::fs::lremovexattr(path, "system.posix_acl_default");
        }
        for entry in fs::read_dir(path)? {
            let entry = entry?;
            if !entry.file_name().to_str().is_some_and(|name| tree.entries.contains_key(name)) {
                disk::remove(&entry.path())?;
            }
        }
        Ok(true)
    }

    /// Returns true if the entries of `tree` are unchanged in `dir`. A subdirectory with an old change time need not be
    /// listed, unless it may have come here inside one that was moved, which `is_in_place` rules out.
    fn check_entries(&self, dir: &OwnedFd, path: &Path, tree: &Tree, is_in_place: bool) -> io::Result<bool> {
        for (name, item) in &tree.entries {
            let stat = statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?;
            let is_old = ChangeTime::of(&stat) < self.staged_at;
            let is_unchanged = match item {
                Item::File(blob) => blob.is_unchanged(&stat, self.copies) && (is_old || !self.copies_only),
                Item::Directory(child) => {
                    let (path, is_untouched) = (path.join(name), is_in_place && is_old);
                    (is_untouched || self.remove_additions(&path, &stat, child)?)
                        && self.check_entries(&open(dir, name.as_ref())?, &path, child, is_untouched)?
                }
                Item::Symlink(target) => readlinkat(dir, name, Vec::new())
                    .is_ok_and(|actual| actual.as_bytes() == target.as_bytes()),
            };
            if !is_unchanged {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn open(parent: impl std::os::fd::AsFd, name: &Path) -> io::Result<OwnedFd> {
    Ok(openat(
        parent,
        name,
        OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
    )?)
}
