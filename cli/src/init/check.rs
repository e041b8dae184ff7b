//! `headroom init --check` builds one tiny target, and says whether it ran on the farm. The build blocks.

use std::{
    collections::VecDeque,
    fs,
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
use headroom_proto::platform::Version;
use serde::Serialize;
use serde_json::json;

use super::{GENERATED_DIR, starlark, workspace::Workspace};

/// The number of Bazel's last lines that are searched for the cause of a failure.
const MAX_LINES: usize = 500;

/// The messages that Bazel prints for known failures, each with what the user should do about it.
const KNOWN_FAILURES: [(&str, &str); 9] = [
    (
        "Config value 'headroom' is not defined",
        "Bazel does not read .headroom/bazelrc. Run `headroom init`, and check that nothing passes --noworkspace_rc",
    ),
    (
        "Unrecognized option",
        "this Bazel lacks a flag that it was given. If that is in .headroom/bazelrc, run `headroom init` with this Bazel's --bazel-version",
    ),
    (
        "UNAUTHENTICATED",
        "the farm does not accept Bazel's token. Run `headroom init` with a valid --token-file",
    ),
    (
        "PERMISSION_DENIED",
        "the token may not execute actions in this instance. Check --instance, or ask for another token",
    ),
    (
        "Run `headroom init` again",
        "the pool's compiler or system has changed. Run `headroom init` again, with the same flags",
    ),
    ("no worker", "the pool has no worker. Start one with `headroom worker`"),
    (
        "Failed to query remote execution capabilities",
        "Bazel cannot reach the farm. Check that it is up, and that --remote_executor in .headroom/bazelrc names it",
    ),
    ("UNAVAILABLE", "Bazel cannot reach the farm. Check that it is up with `headroom status`"),
    ("headroom: ", "an action failed on the farm, for the reason that its line above gives"),
];

#[derive(Serialize)]
pub struct CheckResult {
    pub ran_on_farm: bool,
    /// A sentence for the user: how many actions ran, or why they did not.
    pub message: String,
}

/// Builds a new package in the workspace with the program `bazel`, and deletes it again.
pub fn run(
    workspace: &Workspace,
    bazel: &Path,
    version: &Version,
    has_compiler: bool,
) -> Result<CheckResult> {
    let root = &workspace.root;
    // The package's random name keeps its actions out of every cache.
    let package = tempfile::Builder::new().prefix("check-").tempdir_in(root.join(GENERATED_DIR))?;
    fs::write(package.path().join("BUILD.bazel"), build_file(version, has_compiler))?;
    fs::write(package.path().join("hello.cc"), "#include <iostream>\nint main() { std::cout << 42; }\n")?;
    let name = package.path().file_name().unwrap_or_default().to_string_lossy();

    let mut command = Command::new(bazel);
    command.args(["build", "--config=headroom", "--experimental_convenience_symlinks=ignore"]);
    // These flags make Bazel report an absent farm at once, and not after a minute or a local build.
    command.args(["--remote_retries=1", "--noremote_local_fallback", "--color=no", "--curses=no"]);
    // The workspace's own filters must not hide the target, or Bazel's count of its actions.
    command.args([
        "--build",
        "--build_tag_filters=",
        "--nobuild_tests_only",
        "--ui_event_filters=+info,+error",
    ]);
    command.arg(format!("//{GENERATED_DIR}/{name}:check"));
    let child =
        command.current_dir(root).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
    let mut child = child
        .with_context(|| format!("cannot run {}. Name Bazel's program with --bazel", bazel.display()))?;
    let mut last_lines = VecDeque::new();
    for line in child.stderr.take().into_iter().flat_map(|stderr| BufReader::new(stderr).split(b'\n')) {
        let line = String::from_utf8_lossy(&line?).into_owned();
        eprintln!("{line}");
        last_lines.push_back(line);
        if last_lines.len() > MAX_LINES {
            last_lines.pop_front();
        }
    }
    if !child.wait()?.success() {
        return Ok(failure(&explain_failure(last_lines.make_contiguous())));
    }
    let counts = last_lines.iter().rev().find_map(|line| line.split_once(" processes: "));
    Ok(check_strategies(counts.map_or("", |(_, counts)| counts), workspace))
}

fn build_file(version: &Version, has_compiler: bool) -> String {
    if !has_compiler {
        return starlark::call("genrule", &json!({ "name": "check", "outs": ["out"], "cmd": "echo 42 >$@" }));
    }
    let load =
        if version.major() >= 9 { "load(\"@@rules_cc+//cc:cc_binary.bzl\", \"cc_binary\")\n" } else { "" };
    let run = json!({ "name": "check", "tools": ["hello"], "outs": ["out"], "cmd": "$(location hello) >$@" });
    [
        load,
        &starlark::call("cc_binary", &json!({ "name": "hello", "srcs": ["hello.cc"] })),
        &starlark::call("genrule", &run),
    ]
    .concat()
}

fn failure(why: &str) -> CheckResult {
    CheckResult { ran_on_farm: false, message: format!("The check did not run on the farm: {why}.") }
}

fn explain_failure(lines: &[String]) -> String {
    // `--announce_rc` prints the flags, which are no evidence.
    let lines = || lines.iter().filter(|line| !line.starts_with("INFO:") && !line.starts_with("  '"));
    let known = KNOWN_FAILURES.iter().find(|(symptom, _)| lines().any(|line| line.contains(symptom)));
    let first_error =
        || lines().find_map(|line| line.strip_prefix("ERROR: ")).unwrap_or("see its output above");
    known.map_or_else(
        || format!("Bazel failed: {}", first_error().trim_end_matches('.')),
        |(_, advice)| (*advice).into(),
    )
}

/// Decides whether the build ran on the farm, from Bazel's count of actions by strategy, such as `5 internal, 3
/// remote.`
fn check_strategies(counts: &str, workspace: &Workspace) -> CheckResult {
    let strategies = || counts.trim_end_matches('.').split(", ").filter_map(|count| count.split_once(' '));
    let is_local =
        |strategy: &str| !["internal", "remote"].contains(&strategy) && !strategy.ends_with("cache hit");
    let modifiers = workspace.bazelrc.default_values("modify_execution_info");
    let forbidding =
        modifiers.iter().find(|modifier| modifier.contains("+no-remote") || modifier.contains("+local"));
    match (
        strategies().find(|(_, strategy)| is_local(strategy)),
        strategies().find(|(_, strategy)| *strategy == "remote"),
        forbidding,
    ) {
        (Some(_), _, Some(modifier)) => {
            failure(&format!("the workspace keeps its actions local with --modify_execution_info={modifier}"))
        }
        (Some((count, strategy)), ..) => failure(&format!(
            "{count} of its actions ran with the strategy \"{strategy}\". If the workspace set that after `headroom init`, \
             run `headroom init` again. Otherwise remove it from ~/.bazelrc or /etc/bazel.bazelrc"
        )),
        (None, None, _) => {
            failure("Bazel ran no action. Look at the flags that `bazel build --announce_rc` lists")
        }
        (None, Some((count, _)), _) => CheckResult {
            ran_on_farm: true,
            message: format!(
                "The check ran on the farm: {count} of its actions were remote, and none was local."
            ),
        },
    }
}
