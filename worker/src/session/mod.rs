//! Keeps the worker's stream to the server, and opens it again whenever it breaks.

mod drain;
mod leases;
mod lifetime;

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use backon::Retryable;
use headroom_client::connect::{Connection, describe};
use headroom_proto::{
    Invalid, invalid, limits,
    v1::{
        self, server_message::Kind as FromServer, worker_message::Kind as ToServer,
        workers_client::WorkersClient,
    },
    wire,
};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};

pub use leases::Leases;
pub use lifetime::Lifetime;

use crate::{backoff::BACKOFF, run::logs};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// The shortest time between heartbeats. A large change in memory usage is sent early, but no more often than this.
const MIN_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(50);
const JOIN_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_LOG_READS: usize = 16;

pub struct Session {
    pub connection: Connection,
    /// The server's name in the log.
    pub server: String,
    pub hello: v1::Hello,
    pub samples: watch::Receiver<v1::Heartbeat>,
    pub leases: Leases,
    /// The queue for the server's checks of cached results. `checked` brings the answers.
    pub checks: mpsc::Sender<v1::Check>,
    pub checked: mpsc::Receiver<v1::Checked>,
    pub lifetime: Lifetime,
    pub stream: Option<ServerStream>,
    /// This says whether there is a stream. Transfers read this to decide how long to retry.
    pub is_joined: Arc<AtomicBool>,
    /// The file that exists while there is a stream, for a readiness probe.
    pub ready_file: Option<PathBuf>,
}

pub struct ServerStream {
    outbox: mpsc::Sender<v1::WorkerMessage>,
    inbox: Streaming<v1::ServerMessage>,
}

impl Session {
    /// Opens the stream, and retries until the server accepts the worker or refuses it.
    pub async fn join(&mut self) -> Result<(), Invalid> {
        if self.stream.is_some() {
            return Ok(());
        }
        self.set_joined(false).await?;
        let try_open = || async {
            let opened = timeout(JOIN_TIMEOUT, self.open()).await;
            opened.unwrap_or_else(|_| Err(Status::unavailable("it does not answer")))
        };
        let mut last_error = String::new();
        let warn_if_new = |status: &Status, _| {
            let error = describe(status);
            if error != last_error {
                tracing::warn!("cannot reach {}: {error}. Trying until it is up", self.server);
                last_error = error;
            }
        };
        let stream = (try_open.retry(BACKOFF).when(|status| !is_permanent(status)).notify(warn_if_new).await)
            .map_err(|status| invalid!("{} refused this worker: {}", self.server, describe(&status)))?;
        tracing::info!("{} is in pool \"{}\" of {}", self.hello.name, self.hello.pool, self.server);
        self.stream = Some(stream);
        self.set_joined(true).await
    }

    /// Runs leases until the worker has drained, or the server refuses it.
    pub async fn run(&mut self) -> Result<(), Invalid> {
        loop {
            let (drain, is_idle) = (self.leases.drain.clone(), self.leases.is_empty());
            tokio::select! {
                joined = self.join() => joined?,
                () = drain.begun(), if is_idle => return Ok(()),
            }
            match self.exchange_messages().await {
                Ok(None) => return Ok(()),
                Ok(Some(reason)) => tracing::warn!("lost the connection to {}: {reason}", self.server),
                Err(error) => return Err(invalid!("a slot failed: {error}")),
            }
            self.stream = None;
            self.is_joined.store(false, Relaxed);
            sleep(Duration::from_millis(50)).await;
        }
    }

    /// Hands the leases back, so that the server need not wait to be sure that the worker is gone.
    pub async fn leave(self) {
        _ = self.set_joined(false).await;
        let Self { stream, leases, .. } = self;
        let goodbye = async {
            let Some(ServerStream { outbox, mut inbox }) = stream else { return };
            _ = outbox.send(v1::WorkerMessage { kind: Some(ToServer::Goodbye(v1::Goodbye {})) }).await;
            while let Ok(Some(_)) = inbox.message().await {}
        };
        _ = tokio::join!(timeout(Duration::from_secs(2), goodbye), leases.stop());
    }

    async fn set_joined(&self, is_joined: bool) -> Result<(), Invalid> {
        self.is_joined.store(is_joined, Relaxed);
        match &self.ready_file {
            Some(path) if is_joined => {
                (tokio::fs::File::options().create(true).append(true).open(path).await.map(drop))
                    .map_err(|error| invalid!("cannot make --ready-file {}: {error}", path.display()))
            }
            Some(path) => {
                _ = tokio::fs::remove_file(path).await;
                Ok(())
            }
            None => Ok(()),
        }
    }

