//! Passes a command to its sandbox's first process, which is the program in `launcher/`.

use std::{
    fs::File,
    io::{self, Read, Seek, Write},
    path::PathBuf,
};

use rustix::fs::{MemfdFlags, memfd_create};

use super::protocol::{Launch, Wrapper};

pub const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/launcher"));

/// The helper's end of the launcher's standard input.
pub struct LauncherInput {
    file: File,
    stderr: PathBuf,
}

impl LauncherInput {
    /// Writes the command to a file. Returns a second handle to the file too, for the launcher's standard input.
    pub fn new(launch: &Launch, wrapper: &Wrapper) -> io::Result<(Self, File)> {
        let mut file = File::from(match memfd_create("launch", MemfdFlags::CLOEXEC) {
            Ok(memory) => memory,
            // `memfd_create` came with Linux 3.17.
            Err(_) => File::create_new(launch.stdout.with_file_name("launch"))?.into(),
        });
        file.write_all(encode(launch, wrapper)?.as_bytes())?;
        file.rewind()?;
        Ok((Self { file: file.try_clone()?, stderr: launch.stderr.clone() }, file))
    }

    /// Returns an error if the sandbox failed to start, which must not pass for a failed action. The helper and the
    /// launcher share the file's position, which shows whether the launcher ever ran.
    pub fn check(mut self, code: i32) -> Result<(), String> {
        if code > 128 && code != 255 || self.file.stream_position().is_ok_and(|position| position > 0) {
            return Ok(());
        }
        let mut output = Vec::new();
        _ = File::open(&self.stderr).and_then(|log| log.take(600).read_to_end(&mut output));
        Err(format!(
            "the sandbox did not start: {}",
            String::from_utf8_lossy(&output).trim().replace(char::is_control, " ")
        ))
    }
}

/// Encodes the command as fields that end in NUL: the number of the system call `keyctl`, the user and groups to
/// become, the directory, the number of arguments, the arguments, and then each variable's name and value.
fn encode(launch: &Launch, wrapper: &Wrapper) -> io::Result<String> {
    let ids = wrapper.user.iter().flat_map(|(user, groups)| [&user.uid, &user.gid].into_iter().chain(groups));
    let head = [
        libc::SYS_keyctl.to_string(),
        ids.map(u32::to_string).collect::<Vec<_>>().join(" "),
        launch.directory.display().to_string(),
        launch.arguments.len().to_string(),
    ];
    let variables = launch.environment.iter().flat_map(|(name, value)| [name, value]);
    head.iter().chain(&launch.arguments).chain(variables).try_fold(String::new(), |all, field| {
        if field.contains('\0') { Err(io::ErrorKind::InvalidInput.into()) } else { Ok(all + field + "\0") }
    })
}
