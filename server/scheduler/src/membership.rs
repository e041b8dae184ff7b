//! Workers that join, drain and leave, and the runs that they bring along.

use std::time::Duration;

use headroom_proto::{ByteSize, PoolName, quoted, suggestion};

use super::{
    Effect, JobId, JobSpec, LeaseId, Scheduler, Time, Timer, WorkerId, WorkerSpec,
    job::Place,
    recovery::Setback,
    seats::Seats,
    worker::{Drain, Run, Worker},
};

/// After a restart, clients have at least this long to come back to an action.
const CLIENTS_RETURN: Duration = Duration::from_mins(2);

/// A run that an earlier scheduler started.
#[derive(Debug, Clone, Copy)]
pub struct RunningLease {
    pub worker: WorkerId,
    pub lease: LeaseId,
    pub started: Time,
    pub reserved: ByteSize,
}

impl Scheduler {
    pub(super) fn adopt(&mut self, id: JobId, spec: JobSpec, run: RunningLease) {
        let abandon_at = self.now + self.policy.abandon_after.max(CLIENTS_RETURN);
        let job = self.add_job(id, spec, run.started.min(self.now));
        (job.place, job.runs, job.abandon_at) = (Place::Awaited(run.worker), 1, Some(abandon_at));
        self.timers.insert((abandon_at, id, Timer::Abandon));
        self.awaited.insert((run.worker, id), run);
        self.awaited_until = self.now + self.policy.worker_timeout;
    }

    /// Requeues the inherited runs whose workers have not come back.
    pub(super) fn give_up_on_absent_workers(&mut self) {
        if self.awaited_until <= self.now {
            for (_, job) in std::mem::take(&mut self.awaited).into_keys() {
                self.requeue(job, "was lost: its worker did not return after the server restarted".into());
            }
        }
    }

    pub(super) fn join(&mut self, id: WorkerId, spec: WorkerSpec, budget: ByteSize, held: &[LeaseId]) {
        let now = self.now;
        // Several workers on one host have one name by default. Only a departed one is replaced.
        self.known.forget_worker(&spec);
        let namesakes = self.workers.values().filter(|other| other.connected && other.spec.name == spec.name);
        for spec in namesakes.map(|other| &other.spec).chain([&spec]) {
            self.known.note(spec, now);
        }
        self.effects.push(Effect::PoolChanged(spec.pool.clone()));
        if let Some(pool) = self.pools.get_mut(&spec.pool) {
            pool.supply.note(&spec);
        }
        let ends_at = spec.time_left.map(|left| now + left);
        self.workers.entry(id).or_insert_with(|| Worker::new(spec));
        self.reclaim(id);
        let granted = self.change_worker(id, |worker| {
            (worker.connected, worker.ends_at) = (true, ends_at);
            worker.heard(budget, now);
            worker.runs.iter().map(|run| run.lease).collect::<Vec<_>>()
        });
        let granted = granted.unwrap_or_default();
        for &lease in held.iter().filter(|lease| !granted.contains(lease)) {
            self.effects.push(Effect::Stop { worker: id, lease });
        }
        for &lease in granted.iter().filter(|lease| !held.contains(lease)) {
            self.set_back(
                id,
                lease,
                Setback::Lost("the connection broke before the worker received it".into()),
            );
        }
        // It may not have heard.
        if let Some(Drain::Ordered { until }) = self.workers.get(&id).and_then(|worker| worker.drain) {
            self.effects.push(Effect::Drain { worker: id, timeout: until.map(|until| until.since(now)) });
        }
    }

    /// Books the runs that were awaited from a worker.
    fn reclaim(&mut self, worker: WorkerId) {
        let own: Vec<_> =
            self.awaited.extract_if((worker, JobId(0))..=(worker, JobId(u64::MAX)), |_, _| true).collect();
        for ((_, id), RunningLease { lease, started, reserved, .. }) in own {
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            job.place = Place::Running { worker, lease };
            let JobSpec { user, estimate, devices, .. } = job.spec.clone();
            let account = self.users.number(&user);
            self.change_worker(worker, |worker| {
                worker.runs.push(Run {
                    lease,
                    job: id,
                    account,
                    started,
                    expected_end: estimate.duration.map(|duration| started + duration),
                    reserved,
                    usage: ByteSize::ZERO,
                    seats: Seats { slots: estimate.cpus.clamp(1, worker.spec.slots.max(1)), devices },
                    alone: false,
                });
            });
        }
    }

    /// `fault` says why its runs are lost. With none, the worker handed them back.
    pub(super) fn remove_worker(&mut self, id: WorkerId, fault: Option<&str>) {
        let leases = self.change_worker(id, |worker| {
            worker.connected = false;
            worker.runs.iter().map(|run| run.lease).collect::<Vec<_>>()
        });
        let Some(leases) = leases else { return };
        for lease in leases {
            self.set_back(id, lease, fault.map_or(Setback::HandedBack, |fault| Setback::Lost(fault.into())));
        }
        self.workers.remove(&id);
        self.effects.push(Effect::Forget { worker: id });
    }

    /// The workers that have one of `names`, or any name if there are none, in the pools that are `wanted`.
    pub fn find_workers(
        &self,
        names: &[String],
        wanted: impl Fn(&PoolName) -> bool,
    ) -> Result<Vec<WorkerId>, String> {
        let candidates =
            || self.workers.values().map(|worker| &worker.spec).filter(|spec| wanted(&spec.pool));
        let is_named = |spec: &WorkerSpec, name: &String| spec.name.eq_ignore_ascii_case(name.trim());
        if let Some(name) = names.iter().find(|name| !candidates().any(|spec| is_named(spec, name))) {
            let hint = suggestion(name, candidates().map(|spec| spec.name.as_str()));
            return Err(format!("there is no worker {}.{hint} `headroom status` lists them", quoted(name)));
        }
        let found = self.workers_where(|Worker { spec, .. }| {
            wanted(&spec.pool) && (names.is_empty() || names.iter().any(|name| is_named(spec, name)))
        });
        if found.is_empty() {
            Err("that pool has no workers. `headroom status` lists them".into())
        } else {
            Ok(found)
        }
    }

    pub(super) fn drain(&mut self, id: WorkerId, timeout: Option<Duration>) {
        let until = timeout.map(|timeout| self.now + timeout);
        self.change_worker(id, |worker| worker.drain = Some(Drain::Ordered { until }));
        self.effects.push(Effect::Drain { worker: id, timeout });
    }
}
