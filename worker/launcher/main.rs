//! The launcher is the first process of a sandbox. It starts the command just as a helper would with no sandbox, and
//! exits with the command's code. Any process that the command leaves running dies then.
//!
//! The launcher is a separate program with no dependencies, because the worker's program takes 5 ms to load. Its
//! arguments are a command line for the worker's program, which it runs only to explain why a command cannot start.
//! `src/run/launcher.rs` writes its standard input.

#[path = "../src/run/spawn.rs"]
mod spawn;

use std::{
    env,
    ffi::{c_int, c_long, c_ulong},
    io,
    os::unix::process::{CommandExt, ExitStatusExt},
    path::Path,
    process::{self, Command, ExitStatus},
};

const PR_SET_DUMPABLE: c_int = 4;
const KEYCTL_JOIN_SESSION_KEYRING: c_long = 1;

unsafe extern "C" {
    safe fn setsid() -> c_int;
    safe fn setuid(user: u32) -> c_int;
    safe fn setgid(group: u32) -> c_int;
    fn setgroups(count: usize, groups: *const u32) -> c_int;
    fn prctl(option: c_int, ...) -> c_int;
    fn syscall(number: c_long, ...) -> c_long;
    fn wait(status: *mut c_int) -> c_int;
}

fn main() {
    process::exit(run().unwrap_or_else(|error| {
        eprintln!("headroom: cannot start the command: {error}");
        126
    }))
}

fn run() -> io::Result<i32> {
    setsid();
    let input = io::read_to_string(io::stdin())?;
    let fields: Vec<_> = input.split_terminator('\0').collect();
    let [keyctl, ids, directory, count, rest @ ..] = &fields[..] else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    let ids: Result<Vec<u32>, _> = ids.split_whitespace().map(str::parse).collect();
    if let [user, group, others @ ..] = &ids.map_err(io::Error::other)?[..] {
        // SAFETY: the call reads as many groups as the slice holds.
        let grouped = unsafe { setgroups(others.len(), others.as_ptr()) } == 0;
        if !grouped || setgid(*group) != 0 || setuid(*user) != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    // In a PID namespace this process becomes undumpable, so that the command can neither trace it nor reach its
    // descriptors.
    // SAFETY: this option takes a number, and touches no memory.
    if unsafe { prctl(PR_SET_DUMPABLE, c_ulong::from(process::id() != 1)) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let (arguments, environment) =
        rest.split_at_checked(count.parse().map_err(io::Error::other)?).ok_or(io::ErrorKind::InvalidData)?;
    // The command gets a new session keyring, since no namespace covers that keyring and a cluster keeps Kerberos
    // tickets in it.
    // SAFETY: with a null name, this call reads and writes no memory.
    unsafe {
        syscall(
            keyctl.parse().map_err(io::Error::other)?,
            KEYCTL_JOIN_SESSION_KEYRING,
            std::ptr::null::<u8>(),
        );
    }

    let environment: Vec<_> = environment.as_chunks().0.iter().map(|[name, value]| (*name, *value)).collect();
    match spawn::start(arguments, &environment, Path::new(directory), io::stdout(), io::stderr()) {
        Ok(main) => reap(main).inspect(|_| spawn::announce_end()),
        Err(error) => {
            let mut worker_program = env::args_os().skip(1);
            let mut explain = Command::new(worker_program.next().unwrap_or_default());
            let spawn::SpawnError { name, path, program, code } = error;
            Err(explain.args(worker_program).args([name, path, code.to_string()]).args(program).exec())
        }
    }
}

/// Waits for the process `main` and returns its exit code. Meanwhile it reaps the orphans that this process adopts.
fn reap(main: u32) -> io::Result<i32> {
    loop {
        let mut status = 0;
        // SAFETY: the call writes only to `status`.
        match u32::try_from(unsafe { wait(&raw mut status) }).map_err(|_| io::Error::last_os_error()) {
            Ok(pid) if pid == main => return Ok(spawn::exit_code(ExitStatus::from_raw(status))),
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
    }
}
