//! Tests settings, failed start-ups, health checks and reflection.

use std::{
    fs,
    io::{Read, Write},
    process::Command,
};

use rustix::process::Signal;

use crate::harness::*;

/// Asserts that `command` refuses to start, and returns its standard error.
fn refusal(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(
        matches!(output.status.code(), Some(1 | 2)) && output.stdout.is_empty(),
        "{:?}: {text}",
        output.status
    );
    text
}

#[tokio::test]
async fn bad_settings_get_a_quick_error_and_lose_no_data() {
    let farm = Farm::up("");
    let kept = farm.client().await.put("kept").await;
    let check = |flags: &str, config: &str, phrases: &[&str]| {
        fs::write(farm.path("bad.toml"), config).unwrap();
        let mut command = headroom();
        command.current_dir(farm.path("")).args([
            "up",
            "--listen=127.0.0.1:0",
            "--data-dir=other",
            "--config=bad.toml",
        ]);
        assert_contains(&refusal(command.args(flags.split_whitespace())), phrases);
    };
    check(&format!("--listen {}", farm.url), "", &["already in use", "--listen"]);
    check(
        "--data-dir data",
        "",
        &["is locked by another headroom", &farm.server.pid().to_string(), "--data-dir"],
    );
    check("--work-dir data/worker", "", &["is locked by another headroom", "--work-dir"]);
    check("--data-dir bad.toml", "", &["cannot use bad.toml", "--data-dir"]);
    check("--listen 0.0.0.0:0", "", &["anyone who can reach it", "--allow-unauthenticated"]);
    check("--memory 8", "", &["add a unit"]);
    check("--memory lots", "", &["is not a size"]);
    check("--slots 0", "", &["must be from 1"]);
    check("--sandbox docker", "", &["\"docker\" is not a sandbox"]);
    check("--image /no/such/root --sandbox auto", "", &["cannot use --image /no/such/root"]);
    check("--image /", "", &["--image needs a sandbox"]);
    check("--expose /", "", &["Name one within it"]);
    check("--auth --allow-unauthenticated", "", &["keep one"]);
    check("--tls-cert bad.toml", "", &["both --tls-cert and --tls-key"]);
    check("--tls-cert bad.toml --tls-key bad.toml", "", &["bad.toml holds no certificate"]);
    check("", "public-instances = 'a'", &["no effect without `auth = true`"]);
    check("", "[certificates.a]\nroles = 'read'", &["no effect without `client-ca`"]);
    check("", "[users.Ada]\nweight = 0", &["users.Ada", "at least 1"]);
    check("", "[instances.'a*b']\nquota = '1G'", &["has a * before its end"]);
    check("--fact cuda", "", &["is not KEY=VALUE"]);
    check("--expose /no/such/path", "", &["/no/such/path does not exist"]);
    check("--config absent.toml", "", &["cannot read the config file absent.toml"]);
    check("", "max-sise = '1G'", &["bad.toml", "unknown key \"max-sise\"", "Did you mean \"max-size\"?"]);
    check("", "[worker]\nslot = 2", &["worker", "Did you mean \"slots\"?"]);
    check("", "[scheduler]\npool-wait = 'soon'", &["scheduler.pool-wait", "is not a duration"]);
    check("", "[history.rules]\n'a[' = '1G'", &["is not a glob"]);
    check("", "[pools.A]\n[pools.a]", &["described twice"]);
    check("", "listen = ", &["bad.toml", "line 1"]);

    fs::create_dir(farm.path("newer")).unwrap();
    fs::write(farm.path("newer/FORMAT"), "3\n").unwrap();
    check("--data-dir newer", "", &["has data format 3", "Upgrade"]);
    assert_eq!(files_under(&farm.path("newer")).len(), 1);
    assert!(farm.client().await.has(kept).await);
}

#[tokio::test]
async fn flags_override_variables_and_variables_override_the_config_file() {
    let dir = tempfile::tempdir().unwrap();
    let config = "\u{feff}Listen = ' LOCALHOST:0 '\r\nMAX_SIZE = '1.5 gb'\r\n[Worker]\r\nname = 'file'\r\nslots = '3'\r\nMemory = '600m'\r\n";
    fs::write(dir.path().join("farm.toml"), config).unwrap();
    let mut command = headroom();
    command.args(["up", "--name", "flag", "--sandbox", "None"]).env("XDG_CACHE_HOME", dir.path());
    command
        .env("HEADROOM_CONFIG", dir.path().join("farm.toml"))
        .env("HEADROOM_NAME", "variable")
        .env("HEADROOM_SLOTS", "5");
    let mut up = Process::start(&mut command, dir.path().join("log"));
    let status = Client::connect(&up.url()).await.status().await;
    let worker = &status.workers[0];
    assert_eq!((worker.name.as_str(), worker.slots, worker.capacity_bytes), ("flag", 5, 600 << 20));
    assert_eq!(status.store.unwrap().max_bytes, 3 << 29);

    assert!(up.end(Signal::INT).success());
    assert!(dir.path().join("headroom/data/FORMAT").exists());
    assert!(!dir.path().join("headroom/data/worker/headroom-work").exists());
}

