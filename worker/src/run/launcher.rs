//! This program as the first process of a sandbox. It reads the command from its standard input, and
//! starts it just as a helper would with no sandbox.

use std::{
    fs::{self, File},
    io::{self, Read, Seek},
    os::{fd::AsFd, unix::process::CommandExt},
    path::PathBuf,
    process::Command,
};

use rustix::{
    io::Errno,
    process::{DumpableBehavior, WaitOptions, set_dumpable_behavior, setsid, wait},
};

use super::{Launch, Wrapper, spawn};

pub const FLAG: &str = "--internal-sandbox-launcher";

/// The helper's end of the launcher's standard input.
pub struct Handover {
    file: File,
    stderr: PathBuf,
}

impl Handover {
    /// A sandbox that failed to start must not pass for a failed action. The two share the file's
    /// position, which shows whether the launcher ever ran.
    pub fn check(mut self, code: i32) -> Result<(), String> {
        if code > 128 && code != 255 || self.file.stream_position().is_ok_and(|position| position > 0) {
            return Ok(());
        }
        let mut said = Vec::new();
        _ = File::open(&self.stderr).and_then(|log| log.take(600).read_to_end(&mut said));
        Err(format!(
            "the sandbox did not start: {}",
            String::from_utf8_lossy(&said).trim().replace(char::is_control, " ")
        ))
    }
}

/// Starts the sandbox, and returns its process.
pub fn start(launch: &Launch, wrapper: &Wrapper, stdout: File, stderr: File) -> io::Result<(u32, Handover)> {
    let path = launch.stdout.with_file_name("launch");
    fs::write(&path, serde_json::to_vec(&Launch { wrapper: None, ..launch.clone() })?)?;
    let file = File::open(path)?;
    let mut command = Command::new(&wrapper.program);
    command.args(&wrapper.arguments).env_clear().envs(wrapper.environment.clone());
    let child = command.stdin(file.try_clone()?).stdout(stdout).stderr(stderr).process_group(0).spawn()?;
    Ok((child.id(), Handover { file, stderr: launch.stderr.clone() }))
}

/// Returns the command's exit code. All that it leaves running dies with this process.
pub fn serve() -> i32 {
    run().unwrap_or_else(|error| {
        eprintln!("headroom: cannot start the command: {error}");
        126
    })
}

fn run() -> io::Result<i32> {
    // The command can then neither trace this process nor reach its descriptors.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    _ = setsid();
    // No namespace covers the session's keyring, where a cluster keeps Kerberos tickets.
    // SAFETY: with a null name, this call reads and writes no memory.
    unsafe {
        libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, std::ptr::null::<libc::c_char>())
    };
    let launch: Launch = serde_json::from_reader(io::stdin().lock())?;
    let (stdout, stderr) =
        (io::stdout().as_fd().try_clone_to_owned()?, io::stderr().as_fd().try_clone_to_owned()?);
    let main = match spawn::start(&launch, stdout.into(), stderr.into())? {
        Ok(pid) => pid.cast_signed(),
        Err(code) => return Ok(code),
    };
    loop {
        match wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid.as_raw_pid() == main => {
                return Ok(spawn::exit_code(status).unwrap_or(128));
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}
