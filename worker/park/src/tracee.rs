//! Wraps the ptrace requests, and the calls that read and write another process's memory.

use std::{
    ffi::{c_int, c_long, c_void},
    io,
    ops::Range,
};

const PTRACE_SYSCALL: c_long = 24;
const PTRACE_CONT: c_long = 7;
const PTRACE_DETACH: c_long = 17;
const PTRACE_GETREGSET: c_long = 0x4204;
const PTRACE_SETREGSET: c_long = 0x4205;
const PTRACE_SEIZE: c_long = 0x4206;
const PTRACE_INTERRUPT: c_long = 0x4207;
const PTRACE_GETSIGMASK: c_long = 0x420a;
const PTRACE_SETSIGMASK: c_long = 0x420b;
const PTRACE_GET_RSEQ_CONFIGURATION: c_long = 0x420f;
/// The most ranges that one call of `process_vm_readv` takes.
pub const MAX_RANGES: usize = 1024;

/// A thread, by its id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tracee(pub i32);

/// A change in a tracee's state.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    /// The thread has stopped because it was asked to.
    Interrupted,
    /// The thread's process is stopped by job control.
    GroupStop,
    /// The thread is about to receive this signal.
    Signal(c_int),
    /// The thread is entering or leaving a system call.
    Syscall,
    Ended,
}

/// Returns the next event of one of the calling thread's tracees, without waiting.
pub fn poll_event() -> Option<(Tracee, Event)> {
    wait(-1, libc::WNOHANG).ok().flatten()
}

/// Waits for the next event of any of the calling thread's tracees. Fails if the thread has none.
pub fn next_event() -> io::Result<(Tracee, Event)> {
    wait(-1, 0)?.ok_or(io::ErrorKind::NotFound.into())
}

fn wait(id: i32, flags: c_int) -> io::Result<Option<(Tracee, Event)>> {
    let mut status = 0;
    let tid = loop {
        // SAFETY: the call writes only to `status`.
        let tid = unsafe { libc::waitpid(id, &raw mut status, flags | libc::__WALL | libc::__WNOTHREAD) };
        match checked(tid.into()) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => break outcome.map(|_| tid)?,
        }
    };
    let event = match (libc::WIFSTOPPED(status), status >> 16, libc::WSTOPSIG(status)) {
        (false, ..) => Event::Ended,
        (true, libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => Event::Interrupted,
        (true, libc::PTRACE_EVENT_STOP, _) => Event::GroupStop,
        (true, _, signal) if signal == libc::SIGTRAP | 0x80 => Event::Syscall,
        (true, _, signal) => Event::Signal(signal),
    };
    Ok((tid != 0).then_some((Tracee(tid), event)))
}

fn checked(returned: c_long) -> io::Result<usize> {
    usize::try_from(returned).map_err(|_| io::Error::last_os_error())
}

impl Tracee {
    /// Begins to trace the thread, which the kernel kills if the calling thread ends before it has detached.
    pub fn seize(self) -> io::Result<()> {
        self.command(PTRACE_SEIZE, libc::PTRACE_O_EXITKILL | libc::PTRACE_O_TRACESYSGOOD)
    }

    /// Makes the thread stop before it next runs an instruction of its own.
    pub fn interrupt(self) -> io::Result<()> {
        self.command(PTRACE_INTERRUPT, 0)
    }

    /// Lets the thread go on, and delivers `signal` unless that is zero.
    pub fn resume(self, signal: c_int) -> io::Result<()> {
        self.command(PTRACE_CONT, signal)
    }

    /// Lets the thread go on until it enters or leaves a system call.
    pub fn resume_to_syscall(self) -> io::Result<()> {
        self.command(PTRACE_SYSCALL, 0)
    }

    pub fn detach(self) -> io::Result<()> {
        self.command(PTRACE_DETACH, 0)
    }

    /// Returns whether the thread is in a ptrace stop. Only SIGKILL takes it out of one against its tracer's will.
    pub fn is_stopped(self) -> bool {
        !self.signal_mask().is_err_and(|error| error.raw_os_error() == Some(libc::ESRCH))
    }

    /// Kills the thread's whole process.
    pub fn kill(self) {
        // SAFETY: the call touches no memory. The id of a tracee is not reused until its tracer has waited for it.
        unsafe { libc::syscall(libc::SYS_tkill, self.0, libc::SIGKILL) };
    }

