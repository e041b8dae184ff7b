//! Builds and installs seccomp filters. The libraries for this either lack ppc64le or need a C library.

use std::{
    io,
    mem::offset_of,
    os::fd::{FromRawFd, OwnedFd},
};

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long, c_ulong,
};

/// The kernel's `AUDIT_ARCH_*` value for the calls that this program's own architecture makes.
pub const NATIVE_ARCH: u32 = if cfg!(target_arch = "x86_64") {
    0xC000_003E
} else if cfg!(target_arch = "aarch64") {
    0xC000_00B7
} else if cfg!(target_arch = "powerpc64") {
    0xC000_0015
} else {
    0
};
/// The lowest call number of x86's x32 interface, whose calls report the native architecture.
const FIRST_X32_CALL: u32 = 0x4000_0000;

#[derive(Clone, Copy)]
pub enum Action {
    /// The call fails with this error.
    Fail(i32),
    /// The call waits until the filter's listener answers.
    Notify,
}

/// A test of the low half of one argument: its bits under `mask` are `value`.
#[derive(Clone, Copy)]
pub struct Bits {
    pub argument: usize,
    pub mask: i32,
    pub value: i32,
}

#[derive(Clone, Copy)]
pub enum Condition {
    Always,
    If(Bits),
    Unless(Bits),
}

/// A system call's number, a condition on it, and the action to take. The first rule that matches a call decides it,
/// and a call that none matches is allowed.
#[derive(Clone, Copy)]
pub struct Rule(pub c_long, pub Condition, pub Action);

pub struct Filter(Vec<libc::sock_filter>);

impl Filter {
    /// Compiles `rules` into a filter. `foreign` decides the calls of other architectures, such as those of a 32-bit
    /// program.
    pub fn new(rules: &[Rule], foreign: Option<Action>) -> Self {
        let load =
            |offset: usize| instruction(BPF_LD | BPF_W | BPF_ABS, offset.try_into().unwrap_or(0), 0, 0);
        let equals =
            |value, if_true, if_false| instruction(BPF_JMP | BPF_JEQ | BPF_K, value, if_true, if_false);
        let number = load(offset_of!(libc::seccomp_data, nr));
        let mut instructions = vec![
            load(offset_of!(libc::seccomp_data, arch)),
            equals(NATIVE_ARCH, 0, 2),
            number,
            instruction(BPF_JMP | BPF_JGE | BPF_K, FIRST_X32_CALL, 0, 1),
            return_action(foreign),
        ];
        for &Rule(call, condition, action) in rules {
            let call = call.try_into().unwrap_or(u32::MAX);
            let (Bits { argument, mask, value }, if_true, if_false) = match condition {
                Condition::Always => {
                    instructions.extend([equals(call, 0, 1), return_action(Some(action))]);
                    continue;
                }
                Condition::If(bits) => (bits, 0, 1),
                Condition::Unless(bits) => (bits, 1, 0),
            };
            instructions.extend([
                equals(call, 0, 5),
                load(offset_of!(libc::seccomp_data, args) + 8 * argument),
                instruction(BPF_ALU | BPF_AND | BPF_K, mask.cast_unsigned(), 0, 0),
                equals(value.cast_unsigned(), if_true, if_false),
                return_action(Some(action)),
                number,
            ]);
        }
        instructions.push(return_action(None));
        Self(instructions)
    }

    /// Applies the filter to the calling thread, and to all that it starts. Returns the listener if `flags` ask for
    /// one.
    pub fn install(&self, flags: c_ulong) -> io::Result<Option<OwnedFd>> {
        rustix::thread::set_no_new_privs(true)?;
        let length = self.0.len().try_into().map_err(io::Error::other)?;
        let program = libc::sock_fprog { len: length, filter: self.0.as_ptr().cast_mut() };
        // Without this flag, kernels before 5.16 slow every filtered process down against Spectre.
        let flags = flags | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        // SAFETY: the kernel only reads `program` and the instructions that it points to, which outlive the call.
        let returned = unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
        };
        match i32::try_from(returned) {
            Ok(0..) if flags & libc::SECCOMP_FILTER_FLAG_NEW_LISTENER == 0 => Ok(None),
            // SAFETY: with that flag, the call returns a new descriptor that nothing else owns.
            Ok(listener @ 0..) => Ok(Some(unsafe { OwnedFd::from_raw_fd(listener) })),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

fn instruction(code: u32, value: u32, if_true: u8, if_false: u8) -> libc::sock_filter {
    libc::sock_filter { code: code.try_into().unwrap_or(u16::MAX), jt: if_true, jf: if_false, k: value }
}

fn return_action(action: Option<Action>) -> libc::sock_filter {
    let value = match action {
        None => libc::SECCOMP_RET_ALLOW,
        Some(Action::Fail(error)) => libc::SECCOMP_RET_ERRNO | error.cast_unsigned(),
        Some(Action::Notify) => libc::SECCOMP_RET_USER_NOTIF,
    };
    instruction(BPF_RET | BPF_K, value, 0, 0)
}
