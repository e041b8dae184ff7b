//! The one task that owns the scheduler: it feeds it events and the time, and carries out its effects.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use headroom_proto::{
    ByteSize, Digest, Instance, PoolName, limits,
    platform::Requirements,
    reapi::ExecuteResponse,
    v1::{self, server_message::Kind},
    wire,
};
use tokio::{
    sync::{mpsc, watch},
    task::JoinHandle,
    time::MissedTickBehavior,
};
use tonic::Status;

use super::{Action, Errand, Operation, operations::Operations};
use crate::{
    history::{History, Observation},
    scheduler::{
        Effect, Ending, Event, JobId, JobSpec, LeaseId, Pools, Scheduler, Time, WorkerId, WorkerSpec,
    },
    store::{Store, Table},
};

const TICK: Duration = Duration::from_millis(250);
/// A longer gap between ticks means that the server itself stood still, and could hear no one.
const STALL: Duration = Duration::from_secs(2);
/// A worker that falls this far behind in reading is cut off, and rejoins.
const OUTBOX: usize = 8 * limits::SLOTS as usize;

/// One connection of one worker. Once the worker has connected again, this one is not heard.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Session {
    pub worker: WorkerId,
    serial: u64,
}

pub struct Driver {
    pub operations: Operations,
    pub published_pools: watch::Sender<Arc<Pools>>,
    /// The worker of `headroom up`, until it has joined.
    pub vouched_for: Option<WorkerId>,
    scheduler: Scheduler,
    store: Store,
    history: History,
    links: HashMap<WorkerId, (Session, mpsc::Sender<v1::ServerMessage>)>,
    /// Workers whose link was closed while effects were being carried out.
    cut_off: Vec<WorkerId>,
    last_session: u64,
    merged: u64,
    unsaved_pools: BTreeSet<PoolName>,
    saving_pools: Option<JoinHandle<()>>,
    started: Instant,
    last_tick: (Instant, Time),
}

impl Driver {
    pub fn new(scheduler: Scheduler, store: Store, history: History) -> Self {
        let wall_clock = Time(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default());
        Self {
            operations: Operations::default(),
            published_pools: watch::Sender::new(Arc::new(scheduler.pools().clone())),
            vouched_for: None,
            scheduler,
            store,
            history,
            links: HashMap::new(),
            cut_off: Vec::new(),
            last_session: 0,
            merged: 0,
            unsaved_pools: BTreeSet::new(),
            saving_pools: None,
            started: Instant::now(),
            last_tick: (Instant::now(), wall_clock),
        }
    }

