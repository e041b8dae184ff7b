//! Explains why a command did not start.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use headroom_proto::platform::Elf;
use rustix::io::Errno;

use super::spawn::SpawnError;

/// The first argument that makes this program explain a failure for the launcher. The error's fields follow it.
pub const FLAG: &str = "--internal-explain-refusal";

/// Explains the failure that the launcher's `arguments` describe, and returns the command's exit code.
pub fn serve(mut arguments: impl Iterator<Item = OsString>) -> i32 {
    let [name, path, code] =
        [(); 3].map(|()| arguments.next().unwrap_or_default().to_string_lossy().into_owned());
    let (program, code) = (arguments.next().map(PathBuf::from), code.parse().unwrap_or(0));
    explain(SpawnError { name, path, program, code }, io::stderr()).unwrap_or_else(|error| {
        eprintln!("headroom: cannot start the command: {error}");
        126
    })
}

/// Writes the explanation to `stderr` and returns an exit code, if the command itself is at fault. Otherwise it returns
/// the system's error.
pub fn explain(
    SpawnError { name, path, program, code }: SpawnError,
    mut stderr: impl Write,
) -> io::Result<i32> {
    let Some(program) = program else {
        writeln!(
            stderr,
            "headroom: {name}: no such program on this worker in the action's PATH, which is {path}"
        )?;
        return Ok(127);
    };
    let error = io::Error::from_raw_os_error(code);
    let (code, hint) = match Errno::from_io_error(&error) {
        Some(Errno::NOENT | Errno::NOTDIR) => {
            (127, diagnose(&program).unwrap_or(". It is neither an input nor on this worker".into()))
        }
        Some(Errno::NOEXEC) => (126, diagnose(&program).unwrap_or_default()),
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
    Ok(code)
}

/// Says why `program` does not start although it exists: it has another architecture, or its interpreter is missing.
fn diagnose(program: &Path) -> Option<String> {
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
