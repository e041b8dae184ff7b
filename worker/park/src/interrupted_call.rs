//! Hides a stop from the system call that it interrupted.
//!
//! The kernel restarts most calls by itself. Some, such as `epoll_wait`, fail with EINTR instead, and a transfer that
//! had begun returns a short count. A program that handles no signals may be ready for neither.

use std::{ffi::c_long, fs, os::unix::fs::FileTypeExt};

use crate::{
    Error,
    architecture::{Architecture, Call, ERESTARTSYS, GENERAL_REGISTERS},
    tracee::Tracee,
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
        // A pipe or a socket may always give less than was asked for, but /dev/zero does so only if it is interrupted.
        libc::SYS_read | libc::SYS_readv => kind().map_or(true, |kind| kind.is_char_device()),
        libc::SYS_recvfrom => waits_for_all(arguments[3]),
        libc::SYS_recvmsg => waits_for_all(arguments[2]),
        _ => WRITES.contains(&number) && !kind().is_ok_and(|kind| kind.is_file()),
    }
}

impl Call {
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
