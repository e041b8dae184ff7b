//! Stops every thread of a set of processes, while those start and end threads and other processes.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, thread,
    time::{Duration, Instant},
};

use crate::{
    Error,
    architecture::{Architecture, Call},
    interrupted_call::{Activity, conceal_stop},
    tracee::{Event, Tracee, poll_event},
};

/// The longest that freezing may take. A thread stops only once it leaves the kernel, where a file server can hold it.
const MAX_FREEZE_TIME: Duration = Duration::from_secs(10);
/// The time for which a small process that is running may go on. By then a stage of a pipeline has usually blocked, so
/// that it is not stopped in the middle of a write.
const MAX_SETTLING_TIME: Duration = Duration::from_millis(100);
/// The most anonymous memory that a process may have and still count as small.
const MAX_SMALL_KIB: u64 = 8 << 10;
const POLL_INTERVAL: Duration = Duration::from_micros(100);

/// A thread that has been seized.
pub struct Thread {
    /// The id of the thread's process.
    pub process: u32,
    /// The system call that the thread stopped in.
    pub call: Option<Call>,
    /// This says whether job control had stopped the thread already.
    pub is_group_stopped: bool,
    /// This says whether the thread has made a call for the tracer.
    pub was_borrowed: bool,
}

/// The threads that have been seized and have not ended. Dropping them kills their processes.
#[derive(Default)]
pub struct Threads(pub BTreeMap<Tracee, Thread>);

impl Threads {
    /// Stops all threads of the processes that `list` returns, until it returns no more. After [`Error::Refused`],
    /// every thread that was seized is stopped, and can be detached.
    ///
    /// `list` must give parents first. A parent that has called `vfork` cannot stop until its child has called `exec`.
    ///
    /// A small process that has filled a pipe is left alone, since it cannot go on until its reader does. Returns the
    /// number of those.
    pub fn freeze(
        &mut self,
        architecture: &dyn Architecture,
        list: impl Fn() -> Vec<u32>,
    ) -> Result<usize, Error> {
        let began = Instant::now();
        loop {
            let (mut has_changed, mut blocked) = (false, 0);
            for process in list() {
                let leader = Tracee(process.cast_signed());
                let is_new_and_small = !self.0.contains_key(&leader) && is_small(leader);
                match is_new_and_small.then(|| Activity::of(leader)) {
                    Some(Activity::BlockedInWrite) => blocked += 1,
                    Some(Activity::Running) if began.elapsed() < MAX_SETTLING_TIME => {
                        thread::sleep(POLL_INTERVAL);
                        has_changed = true;
                    }
                    _ => {
                        while self.stop_new_threads(architecture, process, began + MAX_FREEZE_TIME)? {
                            has_changed = true;
                        }
                    }
                }
            }
            if !has_changed {
                return Ok(blocked);
            }
        }
    }

    /// Stops the threads of `process` that have not been seized yet. Returns false if there were none.
    fn stop_new_threads(
        &mut self,
        architecture: &dyn Architecture,
        process: u32,
        deadline: Instant,
    ) -> Result<bool, Error> {
        let entries = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
        let all = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Tracee);
        let new: Vec<_> = all.filter(|thread| !self.0.contains_key(thread) && is_alive(*thread)).collect();
        if new.iter().any(|thread| Activity::of(*thread) == Activity::BlockedInWrite) {
            return Err(Error::Refused("it is in the middle of a write to a pipe or a socket".into()));
        }
        let (mut stopping, mut refusal) = (BTreeSet::new(), None);
        for &thread in &new {
            match thread.seize() {
                Ok(()) => {
                    let seized = Thread { process, call: None, is_group_stopped: false, was_borrowed: false };
                    self.0.insert(thread, seized);
                    stopping.insert(thread);
                    _ = thread.interrupt();
                }
                Err(error) if is_alive(thread) => refusal = Some(format!("it cannot be traced: {error}")),
                Err(_) => {}
            }
        }
        while !stopping.is_empty() || Instant::now() > deadline {
            if Instant::now() > deadline {
                return Err(Error::Aborted(format!("it did not stop within {MAX_FREEZE_TIME:?}")));
            }
            self.handle_next_event(architecture, &mut stopping)?;
            if stopping.is_empty() {
                // If a thread has ended the process, the threads that had stopped are now ending too.
                let own = self.0.iter().filter(|(_, seized)| seized.process == process);
                stopping.extend(own.map(|(thread, _)| *thread).filter(|thread| !thread.is_stopped()));
            }
        }
        refusal.map_or(Ok(!new.is_empty()), |reason| Err(Error::Refused(reason)))
    }

    fn handle_next_event(
        &mut self,
        architecture: &dyn Architecture,
        stopping: &mut BTreeSet<Tracee>,
    ) -> Result<(), Error> {
        match poll_event() {
            Some((thread, Event::Ended)) => {
                stopping.remove(&thread);
                self.0.remove(&thread);
            }
            // The signal is delivered, and the thread stops before its handler has run an instruction.
            Some((thread, Event::Signal(signal))) => {
                _ = thread.interrupt().and_then(|()| thread.resume(signal));
            }
            Some((thread, event)) => {
                let call = match conceal_stop(architecture, thread) {
                    // Another thread has just ended the process, and this thread's end will be reported.
                    Err(_) if !thread.is_stopped() => return Ok(()),
                    call => call?,
                };
                stopping.remove(&thread);
                if let Some(stopped) = self.0.get_mut(&thread) {
                    (stopped.call, stopped.is_group_stopped) = (call, event == Event::GroupStop);
                }
            }
            None => {
                // The kernel reports the end of a process's first thread only with the end of its last.
                if stopping
                    .iter()
                    .any(|thread| !is_alive(*thread) && self.has_living_sibling(*thread, stopping))
                {
                    return Err(Error::Aborted("its main thread ended while it was being frozen".into()));
                }
                thread::sleep(POLL_INTERVAL);
            }
        }
        Ok(())
    }

    /// Returns whether `thread` is its process's first thread, and another thread of that process is stopped.
    fn has_living_sibling(&self, thread: Tracee, stopping: &BTreeSet<Tracee>) -> bool {
        self.0.iter().any(|(other, Thread { process, .. })| {
            process.cast_signed() == thread.0 && !stopping.contains(other) && other.is_stopped()
        })
    }

    /// Lets every thread go on.
    pub fn detach(&mut self) {
        for thread in std::mem::take(&mut self.0).into_keys() {
            // This fails only for a thread that is dying, as when a thread that was detached earlier has called `exit`.
            _ = thread.detach();
        }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.0.keys().for_each(|thread| thread.kill());
    }
}

fn is_alive(thread: Tracee) -> bool {
    let stat = procfs::process::Process::new(thread.0).and_then(|thread| thread.stat());
    stat.is_ok_and(|stat| !matches!(stat.state, 'Z' | 'X'))
}

/// Returns whether the process of `leader` has one thread and little memory.
fn is_small(leader: Tracee) -> bool {
    let status = procfs::process::Process::new(leader.0).and_then(|process| process.status());
    status.is_ok_and(|status| {
        status.threads == 1 && status.rssanon.or(status.vmrss).is_some_and(|kib| kib <= MAX_SMALL_KIB)
    })
}
