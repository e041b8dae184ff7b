//! The loop that compares one pool's jobs with its queue, and submits or ends them.

mod jobs;

use std::{collections::HashMap, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff};
use headroom_client::connect::ServerUrl;
use headroom_proto::v1;
use headroom_scheduler::{Demand, ProvisionedWorker, ProvisioningOffer, WorkerId, WorkerRequest};
use tokio::time::Instant;

use super::{
    config::SlurmConfig,
    failure::Failure,
    plan::{self, Health, JobState, SizeForecast},
    size_status::SizeStatus,
    trial::Trial,
};
use crate::{
    auth::Authenticator,
    execution::{ExecutionError, ExecutionService},
};

const STEP_INTERVAL: Duration = Duration::from_millis(500);

/// A Slurm job that has been submitted for the pool, and has not ended.
struct Job {
    id: String,
    /// The index of the job's size in the config.
    size: usize,
    state: JobState,
    /// The reason that squeue gives for the job's state.
    reason: String,
    worker: Option<WorkerId>,
    /// The job's worker has joined, or the autoscaler has ended the job. A job that ends before either has failed.
    is_past_startup: bool,
    submitted_at: Instant,
    starting_since: Option<Instant>,
    /// No action has waited for this pending job since this time.
    surplus_since: Option<Instant>,
}

/// The state of one pool's provisioning.
pub struct Autoscaler {
    config: SlurmConfig,
    url: ServerUrl,
    execution: ExecutionService,
    authenticator: Arc<Authenticator>,
    /// The pool's jobs, the oldest first.
    jobs: Vec<Job>,
    /// The status of each size in the config.
    size_statuses: Vec<SizeStatus>,
    /// The latest trial of each size in the config, if it has had one.
    trials: Vec<Option<Trial>>,
    /// `jobs` lists every job. That is not known at the start, nor after sbatch has failed, since the job may exist all
    /// the same.
    is_job_list_complete: bool,
    /// The reason why the last squeue failed, if it did.
    squeue_error: Option<String>,
    /// Some size has failed for good since the last offer to the scheduler.
    gave_up: bool,
    next_poll: Instant,
    poll_intervals: ExponentialBackoff,
    next_submission: Instant,
}

impl Autoscaler {
    pub fn new(
        config: SlurmConfig,
        url: ServerUrl,
        execution: ExecutionService,
        authenticator: Arc<Authenticator>,
    ) -> Self {
        Self {
            size_statuses: config.sizes.iter().map(|_| SizeStatus::default()).collect(),
            trials: config.sizes.iter().map(|_| None).collect(),
            config,
            url,
            execution,
            authenticator,
            jobs: Vec::new(),
            is_job_list_complete: false,
            squeue_error: None,
            gave_up: false,
            next_poll: Instant::now(),
            poll_intervals: jobs::POLL_INTERVALS.build(),
            next_submission: Instant::now(),
        }
    }

    /// Scales the pool until the execution service stops.
    pub async fn run(mut self) {
        for size in 0..self.config.sizes.len() {
            _ = self.memory_request(size).await;
        }
        while self.step().await.is_ok() {
            tokio::time::sleep(STEP_INTERVAL.min(self.config.submit_interval).max(Duration::from_millis(20)))
                .await;
        }
    }

    /// Brings the jobs up to date, makes a plan, and carries it out.
    async fn step(&mut self) -> Result<(), ExecutionError> {
        self.size_statuses.iter_mut().for_each(SizeStatus::expire);
        self.offer().await?;
        if self.next_poll <= Instant::now() && (!self.is_job_list_complete || !self.jobs.is_empty()) {
            self.poll().await?;
        }
        let demand = self.execution.demand(&self.config.pool).await?;
        let offered = self.forecasts();
        self.match_workers(&demand);
        if offered
            .iter()
            .zip(self.forecasts())
            .any(|(before, now)| now.capacity < before.capacity.percent(90))
        {
            // A size has turned out smaller than expected. Once the scheduler knows, the actions that waited for more
            // may take the workers that there are.
            return self.offer().await;
        }
        let jobs: Vec<_> = self.jobs.iter().map(|job| (job.size, job.state)).collect();
        let plan = plan::plan(&self.config, &demand.requests, &jobs, &self.forecasts());

        let (now, mut unwanted) = (Instant::now(), Vec::new());
        for (index, job) in self.jobs.iter_mut().enumerate() {
            job.surplus_since = plan.surplus.contains(&index).then(|| job.surplus_since.unwrap_or(now));
            // A surplus job is not cancelled at once, since its place in Slurm's queue is worth keeping between builds.
            let is_overdue = job.surplus_since.is_some_and(|since| since + self.config.idle_timeout <= now);
            if is_overdue || plan.displace == Some(index) {
                match job.worker {
                    Some(worker) => self.execution.drain_worker(worker).await?,
                    None => unwanted.push(job.id.clone()),
                }
                (job.state, job.is_past_startup) = (JobState::Ending, true);
            }
        }
        if !unwanted.is_empty() && self.execution.is_still_leader().await {
            self.cancel(&unwanted, true).await;
        }
        if let Some(size) = plan.submit.filter(|_| self.is_job_list_complete && self.next_submission <= now)
            && self.execution.is_still_leader().await
        {
            self.next_submission = now + self.config.submit_interval;
            if let Err(failure) = self.submit(size).await {
                self.is_job_list_complete = false;
                self.record_failure(size, failure, now);
            }
            self.poll_soon();
        }
        Ok(())
    }

