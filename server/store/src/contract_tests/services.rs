//! Starts a real PostgreSQL and a real S3 server on loopback, with the scripts that the end-to-end tests use. The
//! scripts install them if need be.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    net::TcpListener,
    path::Path,
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use headroom_proto::ByteSize;
use rustix::process::{Pid, Signal, kill_process};

use crate::shared::{BucketConfig, Connections, SharedConfig};

pub struct Services {
    postgres: Service,
    s3: Service,
    farms: AtomicUsize,
}

/// A running script of tests/services.
struct Service {
    child: Child,
    address: String,
    stop: Signal,
    _dir: tempfile::TempDir,
}

impl Services {
    pub fn start() -> Self {
        // The services cannot pick their own ports. These lie between the end-to-end tests' and the kernel's.
        let first = 21_000 + u16::try_from(std::process::id() % 100).unwrap() * 100;
        let mut ports = (first..).filter(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok());
        // SIGQUIT stops PostgreSQL at once. After other signals it first syncs every database to disk.
        let postgres = Service::start("postgresql", ports.by_ref().take(1), Signal::QUIT);
        let s3 = Service::start("seaweedfs", ports.take(8), Signal::TERM);
        Self { postgres, s3, farms: AtomicUsize::new(0) }
    }

    /// Creates a database, and returns the settings of a farm that uses it.
    pub async fn new_farm(&self, max_size: ByteSize) -> SharedConfig {
        let url = |name: &str| {
            format!("postgresql://headroom:secret@{}/{name}?sslmode=disable", self.postgres.address)
        };
        let name = format!("farm{}", self.farms.fetch_add(1, Relaxed));
        let (client, connection) =
            tokio_postgres::connect(&url("farm"), tokio_postgres::NoTls).await.unwrap();
        tokio::spawn(connection);
        client.batch_execute(&format!("CREATE DATABASE {name}")).await.unwrap();
        let (database, endpoint) = (url(&name).parse().unwrap(), Some(self.s3_url()));
        let bucket =
            BucketConfig { name: "farm".into(), prefix: name, endpoint, region: None, instance_role: false };
        SharedConfig { database, bucket, max_size }
    }

    pub async fn connect(&self, config: &SharedConfig) -> Connections {
        let environment = [
            ("AWS_ACCESS_KEY_ID", "headroom"),
            ("AWS_SECRET_ACCESS_KEY", "secret"),
            // A proxy that excludes loopback takes the place of any that the user has set.
            ("AWS_PROXY_URL", &self.s3_url()),
            ("AWS_PROXY_EXCLUDES", "127.0.0.1"),
        ]
        .map(|(name, value)| (name.into(), value.into()));
        Connections::open_with_environment(config, environment.into()).await.unwrap()
    }

    fn s3_url(&self) -> String {
        format!("http://{}", self.s3.address)
    }
}

impl Service {
    fn start(name: &str, ports: impl Iterator<Item = u16>, stop: Signal) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let log = dir.path().join("log");
        let mut command =
            Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/services").join(name));
        command.arg(dir.path()).args(ports.map(|port| port.to_string()));
        let child = command.stdout(Stdio::piped()).stderr(File::create(&log).unwrap()).spawn().unwrap();
        let (mut service, mut line) =
            (Self { child, address: String::new(), stop, _dir: dir }, String::new());
        BufReader::new(service.child.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let Some(address) = line.trim().strip_prefix("listening on ") else {
            panic!("{name} did not start:\n{}", fs::read_to_string(log).unwrap_or_default())
        };
        service.address = address.into();
        service
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        _ = kill_process(Pid::from_child(&self.child), self.stop);
        _ = self.child.wait();
    }
}
