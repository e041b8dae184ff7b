//! Submits and cancels a pool's jobs, and keeps the autoscaler's list of them in step with Slurm's.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    path::PathBuf,
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use headroom_support::{process::host_name, text};
use tokio::time::Instant;

use super::{Autoscaler, Job};
use crate::{
    auth::{Grant, Mode},
    execution::ExecutionError,
    slurm::{
        USER,
        commands::{self, ListedJob},
        config::MemoryRequest,
        failure::Failure,
        logs,
        plan::JobState,
        script, trial,
    },
};

const MIN_POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(30);
/// The autoscaler runs squeue soon after any change, and then less and less often.
pub const POLL_INTERVALS: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(MIN_POLL_INTERVAL)
    .with_max_delay(MAX_POLL_INTERVAL)
    .without_max_times();
/// A job is cancelled if it has run for this long, or for `max-wait`, and its worker has not joined.
const MAX_STARTUP_TIME: Duration = Duration::from_mins(20);

impl Autoscaler {
    pub(super) fn poll_soon(&mut self) {
        self.poll_intervals = POLL_INTERVALS.build();
        self.next_poll = self.next_poll.min(Instant::now() + MIN_POLL_INTERVAL);
    }

    /// Returns what the names of this pool's jobs start with. The size, the server's tag and the token's id follow.
    fn name_prefix(&self) -> String {
        format!("headroom:{}:", self.config.pool)
    }

    /// Returns a short hash that tells this server's jobs from those of another server that the same Unix user runs.
    fn server_tag(&self) -> String {
        let host = if self.url.is_loopback() { host_name() } else { String::new() };
        hex::encode(&blake3::hash(format!("{host}{}", self.url).as_bytes()).as_bytes()[..3])
    }

    /// Runs squeue, and updates the jobs and the scheduler's offer from its answer.
    pub(super) async fn poll(&mut self) -> Result<(), ExecutionError> {
        let listed = commands::list().await;
        self.next_poll = Instant::now() + self.poll_intervals.next().unwrap_or(MAX_POLL_INTERVAL);
        match listed {
            Ok(listed) => {
                (self.is_job_list_complete, self.squeue_error) = (true, None);
                self.reconcile(listed).await;
            }
            Err(failure) => {
                self.squeue_error = Some(failure.message.clone());
                if failure.is_permanent {
                    (0..self.config.sizes.len())
                        .for_each(|size| self.record_failure(size, failure.clone(), Instant::now()));
                }
            }
        }
        self.offer().await
    }

    /// Makes `jobs` and the tokens agree with what Slurm lists, and cancels the jobs that can be of no use.
    async fn reconcile(&mut self, mut listed: Vec<ListedJob>) {
        let pool = self.config.pool.to_string();
        let pool_tokens = self
            .authenticator
            .tokens
            .list()
            .into_iter()
            .filter(|token| token.user == USER && token.pools.contains(&pool));
        let mut unused_tokens: HashSet<_> = pool_tokens.map(|token| token.id).collect();
        let mut previous: HashMap<_, _> = self.jobs.drain(..).map(|job| (job.id.clone(), job)).collect();
        let (name_prefix, own_tag, mut orphans) = (self.name_prefix(), self.server_tag(), Vec::new());
        let startup_timeout = MAX_STARTUP_TIME.min(self.config.max_wait);
        listed.sort_by_key(|job| job.id.parse::<u64>().ok());
        for ListedJob { id, state, name, reason } in listed {
            let parts: Vec<_> =
                name.strip_prefix(&name_prefix).into_iter().flat_map(|rest| rest.split(':')).collect();
            let [size, server_tag, token] = parts[..] else { continue };
            let size = self.config.sizes.iter().position(|known| known.name == size);
            let size = match (size, server_tag == own_tag, unused_tokens.contains(token)) {
                (Some(size), true, true) => size,
                (_, false, false) => continue,
                // The job has no valid token, looks for the server elsewhere, or has a size that has left the config.
                _ => {
                    orphans.extend((state != "COMPLETING").then_some(id));
                    continue;
                }
            };
            unused_tokens.remove(token);
            let mut job = previous.remove(&id).unwrap_or_else(|| Job::new(id, size));
            job.reason = text::one_line(&reason).chars().take(200).collect();
            job.state = match state.as_str() {
                _ if job.worker.is_some() => job.state,
                "PENDING" => JobState::Pending,
                "RUNNING" | "CONFIGURING" if !job.is_past_startup => JobState::Starting,
                _ => JobState::Ending,
            };
            job.starting_since =
                (job.state == JobState::Starting).then(|| job.starting_since.unwrap_or_else(Instant::now));
            let is_stuck = job.starting_since.is_some_and(|since| since.elapsed() > startup_timeout);
            if is_stuck {
                let (id, wait) = (&job.id, humantime::format_duration(startup_timeout));
                let why = format!(
                    "Job {id} ran for {wait} and its worker did not join. A line of `setup` may hang"
                );
                self.record_failure(size, Failure::permanent(why), job.submitted_at);
                (job.state, job.is_past_startup) = (JobState::Ending, true);
            }
            // A suspended job has lost its actions, and would count against `max-jobs` until it is resumed.
            if is_stuck || job.worker.is_none() && matches!(&*state, "SUSPENDED" | "STOPPED") {
                orphans.push(job.id.clone());
            }
            self.jobs.push(job);
        }
        // Only the newest failed job of each size is looked into, which keeps the load on Slurm's controller low.
        let failed = previous.into_values().filter(|job| !job.is_past_startup);
        let mut failed: Vec<_> = failed.collect();
        failed.sort_by_key(|job| (job.size, Reverse(job.submitted_at)));
        failed.dedup_by_key(|job| job.size);
        for job in failed {
            let failure = match commands::interruption(&job.id).await {
                Some(failure) => failure,
                None => logs::diagnose_early_exit(&self.config.log_dir, &job.id).await,
            };
            self.record_failure(job.size, failure, job.submitted_at);
        }
        // Only the leader may clean up, since a newer leader's jobs would look like orphans.
        if orphans.is_empty() && unused_tokens.is_empty() || !self.execution.is_still_leader().await {
            return;
        }
        if !orphans.is_empty() {
            self.cancel(&orphans, false).await;
        }
        if !unused_tokens.is_empty() {
            // A token that cannot be revoked now is found again at the next poll.
            _ = self.authenticator.tokens.revoke(&Vec::from_iter(unused_tokens), "").await;
        }
    }

