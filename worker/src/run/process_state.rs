//! Makes the helper's process state that of a local build, since every command inherits it.
//!
//! A worker may be started by `nohup`, a batch system or a shell script, each of which changes signals, limits or open
//! files.

use std::{fs, mem::MaybeUninit, ptr};

use rustix::{
    fs::Mode,
    process::{Resource, Rlimit, getrlimit, setrlimit, umask},
};

/// Resets the state. The process must have one thread.
pub fn reset() {
    umask(Mode::from_raw_mode(0o022));
    reset_signals();
    close_descriptors_on_exec();
    // Bazel raises the limit on processes for local actions. Drivers of TPUs and of RDMA pin memory against the limit
    // on locked memory.
    for resource in [Resource::Nproc, Resource::Memlock] {
        let Rlimit { maximum, .. } = getrlimit(resource);
        _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
    // This program's allocator turns huge pages off, and that setting outlives exec.
    _ = rustix::thread::disable_transparent_huge_pages(false);
}

/// Stops ignoring and blocking signals. The standard library restores SIGPIPE in each child itself.
fn reset_signals() {
    for signal in (1..=libc::SIGRTMAX()).filter(|signal| *signal != libc::SIGPIPE) {
        // SAFETY: the default action runs no code of this process, and an invalid number only fails.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    let mut none = MaybeUninit::uninit();
    // SAFETY: sigemptyset initialises the set before sigprocmask reads it.
    unsafe {
        libc::sigemptyset(none.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, none.as_ptr(), ptr::null_mut());
    }
}

/// Keeps commands from inheriting the files that the worker's parent left open, through which they could reach past a
/// sandbox.
fn close_descriptors_on_exec() {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let descriptors = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<i32>().ok());
    for descriptor in descriptors.filter(|descriptor| *descriptor > libc::STDERR_FILENO) {
        // SAFETY: this sets a flag, and neither closes the descriptor nor touches memory.
        unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
}
