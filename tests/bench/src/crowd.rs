//! Loads a server with many simulated workers, each on a connection of its own. They speak the real protocol, and
//! sleep in place of running actions.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures::{StreamExt, stream::FuturesUnordered};
use headroom_client::connect::Connection;
use headroom_proto::{
    ByteSize, reapi,
    v1::{
        self, admin_client::AdminClient, server_message::Kind as FromServer,
        worker_message::Kind as FromWorker, workers_client::WorkersClient,
    },
};
use tokio::{sync::mpsc, task::JoinSet, time::sleep};
use tokio_stream::wrappers::ReceiverStream;

use crate::{
    actions::{self, Headers},
    endpoint::Endpoint,
    transfers,
};

const CAPACITY: ByteSize = ByteSize::gib(16);
const SLOTS: u32 = 4;
/// The limit on `Execute` calls in flight, all of which share one connection.
const MAX_CONCURRENCY: usize = 8000;

#[derive(clap::Args)]
pub struct Crowd {
    /// A new Headroom server, with no workers
    server: String,
    #[arg(long, default_value_t = 500)]
    workers: usize,
    /// Each takes a second
    #[arg(long, default_value_t = 100_000)]
    actions: usize,
}

impl Crowd {
    pub async fn run(self) -> Result<()> {
        ensure!(self.workers > 0, "--workers must be at least 1");
        let connect = || Endpoint::connect(&self.server, Duration::MAX);
        let (server, other, mut workers) = (connect().await?, connect().await?, JoinSet::new());
        let jobs = actions::prepare(&server, Headers::None, self.actions).await?;
        for number in 0..self.workers {
            workers.spawn(simulate_worker(server.another_connection().await?, number));
        }
        let execute = |connection, (action, _)| async move {
            let response = actions::execute(connection, action).await?;
            ensure!(
                response.result.is_some_and(|result| result.exit_code == 0),
                "an action failed: {:?}",
                response.status
            );
            Ok(())
        };
        let uploads = async {
            loop {
                transfers::writes(&other, 500, 8192, 8192, 64).await?;
                sleep(Duration::from_millis(100)).await;
            }
        };
        let sample = tokio::select! {
            sample = server.time(jobs, MAX_CONCURRENCY.min(2 * self.workers * SLOTS as usize), execute) => sample?,
            failure = uploads => return failure,
            Some(ended) = workers.join_next() => return ended?,
        };
        let status = AdminClient::new(server.connection)
            .get_status(v1::GetStatusRequest::default())
            .await?
            .into_inner();
        let lost = status.actions.unwrap_or_default().lost;
        ensure!(
            status.workers.len() == self.workers && lost == 0,
            "{} workers are left, and {lost} runs were lost",
            status.workers.len()
        );
        let (cpu, peak) = sample.cost.unwrap_or_default();
        println!(
            "{} workers stayed connected through {} actions in {:.0?}, and none was lost. The server took {cpu:.0?} of CPU and {peak}",
            self.workers, sample.count, sample.took
        );
        Ok(())
    }
}

/// Acts as one worker until its connection ends.
async fn simulate_worker(connection: Connection, number: usize) -> Result<()> {
    let (outbox, outgoing) = mpsc::channel(64);
    let send_message = async |kind| outbox.send(v1::WorkerMessage { kind: Some(kind) }).await;
    send_message(FromWorker::Hello(v1::Hello {
        id: uuid::Uuid::new_v4().to_string(),
        name: format!("node{number}"),
        pool: "default".into(),
        slots: SLOTS,
        capacity_bytes: CAPACITY.0,
        budget_bytes: CAPACITY.0,
        memory_backend: "proc".into(),
        sandbox: "none".into(),
        ..Default::default()
    }))
    .await?;
    let mut inbox = WorkersClient::new(connection).join(ReceiverStream::new(outgoing)).await?.into_inner();
    let (mut running, mut heartbeats) =
        (FuturesUnordered::new(), tokio::time::interval(Duration::from_millis(500)));
    loop {
        tokio::select! {
            _ = heartbeats.tick() => send_message(FromWorker::Heartbeat(v1::Heartbeat { budget_bytes: CAPACITY.0, ..Default::default() })).await?,
            Some(lease) = running.next() => {
                let completed = v1::Completed { result: Some(reapi::ActionResult::default()), ..Default::default() };
                send_message(FromWorker::Finished(v1::Finished { lease, usage: None, outcome: Some(v1::finished::Outcome::Completed(completed)) })).await?;
            }
            message = inbox.message() => match message?.map(|message| message.kind) {
                Some(Some(FromServer::Lease(lease))) => running.push(async move {
                    sleep(Duration::from_secs(1)).await;
                    lease.id
                }),
                Some(_) => {}
                None => bail!("the server dropped node{number}"),
            },
        }
    }
}
