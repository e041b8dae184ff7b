//! The system calls by which a process can learn something of a file, and the filter that catches them.

use libc::c_long;

use super::Use;
use crate::run::seccomp::{Action, Bits, Condition, Rule};

/// What a caught call means.
#[derive(Clone, Copy)]
pub enum Meaning {
    /// It names a file.
    Names(PathAt, Use),
    /// It opens a file, with flags in the argument after the path.
    Opens(PathAt),
    Runs(PathAt),
    /// It makes a symbolic link, which may lead from the action's own files to the host's.
    Links,
    /// After it, the action can reach files in ways that the trace does not see.
    Evades,
    /// It installs a listener of the action's own, and a process can have only one.
    Conflicts,
}

/// Where a call has its path.
#[derive(Clone, Copy)]
pub enum PathAt {
    /// It is the first argument, and is relative to the working directory.
    First,
    /// It is the second argument, and is relative to the directory that the first describes.
    Second,
}

const fn unless(argument: usize, mask: i32, value: i32) -> Condition {
    Condition::Unless(Bits { argument, mask, value })
}

/// `fstat` is spelled with this flag, and its file has been opened already.
const fn unless_open(argument: usize) -> Condition {
    unless(argument, libc::AT_EMPTY_PATH, libc::AT_EMPTY_PATH)
}

const LOOKS_AT: Meaning = Meaning::Names(PathAt::Second, Use::Looked);
const LOOKS: Meaning = Meaning::Names(PathAt::First, Use::Looked);
/// This is `SECCOMP_FILTER_FLAG_NEW_LISTENER`.
const NEW_LISTENER: i32 = 8;

const CALLS: &[(c_long, Condition, Meaning)] = &[
    (libc::SYS_openat, unless(2, libc::O_ACCMODE, libc::O_WRONLY), Meaning::Opens(PathAt::Second)),
    (libc::SYS_newfstatat, unless_open(3), LOOKS_AT),
    (libc::SYS_statx, unless_open(2), LOOKS_AT),
    (libc::SYS_faccessat, Condition::Always, LOOKS_AT),
    (libc::SYS_faccessat2, Condition::Always, LOOKS_AT),
    (libc::SYS_readlinkat, Condition::Always, LOOKS_AT),
    (libc::SYS_chdir, Condition::Always, LOOKS),
    (libc::SYS_openat2, Condition::Always, Meaning::Names(PathAt::Second, Use::Opened)),
    (libc::SYS_linkat, Condition::Always, Meaning::Names(PathAt::Second, Use::Opened)),
    (libc::SYS_execve, Condition::Always, Meaning::Runs(PathAt::First)),
    (libc::SYS_execveat, Condition::Always, Meaning::Runs(PathAt::Second)),
    (libc::SYS_symlinkat, Condition::Always, Meaning::Links),
    (libc::SYS_mount, Condition::Always, Meaning::Evades),
    (libc::SYS_move_mount, Condition::Always, Meaning::Evades),
    (libc::SYS_chroot, Condition::Always, Meaning::Evades),
    (libc::SYS_pivot_root, Condition::Always, Meaning::Evades),
    (libc::SYS_io_uring_setup, Condition::Always, Meaning::Evades),
    (libc::SYS_seccomp, unless(1, NEW_LISTENER, 0), Meaning::Conflicts),
];

/// Newer architectures have only the calls that end in `at`.
#[cfg(target_arch = "aarch64")]
const OLDER_CALLS: &[(c_long, Condition, Meaning)] = &[];
#[cfg(not(target_arch = "aarch64"))]
const OLDER_CALLS: &[(c_long, Condition, Meaning)] = &[
    (libc::SYS_open, unless(1, libc::O_ACCMODE, libc::O_WRONLY), Meaning::Opens(PathAt::First)),
    (libc::SYS_stat, Condition::Always, LOOKS),
    (libc::SYS_lstat, Condition::Always, LOOKS),
    (libc::SYS_access, Condition::Always, LOOKS),
    (libc::SYS_readlink, Condition::Always, LOOKS),
    (libc::SYS_link, Condition::Always, Meaning::Names(PathAt::First, Use::Opened)),
    (libc::SYS_symlink, Condition::Always, Meaning::Links),
];

pub fn rules() -> impl Iterator<Item = Rule> {
    CALLS.iter().chain(OLDER_CALLS).map(|&(call, condition, _)| Rule(call, condition, Action::Notify))
}

/// A call that the table lacks is of another architecture.
pub fn meaning(call: &libc::seccomp_data) -> Meaning {
    let known = CALLS.iter().chain(OLDER_CALLS).find(|(number, ..)| *number == c_long::from(call.nr));
    known.filter(|_| call.arch == crate::run::seccomp::NATIVE_ARCH).map_or(Meaning::Evades, |known| known.2)
}
