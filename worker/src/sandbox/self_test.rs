//! Trial runs, which show what works on this host.

use std::{collections::BTreeMap, io, path::Path, time::Duration};

use super::{ROOT, Sandbox};
use crate::{
    facts::image,
    run::{Exit, Launch, OVERLAY, Order, Runner, Tracing},
    sys::{disk, user},
};

/// Looking at an image's compilers can be slow, as it is on the host.
const PATIENCE: Duration = Duration::from_mins(5);

/// Has this program start in `sandbox`, as an action, and do nothing.
pub async fn check(sandbox: &Sandbox) -> io::Result<()> {
    run(Some(sandbox), &sandbox.dir, own_words(sandbox, &[image::NOTHING]), BTreeMap::new(), None)
        .await
        .map(drop)
}

/// Has this program look around in `sandbox`, with these variables. Returns its report.
pub async fn survey(sandbox: &Sandbox, environment: BTreeMap<String, String>) -> io::Result<Vec<u8>> {
    Ok(run(Some(sandbox), &sandbox.dir, own_words(sandbox, &[]), environment, None).await?.0)
}

/// Says whether commands can be traced. `dir` is for the trial's files.
pub async fn can_trace(sandbox: Option<&Sandbox>, dir: &Path, tracing: Tracing) -> bool {
    let shell = || ["/bin/sh", "-c", ":"].map(String::from).to_vec();
    let words = sandbox.map_or_else(shell, |sandbox| own_words(sandbox, &[image::NOTHING]));
    let ran = run(sandbox, dir, words, BTreeMap::new(), Some(tracing)).await;
    let trace = ran
        .inspect_err(|error| tracing::debug!("cannot trace: {error}"))
        .ok()
        .and_then(|(_, exit)| exit.trace);
    trace.is_some_and(|trace| !trace.is_partial && !trace.is_disturbed)
}

fn own_words(sandbox: &Sandbox, arguments: &[&str]) -> Vec<String> {
    let program = sandbox.kit.whole.iter().map(|word| word.to_string_lossy().into_owned());
    program.chain([image::FLAG].iter().chain(arguments).map(|word| (*word).into())).collect()
}

/// Runs a command that must succeed. Returns what it printed too.
async fn run(
    sandbox: Option<&Sandbox>,
    dir: &Path,
    arguments: Vec<String>,
    environment: BTreeMap<String, String>,
    tracing: Option<Tracing>,
) -> io::Result<(Vec<u8>, Exit)> {
    let (overlay, user) = sandbox.map_or((false, None), |sandbox| (sandbox.has_overlay, sandbox.user));
    let slot = dir.join("trial");
    let (lower, stdout, stderr) = (slot.join("inputs"), slot.join("stdout"), slot.join("stderr"));
    let wrapper = tokio::task::block_in_place(|| {
        disk::make_empty(&slot)?;
        [&lower, &slot.join("tmp")].into_iter().try_for_each(|dir| user::create_dir_for(dir, user))?;
        let root = if overlay { slot.join(OVERLAY) } else { lower.clone() };
        sandbox.map(|sandbox| sandbox.wrap(&root, &slot, &[])).transpose()
    })?;
    let directory =
        if sandbox.is_some_and(|sandbox| sandbox.kind.has_mounts()) { ROOT.into() } else { lower.clone() };
    let launch = Launch {
        arguments,
        environment,
        directory,
        stdout: stdout.clone(),
        stderr: stderr.clone(),
        wrapper,
        tracing,
    };
    let mut runner = Runner::start(None)?;
    let ran = async {
        runner.isolate(sandbox.map(Sandbox::isolation).unwrap_or_default()).await?;
        if overlay {
            runner.ask(Order::Mount { lower, dir: slot.clone(), user }).await?;
            // Some kernels mount it read-only, where the disk does not suit.
            tokio::fs::create_dir(runner.path_to(&slot.join(OVERLAY)).join("written")).await?;
        }
        runner.run(launch, PATIENCE, std::future::pending()).await
    };
    let ran = ran.await;
    runner.stop().await;
    let (exit, _) = ran?;
    if exit.code == 0 {
        return Ok((tokio::fs::read(stdout).await?, exit));
    }
    let said = tokio::fs::read(stderr).await?;
    let said = String::from_utf8_lossy(&said);
    Err(io::Error::other(format!("a trial run ended with code {}: {:.600}", exit.code, said.trim())))
}
