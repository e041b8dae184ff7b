//! Reads a worker's settings from flags, `HEADROOM_*` variables and the config file, in that order of precedence.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use headroom_client::connect::ConnectArgs;
use headroom_proto::{ByteSize, Invalid, PoolName, invalid, limits, platform::Facts, quoted};
use headroom_support::{
    config_file::{Table, parse_duration, parse_flag},
    dirs,
};

use crate::{
    facts, facts::Probe, memory::BackendChoice, sandbox, sandbox::SandboxConfig, watchdog::ActionLimits,
};

/// The flags that `headroom worker` and `headroom up` share.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct WorkerArgs {
    /// The worker's name in status and in results [default: the host's name]
    #[arg(long, env = "HEADROOM_NAME")]
    name: Option<String>,
    /// The pool to join [default: default]
    #[arg(long, env = "HEADROOM_POOL")]
    pool: Option<PoolName>,
    /// Where actions run and their inputs are cached [default: ~/.cache/headroom/worker]
    #[arg(long, env = "HEADROOM_WORK_DIR", value_name = "DIR")]
    work_dir: Option<PathBuf>,
    /// The most memory that actions may use together [default: what the host, cgroup or Slurm job has, less a margin]
    #[arg(long, env = "HEADROOM_MEMORY", value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// How many cores actions may use together [default: all that this process may use]
    #[arg(long, env = "HEADROOM_SLOTS", value_name = "N")]
    slots: Option<u32>,
    /// Where to keep cached inputs. Your workers on one host share the inputs there [default: --work-dir if given, else ~/.cache/headroom]
    #[arg(long, env = "HEADROOM_CACHE_DIR", value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// Keep the cached inputs when the worker stops [default: true, but false for `headroom up`]
    #[arg(long, env = "HEADROOM_KEEP_INPUTS", value_name = "BOOL", value_parser = parse_flag)]
    keep_inputs: Option<bool>,
    /// The most that cached inputs may take [default: a quarter of the free disk, up to 20GiB]
    #[arg(long, env = "HEADROOM_CACHE_SIZE", value_name = "SIZE")]
    cache_size: Option<ByteSize>,
    /// The most that unpacked container images may take [default: half of the free disk, up to 50GiB]
    #[arg(long, env = "HEADROOM_IMAGE_CACHE_SIZE", value_name = "SIZE")]
    image_cache_size: Option<ByteSize>,
    /// The most that one action may write [default: what the disk has free, less a margin]
    #[arg(long, env = "HEADROOM_ACTION_DISK", value_name = "SIZE")]
    action_disk: Option<ByteSize>,
    /// The most processes and threads that one action may have [default: a third of the worker's limit, up to 16384]
    #[arg(long, env = "HEADROOM_ACTION_PROCESSES", value_name = "N")]
    action_processes: Option<u64>,
    /// How actions are isolated: namespaces, bwrap, apptainer, landlock or none [default: auto, the first of those four that works]
    #[arg(long, env = "HEADROOM_SANDBOX", value_name = "KIND")]
    sandbox: Option<sandbox::Choice>,
    /// The user that sandboxed actions run as, if the worker is started as root [default: nobody]
    #[arg(long, env = "HEADROOM_ACTION_USER", value_name = "NAME")]
    action_user: Option<String>,
    /// In a sandbox, give actions their inputs through an overlay where that works, and not as copies [default: true]
    #[arg(long, env = "HEADROOM_OVERLAY", value_name = "BOOL", value_parser = parse_flag)]
    overlay: Option<bool>,
    /// Run actions in this root file system in place of the host's: a directory, or a SIF file
    #[arg(long, env = "HEADROOM_IMAGE", value_name = "PATH")]
    image: Option<PathBuf>,
    /// After SIGTERM, how long running actions have to finish before they are handed back [default: 25s]
    #[arg(long, env = "HEADROOM_DRAIN_TIMEOUT", value_name = "TIME", value_parser = parse_duration)]
    drain_timeout: Option<Duration>,
    /// Exit after this long with no action to run [default: never]
    #[arg(long, env = "HEADROOM_IDLE_TIMEOUT", value_name = "TIME", value_parser = parse_duration)]
    idle_timeout: Option<Duration>,
    /// Exit within this long, and take no action that is expected to outlast it [default: what is left of the Slurm job]
    #[arg(long, env = "HEADROOM_TIME_LIMIT", value_name = "TIME", value_parser = parse_duration)]
    time_limit: Option<Duration>,
    /// Make this file on joining the pool and delete it on leaving, for a readiness probe
    #[arg(long, env = "HEADROOM_READY_FILE", value_name = "FILE")]
    ready_file: Option<PathBuf>,
    /// Add or override a fact that exec properties are matched against
    #[arg(long = "fact", value_name = "KEY=VALUE")]
    facts: Vec<KeyValue>,
    /// Set a variable for every action that does not set it itself. KEY alone takes this shell's value
    #[arg(long, value_name = "KEY[=VALUE]", value_parser = parse_env_flag)]
    env: Vec<EnvFlag>,
    /// Look for facts beneath this directory in place of /, as tests do
    #[arg(long, value_name = "DIR", hide = true)]
    probe_root: Option<PathBuf>,
    /// A path that actions need, which the sandbox shows read-only. The worker does not start without it
    #[arg(long, value_name = "PATH")]
    expose: Vec<PathBuf>,
    /// How memory is measured: auto, cgroup2, cgroup1 or proc [default: auto]
    #[arg(long, env = "HEADROOM_MEMORY_BACKEND", value_name = "KIND")]
    memory_backend: Option<BackendChoice>,
    /// When memory is short, move an action's memory to disk for a while, in place of killing it [default: true]
    #[arg(long, env = "HEADROOM_PARK", value_name = "BOOL", value_parser = parse_flag)]
    park: Option<bool>,
}

