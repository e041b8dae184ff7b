//! Starting and stopping real `headroom` processes.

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

/// Gives the path of the program. `PROGRAM_UNDER_TEST` names another, such as an earlier release.
pub fn program_under_test() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| {
        std::env::var("PROGRAM_UNDER_TEST").unwrap_or(env!("CARGO_BIN_EXE_headroom").into())
    });
    &PATH
}

/// The program, with none of the caller's settings.
pub fn headroom() -> Command {
    let mut command = Command::new(program_under_test());
    for (name, _) in std::env::vars().filter(|(name, _)| {
        ["HEADROOM_", "AWS_", "PG", "SLURM_", "CUDA_", "TPU_", "USE_BAZEL_"]
            .iter()
            .any(|start| name.starts_with(start))
    }) {
        command.env_remove(name);
    }
    // Most tests' actions write to the test's directory. A flag still beats this.
    command.env("HEADROOM_SANDBOX", "none").stdin(Stdio::null());
    command
}

/// Dropping it stops it, and shows its log if the test has failed.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn start(command: &mut Command, log: PathBuf) -> Self {
        let stderr = File::options().create(true).append(true).open(&log).unwrap();
        Self { child: command.stdout(Stdio::piped()).stderr(stderr).spawn().unwrap(), log }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.child.try_wait().unwrap().is_none() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    pub fn end(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.signal(Signal::CONT);
        self.child.wait().unwrap()
    }

    pub async fn exit(&mut self) -> ExitStatus {
        until("the process exits", async || self.child.try_wait().unwrap().is_some()).await;
        self.child.wait().unwrap()
    }

    /// The URL that a server prints once it listens.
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

/// A server on a port and in a directory of its own. Actions find the directory in `$T`.
pub struct Farm {
    /// Other servers and workers, which end with it.
    pub companions: Vec<Process>,
    pub server: Process,
    pub backing: Option<super::Backing>,
    pub url: String,
    /// How its own clients, commands and workers reach it.
    pub connect: ConnectArgs,
    /// A shell command to run before the server.
    preamble: String,
    arguments: Vec<String>,
    pub variables: Vec<(String, String)>,
    dir: tempfile::TempDir,
    companions_dirs: Vec<tempfile::TempDir>,
}

impl Farm {
    /// With a worker of four slots and 4 GiB, unless `flags` say otherwise.
    pub fn up(flags: &str) -> Self {
        Self::start(&format!("up --name local --slots 4 --memory 4G {flags}"), "")
    }

    pub fn server(config: &str) -> Self {
        Self::start("server", config)
    }

    /// With authentication. Its own clients have an admin's token.
    pub fn guarded(arguments: &str, config: &str) -> Self {
        let mut farm = Self::start(&format!("{arguments} --auth"), config);
        farm.connect.token_file = Some(farm.token("admin --role admin"));
        farm
    }

    /// Makes a token with these arguments, and returns its file.
    pub fn token(&self, arguments: &str) -> PathBuf {
        let path = (0..1000)
            .map(|number| self.path(&format!("token-{number}")))
            .find(|path| !path.exists())
            .unwrap();
        output_of(self.command(&format!("token create {arguments}")).arg("--output").arg(&path));
        path
    }

    pub fn start(arguments: &str, config: &str) -> Self {
        Self::start_after("", arguments, config)
    }

    /// The server runs in user and mount namespaces of its own, after the shell command `preamble`.
    pub fn start_after(preamble: &str, arguments: &str, config: &str) -> Self {
        Self::start_with(Vec::new(), preamble, arguments, config)
    }

    /// In `config`, `$T` stands for the farm's directory.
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
            companions: Vec::new(),
            companions_dirs: Vec::new(),
            backing: None,
        }
    }

    pub fn take_along(&mut self, other: Self) {
        self.companions.push(other.server);
        self.companions_dirs.push(other.dir);
    }

    /// How many files or objects hold blobs.
    pub fn large_blobs(&self) -> usize {
        self.backing.as_ref().map_or_else(
            || super::files_under(&self.path("data/blobs")).len(),
            |backing| backing.objects().len(),
        )
    }

    /// Ends the server with `signal`, and starts it again on the same port.
    pub fn restart(&mut self, signal: Signal) {
        self.server.end(signal);
        self.server =
            launch(&self.variables, &self.preamble, &self.arguments, self.dir.path(), self.address());
        self.server.url();
    }

    /// Adds a worker of one slot and 1 GiB, unless `flags` say otherwise, and waits until it has joined.
    pub async fn worker(&self, name: &str, flags: &str) -> Process {
        self.worker_from(headroom(), name, flags).await
    }

    pub async fn worker_from(&self, mut program: Command, name: &str, flags: &str) -> Process {
        program.arg("worker");
        self.small_worker(program, name, flags).await
    }

    /// As [`Self::worker_from`], for `headroom-worker`.
    pub async fn small_worker(&self, program: Command, name: &str, flags: &str) -> Process {
        let mut worker = self.spawn_worker(program, name, flags);
        until("the worker joins", async || {
            assert!(worker.child.try_wait().unwrap().is_none(), "the worker exited");
            self.status().await.workers.iter().any(|worker| worker.name == name && worker.state == "ready")
        })
        .await;
        worker
    }

    pub fn start_worker(&self, mut program: Command, name: &str, flags: &str) -> Process {
        program.arg("worker");
        self.spawn_worker(program, name, flags)
    }

    fn spawn_worker(&self, mut program: Command, name: &str, flags: &str) -> Process {
        self.aim(&mut program).args(["--slots=1", "--memory=1G", "--name", name]);
        program.arg("--work-dir").arg(self.path(name)).arg("--config").arg(self.path("farm.toml"));
        Process::start(program.args(flags.split_whitespace()), self.path(&format!("{name}.log")))
    }

    pub async fn client(&self) -> Client {
        Client::new(&self.connect).await
    }

    pub async fn client_with(&self, token: &Path) -> Client {
        Client::new(&ConnectArgs { token_file: Some(token.into()), ..self.connect.clone() }).await
    }

    pub fn address(&self) -> &str {
        self.url.split_once("://").unwrap().1
    }

    pub fn http(&self) -> String {
        self.url.replacen("grpc", "http", 1)
    }

    /// It uses variables, so that a test's own flags win.
    pub fn aim<'a>(&self, command: &'a mut Command) -> &'a mut Command {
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

    pub async fn status(&self) -> v1::FarmStatus {
        self.client().await.status().await
    }

    pub async fn counts(&self) -> v1::ActionCounts {
        self.status().await.actions.unwrap()
    }

    /// A client subcommand, aimed at this farm.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = headroom();
        self.aim(&mut command).args(arguments.split_whitespace());
        command
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Lets the actions that said `gate NAME` go on.
    pub fn open(&self, name: &str) {
        writeln!(File::options().create(true).append(true).open(self.path(name)).unwrap()).unwrap();
    }

    /// What actions have said with `mark NAME TEXT`.
    pub fn marks(&self, name: &str) -> Vec<String> {
        fs::read_to_string(self.path(name)).unwrap_or_default().lines().map(String::from).collect()
    }

    pub async fn marked(&self, name: &str, count: usize) -> Vec<String> {
        until(&format!("{name} has {count} marks"), async || self.marks(name).len() >= count).await;
        self.marks(name)
    }
}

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
