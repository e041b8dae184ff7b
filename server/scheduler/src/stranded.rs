//! Jobs that no connected worker can take: how long they wait for one, and what their clients are told.

use std::time::Duration;

use headroom_proto::{platform::Constraints, wire};
use headroom_support::text;

use super::{Ending, JobId, Pool, Scheduler, job::Job, recovery::remedy};

impl Scheduler {
    /// Fails the jobs that have been stranded for as long as they may be. A guess of a job's time may hold it
    /// for a worker that Slurm can start, but is dropped before it would make the job fail.
    pub(super) fn fail_stranded(&mut self) {
        let now = self.now;
        let lanes =
            || self.pools.values().flat_map(|pool| pool.queue.lanes.values().map(move |lane| (pool, lane)));
        let (mut times, mut overdue, mut guessed) = (Vec::new(), Vec::new(), Vec::new());
        for (pool, lane) in lanes() {
            let jobs = || lane.ranks.iter().filter_map(|rank| Some((rank.job, self.jobs.get(&rank.job)?)));
            let front = jobs().next().filter(|(_, job)| self.is_stranded(pool, job));
            let since = front.map(|_| lane.stranded_since.unwrap_or(now));
            times.push(since);
            let Some(((_, front), since)) = front.zip(since) else { continue };
            let has_waited = |job: &Job| since.max(job.waiting_since) + self.patience(pool, job) <= now;
            let has_workers = pool.fleet.ceiling(&front.spec.constraints).is_some();
            let awaits_nothing =
                |job: &Job| has_workers && job.has_guessed_time() && self.hiring_for(pool, job).is_none();
            if since + self.patience(pool, front) <= now || awaits_nothing(front) {
                for (id, job) in jobs().filter(|(_, job)| self.is_stranded(pool, job)) {
                    if job.has_guessed_time() && (has_waited(job) || awaits_nothing(job)) {
                        guessed.push(id);
                    } else if has_waited(job) {
                        overdue.push((id, self.last_word(pool, job)));
                    }
                }
            }
        }
        for (lane, since) in self.pools.values_mut().flat_map(|pool| pool.queue.lanes.values_mut()).zip(times)
        {
            lane.stranded_since = since;
        }
        for id in guessed {
            if self.dequeue(id) {
                self.jobs.entry(id).and_modify(|job| job.spec.estimate.duration = None);
                self.enqueue(id);
            }
        }
        self.fail_all(overdue);
    }

    pub(super) fn fail_all(&mut self, jobs: Vec<(JobId, String)>) {
        for (id, message) in jobs {
            self.end(id, Ending::Failed(message));
        }
    }

    pub(super) fn is_stranded(&self, pool: &Pool, job: &Job) -> bool {
        let (constraints, time) = (&job.spec.constraints, job.least_time());
        pool.fleet.ceiling(constraints).is_none_or(|ceiling| ceiling < job.floor)
            || !(pool.fleet.all(constraints).filter_map(|id| self.workers.get(&id)))
                .any(|worker| worker.budget >= job.floor && worker.lasts(time, self.now))
    }

    /// How long it may be stranded.
    pub(super) fn patience(&self, pool: &Pool, job: &Job) -> Duration {
        match self.known.hiring(&job.spec.pool) {
            Some(hiring) if job.least_time() > hiring.lasts => Duration::ZERO,
            _ => self.hiring_for(pool, job).map_or(self.policy.pool_wait, |hiring| hiring.max_wait),
        }
    }

    fn last_word(&self, pool: &Pool, job: &Job) -> String {
        let (label, name, constraints) = (&job.spec.label, &job.spec.pool, &job.spec.constraints);
        let wait = humantime::format_duration(self.patience(pool, job));
        let time = text::duration(wire::millis(job.least_time()));
        if self.known.hiring(name).is_some_and(|hiring| job.least_time() > hiring.lasts) {
            return format!(
                "{label} needs {time}, to judge by an earlier run, and no job of pool \"{name}\" lasts that long. Raise `time` under \
                 [pools.{name}.slurm] in the server's config. If it has become quicker, run `headroom history forget`."
            );
        }
        if self.hiring_for(pool, job).is_some() {
            return format!(
                "{label} waited {wait} for Slurm to start a worker in pool \"{name}\". {} \
                 To wait longer, raise `max-wait` under [pools.{name}.slurm] in the server's config.",
                pool.supply.progress()
            );
        }
        match (pool.fleet.ceiling(constraints), &job.died_alone) {
            (None, _) => format!(
                "{label} waited {wait} for a worker{} in pool \"{name}\", and none came. \
                 Start one with `headroom worker --server URL --pool {name}`.{}",
                with(constraints),
                self.known.suggest_names(constraints)
            ),
            (Some(ceiling), _) if ceiling >= job.floor => format!(
                "{label} needs {time}, to judge by an earlier run, and for {wait} no worker in pool \"{name}\" that could run it \
                 has had that long left. Start one with a longer --time-limit or Slurm job."
            ),
            (Some(ceiling), Some((peak, worker))) => format!(
                "{label} needs more memory than pool \"{name}\" has free: it reached {peak} alone on {worker}, and for \
                 {wait} no worker has had more than {ceiling} to give ({} is the pool's largest). \
                 Bring that worker back, or stop other programs that use its memory. Or: {}",
                self.largest_for(job),
                remedy(label)
            ),
            (Some(ceiling), None) => format!(
                "{label} declares {} of memory, and for {wait} no worker in pool \"{name}\" has had more than \
                 {ceiling} to give. Add a larger worker, or lower the action's `memory` property.",
                job.floor
            ),
        }
    }
}

/// Such as " with arch=ppc64le", or nothing.
pub fn with(constraints: &Constraints) -> String {
    let facts: Vec<_> = constraints.iter().map(|(name, value)| format!(" {name}={value}")).collect();
    if facts.is_empty() { String::new() } else { format!(" with{}", facts.join(",")) }
}
