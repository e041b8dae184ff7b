//! This module simulates Bazel as a farm sees it: Bazel submits the actions that are ready, up to a limit.

use std::collections::BTreeSet;

use headroom_scheduler::{JobId, estimator::FileId};

use crate::trace::{Action, Trace};

/// The value of Bazel's `--jobs` that the manual recommends.
const MAX_OUTSTANDING_ACTIONS: usize = 200;

pub struct Client<'a> {
    trace: &'a Trace,
    /// The targets that depend on each target. This field and the next two are indexed by target.
    dependents: Vec<Vec<usize>>,
    unfinished_dependencies: Vec<usize>,
    unfinished_actions: Vec<usize>,
    /// The actions that can be submitted, each as its target's position in the order, its target and its own index.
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
            unfinished_dependencies: trace.targets.iter().map(|target| target.dependencies.len()).collect(),
            unfinished_actions: trace.targets.iter().map(|target| target.actions.len()).collect(),
            ready: BTreeSet::new(),
            submitted: Vec::new(),
            outstanding: 0,
        };
        for (index, target) in trace.targets.iter().enumerate() {
            for &dependency in &target.dependencies {
                client.dependents[dependency].push(index);
            }
            client.release_if_ready(index);
        }
        client
    }

    /// Returns the next action to submit, or `None` if none is ready or too many are outstanding.
    pub fn submit(&mut self) -> Option<(JobId, &'a Action)> {
        if self.outstanding == MAX_OUTSTANDING_ACTIONS {
            return None;
        }
        let (_, target, action_index) = self.ready.pop_first()?;
        let (job, action) =
            (JobId(self.submitted.len() as u64), &self.trace.targets[target].actions[action_index]);
        self.submitted.push((target, action));
        self.outstanding += 1;
        Some((job, action))
    }

    pub fn action(&self, job: JobId) -> &'a Action {
        self.submitted[index(job)].1
    }

    /// Returns the outputs that `job` needs, and its own output.
    pub fn files(&self, job: JobId) -> (Vec<FileId>, FileId) {
        let (target, action) = self.submitted[index(job)];
        let output = |action: &Action| FileId(action.signature.flags);
        let dependencies = self.trace.targets[target].dependencies.iter();
        (
            dependencies.flat_map(|&target| &self.trace.targets[target].actions).map(output).collect(),
            output(action),
        )
    }

    /// Records that `job` has ended. The build goes on even after a failure, which the simulation counts.
    pub fn record_end(&mut self, job: JobId) {
        let target = self.submitted[index(job)].0;
        self.outstanding -= 1;
        self.unfinished_actions[target] -= 1;
        if self.unfinished_actions[target] == 0 {
            for dependent in std::mem::take(&mut self.dependents[target]) {
                self.unfinished_dependencies[dependent] -= 1;
                self.release_if_ready(dependent);
            }
        }
    }

    pub fn is_done(&self) -> bool {
        self.outstanding == 0 && self.ready.is_empty()
    }

    fn release_if_ready(&mut self, target: usize) {
        if self.unfinished_dependencies[target] == 0 {
            self.ready.extend(
                (0..self.unfinished_actions[target])
                    .map(|action_index| (self.trace.order[target], target, action_index)),
            );
        }
    }
}

fn index(job: JobId) -> usize {
    job.0.try_into().unwrap_or(usize::MAX)
}
