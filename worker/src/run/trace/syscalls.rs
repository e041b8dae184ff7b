//! Lists the system calls by which a process can learn something of a file, and builds the rules that catch them.

use libc::c_long;

use super::FileAccess;
use crate::run::seccomp::{Action, Bits, Condition, Rule};

/// The effect of a caught call, as far as the trace is concerned.
#[derive(Clone, Copy)]
pub enum SyscallKind {
    /// The call accesses a file in this way.
    Accesses(PathArgument, FileAccess),
    /// The call opens a file, with flags in the argument after the path.
    Opens(PathArgument),
    Executes(PathArgument),
    /// The call makes a symbolic link, which may lead from the action's own files to the host's.
    CreatesSymlink,
    /// After the call, the action can reach files in ways that the trace does not see.
    Untraceable,
    /// The call installs a seccomp listener of the action's own, and a process can have only one.
    InstallsListener,
}

/// The argument in which a call has its path.
#[derive(Clone, Copy)]
pub enum PathArgument {
    /// The path is the first argument, and is relative to the working directory.
    First,
    /// The path is the second argument, and is relative to the directory that the first describes.
    Second,
}

const fn unless(argument: usize, mask: i32, value: i32) -> Condition {
    Condition::Unless(Bits { argument, mask, value })
}

/// Skips a call that has `AT_EMPTY_PATH` in `argument`. Such a call is an `fstat`, whose file has been opened already.
const fn unless_empty_path(argument: usize) -> Condition {
    unless(argument, libc::AT_EMPTY_PATH, libc::AT_EMPTY_PATH)
}

const STATS_AT: SyscallKind = SyscallKind::Accesses(PathArgument::Second, FileAccess::Stat);
const STATS: SyscallKind = SyscallKind::Accesses(PathArgument::First, FileAccess::Stat);
/// The value of `SECCOMP_FILTER_FLAG_NEW_LISTENER`.
const NEW_LISTENER: i32 = 8;

const SYSCALLS: &[(c_long, Condition, SyscallKind)] = &[
    (libc::SYS_openat, unless(2, libc::O_ACCMODE, libc::O_WRONLY), SyscallKind::Opens(PathArgument::Second)),
    (libc::SYS_newfstatat, unless_empty_path(3), STATS_AT),
    (libc::SYS_statx, unless_empty_path(2), STATS_AT),
    (libc::SYS_faccessat, Condition::Always, STATS_AT),
    (libc::SYS_faccessat2, Condition::Always, STATS_AT),
    (libc::SYS_readlinkat, Condition::Always, STATS_AT),
    (libc::SYS_chdir, Condition::Always, STATS),
    (libc::SYS_openat2, Condition::Always, SyscallKind::Accesses(PathArgument::Second, FileAccess::Opened)),
    (libc::SYS_linkat, Condition::Always, SyscallKind::Accesses(PathArgument::Second, FileAccess::Opened)),
    (libc::SYS_execve, Condition::Always, SyscallKind::Executes(PathArgument::First)),
    (libc::SYS_execveat, Condition::Always, SyscallKind::Executes(PathArgument::Second)),
    (libc::SYS_symlinkat, Condition::Always, SyscallKind::CreatesSymlink),
    (libc::SYS_mount, Condition::Always, SyscallKind::Untraceable),
    (libc::SYS_move_mount, Condition::Always, SyscallKind::Untraceable),
    (libc::SYS_chroot, Condition::Always, SyscallKind::Untraceable),
    (libc::SYS_pivot_root, Condition::Always, SyscallKind::Untraceable),
    (libc::SYS_io_uring_setup, Condition::Always, SyscallKind::Untraceable),
    (libc::SYS_seccomp, unless(1, NEW_LISTENER, 0), SyscallKind::InstallsListener),
];

/// The calls that newer architectures lack, since they have only the ones that end in `at`.
#[cfg(target_arch = "aarch64")]
const LEGACY_SYSCALLS: &[(c_long, Condition, SyscallKind)] = &[];
#[cfg(not(target_arch = "aarch64"))]
const LEGACY_SYSCALLS: &[(c_long, Condition, SyscallKind)] = &[
    (libc::SYS_open, unless(1, libc::O_ACCMODE, libc::O_WRONLY), SyscallKind::Opens(PathArgument::First)),
    (libc::SYS_stat, Condition::Always, STATS),
    (libc::SYS_lstat, Condition::Always, STATS),
    (libc::SYS_access, Condition::Always, STATS),
    (libc::SYS_readlink, Condition::Always, STATS),
    (libc::SYS_link, Condition::Always, SyscallKind::Accesses(PathArgument::First, FileAccess::Opened)),
    (libc::SYS_symlink, Condition::Always, SyscallKind::CreatesSymlink),
];

pub fn rules() -> impl Iterator<Item = Rule> {
    SYSCALLS.iter().chain(LEGACY_SYSCALLS).map(|&(call, condition, _)| Rule(call, condition, Action::Notify))
}

/// Lists the numbers of the calls that the rules may catch.
pub fn traced_calls() -> Vec<c_long> {
    rules().map(|Rule(call, ..)| call).collect()
}

/// Looks `call` up in the tables. A call that they lack is of another architecture, and cannot be traced.
pub fn classify(call: &libc::seccomp_data) -> SyscallKind {
    let known = SYSCALLS.iter().chain(LEGACY_SYSCALLS).find(|(number, ..)| *number == c_long::from(call.nr));
    known
        .filter(|_| call.arch == crate::run::seccomp::NATIVE_ARCH)
        .map_or(SyscallKind::Untraceable, |known| known.2)
}
