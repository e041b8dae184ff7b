//! A worker as a process of its own: `headroom worker`, and `headroom-worker`.

use std::path::PathBuf;

use headroom_proto::{
    Invalid,
    connect::ConnectArgs,
    startup::{config_file::Table, process},
};

use crate::{Uplink, Worker, WorkerArgs, WorkerConfig};

/// Run actions for a server
#[derive(Debug, clap::Parser)]
#[command(version, args_override_self = true)]
pub struct WorkerCommand {
    #[command(flatten)]
    connect: ConnectArgs,
    #[command(flatten)]
    worker: WorkerArgs,
    /// A TOML file of settings, of which the `worker` table is read
    #[arg(long, env = "HEADROOM_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

impl WorkerCommand {
    /// Works until SIGINT or SIGTERM. This blocks.
    pub fn run(mut self) -> Result<(), Invalid> {
        let mut file = Table::read(self.config.as_deref())?;
        let config = WorkerConfig::new(self.worker, &mut self.connect, &mut file)?;
        file.finish_beside(&[
            "listen",
            "data-dir",
            "max-size",
            "allow-unauthenticated",
            "scheduler",
            "pools",
            "history",
        ])?;
        process::run_service(async {
            let stop = process::stop_signal()?;
            let (control, blobs) = (self.connect.connect().await?, self.connect.connect().await?);
            let mut worker =
                Worker::start(config, Uplink { name: self.connect.url().to_string(), control, blobs })
                    .await?;
            let outcome = tokio::select! {
                error = worker.work() => Err(error),
                () = stop => Ok(()),
            };
            worker.stop().await;
            outcome
        })
    }
}
