//! Handles each [`DriverCommand`] that the driver receives.

use std::{sync::Arc, time::Duration};

use headroom_proto::{
    ByteSize, PoolName,
    platform::Requirements,
    quoted,
    reapi::{ActionResult, ExecuteResponse},
    v1::{self, server_message::Kind},
};
use headroom_scheduler::{
    Event, HostFileChecker, JobId, LeaseId, Outcome, RunningLease, WorkerId, WorkerSpec,
};
use headroom_store::Origin;
use headroom_support::clock;
use tokio::sync::mpsc;

use super::{Driver, OwnWorker};
use crate::execution::{
    action::Action,
    command::{Admission, DriverCommand, HostFileCheck, PoolDescription, PreparedAction},
    error::ExecutionError,
    operations::{Operation, Progress},
    worker_connections::Session,
};

impl Driver {
    /// Handles one command. A reply that cannot be sent is dropped, since whoever asked has gone.
    pub(super) fn on_command(&mut self, command: DriverCommand) {
        match command {
            DriverCommand::Merge { request, reply } => _ = reply.send(self.merge(request)),
            DriverCommand::ResolvePool { wanted, reply } => _ = reply.send(self.resolve_pool(wanted)),
            DriverCommand::Submit { request, action, reply } => {
                _ = reply
                    .send(self.merge(request).map(|merged| merged.unwrap_or_else(|| self.submit(*action))));
            }
            DriverCommand::Adopt(actions) => {
                for (action, spec, run) in actions {
                    self.journal.adopt(action.id);
                    let (job, _) = self.operations.add(action, Progress::Running);
                    self.operations.offer_to_group(job);
                    self.handle(Event::Adopt { job, spec, run }, None);
                }
            }
            DriverCommand::FindOperation { name, waiter, reply } => {
                _ = reply.send(self.operations.find(&name, waiter, self.now()));
            }
            DriverCommand::ListOperations { query, reply } => _ = reply.send(self.operations.list(&query)),
            DriverCommand::FollowedReceived { job, response } => {
                self.on_followed_received(job, response.map(|response| *response));
            }
            DriverCommand::Cancel { request, reply } => _ = reply.send(self.cancel(request)),
            DriverCommand::WhyWaiting { operation, reply } => {
                _ = reply.send(self.operations.job(&operation).and_then(|job| self.why_waiting(job)));
            }
            DriverCommand::JoinWorker { worker, spec, budget, leases, reply } => {
                _ = reply
                    .send(self.join_worker(worker, *spec, budget, leases).map_err(ExecutionError::Rejected));
            }
            DriverCommand::WorkerRefused { spec, why } => self.scheduler.record_refusal(&spec, why),
            DriverCommand::WorkerEvent { session, event, response } => {
                self.on_worker_event(session, *event, response.map(|response| *response));
            }
            DriverCommand::FindLease { worker, lease, reply } => {
                _ = reply.send(self.find_lease(worker, lease));
            }
            DriverCommand::SetOwnWorker(id) => self.own_worker = Some(OwnWorker { id, has_joined: false }),
            DriverCommand::Drain { names, in_pool, timeout, reply } => {
                _ = reply.send(self.drain(&names, in_pool, timeout));
            }
            DriverCommand::CheckHostFiles { pool, origin, reply } => {
                _ = reply.send(self.check_host_files(&pool, &origin));
            }
            DriverCommand::HostFilesChecked { session, answer } => {
                self.connections.on_host_files_checked(session, &answer);
            }
            DriverCommand::ReadLogs { operation, offsets, reply } => {
                let run =
                    self.operations.job(&operation).and_then(|job| self.scheduler.answering_lease_of(job));
                _ = reply
                    .send(run.and_then(|(worker, lease)| self.connections.read_logs(worker, lease, offsets)));
            }
            DriverCommand::LogsRead { session, answer } => self.connections.on_logs_read(session, answer),
            DriverCommand::HostFilesChanged { pool, reply } => {
                self.on_host_files_changed(&pool);
                _ = reply.send(());
            }
            DriverCommand::CacheRechecked { job, lease, result } => {
                self.on_cache_rechecked(job, &lease, result.map(|result| *result));
            }
            DriverCommand::DescribePools { only, reply } => {
                _ = reply.send(self.describe_pools(only.as_ref()).map_err(ExecutionError::NotFound));
            }
            DriverCommand::AcceptPool { pool, fingerprint, reply } => {
                _ = reply
                    .send(self.accept_pool(&pool, fingerprint.as_deref()).map_err(ExecutionError::Rejected));
            }
            DriverCommand::ForgetPool { pool, reply } => {
                let forgotten =
                    self.scheduler.forget_pool(&pool).map(|effects| self.apply_effects(effects, None));
                _ = reply.send(forgotten.map_err(ExecutionError::Rejected));
            }
            DriverCommand::SavePools(reply) => _ = reply.send(self.save_pools()),
            DriverCommand::Demand { pool, reply } => _ = reply.send(self.scheduler.demand(&pool)),
            DriverCommand::SchedulerEvent(event) => self.handle(*event, None),
            DriverCommand::Status { is_visible, reply } => _ = reply.send(self.status(is_visible)),
            DriverCommand::Ping(reply) => _ = reply.send(()),
        }
    }