    pub async fn run(mut self, mut inbox: mpsc::Receiver<Errand>) {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                errand = inbox.recv() => match errand {
                    Some(errand) => errand(&mut self),
                    None => return,
                },
                _ = ticks.tick() => self.tick(),
            }
        }
    }

    fn now(&self) -> Time {
        let (instant, time) = self.last_tick;
        time + instant.elapsed().min(STALL)
    }

    fn tick(&mut self) {
        self.last_tick = (Instant::now(), self.now());
        for (job, watched) in self.operations.changes_in_interest() {
            self.handle(Event::Watched { job, watched }, None);
        }
        self.handle(Event::Tick, None);
        self.operations.expire(self.now());
    }

    pub fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    /// Gives the action's pool, and adds to `wanted` what follows from that.
    pub fn resolve(&self, wanted: &mut Requirements) -> Result<PoolName, String> {
        let pools = self.scheduler.pools();
        let pool = pools.resolve(wanted, self.now())?;
        if wanted.implies_a_gpu() && pools.may_have_gpus(&pool) {
            wanted.lease("gpus", 1).map_err(|error| error.0)?;
        }
        Ok(pool)
    }

    pub fn accept(
        &mut self,
        pool: &PoolName,
        fingerprint: Option<&str>,
    ) -> Result<v1::AcceptPoolResponse, String> {
        let (accepted, effects) = self.scheduler.accept(pool, fingerprint, self.now())?;
        if !accepted.differences.is_empty() {
            tracing::info!(
                "pool \"{pool}\" has changed, so its cached results are retired: {}",
                accepted.differences.join("; ")
            );
        }
        self.carry_out(effects, None);
        Ok(accepted)
    }

    pub fn forget(&mut self, pool: &PoolName) -> Result<(), String> {
        self.scheduler.forget(pool).map(|effects| self.carry_out(effects, None))
    }

    /// Joins an identical action that is in progress, if there is one.
    pub fn merge(&mut self, instance: &Instance, action: Digest, priority: i32) -> Option<Operation> {
        let (job, operation) = self.operations.identical(instance, action)?;
        self.merged += 1;
        self.handle(Event::Hurry { job, priority }, None);
        Some(operation)
    }

    pub(super) fn submit(&mut self, action: Action, spec: JobSpec) -> Operation {
        let (job, operation) = self.operations.open(action);
        self.handle(Event::Submit { job, spec }, None);
        operation
    }

    pub fn join(
        &mut self,
        worker: WorkerId,
        spec: WorkerSpec,
        budget: ByteSize,
        leases: Vec<LeaseId>,
    ) -> Result<(Session, mpsc::Receiver<v1::ServerMessage>), String> {
        let is_vouched_for = self.vouched_for.take_if(|own| *own == worker).is_some();
        if self.scheduler.admit(&spec).is_err() && is_vouched_for {
            // If it was refused for anything but its fingerprint, it is refused again below.
            _ = self.accept(&spec.pool, Some(&spec.platform.fingerprint));
        }
        self.scheduler.admit(&spec)?;
        tracing::info!(
            "worker {} joined pool \"{}\" with {} slots and {}",
            spec.name,
            spec.pool,
            spec.slots,
            spec.capacity
        );
        self.last_session += 1;
        let session = Session { worker, serial: self.last_session };
        let (outbox, messages) = mpsc::channel(OUTBOX);
        self.links.insert(worker, (session, outbox));
        self.send(worker, Kind::Welcome(v1::Welcome {}));
        self.handle(Event::Joined { worker, spec, budget, leases }, None);
        Ok((session, messages))
    }

    /// Takes in an event from a worker. `answer` is for the client, if the event ends an action.
    pub fn hear(&mut self, session: Session, event: Event, answer: Option<ExecuteResponse>) {
        if self.links.get(&session.worker).is_none_or(|(current, _)| *current != session) {
            return;
        }
        match &event {
            Event::Finished { lease, .. } => self.send(session.worker, Kind::Acknowledge((*lease).into())),
            Event::Disconnected { .. } => _ = self.links.remove(&session.worker),
            _ => {}
        }
        self.handle(event, answer);
    }

    /// The action that a lease runs, and where, unless the lease is stale.
    pub(super) fn leased(&self, worker: WorkerId, lease: LeaseId) -> Option<(Arc<Action>, WorkerSpec)> {
        let action = self.operations.action(self.scheduler.job_of(worker, lease)?)?;
        Some((action.clone(), self.scheduler.worker(worker)?.clone()))
    }

    pub fn status(&self, instance: &Instance) -> v1::FarmStatus {
        let own =
            |job| self.operations.action(job).is_some_and(|action| action.signature.instance == *instance);
        let mut status = self.scheduler.status(self.now(), own);
        status.version = env!("CARGO_PKG_VERSION").into();
        status.uptime_seconds = self.started.elapsed().as_secs();
        status.actions.get_or_insert_default().merged = self.merged;
        status
    }

    fn handle(&mut self, event: Event, answer: Option<ExecuteResponse>) {
        let effects = self.scheduler.handle(event, self.now());
        self.carry_out(effects, answer);
    }

    fn carry_out(&mut self, effects: Vec<Effect>, mut answer: Option<ExecuteResponse>) {
        if effects.iter().any(|effect| matches!(effect, Effect::PoolChanged(_))) {
            self.published_pools.send_replace(Arc::new(self.scheduler.pools().clone()));
        }
        for effect in effects {
            match effect {
                Effect::Start { worker, lease, job, reserved } => self.start(worker, lease, job, reserved),
                Effect::Stop { worker, lease } => self.send(worker, Kind::Cancel(lease.into())),
                Effect::Outgrew { job, peak } => {
                    if let Some(action) = self.operations.action(job) {
                        let (history, action) = (self.history.clone(), action.signature.clone());
                        tokio::spawn(
                            async move { history.record(&action, Observation::Reached(peak)).await },
                        );
                    }
                }
                Effect::Requeued { job, why } => {
                    if let Some(action) = self.operations.action(job) {
                        let note = format!("a run of {} {why}; it was queued again", action.signature.label);
                        tracing::info!("{note}");
                        self.operations.requeued(job, note);
                    }
                }
                Effect::Ended { job, ending } => {
                    let response = match ending {
                        Ending::Answered => answer.take().unwrap_or_default(),
                        // Bazel takes this code, with no details, as final. It would retry most others.
                        Ending::Failed(message) => {
                            tracing::warn!("{message}");
                            refusal(&Status::failed_precondition(message))
                        }
                        Ending::Abandoned => refusal(&Status::cancelled(
                            "the action was stopped, since no client waited for it",
                        )),
                    };
                    self.operations.end(job, response, self.now());
                }
                Effect::Forget { worker } => _ = self.links.remove(&worker),
                Effect::PoolChanged(pool) => _ = self.unsaved_pools.insert(pool),
            }
        }
        while let Some(worker) = self.cut_off.pop() {
            self.handle(Event::Disconnected { worker }, None);
        }
        self.save_pools();
    }

    fn start(&mut self, worker: WorkerId, lease: LeaseId, job: JobId, reserved: ByteSize) {
        let Some(action) = self.operations.action(job) else { return };
        tracing::debug!("starting {} with {reserved} reserved", action.signature.label);
        let lease = v1::Lease {
            id: Some(lease.into()),
            instance: action.signature.instance.as_str().into(),
            digest_function: action.digest.function.to_wire(),
            command: Some(action.command.to_wire()),
            input_root: Some(action.input_root.to_wire()),
            timeout_ms: wire::millis(action.timeout),
            gpus: action.devices.gpus,
            tpu_chips: action.devices.tpu_chips,
        };
        self.send(worker, Kind::Lease(lease));
        self.operations.started(job);
    }

    /// A message that cannot be sent closes the connection. Joining again sets the leases right.
    fn send(&mut self, worker: WorkerId, kind: Kind) {
        let message = v1::ServerMessage { kind: Some(kind) };
        if self.links.get(&worker).is_some_and(|(_, outbox)| outbox.try_send(message).is_err()) {
            self.links.remove(&worker);
            self.cut_off.push(worker);
        }
    }

    /// One write at a time, so that an older record cannot land on a newer one. Says whether all is stored.
    pub fn save_pools(&mut self) -> bool {
        let is_idle = self.saving_pools.as_ref().is_none_or(JoinHandle::is_finished);
        if self.unsaved_pools.is_empty() || !is_idle {
            return is_idle;
        }
        let record = |pool: PoolName| (pool.as_str().into(), self.scheduler.pools().record(&pool));
        let records = std::mem::take(&mut self.unsaved_pools).into_iter().map(record).collect();
        let store = self.store.clone();
        self.saving_pools = Some(tokio::spawn(async move {
            if let Err(error) = store.put_records(Table::Pools, records).await {
                tracing::warn!("cannot store what is known of the pools: {error}");
            }
        }));
        false
    }
}

/// An answer with no result.
pub fn refusal(status: &Status) -> ExecuteResponse {
    ExecuteResponse { status: Some(wire::embedded_status(status)), ..Default::default() }
}

impl From<LeaseId> for v1::LeaseId {
    fn from(LeaseId { epoch, serial }: LeaseId) -> Self {
        Self { epoch, serial }
    }
}

impl From<v1::LeaseId> for LeaseId {
    fn from(v1::LeaseId { epoch, serial }: v1::LeaseId) -> Self {
        Self { epoch, serial }
    }
}
