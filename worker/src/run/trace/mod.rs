//! Records which of its host's files an action uses, through seccomp's notifications.
//!
//! Each call that names a file waits while a thread of the helper reads the name. Unlike ptrace, this leaves debuggers
//! and sanitizers working. But a signal can interrupt the wait, and a call such as `stat` then fails as it never would
//! in a local build. The trace sees each such interruption, and the worker runs the action again untraced.

mod excused;
mod listener;
mod ownership;
mod syscalls;

use std::{
    cell::Cell,
    collections::{BTreeMap, HashSet},
    ffi::{CStr, OsStr, OsString},
    fs, io,
    os::unix::{ffi::OsStringExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

pub use excused::ExcusedInterruptions;
pub use listener::Listener;
pub use ownership::PathOwnership;
use syscalls::{PathArgument, SyscallKind};
pub use syscalls::{rules, traced_calls};

use crate::{run::native_flags, sys::processes};

/// The path whose access ends the trace. That access follows the action's last call, and so shows whether the last call
/// was interrupted.
const END_OF_TRACE_PATH: &CStr = c"/headroom/end-of-trace";
/// The most bytes of paths that a trace holds.
const MAX_BYTES: usize = 8 << 20;
/// The most processes that are remembered as having called `exec` and nothing since. Beyond that, all are forgotten.
const MAX_NEW_PROGRAMS: usize = 4096;

/// The settings with which a helper traces a command.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TraceConfig {
    pub ownership: PathOwnership,
    /// This says whether the inputs hold a symbolic link.
    pub has_links: bool,
    /// The program whose start begins the trace. The calls before that make the sandbox.
    pub launcher: Option<PathBuf>,
    pub excused: ExcusedInterruptions,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FileAccess {
    /// The action asked whether the file is there, or what kind it is.
    Stat,
    /// The action could read the file, or list the directory.
    Opened,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Trace {
    /// The host's files, by the paths that the action gave.
    pub files: BTreeMap<String, FileAccess>,
    /// This says whether the action may have used other files too.
    pub is_partial: bool,
    /// This says whether the trace may have changed what the action did.
    pub has_interfered: bool,
    /// This says whether one of the action's programs was told to compile for this very processor.
    pub targets_own_processor: bool,
}

struct Tracer {
    trace_config: TraceConfig,
    trace: Trace,
    is_sandboxed: bool,
    has_ended: bool,
    bytes: usize,
    new_programs: HashSet<u32>,
}

/// Ends the trace. The thread that installed the filter calls this once the command's processes are gone.
pub fn end() {
    // SAFETY: the call only reads the string, which is a constant.
    unsafe { libc::syscall(libc::SYS_faccessat, libc::AT_FDCWD, END_OF_TRACE_PATH.as_ptr(), libc::F_OK) };
}

/// Answers the filter's calls until the thread `starter` calls [`end`], and returns the trace. Calls `abort` once the
/// trace has interfered with the run.
pub fn record(listener: &Listener, starter: u32, trace_config: TraceConfig, abort: impl Fn()) -> Trace {
    let is_sandboxed = trace_config.launcher.is_some();
    let mut tracer = Tracer {
        trace_config,
        trace: Trace::default(),
        is_sandboxed,
        has_ended: false,
        bytes: 0,
        new_programs: HashSet::new(),
    };
    let (mut next_id, mut has_aborted, mut interruptions, mut excused) = (None, false, 0_u64, 0);
    loop {
        let Ok(call) = listener.receive() else { return Trace { has_interfered: true, ..tracer.trace } };
        let is_last = call.pid == starter
            && listener::read_path(call.pid, call.data.args[1])
                .is_ok_and(|path| path == END_OF_TRACE_PATH.to_bytes());
        let was_running = !tracer.has_ended;
        tracer.trace.is_partial |= !is_last && tracer.record_call(&call).is_err();
        let Ok(was_waiting) = listener.resume(call.id) else {
            return Trace { has_interfered: true, ..tracer.trace };
        };
        let gap =
            next_id.replace(call.id.wrapping_add(1)).map_or(0, |expected| call.id.wrapping_sub(expected));
        if was_running {
            interruptions = interruptions.saturating_add(gap).saturating_add((!was_waiting).into());
        }
        if interruptions > excused && !tracer.trace.has_interfered {
            let count = tracer.trace_config.excused.read();
            excused = count.unwrap_or(excused);
            tracer.trace.has_interfered = interruptions > excused && (count.is_some() || is_last);
        }
        if is_last {
            tracer.trace.is_partial |= tracer.trace_config.launcher.is_some();
            return tracer.trace;
        }
        if tracer.trace.has_interfered && !std::mem::replace(&mut has_aborted, true) {
            abort();
        }
    }
}

impl Tracer {
    /// Adds what `call` accesses to the trace. An error means that the trace is partial.
    fn record_call(&mut self, call: &libc::seccomp_notif) -> io::Result<()> {
        let kind = syscalls::classify(&call.data);
        if let Some(launcher) = &self.trace_config.launcher {
            if matches!(kind, SyscallKind::Executes(at) if path_of(call, at)?.as_ref() == Some(launcher)) {
                self.trace_config.launcher = None;
            }
            return Ok(());
        }
        if self.new_programs.remove(&call.pid) {
            self.record_program(call.pid)?;
        }
        let (at, access) = match kind {
            SyscallKind::Accesses(at, access) => (at, access),
            SyscallKind::Executes(at) => (at, FileAccess::Opened),
            SyscallKind::Opens(at) => {
                let is_path_only = call.data.args[at as usize + 1] & libc::O_PATH as u64 != 0;
                (at, if is_path_only { FileAccess::Stat } else { FileAccess::Opened })
            }
            SyscallKind::Untraceable => return Err(io::ErrorKind::Unsupported.into()),
            SyscallKind::CreatesSymlink | SyscallKind::InstallsListener => {
                self.trace_config.has_links = true;
                self.trace.has_interfered |= matches!(kind, SyscallKind::InstallsListener);
                return Ok(());
            }
        };
        let Some(path) = path_of(call, at)? else { return Ok(()) };
        self.has_ended |= path == Path::new(super::spawn::COMMAND_ENDED_PATH);
        if matches!(kind, SyscallKind::Executes(_)) {
            if self.new_programs.len() >= MAX_NEW_PROGRAMS {
                self.new_programs.clear();
            }
            self.new_programs.insert(call.pid);
            // Under a filter, a program such as sudo gains no privilege. In a sandbox it never does.
            let is_privileged =
                |metadata: fs::Metadata| metadata.mode() & (libc::S_ISUID | libc::S_ISGID) != 0;
            self.trace.has_interfered |= !self.is_sandboxed && fs::metadata(&path).is_ok_and(is_privileged);
        }
        self.add(call.pid, &path, access)
    }

    /// Records what the kernel itself opened to start the program in `pid`: its loader, or a script's interpreter.
    fn record_program(&mut self, pid: u32) -> io::Result<()> {
        let maps = processes::read(pid, "maps").unwrap_or_default();
        let mapped: HashSet<_> = maps.lines().filter_map(|line| line.get(line.find(" /")? + 1..)).collect();
        mapped.into_iter().try_for_each(|file| self.add(pid, Path::new(file), FileAccess::Opened))?;
        let line = processes::read(pid, "cmdline").unwrap_or_default();
        let [root, directory] = ["root", "cwd"].map(|link| PathBuf::from(format!("/proc/{pid}/{link}")));
        self.trace.targets_own_processor |=
            native_flags::has_native_flag(line.split('\0'), Some(&root), &directory);
        // An interpreter has its name from the script, and that name may be a link.
        let name = line.split('\0').next().map(Path::new).filter(|name| name.is_absolute());
        name.map_or(Ok(()), |name| self.add(pid, name, FileAccess::Stat))
    }

    fn add(&mut self, pid: u32, path: &Path, access: FileAccess) -> io::Result<()> {
        let is_unresolvable = Cell::new(false);
        let read_link = |link: &Path| match link.iter().skip(1).filter_map(OsStr::to_str).collect::<Vec<_>>()
            [..]
        {
            ["dev", "fd"] => Some("/proc/self/fd".into()),
            ["proc", process, ref rest @ ..] if matches!(rest, ["cwd" | "root"] | ["fd", _]) => {
                // Within a PID namespace, a number names another process than it does here.
                is_unresolvable.set(is_unresolvable.get() || !process.ends_with("self"));
                fs::read_link(format!("/proc/{pid}/{}", rest.join("/"))).ok()
            }
            ["proc" | "dev", ..] => None,
            _ if !self.trace_config.has_links => None,
            _ => {
                fs::read_link(Path::new(&format!("/proc/{pid}/root")).join(link.strip_prefix("/").ok()?)).ok()
            }
        };
        let path = self.trace_config.ownership.host_path(path, read_link);
        self.trace.is_partial |= is_unresolvable.get();
        let Some(path) = path else { return Ok(()) };
        let path = path.into_os_string().into_string().map_err(|_| io::ErrorKind::InvalidFilename)?;
        if let Some(earlier) = self.trace.files.get_mut(&path) {
            *earlier = access.max(*earlier);
        } else if self.bytes < MAX_BYTES {
            self.bytes += path.len();
            self.trace.files.insert(path, access);
        } else {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        Ok(())
    }
}

/// Returns the absolute path that a call names, as its process sees it, or `None` if the call cannot succeed.
fn path_of(call: &libc::seccomp_notif, at: PathArgument) -> io::Result<Option<PathBuf>> {
    let (pid, arguments) = (call.pid, &call.data.args);
    let path = PathBuf::from(OsString::from_vec(listener::read_path(pid, arguments[at as usize])?));
    if path.is_absolute() || path.as_os_str().is_empty() {
        return Ok(path.is_absolute().then_some(path));
    }
    #[allow(clippy::cast_possible_truncation, reason = "the kernel too reads only the low half")]
    let base = match (at, arguments[0] as i32) {
        (PathArgument::First, _) | (_, libc::AT_FDCWD) => format!("/proc/{pid}/cwd"),
        (PathArgument::Second, descriptor) => format!("/proc/{pid}/fd/{descriptor}"),
    };
    match fs::read_link(base) {
        Ok(base) => Ok(base.is_absolute().then(|| base.join(path))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}
