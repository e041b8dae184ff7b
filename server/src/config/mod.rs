//! Reads a server's settings. A flag overrides a `HEADROOM_*` variable, which overrides the config file.
//!
//! Each table of the file has one function that takes its keys, and then calls `finish` to refuse any that are left.

mod access;
mod people;
mod reload;
mod shared;
mod slurm;
mod values;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use headroom_proto::{ByteSize, Instance, InstancePattern, Invalid, PoolName, invalid, platform::Facts};
use headroom_scheduler::PoolConfig;
use headroom_store::{InstanceRules, StoreConfig};
use headroom_support::{
    Reloadable,
    config_file::{Table, parse_flag},
    dirs, glob,
};

pub use reload::Reloader;
pub use shared::Advertised;
use values::{read_count, read_size};

use crate::{
    assets::DownloadsConfig,
    auth::{AuthConfig, Mode},
    execution::ExecutionConfig,
    frontend::{ListenAddress, TlsConfig},
    history::HistoryConfig,
    images::ImagesConfig,
    invocations::InvocationsConfig,
    slurm::SlurmConfig,
};

/// The flags of `headroom server`.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct ServerArgs {
    /// The address to listen on; port 0 picks a free one [default: 127.0.0.1:8980]
    #[arg(long, env = "HEADROOM_LISTEN", value_name = "ADDRESS")]
    listen: Option<ListenAddress>,
    /// Where the cache and the history are kept [default: ~/.cache/headroom/data]
    #[arg(long, env = "HEADROOM_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The most that the cache may hold [default: half of the free disk, up to 100GiB]
    #[arg(long, env = "HEADROOM_MAX_SIZE", value_name = "SIZE")]
    max_size: Option<ByteSize>,
    #[command(flatten)]
    access: access::AccessArgs,
    #[command(flatten)]
    shared: shared::SharedArgs,
}

/// All that a server needs to start.
#[derive(Debug, Clone)]
pub struct ServerConfig {
    source: reload::Source,
    pub(crate) listen: ListenAddress,
    pub(crate) advertised: Option<shared::Advertised>,
    pub(crate) auth: AuthConfig,
    pub(crate) tls: Option<TlsConfig>,
    pub(crate) data_dir: PathBuf,
    pub(crate) store: StoreConfig,
    pub(crate) limits: ConnectionLimits,
    pub(crate) execution: ExecutionConfig,
    pub(crate) history: HistoryConfig,
    pub(crate) invocations: InvocationsConfig,
    pub(crate) slurm: Vec<SlurmConfig>,
    pub(crate) downloads: Reloadable<DownloadsConfig>,
    /// This text says why the file's last change was not applied. It is empty if the change was.
    pub(crate) reload_error: Reloadable<String>,
}

/// The contents of the `[limits]` table.
#[derive(Debug, Clone, Copy)]
pub struct ConnectionLimits {
    /// The server keeps at most this many connections open.
    pub connections: usize,
    /// An upload fails once it has sent nothing for this long.
    pub idle_upload: Duration,
}

impl ServerConfig {
    /// Reads the config file at `path`, if there is one. Also returns the keys of the file that are not the server's.
    /// This call blocks.
    pub fn read(args: ServerArgs, path: Option<PathBuf>) -> Result<(Self, Table), Invalid> {
        let mut file = Table::read(path.as_deref())?;
        let source = reload::Source { args: args.clone(), path, file: file.clone() };
        Ok((Self::new(args, &mut file, source)?, file))
    }