/// The validated settings of a worker.
#[derive(Debug, Clone)]
pub struct WorkerConfig {
    pub(crate) name: String,
    pub(crate) pool: PoolName,
    pub(crate) work_dir: Option<PathBuf>,
    pub(crate) memory: Option<ByteSize>,
    pub(crate) slots: u32,
    pub(crate) cache_dir: Option<PathBuf>,
    pub(crate) keeps_inputs: Option<bool>,
    pub(crate) cache_size: Option<ByteSize>,
    pub(crate) image_cache_size: Option<ByteSize>,
    pub(crate) limits: ActionLimits,
    /// The facts that the operator states, which override those that are detected.
    pub(crate) facts: Facts,
    pub(crate) probe: Probe,
    pub(crate) memory_backend: BackendChoice,
    pub(crate) parks: bool,
    pub(crate) sandbox: SandboxConfig,
    pub(crate) drain_timeout: Duration,
    pub(crate) idle_timeout: Option<Duration>,
    pub(crate) time_limit: Option<Duration>,
    pub(crate) ready_file: Option<PathBuf>,
}

impl WorkerConfig {
    /// Builds the settings from `args` and the `[worker]` table of `file`. The table may also say how to reach the
    /// server, which fills in what `connect` lacks.
    pub fn new(args: WorkerArgs, connect: &mut ConnectArgs, file: &mut Table) -> Result<Self, Invalid> {
        let mut table = file.table("worker")?;
        connect.server = connect.server.take().or(table.value("server")?);
        connect.token_file = connect.token_file.take().or(table.value("token-file")?).map(dirs::expand_home);
        connect.ca_cert = connect.ca_cert.take().or(table.value("ca-cert")?).map(dirs::expand_home);
        connect.client_cert =
            connect.client_cert.take().or(table.value("client-cert")?).map(dirs::expand_home);
        connect.client_key = connect.client_key.take().or(table.value("client-key")?).map(dirs::expand_home);
        connect.allow_plaintext = connect.allow_plaintext.or(table.flag("allow-plaintext")?);

        let name =
            args.name.or(table.value("name")?).map_or_else(facts::host_name, |name| name.trim().into());
        if name.is_empty() || name.len() > 255 || name.chars().any(char::is_control) {
            return Err(invalid!("{} is not a worker's name; use 1 to 255 printable bytes", quoted(&name)));
        }
        let slots = args.slots.or(table.value("slots")?).unwrap_or_else(facts::cores);
        if !(1..=limits::MAX_SLOTS).contains(&slots) {
            return Err(invalid!("slots is {slots}, but must be from 1 to {}", limits::MAX_SLOTS));
        }
        let at_least =
            |size: Option<ByteSize>, min, key| size.map(|size| size.at_least(min, key)).transpose();
        let flag_pairs = |pairs: Vec<KeyValue>| pairs.into_iter().map(|KeyValue(key, value)| (key, value));
        let facts = table.pairs("facts")?.into_iter().chain(flag_pairs(args.facts));
        let env: BTreeMap<String, String> = table
            .pairs("env")?
            .into_iter()
            .chain(flag_pairs(args.env.into_iter().flatten().collect()))
            .collect();
        if let Some((key, _)) = env
            .iter()
            .find(|(key, value)| key.is_empty() || key.contains(['=', '\0']) || value.contains('\0'))
        {
            return Err(invalid!(
                "{} cannot be an environment variable: it has '=' in its name, or a NUL",
                quoted(key)
            ));
        }

        let limits = ActionLimits {
            disk: at_least(
                args.action_disk.or(table.value("action-disk")?),
                ByteSize::mib(1),
                "action-disk",
            )?,
            processes: args.action_processes.or(table.value("action-processes")?),
        };
        if let Some(count @ ..16) = limits.processes {
            return Err(invalid!("action-processes is {count}, but must be at least 16"));
        }
        let work_dir = args.work_dir.or(table.value("work-dir")?).map(dirs::expand_home);
        let config = Self {
            name,
            pool: args.pool.or(table.value("pool")?).unwrap_or_default(),
            memory: at_least(args.memory.or(table.value("memory")?), ByteSize::mib(32), "memory")?,
            slots,
            cache_dir: args.cache_dir.or(table.value("cache-dir")?).map(dirs::expand_home),
            keeps_inputs: args.keep_inputs.or(table.flag("keep-inputs")?),
            cache_size: at_least(
                args.cache_size.or(table.value("cache-size")?),
                ByteSize::mib(1),
                "cache-size",
            )?,
            image_cache_size: at_least(
                args.image_cache_size.or(table.value("image-cache-size")?),
                ByteSize::mib(1),
                "image-cache-size",
            )?,
            limits,
            facts: Facts::parse(facts)?,
            probe: Probe {
                root: args.probe_root.unwrap_or("/".into()),
                env,
                process_env: facts::process_environment(),
            },
            memory_backend: args.memory_backend.or(table.value("memory-backend")?).unwrap_or_default(),
            parks: args.park.or(table.flag("park")?).unwrap_or(true),
            sandbox: SandboxConfig {
                expose: table.list("expose")?.into_iter().chain(args.expose).map(dirs::expand_home).collect(),
                choice: args.sandbox.or(table.value("sandbox")?).unwrap_or_default(),
                action_user: args.action_user.or(table.value("action-user")?),
                overlay: args.overlay.or(table.flag("overlay")?).unwrap_or(true),
                image: args.image.or(table.value("image")?).map(dirs::expand_home),
                secrets: connect.token_file.iter().chain(&connect.client_key).cloned().collect(),
                is_work_dir_chosen: work_dir.is_some(),
            },
            // Slurm and Kubernetes kill what is left 30 seconds after SIGTERM.
            drain_timeout: args
                .drain_timeout
                .or(table.duration("drain-timeout")?)
                .unwrap_or(Duration::from_secs(25)),
            idle_timeout: args.idle_timeout.or(table.duration("idle-timeout")?),
            time_limit: args.time_limit.or(table.duration("time-limit")?),
            work_dir,
            ready_file: args.ready_file.or(table.value("ready-file")?).map(dirs::expand_home),
        };
        table.finish()?;
        Ok(config)
    }

