//! Tests `headroom init` in checkouts of JAX. The workspaces are small, and have those settings of each release's
//! .bazelrc and build.py that affect where actions run.

use std::fs;

use crate::harness::{
    bazel::{Build, DEFAULT_BAZEL, Workspace},
    host::FakeHost,
    *,
};

const CONFIGURED: &str = "try-import %workspace%/.jax_configure.bazelrc";
const PERSONAL: &str = "try-import %workspace%/.bazelrc.user";
const LOCAL_GENRULES: &str = "build --strategy=Genrule=standalone";

/// The settings of one release of JAX.
struct Release {
    version: &'static str,
    bazel: &'static str,
    /// The line of the release's .bazelrc that sets the spawn strategy.
    strategy: &'static str,
    /// The lines that the release's build.py writes in `.jax_configure.bazelrc`, after `headroom init` has run.
    configured: &'static [&'static str],
    /// The flags that the release's build.py puts on Bazel's command line.
    flags: &'static str,
}

fn checkout(bazel: &'static str, version: &str, bazelrc: &[&str]) -> Workspace {
    let workspace = Workspace::of(bazel, "example");
    workspace
        .append("jax/version.py", &format!("_version = \"{version}\"\n__version__ = _get_version_string()"));
    workspace.append(".bazelrc", &format!("build --announce_rc\n{}", bazelrc.join("\n")));
    workspace
}

async fn runs_remotely(Release { version, bazel, strategy, configured, flags }: Release) {
    let farm = Farm::with_auth("server --allow-unsandboxed", "");
    let _workers = [farm.worker("plain", "").await, farm.worker("chosen", "--pool jax --slots 2").await];
    let reads_personal = !version.starts_with("0.3.");
    let workspace =
        checkout(bazel, version, &[strategy, CONFIGURED, if reads_personal { PERSONAL } else { "" }]);
    let bazelrc = fs::read(workspace.path(".bazelrc")).unwrap();

    // conda has no Bazel 5.1, so 5.4 gets the flags that are written for it.
    let written_for = if bazel == "5.4.1" { "5.1.1" } else { bazel };
    let mut init = workspace.init(&farm, &format!("--pool jax --bazel-version {written_for}"));
    fs::write(farm.path("netrc"), "default login anonymous password none\n").unwrap();
    output_of(init.env("XDG_CACHE_HOME", farm.path("cache")).env("NETRC", farm.path("netrc")));
    assert_eq!(fs::read(workspace.path(".bazelrc")).unwrap() == bazelrc, reads_personal);
    assert!(!fs::read_to_string(workspace.path(".headroom/bazelrc")).unwrap().contains("toolchain"));

    workspace.append(".jax_configure.bazelrc", &configured.join("\n"));
    let build = Build::start(workspace.command(&format!("test //... {flags}"))).await.success();
    assert!(build.all("remote") >= 8);
    workspace.run("shutdown");
    assert!(
        json_of(&mut farm.command("history")).as_array().unwrap().iter().all(|entry| entry["pool"] == "jax")
    );

    let token = read_token(farm.connect.token_file.as_ref().unwrap());
    let written =
        files_under(&workspace.path(".headroom")).into_iter().map(|path| fs::read_to_string(path).unwrap());
    assert!(!written.chain([build.log]).any(|text| text.contains(&token)));
}

#[tokio::test]
#[ignore = "make test-bazel runs it"]
async fn the_config_may_be_given_twice() {
    let (strategy, configured) = ("build --spawn_strategy=local", &["build --config=headroom"]);
    runs_remotely(Release {
        version: "0.6.0",
        bazel: DEFAULT_BAZEL,
        strategy,
        configured,
        flags: "--config=headroom",
    })
    .await;
}

#[tokio::test]
#[ignore = "make test-bazel runs it"]
async fn other_releases_run_remotely() {
    let (standalone, local, config) =
        ("build --spawn_strategy=standalone", "build --spawn_strategy=local", "--config=headroom");
    for (version, bazel, strategy, configured, flags) in [
        ("0.3.14", "4.2.2", standalone, &[LOCAL_GENRULES][..], config),
        ("0.3.16", "5.4.1", standalone, &[LOCAL_GENRULES, "common --config=headroom"], ""),
        ("0.4.10", "5.4.1", standalone, &[LOCAL_GENRULES, "build --config=headroom"], ""),
        ("0.4.35", "6.5.0", local, &[LOCAL_GENRULES, "build --config=headroom"], ""),
        ("0.4.36", "6.5.0", local, &["build --config=headroom"], config),
        ("0.9.0", DEFAULT_BAZEL, "common --spawn_strategy=local", &["build --config=headroom"], ""),
    ] {
        runs_remotely(Release { version, bazel, strategy, configured, flags }).await;
    }
}

#[tokio::test]
async fn status_says_why_jax_runs_nothing_without_init() {
    let (farm, workspace) =
        (Farm::up(""), checkout(DEFAULT_BAZEL, "0.9.0", &["common --spawn_strategy=local"]));
    let build =
        Build::start(workspace.command(&format!("build //:answer --remote_executor={}", farm.url))).await;
    build.success().all("local");
    assert_contains(
        &output_of(&mut farm.command("status")),
        &["has run nothing here", "--spawn_strategy=remote,local"],
    );
}

