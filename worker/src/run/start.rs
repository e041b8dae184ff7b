//! Starts a command from a thread of its own.
//!
//! Namespaces and seccomp filters belong to a thread and pass to its children. So that thread takes on the
//! sandbox, and the rest of the helper stays outside.

use std::{
    fs::File,
    io,
    os::unix::{fs::OpenOptionsExt, process::CommandExt},
    path::Path,
    process::Command,
    sync::mpsc,
    thread,
};

use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities, set_no_new_privs};

use super::{
    Confinement, Launch, Wrapper, landlock,
    launcher::Handover,
    namespaces,
    seccomp::{Action, Filter},
    spawn::{self, Refusal},
};
use crate::user;

/// A command that is running.
pub struct Started {
    /// The command's process, or its sandbox's.
    pub pid: u32,
    pub handover: Option<Handover>,
    /// Dropping this ends the thread, which bubblewrap takes for the death of its parent.
    _release: mpsc::SyncSender<()>,
}

/// The inner error says that the command, which has no sandbox, cannot run.
pub fn start(launch: Launch) -> io::Result<Result<Started, Refusal>> {
    let (release, released) = mpsc::sync_channel(0);
    let (report, reported) = mpsc::sync_channel(1);
    thread::Builder::new().spawn(move || {
        _ = report.send(start_here(&launch));
        _ = released.recv();
    })?;
    let outcome = reported.recv().map_err(io::Error::other)??;
    Ok(outcome.map(|(pid, handover)| Started { pid, handover, _release: release }))
}

fn start_here(launch: &Launch) -> io::Result<Result<(u32, Option<Handover>), Refusal>> {
    let (stdout, stderr) = (create_log(&launch.stdout)?, create_log(&launch.stderr)?);
    let Some(wrapper) = &launch.wrapper else {
        let arguments: Vec<_> = launch.arguments.iter().map(String::as_str).collect();
        let variables: Vec<_> = launch.environment.iter().map(|(name, value)| (&**name, &**value)).collect();
        return Ok(
            spawn::start(&arguments, &variables, &launch.directory, stdout, stderr).map(|pid| (pid, None))
        );
    };
    for log in [&launch.stdout, &launch.stderr] {
        user::give(log, wrapper.user.as_ref().map(|(user, _)| *user))?;
    }
    let (handover, stdin) = Handover::new(launch, wrapper)?;
    let mut command = Command::new(&wrapper.program);
    command.args(&wrapper.arguments).env_clear().envs(wrapper.environment.clone());
    command.stdin(stdin).stdout(stdout).stderr(stderr);
    let child = confine(wrapper, &mut command).and_then(|()| command.spawn());
    let child = child.map_err(|error| io::Error::other(format!("the sandbox did not start: {error}")))?;
    Ok(Ok((child.id(), Some(handover))))
}

/// Puts this thread in the sandbox as far as it can be, and has `command` do the rest before it runs.
fn confine(wrapper: &Wrapper, command: &mut Command) -> io::Result<()> {
    let changes_user = wrapper.user.is_some();
    match &wrapper.confinement {
        Confinement::ByProgram => _ = command.process_group(0),
        Confinement::Namespaces { root, steps } => {
            namespaces::lay_out(root, steps)?;
            // Kernels before 4.17 refuse this. They have no keyring for each user namespace either.
            _ = Filter::new(&namespaces::RULES, None).install(0);
            let stays_root = !changes_user && rustix::process::geteuid().is_root();
            let finish = move || namespaces::switch_root(stays_root).and_then(|()| drop_powers(changes_user));
            // SAFETY: the closure only makes system calls. It takes no lock and allocates nothing.
            unsafe { command.pre_exec(finish) };
        }
        Confinement::Landlock(grants) => {
            let mut ruleset = Some(landlock::ruleset(grants)?);
            Filter::new(&landlock::rules(), Some(Action::Fail(libc::ENOSYS))).install(0)?;
            // The child restricts itself, since a command may trace any thread that is under its own rules.
            let finish = move || {
                let restricted = ruleset.take().is_some_and(|ruleset| ruleset.restrict_self().is_ok());
                if restricted { drop_powers(changes_user) } else { Err(io::Error::last_os_error()) }
            };
            // SAFETY: the closure only makes system calls. It takes no lock and allocates nothing.
            unsafe { command.pre_exec(finish) };
        }
    }
    Ok(())
}

/// Gives up every capability for good, but for those with which the launcher is to change its user.
fn drop_powers(changes_user: bool) -> io::Result<()> {
    let none = CapabilitySet::empty();
    let kept = if changes_user { CapabilitySet::SETUID | CapabilitySet::SETGID } else { none };
    set_no_new_privs(true)?;
    Ok(set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable: none })?)
}

/// Opens a log for appending, so that nothing is overwritten when a command also opens /dev/stderr by name.
fn create_log(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).custom_flags(libc::O_APPEND).open(path)
}
