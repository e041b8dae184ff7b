//! Runs test commands in a sandbox, to find out what works on this host.

use std::{collections::BTreeMap, io, path::Path, time::Duration};

use super::{Placement, ROOT, Sandbox};
use crate::{
    facts::image,
    run::{Exit, HelperClient, Launch, OVERLAY_DIR, Request, TraceConfig},
    sys::{disk, user},
};

/// The time that a test command may take. Examining an image's compilers can be slow, as it is on the host.
const TIMEOUT: Duration = Duration::from_mins(5);

/// Checks that this program can start in `sandbox` as an action.
pub async fn check(sandbox: &Sandbox) -> io::Result<()> {
    run(Some(sandbox), &sandbox.dir, own_command(sandbox, &[image::NO_OP_ARGUMENT]), BTreeMap::new(), None)
        .await
        .map(drop)
}

/// Runs this program in `sandbox` with these variables, and returns its report of the facts there.
pub async fn inspect_image(sandbox: &Sandbox, environment: BTreeMap<String, String>) -> io::Result<Vec<u8>> {
    Ok(run(Some(sandbox), &sandbox.dir, own_command(sandbox, &[]), environment, None).await?.0)
}

/// Returns true if commands can be traced. `dir` is for the test's files.
pub async fn can_trace(sandbox: Option<&Sandbox>, dir: &Path, trace_config: TraceConfig) -> bool {
    let shell = || ["/bin/sh", "-c", ":"].map(String::from).to_vec();
    let args = sandbox.map_or_else(shell, |sandbox| own_command(sandbox, &[image::NO_OP_ARGUMENT]));
    let result = run(sandbox, dir, args, BTreeMap::new(), Some(trace_config)).await;
    let trace = result
        .inspect_err(|error| tracing::debug!("cannot trace: {error}"))
        .ok()
        .and_then(|(_, exit)| exit.trace);
    trace.is_some_and(|trace| !trace.is_partial && !trace.has_interfered)
}

fn own_command(sandbox: &Sandbox, arguments: &[&str]) -> Vec<String> {
    sandbox.survey_command().into_iter().chain(arguments.iter().map(|arg| (*arg).into())).collect()
}

/// Runs a command that must succeed. Returns its standard output and its exit.
async fn run(
    sandbox: Option<&Sandbox>,
    dir: &Path,
    arguments: Vec<String>,
    environment: BTreeMap<String, String>,
    trace_config: Option<TraceConfig>,
) -> io::Result<(Vec<u8>, Exit)> {
    let (overlay, user) = sandbox.map_or((false, None), |sandbox| (sandbox.has_overlay, sandbox.user));
    let slot = dir.join("trial");
    let (lower, stdout, stderr) = (slot.join("inputs"), slot.join("stdout"), slot.join("stderr"));
    let wrapper = tokio::task::block_in_place(|| {
        disk::make_empty(&slot)?;
        [&lower, &slot.join("tmp")].into_iter().try_for_each(|dir| user::create_dir_for(dir, user))?;
        let root = if overlay { slot.join(OVERLAY_DIR) } else { lower.clone() };
        sandbox.map(|sandbox| sandbox.wrap(&root, &Placement::Usual, &slot, &[], None)).transpose()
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
        trace_config,
    };
    let mut helper = HelperClient::start(None)?;
    let result = async {
        helper.isolate(sandbox.map(Sandbox::isolation).unwrap_or_default()).await?;
        if overlay {
            helper.call(Request::Mount { lower, dir: slot.clone(), user }).await?;
            // Some kernels mount the overlay read-only if the disk's file system does not suit it.
            tokio::fs::create_dir(helper.path_to(&slot.join(OVERLAY_DIR)).join("written")).await?;
        }
        helper.run(launch, TIMEOUT, tokio::sync::watch::channel(false).1, std::future::pending()).await
    };
    let result = result.await;
    helper.stop().await;
    let (exit, _) = result?;
    if exit.code == 0 {
        return Ok((tokio::fs::read(stdout).await?, exit));
    }
    let output = tokio::fs::read(stderr).await?;
    let output = String::from_utf8_lossy(&output);
    Err(io::Error::other(format!("a trial run ended with code {}: {:.600}", exit.code, output.trim())))
}
