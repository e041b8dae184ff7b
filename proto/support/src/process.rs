//! Sets up the threads, resource limits and signal handlers of a long-running process.

use headroom_proto::{Invalid, invalid};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::logging::LogFormat;

/// Starts logging, raises the limit on open files, and runs `service` to its end on a multi-threaded runtime.
pub fn run_service(
    logs: LogFormat,
    service: impl Future<Output = Result<(), Invalid>>,
) -> Result<(), Invalid> {
    logs.install()?;
    raise_file_limit();
    // Each blocking thread keeps a stack and buffers, and disks gain nothing from hundreds.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(max_blocking_threads())
        .enable_all()
        .build();
    runtime.map_err(|error| invalid!("cannot start threads: {error}"))?.block_on(service)
}

fn max_blocking_threads() -> usize {
    16 + 2 * std::thread::available_parallelism().map_or(1, std::num::NonZero::get)
}

/// Raises the soft limit on open files, because Bazel opens many connections and each upload is a file.
fn raise_file_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    // The limit is capped because actions inherit it, and some loop over every possible descriptor.
    let wanted = maximum.unwrap_or(u64::MAX).min(65_536);
    if current.is_some_and(|current| current < wanted) {
        _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}

/// Returns how many files and sockets this process may have open.
pub fn file_limit() -> usize {
    getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

/// The handlers of SIGINT and SIGTERM.
pub struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

/// The kind of shutdown that a signal asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// SIGINT asks the process to stop at once.
    Now,
    /// SIGTERM asks the process to shut down gracefully.
    Graceful,
}

impl Signals {
    /// Installs the handlers. From then on, neither signal kills the process.
    pub fn catch() -> Result<Self, Invalid> {
        let catch = |kind| signal(kind).map_err(|error| invalid!("cannot catch signals: {error}"));
        Ok(Self { interrupt: catch(SignalKind::interrupt())?, terminate: catch(SignalKind::terminate())? })
    }

    /// Waits for the next signal.
    pub async fn next(&mut self) -> Stop {
        tokio::select! {
            _ = self.interrupt.recv() => Stop::Now,
            _ = self.terminate.recv() => Stop::Graceful,
        }
    }
}

/// Returns this host's name, as `uname -n` prints it.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
