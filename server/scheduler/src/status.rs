//! This module describes the scheduler's state as `headroom status` shows it.

use std::collections::BTreeMap;

use headroom_proto::{ByteSize, PoolName, platform::Constraints, v1};

use crate::{
    ids::JobId,
    state::{Scheduler, job::Job, worker::Worker},
    time::Time,
};

/// The number of queued jobs that are listed for each pool.
const MAX_QUEUED_SHOWN: usize = 10;

impl Scheduler {
    /// Returns the state of the pools, workers and users. A job is named only if `operation_id` returns the id of its
    /// operation.
    pub fn status(&self, now: Time, operation_id: impl Fn(JobId) -> Option<String>) -> v1::FarmStatus {
        let identify = |id: JobId, job: &Job| {
            operation_id(id).map(|id| (job.spec.label.to_string(), id)).unwrap_or_default()
        };
        let pools = self.pools.names().map(|name| self.pool_status(name, now, identify));
        let mut workers: Vec<_> =
            self.workers.values().map(|worker| self.worker_status(worker, now, identify)).collect();
        workers.sort_by(|a, b| (&a.pool, &a.name).cmp(&(&b.pool, &b.name)));
        let users = self.accounts.iter().map(|(name, account)| v1::UserStatus {
            name: name.to_string(),
            weight: account.weight,
            queued: account.queued as u64,
            running: (account.jobs - account.queued) as u64,
        });
        v1::FarmStatus {
            pools: pools.collect(),
            workers,
            absent_workers: self.absent_workers.list(now),
            users: users.collect(),
            actions: Some(self.counts),
            ..Default::default()
        }
    }

    fn pool_status(
        &self,
        name: &PoolName,
        now: Time,
        identify: impl Fn(JobId, &Job) -> (String, String),
    ) -> v1::PoolStatus {
        let pool = self.pool_states.get(name);
        let (mut waiting_for, mut heads) = (BTreeMap::new(), Vec::new());
        for subqueue in pool.iter().flat_map(|pool| pool.queue.subqueues.values()) {
            let cause = subqueue.wait_timer.cause.name();
            *waiting_for.entry(cause.to_owned()).or_default() += subqueue.ranks.len() as u64;
            heads.extend(subqueue.ranks.iter().take(MAX_QUEUED_SHOWN).map(|rank| (rank.job, cause)));
        }
        heads.sort_unstable();
        let queue = heads.into_iter().take(MAX_QUEUED_SHOWN).filter_map(|(id, cause)| {
            let job = self.jobs.get(&id)?;
            let (name, id) = identify(id, job);
            Some(v1::QueuedAction {
                name,
                id,
                estimate_bytes: self.expected_memory(pool?, job).0,
                seconds: now.since(job.waiting_since).as_secs(),
                waits_for: cause.into(),
            })
        });
        let members = self.workers.values().filter(|worker| worker.spec.pool == *name);
        let max_capacity = self.pools.max_capacity(name, &Constraints::default(), now);
        v1::PoolStatus {
            name: name.to_string(),
            workers: self.workers_in(name),
            queued: pool.map_or(0, |pool| pool.queue.len() as u64),
            running: members.map(|worker| worker.runs.len() as u64).sum(),
            largest_capacity_bytes: max_capacity.unwrap_or_default().0,
            facts: self.pools.common_facts(name),
            waiting_for,
            queue: queue.collect(),
            queued_bytes: pool.map_or(0, |pool| pool.queue.total_bytes.try_into().unwrap_or(u64::MAX)),
            slurm: pool.and_then(|pool| pool.provisioning.slurm_status().cloned()),
        }
    }

    fn worker_status(
        &self,
        worker: &Worker,
        now: Time,
        identify: impl Fn(JobId, &Job) -> (String, String),
    ) -> v1::WorkerStatus {
        let (state, reason) = match &worker.quarantine {
            _ if !worker.connected => ("disconnected", ""),
            _ if worker.is_silent(now) => ("silent", ""),
            _ if worker.drain.is_some() => ("draining", ""),
            Some(quarantine) => ("quarantined", quarantine.reason.as_str()),
            None => ("ready", ""),
        };
        let running = worker.runs.iter().filter_map(|run| {
            let job = self.jobs.get(&run.job)?;
            let (name, id) = identify(run.job, job);
            Some(v1::RunningAction {
                name,
                id,
                attempt: job.attempts,
                reserved_bytes: run.reserved.0,
                usage_bytes: run.usage.0,
                seconds: now.since(run.started).as_secs(),
                gpus: run.compute.devices.gpus,
                tpu_chips: run.compute.devices.tpu_chips,
                is_parked: run.parked.is_some(),
                parked_bytes: run.parked.map_or(0, |parked| parked.size.0),
            })
        });
        v1::WorkerStatus {
            name: worker.spec.name.clone(),
            pool: worker.spec.pool.to_string(),
            state: state.into(),
            reason: reason.into(),
            slots: worker.spec.slots,
            slots_used: worker.runs.iter().map(|run| run.compute.slots).sum(),
            capacity_bytes: worker.spec.capacity.0,
            budget_bytes: worker.budget.0,
            reserved_bytes: worker.reserved().0,
            usage_bytes: worker.runs.iter().map(|run| run.usage).sum::<ByteSize>().0,
            memory_backend: worker.spec.memory_backend.clone(),
            sandbox: worker.spec.sandbox.clone(),
            facts: worker.spec.platform.facts.as_map().clone(),
            running: running.collect(),
            can_park: worker.spec.can_park,
        }
    }
}
