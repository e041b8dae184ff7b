//! Builds sbatch's arguments and the batch script. Only the operator's config goes into them, and the token goes only
//! into the script.

use std::{fmt::Write, path::Path};

use headroom_client::connect::ServerUrl;

use super::{
    config::{JobSize, MemoryRequest, SlurmConfig},
    logs,
};

/// Returns sbatch's arguments for a job called `name`.
pub fn arguments(config: &SlurmConfig, size: &JobSize, request: MemoryRequest, name: &str) -> Vec<String> {
    // By default a job inherits the ulimits of the server's host, which on a login node are too low for a compiler.
    let mut all = vec!["--propagate=NONE".to_owned()];
    // sbatch lets a later flag override an earlier one, so the operator can override only the flag above.
    all.extend(config.sbatch_args.iter().cloned());
    let mib = size.memory.0 >> 20;
    all.extend(["--parsable", "--nodes=1", "--ntasks=1", "--no-requeue"].map(String::from));
    for (flag, value) in [
        ("job-name", Some(name.to_owned())),
        ("cpus-per-task", Some(size.cores.to_string())),
        ("mem", (request == MemoryRequest::PerNode).then(|| format!("{mib}M"))),
        (
            "mem-per-cpu",
            (request == MemoryRequest::PerCpu).then(|| format!("{}M", mib.div_ceil(size.cores.into()))),
        ),
        ("time", Some((config.time.as_secs() / 60).to_string())),
        // The job runs where sbatch does, in the directory of logs.
        ("output", Some(logs::file_name("%j"))),
        ("partition", size.partition.clone()),
        ("account", config.account.clone()),
        ("qos", config.qos.clone()),
        ("gres", config.gres.clone()),
    ] {
        all.extend(value.map(|value| format!("--{flag}={value}")));
    }
    all
}

/// Returns a batch script that runs `setup`, starts a worker in a scratch directory, and removes that directory. The
/// cached inputs stay beside it, for the next job on that node.
pub fn script(
    config: &SlurmConfig,
    program: &Path,
    url: &ServerUrl,
    token: &str,
    allows_plaintext: bool,
) -> String {
    let quote = |word: &str| shlex::try_quote(word).unwrap_or_default().into_owned();
    let is_whole_program =
        program.file_name().is_none_or(|name| !name.as_encoded_bytes().starts_with(b"headroom-worker"));
    let mut command = quote(&program.to_string_lossy());
    _ = write!(
        command,
        r#"{} --server {} --pool {} --name "${{SLURMD_NODENAME:-$HOSTNAME}}-$SLURM_JOB_ID" --token-file "$scratch/token" --work-dir "$scratch/work" --idle-timeout {}ms --time-limit "$(({} - SECONDS))s""#,
        if is_whole_program { " worker" } else { "" },
        quote(&url.to_string()),
        quote(config.pool.as_str()),
        config.idle_timeout.as_millis(),
        config.time.as_secs(),
    );
    if allows_plaintext {
        command += " --allow-plaintext";
    }
    for argument in &config.worker_args {
        _ = write!(command, " {}", quote(argument));
    }
    let scratch = config.scratch.as_deref().unwrap_or("${SLURM_TMPDIR:-${TMPDIR:-/tmp}}");
    let scratch = scratch.strip_prefix("~/").map_or(scratch.into(), |rest| format!("$HOME/{rest}"));
    // No later job would find a cache in a directory that is named for this one, or remove it.
    let cache = if scratch.contains("SLURM_JOB") {
        "$scratch/cache".into()
    } else {
        format!("{scratch}/headroom-cache-$UID-$HOSTNAME")
    };
    // The script runs in a login shell, because that has `module`. It ignores SIGTERM so that it can clean up after the
    // worker, which gets its own signal. The loop removes what killed jobs have left on this node, which it knows by
    // the lock being free. The cache's directory is named by a variable, which an older worker ignores.
    format!(
        r#"#!/bin/bash -l
set -e
{setup}
set +xv
discard() {{ chmod -R u+rwX "$1" && rm -rf "$1"; }}
mkdir -p "{scratch}"
for old in "{scratch}/headroom-$HOSTNAME@"*; do
  if [[ -O $old && ! -L $old && -e $old/token ]] && flock -n "$old/lock" true; then discard "$old" || true; fi
done
scratch=$(mktemp -d "{scratch}/headroom-$HOSTNAME@$SLURM_JOB_ID.XXXXXX")
trap 'discard "$scratch"' EXIT
export HEADROOM_CACHE_DIR=${{HEADROOM_CACHE_DIR:-"{cache}"}}
exec 9>"$scratch/lock"
flock 9 || true
trap : TERM
cat >"$scratch/token" <<'TOKEN'
{token}
TOKEN
{command} 9>&-
"#,
        setup = config.setup
    )
}
