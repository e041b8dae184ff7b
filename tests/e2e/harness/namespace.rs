//! Creates Linux namespaces that outlive the programs that run in them, to give a test a private network or a disk
//! that it can fill.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use super::{Process, error_of, host, output_of};

/// The host's address in a [`Namespace::network`]. It is not a loopback address, and has the names `head` and
/// `farm.example`.
pub const ADDRESS: &str = "10.9.8.7";

/// A mount namespace and perhaps others, with a temporary directory.
pub struct Namespace {
    /// A sleeping process that keeps the namespaces alive.
    holder: Process,
    /// The letters by which `unshare` and `nsenter` know the kinds of namespace.
    kinds: &'static str,
    /// The default working directory of commands in the namespaces.
    dir: tempfile::TempDir,
}

impl Namespace {
    /// Creates the namespaces, and waits until the shell command `preamble` has run in them.
    pub(super) fn start(dir: tempfile::TempDir, kinds: &'static str, preamble: &str) -> Self {
        let mut command = Command::new("unshare");
        command.arg(format!("-{}", kinds.replace('U', "Ur"))).current_dir(dir.path());
        command.args([
            "sh",
            "-ec",
            &format!(
                "{preamble}; echo listening on nothing; exec perl -e '$SIG{{INT}} = sub {{ exit }}; sleep'"
            ),
        ]);
        let mut holder = Process::start(&mut command, dir.path().join("log"));
        holder.url();
        Self { holder, kinds, dir }
    }

    /// Creates a private network that has only loopback and [`ADDRESS`].
    pub fn network() -> Self {
        let dir = tempfile::tempdir().unwrap();
        host::compile(&dir.path().join("interfaces"), include_str!("interfaces.c"), "");
        fs::write(dir.path().join("hosts"), format!("127.0.0.1 localhost\n{ADDRESS} head farm.example\n"))
            .unwrap();
        Self::start(dir, "Umn", "./interfaces; mount --bind hosts /etc/hosts")
    }

    /// Creates a mount namespace with a tmpfs of 8 GiB at `self.path("disk")`.
    pub fn with_disk() -> Self {
        Self::start(tempfile::tempdir().unwrap(), "Um", "mkdir disk; mount -t tmpfs -o size=8g none disk")
    }

    /// Returns a command that runs `command` inside the namespaces.
    pub fn enter(&self, command: &Command) -> Command {
        let mut inside = Command::new("nsenter");
        inside.args(["--preserve-credentials", "-t", &self.holder.pid().to_string()]);
        inside.args(self.kinds.chars().map(|kind| format!("-{kind}"))).args(["env", "-C"]);
        inside.arg(command.get_current_dir().unwrap_or(self.dir.path())).arg(command.get_program());
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => inside.env(name, value),
                None => inside.env_remove(name),
            };
        }
        inside.args(command.get_args()).stdin(std::process::Stdio::null());
        inside
    }

    /// Returns the path of `name` within the temporary directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Returns the path by which a program outside the namespaces reaches the disk.
    pub fn disk_from_outside(&self) -> PathBuf {
        PathBuf::from(format!("/proc/{}/root{}", self.holder.pid(), self.path("disk").display()))
    }

    /// Fills the disk. The disk is shrunk first, since a tmpfs takes memory.
    pub fn fill_disk(&self) {
        let stats = rustix::fs::statvfs(self.disk_from_outside()).unwrap();
        self.resize(&((stats.f_blocks - stats.f_bfree) * stats.f_frsize + (200 << 20)).to_string());
        error_of(Command::new("cp").arg("/dev/zero").arg(self.disk_from_outside().join("filler")));
    }

    /// Undoes [`Self::fill_disk`].
    pub fn free_disk(&self) {
        fs::remove_file(self.disk_from_outside().join("filler")).unwrap();
        self.resize("8g");
    }

    /// Remounts the disk with a new size.
    fn resize(&self, size: &str) {
        let mut mount = Command::new("mount");
        mount.args(["--options-mode=ignore", "-o", &format!("remount,size={size}")]).arg(Path::new("disk"));
        output_of(&mut self.enter(&mount));
    }
}
