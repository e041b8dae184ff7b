//! Reads files' change times, which show whether an action has touched an input. Everything here blocks.

use std::{
    io,
    path::Path,
    time::{Duration, Instant, SystemTime},
};

use rustix::fs::{Stat, stat};

use crate::sys::disk;

/// A file's ctime, in nanoseconds. An action can restore a file's size, mode and modification time, but not its ctime.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChangeTime(i128);

impl ChangeTime {
    pub fn of(stat: &Stat) -> Self {
        Self(i128::from(stat.st_ctime) * 1_000_000_000 + i128::from(stat.st_ctime_nsec))
    }

    /// Returns the present time by the clock of the file system that holds `dir`.
    pub fn now(dir: &Path) -> io::Result<Self> {
        disk::make_accessible(dir)?;
        Ok(Self::of(&stat(dir)?))
    }

    /// Waits until the file system's clock has moved on, and returns a time that is later than that of every existing
    /// file.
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

/// The time at which a root was staged, by three clocks. `wall` is read before `monotonic`, so it seems to lag only if
/// it has been set back.
#[derive(Clone, Copy)]
pub struct StagingTime {
    pub changed: ChangeTime,
    pub wall: SystemTime,
    pub monotonic: Instant,
}

impl StagingTime {
    /// Returns the change time before which a file is known to be untouched. After the clock is set back, no age proves
    /// that.
    pub fn cutoff(self) -> ChangeTime {
        let elapsed = self.monotonic.elapsed();
        if self.wall.elapsed().is_ok_and(|wall_elapsed| wall_elapsed >= elapsed) {
            self.changed
        } else {
            ChangeTime(i128::MIN)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_counts_as_untouched_once_the_clock_is_set_back() {
        let staging =
            StagingTime { changed: ChangeTime(7), wall: SystemTime::now(), monotonic: Instant::now() };
        assert_eq!(staging.cutoff().0, 7);
        assert_eq!(
            StagingTime { wall: staging.wall + Duration::from_secs(1), ..staging }.cutoff().0,
            i128::MIN
        );
    }
}
