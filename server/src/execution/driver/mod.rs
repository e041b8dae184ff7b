//! The one task that owns the scheduler. It gives the scheduler events and the time, and carries out its effects.

mod cancellation;
mod commands;
mod effects;
mod following;

use std::{
    collections::{BTreeSet, HashMap},
    ops::ControlFlow,
    sync::Arc,
    time::{Duration, Instant},
};

use headroom_proto::{PoolName, reapi::ExecuteResponse};
use headroom_scheduler::{Event, JobId, Pools, Scheduler, Time, WorkerId};
use headroom_store::Store;
use headroom_support::clock;
use tokio::{
    sync::{mpsc, watch},
    task::JoinHandle,
    time::MissedTickBehavior,
};
use tokio_util::sync::CancellationToken;

use super::{
    command::{DriverCommand, DriverHandle},
    journal::Journal,
    operations::Operations,
    recorder::ActionRecorder,
    worker_connections::WorkerConnections,
};
use crate::history::History;

const TICK_INTERVAL: Duration = Duration::from_millis(250);
/// The scheduler's clock advances by at most this much between two ticks. A longer gap means that the server itself
/// stood still, and its workers must not be blamed for the silence.
const MAX_TICK_GAP: Duration = Duration::from_secs(2);
/// This many commands may share one write to the journal.
const COMMAND_BATCH_SIZE: usize = 64;

/// The scheduler, and all the state that changes together with it.
pub struct Driver {
    scheduler: Scheduler,
    operations: Operations,
    followers: HashMap<JobId, following::Follower>,
    cancelled_builds: cancellation::CancelledBuilds,
    connections: WorkerConnections,
    journal: Journal,
    store: Store,
    history: History,
    recorder: ActionRecorder,
    own_worker: Option<OwnWorker>,
    /// This many requests have joined an identical action.
    merged: u64,
    published_pools: watch::Sender<Arc<Pools>>,
    unsaved_pools: BTreeSet<PoolName>,
    saving_pools: Option<JoinHandle<()>>,
    started: Instant,
    /// This is when the last tick was, by the monotonic clock and by the scheduler's clock.
    last_tick: (Instant, Time),
}

/// The worker that `headroom up` runs in the server's own process.
struct OwnWorker {
    id: WorkerId,
    has_joined: bool,
}

impl Driver {
    pub fn new(scheduler: Scheduler, store: Store, history: History, recorder: ActionRecorder) -> Self {
        Self {
            published_pools: watch::Sender::new(Arc::new(scheduler.pools().clone())),
            scheduler,
            operations: Operations::default(),
            followers: HashMap::new(),
            cancelled_builds: cancellation::CancelledBuilds::default(),
            connections: WorkerConnections::default(),
            journal: Journal::new(store.clone()),
            store,
            history,
            recorder,
            own_worker: None,
            merged: 0,
            unsaved_pools: BTreeSet::new(),
            saving_pools: None,
            started: Instant::now(),
            last_tick: (Instant::now(), Time(clock::now())),
        }
    }

    /// Returns a receiver of the scheduler's pools, which the driver updates whenever they change.
    pub fn subscribe_to_pools(&self) -> watch::Receiver<Arc<Pools>> {
        self.published_pools.subscribe()
    }

    /// Runs the driver in a task until `shutdown` is cancelled, and cancels `shutdown` if the driver ends by itself.
    ///
    /// If the driver panics, the process exits. A server without a driver could run nothing, whereas a restart or the
    /// next leader takes up the running actions from the journal.
    pub fn spawn(self, shutdown: CancellationToken) -> DriverHandle {
        let (handle, commands) = DriverHandle::new();
        let task = tokio::spawn(shutdown.clone().run_until_cancelled_owned(self.run(commands)));
        tokio::spawn(async move {
            if task.await.is_err_and(|error| error.is_panic()) {
                tracing::error!(
                    "the scheduler has crashed, so the server stops. Start it again, and report this"
                );
                std::process::exit(1);
            }
            shutdown.cancel();
        });
        handle
    }

    async fn run(mut self, mut commands: mpsc::Receiver<DriverCommand>) {
        let mut ticks = tokio::time::interval(TICK_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut batch = Vec::new();
        loop {
            tokio::select! {
                count = commands.recv_many(&mut batch, COMMAND_BATCH_SIZE) => if count == 0 { return },
                _ = ticks.tick() => self.tick(),
            }
            batch.drain(..).for_each(|command| self.on_command(command));
            if self.flush().await.is_break() {
                return;
            }
        }
    }

    /// Writes the journal, and only then sends the messages that wait for workers. So a lease is in the journal before
    /// it is sent, and is out of the journal before its report is acknowledged.
    async fn flush(&mut self) -> ControlFlow<()> {
        loop {
            self.journal.flush().await?;
            let disconnected = self.connections.flush();
            if disconnected.is_empty() {
                return ControlFlow::Continue(());
            }
            for worker in disconnected {
                self.handle(Event::Disconnected { worker }, None);
            }
        }
    }

    fn now(&self) -> Time {
        let (instant, time) = self.last_tick;
        time + instant.elapsed().min(MAX_TICK_GAP)
    }

    fn tick(&mut self) {
        self.last_tick = (Instant::now(), self.now());
        for (job, watched) in self.operations.take_watcher_changes() {
            // A follower has no work to lose, so it does not wait for its client to come back.
            if !watched && self.abandon_follower(job, &ExecuteResponse::default()) {
                self.operations.forget(job);
            } else {
                self.handle(Event::Watched { job, watched }, None);
            }
        }
        self.handle(Event::Tick, None);
        self.operations.expire(self.now());
    }

    /// Passes `event` to the scheduler, and carries out the effects. If the event ends an action, the action's clients
    /// get `response`.
    fn handle(&mut self, event: Event, response: Option<ExecuteResponse>) {
        let record_memory = |worker, lease, usage, peak| {
            if let Some(id) = self.scheduler.job_of(worker, lease).and_then(|job| self.operations.id(job)) {
                self.recorder.invocations.record_memory(id, usage, peak);
            }
        };
        match &event {
            Event::Heartbeat { worker, leases, .. } => {
                for run in leases {
                    record_memory(*worker, run.lease, Some(run.usage), run.peak);
                }
            }
            &Event::Finished { worker, lease, peak, .. } => record_memory(worker, lease, None, peak),
            _ => {}
        }
        let effects = self.scheduler.handle(event, self.now());
        self.apply_effects(effects, response);
    }
}
