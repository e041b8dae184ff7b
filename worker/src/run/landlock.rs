//! Implements the built-in sandbox for hosts that forbid user namespaces. Landlock limits files, and seccomp the rest.

use std::{io, path::PathBuf};

use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetError, Scope,
};
use serde::{Deserialize, Serialize};

use super::seccomp::{Action, Bits, Condition, Rule};

/// The newest version of Landlock that is used. Rights that came later are neither limited nor granted.
const MAX_ABI: ABI = ABI::V6;

/// The access that an action has to a file, or to all that is beneath a directory.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Permission {
    /// The action may list directories, but read no file.
    List,
    Read,
    /// The action may use files whose names it knows, but list nothing.
    WriteUnlisted,
    Write,
}

impl Permission {
    fn rights(self) -> BitFlags<AccessFs> {
        match self {
            Self::List => AccessFs::ReadDir.into(),
            Self::Read => AccessFs::from_read(MAX_ABI),
            Self::WriteUnlisted => AccessFs::from_all(MAX_ABI) & !AccessFs::ReadDir,
            Self::Write => AccessFs::from_all(MAX_ABI),
        }
    }
}

/// Makes the rules that allow only `grants`. A path that cannot be opened is left out.
pub fn ruleset(grants: &[(PathBuf, Permission)]) -> io::Result<RulesetCreated> {
    // Before its second version, Landlock refuses to move any file to another directory.
    let base = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    let base = (base.handle_access(AccessFs::from_all(ABI::V2)))
        .map_err(|_| io::Error::other("it needs Linux 5.19 or later, with Landlock enabled"))?;
    let build = || {
        let ruleset =
            base.set_compatibility(CompatLevel::BestEffort).handle_access(AccessFs::from_all(MAX_ABI))?;
        let opened =
            grants.iter().filter_map(|(path, permission)| Some((PathFd::new(path).ok()?, permission)));
        let rules = opened.map(|(path, permission)| Ok(PathBeneath::new(path, permission.rights())));
        ruleset.scope(Scope::from_all(MAX_ABI))?.create()?.add_rules::<_, _, _, RulesetError>(rules)
    };
    build().map_err(io::Error::other)
}

/// Lists the system calls that reach past Landlock.
pub fn rules() -> Vec<Rule> {
    // Through a socket an action could reach the server as its owner, or have the user's systemd run anything.
    let mut rules = vec![
        Rule(libc::SYS_socket, Condition::Always, Action::Fail(libc::ENETUNREACH)),
        // A datagram socket of a pair can send to any address. SOCK_RAW means the same here, and shares this bit.
        Rule(
            libc::SYS_socketpair,
            Condition::If(Bits { argument: 1, mask: libc::SOCK_DGRAM, value: libc::SOCK_DGRAM }),
            Action::Fail(libc::EACCES),
        ),
    ];
    let mut unavailable = vec![
        libc::SYS_io_uring_setup,
        libc::SYS_add_key,
        libc::SYS_request_key,
        libc::SYS_keyctl,
        libc::SYS_mq_open,
        libc::SYS_mq_unlink,
    ];
    // These calls reach System V's shared memory, semaphores and message queues.
    #[cfg(not(target_arch = "powerpc64"))]
    unavailable.extend([
        libc::SYS_shmget,
        libc::SYS_shmat,
        libc::SYS_shmctl,
        libc::SYS_semget,
        libc::SYS_semop,
        libc::SYS_semtimedop,
        libc::SYS_semctl,
        libc::SYS_msgget,
        libc::SYS_msgsnd,
        libc::SYS_msgrcv,
        libc::SYS_msgctl,
    ]);
    // On ppc64le the libc crate has no names for those calls. `ipc` multiplexes all of them, and `socketcall` all the
    // calls on sockets.
    #[cfg(target_arch = "powerpc64")]
    unavailable.extend([libc::SYS_ipc, libc::SYS_socketcall].into_iter().chain(392..=402));

    let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    if strict.handle_access(AccessFs::Truncate).is_err() {
        // Before Linux 6.2, Landlock lets a process empty a file that it may not write.
        unavailable.extend([libc::SYS_truncate, libc::SYS_openat2]);
        let deny_truncation = |call, argument| {
            let bits = Bits { argument, mask: libc::O_TRUNC | libc::O_ACCMODE, value: libc::O_TRUNC };
            let in_no_mode = Bits { value: libc::O_TRUNC | libc::O_ACCMODE, ..bits };
            [bits, in_no_mode].map(|bits| Rule(call, Condition::If(bits), Action::Fail(libc::EACCES)))
        };
        rules.extend(deny_truncation(libc::SYS_openat, 2));
        #[cfg(not(target_arch = "aarch64"))]
        rules.extend(deny_truncation(libc::SYS_open, 1));
    }
    rules.extend(
        unavailable.into_iter().map(|call| Rule(call, Condition::Always, Action::Fail(libc::ENOSYS))),
    );
    rules
}
