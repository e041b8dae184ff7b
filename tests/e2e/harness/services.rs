//! Real services, each on loopback and in a directory of its own.

use std::{
    net::TcpListener,
    process::Command,
    sync::atomic::{AtomicU16, Ordering::Relaxed},
};

use rustix::process::Signal;

use super::{Process, output_of, repository};

/// These services cannot pick their own. It is below the ports that the kernel hands out.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let first = 10_000 + (std::process::id() % 100) as u16 * 100;
    let mut ports = std::iter::repeat_with(|| first + NEXT.fetch_add(1, Relaxed));
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

/// One of the scripts in tests/services, which has said where it listens.
pub struct Service {
    pub address: String,
    process: Process,
    stop: Signal,
    _dir: tempfile::TempDir,
}

impl Service {
    pub fn start(name: &str, ports: usize) -> Self {
        Self::start_in(tempfile::tempdir().unwrap(), name, ports)
    }

    pub fn start_in(dir: tempfile::TempDir, name: &str, ports: usize) -> Self {
        let mut command = Command::new(repository().join("tests/services").join(name));
        command.arg(dir.path()).args((0..ports).map(|_| free_port().to_string()));
        let mut process = Process::start(&mut command, dir.path().join("log"));
        // A script cannot catch SIGINT if the tests run in the background. After SIGTERM, PostgreSQL waits for its clients.
        let stop = if name == "postgresql" { Signal::INT } else { Signal::TERM };
        Self { address: process.url(), process, stop, _dir: dir }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.process.end(self.stop);
    }
}

pub struct Slurm(Service);

impl Slurm {
    pub fn start() -> Self {
        Self(Service::start("slurm", 2))
    }

    /// What a program needs to find it. A login shell reads no profile from this home.
    pub fn variables(&self) -> Vec<(String, String)> {
        let dir = &self.0.address;
        let path = format!("{dir}/bin:{}", std::env::var("PATH").unwrap());
        vec![
            ("PATH".into(), path),
            ("SLURM_CONF".into(), format!("{dir}/slurm.conf")),
            ("HOME".into(), dir.into()),
        ]
    }

    pub fn run(&self, line: &str) -> String {
        let mut words = line.split_whitespace();
        output_of(Command::new(words.next().unwrap()).args(words).envs(self.variables()))
    }

    /// The ids of the jobs that have not ended.
    pub fn jobs(&self) -> Vec<String> {
        self.run("squeue --noheader --format=%i --sort=i").lines().map(String::from).collect()
    }

    /// The memory of every job that there has been, the first first.
    pub fn sizes(&self) -> Vec<String> {
        self.run("squeue --noheader --format=%m --sort=i --states=all").lines().map(String::from).collect()
    }
}
