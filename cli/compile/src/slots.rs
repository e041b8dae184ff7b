//! Limits how many of a user's commands run on this host at once, across all of that user's builds. Everything here
//! blocks.
//!
//! A slot is a file that is named after the process that holds it. The slot is free again once that process has ended,
//! so it lasts through `exec`, and a shell can hold one.

use std::{
    env,
    fs::{self, File},
    io::{self, IsTerminal},
    num::NonZeroUsize,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use headroom_support::{dirs, process::host_name};

use crate::ancestors::{lineage, running, unique_name};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The first in the queue says what it waits for after this long.
const NOTICE_DELAY: Duration = Duration::from_mins(1);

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
        // Ninja gives its terminal to one command at a time, which may be a debugger or a server that runs for hours.
        let has_console =
            io::stdout().is_terminal() && lineage().nth(2).is_some_and(|tool| tool.comm == "ninja");
        if has_console { Ok(()) } else { self.take_for(1).map(drop) }
    }

    /// Takes a slot for the process that is `generations` above this one, and returns its file.
    fn take_for(&self, generations: usize) -> io::Result<Option<PathBuf>> {
        let base =
            match env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from).filter(|dir| fs::read_dir(dir).is_ok()) {
                Some(runtime_dir) => runtime_dir.join("headroom"),
                None => dirs::default_base().map_err(io::Error::other)?,
            };
        let lineage: Vec<_> = lineage().skip(generations).map(|process| unique_name(&process)).collect();
        let Some((own, above)) = lineage.split_first() else { return Ok(None) };
        // A command may start a build, which would wait for ever for the slot that the command holds. So each level of
        // such builds has slots of its own.
        let levels = (0..=above.len())
            .map(|level| base.join("slots").join(host_name()).join(format!("{}-{level}", self.kind)));
        let mut levels = levels.filter(|dir| !above.iter().any(|holder| dir.join(holder).exists()));
        let Some(dir) = levels.next().filter(|dir| !dir.join(own).exists()) else { return Ok(None) };
        let take = || {
            fs::create_dir_all(&dir)?;
            // Only the first in the queue polls.
            let queue = File::create(dir.with_extension("lock"))?;
            queue.lock()?;
            let mut notice_at = Some(Instant::now() + NOTICE_DELAY);
            loop {
                let holders = holders(&dir)?;
                if holders.len() < self.count {
                    return File::create(dir.join(own)).map(|_| Some(dir.join(own)));
                } else if notice_at.take_if(|at| *at < Instant::now()).is_some() {
                    eprintln!(
                        "headroom: waiting for {} to end. HEADROOM_LOCAL_JOBS lets more run at once",
                        holders.join(" or ")
                    );
                }
                thread::sleep(POLL_INTERVAL);
            }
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

/// Describes the running processes that hold slots in `dir`, and frees the slots of the others.
fn holders(dir: &Path) -> io::Result<Vec<String>> {
    let mut holders = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let holder = name.split('-').next().and_then(|pid| running(pid.parse().ok()?));
        match holder.filter(|holder| unique_name(holder) == name) {
            Some(holder) => holders.push(format!("process {} ({})", holder.pid, holder.comm.escape_debug())),
            None => _ = fs::remove_file(entry.path()),
        }
    }
    Ok(holders)
}
