//! `headroom up` runs a whole farm, a server and a worker, in one process.

use headroom_client::connect::ConnectArgs;
use headroom_proto::Invalid;
use headroom_server::Server;
use headroom_support::process;
use headroom_worker::{ServerConnections, Worker, WorkerArgs, WorkerConfig};

use crate::server::{ServerCommand, serve};

#[derive(clap::Args)]
pub struct Up {
    #[command(flatten)]
    server: ServerCommand,
    #[command(flatten, next_help_heading = "The worker")]
    worker: WorkerArgs,
}

impl Up {
    pub fn run(self) -> Result<(), Invalid> {
        let (logs, (server, mut file)) = (self.server.logs(), self.server.configure()?);
        if server.is_shared() {
            return Err(Invalid("`headroom up` keeps its store to itself. With --database, run `headroom server` and `headroom worker`".into()));
        }
        let worker = WorkerConfig::new(self.worker, &mut ConnectArgs::default(), &mut file)?
            .embedded_in_server(server.data_dir().join("worker"), server.secrets());
        file.finish()?;
        process::run_service(logs, async {
            let mut signals = process::Signals::catch()?;
            let server = Server::open(server).await?;
            let uplink = ServerConnections {
                name: "this server".into(),
                control: server.connect(),
                blobs: server.connect(),
            };
            let mut worker = Worker::start(worker, uplink).await?;
            server.set_own_worker(worker.id()).await;
            // A client that connects at once must find the pool ready.
            if let Err(error) = worker.join().await {
                worker.stop().await;
                return Err(error);
            }
            let (on_stop, serving) = (server.on_stop(), serve(server));
            tokio::pin!(serving);
            let outcome = tokio::select! {
                outcome = worker.run(&mut signals) => outcome,
                outcome = &mut serving => outcome.map(|()| true),
            };
            worker.stop().await;
            // After `headroom drain`, the cache and any other workers are still served.
            if !outcome? {
                tokio::select! {
                    outcome = serving => outcome?,
                    _ = signals.next() => {}
                }
            }
            on_stop.await;
            Ok(())
        })
    }
}
