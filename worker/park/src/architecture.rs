//! Interprets a stopped thread's general registers, which ptrace gives as a list of words.

use std::{ffi::c_long, io};

use crate::tracee::Tracee;

/// The register set of the general registers, `NT_PRSTATUS`.
pub const GENERAL_REGISTERS: usize = 1;
/// The kernel's result for a call that starts again, unless a signal's handler that lacks `SA_RESTART` runs first.
pub const ERESTARTSYS: i64 = -512;
/// The kernel's result for a call that starts again, unless any signal's handler runs first.
pub const ERESTARTNOHAND: i64 = -514;

/// The architecture of this program, if parking supports it.
pub const NATIVE: Option<&dyn Architecture> = if cfg!(target_arch = "x86_64") {
    Some(&X86_64)
} else if cfg!(all(target_arch = "aarch64", target_endian = "little")) {
    Some(&Aarch64)
} else if cfg!(all(target_arch = "powerpc64", target_endian = "little")) {
    Some(&Ppc64le)
} else {
    None
};

/// The system call that a thread was leaving when it stopped.
#[derive(Debug, Clone, Copy)]
pub struct Call {
    pub number: c_long,
    /// The arguments. The first is `u64::MAX` if the result has overwritten it.
    pub arguments: [u64; 6],
    /// The result, which is negative for an error.
    pub result: i64,
}

/// The conventions of one architecture. Each `registers` has [`Self::register_count`] words.
pub trait Architecture {
    /// Returns the number of general registers. A 32-bit program has another number.
    fn register_count(&self) -> usize;
    /// Returns the index of the program counter.
    fn program_counter(&self) -> usize;
    fn syscall_instruction(&self) -> &'static [u8];
    /// Returns the call that `thread` was leaving when it stopped, if any.
    fn last_call(&self, thread: Tracee, registers: &[u64]) -> Option<Call>;
    /// Returns the result of a call at the stop on its exit.
    fn result(&self, registers: &[u64]) -> i64;
    /// Changes a failed call's error to [`ERESTARTNOHAND`]. Returns false if the call cannot be restarted.
    fn restart(&self, registers: &mut [u64]) -> bool;
    /// Sets up a new call, and keeps the kernel from restarting an interrupted one.
    fn prepare_call(&self, registers: &mut [u64], number: u64, arguments: [u64; 3]);

    /// Returns the other register sets that a system call destroys, or `None` if they cannot be put back.
    fn volatile_register_sets(&self, _: Tracee, _: &[u64]) -> Option<Vec<(usize, Vec<u64>)>> {
        Some(Vec::new())
    }

    /// Returns whether registers alone decide how an interrupted call ends. Otherwise, once the thread has made another
    /// call, the interrupted one starts again even if a signal should end it.
    fn keeps_restart_state_in_registers(&self) -> bool {
        true
    }

    /// Reads the general registers. Returns `None` for a 32-bit program.
    fn registers(&self, thread: Tracee) -> io::Result<Option<Vec<u64>>> {
        let registers = thread.register_set(GENERAL_REGISTERS, self.register_count())?;
        Ok((registers.len() == self.register_count()).then_some(registers))
    }
}

struct X86_64;

impl X86_64 {
    const RAX: usize = 10;
    const ORIG_RAX: usize = 15;
    /// The indices of rdi, rsi, rdx, r10, r8 and r9.
    const ARGUMENTS: [usize; 6] = [14, 13, 12, 7, 9, 8];
}

impl Architecture for X86_64 {
    fn register_count(&self) -> usize {
        27
    }

    fn program_counter(&self) -> usize {
        16
    }

    fn syscall_instruction(&self) -> &'static [u8] {
        &[0x0f, 0x05]
    }

    fn last_call(&self, _: Tracee, registers: &[u64]) -> Option<Call> {
        let (number, result) = (registers[Self::ORIG_RAX].cast_signed(), self.result(registers));
        (number >= 0).then(|| Call {
            number,
            arguments: Self::ARGUMENTS.map(|index| registers[index]),
            result,
        })
    }

    fn result(&self, registers: &[u64]) -> i64 {
        registers[Self::RAX].cast_signed()
    }

    fn restart(&self, registers: &mut [u64]) -> bool {
        registers[Self::RAX] = ERESTARTNOHAND.cast_unsigned();
        true
    }

    fn prepare_call(&self, registers: &mut [u64], number: u64, arguments: [u64; 3]) {
        (registers[Self::RAX], registers[Self::ORIG_RAX]) = (number, u64::MAX);
        for (index, argument) in Self::ARGUMENTS.into_iter().zip(arguments) {
            registers[index] = argument;
        }
    }
}

struct Aarch64;

impl Aarch64 {
    const NUMBER: usize = 8;
    const PSTATE: usize = 33;
    /// The bits of PSTATE that make the next instruction fault unless it is a branch target.
    const BRANCH_TYPE: u64 = 0b11 << 10;
    const NT_ARM_SVE: usize = 0x405;
    const NT_ARM_SSVE: usize = 0x40b;
    /// The size of the SVE registers at the greatest vector length, with their header.
    const MAX_SVE_WORDS: usize = 1200;
    /// The flag in the second word of that header which says that the registers are live, `SVE_PT_REGS_SVE`.
    const HAS_SVE_REGISTERS: u64 = 1 << 32;
}

