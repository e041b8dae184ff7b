//! Starting a command, or saying why it cannot start.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use headroom_proto::platform::Elf;
use rustix::{io::Errno, process::WaitStatus};

use super::Launch;

/// As a shell gives it.
pub fn exit_code(status: WaitStatus) -> Option<i32> {
    status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal))
}

/// The command's process, or an exit code if the command itself is to blame for not starting.
pub fn start(launch: &Launch, stdout: File, mut stderr: File) -> io::Result<Result<u32, i32>> {
    let (name, arguments) = launch.arguments.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let path = launch.environment.get("PATH").map_or("", String::as_str);
    let Some(program) = locate(name, path, &launch.directory) else {
        writeln!(
            stderr,
            "headroom: {name}: no such program on this worker in the action's PATH, which is {path}"
        )?;
        return Ok(Err(127));
    };
    let mut command = Command::new(&program);
    command.arg0(name).args(arguments).env_clear().envs(&launch.environment).current_dir(&launch.directory);
    command.stdin(Stdio::null()).stdout(stdout).stderr(stderr.try_clone()?).process_group(0);
    let mut tries = 0;
    let error = loop {
        match command.spawn() {
            Ok(child) => return Ok(Ok(child.id())),
            // Only while the worker is replacing a helper can another process hold an input open.
            Err(error) if error.kind() == io::ErrorKind::ExecutableFileBusy && tries < 100 => tries += 1,
            Err(error) => break error,
        }
        thread::sleep(Duration::from_millis(10));
    };
    let (code, hint) = match Errno::from_io_error(&error) {
        Some(Errno::NOENT | Errno::NOTDIR) => {
            (127, why_not(&program).unwrap_or(". It is neither an input nor on this worker".into()))
        }
        Some(Errno::NOEXEC) => {
            (126, why_not(&program).unwrap_or(". If it is a script, give it a #! line".into()))
        }
        Some(
            Errno::ACCESS
            | Errno::PERM
            | Errno::TOOBIG
            | Errno::LOOP
            | Errno::NAMETOOLONG
            | Errno::ISDIR
            | Errno::LIBBAD,
        ) => (126, String::new()),
        _ => return Err(error),
    };
    writeln!(stderr, "headroom: cannot run {name}: {error}{hint}")?;
    Ok(Err(code))
}

/// Why a file that is there does not start.
fn why_not(program: &Path) -> Option<String> {
    let interpreter = if let Some(elf) = Elf::read(File::open(program).ok()?) {
        if elf.arch != rustix::system::uname().machine().to_string_lossy() {
            return Some(format!(". It is built for another architecture, {}", elf.arch));
        }
        elf.interpreter?
    } else {
        let mut start = Vec::new();
        File::open(program).ok()?.take(256).read_to_end(&mut start).ok()?;
        let line = String::from_utf8_lossy(start.strip_prefix(b"#!")?).into_owned();
        line.trim_start().split([' ', '\t', '\n']).next()?.escape_debug().to_string()
    };
    Some(format!(", as its interpreter {interpreter} is not on this worker"))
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
