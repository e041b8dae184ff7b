//! Submitting and cancelling a pool's jobs, and keeping the list of them true to Slurm's.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    path::PathBuf,
    time::Duration,
};

use headroom_support::{process::host_name, text};
use tokio::time::Instant;

use super::{Crew, Job};
use crate::{
    auth::Grant,
    execution::ExecutionError,
    slurm::{
        USER,
        commands::{self, Failure, Listed},
        logs,
        plan::State,
        script,
    },
};

/// squeue is run soon after any change, and then less and less often.
pub const FIRST_POLL: Duration = Duration::from_secs(1);
const MAX_POLL: Duration = Duration::from_secs(30);
/// A job that has run this long, or for `max-wait`, without its worker joining is cancelled.
const MAX_START: Duration = Duration::from_mins(20);

impl Crew {
    pub(super) fn poll_soon(&mut self) {
        self.poll_gap = FIRST_POLL;
        self.next_poll = self.next_poll.min(Instant::now() + FIRST_POLL);
    }

    /// What the names of this pool's jobs start with. The size, the server's mark and the token's id follow.
    fn prefix(&self) -> String {
        format!("headroom:{}:", self.config.pool)
    }

    /// It tells this server's jobs from those of another that the same Unix user runs.
    fn mark(&self) -> String {
        let host = if self.url.is_loopback() { host_name() } else { String::new() };
        hex::encode(&blake3::hash(format!("{host}{}", self.url).as_bytes()).as_bytes()[..3])
    }

    pub(super) async fn poll(&mut self) -> Result<(), ExecutionError> {
        let listed = commands::list().await;
        self.next_poll = Instant::now() + self.poll_gap;
        self.poll_gap = (2 * self.poll_gap).min(MAX_POLL);
        match listed {
            Ok(listed) => {
                (self.is_certain, self.blindness) = (true, None);
                self.reconcile(listed).await;
            }
            Err(failure) => {
                self.blindness = Some(failure.message.clone());
                if failure.is_lasting {
                    (0..self.config.sizes.len())
                        .for_each(|size| self.fail(size, failure.clone(), Instant::now()));
                }
            }
        }
        self.offer().await
    }

