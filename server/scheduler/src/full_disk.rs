//! What becomes of a job that met a full disk. It goes to another worker if there is one, however long that is busy.

use super::{DiskCause, Ending, LeaseId, Pool, Scheduler, WorkerId, job::Job};

/// A job that has found every disk full this often fails. The workers' rests between add up to about a minute.
const MAX_ROUNDS: u32 = 7;
/// A job that has itself filled a disk this often fails.
const MAX_FILLINGS: u32 = 3;
/// A job keeps away from this many workers at most.
const MAX_AVOIDED: usize = 32;

/// A job's meetings with full disks.
#[derive(Default)]
pub struct FullDisks {
    /// The workers whose disks it has found full since it last tried them all.
    workers: Vec<WorkerId>,
    rounds: u32,
    fillings: u32,
}

impl Scheduler {
    pub(super) fn met_full_disk(&mut self, worker: WorkerId, lease: LeaseId, reason: &str, cause: DiskCause) {
        let now = self.now;
        let name = self.change_worker(worker, |host| {
            if cause == DiskCause::Other {
                host.rest_for_disk(reason, now);
            }
            host.spec.name.clone()
        });
        let (Some(name), Some(id)) = (name, self.release(worker, lease)) else { return };
        self.jobs.entry(id).and_modify(|job| job.full_disks.workers.push(worker));
        let Some(job) = self.jobs.get(&id) else { return };
        let has_tried_all =
            self.pools.get(&job.spec.pool).is_none_or(|pool| self.avoided_by(job, pool).is_empty());
        let Some(Job { full_disks, spec, .. }) = self.jobs.get_mut(&id) else { return };
        self.counts.lost += 1;
        full_disks.fillings += u32::from(cause == DiskCause::Own);
        if has_tried_all {
            full_disks.workers.clear();
            full_disks.rounds += 1;
        }
        let (label, pool) = (&spec.label, &spec.pool);
        let failure = if full_disks.fillings >= MAX_FILLINGS {
            format!(
                "{label} needs more disk than pool \"{pool}\" has: it filled one {MAX_FILLINGS} times, last on {name}, where \
                 {reason}. Have it write less, or give the workers a larger --work-dir."
            )
        } else if full_disks.rounds >= MAX_ROUNDS {
            format!(
                "{label} found the disk full on every worker of pool \"{pool}\" that could run it, last on {name}, where \
                 {reason}. Free some space there, or give the workers another --work-dir."
            )
        } else {
            return self.requeue(id, format!("on {name} was lost: {reason}"));
        };
        self.end(id, Ending::Failed(failure));
    }

    /// Lists the workers that `job` keeps away from. There are none unless some other could run it.
    pub(super) fn avoided_by<'a>(&self, job: &'a Job, pool: &Pool) -> &'a [WorkerId] {
        let tried = &job.full_disks.workers;
        let could_run = |id: WorkerId| {
            let worker =
                self.workers.get(&id).filter(|worker| worker.drain.is_none() && !tried.contains(&id));
            worker.is_some_and(|worker| {
                let need = self.need_in(pool, job);
                need.is_some_and(|need| {
                    worker.budget >= need.least_budget && worker.lasts(need.least_time, self.now)
                })
            })
        };
        let has_other =
            (1..MAX_AVOIDED).contains(&tried.len()) && pool.fleet.all(&job.spec.constraints).any(could_run);
        if has_other { tried } else { &[] }
    }
}
