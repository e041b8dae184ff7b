//! Receives and answers a seccomp filter's notifications, and reads a waiting process's memory.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::run::seccomp::Filter;

/// The value of `SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP`.
const SYNC_WAKE_UP: u64 = 1;
/// The size of the smallest page. No read crosses a page, since one that reaches an unmapped page may fail whole.
const PAGE_BYTES: u64 = 4096;
const MAX_PATH_BYTES: usize = 4096;
/// The size of one read. Most paths are shorter, and so take only one.
const READ_BYTES: u64 = 256;

pub struct Listener {
    descriptor: OwnedFd,
    /// This says whether only its process's death can interrupt a call that has been received. This came with Linux
    /// 5.19.
    holds_received_calls: bool,
}

impl Listener {
    /// Applies `filter` to the calling thread. Another thread must answer its calls from then on.
    pub fn install(filter: &Filter) -> io::Result<Self> {
        let held = filter
            .install(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV);
        let holds_received_calls = held.is_ok();
        let descriptor = held.or_else(|_| filter.install(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER))?;
        let descriptor = descriptor.ok_or(io::ErrorKind::Unsupported)?;
        // From Linux 6.6, this has a call and its answer take turns on one core, which is several times as quick.
        // SAFETY: the request takes a number, and touches no memory.
        unsafe { libc::ioctl(descriptor.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
        Ok(Self { descriptor, holds_received_calls })
    }

    /// Waits for a call. The ids of calls count up by one, so a gap shows that a signal interrupted one.
    pub fn receive(&self) -> io::Result<libc::seccomp_notif> {
        loop {
            // SAFETY: the structure is plain integers, and the kernel wants it zeroed.
            let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
            // SAFETY: the request writes only to `call`, which is of the size that the request's number states.
            if unsafe {
                libc::ioctl(self.descriptor.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call)
            } == 0
            {
                return Ok(call);
            }
            let error = io::Error::last_os_error();
            // `NotFound` means that a call was interrupted, or that no process is left to make one.
            if ![io::ErrorKind::NotFound, io::ErrorKind::Interrupted].contains(&error.kind())
                || self.has_no_processes()
            {
                return Err(error);
            }
        }
    }

    fn has_no_processes(&self) -> bool {
        let mut watched = [PollFd::new(&self.descriptor, PollFlags::IN)];
        poll(&mut watched, Some(&Timespec::default())).is_ok()
            && watched[0].revents().contains(PollFlags::HUP)
    }

    /// Lets the call go ahead. Returns false if a signal may have interrupted it meanwhile.
    pub fn resume(&self, id: u64) -> io::Result<bool> {
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE.try_into().map_err(io::Error::other)?;
        let response = libc::seccomp_notif_resp { id, val: 0, error: 0, flags };
        // SAFETY: the request only reads `response`, which is of the size that the request's number states.
        if unsafe {
            libc::ioctl(self.descriptor.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const response)
        } == 0
        {
            return Ok(true);
        }
        let error = io::Error::last_os_error();
        if error.kind() == io::ErrorKind::NotFound { Ok(self.holds_received_calls) } else { Err(error) }
    }
}

/// Reads the string at `address` in the process `pid`. The result is empty if the process is gone or the address is
/// bad, in which case the traced call fails too.
pub fn read_path(pid: u32, address: u64) -> io::Result<Vec<u8>> {
    let mut path = Vec::new();
    while path.len() < MAX_PATH_BYTES {
        let (start, next) = (path.len(), address.wrapping_add(path.len() as u64));
        let length =
            usize::try_from(READ_BYTES.min(PAGE_BYTES - next % PAGE_BYTES)).map_err(io::Error::other)?;
        path.resize(start + length, 0);
        let local = libc::iovec { iov_base: path[start..].as_mut_ptr().cast(), iov_len: length };
        let remote = libc::iovec { iov_base: next as *mut _, iov_len: length };
        // SAFETY: the call writes at most `length` bytes to `path`, which has that many from `start`.
        if unsafe { libc::process_vm_readv(pid.cast_signed(), &raw const local, 1, &raw const remote, 1, 0) }
            < 0
        {
            let error = io::Error::last_os_error();
            let is_harmless = matches!(error.raw_os_error(), Some(libc::EFAULT | libc::ESRCH));
            return if is_harmless { Ok(Vec::new()) } else { Err(error) };
        }
        if let Some(end) = path[start..].iter().position(|byte| *byte == 0) {
            path.truncate(start + end);
            break;
        }
    }
    Ok(path)
}
