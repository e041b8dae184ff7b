//! The Workers service, which keeps one stream to each worker.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use headroom_proto::{
    ByteSize, Invalid, invalid, limits,
    platform::Facts,
    quoted,
    v1::{self, worker_message::Kind, workers_server::Workers},
};
use headroom_scheduler::{Event, LeaseUsage, Platform, WorkerId, WorkerSpec};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::{Api, Reply, ReplyStream, caller_and_message};
use crate::{
    auth::Grant,
    execution::{ExecutionService, Session},
};

const HELLO_TIMEOUT: Duration = Duration::from_secs(30);
/// At most this many of one worker's reports are stored at once.
const REPORT_CONCURRENCY: usize = 64;

#[tonic::async_trait]
impl Workers for Api {
    type JoinStream = ReplyStream<v1::ServerMessage>;

    async fn join(&self, request: Request<Streaming<v1::WorkerMessage>>) -> Reply<Self::JoinStream> {
        let (caller, mut messages) = caller_and_message(request)?;
        caller.check_worker(None)?;
        let first = tokio::time::timeout(HELLO_TIMEOUT, messages.message()).await.unwrap_or(Ok(None))?;
        let Some(Kind::Hello(hello)) = first.and_then(|message| message.kind) else {
            return Err(invalid!("a worker's first message must be Hello").into());
        };
        let (worker, spec) = parse_hello(&hello)?;
        let execution = self.cluster.execution()?;
        let join = async {
            caller.check_worker(Some(&spec.pool))?;
            self.authenticator.check_sandbox(&spec.pool, &spec.name, &spec.sandbox)?;
            let leases = hello.leases.iter().copied().map(Into::into).collect();
            Ok::<_, Status>(
                execution.join_worker(worker, spec.clone(), ByteSize(hello.budget_bytes), leases).await?,
            )
        };
        let joined = join.await;
        if let Err(refusal) = &joined {
            execution.on_worker_refused(spec, refusal.message()).await;
        }
        let (session, outgoing) = joined?;
        tokio::spawn(async move {
            let event = receive_messages(&execution, &caller, session, messages)
                .await
                .unwrap_or(Event::Disconnected { worker });
            let how = if matches!(event, Event::Left { .. }) { "left" } else { "disconnected" };
            tracing::info!("worker {} {how}", hello.name);
            execution.on_worker_event(session, event).await
        });
        Ok(Response::new(ReceiverStream::new(outgoing).map(Ok).boxed()))
    }
}

/// Passes a worker's messages on to the execution service. Returns the event that ends its session.
async fn receive_messages(
    execution: &ExecutionService,
    caller: &Grant,
    session: Session,
    mut messages: Streaming<v1::WorkerMessage>,
) -> Result<Event, Status> {
    let worker = session.worker;
    // Reports are stored in tasks of their own, since heartbeats must not wait for the disk.
    let mut reports = FuturesUnordered::new();
    let last_event = loop {
        let message = tokio::select! {
            Some(reported) = reports.next() => { reported?; continue }
            message = messages.message(), if reports.len() < REPORT_CONCURRENCY => message,
        };
        let Ok(Some(message)) = message else { break Event::Disconnected { worker } };
        // Nothing more is believed from a worker whose token has ended. It is told why when it joins again.
        if caller.check_current().is_err() {
            break Event::Left { worker };
        }
        match message.kind {
            Some(Kind::Heartbeat(heartbeat)) => {
                if heartbeat.draining {
                    execution.on_worker_event(session, Event::Draining { worker }).await?;
                }
                let leases = heartbeat.leases.into_iter().map(|lease| LeaseUsage {
                    lease: lease.lease.unwrap_or_default().into(),
                    usage: ByteSize(lease.usage_bytes),
                    peak: ByteSize(lease.peak_bytes),
                    parks: lease.parks,
                    parked: lease.parked_bytes.map(ByteSize),
                });
                let event = Event::Heartbeat {
                    worker,
                    budget: ByteSize(heartbeat.budget_bytes),
                    leases: leases.collect(),
                };
                execution.on_worker_event(session, event).await?;
            }
            Some(Kind::Finished(finished)) => {
                let execution = execution.clone();
                reports.push(
                    tokio::spawn(async move { execution.on_finished(session, finished).await })
                        .map(|done| done.unwrap_or(Ok(()))),
                );
            }
            Some(Kind::Checked(answer)) => execution.on_host_files_checked(session, answer).await,
            Some(Kind::LogsRead(answer)) => execution.on_logs_read(session, answer).await,
            Some(Kind::Goodbye(_)) => break Event::Left { worker },
            // A worker of a later release may send a kind of message that this server does not know.
            Some(Kind::Hello(_)) | None => {}
        }
    };
    while reports.next().await.is_some() {}
    Ok(last_event)
}

/// Checks a worker's first message, and returns the worker's id and description.
fn parse_hello(hello: &v1::Hello) -> Result<(WorkerId, WorkerSpec), Invalid> {
    let id = uuid::Uuid::parse_str(&hello.id)
        .map_err(|_| invalid!("worker id {} is not a UUID", quoted(&hello.id)))?;
    for text in [&hello.name, &hello.memory_backend, &hello.sandbox] {
        if text.is_empty() || text.len() > 255 || text.chars().any(char::is_control) {
            return Err(invalid!(
                "a worker's name and settings are 1 to 255 printable bytes, unlike {}",
                quoted(text)
            ));
        }
    }
    if !(1..=limits::MAX_SLOTS).contains(&hello.slots)
        || hello.capacity_bytes == 0
        || hello.leases.len() > 4 * limits::MAX_SLOTS as usize
    {
        return Err(invalid!(
            "a worker needs some memory, 1 to {} slots, and no more leases than those allow",
            limits::MAX_SLOTS
        ));
    }
    let toolset = hello.toolset.clone().unwrap_or_default();
    if prost::Message::encoded_len(&toolset) > limits::MAX_TOOLSET_BYTES {
        return Err(invalid!(
            "a worker's list of libraries and variables is over {}. Shorten its --env",
            ByteSize(limits::MAX_TOOLSET_BYTES as u64)
        ));
    }
    let spec = WorkerSpec {
        name: hello.name.clone(),
        pool: hello.pool.parse()?,
        platform: Platform::new(Arc::new(Facts::parse(&hello.facts)?), Arc::new(toolset)),
        slots: hello.slots,
        capacity: ByteSize(hello.capacity_bytes),
        memory_backend: hello.memory_backend.clone(),
        sandbox: hello.sandbox.clone(),
        checks_host_files: hello.checks_host_files,
        can_park: hello.can_park,
        cached_inputs: hello.cached_inputs.iter().copied().take(limits::MAX_CACHED_INPUTS).collect(),
        slurm_job: hello.slurm_job.chars().take(64).collect(),
        time_left: hello.time_left_ms.map(Duration::from_millis),
    };
    Ok((WorkerId(id.as_u128()), spec))
}
