//! Hides a stop from the system call that it interrupted.
//!
//! The kernel restarts most calls by itself. Some, such as `epoll_wait`, fail with EINTR instead, and a transfer that
//! had begun returns a short count. A program that handles no signals may be ready for neither.

use std::{ffi::c_long, fs, os::unix::fs::FileTypeExt};

use crate::{
    Error,
    architecture::{Architecture, Call, ERESTARTSYS, GENERAL_REGISTERS},
    tracee::{MAX_RANGES, Tracee},
};

/// The calls that have had their effect when they fail with EINTR, and so cannot be repeated.
const UNREPEATABLE: [c_long; 2] = [libc::SYS_close, libc::SYS_connect];
/// The calls that write, of which older ppc64le programs have two more: `socketcall` and `send`.
const WRITES: &[c_long] = &[
    libc::SYS_write,
    libc::SYS_sendto,
    libc::SYS_writev,
    libc::SYS_pwritev2,
    libc::SYS_sendmsg,
    #[cfg(target_arch = "powerpc64")]
    libc::SYS_socketcall,
    #[cfg(target_arch = "powerpc64")]
    libc::SYS_send,
];

/// Arranges for the call that `thread` was in to end as it would have without the stop. Returns that call.
pub fn conceal_stop(architecture: &dyn Architecture, thread: Tracee) -> Result<Option<Call>, Error> {
    let cannot_conceal =
        |call: &Call| Error::Aborted(format!("freezing it cut system call {} short", call.number));
    let mut registers =
        architecture.registers(thread)?.ok_or(Error::Aborted("it has a 32-bit process".into()))?;
    let Some(call) = architecture.last_call(thread, &registers) else { return Ok(None) };
    if call.result == -i64::from(libc::EINTR) {
        if UNREPEATABLE.contains(&call.number) || !architecture.restart(&mut registers) {
            return Err(cannot_conceal(&call));
        }
        thread.set_register_set(GENERAL_REGISTERS, &registers)?;
    }
    if may_be_cut_short(thread, &call) { Err(cannot_conceal(&call)) } else { Ok(Some(call)) }
}

/// Returns whether `call` may have transferred fewer bytes than it would have without the stop.
fn may_be_cut_short(thread: Tracee, &Call { number, arguments, result }: &Call) -> bool {
    let Ok(transferred @ 1..) = u64::try_from(result) else { return false };
    let kind =
        || fs::metadata(format!("/proc/{}/fd/{}", thread.0, arguments[0])).map(|file| file.file_type());
    let waits_for_all = |flags: u64| flags & libc::MSG_WAITALL as u64 != 0;
    match number {
        libc::SYS_getrandom => transferred < arguments[1],
        libc::SYS_read | libc::SYS_write | libc::SYS_recvfrom | libc::SYS_sendto
            if transferred == arguments[2] =>
        {
            false
        }
        libc::SYS_writev if vector_bytes(thread, arguments[1], arguments[2]) == Some(transferred) => false,
        // A pipe or a socket may always give less than was asked for, but /dev/zero does so only if it is interrupted.
        libc::SYS_read | libc::SYS_readv => kind().map_or(true, |kind| kind.is_char_device()),
        libc::SYS_recvfrom => waits_for_all(arguments[3]),
        libc::SYS_recvmsg => waits_for_all(arguments[2]),
        _ => WRITES.contains(&number) && !kind().is_ok_and(|kind| kind.is_file()),
    }
}

/// Adds up the lengths of the `count` buffers that are listed at `address`.
fn vector_bytes(thread: Tracee, address: u64, count: u64) -> Option<u64> {
    let length = |index: u64| thread.read_word(address.wrapping_add(16 * index + 8)).ok();
    (0..count.min(MAX_RANGES as u64)).try_fold(0_u64, |sum, index| sum.checked_add(length(index)?))
}

