//! Tests `headroom init`, and real Bazel with the files that it writes.

use std::{collections::BTreeMap, fs, path::PathBuf};

use crate::harness::{
    bazel::{Build, DEFAULT_BAZEL, Workspace},
    host::FakeHost,
    *,
};

/// Checks that this version of Bazel builds with the pool's compiler, and never runs the client's own.
async fn builds_with_the_pools_compiler(version: &'static str) {
    let site = FakeHost::new()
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
    builds_with_the_pools_compiler(DEFAULT_BAZEL).await;
}

#[tokio::test]
#[ignore = "make test-bazel runs it"]
async fn a_client_with_no_compiler_builds_with_the_pools_in_bazel_4_5_6_and_8() {
    for version in ["4.2.2", "5.4.1", "6.5.0", "8.7.0"] {
        builds_with_the_pools_compiler(version).await;
    }
}

fn contents(workspace: &FakeHost) -> BTreeMap<PathBuf, (Vec<u8>, std::time::SystemTime)> {
    let state = |path: &PathBuf| (fs::read(path).unwrap(), path.metadata().unwrap().modified().unwrap());
    files_under(&workspace.path("ws")).into_iter().map(|path| (path.clone(), state(&path))).collect()
}

#[tokio::test]
async fn init_keeps_a_users_lines_and_a_second_run_changes_nothing() {
    let farm = Farm::up("");
    let own = "\u{feff}build -c opt\r\n# try-import %workspace%/.headroom/bazelrc";
    let workspace = FakeHost::new().file("ws/.bazelrc", own).file("ws/.bazelversion", "7.4.1\r\n");
    let init = |flags: &str| farm.command(&format!("init {} {flags}", workspace.path("ws").display()));
    assert_contains(&error_of(&mut init("")), &["not in a Bazel workspace"]);
    fs::write(workspace.path("ws/MODULE.bazel"), "").unwrap();
    assert_contains(&error_of(&mut init("--jax")), &["not a checkout of JAX"]);
    assert_contains(&error_of(&mut init("--pool defaul")), &["Did you mean \"default\"?"]);
    assert_eq!(contents(&workspace).len(), 3);

    assert_eq!(json_of(&mut init(""))["warnings"], serde_json::json!([]));
    let bazelrc = fs::read_to_string(workspace.path("ws/.bazelrc")).unwrap();
    assert_eq!(bazelrc, format!("{own}\r\n\r\ntry-import %workspace%/.headroom/bazelrc\r\n"));
    let before = contents(&workspace);
    assert_contains(&output_of(&mut init("")), &["Nothing had to change"]);
    assert_eq!(contents(&workspace), before);

    assert_eq!(json_of(&mut init("--instance team"))["changed"].as_array().unwrap().len(), 1);
    let generated = workspace.path("ws/.headroom/toolchain.bzl");
    fs::write(&generated, fs::read_to_string(&generated).unwrap() + "# Mine.\n").unwrap();
    let before = contents(&workspace);
    assert_contains(
        &error_of(&mut init("")),
        &["toolchain.bzl has lines that `headroom init` did not write"],
    );
    assert_eq!(contents(&workspace), before);
}

/// Checks that `headroom init` overrides each kind of strategy flag, and that `--check` agrees.
async fn overrides_strategies_and_checks(version: &'static str) {
    let farm = Farm::with_auth("server --allow-unsandboxed", "");
    let _worker = farm.worker("node", "--slots 2").await;
    let workspace = Workspace::of(version, "example");
    workspace.append(
        ".bazelrc",
        "build --spawn_strategy standalone --genrule_strategy=local --define=a=it's\r\n\
         build --build_tag_filters=-none --execution_log_binary_file=execution.log # A comment.\r\n\
         build --strategy=CppLink=sandboxed,local \\\r\n  '--strategy_regexp=Compiling greet=local'\r\n\
         build:macos --strategy=CppCompile=darwin-sandbox\r\n\
         import %workspace%/more.bazelrc",
    );
    workspace
        .append("more.bazelrc", "test --strategy=TestRunner=local\nbuild --disk_cache=%workspace%/../disk");
    workspace
        .append("more.bazelrc", "build --remote_cache=grpc://127.0.0.1:1 --remote_instance_name=elsewhere");
    let init = |flags: &str| {
        let mut command = workspace.init(&farm, flags);
        command.arg("--bazel").arg(workspace.program());
        command
    };
    assert_contains(&output_of(&mut init("--check")), &["wrote", "The check ran on the farm"]);
    assert!(workspace.with_config("test //... --config=headroom").await.success().all("remote") >= 8);

    for (line, phrase) in [
        (
            "build --strategy=CppArchive=local --strategy_regexp=hello=local",
            "ran with the strategy \"local\"",
        ),
        ("build --modify_execution_info=CppCompile=+no-remote", "keeps its actions local"),
        ("build --no_such_flag", "lacks a flag"),
    ] {
        workspace.append(".bazelrc", line);
        let output = init("--check").output().unwrap();
        assert_eq!(output.status.code(), Some(6));
        assert_contains(&String::from_utf8_lossy(&output.stderr), &["did not run on the farm", phrase]);
    }
    assert!(!files_under(&workspace.path(".headroom")).iter().any(|path| path.ends_with("hello.cc")));
}