    pub(super) async fn cancel(&mut self, ids: &[String], only_if_pending: bool) {
        match commands::cancel(ids, only_if_pending).await {
            Ok(()) => tracing::info!("cancelled Slurm jobs that are not needed: {}", ids.join(", ")),
            Err(failure) => tracing::warn!("{}", failure.message),
        }
        self.poll_soon();
    }

    /// Returns the way in which jobs of the size at `index` ask for memory. The site is asked until it has accepted one.
    pub(super) async fn memory_request(&mut self, index: usize) -> MemoryRequest {
        let earlier = self.trials[index].as_ref();
        if let Some(accepted) = earlier.filter(|trial| trial.refusal.is_none()) {
            return accepted.request;
        }
        let (pool, size) = (&self.config.pool, &self.config.sizes[index]);
        let mut trial = trial::try_size(&self.config, size).await;
        let (name, request) = (&size.name, trial.request);
        if let Some(Failure { message, .. }) = &mut trial.refusal {
            *message = format!("A trial of a job of size \"{name}\" failed: {message}");
            if earlier.is_none() {
                tracing::warn!("pool \"{pool}\": {message}");
            }
        } else {
            tracing::info!(
                "pool \"{pool}\": Slurm accepts jobs of size \"{name}\", with memory-request = \"{request}\""
            );
        }
        self.trials[index] = Some(trial);
        request
    }

    /// Makes a token, and submits a job of the size at `index` in the config.
    pub(super) async fn submit(&mut self, index: usize) -> Result<(), Failure> {
        let request = self.memory_request(index).await;
        let (config, size) = (&self.config, &self.config.sizes[index]);
        let program = config.program.clone().map_or_else(own_program, Ok)?;
        logs::prepare(config.log_dir.clone()).await?;
        let grant = Grant::parse(USER, &["worker".into()], &[], &[config.pool.to_string()]);
        let grant = grant.map_err(|error| Failure::permanent(error.0))?;
        let (token, secret) =
            self.authenticator.tokens.create(grant.describe(), None, None).await.map_err(|error| {
                Failure::transient(format!("The server cannot make a job's token: {error}"))
            })?;
        let name = format!("{}{}:{}:{}", self.name_prefix(), size.name, self.server_tag(), token.id);
        let access = &self.authenticator.config;
        let allows_plaintext = access.allows_plaintext || access.mode == Mode::Anyone;
        let script = script::script(config, &program, &self.url, &secret, allows_plaintext);
        let arguments = script::arguments(config, size, request, &name);
        let id = commands::submit(&arguments, &script, &config.log_dir).await?;
        tracing::info!(
            "submitted Slurm job {id} for pool \"{}\", with {} and {} cores",
            config.pool,
            size.memory,
            size.cores
        );
        self.jobs.push(Job::new(id, index));
        self.trials[index] = Some(trial::Trial { request, refusal: None });
        Ok(())
    }
}

/// Returns the path of the server's executable. After an upgrade in place, Linux adds " (deleted)" to that path, and
/// the new file is at the path without it.
fn own_program() -> Result<PathBuf, Failure> {
    let path = std::env::current_exe().map_err(|error| {
        Failure::permanent(format!("The server cannot find its own program: {error}. Set `program`"))
    })?;
    Ok(path
        .to_str()
        .and_then(|path| path.strip_suffix(" (deleted)"))
        .map_or_else(|| path.clone(), Into::into))
}