    fn merge(&mut self, request: Admission) -> Result<Option<Operation>, ExecutionError> {
        let Admission { context, action, image, priority, user, max_queued, max_actions } = request;
        self.cancelled_builds.check(&context).map_err(ExecutionError::Rejected)?;
        if let Some((job, operation)) = self.operations.identical(&context, action, &image)
            && let Some(id) = self.operations.id(job)
        {
            self.recorder.invocations.join(id, &context);
            self.merged += 1;
            self.handle(Event::Reprioritize { job, priority, user }, None);
            return Ok(Some(operation));
        }
        if self.scheduler.queued_by(&user.name) >= max_queued {
            return Err(ExecutionError::LimitReached(format!(
                "user {} has {max_queued} actions queued, and may have no more. \
                 Build with fewer --jobs, or raise `max-queued` in the server's config",
                quoted(&user.name)
            )));
        }
        if self.operations.in_progress() >= max_actions {
            return Err(ExecutionError::LimitReached(format!(
                "the farm has {max_actions} actions in progress, and takes no more. \
                 Build with fewer --jobs, or raise `max-actions` in the server's config"
            )));
        }
        Ok(None)
    }

    fn resolve_pool(&self, mut wanted: Requirements) -> Result<(PoolName, Requirements), String> {
        let pools = self.scheduler.pools();
        let pool = pools.resolve(&wanted, self.now())?;
        if wanted.implies_a_gpu() && pools.may_have_gpus(&pool) {
            wanted.lease("gpus", 1).map_err(|error| error.0)?;
        }
        Ok((pool, wanted))
    }

    fn submit(&mut self, PreparedAction { action, pending }: PreparedAction) -> Operation {
        let (job, operation) = self.operations.add(Arc::new(action), Progress::Queued);
        self.follow_or_queue(job, pending);
        operation
    }

    fn join_worker(
        &mut self,
        worker: WorkerId,
        spec: WorkerSpec,
        budget: ByteSize,
        leases: Vec<LeaseId>,
    ) -> Result<(Session, mpsc::Receiver<v1::ServerMessage>), String> {
        if let Some(own) = self.own_worker.as_mut().filter(|own| own.id == worker && !own.has_joined) {
            own.has_joined = true;
            if self.scheduler.admit_worker(&spec).is_err() {
                // If the worker was refused for anything but its fingerprint, it is refused again below.
                _ = self.accept_pool(&spec.pool, Some(&spec.platform.fingerprint));
            }
        }
        if self.scheduler.worker(worker).is_some_and(|known| known.pool != spec.pool) {
            return Err("a worker of another pool has the same id. Start this one again".into());
        }
        self.scheduler.admit_worker(&spec)?;
        tracing::info!(
            "worker {} joined pool \"{}\" with {} slots and {}",
            spec.name,
            spec.pool,
            spec.slots,
            spec.capacity
        );
        let (session, messages) = self.connections.open(worker);
        self.connections.queue(worker, Kind::Welcome(v1::Welcome {}));
        self.handle(Event::Joined { worker, spec, budget, leases }, None);
        Ok((session, messages))
    }

