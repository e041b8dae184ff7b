//! `headroom init`, and real Bazel with what it writes.

use std::{collections::BTreeMap, fs, path::PathBuf};

use crate::harness::{
    bazel::{Build, USUAL, Workspace},
    host::Host,
    *,
};

/// The client's own compiler is never asked.
async fn builds_with_the_pools_compiler(version: &'static str) {
    let site = Host::new()
        .script("/my tools/gcc", r#"exec "$(PATH=${PATH#*:} command -v gcc)" -DFROM_THE_POOL "$@""#);
    let farm = Farm::server("");
    let mut program = headroom();
    program.env("PATH", format!("{}:{}", site.path("my tools").display(), std::env::var("PATH").unwrap()));
    let _worker = farm.worker_from(program, "worker", "--pool site --slots 2 --env PATH").await;
    let workspace = Workspace::of(version, "example");
    workspace.append("greet.cc", "#ifndef FROM_THE_POOL\n#error\n#endif");
    output_of(&mut workspace.init(&farm, ""));
    let mut command = workspace.command("test //... --config=headroom -c opt");
    command.env("CC", "/no/such/compiler");
    assert!(Build::start(command).await.success().all("remote") >= 8);
}

#[tokio::test]
async fn a_client_with_no_compiler_builds_with_the_pools() {
    builds_with_the_pools_compiler(USUAL).await;
}

#[tokio::test]
#[ignore = "make test-bazel runs it"]
async fn so_do_bazel_6_and_8() {
    builds_with_the_pools_compiler("6.5.0").await;
    builds_with_the_pools_compiler("8.7.0").await;
}

fn contents(workspace: &Host) -> BTreeMap<PathBuf, (Vec<u8>, std::time::SystemTime)> {
    let state = |path: &PathBuf| (fs::read(path).unwrap(), path.metadata().unwrap().modified().unwrap());
    files_under(&workspace.path("ws")).into_iter().map(|path| (path.clone(), state(&path))).collect()
}

#[tokio::test]
async fn init_keeps_a_users_lines_and_a_second_run_changes_nothing() {
    let farm = Farm::up("");
    let own = "\u{feff}build -c opt\r\n# try-import %workspace%/.headroom/bazelrc";
    let workspace = Host::new().file("ws/.bazelrc", own).file("ws/.bazelversion", "7.4.1\r\n");
    let init = |flags: &str| farm.command(&format!("init {} {flags}", workspace.path("ws").display()));
    assert_says(&complaint_of(&mut init("")), &["not in a Bazel workspace"]);
    fs::write(workspace.path("ws/MODULE.bazel"), "").unwrap();
    assert_says(&complaint_of(&mut init("--jax")), &["not a checkout of JAX"]);
    assert_says(&complaint_of(&mut init("--pool defaul")), &["Did you mean \"default\"?"]);
    assert_eq!(contents(&workspace).len(), 3);

    assert_says(&json_of(&mut init("")).to_string(), &["bazel_dep(name = \\\"platforms\\\""]);
    let bazelrc = fs::read_to_string(workspace.path("ws/.bazelrc")).unwrap();
    assert_eq!(bazelrc, format!("{own}\r\n\r\ntry-import %workspace%/.headroom/bazelrc\r\n"));
    let before = contents(&workspace);
    assert_says(&output_of(&mut init("")), &["Nothing had to change"]);
    assert_eq!(contents(&workspace), before);

    assert_eq!(json_of(&mut init("--instance team"))["changed"].as_array().unwrap().len(), 1);
    let generated = workspace.path("ws/.headroom/toolchain.bzl");
    fs::write(&generated, fs::read_to_string(&generated).unwrap() + "# Mine.\n").unwrap();
    let before = contents(&workspace);
    assert_says(
        &complaint_of(&mut init("")),
        &["toolchain.bzl has lines that `headroom init` did not write"],
    );
    assert_eq!(contents(&workspace), before);
}

/// `strategy` is the line of JAX's .bazelrc, and `configured` what its build.py writes.
async fn jax_runs_remotely(bazel: &'static str, version: &str, strategy: &str, configured: &str) {
    let farm = Farm::server("");
    let _workers = [farm.worker("plain", "").await, farm.worker("chosen", "--pool jax --slots 2").await];
    let workspace = Workspace::of(bazel, "example");
    fs::create_dir(workspace.path("jax")).unwrap();
    workspace
        .append("jax/version.py", &format!("_version = \"{version}\"\n__version__ = _get_version_string()"));
    workspace.append(
        ".bazelrc",
        &format!(
            "{strategy}\ntry-import %workspace%/.jax_configure.bazelrc\ntry-import %workspace%/.bazelrc.user"
        ),
    );
    workspace.append(".jax_configure.bazelrc", configured);
    let bazelrc = fs::read(workspace.path(".bazelrc")).unwrap();

    Build::start(workspace.command(&format!("build //:hello --remote_executor={}", farm.url)))
        .await
        .success()
        .all("local");
    assert_says(
        &output_of(&mut farm.command("status")),
        &["has run nothing here", "--spawn_strategy=remote,local"],
    );
    assert_says(&complaint_of(&mut workspace.init(&farm, "")), &["Add --jax"]);
    workspace.run("clean");
    output_of(&mut workspace.init(&farm, "--jax --pool jax"));
    assert_eq!(fs::read(workspace.path(".bazelrc")).unwrap(), bazelrc);
    assert!(!fs::read_to_string(workspace.path(".headroom/bazelrc")).unwrap().contains("toolchain"));
    assert!(workspace.with_config("build //:hello").await.success().all("remote") >= 4);
    assert!(
        json_of(&mut farm.command("history")).as_array().unwrap().iter().all(|entry| entry["pool"] == "jax")
    );
}

#[tokio::test]
async fn jaxs_present_strategy_is_overridden() {
    jax_runs_remotely(USUAL, "0.9.0", "common --spawn_strategy=local", "").await;
}

#[tokio::test]
#[ignore = "make test-bazel runs it"]
async fn jaxs_earlier_strategies_are_overridden() {
    let genrules = "build --strategy=Genrule=standalone";
    jax_runs_remotely("6.5.0", "0.4.30", "build --spawn_strategy=standalone", genrules).await;
    jax_runs_remotely("6.5.0", "0.4.35", "build --spawn_strategy=local", genrules).await;
    jax_runs_remotely(USUAL, "0.6.2", "build --spawn_strategy=local", "").await;
}

#[tokio::test]
async fn jax_is_warned_of_another_architecture() {
    let farm = Farm::up("--fact arch=s390x");
    let checkout = Host::new()
        .file("WORKSPACE", "")
        .file("jax/version.py", "__version__ = \"0.4.10\"")
        .file(".bazelversion", "5.1.1");
    let outcome = json_of(farm.command("init --jax").arg(checkout.path("jax")));
    assert_says(&outcome["warnings"].to_string(), &["run it on a s390x host", "uses the client's compiler"]);
    assert_eq!(outcome["command"], "python build/build.py --bazel_options=--config=headroom");
    assert!(!fs::read_to_string(checkout.path(".headroom/bazelrc")).unwrap().contains("eviction_retries"));
}
