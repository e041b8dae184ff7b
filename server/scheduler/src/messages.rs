//! This module words the reasons of `reasons.rs` for users. No other module of the crate builds sentences.

use std::{
    collections::BTreeSet,
    fmt::{self, Display, Formatter, Write},
    time::Duration,
};

use headroom_proto::{
    PoolName,
    platform::{Constraints, MOUNTS_FACT, Requirements},
    quoted, suggestion, v1, wire,
};
use headroom_support::text;
use humantime::format_duration;

use crate::{
    reasons::{
        AdmissionError, CommandError, EstimateBasis, FailureReason, LossCause, LossReport, PoolSummary,
        RequeueReason, ResolveError, WaitReason, WaitReport,
    },
    resources::Devices,
};

/// The length after which a message describes no more pools. The message must fit in a gRPC trailer, which is small.
const MAX_POOL_LIST_BYTES: usize = 3000;
/// The number of pools that the message about an unknown pool names.
const MAX_POOL_NAMES: usize = 32;

/// The text completes the sentence "The run ...".
impl Display for RequeueReason {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutOfMemory { worker, peak } => write!(f, "on {worker} was stopped for memory at {peak}"),
            Self::OutOfMemoryAlone { worker, peak, budget } => write!(
                f,
                "on {worker} was stopped for memory at {peak}, alone, and needs a worker with more than {budget} \
                 to give"
            ),
            Self::MovedToLargerWorker { worker, peak } => {
                write!(f, "on {worker} was moved to a larger worker at {peak}")
            }
            Self::MovedWhileParked { worker, peak } => {
                write!(
                    f,
                    "on {worker} was parked at {peak}, and was given up since another worker has room now"
                )
            }
            Self::ParkingFailed { worker, peak, report } => {
                write!(f, "on {worker} was stopped for memory at {peak}, and could not be kept: {report}")
            }
            Self::Lost { worker, cause } => write!(f, "on {worker} was lost: {cause}"),
            Self::HandedBack { worker } => write!(f, "on {worker} was handed back when that worker stopped"),
            Self::WorkerAbsentAfterRestart => {
                f.write_str("was lost: its worker did not return after the server restarted")
            }
        }
    }
}

impl Display for LossReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let how =
            if self.was_connected { "was silent for" } else { "disconnected, and did not return within" };
        write!(f, "It {how} {}s. ", self.timeout.as_secs())?;
        match (self.requeued, self.failed) {
            (0, 0) => f.write_str("It had no actions."),
            (requeued, 0) => write!(f, "Of its actions, {requeued} went back to the queue."),
            (requeued, failed) => {
                write!(f, "Of its actions, {requeued} went back to the queue, and {failed} failed.")
            }
        }
    }
}

impl Display for LossCause {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reported(report) => f.write_str(report),
            Self::WorkerRestarted => f.write_str("the worker was restarted"),
            Self::WorkerTimedOut(timeout) => {
                write!(f, "the worker was silent for {}", format_duration(*timeout))
            }
            Self::LeaseNotDelivered => f.write_str("the connection broke before the worker received it"),
        }
    }
}

