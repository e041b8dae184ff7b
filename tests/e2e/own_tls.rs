//! Tests the TLS that a farm sets up for itself when it listens beyond loopback and is given no certificate.

use std::{fs, process::Command};

use rustix::process::Signal;

use crate::harness::{
    bazel::{Build, DEFAULT_BAZEL, Workspace},
    namespace::{ADDRESS, Namespace},
    *,
};

/// A private network in which the farm's programs run.
struct Site(Namespace);

impl Site {
    fn command(&self, arguments: &str) -> Command {
        let mut command = headroom();
        self.0.enter(command.args(arguments.split_whitespace()).env("HOME", self.0.path("")))
    }

    fn start(&self, arguments: &str) -> Process {
        Process::start(&mut self.command(arguments), self.0.path("farm.log"))
    }

    /// Starts a server as the manual says, and creates the token files `admin` and `nodes`. Returns the site, the
    /// server and its URL.
    fn new(flags: &str) -> (Self, Process, String) {
        let site = Self(Namespace::network());
        let mut server = site.start(&format!("server --auth --listen 0.0.0.0 --data-dir data {flags}"));
        let url = server.url();
        output_of(&mut site.command("token create admin --role admin --output admin"));
        output_of(&mut site.command("token create nodes --role worker --output nodes --token-file admin"));
        (site, server, url)
    }

    async fn worker(&self, flags: &str) -> Process {
        let worker = self.start(&format!("worker --sandbox auto --work-dir work --token-file nodes {flags}"));
        let has_joined =
            async || json_of(&mut self.command("status --token-file admin"))["workers"][0].is_object();
        until("it joins", has_joined).await;
        worker
    }

    fn curl(&self, arguments: &str) -> Command {
        let bearer = format!("Authorization: Bearer {}", read_token(&self.0.path("admin")));
        let mut curl = Command::new(tool("curl"));
        self.0.enter(curl.args(["-qsS", "--noproxy", "*", "-H", &bearer]).args(arguments.split(' ')))
    }
}

#[tokio::test]
async fn off_loopback_a_farm_has_tls_that_a_token_alone_is_enough_to_trust() {
    let (site, mut server, url) = Site::new("");
    assert_eq!(url, "grpcs://0.0.0.0:8980");
    let _worker = site.worker("--server grpcs://head:8980").await;
    for address in ["head", "grpcs://farm.example", ADDRESS, &url] {
        let output =
            output_of(&mut site.command(&format!("run --server {address} --token-file admin echo ran")));
        assert_eq!(output, "ran");
    }
    let refusal = error_of(&mut site.command("status --server grpc://head --token-file admin"));
    assert_contains(&refusal, &["plain text, so it was not sent", "grpcs://"]);
    assert_contains(&output_of(&mut site.curl("http://head:8980/metrics")), &["this server uses TLS"]);
    fs::write(
        site.0.path("ca.pem"),
        output_of(&mut site.command("ca-cert --server head --token-file admin")),
    )
    .unwrap();
    for host in ["farm.example", ADDRESS] {
        assert_contains(
            &output_of(&mut site.curl(&format!("--cacert ca.pem https://{host}:8980/metrics"))),
            &["headroom_"],
        );
    }

    // The client does not send its token to another farm at the same address. A restored backup counts as the same
    // farm.
    output_of(
        &mut site.command(&format!("cache backup {} --token-file admin", site.0.path("backup").display())),
    );
    server.end(Signal::TERM);
    let mut other = site.start("server --auth --listen 0.0.0.0 --data-dir other");
    other.url();
    assert_contains(
        &error_of(&mut site.command("status --server head --token-file admin")),
        &["signed by no one"],
    );
    other.end(Signal::TERM);
    let mut restored = site.start("server --auth --listen 0.0.0.0 --data-dir backup");
    restored.url();
    output_of(&mut site.command(&format!("token reinstate --all --server {url}")));
    output_of(&mut site.command("status --server head --token-file admin"));
}

#[tokio::test]
async fn plain_text_must_be_allowed_by_both_server_and_client() {
    let (site, _server, url) = Site::new("--allow-plaintext");
    assert_eq!(url, "grpc://0.0.0.0:8980");
    assert_contains(
        &error_of(&mut site.command("worker --server grpc://head --token-file nodes")),
        &["--allow-plaintext"],
    );
    let _worker = site.worker("--server head --allow-plaintext").await;
}

async fn bazel_builds(version: &'static str, hosts: &[&str]) {
    let (site, _server, _) = Site::new("");
    let (_worker, workspace) = (site.worker("--server head").await, Workspace::empty(version));
    workspace.append("BUILD", r#"genrule(name = "made", outs = ["out"], cmd = "echo made >$@")"#);
    for (number, host) in hosts.iter().enumerate() {
        let (token, root) = (site.0.path("admin"), workspace.path(""));
        let flags = format!("--bazel-version {version} --server {host} --token-file {}", token.display());
        let mut init = headroom();
        output_of(&mut site.0.enter(
            init.arg("init").args(flags.split(' ')).env("XDG_CACHE_HOME", site.0.path("")).current_dir(root),
        ));
        fs::create_dir_all(workspace.path("deeper")).unwrap();
        let mut build =
            workspace.command(&format!("--batch build //:made --config=headroom --action_env=N={number}"));
        build.args(["--remote_retries=1"]).current_dir(workspace.path("deeper"));
        assert_eq!(Build::start(site.0.enter(&build)).await.success().all("remote"), 1);
    }
}

#[tokio::test]
#[ignore = "make test-bazel runs it"]
async fn init_has_bazel_trust_the_farm_by_any_name() {
    bazel_builds(DEFAULT_BAZEL, &["head", "farm.example"]).await;
}

#[tokio::test]
#[ignore = "make test-bazel runs it"]
async fn init_has_other_versions_of_bazel_trust_the_farm() {
    for version in ["4.2.2", "6.5.0", "8.7.0"] {
        bazel_builds(version, &[ADDRESS]).await;
    }
}