    /// Does the same as [`Self::new`] for a program that runs no server, and so ignores the server's part of the file.
    pub(crate) fn standalone(
        args: WorkerArgs,
        connect: &mut ConnectArgs,
        file: Option<&Path>,
    ) -> Result<Self, Invalid> {
        let mut file = Table::read(file)?;
        let config = Self::new(args, connect, &mut file)?;
        file.finish_allowing(&[
            "listen",
            "data-dir",
            "max-size",
            "auth",
            "allow-unauthenticated",
            "allow-plaintext",
            "allow-unsandboxed",
            "tls-cert",
            "tls-key",
            "client-ca",
            "public-instances",
            "hosts",
            "certificates",
            "shared",
            "users",
            "groups",
            "login",
            "downloads",
            "images",
            "instances",
            "limits",
            "scheduler",
            "pools",
            "history",
            "builds",
        ])?;
        Ok(config)
    }

    /// Adapts the settings for a worker that runs in its server's process. The worker uses `dir` unless the user chose
    /// a work directory, and hides the server's `secrets` from actions.
    #[must_use]
    pub fn embedded_in_server(mut self, dir: PathBuf, secrets: Vec<PathBuf>) -> Self {
        self.work_dir.get_or_insert(dir);
        // The store is on this host, and has the inputs anyway.
        self.keeps_inputs.get_or_insert(self.cache_dir.is_some());
        self.sandbox.secrets.extend(secrets);
        self.sandbox.secrets.extend(
            ["HEADROOM_TOKEN_FILE", "HEADROOM_CLIENT_KEY"]
                .into_iter()
                .filter_map(std::env::var_os)
                .map(PathBuf::from),
        );
        self
    }
}

#[derive(Debug, Clone)]
struct KeyValue(String, String);

impl FromStr for KeyValue {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let pair = text.split_once('=').filter(|(key, _)| !key.trim().is_empty());
        pair.map(|(key, value)| Self(key.trim().into(), value.into()))
            .ok_or_else(|| invalid!("{} is not KEY=VALUE", quoted(text)))
    }
}

/// Parses an `--env` flag. A name alone takes this process's value. A name that is not set here gives only a warning,
/// since not every environment module sets `LD_LIBRARY_PATH`.
fn parse_env_flag(text: &str) -> Result<EnvFlag, Invalid> {
    if text.contains('=') {
        return text.parse().map(Some);
    }
    let value = std::env::var(text.trim())
        .inspect_err(|_| eprintln!("warning: --env {text} sets nothing, since this shell lacks it"));
    Ok(value.ok().map(|value| KeyValue(text.trim().into(), value)))
}

/// The value of one `--env` flag, or `None` if the flag sets nothing.
type EnvFlag = Option<KeyValue>;
