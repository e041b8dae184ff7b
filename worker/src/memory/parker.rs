//! Runs the thread that freezes one action, moves its memory to disk, and brings it back.
//!
//! ptrace ties an action's processes to the thread that froze them. If that thread ends early, for whatever reason, the
//! kernel kills them. The file has no name, so it goes at the same time.

use std::{
    fs::File,
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use headroom_park::{Error, Frozen};
use headroom_proto::ByteSize;

use super::controller::ProcessController;
use crate::{
    run::{ExcusedInterruptions, traced_calls},
    sys::processes,
};

/// The time between checks that no frozen process has been killed. The helper cannot reap one until the thread ends.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// The upper bound on the free space that parking leaves, which is otherwise a fifth of the disk. It is twice the mark
/// at which the watchdog begins to stop actions.
const MAX_DISK_RESERVE: ByteSize = ByteSize::gib(2);

/// What parking needs to know of one action.
pub struct ParkingSite {
    /// The directory for the file that takes the action's memory.
    pub dir: PathBuf,
    /// This says whether that directory is on tmpfs, so that the file takes memory too.
    pub is_on_tmpfs: bool,
    /// The first argument of the sandbox's launcher. Only the processes that it starts belong to the action.
    pub launcher: Option<PathBuf>,
    /// This says whether the action is known to give the same outputs however long it takes.
    pub is_compile: bool,
    pub excused: ExcusedInterruptions,
}

pub enum Command {
    WriteOut,
    Thaw,
}

/// The figures that the thread publishes while it runs.
#[derive(Default)]
pub struct Progress {
    pub is_parked: AtomicBool,
    pub file_bytes: AtomicU64,
    /// The traced calls that freezing has interrupted, in the whole run.
    pub interruptions: AtomicU64,
}

/// A thread that holds an action frozen. Its outcome is false if the action had no process left to freeze.
pub struct Parker {
    commands: mpsc::SyncSender<Command>,
    thread: thread::JoinHandle<Result<bool, Error>>,
}

impl Parker {
    /// Begins to freeze the processes of `controller`.
    pub fn start(
        controller: Box<dyn ProcessController>,
        site: Arc<ParkingSite>,
        progress: Arc<Progress>,
    ) -> io::Result<Self> {
        let (commands, received) = mpsc::sync_channel(2);
        let hold = move || hold_frozen(&*controller, &site, &progress, &received);
        Ok(Self { commands, thread: thread::Builder::new().name("parker".into()).spawn(hold)? })
    }

    /// Queues a command. Each may be sent once, and `Thaw` comes last.
    pub fn send(&self, command: Command) {
        _ = self.commands.try_send(command);
    }

    pub fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }

    /// Waits for the thread, which kills the action unless it has been told to thaw it.
    pub fn join(self) -> Result<bool, Error> {
        drop(self.commands);
        self.thread.join().unwrap_or_else(|_| Err(Error::Aborted("the thread that held it panicked".into())))
    }
}

fn hold_frozen(
    controller: &dyn ProcessController,
    site: &ParkingSite,
    progress: &Progress,
    commands: &mpsc::Receiver<Command>,
) -> Result<bool, Error> {
    site.excused.write(None).map_err(|error| Error::Refused(error.to_string()))?;
    let frozen =
        Frozen::new(|| without_sandbox(controller.processes(), site.launcher.as_deref()), &traced_calls());
    let interrupted = frozen.as_ref().map_or(0, Frozen::interrupted_watched_calls) as u64;
    site.excused.write(Some(progress.interruptions.fetch_add(interrupted, SeqCst) + interrupted))?;
    let mut frozen = frozen?;
    if frozen.is_empty() {
        return Ok(false);
    }
    if !site.is_compile && frozen.may_have_deadline() {
        return frozen.thaw().and(Err(Error::Refused("it waits with a time limit of its own".into())));
    }
    loop {
        frozen = match commands.recv_timeout(CHECK_INTERVAL) {
            Ok(Command::WriteOut) => write_out(frozen, controller, site, progress)?,
            Ok(Command::Thaw) => {
                let began = thread_cpu_time();
                frozen.thaw()?;
                if progress.is_parked.load(SeqCst) {
                    let ms = thread_cpu_time().saturating_sub(began).as_millis();
                    tracing::info!("resuming an action took {ms} ms of CPU time");
                }
                return Ok(true);
            }
            Err(RecvTimeoutError::Timeout) => frozen.check_alive()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(Error::Aborted("it ended while it was frozen".into()));
            }
        };
    }
}

/// Moves to swap what the host lets the kernel move there, and the rest to a file.
fn write_out(
    frozen: Frozen,
    controller: &dyn ProcessController,
    site: &ParkingSite,
    progress: &Progress,
) -> Result<Frozen, Error> {
    let began = thread_cpu_time();
    controller.swap_out();
    let file = tempfile::tempfile_in(&site.dir)?;
    let observer = file.try_clone()?;
    let check_disk = || {
        progress.file_bytes.store(observer.metadata()?.len(), SeqCst);
        if has_space(&observer)? {
            Ok(())
        } else {
            Err(Error::Aborted("the disk has no room for its memory".into()))
        }
    };
    let (frozen, freed) = frozen.write_out(file, check_disk)?;
    let file_bytes = observer.metadata()?.len();
    let ms = thread_cpu_time().saturating_sub(began).as_millis();
    tracing::info!(
        "parking an action took {ms} ms of CPU time, and moved {} MiB to a file of {} MiB",
        freed >> 20,
        file_bytes >> 20
    );
    progress.file_bytes.store(file_bytes, SeqCst);
    progress.is_parked.store(true, SeqCst);
    Ok(frozen)
}

fn thread_cpu_time() -> Duration {
    let mut time = libc::timespec::default();
    // SAFETY: the call writes only to `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) };
    Duration::new(time.tv_sec.try_into().unwrap_or(0), time.tv_nsec.try_into().unwrap_or(0))
}

fn has_space(file: &File) -> io::Result<bool> {
    let disk = rustix::fs::fstatvfs(file)?;
    let size = |blocks: u64| ByteSize(blocks.saturating_mul(disk.f_frsize));
    Ok(size(disk.f_bavail) >= size(disk.f_blocks).percent(20).min(MAX_DISK_RESERVE))
}

/// Removes the launcher and its ancestors from `pids`. They only wait, and may belong to root or have timers.
fn without_sandbox(mut pids: Vec<u32>, launcher: Option<&Path>) -> Vec<u32> {
    let is_launcher = |pid: &&u32| {
        let line = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        line.split(|byte| *byte == 0).next() == launcher.map(|path| path.as_os_str().as_bytes())
    };
    let mut next = pids.iter().find(is_launcher).copied();
    while let Some(index) = pids.iter().position(|pid| Some(*pid) == next) {
        next = processes::stat(pids.remove(index)).map(|stat| stat.parent);
    }
    pids
}
