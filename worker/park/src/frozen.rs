//! Takes a set of processes through the steps of parking: freezing, writing out and thawing.

use std::{collections::BTreeMap, ffi::c_long, fs::File, marker::PhantomData};

use procfs::process::Process;

use crate::{
    Error,
    architecture::{Architecture, NATIVE},
    eligibility::{check_parkable, check_resumable, handles_alarms},
    freeze::{Thread, Threads},
    image::Image,
    pages,
    remote_call::BorrowedThread,
    tracee::{Tracee, poll_event},
};

/// A process with less than this to move is only frozen.
const MIN_MOVED_BYTES: u64 = 256 << 10;

/// Processes that are stopped. Dropping this value kills them.
///
/// The thread that made this value should end soon after the value is gone. Until then, the parents of processes that
/// died while they were frozen do not hear of it.
pub struct Frozen {
    architecture: &'static dyn Architecture,
    threads: Threads,
    /// The number of processes that were left waiting for a frozen one.
    blocked: usize,
    watched_calls: Vec<c_long>,
    /// The files that hold the processes' memory, with the images in each, in the order of writing.
    files: Vec<(File, Vec<Image>)>,
    /// Only the thread that seized a tracee may make requests of it.
    _not_send: PhantomData<*const ()>,
}

impl Frozen {
    /// Stops the processes that `list` returns, with parents first. `list` is called until it returns no new ones.
    ///
    /// `watched_calls` are the system calls that wait for a seccomp listener. Such a wait can be interrupted even if
    /// the call itself cannot, so these calls must never fail with EINTR because of the stop.
    pub fn new(list: impl Fn() -> Vec<u32>, watched_calls: &[c_long]) -> Result<Self, Error> {
        let architecture = NATIVE.ok_or(Error::Refused("this architecture is not supported".into()))?;
        let mut frozen = Self {
            architecture,
            threads: Threads::default(),
            blocked: 0,
            watched_calls: watched_calls.into(),
            files: Vec::new(),
            _not_send: PhantomData,
        };
        let checked = frozen.threads.freeze(architecture, list).and_then(|blocked| {
            frozen.blocked = blocked;
            frozen.threads_by_process().values().try_for_each(|threads| check_parkable(threads[0]))
        });
        match checked {
            Ok(()) => Ok(frozen),
            Err(refusal @ Error::Refused(_)) => frozen.thaw().and(Err(refusal)),
            Err(error) => Err(error),
        }
    }

    /// Returns whether there was no process to freeze.
    pub fn is_empty(&self) -> bool {
        self.threads.0.is_empty() && self.blocked == 0
    }

    /// Returns whether some process seems to watch the clock: it waits with a time limit, or handles SIGALRM. Such a
    /// process may take a pause for a timeout, and go on to give another result.
    pub fn may_have_deadline(&self) -> bool {
        self.threads.0.values().any(|thread| thread.call.is_some_and(|call| call.is_timed()))
            || self.threads_by_process().values().any(|threads| handles_alarms(threads[0]))
    }

    /// Returns how many of the watched calls the stop has interrupted. Each of them starts again.
    pub fn interrupted_watched_calls(&self) -> usize {
        self.threads.0.values().filter(|thread| self.is_in_watched_call(thread)).count()
    }

    /// Moves the processes' private memory to the empty `file`. Returns the number of bytes that this freed.
    ///
    /// `proceed` is called after every few megabytes, and gives up by returning an error.
    pub fn write_out(
        mut self,
        file: File,
        mut proceed: impl FnMut() -> Result<(), Error>,
    ) -> Result<(Self, u64), Error> {
        let mut images = Vec::new();
        for threads in self.threads_by_process().into_values() {
            images.extend(self.write_out_process(&file, &threads, &mut proceed)?);
        }
        let freed = images.iter().flat_map(|image| &image.batches).map(|batch| batch.bytes).sum();
        self.files.push((file, images));
        Ok((self, freed))
    }

    /// Fails if a process has died while it was frozen. The others cannot go on as if nothing had happened.
    pub fn check_alive(self) -> Result<Self, Error> {
        match poll_event() {
            None => Ok(self),
            Some(_) => Err(Error::Aborted("one of its processes was killed while it was frozen".into())),
        }
    }

    /// Brings the memory back, and lets the processes go on.
    pub fn thaw(self) -> Result<(), Error> {
        // If two processes share all their memory, the image that was written first is the true one, so it goes last.
        for (file, images) in self.files.iter().rev() {
            images.iter().rev().try_for_each(|image| image.restore(file))?;
        }
        for (id, thread) in &self.threads.0 {
            let is_restart_forced = thread.was_borrowed
                && !self.architecture.keeps_restart_state_in_registers()
                && thread.call.is_some_and(|call| call.will_restart());
            check_resumable(*id, is_restart_forced || self.is_in_watched_call(thread))?;
        }
        self.check_alive()?.threads.detach();
        Ok(())
    }

    /// Moves the memory of the process that has `threads`. Returns `None` if that is not worthwhile or not possible.
    fn write_out_process(
        &mut self,
        file: &File,
        threads: &[Tracee],
        proceed: &mut dyn FnMut() -> Result<(), Error>,
    ) -> Result<Option<Image>, Error> {
        let can_call = |id: &&Tracee| {
            let thread = &self.threads.0[id];
            !thread.is_group_stopped && !thread.call.is_some_and(|call| call.has_temporary_mask())
        };
        let Some(&id) = threads.iter().find(can_call) else { return Ok(None) };
        let process = Process::new(id.0)?;
        let mut mappings = process.smaps()?.0;
        let Some(mut borrowed) = BorrowedThread::new(self.architecture, id, &mappings)? else {
            return Ok(None);
        };
        // An area for restartable sequences that may be anywhere must be saved before the first call rewrites it.
        let discards_early = borrowed.rseq_area.is_some();
        if discards_early && mappings.iter().any(pages::has_freed_pages) {
            let mut freed = mappings.iter().filter(|mapping| pages::has_freed_pages(mapping));
            freed.try_for_each(|mapping| borrowed.reclaim(&(mapping.address.0..mapping.address.1)))?;
            mappings = process.smaps()?.0;
        }
        let batches = pages::movable(&process, &mappings, borrowed.rseq_area.as_ref().unwrap_or(&(0..0)))?;
        if batches.iter().map(|batch| batch.bytes).sum::<u64>() < MIN_MOVED_BYTES {
            return self.release(id, borrowed).map(|()| None);
        }
        let image = Image::write(file, id, batches, |batch| {
            if discards_early {
                borrowed.discard(&batch.span())?;
            }
            proceed()
        })?;
        if !discards_early {
            image.batches.iter().try_for_each(|batch| borrowed.discard(&batch.span()))?;
        }
        self.release(id, borrowed).map(|()| Some(image))
    }

    fn release(&mut self, id: Tracee, borrowed: BorrowedThread) -> Result<(), Error> {
        self.threads.0.entry(id).and_modify(|thread| thread.was_borrowed |= borrowed.has_called);
        borrowed.release()
    }

    fn threads_by_process(&self) -> BTreeMap<u32, Vec<Tracee>> {
        let mut processes = BTreeMap::<_, Vec<_>>::new();
        for (id, thread) in &self.threads.0 {
            processes.entry(thread.process).or_default().push(*id);
        }
        processes
    }

    fn is_in_watched_call(&self, thread: &Thread) -> bool {
        thread.call.is_some_and(|call| call.will_restart() && self.watched_calls.contains(&call.number))
    }
}
