//! Tracks the leases that a worker holds: those that wait for a slot, those that run, and those that have finished and
//! are not yet acknowledged.

use std::{
    collections::{HashMap, VecDeque},
    path::PathBuf,
    sync::Arc,
};

use headroom_proto::v1::{self, finished::Outcome};
use tokio::{sync::watch, task::JoinSet};
use tokio_util::sync::CancellationToken;

use super::drain::Drain;
use crate::{
    executor::{Executor, Slot},
    memory::Monitor,
};

/// The worker ignores a request to prefetch while it has this many under way.
const MAX_PREFETCHES: usize = 2;

enum State {
    Running(CancellationToken),
    Finished(Box<v1::Finished>),
}

pub struct Leases {
    pub drain: Drain,
    /// This says whether any action is running.
    pub is_busy: watch::Sender<bool>,
    executor: Arc<Executor>,
    held: HashMap<v1::LeaseId, State>,
    /// The files to which each lease that has a slot prints.
    logs: HashMap<v1::LeaseId, [PathBuf; 2]>,
    /// The leases that wait for a slot. The server counts a slot as free once it has cancelled its lease, so a few may
    /// have to wait.
    waiting: VecDeque<(v1::Lease, CancellationToken)>,
    free: Vec<Slot>,
    /// The slots beyond `--slots`, which have no helper until they are needed. One is used for each parked action.
    spare: Vec<Slot>,
    slot_count: usize,
    monitor: Arc<Monitor>,
    running: JoinSet<(Slot, v1::Finished)>,
    prefetches: JoinSet<()>,
}

impl Leases {
    pub fn new(executor: Executor, monitor: Arc<Monitor>, slots: Vec<Slot>, spare: Vec<Slot>) -> Self {
        Self {
            drain: Drain::default(),
            is_busy: watch::Sender::default(),
            executor: Arc::new(executor),
            held: HashMap::new(),
            logs: HashMap::new(),
            waiting: VecDeque::new(),
            slot_count: slots.len(),
            free: slots,
            spare,
            monitor,
            running: JoinSet::new(),
            prefetches: JoinSet::new(),
        }
    }

    pub fn ids(&self) -> Vec<v1::LeaseId> {
        self.held.keys().copied().collect()
    }

    pub fn unacknowledged(&self) -> Vec<v1::Finished> {
        let reports = self
            .held
            .values()
            .filter_map(|state| if let State::Finished(report) = state { Some(report) } else { None });
        reports.map(|report| v1::Finished::clone(report)).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// Starts or queues `lease`. If the server sent it before hearing of a drain, returns a report that hands it back
    /// instead.
    pub fn accept(&mut self, lease: v1::Lease) -> Option<v1::Finished> {
        if self.drain.has_begun() {
            let report = handed_back(lease.id);
            self.held.insert(lease.id.unwrap_or_default(), State::Finished(Box::new(report.clone())));
            return Some(report);
        }
        let cancel = CancellationToken::new();
        self.held.insert(lease.id.unwrap_or_default(), State::Running(cancel.clone()));
        self.waiting.push_back((lease, cancel));
        self.fill_slots();
        None
    }

    /// Starts downloading the inputs of a lease that is likely to come. A failure is left for that lease to meet.
    pub fn prefetch(&mut self, request: v1::Prefetch) {
        while self.prefetches.try_join_next().is_some() {}
        if self.prefetches.len() < MAX_PREFETCHES {
            let executor = self.executor.clone();
            self.prefetches.spawn(async move { _ = executor.prefetch(&request).await });
        }
    }

    /// Returns the short hashes of the largest files that leases will find in the cache.
    pub fn cached_inputs(&self) -> Vec<u64> {
        self.executor.inputs.large_files()
    }

    /// Forgets a lease that was cancelled or acknowledged, and stops it if it is running.
    pub fn drop_lease(&mut self, id: v1::LeaseId) {
        if let Some(State::Running(cancel)) = self.held.remove(&id) {
            cancel.cancel();
            self.waiting.retain(|(_, cancel)| !cancel.is_cancelled());
        }
    }

    /// Has a parked lease resumed.
    pub fn resume(&self, id: v1::LeaseId) {
        self.monitor.resume(id);
    }

    /// Returns the files to which lease `id` prints, for as long as it has its slot.
    pub fn logs(&self, id: v1::LeaseId) -> Option<[PathBuf; 2]> {
        self.logs.get(&id).cloned()
    }

    /// Waits for the next report, which is also kept until it is acknowledged. The future may be dropped at any time.
    /// An error means that a task has panicked, and its slot is lost.
    pub async fn next_report(&mut self) -> Result<v1::Finished, tokio::task::JoinError> {
        loop {
            let Some(ended) = self.running.join_next().await else { return std::future::pending().await };
            let (slot, mut report) = ended?;
            // Slurm and systemd signal every process of a job, and what that breaks is no action's fault.
            if self.drain.is_by_signal() && !has_succeeded(&report) {
                report = handed_back(report.lease);
            }
            self.logs.remove(&report.lease.unwrap_or_default());
            self.free.push(slot);
            self.fill_slots();
            if let Some(state) = self.held.get_mut(&report.lease.unwrap_or_default()) {
                *state = State::Finished(Box::new(report.clone()));
                return Ok(report);
            }
        }
    }

    /// Kills what is running, and ends the helpers.
    pub async fn stop(mut self) {
        self.prefetches.shutdown().await;
        for id in self.ids() {
            self.drop_lease(id);
        }
        while let Some(ended) = self.running.join_next().await {
            self.free.extend(ended.ok().map(|(slot, _)| slot));
        }
        futures::future::join_all(self.free.into_iter().map(Slot::stop)).await;
    }

    fn fill_slots(&mut self) {
        let parked =
            self.monitor.samples().borrow().leases.iter().filter(|run| run.parked_bytes.is_some()).count();
        while !self.waiting.is_empty()
            && self.running.len() < self.slot_count + parked
            && let Some(mut slot) = self.free.pop().or_else(|| self.spare.pop())
            && let Some((lease, cancel)) = self.waiting.pop_front()
        {
            self.logs.insert(lease.id.unwrap_or_default(), slot.logs());
            let executor = self.executor.clone();
            self.running.spawn(async move {
                let report = executor.execute(&mut slot, &lease, &cancel).await;
                (slot, report)
            });
        }
        let is_busy = !self.running.is_empty();
        self.is_busy.send_if_modified(|was_busy| std::mem::replace(was_busy, is_busy) != is_busy);
    }
}

fn has_succeeded(report: &v1::Finished) -> bool {
    matches!(&report.outcome, Some(Outcome::Completed(v1::Completed { result: Some(result), status: None, .. })) if result.exit_code == 0)
}

fn handed_back(lease: Option<v1::LeaseId>) -> v1::Finished {
    v1::Finished { lease, usage: None, outcome: Some(Outcome::HandedBack(v1::HandedBack {})) }
}