/// Returns the message for the client of the failed job `label`: what happened, with the figures, and what to do.
pub fn failure_message(label: &str, pool: &PoolName, reason: FailureReason) -> String {
    match reason {
        FailureReason::TooLargeForPool { worker, peak, max_capacity } => format!(
            "{label} needs more memory than pool \"{pool}\" has: it reached {peak} alone on {worker} \
             ({max_capacity}, the pool's largest). {}",
            memory_advice(label)
        ),
        FailureReason::TooManyEvictions { evictions, worker, peak, max_capacity } => format!(
            "{label} was stopped for memory {evictions} times, even with a worker to itself, last at {peak} on \
             {worker} (the largest in pool \"{pool}\" has {max_capacity}). Look for other programs that take memory \
             there."
        ),
        FailureReason::TooManyLostRuns { lost_runs, worker, cause } => format!(
            "{label} was lost {lost_runs} times in pool \"{pool}\", last on {worker}: {cause}. \
             Look at that worker's log, and check whether this action brings workers down."
        ),
        FailureReason::FilledDisk { times, worker, report } => format!(
            "{label} needs more disk than pool \"{pool}\" has: it filled one {times} times, last on {worker}, where \
             {report}. Have it write less, or give the workers a larger --work-dir."
        ),
        FailureReason::AllDisksFull { worker, report } => format!(
            "{label} found the disk full on every worker of pool \"{pool}\" that could run it, last on {worker}, \
             where {report}. Free some space there, or give the workers another --work-dir."
        ),
        FailureReason::ExceedsSlurmTimeLimit { time_needed } => format!(
            "{label} needs {}, to judge by an earlier run, and no job of pool \"{pool}\" lasts that long. Raise \
             `time` under [pools.{pool}.slurm] in the server's config. If it has become quicker, run \
             `headroom history forget`.",
            rounded(time_needed)
        ),
        FailureReason::ProvisioningTimedOut { waited, slurm } => format!(
            "{label} waited {} for Slurm to start a worker in pool \"{pool}\". {} \
             To wait longer, raise `max-wait` under [pools.{pool}.slurm] in the server's config.",
            format_duration(waited),
            slurm_progress(slurm.as_ref())
        ),
        FailureReason::ProvisioningFailed { slurm } => format!(
            "{label} has no worker in pool \"{pool}\". {} Check [pools.{pool}.slurm] in the server's config.",
            slurm_progress(slurm.as_ref())
        ),
        FailureReason::NoWorker { waited, constraints, known_facts } => format!(
            "{label} waited {} for a worker{} in pool \"{pool}\", and none came. \
             Start one with `headroom worker --server URL --pool {pool}`.{}",
            format_duration(waited),
            with_constraints(&constraints),
            suggest_fact_names(&constraints, &known_facts)
        ),
        FailureReason::NoWorkerWithEnoughTime { waited, time_needed } => format!(
            "{label} needs {}, to judge by an earlier run, and for {} no worker in pool \"{pool}\" that could run it \
             has had that long left. Start one with a longer --time-limit or Slurm job.",
            rounded(time_needed),
            format_duration(waited)
        ),
        FailureReason::NoLargerWorker { waited, worker, peak, max_budget, max_capacity } => format!(
            "{label} needs more memory than pool \"{pool}\" has free: it reached {peak} alone on {worker}, and for \
             {} no worker has had more than {max_budget} to give ({max_capacity} is the pool's largest). \
             Bring that worker back, or stop other programs that use its memory. Or: {}",
            format_duration(waited),
            memory_advice(label)
        ),
        FailureReason::DeclaredMemoryUnavailable { waited, declared, max_budget } => format!(
            "{label} declares {declared} of memory, and for {} no worker in pool \"{pool}\" has had more than \
             {max_budget} to give. Add a larger worker, or lower the action's `memory` property.",
            format_duration(waited)
        ),
    }
}

/// Returns what the user can do about the action `label`, which is too large for its pool.
fn memory_advice(label: &str) -> &'static str {
    let is_compile =
        label.rsplit_once('.').is_some_and(|(_, suffix)| ["c", "cc", "cpp", "cxx", "cu"].contains(&suffix));
    if is_compile {
        "Add a larger worker, or compile it without -g."
    } else {
        "Add a larger worker, or split the action."
    }
}

impl Display for WaitReport<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let pool = self.pool;
        let deadline = format!("Unless that changes, it fails in {}.", rounded(self.fails_in));
        f.write_str("It waits for ")?;
        match self.reason {
            // The job's place in the queue is left out, since it does not matter while there is no worker.
            WaitReason::NoWorker { constraints } => {
                return write!(
                    f,
                    "a worker: none{} is connected in pool \"{pool}\". {deadline} \
                     Start one with `headroom worker --server URL --pool {pool}`.",
                    with_constraints(constraints)
                );
            }
            WaitReason::Provisioning { memory, slurm } => write!(
                f,
                "a worker: Slurm is to start one with {memory} for it in pool \"{pool}\". {}",
                slurm_progress(slurm)
            ),
            WaitReason::NoWorkerWithEnoughTime { time_needed } => write!(
                f,
                "a worker: it needs {}, and none in pool \"{pool}\" that could run it has that long left. {deadline}",
                rounded(time_needed)
            ),
            WaitReason::NoActiveWorker => {
                write!(f, "a worker: all in pool \"{pool}\" that could run it are draining or quarantined.")
            }
            WaitReason::ExceedsMaxBudget { min_memory, max_budget } => write!(
                f,
                "memory: it needs over {min_memory}, and no worker in pool \"{pool}\" has more than {max_budget} to \
                 give. {deadline}"
            ),
            WaitReason::DevicesBusy(Devices { gpus, tpu_chips }) => {
                let wanted = if gpus > 0 {
                    text::counted(gpus.into(), "GPU")
                } else {
                    text::counted(tpu_chips.into(), "TPU chip")
                };
                write!(f, "devices: it needs {wanted}, and no worker in pool \"{pool}\" has that many free.")
            }
            WaitReason::SlotsBusy(slots) => write!(
                f,
                "cores: it needs {}, and no worker in pool \"{pool}\" that could run it has that many free.",
                text::counted(slots.into(), "slot")
            ),
            WaitReason::LargeWorkersBusy { min_budget, worker, budget } => write!(
                f,
                "memory: it needs a worker with {min_budget} or more, and those are busy. {worker} has a free slot, \
                 but only {budget}."
            ),
            WaitReason::NoEmptyWorker => f.write_str(
                "memory: after being stopped for that, it must have a worker to itself, and none is empty.",
            ),
            WaitReason::NotEnoughMemory { needed, worker, available, budget } => write!(
                f,
                "memory: it is expected to need {needed}. Of the workers with a free slot, {worker} has most left: \
                 {available} of {budget}."
            ),
            WaitReason::WorkerReserved { worker } => write!(
                f,
                "its turn: it would fit on {worker}, but that is being kept for a larger action that is ahead of it."
            ),
        }?;
        let actions = |count: usize| text::counted(count as u64, "action");
        if self.own_jobs_ahead > 0 {
            write!(f, " Ahead of it in the queue: {}.", actions(self.own_jobs_ahead))?;
        }
        if self.other_users_jobs > 0 {
            write!(f, " It takes turns with {} of other users.", actions(self.other_users_jobs))?;
        }
        Ok(())
    }
}

