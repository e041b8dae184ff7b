//! Lists everything that other tasks can ask of the driver.

use std::{sync::Arc, time::Duration};

use headroom_proto::{ByteSize, Digest, Instance, PoolName, platform::Requirements, reapi, v1};
use headroom_scheduler::{Demand, Event, JobId, JobSpec, LeaseId, RunningLease, User, WorkerId, WorkerSpec};
use headroom_store::Origin;
use tokio::sync::{mpsc, oneshot};
use uuid::Uuid;

use super::{
    action::Action,
    error::ExecutionError,
    operations::{Operation, OperationQuery},
    worker_connections::Session,
};
use crate::invocations::RequestContext;

/// A sender waits while this many commands are queued.
const MAX_QUEUED_COMMANDS: usize = 1024;

type Reply<T> = oneshot::Sender<T>;
type Fallible<T> = Reply<Result<T, ExecutionError>>;

/// A pool's description, and apart from it the pool's toolset, which is slow to copy.
pub type PoolDescription = (v1::Pool, Option<Arc<v1::Toolset>>);

/// A message to the driver, which handles its commands one at a time and in order.
pub enum DriverCommand {
    /// Joins the request to an identical action in progress. If there is none, checks that the request may be queued,
    /// and replies `None`.
    Merge {
        request: Admission,
        reply: Fallible<Option<Operation>>,
    },
    /// Chooses an action's pool, and replies too with the requirements that follow from that choice.
    ResolvePool {
        wanted: Requirements,
        reply: Reply<Result<(PoolName, Requirements), String>>,
    },
    /// Does the same as `Merge`, and queues `action` if there is none to join.
    Submit {
        request: Admission,
        action: Box<PreparedAction>,
        reply: Fallible<Operation>,
    },
    /// Takes up the actions that the journal lists as running.
    Adopt(Vec<(Arc<Action>, JobSpec, RunningLease)>),
    FindOperation {
        name: String,
        waiter: RequestContext,
        reply: Reply<Option<Operation>>,
    },
    ListOperations {
        query: OperationQuery,
        reply: Reply<Vec<Operation>>,
    },
    /// Ends a job that has followed another instance's with `response`, or else queues the job to run by itself.
    FollowedReceived {
        job: JobId,
        response: Option<Box<reapi::ExecuteResponse>>,
    },
    Cancel {
        request: Cancellation,
        reply: Reply<v1::CancelResponse>,
    },
    /// Replies with the reason why an operation is still queued.
    WhyWaiting {
        operation: Arc<str>,
        reply: Reply<Option<String>>,
    },

    /// Admits a worker, and replies with its session and with the messages to send to it.
    JoinWorker {
        worker: WorkerId,
        spec: Box<WorkerSpec>,
        budget: ByteSize,
        leases: Vec<LeaseId>,
        reply: Fallible<(Session, mpsc::Receiver<v1::ServerMessage>)>,
    },
    /// Passes on an event from a worker. If the event ends an action, the action's clients get `response`.
    WorkerEvent {
        session: Session,
        event: Box<Event>,
        response: Option<Box<reapi::ExecuteResponse>>,
    },
    /// Replies with the action that a lease runs and with the lease's worker, or with `None` if the lease is stale.
    FindLease {
        worker: WorkerId,
        lease: LeaseId,
        reply: Reply<Option<(Arc<Action>, WorkerSpec)>>,
    },
    /// Names the worker of `headroom up`.
    SetOwnWorker(WorkerId),
    /// Drains the workers with these names, or all if none is named, in the pools that `in_pool` accepts. Replies with
    /// their names.
    Drain {
        names: Vec<String>,
        in_pool: Box<dyn Fn(&PoolName) -> bool + Send>,
        timeout: Option<Duration>,
        reply: Fallible<Vec<String>>,
    },

    /// Asks a worker of `pool` whether the host files that a cached result depends on are unchanged.
    CheckHostFiles {
        pool: PoolName,
        origin: Arc<Origin>,
        reply: Reply<HostFileCheck>,
    },
    /// Passes on a worker's answer to that question.
    HostFilesChecked {
        session: Session,
        answer: v1::Checked,
    },
    /// Lists a worker in the status as refused.
    WorkerRefused {
        spec: Box<WorkerSpec>,
        why: String,
    },
    /// Asks the worker that runs `operation` for pieces of its logs. The reply is the channel of the worker's answer.
    ReadLogs {
        operation: Arc<str>,
        offsets: Vec<u64>,
        reply: Reply<Option<oneshot::Receiver<Vec<Vec<u8>>>>>,
    },
    /// Passes on that answer.
    LogsRead {
        session: Session,
        answer: v1::LogsRead,
    },
    /// Records that files have changed on the hosts of `pool`.
    HostFilesChanged {
        pool: PoolName,
        reply: Reply<()>,
    },
    /// Ends a job with the cached `result`, or sends its lease to the worker if there is none.
    CacheRechecked {
        job: JobId,
        lease: RunningLease,
        result: Option<Box<reapi::ActionResult>>,
    },