    fn on_worker_event(&mut self, session: Session, event: Event, response: Option<ExecuteResponse>) {
        if !self.connections.is_current(session) {
            return;
        }
        match &event {
            Event::Finished { lease, .. } => {
                self.connections.queue(session.worker, Kind::Acknowledge((*lease).into()));
            }
            Event::Disconnected { .. } => self.connections.close(session.worker),
            _ => {}
        }
        self.handle(event, response);
    }

    fn find_lease(&self, worker: WorkerId, lease: LeaseId) -> Option<(Arc<Action>, WorkerSpec)> {
        let action = self.operations.action(self.scheduler.job_of(worker, lease)?)?;
        Some((action.clone(), self.scheduler.worker(worker)?.clone()))
    }

    fn drain(
        &mut self,
        names: &[String],
        in_pool: impl Fn(&PoolName) -> bool,
        timeout: Option<Duration>,
    ) -> Result<Vec<String>, ExecutionError> {
        let workers = self.scheduler.find_workers(names, in_pool).map_err(ExecutionError::NotFound)?;
        let names = workers.iter().filter_map(|id| Some(self.scheduler.worker(*id)?.name.clone())).collect();
        for worker in workers {
            self.handle(Event::Drain { worker, timeout }, None);
        }
        Ok(names)
    }

    fn check_host_files(&mut self, pool: &PoolName, origin: &Origin) -> HostFileCheck {
        let mut wanted = Requirements::parse(&origin.properties).unwrap_or_default();
        self.scheduler.pools().take_image(&mut wanted);
        match self.scheduler.host_file_checker(
            pool,
            &wanted.constraints,
            &origin.processor,
            origin.targets_processor,
        ) {
            HostFileChecker::OtherProcessor => HostFileCheck::OtherProcessor,
            HostFileChecker::NoWorker => HostFileCheck::NoWorker,
            HostFileChecker::Worker(worker) => {
                HostFileCheck::Asked(self.connections.check_host_files(worker, origin.host_files.clone()))
            }
        }
    }

    fn on_host_files_changed(&mut self, pool: &PoolName) {
        tracing::info!(
            "files have changed on the hosts of pool \"{pool}\", so the results that used them are retired"
        );
        let effects = self.scheduler.record_host_change(pool, clock::now_ms());
        self.apply_effects(effects, None);
    }

    fn on_cache_rechecked(&mut self, job: JobId, run: &RunningLease, result: Option<ActionResult>) {
        let RunningLease { worker, lease, .. } = *run;
        if result.is_some() {
            let event = Event::Finished { worker, lease, peak: ByteSize::ZERO, outcome: Outcome::Completed };
            self.handle(event, Some(ExecuteResponse { result, cached_result: true, ..Default::default() }));
        } else if self.scheduler.job_of(worker, lease) == Some(job) {
            self.send_lease(job, run);
        }
    }

    fn describe_pools(&self, only: Option<&PoolName>) -> Result<Vec<PoolDescription>, String> {
        let pools = self.scheduler.pools();
        let describe = |name: &PoolName| {
            let pool = v1::Pool { workers: self.scheduler.workers_in(name), ..pools.describe(name)? };
            Ok((pool, pools.platform(name).map(|platform| platform.toolset.clone())))
        };
        only.into_iter().chain(pools.names().filter(|_| only.is_none())).map(describe).collect()
    }

    fn accept_pool(
        &mut self,
        pool: &PoolName,
        fingerprint: Option<&str>,
    ) -> Result<v1::AcceptPoolResponse, String> {
        let (accepted, effects) = self.scheduler.accept_fingerprint(pool, fingerprint, self.now())?;
        if !accepted.differences.is_empty() {
            tracing::info!(
                "pool \"{pool}\" has changed, so its cached results are retired: {}",
                accepted.differences.join("; ")
            );
        }
        self.apply_effects(effects, None);
        Ok(accepted)
    }

    fn status(&self, is_visible: impl Fn(&str) -> bool) -> v1::FarmStatus {
        let visible_id = |job| {
            let action = self.operations.action(job)?;
            is_visible(action.signature.instance.as_str()).then(|| action.id.to_string())
        };
        let mut status = self.scheduler.status(self.now(), visible_id);
        status.version = env!("CARGO_PKG_VERSION").into();
        status.uptime_seconds = self.started.elapsed().as_secs();
        status.actions.get_or_insert_default().merged = self.merged;
        status
    }
}
