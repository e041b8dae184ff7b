//! This module tells the autoscaler which workers a pool's queue needs, and acts on what the autoscaler can provide.
//!
//! Provisioning applies only to pools whose workers are started on demand, as Slurm jobs.

use std::time::Duration;

use headroom_proto::{ByteSize, PoolName};

use crate::{
    events::ProvisioningOffer,
    ids::WorkerId,
    pools::ProvisioningLimits,
    reasons::FailureReason,
    request::ResourceRequest,
    state::{PoolState, Scheduler, job::Job},
};

/// The number of jobs of one subqueue that count towards the demand.
const MAX_REQUESTS_PER_SUBQUEUE: usize = 2048;
/// The number of jobs that count towards the demand in all, unless there are more subqueues than this.
const MAX_REQUESTS: usize = 20_000;
/// The time for which a job that a connected worker could run must wait before it counts towards the demand. Such a
/// worker will often be free within this time.
const MIN_WAIT_BEFORE_REQUEST: Duration = Duration::from_secs(2);

/// The work that a pool has queued, and the workers that Slurm has started for it.
#[derive(Debug, Clone, Default)]
pub struct Demand {
    /// A request for each queued job that a new worker could run. Only the front of a very long queue is included.
    pub requests: Vec<WorkerRequest>,
    /// The connected workers that run in Slurm jobs.
    pub workers: Vec<ProvisionedWorker>,
}

/// The resources that one queued job needs of a worker that is yet to start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WorkerRequest {
    /// The capacity that the worker should have.
    pub capacity: ByteSize,
    /// The capacity that the worker must have. Unlike `capacity`, this amount includes no guess.
    pub min_memory: ByteSize,
    /// The memory that the job would reserve, or the greatest size if the job must have the worker to itself.
    pub memory: ByteSize,
    /// The number of cores that the job is expected to keep busy.
    pub cpus: u32,
    /// The number of GPUs that the job leases.
    pub gpus: u32,
    /// This says whether a connected worker could run the job once that worker is free.
    pub fits_connected_worker: bool,
}

/// A connected worker that runs in a Slurm job.
#[derive(Debug, Clone)]
pub struct ProvisionedWorker {
    /// The id of the worker.
    pub worker: WorkerId,
    /// The id of the worker's Slurm job.
    pub job: String,
    /// The memory that the worker can give to actions now.
    pub budget: ByteSize,
    /// The number of actions that the worker is running.
    pub runs: usize,
    /// This says whether the worker takes no more work.
    pub is_draining: bool,
}

impl Scheduler {
    /// Returns what the autoscaler needs to know to start and stop the workers of the pool `name`.
    pub fn demand(&self, name: &PoolName) -> Demand {
        let Some(pool) = self.pool_states.get(name) else { return Demand::default() };
        let depth = (MAX_REQUESTS / pool.queue.subqueues.len().max(1)).clamp(1, MAX_REQUESTS_PER_SUBQUEUE);
        let queued = pool.queue.subqueues.values().flat_map(|subqueue| subqueue.ranks.iter().take(depth));
        let provisioned = self.workers.iter().filter(|(_, worker)| {
            worker.spec.pool == *name && worker.connected && !worker.spec.slurm_job.is_empty()
        });
        let workers = provisioned.map(|(id, worker)| ProvisionedWorker {
            worker: *id,
            job: worker.spec.slurm_job.clone(),
            budget: worker.budget,
            runs: worker.runs.len(),
            is_draining: worker.drain.is_some(),
        });
        Demand {
            requests: queued
                .filter_map(|rank| self.worker_request(pool, self.jobs.get(&rank.job)?))
                .collect(),
            workers: workers.collect(),
        }
    }

    /// Returns what `job` needs of a new worker, or `None` if no worker can or should be started for it.
    fn worker_request(&self, pool: &PoolState, job: &Job) -> Option<WorkerRequest> {
        let limits = self.provisioning_for(pool, job)?;
        let request = ResourceRequest::new(job, self.groups.expected_memory(job), limits.max_capacity)?;
        let fits_connected_worker =
            !self.is_unschedulable(pool, job) && self.resource_request(pool, job).is_some();
        (!fits_connected_worker || job.waiting_since + MIN_WAIT_BEFORE_REQUEST <= self.now).then_some(
            WorkerRequest {
                capacity: request.min_budget,
                min_memory: job.min_memory,
                memory: if request.exclusive { ByteSize(u64::MAX) } else { request.memory },
                cpus: request.cpus,
                gpus: request.devices.gpus,
                fits_connected_worker,
            },
        )
    }

    /// Returns the pool's provisioning limits if a worker that would run `job` can be started within them.
    pub(crate) fn provisioning_for(&self, pool: &PoolState, job: &Job) -> Option<ProvisioningLimits> {
        self.pools.provisioning_limits(&job.spec.pool).filter(|limits| {
            job.min_memory <= limits.max_capacity
                && job.time_needed() <= limits.max_duration
                && pool.provisioning.may_meet(&job.spec.constraints)
        })
    }

    /// Stores the autoscaler's report. If the autoscaler has given up, the jobs that neither a connected worker nor an
    /// offered one can run fail at once.
    pub(crate) fn on_provisioning_offer(&mut self, name: &PoolName, offer: ProvisioningOffer) {
        let (offered_capacity, gave_up) = (offer.max_capacity, offer.gave_up);
        self.pool_states.entry(name.clone()).or_default().provisioning.offer = Some(offer);
        let Some(pool) = self.pool_states.get(name).filter(|_| gave_up) else { return };
        let cannot_run = |job: &Job| {
            offered_capacity.is_none_or(|capacity| capacity < job.min_memory)
                && self.is_unschedulable(pool, job)
        };
        let queued = pool.queue.subqueues.values().flat_map(|subqueue| &subqueue.ranks).map(|rank| rank.job);
        let failed: Vec<_> = queued.filter(|id| self.jobs.get(id).is_some_and(cannot_run)).collect();
        let slurm = pool.provisioning.slurm_status().cloned();
        for id in failed {
            self.fail_job(id, FailureReason::ProvisioningFailed { slurm: slurm.clone() });
        }
    }
}