    /// Describes one pool, or all of them.
    DescribePools {
        only: Option<PoolName>,
        reply: Fallible<Vec<PoolDescription>>,
    },
    AcceptPool {
        pool: PoolName,
        fingerprint: Option<String>,
        reply: Fallible<v1::AcceptPoolResponse>,
    },
    ForgetPool {
        pool: PoolName,
        reply: Fallible<()>,
    },
    /// Begins to store the pools that have changed. Replies true if all of them are stored already.
    SavePools(Reply<bool>),
    /// Replies with the workers that `pool` should be given.
    Demand {
        pool: PoolName,
        reply: Reply<Demand>,
    },
    /// Passes the scheduler an event that comes from no worker.
    SchedulerEvent(Box<Event>),

    /// Replies with the farm's status, which names an action only if `is_visible` accepts its instance.
    Status {
        is_visible: Box<dyn Fn(&str) -> bool + Send>,
        reply: Reply<v1::FarmStatus>,
    },
    Ping(Reply<()>),
}

/// What the driver needs of an Execute request in order to merge it, or to hold it to the limits.
#[derive(Clone)]
pub struct Admission {
    pub context: RequestContext,
    pub action: Digest,
    /// This is the digest of the action's image. It is empty if the action has none, or has not been read yet.
    pub image: String,
    pub priority: i32,
    pub user: User,
    /// The user may have this many actions queued.
    pub max_queued: usize,
    /// The farm may have this many actions in progress.
    pub max_actions: usize,
}

/// An action that is ready for the queue.
pub struct PreparedAction {
    pub action: Action,
    pub pending: Pending,
}

/// What the driver needs of an action only until it gives the action to the scheduler.
pub struct Pending {
    pub spec: JobSpec,
    pub record: v1::ActionRecord,
    /// If this is set, the action may follow the same action of another instance in place of running.
    pub on_followed_end: Option<oneshot::Sender<FollowedEnd>>,
}

/// The end of an action that `job` has followed.
pub struct FollowedEnd {
    pub job: JobId,
    /// This instance has the outputs.
    pub ran_in: Instance,
    pub response: reapi::ExecuteResponse,
}

/// A test of whether a waiter for the action with some id no longer wants it.
pub type WaiterFilter = Box<dyn Fn(Uuid, &RequestContext) -> bool + Send>;

/// An order to stop actions.
pub struct Cancellation {
    pub selects: WaiterFilter,
    /// If this is set, the builds of the selected waiters may submit no more actions, and neither may these builds.
    pub ends_builds: Option<Vec<RequestContext>>,
    /// The clients get this as their error.
    pub message: String,
    /// The order comes from the Operations service, whose clients expect the code CANCELLED.
    pub is_by_operation: bool,
}

/// How a check of host files has begun.
pub enum HostFileCheck {
    /// A worker has been asked, and will say whether the files are unchanged.
    Asked(oneshot::Receiver<bool>),
    /// The result was made for a processor that the pool's workers do not have.
    OtherProcessor,
    NoWorker,
}

/// Sends commands to the driver. The driver ends when the last handle is dropped.
#[derive(Clone)]
pub struct DriverHandle(mpsc::Sender<DriverCommand>);

impl DriverHandle {
    /// Returns a handle, and the receiver from which the driver takes its commands.
    pub fn new() -> (Self, mpsc::Receiver<DriverCommand>) {
        let (sender, receiver) = mpsc::channel(MAX_QUEUED_COMMANDS);
        (Self(sender), receiver)
    }

    /// Queues a command that has no reply.
    pub async fn send(&self, command: DriverCommand) -> Result<(), ExecutionError> {
        self.0.send(command).await.map_err(|_| ExecutionError::Stopping)
    }

    /// Queues the command that `make` builds around a reply channel, and waits for the reply.
    pub async fn call<T>(&self, make: impl FnOnce(Reply<T>) -> DriverCommand) -> Result<T, ExecutionError> {
        let (reply, answer) = oneshot::channel();
        self.send(make(reply)).await?;
        answer.await.map_err(|_| ExecutionError::Stopping)
    }
}