    async fn open(&self) -> Result<ServerStream, Status> {
        let hello = v1::Hello {
            budget_bytes: self.samples.borrow().budget_bytes,
            leases: self.leases.ids(),
            cached_inputs: self.leases.cached_inputs(),
            time_left_ms: self.lifetime.time_left().map(wire::millis),
            ..self.hello.clone()
        };
        let (outbox, outgoing) = mpsc::channel(64);
        _ = outbox.try_send(v1::WorkerMessage { kind: Some(ToServer::Hello(hello)) });
        let mut client =
            WorkersClient::new(self.connection.clone()).max_decoding_message_size(limits::MAX_MESSAGE_BYTES);
        let mut inbox = client.join(ReceiverStream::new(outgoing)).await?.into_inner();
        match inbox.message().await?.and_then(|message| message.kind) {
            Some(FromServer::Welcome(_)) => Ok(ServerStream { outbox, inbox }),
            _ => Err(Status::unavailable("it sent no welcome")),
        }
    }

    /// Sends heartbeats and reports, and handles the server's messages. Returns why the stream ended, or `None` once
    /// the worker has drained.
    async fn exchange_messages(&mut self) -> Result<Option<String>, tokio::task::JoinError> {
        let Self { stream: Some(stream), leases, samples, checks, checked, .. } = self else {
            return Ok(None);
        };
        let drain = leases.drain.clone();
        let mut reports = leases.unacknowledged();
        let mut log_reads = JoinSet::new();
        loop {
            // The heartbeat goes first, so that the server knows what pushed an evicted action out.
            let draining = drain.has_begun();
            let heartbeat = v1::Heartbeat { draining, ..samples.borrow_and_update().clone() };
            for kind in
                [ToServer::Heartbeat(heartbeat)].into_iter().chain(reports.drain(..).map(ToServer::Finished))
            {
                if stream.outbox.send(v1::WorkerMessage { kind: Some(kind) }).await.is_err() {
                    return Ok(Some("the stream was closed".into()));
                }
            }
            let sent = Instant::now();
            let due = async {
                sleep_until(sent + MIN_HEARTBEAT_INTERVAL).await;
                _ = tokio::time::timeout_at(sent + HEARTBEAT_INTERVAL, samples.changed()).await;
            };
            tokio::pin!(due);
            while reports.is_empty() {
                if draining && leases.is_empty() {
                    return Ok(None);
                }
                tokio::select! {
                    () = &mut due => break,
                    () = drain.begun(), if !draining => break,
                    report = leases.next_report() => reports.push(report?),
                    Some(answer) = checked.recv() => {
                        // If the stream is closed, the next heartbeat finds that out.
                        _ = stream.outbox.send(v1::WorkerMessage { kind: Some(ToServer::Checked(answer)) }).await;
                    }
                    Some(Ok((lease, mut answer))) = log_reads.join_next() => {
                        // If the slot has passed to another lease meanwhile, the pieces may be another tenant's.
                        if leases.logs(lease).is_none() {
                            answer = v1::LogsRead { pieces: Vec::new(), ..answer };
                        }
                        _ = stream.outbox.send(v1::WorkerMessage { kind: Some(ToServer::LogsRead(answer)) }).await;
                    }
                    message = stream.inbox.message() => match message.map(|message| message.map(|message| message.kind)) {
                        Ok(Some(Some(FromServer::Lease(lease)))) => reports.extend(leases.accept(lease)),
                        Ok(Some(Some(FromServer::Drain(request)))) => {
                            tracing::info!("draining, as the operator asked");
                            drain.begin(request.timeout_ms.map(Duration::from_millis), false);
                        }
                        Ok(Some(Some(FromServer::Cancel(id) | FromServer::Acknowledge(id)))) => leases.drop_lease(id),
                        Ok(Some(Some(FromServer::Prefetch(request)))) => leases.prefetch(request),
                        Ok(Some(Some(FromServer::Resume(id)))) => leases.resume(id),
                        Ok(Some(Some(FromServer::Check(check)))) => _ = checks.try_send(check),
                        Ok(Some(Some(FromServer::ReadLogs(request)))) if log_reads.len() < MAX_LOG_READS => {
                            let (lease, paths) = (request.lease.unwrap_or_default(), leases.logs(request.lease.unwrap_or_default()));
                            log_reads.spawn_blocking(move || (lease, read_logs(&request, paths.as_ref())));
                        }
                        // A newer server may send messages that this worker does not know.
                        Ok(Some(_)) => {}
                        Ok(None) => return Ok(Some("the server closed the stream".into())),
                        Err(status) => return Ok(Some(describe(&status))),
                    },
                }
            }
        }
    }
}

/// Answers `request` from the files at `paths`. This blocks.
fn read_logs(request: &v1::ReadLogs, paths: Option<&[PathBuf; 2]>) -> v1::LogsRead {
    let read = |(index, path): (usize, &PathBuf)| {
        logs::read_piece(path, request.offsets.get(index).copied()).unwrap_or_default()
    };
    v1::LogsRead { id: request.id, pieces: paths.into_iter().flatten().enumerate().map(read).collect() }
}

/// Returns true if trying again would get the same answer.
fn is_permanent(status: &Status) -> bool {
    [
        Code::FailedPrecondition,
        Code::InvalidArgument,
        Code::Unauthenticated,
        Code::PermissionDenied,
        Code::Unimplemented,
    ]
    .contains(&status.code())
}
