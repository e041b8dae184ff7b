//! Starts and stops real `headroom` servers and workers.

use std::{
    fs::{self, File, Permissions},
    io::{BufRead, BufReader, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::LazyLock,
};

use headroom_client::connect::ConnectArgs;
use headroom_proto::v1;
use rustix::process::{Pid, Signal, kill_process};

use super::{Client, output_of, until};

/// Returns the path of the `headroom` program. The variable `PROGRAM_UNDER_TEST` selects another, such as an earlier
/// release.
pub fn program_under_test() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| {
        std::env::var("PROGRAM_UNDER_TEST").unwrap_or(env!("CARGO_BIN_EXE_headroom").into())
    });
    &PATH
}

/// Returns a command that runs `headroom` with no sandbox, and with none of the settings in the caller's environment.
pub fn headroom() -> Command {
    let mut command = Command::new(program_under_test());
    for (name, _) in std::env::vars().filter(|(name, _)| {
        ["HEADROOM_", "AWS_", "PG", "SLURM_", "CUDA_", "TPU_", "USE_BAZEL_"]
            .iter()
            .any(|start| name.starts_with(start))
    }) {
        command.env_remove(name);
    }
    // The developer's own login and proxy must not apply.
    for name in ["http_proxy", "https_proxy", "all_proxy", "no_proxy"] {
        command.env_remove(name).env_remove(name.to_uppercase());
    }
    command.env("XDG_CONFIG_HOME", "/nonexistent");
    // Most tests' actions write to the farm's directory, which a sandbox would forbid. A test's `--sandbox` flag
    // overrides this variable.
    command.env("HEADROOM_SANDBOX", "none").stdin(Stdio::null());
    command
}

/// A child process whose standard error goes to a log file.
///
/// Dropping it stops the process with SIGINT, and prints the log if the test has failed.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Starts `command`, and appends its standard error to the file `log`.
    pub fn start(command: &mut Command, log: PathBuf) -> Self {
        let stderr = File::options().create(true).append(true).open(&log).unwrap();
        Self { child: command.stdout(Stdio::piped()).stderr(stderr).spawn().unwrap(), log }
    }

    /// Returns the process's id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Returns all that the log file holds so far.
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// Sends `signal`, unless the process has exited.
    pub fn signal(&mut self, signal: Signal) {
        if self.child.try_wait().unwrap().is_none() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    /// Sends SIGSTOP, and waits until every thread has stopped. The signal alone leaves some running for a moment.
    pub async fn suspend(&mut self) {
        self.signal(Signal::STOP);
        let is_stopped = |thread: std::fs::DirEntry| {
            std::fs::read_to_string(thread.path().join("stat")).map_or(true, |stat| stat.contains(") T "))
        };
        let threads = format!("/proc/{}/task", self.child.id());
        until("it has stopped", async || std::fs::read_dir(&threads).unwrap().flatten().all(is_stopped))
            .await;
    }

    /// Sends `signal`, resumes the process if it is suspended, and waits for it to exit.
    pub fn end(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.signal(Signal::CONT);
        self.child.wait().unwrap()
    }

    /// Waits for the process to exit by itself.
    pub async fn exit(&mut self) -> ExitStatus {
        until("the process exits", async || self.child.try_wait().unwrap().is_some()).await;
        self.child.wait().unwrap()
    }

    /// Waits until a server prints `listening on URL`, and returns the URL. Call this at most once.
    pub fn url(&mut self) -> String {
        let mut line = String::new();
        BufReader::new(self.child.stdout.take().unwrap()).read_line(&mut line).unwrap();
        line.trim().strip_prefix("listening on ").expect("the server did not start").to_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end(Signal::INT);
        if std::thread::panicking() {
            eprintln!("--- {}\n{}", self.log.display(), self.log());
        }
    }
}

/// A server with a loopback port and a temporary directory of its own. Dropping it stops the server.
///
/// The directory holds the config file farm.toml, the data directory data/, the logs, and each worker's work
/// directory. Actions find it in `$T`. Methods that take `arguments` or `flags` split them at whitespace.
pub struct Farm {
    /// Other servers and workers, which are stopped when the farm is dropped.
    pub other_processes: Vec<Process>,
    /// The process of `headroom server` or `headroom up`.
    pub server: Process,
    /// The farm's shared store, if [`SharedStore::server`](super::Backing::server) started it.
    pub shared_store: Option<super::SharedStore>,
    /// The server's `grpc://` or `grpcs://` URL.
    pub url: String,
    /// The address and credentials that the farm's clients, commands and workers use. A test may change them.
    pub connect: ConnectArgs,
    /// A shell command that runs before each start of the server.
    preamble: String,
    /// The server's subcommand and flags.
    arguments: Vec<String>,
    /// Environment variables for the server. A change takes effect at the next [`Self::restart`].
    pub variables: Vec<(String, String)>,
    /// The farm's directory.
    dir: tempfile::TempDir,
    /// The directories of the servers in `other_processes`.
    other_dirs: Vec<tempfile::TempDir>,
}

