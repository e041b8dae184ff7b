//! The one task that owns the scheduler: it feeds it events and the time, and carries out its effects.

use std::{
    collections::{BTreeSet, HashSet},
    ops::ControlFlow,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use headroom_proto::{
    ByteSize, Digest, PoolName,
    platform::Requirements,
    reapi::ExecuteResponse,
    v1::{self, server_message::Kind},
    wire,
};
use headroom_scheduler::{
    Effect, Ending, Event, JobId, JobSpec, LeaseId, Pools, RunningLease, Scheduler, Time, User, WorkerId,
    WorkerSpec, estimator::Observation,
};
use headroom_store::{Store, Table};
use headroom_support::clock;
use tokio::{
    sync::{mpsc, watch},
    task::JoinHandle,
    time::MissedTickBehavior,
};
use tonic::Status;

use super::{
    Action, Errand, Operation, Progress,
    journal::{Record, insist, write_journal},
    links::{Links, Session},
    operations::Operations,
    witness::Witness,
};
use crate::{activity::Asker, history::History};

const TICK: Duration = Duration::from_millis(250);
/// A longer gap between ticks means that the server itself stood still, and could hear no one.
const STALL: Duration = Duration::from_secs(2);
/// How many errands may share one write to the journal.
const ERRANDS_AT_ONCE: usize = 64;

pub struct Driver {
    pub operations: Operations,
    pub published_pools: watch::Sender<Arc<Pools>>,
    /// The worker of `headroom up`, and whether it has joined yet.
    pub own_worker: Option<(WorkerId, bool)>,
    scheduler: Scheduler,
    store: Store,
    history: History,
    witness: Witness,
    pub(super) links: Links,
    /// Written before the messages that have been posted are sent. `None` deletes a record.
    journal: Vec<(Vec<u8>, Option<Record>)>,
    journalled: HashSet<JobId>,
    merged: u64,
    unsaved_pools: BTreeSet<PoolName>,
    saving_pools: Option<JoinHandle<()>>,
    started: Instant,
    last_tick: (Instant, Time),
}

impl Driver {
    pub fn new(scheduler: Scheduler, store: Store, history: History, witness: Witness) -> Self {
        let wall_clock = Time(clock::now());
        Self {
            operations: Operations::default(),
            published_pools: watch::Sender::new(Arc::new(scheduler.pools().clone())),
            own_worker: None,
            scheduler,
            store,
            history,
            witness,
            links: Links::default(),
            journal: Vec::new(),
            journalled: HashSet::new(),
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
        let mut errands = Vec::new();
        loop {
            tokio::select! {
                count = inbox.recv_many(&mut errands, ERRANDS_AT_ONCE) => if count == 0 { return },
                _ = ticks.tick() => self.tick(),
            }
            errands.drain(..).for_each(|errand| errand(&mut self));
            if self.flush().await.is_break() {
                return;
            }
        }
    }

    /// A lease is in the journal before it is sent, and out of it before its report is acknowledged.
    async fn flush(&mut self) -> ControlFlow<()> {
        loop {
            write_journal(&self.store, std::mem::take(&mut self.journal)).await?;
            let cut_off = self.links.flush();
            if cut_off.is_empty() {
                return ControlFlow::Continue(());
            }
            for worker in cut_off {
                self.handle(Event::Disconnected { worker }, None);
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

    pub fn note_host_change(&mut self, pool: &PoolName) {
        tracing::info!(
            "files have changed on the hosts of pool \"{pool}\", so the results that used them are retired"
        );
        let effects = self.scheduler.note_host_change(pool, clock::now_ms());
        self.carry_out(effects, None);
    }

    pub fn forget(&mut self, pool: &PoolName) -> Result<(), String> {
        self.scheduler.forget(pool).map(|effects| self.carry_out(effects, None))
    }

    /// Joins an identical action that is in progress, if there is one.
    pub fn merge(&mut self, asker: &Asker, action: Digest, priority: i32, user: User) -> Option<Operation> {
        let (job, operation) = self.operations.identical(&asker.instance, action)?;
        self.witness.activity.join(self.operations.id(job)?, asker);
        self.merged += 1;
        self.handle(Event::Reprioritize { job, priority, user }, None);
        Some(operation)
    }

    pub(super) fn submit(&mut self, action: Action, spec: JobSpec, record: v1::ActionRecord) -> Operation {
        self.witness.queued(&action, record);
        let (job, operation) = self.operations.open(Arc::new(action), Progress::Queued);
        self.handle(Event::Submit { job, spec }, None);
        operation
    }

    pub(super) fn adopt(&mut self, action: Arc<Action>, spec: JobSpec, run: RunningLease) {
        let (job, _) = self.operations.open(action, Progress::Running);
        self.journalled.insert(job);
        self.handle(Event::Adopt { job, spec, run }, None);
    }

    pub fn join(
        &mut self,
        worker: WorkerId,
        spec: WorkerSpec,
        budget: ByteSize,
        leases: Vec<LeaseId>,
    ) -> Result<(Session, mpsc::Receiver<v1::ServerMessage>), String> {
        if self.own_worker == Some((worker, false)) {
            self.own_worker = Some((worker, true));
            if self.scheduler.admit(&spec).is_err() {
                // If it was refused for anything but its fingerprint, it is refused again below.
                _ = self.accept(&spec.pool, Some(&spec.platform.fingerprint));
            }
        }
        if self.scheduler.worker(worker).is_some_and(|known| known.pool != spec.pool) {
            return Err("a worker of another pool has the same id. Start this one again".into());
        }
        self.scheduler.admit(&spec)?;
        tracing::info!(
            "worker {} joined pool \"{}\" with {} slots and {}",
            spec.name,
            spec.pool,
            spec.slots,
            spec.capacity
        );
        let (session, messages) = self.links.open(worker);
        self.links.post(worker, Kind::Welcome(v1::Welcome {}));
        self.handle(Event::Joined { worker, spec, budget, leases }, None);
        Ok((session, messages))
    }

    /// Takes in an event from a worker. `answer` is for the client, if the event ends an action.
    pub fn hear(&mut self, session: Session, event: Event, answer: Option<ExecuteResponse>) {
        if !self.links.is_current(session) {
            return;
        }
        match &event {
            Event::Finished { lease, .. } => {
                self.links.post(session.worker, Kind::Acknowledge((*lease).into()));
            }
            Event::Disconnected { .. } => self.links.close(session.worker),
            _ => {}
        }
        self.handle(event, answer);
    }

    /// The action that a lease runs, and where, unless the lease is stale.
    pub(super) fn leased(&self, worker: WorkerId, lease: LeaseId) -> Option<(Arc<Action>, WorkerSpec)> {
        let action = self.operations.action(self.scheduler.job_of(worker, lease)?)?;
        Some((action.clone(), self.scheduler.worker(worker)?.clone()))
    }

    pub fn status(&self, shown: impl Fn(&str) -> bool) -> v1::FarmStatus {
        let own = |job| {
            let action = self.operations.action(job)?;
            shown(action.signature.instance.as_str()).then(|| action.id.to_string())
        };
        let mut status = self.scheduler.status(self.now(), own);
        status.version = env!("CARGO_PKG_VERSION").into();
        status.uptime_seconds = self.started.elapsed().as_secs();
        status.actions.get_or_insert_default().merged = self.merged;
        status
    }

    pub fn handle(&mut self, event: Event, answer: Option<ExecuteResponse>) {
        let measure = |worker, lease, usage, peak| {
            if let Some(id) = self.scheduler.job_of(worker, lease).and_then(|job| self.operations.id(job)) {
                self.witness.activity.measure(id, usage, peak);
            }
        };
        match &event {
            Event::Heartbeat { worker, leases, .. } => {
                for run in leases {
                    measure(*worker, run.lease, Some(run.usage), run.peak);
                }
            }
            &Event::Finished { worker, lease, peak, .. } => measure(worker, lease, None, peak),
            _ => {}
        }
        let effects = self.scheduler.handle(event, self.now());
        self.carry_out(effects, answer);
    }

    fn carry_out(&mut self, effects: Vec<Effect>, mut answer: Option<ExecuteResponse>) {
        if effects.iter().any(|effect| matches!(effect, Effect::PoolChanged(_))) {
            self.published_pools.send_replace(Arc::new(self.scheduler.pools().clone()));
        }
        for effect in effects {
            match effect {
                Effect::Start { worker, lease, job, reserved } => {
                    self.start(job, &RunningLease { worker, lease, started: self.now(), reserved });
                }
                Effect::Drain { worker, timeout } => {
                    self.links.post(worker, Kind::Drain(v1::Drain { timeout_ms: timeout.map(wire::millis) }));
                }
                Effect::Stop { worker, lease } => self.links.post(worker, Kind::Cancel(lease.into())),
                Effect::Waited { job, waits } => {
                    if let Some(action) = self.operations.action(job) {
                        self.witness.waited(action, waits);
                    }
                }
                Effect::Outgrew { job, peak } => {
                    if let Some(action) = self.operations.action(job) {
                        self.witness.evicted(action, peak);
                        let (history, action) = (self.history.clone(), action.signature.clone());
                        tokio::spawn(
                            async move { history.record(&action, Observation::Reached(peak)).await },
                        );
                    }
                }
                Effect::Requeued { job, why } => {
                    self.strike_off(job);
                    if let Some(action) = self.operations.action(job) {
                        let note = format!("a run of {} {why}; it was queued again", action.signature.label);
                        self.witness.requeued(action, &why);
                        self.operations.requeued(job, note);
                    }
                }
                Effect::Ended { job, ending } => {
                    self.strike_off(job);
                    let response = match &ending {
                        Ending::Answered => answer.take().unwrap_or_default(),
                        // Bazel takes this code, with no details, as final. It would retry most others.
                        Ending::Failed(message) => refusal(&Status::failed_precondition(message)),
                        Ending::Abandoned => refusal(&Status::cancelled(
                            "the action was stopped, since no client waited for it",
                        )),
                    };
                    if let Some(action) = self.operations.action(job) {
                        self.witness.ended(action, &ending, &response);
                    }
                    self.operations.end(job, response, self.now());
                }
                Effect::Forget { worker } => self.links.close(worker),
                Effect::PoolChanged(pool) => _ = self.unsaved_pools.insert(pool),
            }
        }
        self.save_pools();
    }

    fn start(&mut self, job: JobId, run: &RunningLease) {
        let Some(action) = self.operations.action(job) else { return };
        let record = v1::RunRecord {
            worker: self.scheduler.worker(run.worker).map(|spec| spec.name.clone()).unwrap_or_default(),
            started_at_ms: clock::now_ms(),
            reserved_bytes: run.reserved.0,
            budget_bytes: self.scheduler.budget_of(run.worker).unwrap_or_default().0,
            ..Default::default()
        };
        self.witness.started(action, record);
        let to_confirm = action.to_confirm.lock().take();
        match to_confirm {
            Some(farm) => drop(tokio::spawn(farm.confirm(job, *run, action.clone()))),
            None => self.send_lease(job, run),
        }
    }

    pub(super) fn send_lease(&mut self, job: JobId, run: &RunningLease) {
        let Some(action) = self.operations.action(job) else { return };
        let lease = v1::Lease {
            id: Some(run.lease.into()),
            instance: action.signature.instance.as_str().into(),
            digest_function: action.digest.function.to_wire(),
            command: Some(action.command.to_wire()),
            input_root: Some(action.input_root.to_wire()),
            timeout_ms: wire::millis(action.timeout),
            gpus: action.devices.gpus,
            tpu_chips: action.devices.tpu_chips,
            max_output_bytes: self.store.max_blob_size(&action.signature.instance),
            operation: action.id.to_string(),
            invocation: action.asker.invocation.to_string(),
            had_suspect_run: action.had_suspect_run.load(Relaxed),
        };
        // The worker of `up` ends with the server, so its runs are not worth waiting for.
        if self.own_worker.is_none_or(|(own, _)| own != run.worker) {
            self.journalled.insert(job);
            let story = self.witness.activity.in_memory(action.id).unwrap_or_default();
            self.journal.push((action.id.into(), Some(Record::new(action, lease.clone(), run, story))));
        }
        self.links.post(run.worker, Kind::Lease(lease));
        self.operations.started(job);
    }

    fn strike_off(&mut self, job: JobId) {
        self.journal.extend(
            self.operations.id(job).filter(|_| self.journalled.remove(&job)).map(|id| (id.into(), None)),
        );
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
            if let Err(error) = insist(&store, Table::Pools, records).await {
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