/// What a thread that has not been seized is doing.
#[derive(PartialEq, Eq)]
pub enum Activity {
    Running,
    /// The thread waits in a write that a stop may cut short, as when it has filled a pipe.
    BlockedInWrite,
    Other,
}

impl Activity {
    pub fn of(thread: Tracee) -> Self {
        // The file holds "running", or else the call's number and then its arguments in hex.
        let text = fs::read_to_string(format!("/proc/{}/syscall", thread.0)).unwrap_or_default();
        let mut words = text.split_whitespace();
        let (first, argument) = (words.next(), |word: &str| u64::from_str_radix(word.get(2..)?, 16).ok());
        let arguments: Vec<_> = words.map_while(argument).collect();
        match (first.and_then(|word| word.parse().ok()), &arguments[..]) {
            // A write of this size to a pipe happens whole or not at all.
            (Some(libc::SYS_write), &[_, _, length, ..]) if length <= libc::PIPE_BUF as u64 => Self::Other,
            (Some(number), &[descriptor, ..]) if WRITES.contains(&number) => {
                let file = fs::metadata(format!("/proc/{}/fd/{descriptor}", thread.0));
                if file.is_ok_and(|file| file.is_file()) { Self::Other } else { Self::BlockedInWrite }
            }
            _ if first == Some("running") => Self::Running,
            _ => Self::Other,
        }
    }
}

impl Call {
    /// Returns whether the call waits for a time, or with a time limit.
    pub fn is_timed(&self) -> bool {
        // A timeout in milliseconds is an `int`, and is negative if there is none.
        let has_millis =
            |index: usize| (1..=i32::MAX as u64).contains(&(self.arguments[index] & u64::from(u32::MAX)));
        let futex_operation = self.arguments[1] & 0x7f;
        match self.number {
            // Only a call that has a time limit is restarted through `restart_syscall`.
            libc::SYS_nanosleep | libc::SYS_clock_nanosleep | libc::SYS_restart_syscall => true,
            #[cfg(not(target_arch = "aarch64"))]
            libc::SYS_poll => has_millis(2),
            #[cfg(not(target_arch = "aarch64"))]
            libc::SYS_epoll_wait => has_millis(3),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_select => self.arguments[4] != 0,
            #[cfg(target_arch = "powerpc64")]
            libc::SYS__newselect => self.arguments[4] != 0,
            libc::SYS_epoll_pwait => has_millis(3),
            libc::SYS_ppoll | libc::SYS_rt_sigtimedwait => self.arguments[2] != 0,
            libc::SYS_epoll_pwait2 | libc::SYS_futex_waitv => self.arguments[3] != 0,
            libc::SYS_pselect6 => self.arguments[4] != 0,
            libc::SYS_futex => {
                [libc::FUTEX_WAIT, libc::FUTEX_WAIT_BITSET]
                    .map(i32::cast_unsigned)
                    .map(u64::from)
                    .contains(&futex_operation)
                    && self.arguments[3] != 0
            }
            // Any other call that a stop makes fail has a time limit, as with a socket that has SO_RCVTIMEO.
            _ => self.result == -i64::from(libc::EINTR),
        }
    }

    /// Returns whether the call starts again when its thread goes on.
    pub fn will_restart(&self) -> bool {
        (ERESTARTSYS - 4..=ERESTARTSYS).contains(&self.result)
    }

    /// Returns whether the call has replaced its thread's signal mask until it returns. ptrace shows only one of the
    /// two masks, and which one depends on the kernel.
    pub fn has_temporary_mask(&self) -> bool {
        match self.number {
            libc::SYS_rt_sigsuspend => true,
            libc::SYS_ppoll => self.arguments[3] != 0,
            libc::SYS_epoll_pwait | libc::SYS_epoll_pwait2 => self.arguments[4] != 0,
            libc::SYS_pselect6 => self.arguments[5] != 0,
            _ => false,
        }
    }
}
