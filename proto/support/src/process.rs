//! Threads, limits and signals for a long-running process.

use headroom_proto::{Invalid, invalid};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::logging::LogFormat;

/// Sets the process up as a server or a worker, and runs `service` to its end.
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

/// Lifts the soft limit on open files: Bazel opens many connections, and each upload is a file.
fn raise_file_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    // Actions inherit this, and some loop over every possible descriptor.
    let wanted = maximum.unwrap_or(u64::MAX).min(65_536);
    if current.is_some_and(|current| current < wanted) {
        _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}

/// How many files and sockets this process may have open.
pub fn file_limit() -> usize {
    getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

/// SIGINT and SIGTERM, which are caught from when this is made.
pub struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// SIGINT.
    Now,
    /// SIGTERM.
    Gently,
}

impl Signals {
    pub fn catch() -> Result<Self, Invalid> {
        let catch = |kind| signal(kind).map_err(|error| invalid!("cannot catch signals: {error}"));
        Ok(Self { interrupt: catch(SignalKind::interrupt())?, terminate: catch(SignalKind::terminate())? })
    }

    pub async fn next(&mut self) -> Stop {
        tokio::select! {
            _ = self.interrupt.recv() => Stop::Now,
            _ = self.terminate.recv() => Stop::Gently,
        }
    }
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