impl Farm {
    /// Starts `headroom up`: a server and the worker `local`, which has four slots and 4 GiB unless `flags` say
    /// otherwise.
    pub fn up(flags: &str) -> Self {
        Self::start(&format!("up --name local --slots 4 --memory 4G {flags}"), "")
    }

    /// Starts `headroom server` with the TOML text `config`, and with no worker.
    pub fn server(config: &str) -> Self {
        Self::start("server", config)
    }

    /// Starts a server with `--auth`, and gives the farm's clients, commands and workers an admin's token.
    pub fn with_auth(arguments: &str, config: &str) -> Self {
        let mut farm = Self::start(&format!("{arguments} --auth"), config);
        farm.connect.token_file = Some(farm.token("admin --role admin"));
        farm
    }

    /// Runs `headroom token create` with `arguments`, such as `ada --role read`, and returns the token's file.
    pub fn token(&self, arguments: &str) -> PathBuf {
        let path = (0..1000)
            .map(|number| self.path(&format!("token-{number}")))
            .find(|path| !path.exists())
            .unwrap();
        output_of(self.command(&format!("token create {arguments}")).arg("--output").arg(&path));
        path
    }

    /// Starts `headroom` with `arguments`, which begin with `server` or `up`, and waits until it listens.
    ///
    /// `config` is the text of the config file, in which `$T` stands for the farm's directory.
    pub fn start(arguments: &str, config: &str) -> Self {
        Self::start_in_namespace("", arguments, config)
    }

    /// Starts a server in user and mount namespaces of its own, after running the shell command `preamble` there.
    pub fn start_in_namespace(preamble: &str, arguments: &str, config: &str) -> Self {
        Self::start_with(Vec::new(), preamble, arguments, config)
    }

