//! Runs real third-party services, each on loopback and in a directory of its own.

use std::{
    net::TcpListener,
    process::Command,
    sync::atomic::{AtomicU16, Ordering::Relaxed},
};

use rustix::process::Signal;

use super::{Process, output_of, repository};

/// Returns an unused loopback port, for a service that cannot pick its own. The port is below the range that the
/// kernel hands out.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let first = 10_000 + (std::process::id() % 100) as u16 * 100;
    let mut ports = std::iter::repeat_with(|| first + NEXT.fetch_add(1, Relaxed));
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

/// A running script from tests/services. Dropping it stops the service.
pub struct Service {
    /// The address that the script printed: a `HOST:PORT`, or the service's directory for Slurm and Kubernetes.
    pub address: String,
    /// The script's process.
    process: Process,
    /// The signal that stops the service promptly.
    stop: Signal,
    _dir: tempfile::TempDir,
}

impl Service {
    /// Starts the script `name` with `ports` free ports, and waits until the service is ready.
    pub fn start(name: &str, ports: usize) -> Self {
        Self::start_in(tempfile::tempdir().unwrap(), name, ports)
    }

    /// Starts the script `name` in `dir`, where the test may have put files such as certificates.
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

/// A real Slurm cluster of one node. The script tests/services/slurm describes its partitions.
pub struct Slurm(Service);

impl Slurm {
    /// Starts the cluster, and waits until its node is idle.
    pub fn start() -> Self {
        Self(Service::start("slurm", 2))
    }

    /// Returns the environment that a program needs to find the cluster. HOME names a directory with no profile for a
    /// login shell to read.
    pub fn variables(&self) -> Vec<(String, String)> {
        let dir = &self.0.address;
        let path = format!("{dir}/bin:{}", std::env::var("PATH").unwrap());
        vec![
            ("PATH".into(), path),
            ("SLURM_CONF".into(), format!("{dir}/slurm.conf")),
            ("HOME".into(), dir.into()),
        ]
    }

    /// Runs a Slurm command that must succeed, such as `scancel 1`, and returns its standard output.
    pub fn run(&self, line: &str) -> String {
        let mut words = line.split_whitespace();
        output_of(Command::new(words.next().unwrap()).args(words).envs(self.variables()))
    }

    /// Returns the ids of the jobs that have not ended.
    pub fn jobs(&self) -> Vec<String> {
        self.run("squeue --noheader --format=%i --sort=i").lines().map(String::from).collect()
    }

    /// Returns the memory that each job asked for, oldest first. Jobs that have ended are included.
    pub fn sizes(&self) -> Vec<String> {
        self.run("squeue --noheader --format=%m --sort=i --states=all").lines().map(String::from).collect()
    }
}