#[tokio::test]
async fn a_workspaces_strategies_are_overridden_and_check_says_so() {
    overrides_strategies_and_checks(DEFAULT_BAZEL).await;
}

#[tokio::test]
#[ignore = "make test-bazel runs it"]
async fn a_workspaces_strategies_are_overridden_in_bazel_4_5_6_and_8() {
    for version in ["4.2.2", "5.4.1", "6.5.0", "8.7.0"] {
        overrides_strategies_and_checks(version).await;
    }
}

#[tokio::test]
async fn check_alone_keeps_the_set_up_and_says_that_the_farm_is_gone() {
    let (mut farm, workspace) = (Farm::up("--pool lab"), Workspace::empty(DEFAULT_BAZEL));
    output_of(&mut workspace.init(&farm, "--instance team"));
    let before = fs::read(workspace.path(".headroom/bazelrc")).unwrap();
    let check = |bazel: PathBuf| {
        let mut command = headroom();
        command
            .args(["init", "--check", "--bazel-version", DEFAULT_BAZEL, "--bazel"])
            .arg(bazel)
            .arg(workspace.path(""));
        command
    };
    assert_eq!(json_of(&mut check(workspace.program()))["check"]["ran_on_farm"], true);
    assert_contains(&error_of(&mut check("/no/bazel".into())), &["Name Bazel's program with --bazel"]);
    farm.server.end(rustix::process::Signal::TERM);
    assert_contains(&error_of(&mut check(workspace.program())), &["Bazel cannot reach the farm"]);
    assert_eq!(fs::read(workspace.path(".headroom/bazelrc")).unwrap(), before);
}

#[tokio::test]
async fn a_workspace_keeps_its_own_toolchain_and_no_other_is_taken_for_one() {
    let farm = Farm::up("");
    let llvm = "bazel_dep(name = 'toolchains_llvm')\nregister_toolchains('@llvm_toolchain//:all')";
    let cuda = "build:cuda --crosstool_top=@local_config_cuda//crosstool:toolchain";
    for (module, bazelrc, flags, keeps) in [
        (llvm, "", "", true),
        (llvm, "", "--toolchain Pool", false),
        (llvm, "", "--compiler gcc", false),
        ("register_toolchains(\n  \"//toolchain:cc_linux\",\n)", "", "", true),
        ("register_toolchains('@rules_ml_toolchain//cc:linux_x86_64_linux_x86_64')", "", "", true),
        ("", "build --extra_toolchains=//tools:clang-17", "", true),
        ("", &format!("{cuda}\nbuild --config=cuda"), "", true),
        ("", "", "--toolchain workspace", true),
        ("register_toolchains('//own:all')", "", "", true),
        ("include('//own:llvm.MODULE.bazel')", "", "", true),
        ("nixpkgs_cc_configure(name = 'nix')", "", "", true),
        ("", "build --repo_env=CC=/opt/arm/bin/aarch64-linux-gnu-gcc", "", true),
        ("", "build --client_env=CC=icx", "", true),
        ("", cuda, "", false),
        (
            "",
            "coverage --crosstool_top=//own\nbuild --crosstool_top=@bazel_tools//tools/cpp:toolchain",
            "",
            false,
        ),
        (
            "register_toolchains('@rules_foreign_cc//toolchains:all', '@rules_python//python/cc:all')",
            "",
            "",
            false,
        ),
        ("", "build --repo_env=CC=gcc", "", false),
        ("# register_toolchains('@llvm_toolchain//:all')", "", "", false),
        ("register_toolchains('@python_3_11//:all', '@local_config_cc_toolchains//:all')", "", "", false),
        ("bazel_dep(name = 'toolchains_llvm', dev_dependency = True)", "", "", false),
    ] {
        let workspace = FakeHost::new().file("MODULE.bazel", module).file(".bazelrc", bazelrc);
        let workspace =
            workspace.file("own/BUILD", "cc_toolchain(name = 'mine')").file("own/llvm.MODULE.bazel", llvm);
        let outcome =
            json_of(farm.command(&format!("init --bazel-version 7 {flags}")).arg(workspace.path("")));
        assert_eq!(
            outcome["toolchain"].as_str().unwrap().contains("keeps"),
            keeps,
            "{module}{bazelrc}{flags}"
        );
        let written = fs::read_to_string(workspace.path(".headroom/bazelrc")).unwrap();
        assert_eq!(written.contains("--extra_toolchains"), !keeps);
    }
}