    /// Makes `jobs` and the tokens agree with what Slurm has.
    async fn reconcile(&mut self, mut listed: Vec<Listed>) {
        let pool = self.config.pool.to_string();
        let own = self
            .authenticator
            .tokens
            .list()
            .into_iter()
            .filter(|token| token.user == USER && token.pools.contains(&pool));
        let mut unused: HashSet<_> = own.map(|token| token.id).collect();
        let mut before: HashMap<_, _> = self.jobs.drain(..).map(|job| (job.id.clone(), job)).collect();
        let (prefix, own_mark, mut strays) = (self.prefix(), self.mark(), Vec::new());
        let patience = MAX_START.min(self.config.max_wait);
        listed.sort_by_key(|job| job.id.parse::<u64>().ok());
        for Listed { id, state, name, reason } in listed {
            let parts: Vec<_> =
                name.strip_prefix(&prefix).into_iter().flat_map(|rest| rest.split(':')).collect();
            let [size, mark, token] = parts[..] else { continue };
            let size = self.config.sizes.iter().position(|known| known.name == size);
            let size = match (size, mark == own_mark, unused.contains(token)) {
                (Some(size), true, true) => size,
                (_, false, false) => continue,
                // It has no valid token, looks for the server elsewhere, or is of a size that is gone.
                _ => {
                    strays.extend((state != "COMPLETING").then_some(id));
                    continue;
                }
            };
            unused.remove(token);
            let mut job = before.remove(&id).unwrap_or_else(|| Job::new(id, size));
            job.reason = text::one_line(&reason).chars().take(200).collect();
            job.state = match state.as_str() {
                _ if job.worker.is_some() => job.state,
                "PENDING" => State::Pending,
                "RUNNING" | "CONFIGURING" if !job.has_served => State::Starting,
                _ => State::Ending,
            };
            job.starting_since =
                (job.state == State::Starting).then(|| job.starting_since.unwrap_or_else(Instant::now));
            let is_stuck = job.starting_since.is_some_and(|since| since.elapsed() > patience);
            if is_stuck {
                let (id, wait) = (&job.id, humantime::format_duration(patience));
                let why = format!(
                    "Job {id} ran for {wait} and its worker did not join. A line of `setup` may hang"
                );
                self.fail(size, Failure::lasting(why), job.submitted);
                (job.state, job.has_served) = (State::Ending, true);
            }
            // A suspended job has lost its actions, and would keep its place for as long as it sleeps.
            if is_stuck || job.worker.is_none() && matches!(&*state, "SUSPENDED" | "STOPPED") {
                strays.push(job.id.clone());
            }
            self.jobs.push(job);
        }
        // The newest of each size speaks for the rest, which spares the controller.
        let failed = before.into_values().filter(|job| !job.has_served);
        let mut failed: Vec<_> = failed.collect();
        failed.sort_by_key(|job| (job.size, Reverse(job.submitted)));
        failed.dedup_by_key(|job| job.size);
        for job in failed {
            let failure = match commands::interruption(&job.id).await {
                Some(failure) => failure,
                None => logs::post_mortem(&self.config.log_dir, &job.id).await,
            };
            self.fail(job.size, failure, job.submitted);
        }
        // Another scheduler's jobs would look like strays.
        if strays.is_empty() && unused.is_empty() || !self.execution.is_still_leader().await {
            return;
        }
        if !strays.is_empty() {
            self.cancel(&strays, false).await;
        }
        if !unused.is_empty() {
            // What cannot be revoked now is found again.
            _ = self.authenticator.tokens.revoke(&Vec::from_iter(unused), "").await;
        }
    }

    pub(super) async fn cancel(&mut self, ids: &[String], only_if_pending: bool) {
        match commands::cancel(ids, only_if_pending).await {
            Ok(()) => tracing::info!("cancelled Slurm jobs that are not needed: {}", ids.join(", ")),
            Err(failure) => tracing::warn!("{}", failure.message),
        }
        self.poll_soon();
    }

    pub(super) async fn submit(&mut self, index: usize) -> Result<(), Failure> {
        let (config, size) = (&self.config, &self.config.sizes[index]);
        let program = config.program.clone().map_or_else(own_program, Ok)?;
        logs::prepare(config.log_dir.clone()).await?;
        let grant = Grant::parse(USER, &["worker".into()], &[], &[config.pool.to_string()]);
        let grant = grant.map_err(|error| Failure::lasting(error.0))?;
        let (token, secret) =
            self.authenticator.tokens.create(grant, None).await.map_err(|error| {
                Failure::passing(format!("The server cannot make a job's token: {error}"))
            })?;
        let name = format!("{}{}:{}:{}", self.prefix(), size.name, self.mark(), token.id);
        let access = &self.authenticator.config;
        let allows_plaintext = access.allows_plaintext || access.mode == crate::auth::Mode::Anyone;
        let script = script::script(config, &program, &self.url, &secret, allows_plaintext);
        let id = commands::submit(&script::arguments(config, size, &name), &script, &config.log_dir).await?;
        tracing::info!(
            "submitted Slurm job {id} for pool \"{}\", with {} and {} cores",
            config.pool,
            size.memory,
            size.cores
        );
        self.jobs.push(Job::new(id, index));
        Ok(())
    }
}

/// After an upgrade in place, Linux marks the old file's name, and the new file has the plain one.
fn own_program() -> Result<PathBuf, Failure> {
    let path = std::env::current_exe().map_err(|error| {
        Failure::lasting(format!("The server cannot find its own program: {error}. Set `program`"))
    })?;
    Ok(path
        .to_str()
        .and_then(|path| path.strip_suffix(" (deleted)"))
        .map_or_else(|| path.clone(), Into::into))
}
