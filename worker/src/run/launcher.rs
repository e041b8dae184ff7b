//! Starting a sandbox, and handing the command to its first process: the program in `launcher/`.

use std::{
    fs::{self, File},
    io::{self, Read, Seek},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::Command,
};

use super::{Launch, Wrapper};

pub const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/launcher"));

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
    fs::write(&path, encode(launch)?)?;
    let file = File::open(path)?;
    let mut command = Command::new(&wrapper.program);
    command.args(&wrapper.arguments).env_clear().envs(wrapper.environment.clone());
    let child = command.stdin(file.try_clone()?).stdout(stdout).stderr(stderr).process_group(0).spawn()?;
    Ok((child.id(), Handover { file, stderr: launch.stderr.clone() }))
}

/// Fields that end in NUL: the number of the call `keyctl`, the directory, how many arguments there are,
/// those, and then each variable's name and value.
fn encode(launch: &Launch) -> io::Result<String> {
    let head = [
        libc::SYS_keyctl.to_string(),
        launch.directory.display().to_string(),
        launch.arguments.len().to_string(),
    ];
    let variables = launch.environment.iter().flat_map(|(name, value)| [name, value]);
    head.iter().chain(&launch.arguments).chain(variables).try_fold(String::new(), |all, field| {
        if field.contains('\0') { Err(io::ErrorKind::InvalidInput.into()) } else { Ok(all + field + "\0") }
    })
}
