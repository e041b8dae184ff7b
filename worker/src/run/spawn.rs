//! Starting a command. The sandbox's launcher shares this file, so it uses only the standard library.

use std::{
    fs, io,
    os::unix::{
        fs::PermissionsExt,
        process::{CommandExt, ExitStatusExt},
    },
    path::{Path, PathBuf},
    process::{Command, ExitStatus, Stdio},
    thread,
    time::Duration,
};

/// A command did not start.
pub struct Refusal {
    pub name: String,
    /// The command's PATH.
    pub path: String,
    /// `None` if it is not there.
    pub program: Option<PathBuf>,
    /// The system's number for the error.
    pub code: i32,
}

/// As a shell gives it.
pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or(128 + status.signal().unwrap_or(0))
}

/// Returns the command's process.
pub fn start(
    arguments: &[&str],
    environment: &[(&str, &str)],
    directory: &Path,
    stdout: Stdio,
    stderr: Stdio,
) -> Result<u32, Refusal> {
    let (name, arguments) = arguments.split_first().unwrap_or((&"", &[]));
    let path = environment.iter().find(|(name, _)| *name == "PATH").map_or("", |(_, path)| path);
    let refusal = |program, code| Refusal { name: (*name).into(), path: path.into(), program, code };
    let program = locate(name, path, directory).ok_or_else(|| refusal(None, 0))?;
    let mut command = Command::new(&program);
    command.arg0(name).args(arguments).env_clear().envs(environment.iter().copied()).current_dir(directory);
    command.stdin(Stdio::null()).stdout(stdout).stderr(stderr).process_group(0);
    let mut tries = 0;
    loop {
        match command.spawn() {
            Ok(child) => return Ok(child.id()),
            // Only while the worker is replacing a helper can another process hold an input open.
            Err(error) if error.kind() == io::ErrorKind::ExecutableFileBusy && tries < 100 => tries += 1,
            Err(error) => return Err(refusal(Some(program), error.raw_os_error().unwrap_or(0))),
        }
        thread::sleep(Duration::from_millis(10));
    }
}

fn locate(name: &str, path: &str, directory: &Path) -> Option<PathBuf> {
    if name.contains('/') {
        return Some(directory.join(name));
    }
    let runnable = |file: &PathBuf| {
        fs::metadata(file).is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
    };
    path.split(':').map(|entry| directory.join(entry).join(name)).find(runnable)
}