/// A macro that declares tests as JAX's does: GPU tests are local unless the repository rules see the variable
/// `REMOTE_GPU_TESTING`.
const MACRO: &str = r#"
load("@remote_gpu//:setting.bzl", "IS_REMOTE")

def jax_multiplatform_test(name, tags = []):
    for backend in ["cpu", "gpu", "tpu"]:
        is_gpu = backend == "gpu"
        native.sh_test(
            name = name + "_" + backend,
            srcs = ["devices.sh"],
            tags = tags + (["local"] if is_gpu and not IS_REMOTE else []),
            exec_properties = {"dockerRuntime": "nvidia", "Pool": "gpu-pool"} if is_gpu and IS_REMOTE else {},
        )
"#;
const REPOSITORY: &str = r#"
def _configure(ctx):
    ctx.file("BUILD")
    ctx.file("setting.bzl", "IS_REMOTE = %s" % (ctx.os.environ.get("REMOTE_GPU_TESTING") == "1"))

configure = repository_rule(_configure, environ = ["REMOTE_GPU_TESTING"])
"#;
const TESTS: &str = r#"
load(":macro.bzl", "jax_multiplatform_test")

jax_multiplatform_test(
    name = "api_test",
)

jax_multiplatform_test(
    name = "pmap_test",
    tags = ["multiaccelerator"],
)
"#;

async fn tests_get_their_devices(bazel: &'static str) {
    let (gpus, tpus) = (FakeHost::new().gpus(2), FakeHost::new().tpu_chips(4, "0x0063"));
    let farm = Farm::server("");
    let _workers = [
        farm.worker("plain", "").await,
        farm.worker("gpu", &format!("--pool a100 {}", gpus.flag())).await,
        farm.worker("tpu", &format!("--pool v5e {}", tpus.flag())).await,
    ];
    let workspace = checkout(bazel, "0.9.0", &["build --spawn_strategy=local", PERSONAL]);
    workspace
        .append("WORKSPACE", "load('//tests:repository.bzl', 'configure')\nconfigure(name = 'remote_gpu')");
    for (name, text) in [("macro.bzl", MACRO), ("repository.bzl", REPOSITORY), ("BUILD", TESTS)] {
        workspace.append(&format!("tests/{name}"), text);
    }
    host::write_script(
        &workspace.path("tests/devices.sh"),
        "echo \"gpus=$CUDA_VISIBLE_DEVICES; chips=$TPU_VISIBLE_CHIPS;\"",
    );
    output_of(&mut workspace.init(&farm, ""));

    workspace.with_config("test //tests:all").await.success().all("remote");
    for (test, devices) in [
        ("api_test_cpu", "gpus=; chips=;"),
        ("api_test_gpu", "gpus=0; chips=;"),
        ("api_test_tpu", "gpus=; chips=0;"),
        ("pmap_test_cpu", "gpus=; chips=;"),
        ("pmap_test_gpu", "gpus=0,1; chips=;"),
        ("pmap_test_tpu", "gpus=; chips=0,1,2,3;"),
    ] {
        let log =
            fs::read_to_string(workspace.path(&format!("bazel-testlogs/tests/{test}/test.log"))).unwrap();
        assert_contains(&log, &[devices]);
    }
}

#[tokio::test]
async fn gpu_and_tpu_tests_get_the_devices_that_they_need() {
    tests_get_their_devices(DEFAULT_BAZEL).await;
}

#[tokio::test]
#[ignore = "make test-bazel runs it"]
async fn gpu_and_tpu_tests_get_their_devices_in_bazel_5_and_6() {
    tests_get_their_devices("5.4.1").await;
    tests_get_their_devices("6.5.0").await;
}

fn warnings(farm: &Farm, version: &str, bazelrc: &str) -> (String, serde_json::Value) {
    let source = format!("__version__ = \"{version}\"");
    let checkout =
        FakeHost::new().file("WORKSPACE", "").file("jax/version.py", &source).file(".bazelrc", bazelrc);
    let outcome = json_of(farm.command("init --jax --bazel-version 7").arg(checkout.path("jax")));
    (outcome["warnings"].to_string(), outcome["command"].clone())
}

#[tokio::test]
async fn jax_is_warned_of_another_architecture() {
    let (warnings, command) = warnings(&Farm::up("--fact arch=s390x"), "0.4.10", "");
    assert_contains(&warnings, &["run it on a s390x host", "uses the client's compiler"]);
    assert_eq!(command, "python build/build.py --bazel_options=--config=headroom");
}

#[tokio::test]
async fn the_hermetic_clangs_needs_are_checked() {
    let hermetic = "common --repo_env USE_HERMETIC_CC_TOOLCHAIN=1";
    let bare = FakeHost::new();
    let old = Farm::up(&format!("--fact arch=x86_64 --fact glibc=2.17 {}", bare.flag()));
    assert_contains(&warnings(&old, "0.9.0", hermetic).0, &["needs glibc 2.27", "needs python3", "--image"]);
    let with_python = FakeHost::new().script("/usr/bin/python3", "");
    let new = Farm::up(&format!("--fact arch=x86_64 --fact glibc=2.28 {}", with_python.flag()));
    assert!(!warnings(&new, "0.9.0", hermetic).0.contains("--image"));
}