    /// Tells the scheduler the largest worker that can be had now, and the state of the jobs.
    async fn offer(&mut self) -> Result<(), ExecutionError> {
        let usable = self.forecasts().into_iter().enumerate().filter(|(size, forecast)| {
            !matches!(forecast.health, Health::Failing { .. })
                || self.jobs.iter().any(|job| job.size == *size && job.state != JobState::Ending)
        });
        let jobs = self.jobs.iter().map(|job| v1::SlurmJob {
            id: job.id.clone(),
            size: self.config.sizes[job.size].name.clone(),
            state: job.state.name().into(),
            reason: if job.state == JobState::Pending { job.reason.clone() } else { String::new() },
        });
        let last_failure = self.size_statuses.iter().filter_map(SizeStatus::last_failure).max();
        let refusal = self.trials.iter().flatten().find_map(|trial| Some(&*trial.refusal.as_ref()?.message));
        let error = self.squeue_error.as_deref().or(last_failure.map(|(_, message)| message)).or(refusal);
        let offer = ProvisioningOffer {
            max_capacity: usable.map(|(_, forecast)| forecast.capacity).max(),
            status: v1::SlurmStatus { jobs: jobs.collect(), error: error.unwrap_or_default().into() },
            gave_up: std::mem::take(&mut self.gave_up),
        };
        self.execution.offer(&self.config.pool, offer).await
    }

    fn forecasts(&self) -> Vec<SizeForecast> {
        let all = self.config.sizes.iter().zip(&self.size_statuses);
        all.map(|(size, status)| SizeForecast {
            capacity: status.capacity(size.capacity()),
            health: status.health(),
        })
        .collect()
    }

    /// Counts a failure against `size`, and logs it unless it repeats the last one.
    fn record_failure(&mut self, size: usize, failure: Failure, tried_at: Instant) {
        if self.size_statuses[size].last_failure().is_none_or(|(_, earlier)| earlier != failure.message) {
            tracing::warn!("pool \"{}\": {}", self.config.pool, failure.message);
        }
        self.gave_up |= self.size_statuses[size].record_failure(failure, tried_at);
    }

    /// Matches the connected workers with their jobs, and records what the workers show about their sizes.
    fn match_workers(&mut self, demand: &Demand) {
        let workers: HashMap<_, _> =
            demand.workers.iter().map(|connected| (&connected.job, connected)).collect();
        let (mut has_lost_worker, mut budgets, mut newly_joined) =
            (false, vec![None; self.size_statuses.len()], Vec::new());
        for job in &mut self.jobs {
            let connected = workers.get(&job.id);
            match connected {
                Some(connected) if connected.is_draining => job.state = JobState::Ending,
                Some(connected) => job.state = JobState::Working { runs: connected.runs },
                None if job.worker.is_some() => (job.state, has_lost_worker) = (JobState::Ending, true),
                None => {}
            }
            if let Some(connected) = connected {
                budgets[job.size] = budgets[job.size].max(Some(connected.budget));
                if !std::mem::replace(&mut job.is_past_startup, true) {
                    newly_joined.push((job.size, job.submitted_at, *connected));
                }
            }
            job.worker = connected.map(|connected| connected.worker);
        }
        for (status, budget) in self.size_statuses.iter_mut().zip(budgets) {
            if let Some(budget) = budget {
                status.record_capacity(budget);
            }
        }
        for (size, submitted_at, connected) in newly_joined {
            match self.check_suitability(size, connected, &demand.requests) {
                Some(failure) => self.record_failure(size, failure, submitted_at),
                None => self.size_statuses[size].record_success(),
            }
        }
        if has_lost_worker {
            self.poll_soon();
        }
    }

    /// Returns a failure if a worker that has just joined is of no use to an action that waits for its size.
    fn check_suitability(
        &self,
        size: usize,
        connected: &ProvisionedWorker,
        requests: &[WorkerRequest],
    ) -> Option<Failure> {
        let forecasts = self.forecasts();
        let is_unmet = |request: &&WorkerRequest| {
            // The scheduler lowers a mere guess once it hears how much memory this size really has.
            let is_guess = request.min_memory <= connected.budget && connected.budget < request.capacity;
            !request.fits_connected_worker
                && !is_guess
                && plan::sizes_for(&self.config, request, &forecasts).next() == Some(size)
        };
        let needed = requests.iter().filter(is_unmet).map(|request| request.min_memory).max()?;
        let (job, budget, requested) = (&connected.job, connected.budget, self.config.sizes[size].capacity());
        Some(if needed > budget {
            Failure::permanent(format!(
                "Job {job} has {budget} for actions in place of {requested}, and one needs {needed}. Its log says why"
            ))
        } else {
            // A job on another node may be suitable.
            Failure::transient(format!("Job {job} lacks the facts or the time that a waiting action needs"))
        })
    }
}

impl Job {
    fn new(id: String, size: usize) -> Self {
        Self {
            id,
            size,
            state: JobState::Pending,
            reason: String::new(),
            worker: None,
            is_past_startup: false,
            submitted_at: Instant::now(),
            starting_since: None,
            surplus_since: None,
        }
    }
}
