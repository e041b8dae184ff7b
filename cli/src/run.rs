//! `headroom run` runs one command on a pool, through the Remote Execution API.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use headroom_client::{
    cas::Cas,
    execution::{Execution, Update},
};
use headroom_proto::{DigestFunction, PoolName, google::protobuf, image::SURVEY_COMMAND, quoted, reapi, v1};
use headroom_support::text;
use prost::Message;

use crate::{client::Client, output::print_json};

/// The time after which the user is told that the command is still queued.
const QUEUED_NOTICE_DELAY: Duration = Duration::from_secs(3);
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

    /// Has a worker of `pool` find out what software the container image `image` has.
    pub async fn survey_image(client: Client, pool: PoolName, image: &str) -> Result<v1::Survey> {
        let (properties, command) =
            (vec![("container-image".into(), image.into())], vec![SURVEY_COMMAND.into()]);
        let run = Self {
            properties,
            pool: Some(pool),
            env: Vec::new(),
            timeout: None,
            json: false,
            client,
            command,
        };
        let cas = run.cas().await?;
        let response = run.execute(&cas).await?;
        if let Some(status) = response.status.filter(|status| status.code != 0) {
            bail!("{}", status.message);
        }
        let result = response.result.filter(|result| result.exit_code == 0).with_context(|| {
            format!("cannot look into {image}. If the config lets a pool stand in for that image, leave out --image")
        })?;
        let printed = cas.read(DIGEST_FUNCTION.parse(result.stdout_digest.as_ref(), "log")?).await?;
        Ok(Message::decode(printed.as_slice())?)
    }

    async fn cas(&self) -> Result<Cas> {
        Ok(Cas::new(self.client.connection().await?, self.client.instance().parse()?, DIGEST_FUNCTION))
    }

    /// Runs the command, prints its output, and returns its exit code.
    pub async fn run(self) -> Result<ExitCode> {
        let cas = self.cas().await?;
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

        let status_error = |status| self.client.status_error(&status);
        let mut execution =
            Execution::start(self.client.connection().await?, request).await.map_err(status_error)?;
        let spinner = crate::terminal::progress("queued", None);
        let (mut is_queued, mut has_shown_notice) = (true, false);
        loop {
            let update = tokio::select! {
                update = execution.next() => update.map_err(status_error)?,
                () = tokio::time::sleep(QUEUED_NOTICE_DELAY), if is_queued && !has_shown_notice => {
                    let id = text::one_line(execution.id());
                    spinner.suspend(|| eprintln!("headroom: waiting for a worker. `headroom explain {id}` says why"));
                    has_shown_notice = true;
                    continue;
                }
            };
            is_queued = match update {
                Update::Done(response) => return Ok(*response),
                Update::Queued => true,
                Update::Running => false,
            };
            spinner.set_message(if is_queued { "queued" } else { "running" });
        }
    }
}
