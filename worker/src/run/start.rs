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

use rustix::thread::{CapabilitySet, CapabilitySets, gettid, set_capabilities, set_no_new_privs};

use super::{
    landlock,
    launcher::LauncherInput,
    namespaces,
    protocol::{Confinement, Launch, Wrapper},
    seccomp::{Action, Filter, Rule},
    spawn,
    spawn::SpawnError,
    trace,
    trace::{Listener, Trace},
};
use crate::sys::user;

/// A command that is running.
pub struct Started {
    /// The process id of the command, or of its sandbox.
    pub pid: u32,
    launcher_input: Option<LauncherInput>,
    /// The channel to the thread that started the command. Each message has that thread announce the command's end.
    /// Dropping the channel ends the thread, which bubblewrap takes for the death of its parent.
    release: mpsc::SyncSender<()>,
    tracer: Option<thread::JoinHandle<Option<Trace>>>,
}

/// The channel that takes a filter's listener, and the id of the thread that installed it, to the thread that traces.
type ToTracer = mpsc::SyncSender<(Listener, u32)>;

impl Started {
    /// Tells the trace that the command has ended, as a launcher would.
    pub fn announce_end(&self) {
        // The thread takes the second request only once it has dealt with the first.
        _ = self.release.send(()).and_then(|()| self.release.send(()));
    }

    /// Returns the command's trace, if it has one, or else says that its sandbox did not start. The command has
    /// ended with `code`, and its processes are gone.
    pub fn finish(self, code: i32) -> Result<Option<Trace>, String> {
        drop(self.release);
        let trace = self.tracer.and_then(|tracer| tracer.join().ok().flatten());
        self.launcher_input.map_or(Ok(()), |launcher_input| launcher_input.check(code)).map(|()| trace)
    }
}

/// Starts the command. The inner error says that a command with no sandbox cannot run. `abort` is called if the trace
/// interferes with the command.
pub fn start(
    mut launch: Launch,
    abort: impl Fn() + Send + 'static,
) -> io::Result<Result<Started, SpawnError>> {
    let (to_tracer, listener) = mpsc::sync_channel(1);
    let spawn_tracer = |trace_config| {
        let record = |(listener, starter)| trace::record(&listener, starter, trace_config, abort);
        thread::Builder::new().spawn(move || listener.recv().ok().map(record))
    };
    let tracer = launch.trace_config.take().map(spawn_tracer).transpose()?;
    let to_tracer = tracer.is_some().then_some(to_tracer);
    let (release, released) = mpsc::sync_channel(0);
    let (report, reported) = mpsc::sync_channel(1);
    thread::Builder::new().spawn(move || {
        _ = report.send(start_on_this_thread(&launch, to_tracer));
        for () in released {
            spawn::announce_end();
        }
        trace::end();
    })?;
    let outcome = reported.recv().map_err(io::Error::other)??;
    Ok(outcome.map(|(pid, launcher_input)| Started { pid, launcher_input, release, tracer }))
}

/// Applies `rules` and `foreign` to this thread, and after them those of the trace if there is a tracer.
fn install_filter(rules: &[Rule], foreign: Option<Action>, to_tracer: Option<ToTracer>) -> io::Result<()> {
    match to_tracer {
        None if rules.is_empty() => Ok(()),
        None => Filter::new(rules, foreign).install(0).map(drop),
        Some(to_tracer) => {
            let rules: Vec<_> = rules.iter().copied().chain(trace::rules()).collect();
            let listener = Listener::install(&Filter::new(&rules, foreign.or(Some(Action::Notify))))?;
            to_tracer.send((listener, gettid().as_raw_pid().cast_unsigned())).map_err(io::Error::other)
        }
    }
}

fn start_on_this_thread(
    launch: &Launch,
    to_tracer: Option<ToTracer>,
) -> io::Result<Result<(u32, Option<LauncherInput>), SpawnError>> {
    let (stdout, stderr) = (create_log(&launch.stdout)?, create_log(&launch.stderr)?);
    let Some(wrapper) = &launch.wrapper else {
        install_filter(&[], None, to_tracer)?;
        let arguments: Vec<_> = launch.arguments.iter().map(String::as_str).collect();
        let variables: Vec<_> = launch.environment.iter().map(|(name, value)| (&**name, &**value)).collect();
        return Ok(
            spawn::start(&arguments, &variables, &launch.directory, stdout, stderr).map(|pid| (pid, None))
        );
    };
    for log in [&launch.stdout, &launch.stderr] {
        user::chown_to(log, wrapper.user.as_ref().map(|(user, _)| *user))?;
    }
    let (launcher_input, stdin) = LauncherInput::new(launch, wrapper)?;
    let mut command = Command::new(&wrapper.program);
    command.args(&wrapper.arguments).env_clear().envs(wrapper.environment.clone());
    command.stdin(stdin).stdout(stdout).stderr(stderr);
    let child = confine(wrapper, &mut command, to_tracer).and_then(|()| command.spawn());
    let child = child.map_err(|error| io::Error::other(format!("the sandbox did not start: {error}")))?;
    Ok(Ok((child.id(), Some(launcher_input))))
}

/// Puts this thread in the sandbox as far as it can be, and has `command` do the rest before it runs.
fn confine(wrapper: &Wrapper, command: &mut Command, to_tracer: Option<ToTracer>) -> io::Result<()> {
    let changes_user = wrapper.user.is_some();
    match &wrapper.confinement {
        Confinement::ByProgram => {
            command.process_group(0);
            install_filter(&[], None, to_tracer)?;
        }
        Confinement::Namespaces { root, steps } => {
            namespaces::build_root(root, steps)?;
            // Kernels before 4.17 refuse this filter. They do not need it, since they have no keyring for each user
            // namespace.
            let is_traced = to_tracer.is_some();
            install_filter(&namespaces::RULES, None, to_tracer)
                .or_else(|error| if is_traced { Err(error) } else { Ok(()) })?;
            let stays_root = !changes_user && rustix::process::geteuid().is_root();
            let finish =
                move || namespaces::switch_root(stays_root).and_then(|()| drop_capabilities(changes_user));
            // SAFETY: the closure only makes system calls. It takes no lock and allocates nothing.
            unsafe { command.pre_exec(finish) };
        }
        Confinement::Landlock(grants) => {
            let mut ruleset = Some(landlock::ruleset(grants)?);
            install_filter(&landlock::rules(), Some(Action::Fail(libc::ENOSYS)), to_tracer)?;
            // The child restricts itself, since a command may trace any thread that is under its own rules.
            let finish = move || {
                let restricted = ruleset.take().is_some_and(|ruleset| ruleset.restrict_self().is_ok());
                if restricted { drop_capabilities(changes_user) } else { Err(io::Error::last_os_error()) }
            };
            // SAFETY: the closure only makes system calls. It takes no lock and allocates nothing.
            unsafe { command.pre_exec(finish) };
        }
    }
    Ok(())
}

/// Drops every capability for good, except those with which the launcher is to change its user. This runs between fork
/// and exec, so it must not allocate.
fn drop_capabilities(changes_user: bool) -> io::Result<()> {
    let none = CapabilitySet::empty();
    let kept = if changes_user { CapabilitySet::SETUID | CapabilitySet::SETGID } else { none };
    set_no_new_privs(true)?;
    Ok(set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable: none })?)
}

/// Opens a log for appending, so that nothing is overwritten when a command also opens /dev/stderr by name.
fn create_log(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).custom_flags(libc::O_APPEND).open(path)
}