    fn new(args: ServerArgs, file: &mut Table, source: reload::Source) -> Result<Self, Invalid> {
        let listen: ListenAddress = args.listen.or(file.value("listen")?).unwrap_or_default();
        let data_dir = match args.data_dir.or(file.value("data-dir")?) {
            Some(dir) => dirs::expand_home(dir),
            None => dirs::default_base()?.join("data"),
        };
        let max_size = args.max_size.or(file.value("max-size")?);
        let max_size = max_size.map(|size| size.at_least(ByteSize::mib(1), "max-size")).transpose()?;
        let groups = people::read_groups(file)?;
        let (mut auth, tls) = access::read(args.access, &listen, groups.rules, file)?;
        let mut execution = read_scheduler(file.table("scheduler")?)?;
        let (shared, advertised) = shared::read(args.shared, file.table("shared")?)?;
        let mut slurm = Vec::new();
        for (name, mut table) in file.tables("pools")? {
            let takes_unsandboxed = table.flag("allow-unsandboxed")?.unwrap_or(false);
            let allows_unchecked_hits = table.flag("allow-unchecked-hits")?.unwrap_or(false);
            let slurm_table = table.optional_table("slurm")?;
            let mut pool = PoolConfig { allows_unchecked_hits, ..read_pool(&name, table)? };
            let slurm_config = slurm_table.map(|table| slurm::read(&pool.name, table)).transpose()?;
            if shared.is_some() && slurm_config.as_ref().is_some_and(|config| config.server.is_none()) {
                return Err(file.locate(invalid!(
                    "with several servers, [pools.{}.slurm] needs `server`: the address at which its jobs reach any of them", pool.name
                )));
            }
            pool.provisioning = slurm_config.as_ref().map(SlurmConfig::provisioning_limits);
            slurm.extend(slurm_config);
            if execution.pools.iter().any(|earlier| earlier.name == pool.name) {
                return Err(file.locate(invalid!("pool \"{}\" is described twice; keep one", pool.name)));
            }
            if let Some(pools) = auth.unsandboxed_pools.as_mut().filter(|_| takes_unsandboxed) {
                pools.push(pool.name.clone());
            }
            execution.pools.push(pool);
        }
        execution.user_limits = people::read_users(file)?.into();
        execution.images = read_images(file.table("images")?)?.into();
        let mut rules = read_instances(file)?;
        rules.quotas.extend(groups.quotas);
        Ok(Self {
            history: read_history(file.table("history")?, &auth)?,
            source,
            listen,
            advertised,
            auth,
            tls,
            data_dir,
            store: StoreConfig { max_size, rules: rules.into(), shared },
            limits: read_limits(file.table("limits")?)?,
            execution,
            invocations: read_invocations(file.table("builds")?)?,
            slurm,
            reload_error: String::new().into(),
            downloads: file
                .optional_table("downloads")?
                .map(read_downloads)
                .transpose()?
                .unwrap_or_default()
                .into(),
        })
    }

    /// Returns the server's data directory.
    pub fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    /// Returns whether the server uses a shared store.
    pub fn is_shared(&self) -> bool {
        self.store.shared.is_some()
    }

    /// Returns the files and directories that no action may see.
    pub fn secrets(&self) -> Vec<PathBuf> {
        self.tls
            .iter()
            .map(|tls| tls.key.clone())
            .chain(headroom_store::DATA_DIR_PARTS.map(|part| self.data_dir.join(part)))
            .collect()
    }
}

fn read_instances(file: &mut Table) -> Result<InstanceRules, Invalid> {
    let mut rules = InstanceRules::default();
    for (name, mut table) in file.tables("instances")? {
        let pattern: InstancePattern = name.parse().map_err(|error| table.locate(error))?;
        rules.quotas.extend(read_size(&mut table, "quota")?.map(|quota| (pattern.clone(), quota)));
        let name = table.value::<String>("share-results")?;
        // `true` would otherwise name a group, and join instances that were meant to be apart.
        if name.as_deref().is_some_and(|name| parse_flag(name) == Ok(true)) {
            return Err(
                table.locate(invalid!("share-results takes a name, such as \"students\", and not true"))
            );
        }
        let group =
            name.as_deref().filter(|name| parse_flag(name).is_err()).map(Instance::sharing_group).transpose();
        let group = group.map_err(|error| table.locate(error))?;
        match (read_size(&mut table, "shared-quota")?, &group) {
            (Some(quota), Some(group)) => rules.shared_quotas.push((group.clone(), quota)),
            (Some(_), None) => {
                return Err(table.locate(invalid!("shared-quota has no effect without share-results")));
            }
            (None, _) => {}
        }
        rules.sharing_groups.extend(name.map(|_| (pattern, group)));
        table.finish()?;
    }
    Ok(rules)
}

fn read_downloads(mut table: Table) -> Result<DownloadsConfig, Invalid> {
    let default = DownloadsConfig::default();
    let config = DownloadsConfig {
        is_configured: true,
        allow: table.list("allow")?,
        max_size: read_size(&mut table, "max-size")?,
        max_file_size: read_size(&mut table, "max-file-size")?.unwrap_or(default.max_file_size),
        timeout: table.duration("timeout")?.unwrap_or(default.timeout),
    };
    table.finish().map(|()| config)
}

