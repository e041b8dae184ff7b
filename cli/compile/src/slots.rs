//! Limits how many of a user's commands run on this host at once, across all of that user's builds. Everything here
//! blocks.
//!
//! A slot is a file that is named after the process that holds it. The slot is free again once that process has ended,
//! so it lasts through `exec`, and a shell can hold one.

use std::{
    env,
    fs::{self, File},
    io,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use headroom_support::{dirs, process::host_name};

use crate::ancestors::{lineage, running, unique_name};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The slots for one kind of work.
pub struct Slots {
    kind: &'static str,
    count: usize,
}

/// A slot that this process holds until it drops this value, or ends.
pub struct Slot(Option<PathBuf>);

impl Drop for Slot {
    fn drop(&mut self) {
        _ = self.0.take().map(fs::remove_file);
    }
}

fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZeroUsize::get)
}

impl Slots {
    /// Returns the slots for links and other commands, of which there are `count` or else a few.
    pub fn for_commands(count: Option<NonZeroUsize>) -> Self {
        Self { kind: "commands", count: count.map_or_else(|| (cores() / 2).clamp(1, 4), NonZeroUsize::get) }
    }

    /// Returns the slots for the preprocessor, which needs little memory, and must not wait behind long links.
    pub(crate) fn for_scans() -> Self {
        Self { kind: "scans", count: (cores() / 2).clamp(2, 16) }
    }

    /// Waits for a slot for this process.
    pub fn take(&self) -> io::Result<Slot> {
        self.take_for(0).map(Slot)
    }

    /// Waits for a slot, which this process's parent then holds until it ends.
    pub fn take_for_parent(&self) -> io::Result<()> {
        self.take_for(1).map(drop)
    }

    /// Takes a slot for the process that is `generations` above this one, and returns its file.
    fn take_for(&self, generations: usize) -> io::Result<Option<PathBuf>> {
        let base =
            match env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from).filter(|dir| fs::read_dir(dir).is_ok()) {
                Some(runtime_dir) => runtime_dir.join("headroom"),
                None => dirs::default_base().map_err(io::Error::other)?,
            };
        let dir = base.join("slots").join(host_name()).join(self.kind);
        let holders: Vec<_> = lineage().map(|process| dir.join(unique_name(&process))).collect();
        // A command may start a build of its own, which would wait for ever for the slot that the command holds.
        let Some(own) = holders.get(generations).filter(|_| !holders.iter().any(|holder| holder.exists()))
        else {
            return Ok(None);
        };
        let take = || {
            fs::create_dir_all(&dir)?;
            // Only the first in the queue polls.
            let queue = File::create(dir.with_extension("lock"))?;
            queue.lock()?;
            while count_held(&dir)? >= self.count {
                thread::sleep(POLL_INTERVAL);
            }
            File::create(own).map(|_| Some(own.clone()))
        };
        take().map_err(|error| {
            let message = format!(
                "cannot use {}: {error}. Set XDG_RUNTIME_DIR to a directory on a local disk",
                dir.display()
            );
            io::Error::new(error.kind(), message)
        })
    }
}

/// Counts the slots in `dir` whose processes are running, and frees the others.
fn count_held(dir: &Path) -> io::Result<usize> {
    let mut held = 0;
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let holder = name.split('-').next().and_then(|pid| running(pid.parse().ok()?));
        if holder.is_some_and(|holder| unique_name(&holder) == name) {
            held += 1;
        } else {
            _ = fs::remove_file(entry.path());
        }
    }
    Ok(held)
}
