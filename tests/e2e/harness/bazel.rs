//! Runs real Bazel in temporary workspaces.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use super::{Farm, output_of, repository, until};

/// The version of Bazel that `make test` uses.
pub const DEFAULT_BAZEL: &str = "7.7.1";

/// Returns the path of `name` in tests/workloads.
pub fn workload(name: &str) -> PathBuf {
    repository().join("tests/workloads").join(name)
}

/// Lets two compiles of [`Workspace::memory_heavy`] grow at the same time, and waits until the worker has parked or evicted one.
///
/// No compile ends until the test opens the gate `finish`.
pub async fn force_collision(farm: &Farm) {
    until("two tables are compiling", async || {
        let running = farm.status().await.workers.swap_remove(0).running;
        running
            .iter()
            .filter(|action| ["red.cc", "green.cc", "blue.cc"].iter().any(|name| action.name.contains(name)))
            .count()
            >= 2
    })
    .await;
    farm.open_gate("start");
    until("one gives way", async || {
        let counts = farm.counts().await;
        counts.parked + counts.evicted > 0
    })
    .await;
}

/// A temporary Bazel workspace with an output base of its own. Dropping it stops its Bazel server.
///
/// Methods that take `arguments` or `flags` split them at whitespace.
pub struct Workspace {
    version: &'static str,
    dir: tempfile::TempDir,
}

impl Workspace {
    /// Creates a workspace for this version of Bazel. `fill` is given its path, and must create the directory and its
    /// files.
    pub fn new(version: &'static str, fill: impl FnOnce(&Path)) -> Self {
        let workspace = Self { version, dir: tempfile::tempdir().unwrap() };
        fill(&workspace.path(""));
        workspace
    }

    /// Creates a workspace that has no targets, and in which this version of Bazel needs no network.
    pub fn empty(version: &'static str) -> Self {
        Self::new(version, |root| {
            _ = output_of(Command::new(workload("offline/init.sh")).arg(&version[..1]).arg(root));
        })
    }

    /// Creates a workspace that holds a copy of the directory `name` of tests/workloads.
    pub fn of(version: &'static str, name: &str) -> Self {
        let workspace = Self::empty(version);
        output_of(Command::new("cp").arg("-R").arg(workload(name).join(".")).arg(workspace.path("")));
        workspace
    }

    /// Creates a workspace from tests/workloads/hungry, whose three compiles each need several hundred MiB.
    ///
    /// The compiles wait for [`force_collision`] on `farm`.
    pub fn memory_heavy(farm: &Farm) -> Self {
        let (workspace, library) = (Self::of(DEFAULT_BAZEL, "hungry"), farm.path("gates.so"));
        super::host::compile(
            &library,
            &fs::read_to_string(workload("compile-gates.c")).unwrap(),
            "-shared -fPIC",
        );
        let (library, gates) = (library.display(), farm.path(""));
        workspace.append(
            ".bazelrc",
            &format!("build --action_env=LD_PRELOAD={library} --action_env=GATES={}", gates.display()),
        );
        workspace
    }