    /// Starts a server with more environment variables. An empty `preamble` gives the behaviour of [`Self::start`],
    /// and any other that of [`Self::start_in_namespace`].
    pub fn start_with(
        variables: Vec<(String, String)>,
        preamble: &str,
        arguments: &str,
        config: &str,
    ) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let config = config.replace("$T", &dir.path().to_string_lossy());
        // Some workers run as another user.
        fs::set_permissions(dir.path(), Permissions::from_mode(0o777)).unwrap();
        fs::write(
            dir.path().join("farm.toml"),
            format!("{config}\n[worker.env]\nT = {:?}\n", dir.path().display().to_string()),
        )
        .unwrap();
        let arguments: Vec<_> = arguments.split_whitespace().map(String::from).collect();
        let mut server = launch(&variables, preamble, &arguments, dir.path(), "127.0.0.1:0");
        let url = server.url();
        let connect = ConnectArgs { server: Some(url.parse().unwrap()), ..Default::default() };
        Self {
            server,
            url,
            connect,
            preamble: preamble.into(),
            arguments,
            variables,
            dir,
            other_processes: Vec::new(),
            other_dirs: Vec::new(),
            shared_store: None,
        }
    }

    /// Keeps the server of `other` running, and its directory in place, until this farm is dropped.
    pub fn keep_alive(&mut self, other: Self) {
        self.other_processes.push(other.server);
        self.other_dirs.push(other.dir);
    }

    /// Counts the blobs that have a file of their own, or an object in the bucket.
    pub fn large_blobs(&self) -> usize {
        self.shared_store.as_ref().map_or_else(
            || super::files_under(&self.path("data/blobs")).len(),
            |shared_store| shared_store.objects().len(),
        )
    }

    /// Stops the server with `signal` if it is running, and starts it again on the same port and data directory.
    pub fn restart(&mut self, signal: Signal) {
        self.server.end(signal);
        self.server =
            launch(&self.variables, &self.preamble, &self.arguments, self.dir.path(), self.address());
        self.server.url();
    }

    /// Replaces `old` with `new` in the config file, and waits until the server has logged `phrase` once more.
    pub async fn edit_config(&self, old: &str, new: &str, phrase: &str) {
        let (path, count) = (self.path("farm.toml"), || self.server.log().matches(phrase).count());
        let (text, before) = (fs::read_to_string(&path).unwrap(), count());
        assert!(text.contains(old));
        fs::write(path, text.replace(old, new)).unwrap();
        until(&format!("the server logs {phrase:?}"), async || count() > before).await;
    }

    /// Starts a worker, and waits until it has joined. The worker has one slot and 1 GiB, unless `flags` say
    /// otherwise.
    ///
    /// Keep the returned process in a variable, since dropping it stops the worker.
    pub async fn worker(&self, name: &str, flags: &str) -> Process {
        self.worker_from(headroom(), name, flags).await
    }

    /// Starts a worker as [`Self::worker`] does, but from `program`: a `headroom` command with, for example, another
    /// user or environment.
    pub async fn worker_from(&self, mut program: Command, name: &str, flags: &str) -> Process {
        program.arg("worker");
        self.standalone_worker(program, name, flags).await
    }

    /// Starts a worker as [`Self::worker_from`] does, but adds no `worker` subcommand, which the program
    /// `headroom-worker` lacks.
    pub async fn standalone_worker(&self, program: Command, name: &str, flags: &str) -> Process {
        let mut worker = self.spawn_worker(program, name, flags);
        until("the worker joins", async || {
            assert!(worker.child.try_wait().unwrap().is_none(), "the worker exited");
            self.status().await.workers.iter().any(|worker| worker.name == name && worker.state == "ready")
        })
        .await;
        worker
    }

    /// Starts a worker from `program`, and does not wait for it to join. This suits a worker that is expected to
    /// exit.
    pub fn start_worker(&self, mut program: Command, name: &str, flags: &str) -> Process {
        program.arg("worker");
        self.spawn_worker(program, name, flags)
    }

    /// Adds the flags that every test's worker has to `program`, and starts it.
    fn spawn_worker(&self, mut program: Command, name: &str, flags: &str) -> Process {
        self.set_connection_env(&mut program).args(["--slots=1", "--memory=1G", "--name", name]);
        program.arg("--work-dir").arg(self.path(name)).arg("--config").arg(self.path("farm.toml"));
        Process::start(program.args(flags.split_whitespace()), self.path(&format!("{name}.log")))
    }

    /// Connects a new client, with the credentials in `connect`.
    pub async fn client(&self) -> Client {
        Client::new(&self.connect).await
    }

    /// Connects a new client, with the token in the file `token`.
    pub async fn client_with(&self, token: &Path) -> Client {
        Client::new(&ConnectArgs { token_file: Some(token.into()), ..self.connect.clone() }).await
    }

    /// Returns the server's `HOST:PORT`.
    pub fn address(&self) -> &str {
        self.url.split_once("://").unwrap().1
    }

    /// Returns the server's `http://` or `https://` URL.
    pub fn http(&self) -> String {
        self.url.replacen("grpc", "http", 1)
    }

    /// Gives `command` the farm's address and credentials. They go in environment variables, so that a test's own
    /// flags override them.
    pub fn set_connection_env<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let ConnectArgs { token_file, ca_cert, client_cert, client_key, .. } = &self.connect;
        let files = [
            ("TOKEN_FILE", token_file),
            ("CA_CERT", ca_cert),
            ("CLIENT_CERT", client_cert),
            ("CLIENT_KEY", client_key),
        ];
        command.envs(
            files.into_iter().filter_map(|(name, path)| Some((format!("HEADROOM_{name}"), path.as_ref()?))),
        );
        command.env("HEADROOM_SERVER", &self.url)
    }

    /// Returns the farm's status, through a new connection.
    pub async fn status(&self) -> v1::FarmStatus {
        self.client().await.status().await
    }

    /// Returns the server's counts of actions, such as those executed, evicted and lost.
    pub async fn counts(&self) -> v1::ActionCounts {
        self.status().await.actions.unwrap()
    }

    /// Returns a command that runs a client subcommand, such as `cache stats`, against this farm.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = headroom();
        self.set_connection_env(&mut command).args(arguments.split_whitespace());
        command
    }

    /// Returns the path of `name` within the farm's directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Opens the gate `name`, so that actions which wait in `gate NAME` go on. A gate stays open.
    pub fn open_gate(&self, name: &str) {
        writeln!(File::options().create(true).append(true).open(self.path(name)).unwrap()).unwrap();
    }

    /// Returns the text of each `mark NAME TEXT` that actions have run so far, in order.
    pub fn marks(&self, name: &str) -> Vec<String> {
        fs::read_to_string(self.path(name)).unwrap_or_default().lines().map(String::from).collect()
    }

    /// Waits until actions have run `mark NAME` at least `count` times, and returns the marks.
    pub async fn wait_for_marks(&self, name: &str, count: usize) -> Vec<String> {
        until(&format!("{name} has {count} marks"), async || self.marks(name).len() >= count).await;
        self.marks(name)
    }
}

/// Starts a server process that keeps its files in `dir` and listens on `listen`.
fn launch(
    variables: &[(String, String)],
    preamble: &str,
    arguments: &[String],
    dir: &Path,
    listen: &str,
) -> Process {
    let mut command = headroom();
    if !preamble.is_empty() {
        command = Command::new("unshare");
        command.args([
            "--user",
            "--map-root-user",
            "--mount",
            "sh",
            "-ec",
            &format!("{preamble}\nexec \"$0\" \"$@\""),
        ]);
        command.arg(program_under_test()).current_dir(dir).env("HEADROOM_SANDBOX", "none");
    }
    command.args(arguments).args(["--listen", listen]).env("LEAKED", "from the worker's own environment");
    command.arg("--data-dir").arg(dir.join("data")).arg("--config").arg(dir.join("farm.toml"));
    Process::start(command.envs(variables.iter().cloned()), dir.join("server.log"))
}
