//! `headroom up`: a whole farm in one process.

use headroom_proto::{Invalid, connect::ConnectArgs, startup::process};
use headroom_server::Server;
use headroom_worker::{Uplink, Worker, WorkerArgs, WorkerConfig};

use crate::server::{Serve, serve};

#[derive(clap::Args)]
pub struct Up {
    #[command(flatten)]
    server: Serve,
    #[command(flatten)]
    worker: WorkerArgs,
}

impl Up {
    pub fn run(self) -> Result<(), Invalid> {
        let (server, mut file) = self.server.configure()?;
        let worker = WorkerConfig::new(self.worker, &mut ConnectArgs::default(), &mut file)?
            .or_work_dir(server.data_dir().join("worker"));
        file.finish()?;
        process::run_service(async {
            let stop = process::stop_signal()?;
            let server = Server::open(server).await?;
            let uplink =
                Uplink { name: "this server".into(), control: server.connect(), blobs: server.connect() };
            let mut worker = Worker::start(worker, uplink).await?;
            server.vouch_for(worker.id()).await;
            let work = async {
                // A client that connects at once must find the pool ready.
                worker.join().await?;
                tokio::select! {
                    error = worker.work() => Err(error),
                    outcome = serve(server) => outcome,
                }
            };
            let outcome = tokio::select! {
                outcome = work => outcome,
                () = stop => Ok(()),
            };
            worker.stop().await;
            outcome
        })
    }
}
