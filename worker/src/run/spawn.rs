//! Spawns a command. The sandbox's launcher shares this file, so it uses only the standard library.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::{
        fd::AsFd,
        unix::{
            fs::PermissionsExt,
            process::{CommandExt, ExitStatusExt},
        },
    },
    path::{Path, PathBuf},
    process::{Command, ExitStatus, Stdio},
    thread,
    time::Duration,
};

/// The number of the error "Exec format error", which is the same on every architecture.
const ENOEXEC: i32 = 8;

/// The path whose `stat` tells a trace that the command has ended.
pub const COMMAND_ENDED_PATH: &str = "/headroom/command-ended";

/// The reason why a command did not start.
pub struct SpawnError {
    pub name: String,
    /// The command's PATH.
    pub path: String,
    /// The program's path, or `None` if it was not found.
    pub program: Option<PathBuf>,
    /// The system's number for the error.
    pub code: i32,
}

/// Tells the trace, if there is one, that the command has ended. Killing what the command left running interrupts calls
/// too, and that does no harm.
pub fn announce_end() {
    _ = fs::symlink_metadata(COMMAND_ENDED_PATH);
}

/// Returns the exit code as a shell gives it.
pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or(128 + status.signal().unwrap_or(0))
}

/// Starts the command in a process group of its own, and returns its process id.
pub fn start(
    arguments: &[&str],
    environment: &[(&str, &str)],
    directory: &Path,
    stdout: impl AsFd,
    stderr: impl AsFd,
) -> Result<u32, SpawnError> {
    let (name, arguments) = arguments.split_first().unwrap_or((&"", &[]));
    let path = environment.iter().find(|(name, _)| *name == "PATH").map_or("", |(_, path)| path);
    let spawn_error = |program, code| SpawnError { name: (*name).into(), path: path.into(), program, code };
    let program = locate(name, path, directory).ok_or_else(|| spawn_error(None, 0))?;
    let (stdout, stderr) = (stdout.as_fd(), stderr.as_fd());
    let spawn = |command: &mut Command| {
        command.args(arguments).env_clear().envs(environment.iter().copied()).current_dir(directory);
        command
            .stdin(Stdio::null())
            .stdout(stdout.try_clone_to_owned()?)
            .stderr(stderr.try_clone_to_owned()?);
        command.process_group(0).spawn()
    };
    let mut tries = 0;
    loop {
        let started = spawn(Command::new(&program).arg0(name)).or_else(|error| {
            // A file with no `#!` line is run as a shell script, as `execvp` does.
            let is_script = error.raw_os_error() == Some(ENOEXEC) && !is_elf(&program);
            if is_script {
                spawn(Command::new("/bin/sh").arg(if name.contains('/') {
                    Path::new(name)
                } else {
                    &program
                }))
            } else {
                Err(error)
            }
        });
        match started {
            Ok(child) => return Ok(child.id()),
            // Only while the worker is replacing a helper can another process hold an input open.
            Err(error) if error.kind() == io::ErrorKind::ExecutableFileBusy && tries < 100 => tries += 1,
            Err(error) => return Err(spawn_error(Some(program), error.raw_os_error().unwrap_or(0))),
        }
        thread::sleep(Duration::from_millis(10));
    }
}

fn is_elf(program: &Path) -> bool {
    let mut magic = [0; 4];
    File::open(program).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == *b"\x7fELF"
}

fn locate(name: &str, path: &str, directory: &Path) -> Option<PathBuf> {
    if name.contains('/') {
        return Some(directory.join(name));
    }
    let runnable = |file: &PathBuf| {
        fs::metadata(file)
            .is_ok_and(|metadata| metadata.is_file() && metadata.permissions().mode() & 0o111 != 0)
    };
    path.split(':').map(|entry| directory.join(entry).join(name)).find(runnable)
}
