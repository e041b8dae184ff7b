//! Implements `headroom worker` and `headroom-worker`, which run a worker as a process of its own.

use std::path::PathBuf;

use headroom_client::connect::ConnectArgs;
use headroom_proto::Invalid;
use headroom_support::{logging::LogArgs, process};

use crate::{
    config::{WorkerArgs, WorkerConfig},
    worker::{ServerConnections, Worker},
};

/// Run actions for a server
#[derive(Debug, clap::Args)]
pub struct WorkerCommand {
    #[command(flatten)]
    connect: ConnectArgs,
    #[command(flatten)]
    worker: WorkerArgs,
    #[command(flatten)]
    logs: LogArgs,
    /// A TOML file of settings, of which the `worker` table is read
    #[arg(long, env = "HEADROOM_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

impl WorkerCommand {
    /// Runs a worker until it has drained. This blocks.
    pub fn run(mut self) -> Result<(), Invalid> {
        let config = WorkerConfig::standalone(self.worker, &mut self.connect, self.config.as_deref())?;
        process::run_service(self.logs.log_format.unwrap_or_default(), async {
            let mut signals = process::Signals::catch()?;
            let (control, blobs) = (self.connect.connect_for_control().await?, self.connect.connect().await?);
            let mut worker = Worker::start(
                config,
                ServerConnections { name: self.connect.url().to_string(), control, blobs },
            )
            .await?;
            let outcome = worker.run(&mut signals).await.map(drop);
            worker.stop().await;
            outcome
        })
    }
}
