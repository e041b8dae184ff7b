//! Reads files and runs programs as the host's actions will. Every path is taken beneath one root, which tests replace.
//! Everything here blocks.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read},
    os::unix::{
        fs::{OpenOptionsExt, PermissionsExt},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process_group};

pub const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// The time that a program has to answer. A compiler on a cold network file system, or a driver that wakes its GPUs,
/// can be this slow.
const PROGRAM_TIMEOUT: Duration = Duration::from_mins(1);
const MAX_BYTES: u64 = 16 << 20;

#[derive(Debug, Clone)]
pub struct Probe {
    pub root: PathBuf,
    /// The worker's `--env`.
    pub env: BTreeMap<String, String>,
    /// The worker's own variables, which say what Slurm granted.
    pub process_env: BTreeMap<String, String>,
}

/// The outcome of a program, with its standard output and standard error together.
pub struct ProgramOutput {
    pub succeeded: bool,
    pub text: String,
}

impl Probe {
    fn under_root(&self, path: &Path) -> PathBuf {
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.under_root(path.as_ref()).exists()
    }

    /// Opens `path` if it is a regular file. Reading a pipe might never end.
    pub fn open(&self, path: impl AsRef<Path>) -> Option<File> {
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(self.under_root(path.as_ref()))
            .ok()?;
        file.metadata().ok()?.is_file().then_some(file)
    }

    pub fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        read_text(self.open(path)?).ok()
    }

    /// Lists the names in a directory, sorted.
    pub fn list(&self, dir: impl AsRef<Path>) -> Vec<String> {
        let entries = fs::read_dir(self.under_root(dir.as_ref())).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort();
        names
    }

    /// Returns the canonical form of `path`, which has no links or `..` in it.
    pub fn resolve(&self, path: impl AsRef<Path>) -> Option<PathBuf> {
        let resolved = self.under_root(path.as_ref()).canonicalize().ok()?;
        Some(Path::new("/").join(resolved.strip_prefix(self.root.canonicalize().ok()?).ok()?))
    }

    /// Lists the absolute entries of a variable such as PATH.
    pub fn directories(&self, variable: &str) -> Vec<PathBuf> {
        let default = if variable == "PATH" { DEFAULT_PATH } else { "" };
        let entries = self.env.get(variable).map_or(default, String::as_str).split(':');
        entries.map(PathBuf::from).filter(|dir| dir.is_absolute()).collect()
    }

    pub fn is_program(&self, path: &Path) -> bool {
        is_program(&self.under_root(path))
    }

    /// Finds the program `name` in PATH, or at `name` if that is an absolute path.
    pub fn program(&self, name: &str) -> Option<PathBuf> {
        self.directories("PATH").into_iter().map(|dir| dir.join(name)).find(|path| self.is_program(path))
    }

    /// Runs `program` with the actions' variables. Returns `None` if it cannot start, or does not end in time.
    pub fn run(&self, program: &Path, arguments: &[&str]) -> Option<ProgramOutput> {
        let (reader, writer) = io::pipe().ok()?;
        let mut child = {
            let mut command = Command::new(self.under_root(program));
            command.args(arguments).env_clear().env("PATH", DEFAULT_PATH).envs(&self.env).env("LC_ALL", "C");
            command.stdin(Stdio::null()).stdout(writer.try_clone().ok()?).stderr(writer).process_group(0);
            command.spawn().ok()?
        };
        let (sender, receiver) = mpsc::sync_channel(1);
        _ = thread::Builder::new().spawn(move || sender.send(read_text(reader)));
        let text = receiver.recv_timeout(PROGRAM_TIMEOUT).ok().and_then(Result::ok);
        if text.is_none() {
            tracing::warn!("{} did not answer within {PROGRAM_TIMEOUT:?}", program.display());
            _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
            // A process that is stuck in a driver does not die, so another thread waits for it.
            _ = thread::Builder::new().spawn(move || child.wait());
            return None;
        }
        Some(ProgramOutput { succeeded: child.wait().ok()?.success(), text: text? })
    }
}

impl ProgramOutput {
    pub fn if_succeeded(self) -> Option<String> {
        self.succeeded.then_some(self.text)
    }
}

/// Returns true if `path` on this host is a regular file that someone may execute.
pub fn is_program(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

fn read_text(source: impl Read) -> io::Result<String> {
    let mut bytes = Vec::new();
    source.take(MAX_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Returns the rest of the line after the first `marker`, trimmed.
pub fn text_after<'a>(text: &'a str, marker: &str) -> Option<&'a str> {
    Some(text.split_once(marker)?.1.lines().next()?.trim())
}

/// Returns the version that three C macros, such as `CUDNN_MAJOR` and its companions, define in `text`.
pub fn version_in_macros(text: &str, names: [&str; 3]) -> Option<String> {
    let number = |name| text_after(text, &format!("#define {name} "))?.parse::<u32>().ok();
    let [major, minor, patch] = names.map(number);
    Some(format!("{}.{}.{}", major?, minor?, patch?))
}
