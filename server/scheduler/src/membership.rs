//! This module handles workers that join, drain, fall silent and leave.

use std::{collections::BTreeSet, time::Duration};

use headroom_proto::{ByteSize, PoolName};

use crate::{
    events::Effect,
    ids::{LeaseId, WorkerId},
    reasons::{CommandError, LossCause, LossReport},
    retry::RetryCause,
    spec::WorkerSpec,
    state::{
        Scheduler,
        worker::{Drain, Worker},
    },
};

/// How often the workers are recorded in their pools again, so that the pools know that they were seen recently.
const POOL_REFRESH_INTERVAL: Duration = Duration::from_hours(1);

impl Scheduler {
    /// Lists a worker in the status as refused, for the reason `why`.
    pub fn record_refusal(&mut self, spec: &WorkerSpec, why: String) {
        self.absent_workers.add(spec, "refused", why, self.now);
    }

    /// Checks that a worker belongs in the pool that it names, and fails with a message if it does not. A worker whose
    /// fingerprint differs is remembered, so that [`Self::accept_fingerprint`] can make that fingerprint the pool's.
    pub fn admit_worker(&mut self, worker: &WorkerSpec) -> Result<(), String> {
        self.pools.check_declared(worker).map_err(|error| error.to_string())?;
        self.pools.check_fingerprint(worker).map_err(|error| error.to_string())
    }

    /// Adds a worker or marks it as reconnected, and reconciles the leases that it holds with those it was granted.
    pub(crate) fn connect_worker(
        &mut self,
        id: WorkerId,
        spec: WorkerSpec,
        budget: ByteSize,
        held: &[LeaseId],
    ) {
        let now = self.now;
        self.cached_inputs.add(id, spec.cached_inputs.iter().copied());
        if !self.workers.contains_key(&id) {
            let is_predecessor = |other: &Worker| {
                !other.connected && other.spec.name == spec.name && other.spec.pool == spec.pool
            };
            for predecessor in self.workers_where(is_predecessor) {
                self.remove_worker(predecessor, &RetryCause::Lost(LossCause::WorkerRestarted));
            }
        }
        self.absent_workers.remove(&spec);
        // A worker replaces the record of a departed worker of the same name. Connected workers of that name are
        // recorded again, since several workers on one host have the same name by default.
        self.pools.forget_worker(&spec);
        let same_name = self.workers.values().filter(|other| other.connected && other.spec.name == spec.name);
        for spec in same_name.map(|other| &other.spec).chain([&spec]) {
            self.pools.record_worker(spec, now);
        }
        self.effects.push(Effect::PoolChanged(spec.pool.clone()));
        if let Some(pool) = self.pool_states.get_mut(&spec.pool) {
            pool.provisioning.record_worker(&spec);
        }
        let ends_at = spec.time_left.map(|left| now + left);
        self.workers.entry(id).or_insert_with(|| Worker::new(spec));
        self.restore_adopted_runs(id);
        let granted = self.update_worker(id, |worker| {
            (worker.connected, worker.ends_at) = (true, ends_at);
            worker.record_heartbeat(budget, now);
            worker.leases()
        });
        let granted = granted.unwrap_or_default();
        for &lease in held.iter().filter(|lease| !granted.contains(lease)) {
            self.effects.push(Effect::Stop { worker: id, lease });
        }
        for &lease in granted.iter().filter(|lease| !held.contains(lease)) {
            self.retry_or_fail(id, lease, RetryCause::Lost(LossCause::LeaseNotDelivered));
        }
        self.repeat_resumes(id);
        // The order to drain is sent again, since the worker may not have received it.
        if let Some(Drain::ByOperator { deadline }) = self.workers.get(&id).and_then(|worker| worker.drain) {
            let timeout = deadline.map(|deadline| deadline.since(now));
            self.effects.push(Effect::Drain { worker: id, timeout });
        }
    }

    pub(crate) fn drain_worker(&mut self, id: WorkerId, timeout: Option<Duration>) {
        let deadline = timeout.map(|timeout| self.now + timeout);
        self.update_worker(id, |worker| worker.drain = Some(Drain::ByOperator { deadline }));
        self.effects.push(Effect::Drain { worker: id, timeout });
    }

    /// Removes a worker, and ends each of its runs with `cause`.
    pub(crate) fn remove_worker(&mut self, id: WorkerId, cause: &RetryCause) {
        let leases = self.update_worker(id, |worker| {
            worker.connected = false;
            worker.leases()
        });
        let Some(leases) = leases else { return };
        for lease in leases {
            self.retry_or_fail(id, lease, cause.clone());
        }
        self.workers.remove(&id);
        self.cached_inputs.remove_worker(id);
        self.effects.push(Effect::WorkerRemoved { worker: id });
    }

    pub(crate) fn remove_silent_workers(&mut self) {
        let timeout = self.policy.worker_timeout;
        for id in self.workers_where(|worker| worker.last_heartbeat + timeout <= self.now) {
            let Some(worker) = self.workers.get(&id) else { continue };
            let (spec, was_connected) = (worker.spec.clone(), worker.connected);
            let jobs: Vec<_> = worker.runs.iter().map(|run| run.job).collect();
            self.remove_worker(id, &RetryCause::Lost(LossCause::WorkerTimedOut(timeout)));
            let requeued = jobs.iter().filter(|job| self.jobs.contains_key(job)).count();
            let report = LossReport { was_connected, timeout, requeued, failed: jobs.len() - requeued };
            self.absent_workers.add(&spec, "lost", report.to_string(), self.now);
        }
    }

    pub(crate) fn end_expired_quarantines(&mut self) {
        let now = self.now;
        let has_expired =
            |worker: &Worker| worker.quarantine.as_ref().is_some_and(|quarantine| quarantine.until <= now);
        for id in self.workers_where(has_expired) {
            self.update_worker(id, |worker| worker.quarantine = None);
        }
    }

    /// Records every worker in its pool again, at most once in [`POOL_REFRESH_INTERVAL`].
    pub(crate) fn refresh_pool_records(&mut self) {
        if self.pools_refreshed_at + POOL_REFRESH_INTERVAL <= self.now {
            self.pools_refreshed_at = self.now;
            let mut changed = BTreeSet::new();
            for worker in self.workers.values() {
                self.pools.record_worker(&worker.spec, self.now);
                changed.insert(worker.spec.pool.clone());
            }
            self.effects.extend(changed.into_iter().map(Effect::PoolChanged));
        }
    }

    /// Returns the workers that have one of `names`, in the pools for which `is_selected` holds. If `names` is empty,
    /// every worker of those pools is returned. Fails with a message if a name is unknown, or if there is no worker.
    pub fn find_workers(
        &self,
        names: &[String],
        is_selected: impl Fn(&PoolName) -> bool,
    ) -> Result<Vec<WorkerId>, String> {
        let candidates =
            || self.workers.values().map(|worker| &worker.spec).filter(|spec| is_selected(&spec.pool));
        let is_named = |spec: &WorkerSpec, name: &String| spec.name.eq_ignore_ascii_case(name.trim());
        if let Some(name) = names.iter().find(|name| !candidates().any(|spec| is_named(spec, name))) {
            let known = candidates().map(|spec| spec.name.clone()).collect();
            return Err(CommandError::UnknownWorker { name: name.clone(), known }.to_string());
        }
        let found = self.workers_where(|Worker { spec, .. }| {
            is_selected(&spec.pool) && (names.is_empty() || names.iter().any(|name| is_named(spec, name)))
        });
        if found.is_empty() { Err(CommandError::NoWorkers.to_string()) } else { Ok(found) }
    }
}
