//! Namespaces that outlast the programs that run in them: a network of a test's own, or a disk that can be filled.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use super::{Process, complaint_of, host, output_of};

/// In a [`Namespace::network`], this address is not a loopback one. It has the names `head` and `farm.example`.
pub const ADDRESS: &str = "10.9.8.7";

pub struct Namespace {
    holder: Process,
    has_network: bool,
    dir: tempfile::TempDir,
}

impl Namespace {
    fn start(dir: tempfile::TempDir, has_network: bool, preamble: &str) -> Self {
        let mut command = Command::new("unshare");
        command.arg(if has_network { "-Urmn" } else { "-Urm" }).current_dir(dir.path());
        command.args([
            "sh",
            "-ec",
            &format!(
                "{preamble}; echo listening on nothing; exec perl -e '$SIG{{INT}} = sub {{ exit }}; sleep'"
            ),
        ]);
        let mut holder = Process::start(&mut command, dir.path().join("log"));
        holder.url();
        Self { holder, has_network, dir }
    }

    pub fn network() -> Self {
        let dir = tempfile::tempdir().unwrap();
        host::compile(&dir.path().join("interfaces"), include_str!("interfaces.c"), "");
        fs::write(dir.path().join("hosts"), format!("127.0.0.1 localhost\n{ADDRESS} head farm.example\n"))
            .unwrap();
        Self::start(dir, true, "./interfaces; mount --bind hosts /etc/hosts")
    }

    pub fn with_disk() -> Self {
        Self::start(tempfile::tempdir().unwrap(), false, "mkdir disk; mount -t tmpfs -o size=8g none disk")
    }

    /// Gives a command that runs `command` within.
    pub fn enter(&self, command: &Command) -> Command {
        let mut within = Command::new("nsenter");
        within.args(["--preserve-credentials", "-U", "-m", "-t", &self.holder.pid().to_string()]);
        within.args(self.has_network.then_some("-n")).args(["env", "-C"]);
        within.arg(command.get_current_dir().unwrap_or(self.dir.path())).arg(command.get_program());
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => within.env(name, value),
                None => within.env_remove(name),
            };
        }
        within.args(command.get_args()).stdin(std::process::Stdio::null());
        within
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Gives the path by which a program outside reaches the disk.
    pub fn disk_from_outside(&self) -> PathBuf {
        PathBuf::from(format!("/proc/{}/root{}", self.holder.pid(), self.path("disk").display()))
    }

    /// Leaves no room on the disk. It shrinks first, since it takes memory.
    pub fn fill_disk(&self) {
        let stats = rustix::fs::statvfs(self.disk_from_outside()).unwrap();
        self.resize(&((stats.f_blocks - stats.f_bfree) * stats.f_frsize + (200 << 20)).to_string());
        complaint_of(Command::new("cp").arg("/dev/zero").arg(self.disk_from_outside().join("filler")));
    }

    pub fn free_disk(&self) {
        fs::remove_file(self.disk_from_outside().join("filler")).unwrap();
        self.resize("8g");
    }

    fn resize(&self, size: &str) {
        let mut mount = Command::new("mount");
        mount.args(["--options-mode=ignore", "-o", &format!("remount,size={size}")]).arg(Path::new("disk"));
        output_of(&mut self.enter(&mount));
    }
}
