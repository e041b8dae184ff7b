//! Running real Bazel.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use super::{Farm, output_of, repository, until};

/// The version that `make test` uses.
pub const USUAL: &str = "7.7.1";

pub fn workload(name: &str) -> PathBuf {
    repository().join("tests/workloads").join(name)
}

/// Lets two compiles of [`Workspace::hungry`] grow together until one has been evicted. None ends until the
/// gate `finish` is opened.
pub async fn make_compiles_collide(farm: &Farm) {
    until("two tables are compiling", async || {
        let running = farm.status().await.workers.swap_remove(0).running;
        running
            .iter()
            .filter(|action| ["red.cc", "green.cc", "blue.cc"].iter().any(|name| action.name.contains(name)))
            .count()
            >= 2
    })
    .await;
    farm.open("start");
    until("one is evicted", async || farm.counts().await.evicted > 0).await;
}

/// A workspace with a Bazel server of its own, which ends when this is dropped.
pub struct Workspace {
    version: &'static str,
    dir: tempfile::TempDir,
}

impl Workspace {
    /// One that `fill` sets up, given its path.
    pub fn new(version: &'static str, fill: impl FnOnce(&Path)) -> Self {
        let workspace = Self { version, dir: tempfile::tempdir().unwrap() };
        fill(&workspace.path(""));
        workspace
    }

    /// Makes a workspace that has no targets, and that this Bazel builds in without a network.
    pub fn empty(version: &'static str) -> Self {
        Self::new(version, |root| {
            _ = output_of(Command::new(workload("offline/init.sh")).arg(&version[..1]).arg(root));
        })
    }

    /// A copy of a folder of tests/workloads.
    pub fn of(version: &'static str, name: &str) -> Self {
        let workspace = Self::empty(version);
        output_of(Command::new("cp").arg("-R").arg(workload(name).join(".")).arg(workspace.path("")));
        workspace
    }

    /// A copy of hungry/ whose compiles wait for [`make_compiles_collide`] on `farm`.
    pub fn hungry(farm: &Farm) -> Self {
        let (workspace, library) = (Self::of(USUAL, "hungry"), farm.path("gates.so"));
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

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join("workspace").join(name)
    }

    pub fn append(&self, name: &str, text: &str) {
        let before = fs::read_to_string(self.path(name)).unwrap_or_default();
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), format!("{before}\n{text}\n")).unwrap();
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(workload("offline/bazel.sh"));
        command.arg(self.version).arg(format!("--output_base={}", self.dir.path().join("base").display()));
        command.arg("--max_idle_secs=600").args(arguments.split_whitespace());
        command.current_dir(self.path("")).stdin(Stdio::null());
        command
    }

    pub fn run(&self, arguments: &str) -> String {
        output_of(&mut self.command(arguments))
    }

    /// Starts a command that has no way to run an action but on `farm`.
    pub fn start(&self, farm: &Farm, arguments: &str) -> impl Future<Output = Build> + use<> {
        let mut command = self.command(arguments);
        command.args(["--spawn_strategy=remote", "--jobs=32", "--remote_executor", &farm.url]);
        Build::start(command)
    }

    /// A command that has only the flags that `headroom init` wrote.
    pub async fn with_config(&self, arguments: &str) -> Build {
        Build::start(self.command(&format!("{arguments} --config=headroom"))).await
    }

    /// `headroom init`, in this workspace.
    pub fn init(&self, farm: &Farm, flags: &str) -> Command {
        let mut command = farm.command(&format!("init --bazel-version {} {flags}", self.version));
        command.current_dir(self.path(""));
        command
    }

    /// Writes a program that runs this workspace's Bazel, for `headroom init --bazel`.
    pub fn program(&self) -> PathBuf {
        let (path, command) = (self.dir.path().join("bazel"), self.command(""));
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let words: Vec<_> = words.map(|word| format!("'{}'", word.display())).collect();
        super::host::write_script(&path, &format!("exec {} \"$@\"", words.join(" ")));
        path
    }

    /// A command that must succeed on `farm`.
    pub async fn succeed(&self, farm: &Farm, arguments: &str) -> Build {
        self.start(farm, arguments).await.success()
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        // This ends the server, and removes the read-only directories that defeat a plain removal.
        _ = self.command("clean --expunge").output();
    }
}

pub struct Build {
    pub succeeded: bool,
    pub code: Option<i32>,
    /// Standard error.
    pub log: String,
    /// Standard output, where the results of tests go.
    pub output: String,
}

impl Build {
    pub fn start(mut command: Command) -> impl Future<Output = Self> {
        let running = tokio::task::spawn_blocking(move || command.output().unwrap());
        async {
            let output = running.await.unwrap();
            let [log, printed] =
                [output.stderr, output.stdout].map(|text| String::from_utf8_lossy(&text).into());
            Self { succeeded: output.status.success(), code: output.status.code(), log, output: printed }
        }
    }

    #[track_caller]
    pub fn success(self) -> Self {
        assert!(self.succeeded, "{}", self.log);
        self
    }

    /// How many actions ran in each way, by Bazel's own count. Bazel's internal ones are left out.
    #[track_caller]
    pub fn ways(&self) -> BTreeMap<&str, u64> {
        let summary = self
            .log
            .lines()
            .find_map(|line| line.split_once(" processes: ").or(line.split_once(" process: ")));
        let (_, summary) = summary.unwrap_or_else(|| panic!("no summary in:\n{}", self.log));
        let counts = summary.trim_end_matches('.').split(", ").map(|count| count.split_once(' ').unwrap());
        counts
            .filter(|(_, way)| *way != "internal")
            .map(|(count, way)| (way, count.parse().unwrap()))
            .collect()
    }

    /// Says whether Bazel counts any action that neither ran remotely nor was a hit there.
    pub fn ran_locally(&self) -> bool {
        self.ways().keys().any(|way| !way.starts_with("remote"))
    }

    /// The number of actions, all of which must have run in this way.
    #[track_caller]
    pub fn all(&self, way: &str) -> u64 {
        let ways = self.ways();
        assert!(ways.keys().eq([&way]), "not all {way}:\n{}", self.log);
        ways[way]
    }
}
