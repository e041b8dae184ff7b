//! `headroom run` runs one command on a pool, through the Remote Execution API.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use backon::{ConstantBuilder, Retryable};
use headroom_client::{
    cas::Cas,
    connect::{Connection, describe},
};
use headroom_proto::{
    DigestFunction, PoolName,
    google::{
        longrunning::{Operation, operation},
        protobuf,
    },
    limits, quoted,
    reapi::{self, execution_client::ExecutionClient},
};
use headroom_support::text;
use prost::Message;
use tonic::{Code, Status, Streaming};

use crate::{client::Client, output::print_json};

/// The time after which the user is told that the command is still queued.
const QUEUED_NOTICE_DELAY: Duration = Duration::from_secs(3);
/// The time for which a lost server is retried.
const RECONNECT_TIMEOUT: Duration = Duration::from_mins(1);
const RECONNECT_DELAY: Duration = Duration::from_millis(250);
const DIGEST_FUNCTION: DigestFunction = DigestFunction::Sha256;

#[derive(clap::Args)]
pub struct Run {
    /// An exec property, such as cuda=">=11.8" or gpus=1
    #[arg(long = "property", short, value_name = "KEY=VALUE", value_parser = parse_key_value)]
    properties: Vec<(String, String)>,
    /// Short for --property Pool=POOL
    #[arg(long)]
    pool: Option<PoolName>,
    /// A variable for the command. It gets none of this shell's
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value)]
    env: Vec<(String, String)>,
    /// The longest that it may run, such as 30s [default: the server's]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// Print the exit code, worker and output as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: Client,
    /// The program and its arguments. It runs in an empty directory, and is never cached
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<String>,
}

fn parse_key_value(text: &str) -> Result<(String, String)> {
    // `cuda>=11.8` is how people write `cuda=>=11.8`.
    let end = text.find(['=', '<', '>', '!']).filter(|end| !text[..*end].trim().is_empty());
    let (key, value) = text.split_at(end.with_context(|| format!("{} is not KEY=VALUE", quoted(text)))?);
    Ok((key.trim().into(), value.strip_prefix('=').unwrap_or(value).into()))
}

impl Run {
    /// Runs a command that does nothing in `pool`, which makes the server start a worker there.
    pub async fn do_nothing_in(client: Client, pool: PoolName) -> Result<()> {
        let (properties, env, command) = (Vec::new(), Vec::new(), vec!["true".into()]);
        Self { properties, pool: Some(pool), env, timeout: None, json: false, client, command }
            .run()
            .await
            .map(drop)
    }

    /// Runs the command, prints its output, and returns its exit code.
    pub async fn run(self) -> Result<ExitCode> {
        let cas = Cas::new(self.client.connection().await?, self.client.instance().parse()?, DIGEST_FUNCTION);
        let response = self.execute(&cas).await?;
        let result = response.result.unwrap_or_default();
        let worker = result.execution_metadata.map(|metadata| metadata.worker).unwrap_or_default();
        let logs = [result.stdout_digest, result.stderr_digest];
        let [stdout, stderr] = logs.map(|digest| {
            DIGEST_FUNCTION.parse(digest.as_ref(), "log").unwrap_or(DIGEST_FUNCTION.digest(b""))
        });
        if self.json {
            let text =
                async |digest| anyhow::Ok(String::from_utf8_lossy(&cas.read(digest).await?).into_owned());
            print_json(&serde_json::json!({
                "exit_code": result.exit_code,
                "worker": worker,
                "stdout": text(stdout).await?,
                "stderr": text(stderr).await?,
                "message": response.message,
            }))?;
        } else {
            cas.read_into(stdout, &mut tokio::io::stdout())
                .await
                .map_err(|error| self.client.cas_error(error))?;
            cas.read_into(stderr, &mut tokio::io::stderr())
                .await
                .map_err(|error| self.client.cas_error(error))?;
            write!(io::stderr(), "{}", text::lines(&response.message))?;
        }
        if let Some(status) = response.status.filter(|status| status.code != 0) {
            bail!("{}", status.message);
        }
        Ok(u8::try_from(result.exit_code).unwrap_or(u8::MAX).into())
    }