    /// Returns the path of `name` within the workspace.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join("workspace").join(name)
    }

    /// Appends `text` to the file `name`, on a new line. Creates the file and its directory if need be.
    pub fn append(&self, name: &str, text: &str) {
        let before = fs::read_to_string(self.path(name)).unwrap_or_default();
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), format!("{before}\n{text}\n")).unwrap();
    }

    /// Returns a command that runs Bazel in this workspace, with no flags for a farm.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(workload("offline/bazel.sh"));
        command.arg(self.version).arg(format!("--output_base={}", self.dir.path().join("base").display()));
        command.arg("--max_idle_secs=600").args(arguments.split_whitespace());
        command.current_dir(self.path("")).stdin(Stdio::null());
        command
    }

    /// Runs a Bazel command that must succeed, and returns its standard output.
    pub fn run(&self, arguments: &str) -> String {
        output_of(&mut self.command(arguments))
    }

    /// Starts a Bazel command that can run actions only on `farm`. It runs while the test goes on; await the future
    /// for its outcome.
    pub fn start(&self, farm: &Farm, arguments: &str) -> impl Future<Output = Build> + use<> {
        let mut command = self.command(arguments);
        command.args(["--spawn_strategy=remote", "--jobs=32", "--remote_executor", &farm.url]);
        Build::start(command)
    }

    /// Runs a Bazel command with `--config=headroom`, and so with only the flags that `headroom init` wrote.
    pub async fn with_config(&self, arguments: &str) -> Build {
        Build::start(self.command(&format!("{arguments} --config=headroom"))).await
    }

    /// Returns a command that runs `headroom init` for `farm` in this workspace.
    pub fn init(&self, farm: &Farm, flags: &str) -> Command {
        let mut command = farm.command(&format!("init --bazel-version {} {flags}", self.version));
        command.current_dir(self.path(""));
        command
    }

    /// Writes a script that runs this workspace's Bazel, and returns its path for `headroom init --bazel`.
    pub fn program(&self) -> PathBuf {
        let (path, command) = (self.dir.path().join("bazel"), self.command(""));
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let words: Vec<_> = words.map(|word| format!("'{}'", word.display())).collect();
        super::host::write_script(&path, &format!("exec {} \"$@\"", words.join(" ")));
        path
    }

    /// Runs a Bazel command on `farm`, and asserts that it succeeds.
    pub async fn succeed(&self, farm: &Farm, arguments: &str) -> Build {
        self.start(farm, arguments).await.success()
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        // `clean --expunge` stops the Bazel server, and removes the read-only directories on which a plain removal
        // would fail.
        _ = self.command("clean --expunge").output();
    }
}

/// The outcome of a Bazel command.
pub struct Build {
    /// This says whether Bazel exited with code 0.
    pub succeeded: bool,
    /// Bazel's exit code, or `None` if a signal ended it.
    pub code: Option<i32>,
    /// Bazel's standard error, which holds its progress and its errors.
    pub log: String,
    /// Bazel's standard output, which holds the results of tests.
    pub output: String,
}

impl Build {
    /// Starts `command` at once on another thread, and returns a future of its outcome.
    pub fn start(mut command: Command) -> impl Future<Output = Self> {
        let running = tokio::task::spawn_blocking(move || command.output().unwrap());
        async {
            let output = running.await.unwrap();
            let [log, printed] =
                [output.stderr, output.stdout].map(|text| String::from_utf8_lossy(&text).into());
            Self { succeeded: output.status.success(), code: output.status.code(), log, output: printed }
        }
    }

    /// Asserts that the command succeeded, and shows its log if it did not.
    #[track_caller]
    pub fn success(self) -> Self {
        assert!(self.succeeded, "{}", self.log);
        self
    }

    /// Returns how many actions each runner handled, from Bazel's summary line. The runners have names such as
    /// `remote`, `remote cache hit` and `local`. Bazel's internal actions are left out.
    #[track_caller]
    pub fn runner_counts(&self) -> BTreeMap<&str, u64> {
        let summary = self
            .log
            .lines()
            .find_map(|line| line.split_once(" processes: ").or(line.split_once(" process: ")));
        let (_, summary) = summary.unwrap_or_else(|| panic!("no summary in:\n{}", self.log));
        let counts = summary.trim_end_matches('.').split(", ").map(|count| count.split_once(' ').unwrap());
        counts
            .filter(|(_, runner)| *runner != "internal")
            .map(|(count, runner)| (runner, count.parse().unwrap()))
            .collect()
    }

    /// Returns whether Bazel counts any action that neither ran remotely nor was a remote cache hit.
    pub fn ran_locally(&self) -> bool {
        self.runner_counts().keys().any(|runner| !runner.starts_with("remote"))
    }

    /// Asserts that `runner` handled every action, and returns the number of actions.
    #[track_caller]
    pub fn all(&self, runner: &str) -> u64 {
        let counts = self.runner_counts();
        assert!(counts.keys().eq([&runner]), "not all {runner}:\n{}", self.log);
        counts[runner]
    }
}
