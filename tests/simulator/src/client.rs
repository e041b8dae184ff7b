//! Bazel, as a farm sees it: it submits what is ready, and has only so many actions out at once.

use std::collections::BTreeSet;

use headroom_scheduler::JobId;

use crate::trace::{Action, Trace};

/// The manual's `--jobs`.
const JOBS: usize = 200;

pub struct Client<'a> {
    trace: &'a Trace,
    /// For each target: the targets that need it, and how many of its needs and actions are unfinished.
    dependents: Vec<Vec<usize>>,
    unmet: Vec<usize>,
    unfinished: Vec<usize>,
    /// Each is a target's place in the order, the target, and one of its actions.
    ready: BTreeSet<(usize, usize, usize)>,
    /// The target and the action of each job.
    submitted: Vec<(usize, &'a Action)>,
    outstanding: usize,
}

impl<'a> Client<'a> {
    pub fn new(trace: &'a Trace) -> Self {
        let mut client = Self {
            trace,
            dependents: vec![Vec::new(); trace.targets.len()],
            unmet: trace.targets.iter().map(|target| target.needs.len()).collect(),
            unfinished: trace.targets.iter().map(|target| target.actions.len()).collect(),
            ready: BTreeSet::new(),
            submitted: Vec::new(),
            outstanding: 0,
        };
        for (index, target) in trace.targets.iter().enumerate() {
            for &need in &target.needs {
                client.dependents[need].push(index);
            }
            client.release_if_ready(index);
        }
        client
    }

    pub fn submit(&mut self) -> Option<(JobId, &'a Action)> {
        if self.outstanding == JOBS {
            return None;
        }
        let (_, target, unit) = self.ready.pop_first()?;
        let (job, action) = (JobId(self.submitted.len() as u64), &self.trace.targets[target].actions[unit]);
        self.submitted.push((target, action));
        self.outstanding += 1;
        Some((job, action))
    }

    pub fn action(&self, job: JobId) -> &'a Action {
        self.submitted[index(job)].1
    }

    /// The build goes on after a failure too, which is counted elsewhere.
    pub fn ended(&mut self, job: JobId) {
        let target = self.submitted[index(job)].0;
        self.outstanding -= 1;
        self.unfinished[target] -= 1;
        if self.unfinished[target] == 0 {
            for dependent in std::mem::take(&mut self.dependents[target]) {
                self.unmet[dependent] -= 1;
                self.release_if_ready(dependent);
            }
        }
    }

    pub fn is_done(&self) -> bool {
        self.outstanding == 0 && self.ready.is_empty()
    }

    fn release_if_ready(&mut self, target: usize) {
        if self.unmet[target] == 0 {
            self.ready
                .extend((0..self.unfinished[target]).map(|unit| (self.trace.order[target], target, unit)));
        }
    }
}

fn index(job: JobId) -> usize {
    job.0.try_into().unwrap_or(usize::MAX)
}