    async fn execute(&self, cas: &Cas) -> Result<reapi::ExecuteResponse> {
        let variables = self.env.iter().cloned().collect::<BTreeMap<_, _>>().into_iter();
        let command = reapi::Command {
            arguments: self.command.clone(),
            environment_variables: variables
                .map(|(name, value)| reapi::command::EnvironmentVariable { name, value })
                .collect(),
            ..Default::default()
        };
        let command = command.encode_to_vec();
        let mut properties = self.properties.clone();
        properties.extend(self.pool.iter().map(|pool| ("Pool".into(), pool.to_string())));
        properties.sort();
        let properties =
            properties.into_iter().map(|(name, value)| reapi::platform::Property { name, value });
        let action = reapi::Action {
            command_digest: Some(DIGEST_FUNCTION.digest(&command).to_wire()),
            input_root_digest: Some(DIGEST_FUNCTION.digest(b"").to_wire()),
            platform: Some(reapi::Platform { properties: properties.collect() }),
            timeout: self.timeout.map(|timeout| protobuf::Duration {
                seconds: timeout.as_secs().try_into().unwrap_or(i64::MAX),
                nanos: timeout.subsec_nanos().cast_signed(),
            }),
            do_not_cache: true,
            ..Default::default()
        };
        let action = action.encode_to_vec();
        let request = reapi::ExecuteRequest {
            instance_name: self.client.instance(),
            action_digest: Some(DIGEST_FUNCTION.digest(&action).to_wire()),
            skip_cache_lookup: true,
            ..Default::default()
        };
        let blobs = [command, action].map(|blob| (DIGEST_FUNCTION.digest(&blob), blob));
        cas.write(blobs.into()).await.map_err(|error| self.client.cas_error(error))?;

        let mut execution = ExecutionClient::new(self.client.connection().await?)
            .max_decoding_message_size(limits::MAX_MESSAGE_BYTES);
        let status_error = |status| self.client.status_error(&status);
        let mut updates = execution.execute(request).await.map_err(status_error)?.into_inner();
        let spinner = crate::terminal::progress("queued", None);
        let (mut is_queued, mut has_shown_notice, mut name) = (true, false, String::new());
        loop {
            let update = tokio::select! {
                update = updates.message() => update,
                () = tokio::time::sleep(QUEUED_NOTICE_DELAY), if is_queued && !has_shown_notice => {
                    let id = name.rsplit('/').next().unwrap_or_default();
                    spinner.suspend(|| eprintln!("headroom: waiting for a worker. `headroom explain {}` says why", text::one_line(id)));
                    has_shown_notice = true;
                    continue;
                }
            };
            let update = match update {
                Ok(Some(update)) => update,
                Err(status) if name.is_empty() || !is_transient(&status) => return Err(status_error(status)),
                _ => {
                    updates = reconnect(&execution, &name).await?;
                    continue;
                }
            };
            name = update.name;
            let metadata = reapi::ExecuteOperationMetadata::decode(
                update.metadata.unwrap_or_default().value.as_slice(),
            )?;
            is_queued = metadata.stage() != reapi::execution_stage::Value::Executing;
            spinner.set_message(if is_queued { "queued" } else { "running" });
            match update.result {
                Some(operation::Result::Response(response)) => {
                    return Ok(Message::decode(response.value.as_slice())?);
                }
                Some(operation::Result::Error(status)) => bail!("{}", status.message),
                None => {}
            }
        }
    }
}

fn is_transient(status: &Status) -> bool {
    [Code::Unavailable, Code::Unknown, Code::Cancelled, Code::Internal].contains(&status.code())
}

/// Resumes the updates of the operation `name` with `WaitExecution`, so that a running command survives a restart of
/// the server.
async fn reconnect(execution: &ExecutionClient<Connection>, name: &str) -> Result<Streaming<Operation>> {
    let began = Instant::now();
    // The first try waits too, or a server that ends each stream at once would be called in a tight loop.
    tokio::time::sleep(RECONNECT_DELAY).await;
    let wait_execution = || async {
        execution.clone().wait_execution(reapi::WaitExecutionRequest { name: name.into() }).await
    };
    let backoff = ConstantBuilder::new().with_delay(RECONNECT_DELAY).with_jitter().without_max_times();
    let should_retry = |status: &Status| is_transient(status) && began.elapsed() < RECONNECT_TIMEOUT;
    match wait_execution.retry(backoff).when(should_retry).await {
        Ok(updates) => Ok(updates.into_inner()),
        Err(status) => {
            bail!("the server stopped before the command ended ({}). Run it again", describe(&status))
        }
    }
}
