//! This module takes over the runs that an earlier scheduler started, so that a server restart loses no work.

use std::time::Duration;

use crate::{
    events::RunningLease,
    ids::{JobId, WorkerId},
    reasons::RequeueReason,
    spec::JobSpec,
    state::{Scheduler, Timer, job::JobState, run::Run},
};

/// The minimum time that clients have to return to a job after a restart.
const MIN_CLIENT_RECONNECT_TIME: Duration = Duration::from_mins(2);

impl Scheduler {
    /// Adds a job that was running before the restart, and waits for its worker and its client to reconnect.
    pub(crate) fn adopt(&mut self, id: JobId, spec: JobSpec, run: RunningLease) {
        let abandon_at = self.now + self.policy.abandon_after.max(MIN_CLIENT_RECONNECT_TIME);
        let job = self.add_job(id, spec, run.started.min(self.now));
        job.state = JobState::AwaitingWorker(run.worker);
        job.attempts = 1;
        job.abandon_at = Some(abandon_at);
        self.timers.insert((abandon_at, id, Timer::Abandon));
        self.adopted_runs.insert((run.worker, id), run);
        self.reconnect_deadline = self.now + self.policy.worker_timeout;
    }

    /// Reserves the resources of the adopted runs of `worker`, which has reconnected.
    pub(crate) fn restore_adopted_runs(&mut self, worker: WorkerId) {
        let keys = (worker, JobId(0))..=(worker, JobId(u64::MAX));
        let runs: Vec<_> = self.adopted_runs.extract_if(keys, |_, _| true).collect();
        for ((_, id), RunningLease { lease, started, reserved, .. }) in runs {
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            job.state = JobState::Running { worker, lease };
            let JobSpec { estimate, devices, .. } = job.spec;
            let account_index = self.accounts.index_of(&job.spec.user);
            self.update_worker(worker, |worker| {
                let compute = worker.compute_for(estimate.cpus, devices);
                worker.runs.push(Run::new(
                    lease,
                    id,
                    account_index,
                    started,
                    estimate.duration,
                    reserved,
                    compute,
                ));
            });
        }
    }

    /// Requeues the adopted runs whose workers have not reconnected in time.
    pub(crate) fn requeue_runs_of_absent_workers(&mut self) {
        if self.reconnect_deadline <= self.now {
            for (_, job) in std::mem::take(&mut self.adopted_runs).into_keys() {
                self.requeue(job, &RequeueReason::WorkerAbsentAfterRestart);
            }
        }
    }
}
