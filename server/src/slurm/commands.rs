//! Running sbatch, squeue and scancel.

use std::{path::Path, process::Stdio, time::Duration};

use headroom_support::text;
use tokio::{io::AsyncWriteExt, process::Command};

const PATIENCE: Duration = Duration::from_mins(1);
/// What Slurm says, in lower case, when trying again may well work.
const PASSING: [&str; 8] = [
    "unable to contact",
    "timed out",
    "temporarily",
    "connection",
    "zero bytes",
    "maxsubmit",
    "grpsubmit",
    "standby mode",
];

#[derive(Debug, Clone)]
pub struct Failure {
    pub message: String,
    /// It will not go away by itself.
    pub is_lasting: bool,
}

impl Failure {
    pub fn lasting(message: String) -> Self {
        Self { message, is_lasting: true }
    }

    pub fn passing(message: String) -> Self {
        Self { message, is_lasting: false }
    }
}

/// A line of squeue's.
#[derive(Debug)]
pub struct Listed {
    pub id: String,
    pub state: String,
    pub name: String,
    pub reason: String,
}

/// Returns the job's id.
pub async fn submit(arguments: &[String], script: &str, dir: &Path) -> Result<String, Failure> {
    let printed = run(command("sbatch").args(arguments).current_dir(dir), script).await?;
    // A site's plugin may print too. The last line is the id, and perhaps ";" and a cluster.
    let id = printed
        .lines()
        .rev()
        .filter_map(|line| line.trim().split(';').next())
        .find(|id| id.parse::<u64>().is_ok());
    id.map(String::from)
        .ok_or_else(|| Failure::lasting(format!("sbatch printed no job id, but: {}", brief(&printed))))
}

/// This Unix user's jobs that have not ended.
pub async fn list() -> Result<Vec<Listed>, Failure> {
    let user = format!("--user={}", rustix::process::geteuid().as_raw());
    let printed =
        run(command("squeue").args(["--noheader", "--all", "--format=%i|%T|%j|%r", &user]), "").await?;
    let parse = |line: &str| {
        let mut fields = line.splitn(4, '|').map(|field| field.trim().to_owned());
        Some(Listed {
            id: fields.next()?,
            state: fields.next()?,
            name: fields.next()?,
            reason: fields.next()?,
        })
    };
    Ok(printed.lines().filter_map(parse).collect())
}

/// Set if a job has ended through no fault of its own. Slurm remembers one for five minutes.
pub async fn interruption(id: &str) -> Option<Failure> {
    let arguments = ["--noheader", "--states=all", "--format=%T", &format!("--jobs={id}")];
    let how = match run(command("squeue").args(arguments), "").await.ok()?.trim() {
        "CANCELLED" => "was cancelled",
        "PREEMPTED" => "was preempted",
        "NODE_FAIL" | "BOOT_FAIL" => "lost its node",
        _ => return None,
    };
    Some(Failure::passing(format!("Job {id} {how} before its worker joined")))
}

pub async fn cancel(ids: &[String], only_if_pending: bool) -> Result<(), Failure> {
    run(command("scancel").arg("--quiet").args(only_if_pending.then_some("--state=PENDING")).args(ids), "")
        .await
        .map(drop)
}

/// A job inherits sbatch's variables, which must hold neither the server's settings and secrets, nor
/// the allocation that the server itself may run in. Others would change what squeue and scancel select.
fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        let starts = |starts: &[&str]| {
            starts.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
        };
        if starts(&["HEADROOM_", "AWS_", "PG", "SLURM", "SQUEUE_", "SCANCEL_", "CUDA_VISIBLE_DEVICES"])
            && !starts(&["SLURM_CONF", "SLURM_JWT", "PGI"])
            || ["SBATCH_ARRAY_INX", "SBATCH_CLUSTERS", "SBATCH_WAIT"].iter().any(|own| name == *own)
        {
            command.env_remove(name);
        }
    }
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

async fn run(command: &mut Command, input: &str) -> Result<String, Failure> {
    let program = command.as_std().get_program().to_string_lossy().into_owned();
    let cannot_run = |error| {
        Failure::lasting(format!(
            "The server cannot run {program}: {error}. Start it on a host that submits jobs, with Slurm on its PATH"
        ))
    };
    let mut child = command.spawn().map_err(cannot_run)?;
    let stdin = child.stdin.take();
    let feed = async {
        // It may fail before it reads.
        if let Some(mut stdin) = stdin {
            _ = stdin.write_all(input.as_bytes()).await;
        }
    };
    let ended =
        tokio::time::timeout(PATIENCE, async { tokio::join!(feed, child.wait_with_output()).1 }).await;
    let silent = |_| Failure::passing(format!("{program} did not answer within a minute"));
    let output = ended.map_err(silent)?.map_err(cannot_run)?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into());
    }
    let said = brief(&String::from_utf8_lossy(&output.stderr));
    Err(Failure {
        message: format!("{program} failed ({}): {said}", output.status),
        is_lasting: is_lasting(&said),
    })
}

fn is_lasting(said: &str) -> bool {
    !PASSING.iter().any(|phrase| said.to_lowercase().contains(phrase))
}

/// The last lines, as one that is short enough for a gRPC trailer.
pub fn brief(output: &str) -> String {
    let lines: Vec<_> = output.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let last = lines[lines.len().saturating_sub(3)..].join(" / ");
    text::shortened(&text::one_line(&last), 900).into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_limit_on_the_number_of_jobs_passes() {
        let said = |limit| {
            format!(
                "sbatch: error: {limit} / sbatch: error: Batch job submission failed: Job violates accounting/QOS \
                 policy (job submit limit, user's size and/or time limits)"
            )
        };
        let limits =
            ["QOSMaxWallDurationPerJobLimit", "QOSMaxSubmitJobPerUserLimit", "AssocGrpSubmitJobsLimit"];
        assert_eq!(limits.map(|limit| super::is_lasting(&said(limit))), [true, false, false]);
    }
}
