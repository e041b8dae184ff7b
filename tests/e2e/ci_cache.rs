//! Tests real clients that use only the cache: Bazel, ccache, sccache and buildbox-casd.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::harness::{
    bazel::{Build, DEFAULT_BAZEL, Workspace},
    *,
};

/// Creates a read-only token for pull requests, and a token that can write for the main branch.
fn ci_tokens(farm: &Farm) -> [PathBuf; 2] {
    ["pr --role read", "main --role write"].map(|who| farm.token(&format!("{who} --instance ci")))
}

fn entries(farm: &Farm) -> u64 {
    json_of(&mut farm.command("cache stats"))["store"]["entries"].as_u64().unwrap()
}

#[tokio::test]
async fn with_bazel_main_writes_and_pull_requests_only_read() {
    let (farm, workspace) = (Farm::with_auth("server", ""), Workspace::of(DEFAULT_BAZEL, "example"));
    let [pull_request, main] = ci_tokens(&farm);
    let build = async |token: &Path, over_http: bool| {
        workspace.run("clean");
        let flags = if over_http {
            format!("--remote_cache=http://ci:{}@{}/ci", read_token(token), farm.address())
        } else {
            format!("--remote_cache={} --remote_instance_name=ci", farm.url)
        };
        let mut command = workspace.command(&format!("build //:hello --spawn_strategy=local {flags}"));
        command.args(
            (!over_http).then(|| format!("--remote_header=Authorization=Bearer {}", read_token(token))),
        );
        Build::start(command).await.success()
    };
    for over_http in [true, false] {
        build(&pull_request, over_http).await.all("local");
        assert_eq!(entries(&farm), 0);
    }
    let ran = build(&main, true).await.all("local");
    for over_http in [true, false] {
        assert_eq!(build(&pull_request, over_http).await.all("remote cache hit"), ran);
    }
}

/// Calls `compile` as a pull request, as the main branch, and as a pull request again.
///
/// `compile` is given a new directory and a token, and returns whether it had a cache hit.
fn main_writes_and_pull_requests_only_read(compile: impl Fn(&Farm, &Path, &str) -> bool) {
    let farm = Farm::with_auth("server", "");
    let ([pull_request, main], dir) = (ci_tokens(&farm), farm.path("checkout"));
    let mut objects = Vec::new();
    for (token, is_hit, is_stored) in
        [(&pull_request, false, false), (&main, false, true), (&pull_request, true, true)]
    {
        _ = fs::remove_dir_all(&dir);
        fs::create_dir(&dir).unwrap();
        fs::write(dir.join("a.c"), "int answer(void) { return 42; }").unwrap();
        assert_eq!((compile(&farm, &dir, &read_token(token)), entries(&farm) > 0), (is_hit, is_stored));
        objects.push(fs::read(dir.join("a.o")).unwrap());
    }
    assert_eq!(objects[0], objects[2]);
}

/// Returns a command that runs the tool `name` with its files in `dir`, and with none of the caller's settings.
fn compiler_cache(name: &str, dir: &Path, settings: &[(&str, &str)]) -> Command {
    let mut command = Command::new(tool(name));
    command
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap())
        .env("HOME", dir)
        .envs(settings.iter().copied());
    command.current_dir(dir);
    command
}

#[test]
fn with_ccache_main_writes_and_pull_requests_only_read() {
    main_writes_and_pull_requests_only_read(|farm, dir, token| {
        let storage = format!("http://ci:{token}@{}/ci/kv/ccache", farm.address());
        let ccache = || compiler_cache("ccache", dir, &[("CCACHE_REMOTE_STORAGE", &storage)]);
        output_of(ccache().args(["gcc", "-c", "a.c"]));
        output_of(ccache().arg("--print-stats")).contains("remote_storage_hit\t1")
    });
}

#[test]
fn with_sccache_main_writes_and_pull_requests_only_read() {
    main_writes_and_pull_requests_only_read(|farm, dir, token| {
        let (endpoint, socket) =
            (format!("{}/ci/kv/sccache", farm.http()), dir.join("socket").display().to_string());
        let settings = [
            ("SCCACHE_WEBDAV_ENDPOINT", endpoint.as_str()),
            ("SCCACHE_WEBDAV_TOKEN", token),
            ("SCCACHE_SERVER_UDS", &socket),
            ("SCCACHE_IDLE_TIMEOUT", "60"),
        ];
        let sccache = || compiler_cache("sccache", dir, &settings);
        output_of(sccache().args(["gcc", "-c", "a.c"]));
        let stats = output_of(sccache().args(["--show-stats", "--stats-format=json"]));
        output_of(sccache().arg("--stop-server"));
        serde_json::from_str::<serde_json::Value>(&stats).unwrap()["stats"]["cache_hits"]["counts"]["C/C++"]
            == 1
    });
}

/// Starts a buildbox-casd that forwards its calls to `farm`, and connects a client to it.
async fn casd(farm: &Farm, name: &str, token: &Path) -> (Process, Client) {
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let mut command = Command::new(tool("buildbox-casd"));
    command.env_clear().args([format!("--remote={}", farm.http()), format!("--bind={address}")]);
    command
        .env("PATH", "/usr/bin:/bin")
        .arg(format!("--server-cert={}", farm.connect.ca_cert.as_ref().unwrap().display()));
    command.args(["--instance=ci", &format!("--access-token={}", token.display())]).arg(farm.path(name));
    let process = Process::start(&mut command, farm.path(&format!("{name}.log")));
    until("it listens", async || std::net::TcpStream::connect(&address).is_ok()).await;
    (process, Client::connect(&address).await)
}

#[tokio::test]
async fn buildbox_casd_stores_and_fetches_through_the_farm() {
    // buildbox-casd sends a token only over TLS.
    let authority = crate::tls::Authority::new();
    let mut farm = authority.farm("--auth", "");
    farm.connect.token_file = Some(farm.token("admin --role admin"));
    let [pull_request, main] = ci_tokens(&farm);
    let ((_first, writer), (_second, reader)) =
        (casd(&farm, "writer", &main).await, casd(&farm, "reader", &pull_request).await);
    let blobs = vec![blob(1, 10), blob(2, 900_000), blob(3, 9 << 20)];
    writer.cas().write(blobs.clone()).await.unwrap();
    for (digest, data) in &blobs {
        assert!(farm.client().await.of("ci").has(*digest).await);
        assert!(reader.get(Some(&digest.to_wire())).await == *data);
    }
    let (action, result) = (
        blob(4, 1).0,
        reapi::ActionResult { stdout_digest: Some(blobs[0].0.to_wire()), ..Default::default() },
    );
    writer.put_result(action, result.clone()).await.unwrap();
    assert_eq!(reader.result(action).await.unwrap().stdout_digest, result.stdout_digest);
    assert!(reader.cas().write(vec![blob(5, 10)]).await.is_err());
}
