//! Tests real Bazel's downloads, in a network namespace from which only the farm can be reached.

use std::{fs, process::Command};

use crate::harness::{
    bazel::{Build, DEFAULT_BAZEL, Workspace},
    namespace::Namespace,
    site::Site,
    *,
};

/// A compute node. The farm's port on its loopback leads to the farm, through a Unix socket, and nothing else is there.
struct Node {
    _relays: [Process; 2],
    network: Namespace,
}

impl Node {
    async fn new(farm: &Farm) -> Self {
        let (network, socat, port) =
            (Namespace::network(), tool("socat"), farm.address().rsplit(':').next().unwrap());
        let socket = network.path("farm.socket").display().to_string();
        let relay = |from: String, to: String| {
            let mut command = Command::new(&socat);
            command.args(["-d", "-d", &from, &to]);
            command
        };
        let mut outside = relay(format!("UNIX-LISTEN:{socket},fork"), format!("TCP:{}", farm.address()));
        let inside =
            relay(format!("TCP-LISTEN:{port},bind=127.0.0.1,fork"), format!("UNIX-CONNECT:{socket}"));
        let relays = [
            Process::start(&mut outside, network.path("outside.log")),
            Process::start(&mut network.enter(&inside), network.path("inside.log")),
        ];
        until("the relays listen", async || relays.iter().all(|relay| relay.log().contains("listening on")))
            .await;
        Self { _relays: relays, network }
    }

    /// Runs Bazel with no repository cache. With `--batch`, no Bazel server outlives the namespace.
    async fn bazel(&self, workspace: &Workspace, arguments: &str) -> Build {
        Build::start(
            self.network.enter(&workspace.command(&format!("--batch {arguments} --repository_cache="))),
        )
        .await
    }
}

/// Returns an archive of a package that holds the text `library NUMBER`.
fn library(number: u32) -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("text"), format!("library {number}\n")).unwrap();
    fs::write(dir.path().join("BUILD"), "exports_files(['text'])").unwrap();
    Command::new("tar").args(["-czf", "-", "text", "BUILD"]).current_dir(dir.path()).output().unwrap().stdout
}

/// Creates a workspace with an `http_archive` for each name, URL and contents, and a target of that name that needs it.
fn workspace_of(version: &'static str, archives: &[(&str, String, &[u8])]) -> Workspace {
    let workspace = Workspace::empty(version);
    let bazelrc = fs::read_to_string(workspace.path(".bazelrc")).unwrap();
    let kept: Vec<_> = bazelrc.lines().filter(|line| !line.contains("disable_download")).collect();
    fs::write(workspace.path(".bazelrc"), kept.join("\n")).unwrap();
    let (file, rule) = if workspace.path("WORKSPACE").exists() {
        ("WORKSPACE", "load('@bazel_tools//tools/build_defs/repo:http.bzl', 'http_archive')")
    } else {
        (
            "MODULE.bazel",
            "http_archive = use_repo_rule('@bazel_tools//tools/build_defs/repo:http.bzl', 'http_archive')",
        )
    };
    workspace.append(file, rule);
    for (name, url, data) in archives {
        let hash = DigestFunction::Sha256.digest(data).short(64);
        workspace.append(
            file,
            &format!("http_archive(name = '{name}', urls = ['{url}'], sha256 = '{hash}', type = 'tar.gz')"),
        );
        workspace.append(
            "BUILD",
            &format!(
                "genrule(name = '{name}', srcs = ['@{name}//:text'], outs = ['{name}.txt'], cmd = 'cp $< $@')"
            ),
        );
    }
    workspace
}

async fn downloads_through_the_farm(version: &'static str) {
    let (one, two) = (library(1), library(2));
    let (site, other) = (
        Site::start(vec![("one", one.clone()), ("two", two.clone())]),
        Site::start(vec![("one", one.clone())]),
    );
    let farm = Farm::with_auth(
        "up --allow-unsandboxed",
        &format!("[downloads]\nallow = '{}/*'\nmax-file-size = '8M'", site.url),
    );
    let (node, url) = (Node::new(&farm).await, &site.url);
    let archives = [
        ("one", format!("{url}/one"), &one[..]),
        ("two", format!("{url}/redirect/{url}/two"), &two),
        ("wrong", format!("{url}/two"), b"wrong"),
        ("astray", format!("{url}/redirect/{}/one", other.url), b"astray"),
        ("endless", format!("{url}/endless"), b"endless"),
    ];
    let workspace = workspace_of(version, &archives);
    // The replacement of `rules_cc` that Bazel 9 gets cannot define a toolchain, and nothing here is compiled.
    let toolchain = if version.starts_with("9.") { "--toolchain workspace" } else { "" };
    output_of(
        workspace
            .init(&farm, &format!("{toolchain} --instance ada --token-file"))
            .arg(farm.token("ada --role execute --instance ada")),
    );

    // Some releases ask again for a download that has failed, and the test counts the requests.
    workspace.append(".bazelrc", "build --experimental_repository_downloader_retries=0");
    if version.starts_with("5.") {
        workspace
            .append(".bazelrc", &format!("build:headroom --experimental_remote_downloader={}", farm.url));
    }

    let unaided = node.bazel(&workspace, "build //:one").await;
    assert!(!unaided.succeeded && site.requests_with("GET") == 0, "{}", unaided.log);
    node.bazel(&workspace, "build --config=headroom //:one //:two").await.success().all("remote");
    assert_eq!(fs::read_to_string(workspace.path("bazel-bin/two.txt")).unwrap(), "library 2\n");
    let refused =
        node.bazel(&workspace, "build --config=headroom --keep_going //:wrong //:astray //:endless").await;
    assert!(!refused.succeeded);
    assert_contains(&refused.log, &["its sha256 is", "which the farm may not fetch", "larger than 8 MiB"]);
    assert_eq!(
        [site.requests_with("GET /one"), site.requests_with("/endless"), other.requests_with("GET")],
        [1, 1, 0]
    );
    // The instance holds no copy of an archive, apart from the files that the actions needed.
    assert!(!farm.client().await.of("ada").has(DigestFunction::Sha256.digest(&one)).await);
}

#[tokio::test]
async fn bazel_downloads_what_is_allowed_and_nothing_else() {
    downloads_through_the_farm(DEFAULT_BAZEL).await;
}

#[tokio::test]
#[ignore = "make test-bazel runs it"]
async fn other_releases_of_bazel_download_too() {
    for version in ["5.4.1", "6.5.0", "8.7.0", "9.0.0"] {
        downloads_through_the_farm(version).await;
    }
}

#[tokio::test]
#[ignore = "make test-bazel runs it"]
async fn bazel_builds_from_a_repository_cache_that_was_made_elsewhere() {
    let (one, two) = (library(1), library(2));
    let site = Site::start(vec![("one", one.clone()), ("two", two.clone())]);
    let archives =
        [("one", format!("{}/one", site.url), &one[..]), ("two", format!("{}/two", site.url), &two)];
    let farm = Farm::up("");
    let elsewhere = workspace_of(DEFAULT_BAZEL, &archives);
    elsewhere.run(&format!("build --nobuild //... --repository_cache={}", farm.path("cache").display()));
    assert_contains(
        &output_of(farm.command("downloads import").arg(farm.path("cache"))),
        &["imported 2 archives"],
    );

    let (node, workspace) = (Node::new(&farm).await, workspace_of(DEFAULT_BAZEL, &archives));
    output_of(&mut workspace.init(&farm, ""));
    assert_eq!(node.bazel(&workspace, "build --config=headroom //...").await.success().all("remote"), 2);
    assert_eq!(site.requests_with("GET"), 2);
}
