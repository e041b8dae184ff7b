//! Implements `headroom doctor`, which reports what a worker would find on this host and what is wrong with it.

use std::{
    fmt::Write as _,
    io::{self, Write as _},
    path::PathBuf,
    process::ExitCode,
};

use headroom_client::connect::ConnectArgs;
use headroom_proto::{
    ByteSize, Invalid, invalid,
    platform::{Facts, Identity},
    v1,
};
use headroom_support::dirs;

use crate::{
    config::{WorkerArgs, WorkerConfig},
    facts::{HostInfo, Problem},
    memory::{Monitor, cannot_park_message},
    run::HelperClient,
    sandbox,
    sandbox::{SandboxConfig, Setup},
    sys::disk,
    work_dir::WorkDir,
};

/// The exit code with which every command reports that a check found something wrong.
const PROBLEMS_EXIT_CODE: u8 = 6;

/// Show what a worker would find on this host, and what is wrong. It takes a worker's flags
#[derive(Debug, clap::Args)]
pub struct DoctorCommand {
    #[command(flatten)]
    worker: WorkerArgs,
    /// A TOML file of settings, of which the `worker` table is read
    #[arg(long, env = "HEADROOM_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(serde::Serialize)]
struct Report {
    facts: Facts,
    fingerprint: String,
    compilers: Vec<v1::Compiler>,
    slots: u32,
    capacity_bytes: u64,
    memory_backend: &'static str,
    sandbox: &'static str,
    traces_actions: bool,
    parks_actions: bool,
    problems: Vec<Problem>,
}

impl DoctorCommand {
    /// Prints the report. The exit code is a failure if a problem will make builds fail. This blocks.
    pub fn run(self) -> Result<ExitCode, Invalid> {
        let config =
            WorkerConfig::standalone(self.worker, &mut ConnectArgs::default(), self.config.as_deref())?;
        let report = diagnose(&config)?;
        let text = if self.json {
            serde_json::to_string_pretty(&report).unwrap_or_default()
        } else {
            render(&report)
        };
        // A reader such as `head` may have gone.
        _ = writeln!(io::stdout(), "{text}");
        match report.problems.iter().filter(|problem| problem.severity == "error").count() {
            0 => Ok(ExitCode::SUCCESS),
            count => {
                eprintln!("headroom: {count} of the problems will make builds fail");
                Ok(PROBLEMS_EXIT_CODE.into())
            }
        }
    }
}

fn diagnose(config: &WorkerConfig) -> Result<Report, Invalid> {
    let mut host_info = HostInfo::detect(config.probe.clone(), &config.facts)?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let runtime = runtime.map_err(|error| invalid!("cannot start threads: {error}"))?;
    let setup = try_sandbox(&runtime, config, &mut host_info)?;
    let mut problems = host_info.all_problems();
    match &setup {
        Ok(setup) => problems.extend(setup.warnings.iter().cloned().map(Problem::warning)),
        Err(error) => problems.push(Problem::error(error.to_string())),
    }
    let parking = config.parks.then(|| runtime.block_on(HelperClient::probe_parking()));
    if let Some(Err(error)) = &parking {
        problems.push(Problem::warning(cannot_park_message(error)));
    }
    let monitor = Monitor::start(config.memory_backend, config.memory)?;
    if monitor.backend() == "proc" {
        problems.push(Problem::warning(
            "memory is measured through /proc. That works, but no kernel limit stands behind the worker's own. \
             For one, start it with `systemd-run --user --scope -p Delegate=yes`."
                .into(),
        ));
    }
    if config.memory.is_some_and(|wanted| wanted > monitor.capacity()) {
        problems.push(Problem::warning(format!(
            "--memory is more than the {} that this host can give.",
            monitor.capacity()
        )));
    }
    let unusable = config.sandbox.expose.iter().filter_map(|path| sandbox::check_exposed(path).err());
    problems.extend(unusable.map(|error| Problem::error(format!("{error}."))));
    if let Some(dir) = &config.work_dir
        && let Some(kind) = dirs::network_file_system(dir)
    {
        problems.push(Problem::warning(format!(
            "{} is on {kind}, which is slow. Give --work-dir a local disk.",
            dir.display()
        )));
    }
    Ok(Report {
        fingerprint: Identity::of(&host_info.facts, &host_info.toolset).fingerprint(),
        facts: host_info.facts,
        compilers: host_info.toolset.compilers,
        slots: config.slots,
        capacity_bytes: monitor.capacity().0,
        memory_backend: monitor.backend(),
        traces_actions: setup.as_ref().is_ok_and(|setup| setup.can_trace),
        parks_actions: parking.is_some_and(|probed| probed.is_ok()),
        sandbox: setup.map_or("none", |setup| setup.name()),
        problems,
    })
}

/// Sets up the sandbox in a temporary directory, since a worker may be using the work directory. The inner error says
/// why no sandbox works.
fn try_sandbox(
    runtime: &tokio::runtime::Runtime,
    config: &WorkerConfig,
    host_info: &mut HostInfo,
) -> Result<Result<Setup, Invalid>, Invalid> {
    let base = config.work_dir.clone().map_or_else(dirs::default_base, Ok)?;
    let dir = base.join(format!("doctor-{}", uuid::Uuid::new_v4()));
    let config = &SandboxConfig { is_work_dir_chosen: false, ..config.sandbox.clone() };
    let mut work_dir = WorkDir::claim(Some(dir.clone()))?;
    let setup = runtime.block_on(sandbox::set_up(config, host_info, &mut work_dir));
    drop(work_dir);
    _ = disk::remove(&dir);
    Ok(setup)
}

fn render(report: &Report) -> String {
    let mut text = String::from("Facts\n");
    for (name, value) in report.facts.as_map() {
        _ = writeln!(text, "  {name:20}{value}");
    }
    for compiler in &report.compilers {
        _ = writeln!(text, "\nCompiler {}\n  {}, for {}", compiler.path, compiler.banner, compiler.target);
        for dir in &compiler.include_directories {
            _ = writeln!(text, "  includes {dir}");
        }
    }
    _ = write!(
        text,
        "\nSlots        {}\nMemory       {}, measured through {}\nIf short     actions are {}\nSandbox      {}\nHost files   {}\nFingerprint  {}\n",
        report.slots,
        ByteSize(report.capacity_bytes),
        report.memory_backend,
        if report.parks_actions { "parked" } else { "killed and run again" },
        report.sandbox,
        if report.traces_actions {
            "traced for each action"
        } else {
            "not traced, so results depend on all of them"
        },
        report.fingerprint
    );
    for Problem { severity, message } in &report.problems {
        _ = write!(text, "\n{severity}: {message}");
    }
    if report.problems.is_empty() {
        text += "\nNo problem was found.";
    }
    text
}
