//! Finds out whether this host lets the worker park actions.
//!
//! The probe runs in a helper of its own, since a seccomp policy may answer ptrace by killing the caller.

use std::io;

use headroom_park::Frozen;

/// Freezes and thaws a child. The process must have one thread, and must end afterwards, which kills the child.
pub fn run() -> io::Result<()> {
    // SAFETY: the process has one thread, and the child only waits.
    let child = u32::try_from(unsafe { libc::fork() }).map_err(|_| io::Error::last_os_error())?;
    if child == 0 {
        // SAFETY: none of these calls touches memory. The alarm ends the child if its parent is killed.
        unsafe {
            libc::close(libc::STDOUT_FILENO);
            libc::alarm(60);
            libc::pause();
            libc::_exit(0);
        }
    }
    Frozen::new(|| vec![child], &[]).and_then(Frozen::thaw).map_err(io::Error::other)
}
