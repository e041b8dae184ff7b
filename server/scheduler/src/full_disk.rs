//! This module decides whether a job is retried after its run met a full disk.
//!
//! The job goes to another worker if there is one that could run it, however long that worker is busy.

use crate::{
    events::DiskCause,
    ids::{LeaseId, WorkerId},
    reasons::{FailureReason, LossCause, RequeueReason},
    state::{PoolState, Scheduler, job::Job},
};

/// The number of times that a job may find every disk full before it fails. The workers' quarantines between these
/// rounds add up to about a minute.
const MAX_ROUNDS: u32 = 7;
/// The number of times that a job may fill a disk itself before it fails.
const MAX_OWN_FILLS: u32 = 3;
/// The number of full disks after which a round ends, even if the job has not tried every worker.
const MAX_AVOIDED_WORKERS: usize = 32;

impl Scheduler {
    /// Ends a run that met a full disk, and requeues or fails its job. `report` is the worker's description.
    pub(crate) fn retry_or_fail_after_full_disk(
        &mut self,
        worker_id: WorkerId,
        lease: LeaseId,
        report: String,
        cause: DiskCause,
    ) {
        let now = self.now;
        let name = self.update_worker(worker_id, |worker| {
            if cause == DiskCause::Other {
                worker.record_full_disk(&report, now);
            }
            worker.spec.name.clone()
        });
        let (Some(worker), Some(id)) = (name, self.release_lease(worker_id, lease)) else { return };
        self.jobs.entry(id).and_modify(|job| job.full_disks.workers.push(worker_id));
        let Some(job) = self.jobs.get(&id) else { return };
        let has_tried_all = self
            .pool_states
            .get(&job.spec.pool)
            .is_none_or(|pool| self.avoided_workers(pool, job).is_empty());
        let Some(Job { full_disks, .. }) = self.jobs.get_mut(&id) else { return };
        self.counts.lost += 1;
        full_disks.own_fills += u32::from(cause == DiskCause::Own);
        if has_tried_all {
            full_disks.workers.clear();
            full_disks.rounds += 1;
        }
        if full_disks.own_fills >= MAX_OWN_FILLS {
            self.fail_job(id, FailureReason::FilledDisk { times: MAX_OWN_FILLS, worker, report });
        } else if full_disks.rounds >= MAX_ROUNDS {
            self.fail_job(id, FailureReason::AllDisksFull { worker, report });
        } else {
            self.requeue(id, &RequeueReason::Lost { worker, cause: LossCause::Reported(report) });
        }
    }

    /// Returns the workers that `job` must not start on because it found their disks full. The list is empty unless
    /// some other worker could run the job.
    pub(crate) fn avoided_workers<'a>(&self, pool: &PoolState, job: &'a Job) -> &'a [WorkerId] {
        let tried = &job.full_disks.workers;
        let is_alternative = |id: WorkerId| {
            let worker =
                self.workers.get(&id).filter(|worker| worker.drain.is_none() && !tried.contains(&id));
            worker.is_some_and(|worker| {
                self.resource_request(pool, job).is_some_and(|request| {
                    worker.budget >= request.min_budget && worker.has_time_for(request.time_needed, self.now)
                })
            })
        };
        let has_alternative = (1..MAX_AVOIDED_WORKERS).contains(&tried.len())
            && pool.worker_index.matching_workers(&job.spec.constraints).any(is_alternative);
        if has_alternative { tried } else { &[] }
    }
}
