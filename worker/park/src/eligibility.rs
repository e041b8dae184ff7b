//! Finds what makes a frozen process unsafe to park, or to resume.

use std::{
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
};

use procfs::process::{FDTarget, MMapPath, Process};

use crate::{Error, tracee::Tracee};

/// The kinds of anonymous file that neither measure time nor reach into their owner's memory.
const HARMLESS_ANONYMOUS_FILES: [&str; 5] = ["[eventfd]", "[eventpoll]", "[pidfd]", "[signalfd]", "inotify"];

/// Refuses a process that has a timer, or whose memory a device or the kernel may use while its threads are stopped.
/// `thread` is any living thread of the process.
pub fn check_parkable(thread: Tracee) -> Result<(), Error> {
    match find_obstacle(thread) {
        Ok(None) => Ok(()),
        Ok(Some(obstacle)) => Err(Error::Refused(format!("it has {obstacle}"))),
        Err(error) => Err(Error::Refused(format!("it cannot be inspected: {error}"))),
    }
}

fn find_obstacle(thread: Tracee) -> Result<Option<String>, Error> {
    // The memory can be freed only where signals can be blocked meanwhile, which needs Linux 3.11 or RHEL 7.
    thread.signal_mask()?;
    let process = Process::new(thread.0)?;
    // `timeout` has such a timer, and would count the time for which its command is parked.
    if fs::read(format!("/proc/{}/timers", thread.0)).is_ok_and(|timers| !timers.is_empty()) {
        return Ok(Some("a timer of its own".into()));
    }
    if process.status()?.vmpin.is_some_and(|kib| kib > 0) {
        return Ok(Some("pinned memory".into()));
    }
    for descriptor in process.fd()? {
        let descriptor = descriptor?;
        match descriptor.target {
            FDTarget::AnonInode(kind) if !HARMLESS_ANONYMOUS_FILES.contains(&kind.as_str()) => {
                return Ok(Some(format!("a file of the kind {kind} open")));
            }
            FDTarget::Path(path)
                if is_device(&fs::metadata(format!("/proc/{}/fd/{}", thread.0, descriptor.fd))?) =>
            {
                return Ok(Some(format!("the device {} open", path.display())));
            }
            _ => {}
        }
    }
    Ok(process.maps()?.into_iter().find_map(|mapping| {
        let MMapPath::Path(path) = mapping.pathname else { return None };
        let name = path.to_string_lossy();
        let starts_with_any = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        (starts_with_any(&["/dev/", "/[aio]", "anon_inode:"])
            && !starts_with_any(&["/dev/shm/", "/dev/zero"]))
        .then(|| format!("{name} mapped"))
    }))
}

/// Returns whether a file is a device, other than a terminal or one such as /dev/null.
fn is_device(file: &fs::Metadata) -> bool {
    file.file_type().is_block_device()
        || (file.file_type().is_char_device() && !matches!(libc::major(file.rdev()), 1 | 5 | 136..=143))
}

/// Returns whether the process of `thread` has a handler for SIGALRM, or cannot be asked.
pub fn handles_alarms(thread: Tracee) -> bool {
    let status = Process::new(thread.0).and_then(|process| process.status());
    status.map_or(true, |status| status.sigcgt & 1 << (libc::SIGALRM - 1) != 0)
}

/// Fails if an alarm has gone off while `thread` was frozen, or if the thread `must_restart` its call and a signal's
/// handler is about to run.
pub fn check_resumable(thread: Tracee, must_restart: bool) -> Result<(), Error> {
    let status = Process::new(thread.0)?.status()?;
    let pending = status.sigpnd | status.shdpnd;
    if pending & 1 << (libc::SIGALRM - 1) != 0 {
        return Err(Error::Aborted("an alarm of its own went off while it was frozen".into()));
    }
    if must_restart && pending & status.sigcgt & !status.sigblk != 0 {
        return Err(Error::Aborted("a signal came for a system call that freezing had interrupted".into()));
    }
    Ok(())
}