/// The text completes a sentence that begins with the action's name.
impl Display for ResolveError<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::DeclaredMemoryTooLarge { declared, pool, max_capacity } => write!(
                f,
                "declares {declared} of memory, but the largest worker in pool \"{pool}\" has {max_capacity}. \
                 Add a larger worker, or lower the action's `memory` property."
            ),
            Self::NoMatch { wanted, pools, known_facts } => {
                f.write_str(&no_matching_pool(wanted, pools, known_facts))
            }
            Self::Ambiguous { wanted, pools } => write!(
                f,
                "asks for {wanted}, which several pools have: {}. Choose one with the exec property Pool.",
                pools.iter().map(|pool| pool.as_str()).collect::<Vec<_>>().join(", ")
            ),
            Self::StaleFingerprint { pool } => write!(
                f,
                "is set up for pool \"{pool}\" as it was before its compiler or system changed. \
                 Run `headroom init` again, with the same flags."
            ),
        }
    }
}

/// Says that no pool matches `wanted`, and lists what each pool has instead.
fn no_matching_pool(wanted: &Requirements, pools: &[PoolSummary], known_facts: &BTreeSet<String>) -> String {
    let mut message = format!("asks for {wanted}, which no pool has.");
    if let Some(name) = wanted.pool.as_ref().filter(|name| pools.iter().all(|pool| pool.name != *name)) {
        message += &suggestion(name.as_str(), pools.iter().map(|pool| pool.name.as_str()));
    }
    message += &suggest_fact_names(&wanted.constraints, known_facts);
    let fact_names: BTreeSet<_> = wanted.constraints.iter().map(|(name, _)| name).chain(["arch"]).collect();
    for pool in pools {
        if message.len() > MAX_POOL_LIST_BYTES {
            message += "\n  and more, which `headroom pool` lists";
            break;
        }
        let mut offered: Vec<_> = if pool.facts.iter().all(|facts| facts.as_map().is_empty()) {
            vec!["had no worker yet".into()]
        } else {
            fact_names.iter().map(|name| fact_values(pool, name)).collect()
        };
        offered.extend(pool.images.iter().map(|image| format!("container-image={}", image.glob())));
        _ = write!(message, "\n  pool \"{}\" has {:.600}", pool.name, offered.join(", "));
    }
    message += "\nChange the action's exec properties, or start a worker that has them (see --pool, --env and --fact).";
    if wanted.constraints.iter().any(|pair| pair == MOUNTS_FACT) {
        message += " Container images and input mounts need a worker whose sandbox is namespaces, bwrap or apptainer.";
    }
    message
}

/// Lists the values that the fact `name` has in `pool`, as in `gpus=1 or 2` or `no gpus`.
fn fact_values(pool: &PoolSummary, name: &str) -> String {
    let values: BTreeSet<_> = pool.facts.iter().filter_map(|facts| facts.get(name)).collect();
    if values.is_empty() {
        format!("no {name}")
    } else {
        format!("{name}={}", Vec::from_iter(values).join(" or "))
    }
}