impl Architecture for Aarch64 {
    fn register_count(&self) -> usize {
        34
    }

    fn program_counter(&self) -> usize {
        32
    }

    fn syscall_instruction(&self) -> &'static [u8] {
        &[0x01, 0x00, 0x00, 0xd4]
    }

    /// Goes by the instructions, since the kernel has forgotten the call by the time that the thread stops. The kernel
    /// has also moved a thread back to a call that is to start again.
    fn last_call(&self, thread: Tracee, registers: &[u64]) -> Option<Call> {
        let counter = registers[self.program_counter()];
        let is_call =
            |address| thread.read(address, 4).is_ok_and(|bytes| bytes == self.syscall_instruction());
        let (number, mut arguments) = (registers[Self::NUMBER].cast_signed(), *registers.first_chunk::<6>()?);
        if is_call(counter) {
            return Some(Call { number, arguments, result: ERESTARTSYS });
        }
        arguments[0] = u64::MAX;
        is_call(counter.wrapping_sub(4)).then(|| Call { number, arguments, result: self.result(registers) })
    }

    fn result(&self, registers: &[u64]) -> i64 {
        registers[0].cast_signed()
    }

    /// Refuses, since the error has overwritten the first argument.
    fn restart(&self, _: &mut [u64]) -> bool {
        false
    }

    fn prepare_call(&self, registers: &mut [u64], number: u64, arguments: [u64; 3]) {
        registers[..3].copy_from_slice(&arguments);
        registers[Self::NUMBER] = number;
        registers[Self::PSTATE] &= !Self::BRANCH_TYPE;
    }

    /// Returns the SVE registers if they are live. A thread in SME's streaming mode is left alone.
    fn volatile_register_sets(&self, thread: Tracee, _: &[u64]) -> Option<Vec<(usize, Vec<u64>)>> {
        let live = |kind| {
            let words = thread.register_set(kind, Self::MAX_SVE_WORDS).ok()?;
            (words.get(1)? & Self::HAS_SVE_REGISTERS != 0).then_some((kind, words))
        };
        live(Self::NT_ARM_SSVE).is_none().then(|| live(Self::NT_ARM_SVE).into_iter().collect())
    }

    fn keeps_restart_state_in_registers(&self) -> bool {
        false
    }
}

struct Ppc64le;

impl Ppc64le {
    const MSR: usize = 33;
    const ORIG_R3: usize = 34;
    const CCR: usize = 38;
    const TRAP: usize = 40;
    /// The values of the trap register after the instructions `sc` and `scv`. Its low bits are flags.
    const SC: u64 = 0xc00;
    const SCV: u64 = 0x3000;
    /// The bit of the condition register with which `sc` marks an error.
    const SUMMARY_OVERFLOW: u64 = 1 << 28;
    /// The bits of the machine state register that are set during a hardware transaction.
    const IN_TRANSACTION: u64 = 0b11 << 33;

    fn trap(registers: &[u64]) -> u64 {
        registers[Self::TRAP] & !0xf
    }
}

impl Architecture for Ppc64le {
    fn register_count(&self) -> usize {
        48
    }

    fn program_counter(&self) -> usize {
        32
    }

    fn syscall_instruction(&self) -> &'static [u8] {
        &[0x02, 0x00, 0x00, 0x44]
    }

    fn last_call(&self, _: Tracee, registers: &[u64]) -> Option<Call> {
        [Self::SC, Self::SCV].contains(&Self::trap(registers)).then(|| Call {
            number: registers[0].cast_signed(),
            arguments: [Self::ORIG_R3, 4, 5, 6, 7, 8].map(|index| registers[index]),
            result: self.result(registers),
        })
    }

    fn result(&self, registers: &[u64]) -> i64 {
        let is_error =
            Self::trap(registers) == Self::SC && registers[Self::CCR] & Self::SUMMARY_OVERFLOW != 0;
        if is_error { registers[3].cast_signed().wrapping_neg() } else { registers[3].cast_signed() }
    }

    fn restart(&self, registers: &mut [u64]) -> bool {
        let is_negated = Self::trap(registers) == Self::SC;
        registers[3] = if is_negated { -ERESTARTNOHAND } else { ERESTARTNOHAND }.cast_unsigned();
        true
    }

    fn prepare_call(&self, registers: &mut [u64], number: u64, arguments: [u64; 3]) {
        (registers[0], registers[Self::TRAP]) = (number, 0);
        registers[3..6].copy_from_slice(&arguments);
    }

    fn volatile_register_sets(&self, _: Tracee, registers: &[u64]) -> Option<Vec<(usize, Vec<u64>)>> {
        (registers[Self::MSR] & Self::IN_TRANSACTION == 0).then(Vec::new)
    }
}