#[tokio::test]
async fn the_example_config_starts_a_farm() {
    let dir = tempfile::tempdir().unwrap();
    let mut command = headroom();
    command
        .args(["up", "--listen=0", "--config"])
        .arg(repository().join("deploy/headroom.toml"))
        .env("HOME", dir.path());
    let mut up = Process::start(&mut command, dir.path().join("log"));
    let pools = Client::connect(&up.url()).await.status().await.pools;
    assert_eq!(
        pools.iter().map(|pool| (pool.name.as_str(), pool.workers)).collect::<Vec<_>>(),
        [("default", 1), ("gpu-pool", 0), ("power9", 0)]
    );
}

#[tokio::test]
async fn workers_on_one_host_need_no_flags_and_respect_a_slurm_allocation() {
    let farm = Farm::server("");
    let start = |log| {
        let mut command = headroom();
        command
            .args(["worker", "--memory=8G", "--server", &farm.url])
            .env("XDG_CACHE_HOME", farm.path("cache"));
        Process::start(
            command.env("SLURM_MEM_PER_NODE", "2048").env("SLURM_CPUS_ON_NODE", "1"),
            farm.path(log),
        )
    };
    let workers = [start("a.log"), start("b.log")];
    until("both have joined", async || farm.status().await.workers.len() == 2).await;
    assert!(
        farm.status()
            .await
            .workers
            .iter()
            .all(|worker| (worker.slots, worker.capacity_bytes) == (1, 1792 << 20))
    );
    assert_contains(
        &workers[0].log(),
        &["--memory is 8 GiB, but actions can have only 1.75 GiB: the Slurm allocation"],
    );
}

#[test]
fn listening_beyond_loopback_works_when_allowed() {
    // The server runs in a network namespace of its own, which nothing else can reach.
    let dir = tempfile::tempdir().unwrap();
    let mut command = Command::new("unshare");
    command.args([
        "--user",
        "--map-root-user",
        "--net",
        env!("CARGO_BIN_EXE_headroom"),
        "server",
        "--listen=:8980",
        "--allow-unauthenticated",
    ]);
    let mut server =
        Process::start(command.arg("--data-dir").arg(dir.path().join("data")), dir.path().join("log"));
    assert_eq!(server.url(), "grpc://0.0.0.0:8980");
}

#[test]
fn the_server_answers_health_checks_and_reflection() {
    let farm = Farm::server("");
    let address = farm.address().to_owned();
    for (path, code) in [("/healthz", "200"), ("/readyz", "200"), ("/other", "404")] {
        let (mut stream, mut reply) = (std::net::TcpStream::connect(&address).unwrap(), String::new());
        write!(stream, "GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n").unwrap();
        stream.read_to_string(&mut reply).unwrap();
        assert!(reply.starts_with(&format!("HTTP/1.1 {code}")), "{reply}");
    }
    let grpcurl = |what| output_of(Command::new(tool("grpcurl")).args(["-plaintext", &address, what]));
    assert_contains(
        &grpcurl("list"),
        &["v2.Execution", "v2.ActionCache", "google.bytestream.ByteStream", "headroom.v1.Admin"],
    );
    assert_contains(&grpcurl("grpc.health.v1.Health/Check"), &["SERVING"]);
    assert_contains(
        &grpcurl("build.bazel.remote.execution.v2.Capabilities/GetCapabilities"),
        &["BLAKE3", "\"execEnabled\": true"],
    );
}

#[test]
fn one_config_file_serves_every_program() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("farm.toml"), "unheard-of = 1").unwrap();
    let [server, worker, doctor] = ["server", "worker", "doctor"].map(|program| {
        let stderr = error_of(headroom().args([program, "--config"]).arg(dir.path().join("farm.toml")));
        let (_, keys) = stderr.trim().split_once("The keys here are: ").unwrap();
        keys.split(", ").map(String::from).collect::<std::collections::BTreeSet<_>>()
    });
    assert_eq!(server, worker);
    assert_eq!(server, doctor);
}
