//! Clearing an input root of what an action added, and checking the rest. All of it blocks.

use std::{
    fs, io,
    os::fd::OwnedFd,
    path::Path,
    time::{Duration, Instant, SystemTime},
};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, Stat, openat, readlinkat, stat, statat};

use super::{
    blobs::Copies,
    trees::{Item, Tree},
};
use crate::disk;

/// An action can put a file's size, mode and date back, but not this.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChangeTime(i128);

impl ChangeTime {
    pub fn of(found: &Stat) -> Self {
        Self(i128::from(found.st_ctime) * 1_000_000_000 + i128::from(found.st_ctime_nsec))
    }

    /// By the clock of the file system that holds `dir`.
    pub fn now(dir: &Path) -> io::Result<Self> {
        disk::open_up(dir)?;
        Ok(Self::of(&stat(dir)?))
    }

    /// Waits until that clock has moved on, so that all that exists is older.
    pub fn next(dir: &Path) -> io::Result<Self> {
        let before = Self::now(dir)?;
        for _ in 0..3000 {
            match Self::now(dir)? {
                now if now > before => return Ok(now),
                _ => std::thread::sleep(Duration::from_millis(1)),
            }
        }
        Err(io::Error::other("its file system keeps no change times"))
    }
}

/// When a root was staged. `wall` is read before `steady`, so it seems to lag only if it has been set back.
#[derive(Clone, Copy)]
pub struct Staging {
    pub changed: ChangeTime,
    pub wall: SystemTime,
    pub steady: Instant,
}

impl Staging {
    /// What is older than this has not been touched. After the clock is set back, no age proves that.
    pub fn cutoff(self) -> ChangeTime {
        let passed = self.steady.elapsed();
        if self.wall.elapsed().is_ok_and(|shown| shown >= passed) {
            self.changed
        } else {
            ChangeTime(i128::MIN)
        }
    }
}

pub struct Sweep<'a> {
    pub copies: &'a Copies,
    /// Then every file must be older than `staged_at`. A link's change time moves with each new link.
    pub copies_only: bool,
    pub staged_at: ChangeTime,
}

impl Sweep<'_> {
    /// Whether all of `tree` is at `path`, as it was placed.
    pub fn root(&self, path: &Path, tree: &Tree) -> io::Result<bool> {
        let found = statat(CWD, path, AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(self.remove_additions(path, &found, tree)? && self.entries(&open(CWD, path)?, path, tree, true)?)
    }

    /// Says whether it is a directory.
    fn remove_additions(&self, path: &Path, found: &Stat, tree: &Tree) -> io::Result<bool> {
        if FileType::from_raw_mode(found.st_mode) != FileType::Directory {
            return Ok(false);
        }
        if found.st_mode & 0o777 != 0o755 {
            disk::open_up(path)?;
        }
        if self.copies_only {
            // It would set the modes of the next action's outputs.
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

    /// A directory that has not changed need not be listed, unless it came here with one that was moved.
    fn entries(&self, dir: &OwnedFd, path: &Path, tree: &Tree, is_in_place: bool) -> io::Result<bool> {
        for (name, item) in &tree.entries {
            let found = statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?;
            let is_old = ChangeTime::of(&found) < self.staged_at;
            let is_unchanged = match item {
                Item::File(blob) => blob.is_unchanged(&found, self.copies) && (is_old || !self.copies_only),
                Item::Directory(child) => {
                    let (path, is_untouched) = (path.join(name), is_in_place && is_old);
                    (is_untouched || self.remove_additions(&path, &found, child)?)
                        && self.entries(&open(dir, name.as_ref())?, &path, child, is_untouched)?
                }
                Item::Symlink(target) => {
                    readlinkat(dir, name, Vec::new()).is_ok_and(|found| found.as_bytes() == target.as_bytes())
                }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_counts_as_untouched_once_the_clock_is_set_back() {
        let staging = Staging { changed: ChangeTime(7), wall: SystemTime::now(), steady: Instant::now() };
        assert_eq!(staging.cutoff().0, 7);
        assert_eq!(Staging { wall: staging.wall + Duration::from_secs(1), ..staging }.cutoff().0, i128::MIN);
    }
}
