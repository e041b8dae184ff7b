//! Runs sbatch, squeue and scancel.

use std::{path::Path, process::Stdio, time::Duration};

use tokio::{io::AsyncWriteExt, process::Command};

use super::failure::{Failure, last_lines};

const COMMAND_TIMEOUT: Duration = Duration::from_mins(1);
/// Slurm's error has one of these phrases, in upper or lower case, when trying again may well work.
const TRANSIENT_ERRORS: [&str; 8] = [
    "unable to contact",
    "timed out",
    "temporarily",
    "connection",
    "zero bytes",
    "maxsubmit",
    "grpsubmit",
    "standby mode",
];

/// A job as one line of squeue's output describes it.
#[derive(Debug)]
pub struct ListedJob {
    pub id: String,
    pub state: String,
    pub name: String,
    pub reason: String,
}

/// Runs sbatch in `dir` with `script` as its input, and returns the job's id.
pub async fn submit(arguments: &[String], script: &str, dir: &Path) -> Result<String, Failure> {
    let stdout = run(command("sbatch").args(arguments).current_dir(dir), script).await?;
    // The last line is the id, perhaps followed by ";" and a cluster. A site's plugin may print other lines.
    let id = stdout
        .lines()
        .rev()
        .filter_map(|line| line.trim().split(';').next())
        .find(|id| id.parse::<u64>().is_ok());
    id.map(String::from)
        .ok_or_else(|| Failure::permanent(format!("sbatch printed no job id, but: {}", last_lines(&stdout))))
}

/// Asks whether Slurm would accept a job with these `arguments`, and submits none.
pub async fn test_submission(arguments: &[String]) -> Result<(), Failure> {
    run(command("sbatch").args(arguments).arg("--test-only"), "#!/bin/bash -l\n").await.map(drop)
}

/// Returns this Unix user's jobs that have not ended.
pub async fn list() -> Result<Vec<ListedJob>, Failure> {
    let user = format!("--user={}", rustix::process::geteuid().as_raw());
    let stdout =
        run(command("squeue").args(["--noheader", "--all", "--format=%i|%T|%j|%r", &user]), "").await?;
    let parse = |line: &str| {
        let mut fields = line.splitn(4, '|').map(|field| field.trim().to_owned());
        Some(ListedJob {
            id: fields.next()?,
            state: fields.next()?,
            name: fields.next()?,
            reason: fields.next()?,
        })
    };
    Ok(stdout.lines().filter_map(parse).collect())
}

/// Returns a transient failure if job `id` has ended through no fault of its own. Slurm remembers an ended job for five
/// minutes.
pub async fn interruption(id: &str) -> Option<Failure> {
    let arguments = ["--noheader", "--states=all", "--format=%T", &format!("--jobs={id}")];
    let how = match run(command("squeue").args(arguments), "").await.ok()?.trim() {
        "CANCELLED" => "was cancelled",
        "PREEMPTED" => "was preempted",
        "NODE_FAIL" | "BOOT_FAIL" => "lost its node",
        _ => return None,
    };
    Some(Failure::transient(format!("Job {id} {how} before its worker joined")))
}

/// Cancels the jobs `ids`. With `only_if_pending`, a job that has started is left alone.
pub async fn cancel(ids: &[String], only_if_pending: bool) -> Result<(), Failure> {
    run(command("scancel").arg("--quiet").args(only_if_pending.then_some("--state=PENDING")).args(ids), "")
        .await
        .map(drop)
}

/// Prepares to run `program` without some of the server's variables.
///
/// A job inherits sbatch's variables, which must hold neither the server's settings and secrets, nor the allocation
/// that the server itself may run in. The other variables that are removed would change what squeue and scancel select.
fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        let starts_with_any = |prefixes: &[&str]| {
            prefixes.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
        };
        if starts_with_any(&[
            "HEADROOM_",
            "AWS_",
            "PG",
            "SLURM",
            "SBATCH_MEM_PER_",
            "SQUEUE_",
            "SCANCEL_",
            "CUDA_VISIBLE_DEVICES",
        ]) && !starts_with_any(&["SLURM_CONF", "SLURM_JWT", "PGI"])
            || ["SBATCH_ARRAY_INX", "SBATCH_CLUSTERS", "SBATCH_WAIT"].iter().any(|removed| name == *removed)
        {
            command.env_remove(name);
        }
    }
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

/// Runs `command` with `input` on its standard input, and returns its standard output.
async fn run(command: &mut Command, input: &str) -> Result<String, Failure> {
    let program = command.as_std().get_program().to_string_lossy().into_owned();
    let cannot_run = |error| {
        Failure::permanent(format!(
            "The server cannot run {program}: {error}. Start it on a host that submits jobs, with Slurm on its PATH"
        ))
    };
    let mut child = command.spawn().map_err(cannot_run)?;
    let stdin = child.stdin.take();
    let write_input = async {
        // The program may fail before it reads, and then its exit status says more than this error.
        if let Some(mut stdin) = stdin {
            _ = stdin.write_all(input.as_bytes()).await;
        }
    };
    let ended = tokio::time::timeout(COMMAND_TIMEOUT, async {
        tokio::join!(write_input, child.wait_with_output()).1
    })
    .await;
    let timed_out = |_| Failure::transient(format!("{program} did not answer within a minute"));
    let output = ended.map_err(timed_out)?.map_err(cannot_run)?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into());
    }
    let stderr = last_lines(&String::from_utf8_lossy(&output.stderr));
    Err(Failure {
        message: format!("{program} failed ({}): {stderr}", output.status),
        is_permanent: is_permanent(&stderr),
    })
}

fn is_permanent(stderr: &str) -> bool {
    !TRANSIENT_ERRORS.iter().any(|phrase| stderr.to_lowercase().contains(phrase))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_limit_on_the_number_of_jobs_is_transient() {
        let stderr = |limit| {
            format!(
                "sbatch: error: {limit} / sbatch: error: Batch job submission failed: Job violates accounting/QOS \
                 policy (job submit limit, user's size and/or time limits)"
            )
        };
        let limits =
            ["QOSMaxWallDurationPerJobLimit", "QOSMaxSubmitJobPerUserLimit", "AssocGrpSubmitJobsLimit"];
        assert_eq!(limits.map(|limit| super::is_permanent(&stderr(limit))), [true, false, false]);
    }
}
