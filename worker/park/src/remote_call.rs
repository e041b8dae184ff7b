//! Makes a stopped thread discard pages of its own process, since no other process may do that for it.
//!
//! The thread runs only a system call instruction of the vDSO, with all signals blocked. None of its own code runs,
//! and none of its memory is written.

use std::{ffi::c_long, io, ops::Range, sync::LazyLock};

use procfs::{
    KernelVersion,
    process::{MMapPath, MemoryMap},
};

use crate::{
    Error,
    architecture::{Architecture, GENERAL_REGISTERS},
    tracee::{Event, Tracee, next_event},
};

const MADV_PAGEOUT: u64 = 21;

/// This says whether the kernel has restartable sequences.
static HAS_RSEQ: LazyLock<bool> =
    LazyLock::new(|| KernelVersion::current().map_or(true, |kernel| kernel >= KernelVersion::new(4, 18, 0)));

/// A thread whose registers and signal mask have been saved, so that it can make calls for the tracer.
pub struct BorrowedThread {
    architecture: &'static dyn Architecture,
    thread: Tracee,
    /// The address of a system call instruction.
    instruction: u64,
    registers: Vec<u64>,
    volatile_register_sets: Vec<(usize, Vec<u64>)>,
    signal_mask: u64,
    /// The area in which the kernel keeps the thread's restartable sequence. A call rewrites this area. It is `None`
    /// on Linux 4.18 to 5.12, which have such areas but do not say where.
    pub rseq_area: Option<Range<u64>>,
    pub has_called: bool,
}

impl BorrowedThread {
    /// Saves the state of `thread`, whose process has `mappings`. Returns `None` if the thread cannot make a call.
    pub fn new(
        architecture: &'static dyn Architecture,
        thread: Tracee,
        mappings: &[MemoryMap],
    ) -> Result<Option<Self>, Error> {
        let Some(mut registers) = architecture.registers(thread)? else { return Ok(None) };
        let (Some(volatile_register_sets), Some(instruction)) = (
            architecture.volatile_register_sets(thread, &registers),
            find_instruction(architecture, thread, mappings),
        ) else {
            return Ok(None);
        };
        let rseq_area = thread.rseq_area().ok().or((!*HAS_RSEQ).then_some(0..0));
        if let Some(area) = rseq_area.as_ref().filter(|area| !area.is_empty()) {
            abort_restartable_sequence(thread, area.start, &mut registers[architecture.program_counter()])?;
        }
        let signal_mask = thread.signal_mask()?;
        Ok(Some(Self {
            architecture,
            thread,
            instruction,
            registers,
            volatile_register_sets,
            signal_mask,
            rseq_area,
            has_called: false,
        }))
    }

    /// Frees the pages at `addresses`, which read as zeroes afterwards.
    pub fn discard(&mut self, addresses: &Range<u64>) -> Result<(), Error> {
        let arguments = [addresses.start, addresses.end - addresses.start, libc::MADV_DONTNEED as u64];
        match self.call(libc::SYS_madvise, arguments)? {
            0 => Ok(()),
            error => Err(Error::Aborted(format!("madvise failed in it with error {}", error.unsigned_abs()))),
        }
    }

    /// Has the kernel reclaim what it can at `addresses`. Even with no swap, it drops the pages that were given back with
    /// `MADV_FREE`. The call may fail, and then changes nothing.
    pub fn reclaim(&mut self, addresses: &Range<u64>) -> Result<(), Error> {
        self.call(libc::SYS_madvise, [addresses.start, addresses.end - addresses.start, MADV_PAGEOUT])
            .map(drop)
    }

    /// Puts the thread back as it was. It ends in the same kind of stop as it began in, because only from there does
    /// the kernel restart an interrupted call.
    pub fn release(self) -> Result<(), Error> {
        if self.has_called {
            self.thread.interrupt()?;
            self.thread.resume(0)?;
            self.expect(Event::Interrupted)?;
            self.thread.set_register_set(GENERAL_REGISTERS, &self.registers)?;
            for (kind, words) in &self.volatile_register_sets {
                self.thread.set_register_set(*kind, words)?;
            }
            self.thread.set_signal_mask(self.signal_mask)?;
        }
        Ok(())
    }

    fn call(&mut self, number: c_long, arguments: [u64; 3]) -> Result<i64, Error> {
        if !std::mem::replace(&mut self.has_called, true) {
            self.thread.set_signal_mask(u64::MAX)?;
        }
        let mut registers = self.registers.clone();
        self.architecture.prepare_call(&mut registers, number.cast_unsigned(), arguments);
        registers[self.architecture.program_counter()] = self.instruction;
        self.thread.set_register_set(GENERAL_REGISTERS, &registers)?;
        for _entry_and_exit in 0..2 {
            self.thread.resume_to_syscall()?;
            self.expect(Event::Syscall)?;
        }
        let registers = self.architecture.registers(self.thread)?;
        Ok(registers.map_or(-1, |registers| self.architecture.result(&registers)))
    }

    fn expect(&self, expected: Event) -> Result<(), Error> {
        loop {
            match next_event()? {
                (thread, event) if (thread, event) == (self.thread, expected) => return Ok(()),
                // SIGCONT makes a traced thread stop once more, so that its tracer hears of it.
                (thread, Event::Interrupted) if thread == self.thread => thread.resume_to_syscall()?,
                (_, event) => {
                    return Err(Error::Aborted(format!("it was disturbed while being parked: {event:?}")));
                }
            }
        }
    }
}

fn find_instruction(architecture: &dyn Architecture, thread: Tracee, mappings: &[MemoryMap]) -> Option<u64> {
    let (start, end) = mappings.iter().find(|mapping| mapping.pathname == MMapPath::Vdso)?.address;
    let (code, wanted) = (thread.read(start, end - start).ok()?, architecture.syscall_instruction());
    // Instructions of four bytes are aligned, and those of x86-64 are not.
    let step = if wanted.len() == 4 { 4 } else { 1 };
    let (offset, _) =
        code.windows(wanted.len()).enumerate().step_by(step).find(|(_, bytes)| *bytes == wanted)?;
    Some(start + offset as u64)
}

/// Moves `counter` to the abort handler if it is within a restartable sequence. The kernel would do so when the thread
/// goes on, but forgets the sequence once the thread has been seen outside it.
fn abort_restartable_sequence(thread: Tracee, area: u64, counter: &mut u64) -> io::Result<()> {
    let sequence = thread.read_word(area + 8)?;
    if sequence != 0 {
        let [start, length, abort] =
            [8, 16, 24].map(|offset| thread.read_word(sequence.wrapping_add(offset)));
        if counter.wrapping_sub(start?) < length? {
            *counter = abort?;
        }
    }
    Ok(())
}
