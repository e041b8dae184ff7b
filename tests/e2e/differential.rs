//! Runs the workspaces of tests/workloads/corpus under Bazel's own toolchain and on the farm, and compares.
//!
//! A case is one file. Each `-- NAME --` line begins a file of its workspace, and these keys may come before:
//!
//! | Key | Meaning |
//! |---|---|
//! | `run` | Bazel's arguments. The default is `build :all` |
//! | `exit` | Bazel's exit code. The default is 0 |
//! | `show` | A shell command that runs afterwards, whose output is compared too |
//! | `says` | Text that the output of Bazel or of `show` must hold. `\n` stands for a new line |
//! | `varies` | The endings of the outputs that differ between two local builds too |
//! | `only` | The one compiler that the case is for |
//!
//! The variable CASE selects the cases whose names hold its value.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use crate::harness::{
    bazel::{Build, DEFAULT_BAZEL, Workspace, workload},
    *,
};

/// A user id that /etc/passwd lacks, as it lacks a user from LDAP.
const UNNAMED_USER: u32 = 54321;
/// The endings of outputs that are not compared, because Bazel writes them itself or they hold the path of the output
/// base.
const IGNORED_SUFFIXES: [&str; 6] = [".params", ".cppmap", ".d", "manifest", "MANIFEST", "repo_mapping"];

struct Case {
    name: String,
    keys: BTreeMap<String, String>,
    files: Vec<(String, String)>,
}

impl Case {
    fn read(path: &Path) -> Self {
        let name = path.file_stem().unwrap().to_str().unwrap().into();
        let mut case = Self { name, keys: BTreeMap::new(), files: Vec::new() };
        for line in fs::read_to_string(path).unwrap().lines() {
            if let Some(name) = line.strip_prefix("-- ").and_then(|rest| rest.strip_suffix(" --")) {
                case.files.push((name.into(), String::new()));
            } else if let Some((_, text)) = case.files.last_mut() {
                text.extend([line, "\n"]);
            } else if !line.starts_with('#') {
                let (key, value) = line.split_once(": ").unwrap();
                assert!(["run", "exit", "show", "says", "varies", "only"].contains(&key), "{line}");
                case.keys.insert(key.into(), value.into());
            }
        }
        case
    }

    fn key<'a>(&'a self, key: &str, default: &'a str) -> &'a str {
        self.keys.get(key).map_or(default, String::as_str)
    }

    /// Returns whether the case runs with `compiler`. A case that compiles nothing runs only once, with gcc.
    fn is_for(&self, compiler: &str) -> bool {
        let has_cpp = self.files.iter().any(|(name, text)| name == "BUILD" && text.contains("cc_"));
        self.key("only", if has_cpp { compiler } else { "gcc" }) == compiler
    }

    fn install(&self, workspace: &Workspace) {
        fs::create_dir(workspace.path(&self.name)).unwrap();
        for (name, text) in &self.files {
            let path = workspace.path(&self.name).join(name);
            fs::write(&path, text).unwrap();
            if text.starts_with("#!") {
                fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
            }
        }
    }

    /// Runs Bazel with the variable CC set to `cc`. Returns the build, and a description of each thing that is
    /// compared.
    async fn run(&self, workspace: &Workspace, cc: &Path, flags: &str) -> (Build, BTreeMap<String, String>) {
        let mut command = workspace.command(&format!("{} {flags}", self.key("run", "build :all")));
        command.current_dir(workspace.path(&self.name)).env("CC", cc).env_remove("TMPDIR");
        let build = Build::start(command).await;
        let shown =
            Command::new("sh").args(["-c", self.key("show", "")]).current_dir(workspace.path("")).output();
        let shown = String::from_utf8_lossy(&shown.unwrap().stdout).into_owned();
        let says = [&*build.log, &build.output, &shown]
            .concat()
            .contains(&self.key("says", "").replace("\\n", "\n"));
        let mut produced = BTreeMap::from([
            ("(exit code)".into(), build.code.unwrap_or(-1).to_string()),
            ("(says it)".into(), says.to_string()),
            ("(shown)".into(), shown),
        ]);
        let bin = workspace.path("bazel-bin").join(&self.name);
        for path in files_under(&bin) {
            let name = path.strip_prefix(&bin).unwrap().to_string_lossy().into_owned();
            if !name.contains(".runfiles/") && !IGNORED_SUFFIXES.iter().any(|end| name.ends_with(end)) {
                let varies = self.key("varies", "").split_whitespace().any(|end| name.ends_with(end));
                produced.insert(name, if varies { "present".into() } else { describe(&path) });
            }
        }
        (build, produced)
    }
}