#[tokio::test]
async fn xla_and_tensorflow_keep_their_tracked_files() {
    let farm = Farm::up("");
    for (marker, name) in [("xla/xla_data.proto", "XLA"), ("tensorflow/tensorflow.bzl", "TensorFlow")] {
        let bazelrc = "try-import %workspace%/.bazelrc.user\n";
        let checkout = FakeHost::new().file("WORKSPACE", "").file(marker, "").file(".bazelrc", bazelrc);
        let output = output_of(farm.command("init --bazel-version 6").arg(checkout.path("")));
        assert_contains(&output, &[&format!("{name} compiles with the pool's gcc"), ".bazelrc.user"]);
        assert_eq!(fs::read_to_string(checkout.path(".bazelrc")).unwrap(), bazelrc);
    }
}

#[tokio::test]
async fn init_warns_of_what_it_cannot_tell_and_of_options_that_it_drops() {
    let (farm, workspace) =
        (Farm::up(""), FakeHost::new().file("MODULE.bazel", "register_toolchains('@vendor//:all')"));
    let warnings = |flags: &str| {
        json_of(farm.command(&format!("init --bazel-version 7 {flags}")).arg(workspace.path("")))["warnings"]
            .to_string()
    };
    assert_contains(&warnings(""), &["@vendor//:all", "--toolchain workspace"]);
    assert_eq!(warnings("--toolchain pool --instance physics"), "[]");
    assert_contains(
        &warnings("--toolchain pool"),
        &["had more options", "--instance physics --toolchain pool"],
    );
    assert_contains(&warnings("--bazel-version banana"), &["is no version of Bazel"]);
}

#[tokio::test]
async fn a_workspaces_target_properties_and_repository_rules_are_kept() {
    let farm = Farm::up("--env PATH=/usr/bin:/bin --fact rack=7");
    let (workspace, client) =
        (Workspace::empty(DEFAULT_BAZEL), FakeHost::new().script("bin/only-on-the-client", ""));
    workspace.append("WORKSPACE", "load('//:finder.bzl', 'finder')\nfinder(name = 'found')");
    workspace.append(
        "finder.bzl",
        "def _find(ctx):\n    ctx.file('BUILD', 'exports_files([\"tool\"])')\n    ctx.symlink(ctx.which('only-on-the-client'), 'tool')\n\
         finder = repository_rule(_find)",
    );
    workspace.append(
        "BUILD",
        "platform(name = 'arm', constraint_values = ['@platforms//cpu:armv7'])\n\
         genrule(name = 'for_arm', srcs = ['@found//:tool'], outs = ['out'], cmd = select({'@platforms//cpu:armv7': 'touch $@'}))",
    );
    workspace
        .append(".bazelrc", "build:arm --platforms=//:arm\nbuild --remote_default_exec_properties=rack=7");
    output_of(&mut workspace.init(&farm, ""));
    let mut command = workspace.command("build :for_arm --config=arm --config=headroom");
    command.env("PATH", format!("{}:{}", client.path("bin").display(), std::env::var("PATH").unwrap()));
    assert_eq!(Build::start(command).await.success().all("remote"), 1);
    assert_contains(
        &fs::read_to_string(workspace.path(".headroom/BUILD.bazel")).unwrap(),
        &["\"rack\": \"7\""],
    );
}
