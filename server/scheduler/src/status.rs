//! The scheduler's state as `headroom status` shows it.

use std::collections::BTreeMap;

use headroom_proto::{ByteSize, platform::Constraints, v1};

use super::{JobId, Scheduler, Time, job::Job, worker::Worker};

const QUEUE_SHOWN: usize = 10;

impl Scheduler {
    /// Jobs are named only where `id_of` gives their operation's id.
    pub fn status(&self, now: Time, id_of: impl Fn(JobId) -> Option<String>) -> v1::FarmStatus {
        let identify =
            |id: JobId, job: &Job| id_of(id).map(|id| (job.spec.label.to_string(), id)).unwrap_or_default();
        let pools = self.known.names().map(|name| {
            let members = || self.workers.values().filter(|worker| worker.spec.pool == *name);
            let (mut waiting_for, mut fronts) = (BTreeMap::new(), Vec::new());
            for lane in self.pools.get(name).iter().flat_map(|pool| pool.queue.lanes.values()) {
                let cause = lane.stopwatch.cause.name();
                *waiting_for.entry(cause.to_owned()).or_default() += lane.ranks.len() as u64;
                fronts.extend(lane.ranks.iter().take(QUEUE_SHOWN).map(|rank| (rank.job, cause)));
            }
            fronts.sort_unstable();
            let queue = fronts.into_iter().take(QUEUE_SHOWN).filter_map(|(id, cause)| {
                let job = self.jobs.get(&id)?;
                let (name, id) = identify(id, job);
                let seconds = now.since(job.waiting_since).as_secs();
                Some(v1::QueuedAction {
                    name,
                    id,
                    estimate_bytes: self.groups.memory_for(job).0,
                    seconds,
                    waits_for: cause.into(),
                })
            });
            v1::PoolStatus {
                name: name.to_string(),
                workers: self.workers_in(name),
                queued: self.pools.get(name).map_or(0, |pool| pool.queue.len() as u64),
                running: members().map(|worker| worker.runs.len() as u64).sum(),
                largest_capacity_bytes: self
                    .known
                    .largest(name, &Constraints::default(), now)
                    .unwrap_or_default()
                    .0,
                facts: self.known.common_facts(name),
                waiting_for,
                queue: queue.collect(),
                queued_bytes: self
                    .pools
                    .get(name)
                    .map_or(0, |pool| pool.queue.bytes.try_into().unwrap_or(u64::MAX)),
                slurm: self.pools.get(name).and_then(|pool| pool.supply.shown()),
            }
        });
        let mut workers: Vec<_> =
            self.workers.values().map(|worker| self.worker_status(worker, now, identify)).collect();
        workers.sort_by(|a, b| (&a.pool, &a.name).cmp(&(&b.pool, &b.name)));
        let users = self.users.iter().map(|(name, account)| v1::UserStatus {
            name: name.to_string(),
            weight: account.weight,
            queued: account.queued as u64,
            running: (account.jobs - account.queued) as u64,
        });
        v1::FarmStatus {
            pools: pools.collect(),
            workers,
            users: users.collect(),
            actions: Some(self.counts),
            ..Default::default()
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
            _ if worker.drain.is_some() => ("draining", ""),
            Some((_, reason)) => ("quarantined", reason.as_str()),
            None => ("ready", ""),
        };
        let running = worker.runs.iter().filter_map(|run| {
            let job = self.jobs.get(&run.job)?;
            let (name, id) = identify(run.job, job);
            Some(v1::RunningAction {
                name,
                id,
                attempt: job.runs,
                reserved_bytes: run.reserved.0,
                usage_bytes: run.usage.0,
                seconds: now.since(run.started).as_secs(),
                gpus: run.seats.devices.gpus,
                tpu_chips: run.seats.devices.tpu_chips,
            })
        });
        v1::WorkerStatus {
            name: worker.spec.name.clone(),
            pool: worker.spec.pool.to_string(),
            state: state.into(),
            reason: reason.into(),
            slots: worker.spec.slots,
            slots_used: worker.runs.iter().map(|run| run.seats.slots).sum(),
            capacity_bytes: worker.spec.capacity.0,
            budget_bytes: worker.budget.0,
            reserved_bytes: worker.reserved().0,
            usage_bytes: worker.runs.iter().map(|run| run.usage).sum::<ByteSize>().0,
            memory_backend: worker.spec.memory_backend.clone(),
            sandbox: worker.spec.sandbox.clone(),
            facts: worker.spec.platform.facts.as_map().clone(),
            running: running.collect(),
        }
    }
}