/// Returns a file's text if that is short, its digest otherwise, or the target of a dangling link.
fn describe(path: &Path) -> String {
    match fs::read(path) {
        Ok(bytes) if bytes.len() < 200 => String::from_utf8_lossy(&bytes).into(),
        Ok(bytes) => DigestFunction::Sha256.digest(&bytes).to_string(),
        Err(_) => format!("-> {}", fs::read_link(path).unwrap().display()),
    }
}

/// Starts a sandboxed worker as a careless script would: with signals ignored, a file open and a strict umask.
async fn worker_with_inherited_state(farm: &Farm, variables: &str) -> Process {
    let program = unprivileged::headroom(farm, &["bwrap"]);
    let mut shell = Command::new("/bin/bash");
    shell
        .args(["-c", r#"trap '' HUP USR1; umask 077; exec "$0" "$@" 77</dev/null"#])
        .arg(program.get_program());
    shell.env_clear().envs(program.get_envs().filter_map(|(name, value)| Some((name, value?))));
    if unprivileged::is_root() {
        shell.uid(UNNAMED_USER).gid(UNNAMED_USER).current_dir("/");
    }
    let variables: Vec<_> = variables.lines().map(|variable| format!("--env={variable}")).collect();
    farm.worker_from(shell, "node", &format!("--sandbox auto --slots 2 --memory 2G {}", variables.join(" ")))
        .await
}

async fn compare(compiler: &str, program: &str) {
    let farm = Farm::server("allow-unauthenticated = true");
    let mut site = Command::new(workload("site.sh"));
    let variables = output_of(
        site.arg(farm.path("site")).arg(program).arg(unprivileged::accessible_tool(&farm, "ccache")),
    );
    let _worker = worker_with_inherited_state(&farm, &variables).await;

    let wanted = std::env::var("CASE").unwrap_or_default();
    let mut paths = files_under(&workload("corpus"));
    paths.sort();
    let cases = paths.iter().map(|path| Case::read(path));
    let cases: Vec<_> = cases.filter(|case| case.is_for(compiler) && case.name.contains(&wanted)).collect();
    assert!(cases.len() > 15 || !wanted.is_empty());
    let [local, remote] = [(); 2].map(|()| {
        let workspace = Workspace::empty(DEFAULT_BAZEL);
        workspace.append(".bazelrc", "build --spawn_strategy=local --incompatible_strict_action_env");
        for case in &cases {
            case.install(&workspace);
        }
        workspace
    });
    for variable in variables.lines() {
        local.append(".bazelrc", &format!("build --action_env={variable} --host_action_env={variable}"));
    }
    local.append(".bazelrc", &format!("build --action_env=CCACHE_DIR={}", local.path("../ccache").display()));
    output_of(&mut remote.init(&farm, &format!("--compiler {compiler}")));

    let (cc, mut differences) = (farm.path("site/sw/compiler/bin").join(compiler), Vec::new());
    for case in &cases {
        let ((local_build, expected), (remote_build, found)) = tokio::join!(
            case.run(&local, &cc, ""),
            case.run(&remote, Path::new("/no/compiler"), "--config=headroom --remote_download_outputs=all"),
        );
        let names: std::collections::BTreeSet<_> = expected.keys().chain(found.keys()).collect();
        let differing = names.into_iter().filter(|name| expected.get(*name) != found.get(*name)).take(5);
        let mut faults: Vec<_> = differing
            .map(|name| {
                format!("{name}: {:?} locally, {:?} on the farm", expected.get(name), found.get(name))
            })
            .collect();
        if expected["(exit code)"] != case.key("exit", "0") || expected["(says it)"] != "true" {
            faults.push("the local build is not as the case says".into());
        }
        if remote_build.succeeded && !remote_build.runner_counts().keys().any(|way| way.starts_with("remote"))
            || remote_build.ran_locally()
        {
            faults.push("it did not run on the farm".into());
        }
        if !faults.is_empty() {
            println!(
                "=== {}\n{}\n--- locally\n{}\n--- on the farm\n{}",
                case.name,
                faults.join("\n"),
                local_build.log,
                remote_build.log
            );
            differences.push(&case.name);
        }
    }
    println!("{} cases ran with {compiler}", cases.len());
    assert!(differences.is_empty(), "these differ: {differences:?}");
}

#[tokio::test]
async fn the_farm_gives_what_a_local_build_gives_with_gcc() {
    compare("gcc", "/usr/bin/gcc").await;
}

#[tokio::test]
#[ignore = "make test-bazel runs it"]
async fn the_farm_gives_what_a_local_build_gives_with_clang() {
    compare("clang", PathBuf::from(tool("clang")).join("bin/clang").to_str().unwrap()).await;
}