fn read_images(mut table: Table) -> Result<ImagesConfig, Invalid> {
    let config = ImagesConfig { allow: table.list("allow")?, max_size: read_size(&mut table, "max-size")? };
    table.finish().map(|()| config)
}

fn read_limits(mut table: Table) -> Result<ConnectionLimits, Invalid> {
    let limits = ConnectionLimits {
        connections: read_count(&mut table, "max-connections", 1)?.unwrap_or(16_000) as usize,
        idle_upload: table.duration("idle-upload")?.unwrap_or(Duration::from_mins(2)),
    };
    table.finish().map(|()| limits)
}

fn read_scheduler(mut table: Table) -> Result<ExecutionConfig, Invalid> {
    let mut config = ExecutionConfig::default();
    for (key, setting) in [
        ("worker-timeout", &mut config.policy.worker_timeout),
        ("pool-wait", &mut config.policy.pool_wait),
        ("abandon-after", &mut config.policy.abandon_after),
        ("default-timeout", &mut config.default_timeout),
        ("max-timeout", &mut config.max_timeout),
    ] {
        *setting = table.duration(key)?.unwrap_or(*setting);
    }
    if config.policy.worker_timeout.as_secs() < 2 {
        return Err(
            table.locate(invalid!("worker-timeout must be at least 2s, since workers report twice a second"))
        );
    }
    config.policy.prefers_cached_inputs =
        table.flag("prefer-cached-inputs")?.unwrap_or(config.policy.prefers_cached_inputs);
    config.policy.max_lost_runs =
        read_count(&mut table, "max-lost-runs", 1)?.unwrap_or(config.policy.max_lost_runs);
    config.max_actions =
        read_count(&mut table, "max-actions", 1)?.map_or(config.max_actions, |max| max as usize);
    config.default_user_limits = config.default_user_limits.with(people::read_limits(&mut table)?);
    table.finish()?;
    Ok(config)
}

fn read_pool(name: &str, mut table: Table) -> Result<PoolConfig, Invalid> {
    let name: PoolName = name.parse().map_err(|error| table.locate(error))?;
    let facts = Facts::parse(table.pairs::<String>("facts")?).map_err(|error| table.locate(error))?;
    let images = table.list::<String>("images")?;
    let images = images.iter().map(|image| glob::glob(headroom_proto::platform::without_scheme(image)));
    let images = images.collect::<Result<_, _>>().map_err(|error| table.locate(error))?;
    let capacity = read_size(&mut table, "capacity")?;
    table.finish()?;
    Ok(PoolConfig { name, facts, images, capacity, ..PoolConfig::default() })
}

fn read_history(mut table: Table, auth: &AuthConfig) -> Result<HistoryConfig, Invalid> {
    let mut config = HistoryConfig::default();
    config.estimator.default = read_size(&mut table, "default-memory")?.unwrap_or(config.estimator.default);
    // Without tokens there are no tenants, and every caller can read every instance.
    let has_tenants = auth.mode == Mode::Authenticated;
    config.estimator.crosses_instances = table.flag("share-between-instances")?.unwrap_or(!has_tenants);
    config.estimator.uses_builtin_guesses = table.flag("builtin-guesses")?.unwrap_or(true);
    config.max_records =
        read_count(&mut table, "max-records", 10)?.map_or(config.max_records, |max| max as usize);
    for (glob, memory) in table.pairs::<ByteSize>("rules")? {
        let rule = glob::path_glob(&glob)
            .and_then(|matcher| Ok((matcher, memory.at_least(ByteSize::mib(1), &glob)?)));
        config.estimator.rules.push(rule.map_err(|error| table.locate(error))?);
    }
    table.finish()?;
    Ok(config)
}

/// Reads the `[builds]` table.
fn read_invocations(mut table: Table) -> Result<InvocationsConfig, Invalid> {
    let max_age = table.retention("max-age")?.unwrap_or(InvocationsConfig::default().max_age);
    let config = InvocationsConfig { max_age, max_size: read_size(&mut table, "max-size")? };
    table.finish().map(|()| config)
}