    /// Reads the register set `kind`, which has at most `max_words` words.
    pub fn register_set(self, kind: usize, max_words: usize) -> io::Result<Vec<u64>> {
        let mut words = vec![0_u64; max_words];
        let mut vector = libc::iovec { iov_base: words.as_mut_ptr().cast(), iov_len: 8 * max_words };
        // SAFETY: the kernel writes at most `iov_len` bytes to `words`, and then the length to `vector`.
        unsafe { self.request(PTRACE_GETREGSET, kind, (&raw mut vector).cast()) }?;
        words.truncate(vector.iov_len / 8);
        Ok(words)
    }

    pub fn set_register_set(self, kind: usize, words: &[u64]) -> io::Result<()> {
        let mut vector = libc::iovec { iov_base: words.as_ptr().cast_mut().cast(), iov_len: 8 * words.len() };
        // SAFETY: the kernel only reads `words`, and writes a length to `vector`.
        unsafe { self.request(PTRACE_SETREGSET, kind, (&raw mut vector).cast()) }
    }

    pub fn signal_mask(self) -> io::Result<u64> {
        let mut mask = 0_u64;
        // SAFETY: the kernel writes the 8 bytes of `mask`.
        unsafe { self.request(PTRACE_GETSIGMASK, 8, (&raw mut mask).cast()) }.map(|()| mask)
    }

    pub fn set_signal_mask(self, mut mask: u64) -> io::Result<()> {
        // SAFETY: the kernel reads the 8 bytes of `mask`.
        unsafe { self.request(PTRACE_SETSIGMASK, 8, (&raw mut mask).cast()) }
    }

    /// Returns the addresses of the thread's area for restartable sequences, which are empty if it has none. This
    /// request came with Linux 5.13.
    pub fn rseq_area(self) -> io::Result<Range<u64>> {
        #[repr(C)]
        #[derive(Default)]
        struct Configuration(u64, u32, [u32; 3]);
        let mut area = Configuration::default();
        let size = size_of::<Configuration>();
        // SAFETY: the kernel writes at most `size` bytes to `area`, which is plain integers.
        unsafe { self.request(PTRACE_GET_RSEQ_CONFIGURATION, size, (&raw mut area).cast()) }?;
        // For a thread that has no area, Linux 6.1 gives a null address but a size all the same.
        Ok(if area.0 == 0 { 0..0 } else { area.0..area.0 + u64::from(area.1) })
    }

    /// Reads `length` bytes at `address` in the thread's process.
    pub fn read(self, address: u64, length: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length.try_into().map_err(io::Error::other)?];
        let range = address..address.saturating_add(length);
        self.read_ranges(&[range], &mut bytes).map(|()| bytes)
    }

    pub fn read_word(self, address: u64) -> io::Result<u64> {
        Ok(u64::from_ne_bytes(self.read(address, 8)?.try_into().unwrap_or_default()))
    }

    /// Fills `bytes` from `ranges` of the thread's process, of which there may be [`MAX_RANGES`].
    pub fn read_ranges(self, ranges: &[Range<u64>], bytes: &mut [u8]) -> io::Result<()> {
        self.transfer(libc::SYS_process_vm_readv, ranges, bytes)
    }

    /// Does the reverse of [`Self::read_ranges`].
    pub fn write_ranges(self, ranges: &[Range<u64>], bytes: &mut [u8]) -> io::Result<()> {
        self.transfer(libc::SYS_process_vm_writev, ranges, bytes)
    }

    fn transfer(self, call: c_long, ranges: &[Range<u64>], bytes: &mut [u8]) -> io::Result<()> {
        let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        // An `iovec` is an address and a length.
        let remote: Vec<_> = ranges.iter().map(|range| [range.start, range.end - range.start]).collect();
        // SAFETY: of this process's memory, both calls read only the two vectors, and touch only `bytes`.
        let copied = checked(unsafe {
            libc::syscall(call, self.0, &raw const local, 1_usize, remote.as_ptr(), remote.len(), 0_usize)
        })?;
        if copied == bytes.len() {
            Ok(())
        } else {
            Err(io::Error::other("some of its memory is out of reach"))
        }
    }

    fn command(self, request: c_long, data: c_int) -> io::Result<()> {
        let data = std::ptr::without_provenance_mut(data.cast_unsigned() as usize);
        // SAFETY: every caller makes a request that takes a number, and touches no memory of this process.
        unsafe { self.request(request, 0, data) }
    }

    /// Makes a ptrace request.
    ///
    /// # Safety
    ///
    /// `data` must be valid for whatever `request` reads or writes through it.
    unsafe fn request(self, request: c_long, address: usize, data: *mut c_void) -> io::Result<()> {
        // SAFETY: the caller vouches for `data`.
        checked(unsafe { libc::syscall(libc::SYS_ptrace, request, c_long::from(self.0), address, data) })
            .map(drop)
    }
}
