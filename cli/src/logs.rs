//! `headroom logs` prints what an action has printed, and can follow it while it runs.

use std::{
    io::{self, IsTerminal, Write},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use headroom_client::cas::Cas;
use headroom_proto::{DigestFunction, v1};
use headroom_support::text;

use crate::{
    client::Client,
    exit::{self, Exit},
    explain,
};

const POLL_INTERVAL: Duration = Duration::from_millis(300);
/// A server that has gone is asked this many more times, which takes at least a minute.
const MAX_FAILED_POLLS: u32 = 200;

#[derive(clap::Args)]
pub struct Logs {
    /// A source file, an output's path, a target, or the start of an action's id
    #[arg(value_name = "WHAT", value_parser = explain::parse_query)]
    query: String,
    /// Go on printing until the action ends
    #[arg(long, short)]
    follow: bool,
    #[command(flatten)]
    client: Client,
}

impl Logs {
    pub async fn run(self) -> Result<()> {
        let Self { query, follow, client } = self;
        let v1::ActionRecord { instance, id, .. } = explain::find_action(&client, query).await?;
        let mut request = v1::ReadOutputRequest { instance, id, run_started_at_ms: 0, offsets: vec![0, 0] };
        let (mut outputs, mut failed_polls) =
            ([without_escapes(io::stdout()), without_escapes(io::stderr())], 0);
        loop {
            let reply = match client.call(async |admin| admin.read_output(request.clone()).await).await {
                Err(error)
                    if follow
                        && exit::code_of(&error) == Exit::Unreachable.into()
                        && failed_polls < MAX_FAILED_POLLS =>
                {
                    failed_polls += 1;
                    tokio::time::sleep(POLL_INTERVAL).await;
                    continue;
                }
                reply => reply?,
            };
            let action = reply.action.unwrap_or_default();
            failed_polls = 0;
            if let Some(run) = action.runs.last().filter(|run| run.started_at_ms != request.run_started_at_ms)
            {
                if request.offsets != [0, 0] {
                    eprintln!("headroom: the action has started again, on {}", text::one_line(&run.worker));
                }
                (request.run_started_at_ms, request.offsets) = (run.started_at_ms, vec![0, 0]);
            }
            for ((piece, offset), output) in reply.pieces.iter().zip(&mut request.offsets).zip(&mut outputs) {
                output.write_all(piece).and_then(|()| output.flush())?;
                *offset += piece.len() as u64;
            }
            match action.state.as_str() {
                _ if reply.pieces.iter().any(|piece| !piece.is_empty()) => {}
                "queued" | "running" if follow => tokio::time::sleep(POLL_INTERVAL).await,
                "queued" => bail!("the action has not started yet. Pass --follow to wait for it"),
                "running" if reply.pieces.is_empty() => {
                    bail!("the action's worker does not answer. Try again, or pass --follow")
                }
                "running" => return Ok(()),
                _ => return print_rest(&client, &action, &request.offsets, outputs).await,
            }
        }
    }
}

/// Returns a writer to `output`, which drops the action's escapes if it is a terminal.
fn without_escapes<
    T: anstream::stream::RawStream + anstream::stream::AsLockedWrite + IsTerminal + 'static,
>(
    output: T,
) -> Box<dyn Write> {
    if IsTerminal::is_terminal(&output) {
        Box::new(anstream::StripStream::new(output))
    } else {
        Box::new(output)
    }
}

/// Prints the stored logs of an action that has ended, from these `offsets`.
async fn print_rest(
    client: &Client,
    action: &v1::ActionRecord,
    offsets: &[u64],
    outputs: [Box<dyn Write>; 2],
) -> Result<()> {
    let function = DigestFunction::from_wire(action.digest_function)?;
    let cas = Cas::new(client.connection().await?, action.instance.parse()?, function);
    for ((log, offset), mut output) in
        [&action.stdout_digest, &action.stderr_digest].into_iter().zip(offsets).zip(outputs)
    {
        let Some(digest) = function.parse_text(log).filter(|digest| digest.size > *offset) else { continue };
        let whole = cas
            .read(digest)
            .await
            .map_err(|error| client.cas_error(error))
            .context("cannot read the action's log")?;
        output
            .write_all(whole.get(usize::try_from(*offset)?..).unwrap_or_default())
            .and_then(|()| output.flush())?;
    }
    if action.exit_code.is_none() {
        eprintln!(
            "headroom: the action has the state {}. `headroom explain {}` says more",
            action.state, action.id
        );
    }
    Ok(())
}