impl Display for AdmissionError<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooManyPools { max } => write!(
                f,
                "the farm has {max} pools, and can have no more. Join one with --pool, or drop one with \
                 `headroom pool forget`"
            ),
            Self::MissingDeclaredFact { worker, pool, name, value, actual } => write!(
                f,
                "the server's config gives pool \"{pool}\" {name}={value}, but worker {worker} has {}. \
                 Join another pool with --pool, or correct the config. `headroom doctor` shows what this host has",
                actual.map_or_else(|| format!("no fact {name:?}"), |actual| format!("{name}={actual}"))
            ),
            Self::FingerprintMismatch { worker, pool, fingerprint, differences } => write!(
                f,
                "worker {worker} differs from pool \"{pool}\": {}. Join another pool with --pool. Or, if the whole \
                 pool has changed, run `headroom pool accept {pool} {fingerprint}`, which retires its cached results \
                 and its other workers",
                differences.join("; ")
            ),
        }
    }
}

impl Display for CommandError {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnknownPool { pool, known } => {
                let names = || known.iter().map(PoolName::as_str);
                let hint = suggestion(pool.as_str(), names());
                let listed: Vec<_> = names().take(MAX_POOL_NAMES).collect();
                write!(f, "there is no pool \"{pool}\".{hint} The farm has: {}", listed.join(", "))
            }
            Self::NoRefusedWorker { pool, fingerprint } => write!(
                f,
                "pool \"{pool}\" has refused no worker{} since the server started. Start the new worker, and run the \
                 command that it prints",
                fingerprint
                    .as_ref()
                    .map(|named| format!(" with fingerprint {}", quoted(named)))
                    .unwrap_or_default()
            ),
            Self::SeveralRefusedWorkers { pool } => write!(
                f,
                "pool \"{pool}\" has refused several kinds of worker. Name one's fingerprint, which \
                 `headroom pool show {pool}` lists"
            ),
            Self::PoolHasWorkers { pool } => write!(f, "pool \"{pool}\" has workers. Stop them first"),
            Self::UnknownWorker { name, known } => {
                let hint = suggestion(name, known.iter().map(String::as_str));
                write!(f, "there is no worker {}.{hint} `headroom status` lists them", quoted(name))
            }
            Self::NoWorkers => f.write_str("that pool has no workers. `headroom status` lists them"),
        }
    }
}

/// Returns the phrase that says where the memory of an estimate comes from.
pub fn estimate_basis(basis: EstimateBasis) -> &'static str {
    match basis {
        EstimateBasis::LastPeak => "its last peak, plus 2%",
        EstimateBasis::LastPeakWithOtherFlags => "its last peak with other flags, plus 2%",
        EstimateBasis::ConfigRule => "a rule in the server's config",
        EstimateBasis::SameSource => "the peak of the same source for another output, plus 2%",
        EstimateBasis::OtherInstance => "the same output's peak in another instance, plus 2%",
        EstimateBasis::TargetPercentile => "the 90th percentile of its target's actions",
        EstimateBasis::ToolPercentile => "the 90th percentile of its tool's actions",
        EstimateBasis::Builtin => "Headroom's built-in guess for this file of XLA",
        EstimateBasis::Default => "the default, since nothing like it has run",
        EstimateBasis::UnfinishedRun => "what an unfinished run reached, plus 10%",
        EstimateBasis::Minimum => "the least that any action is given",
    }
}

/// Returns a phrase such as " with arch=ppc64le", or an empty string if there are no constraints.
fn with_constraints(constraints: &Constraints) -> String {
    let facts: Vec<_> = constraints.iter().map(|(name, value)| format!(" {name}={value}")).collect();
    if facts.is_empty() { String::new() } else { format!(" with{}", facts.join(",")) }
}

/// Returns a "Did you mean ...?" for each of `constraints` whose name looks like a misspelling of one of `known`.
fn suggest_fact_names(constraints: &Constraints, known: &BTreeSet<String>) -> String {
    let unknown = constraints.iter().filter(|(name, _)| !known.contains(*name));
    unknown.map(|(name, _)| suggestion(name, known.iter().map(String::as_str))).collect()
}

/// Describes a pool's Slurm jobs. `status` is `None` until the autoscaler first reports.
fn slurm_progress(status: Option<&v1::SlurmStatus>) -> String {
    text::slurm_progress(status.unwrap_or(&v1::SlurmStatus::default()))
}

/// Formats a measured time to two or three figures.
fn rounded(duration: Duration) -> String {
    text::duration(wire::millis(duration))
}
