//! This module tracks the memory that the jobs of each target have used, to improve the guesses for its other jobs.

use std::collections::{HashMap, VecDeque};

use headroom_proto::ByteSize;

use super::job::Job;
use crate::{estimator::lower_median, ids::GroupId, spec::Estimate};

const MAX_RECENT_PEAKS: usize = 8;

/// The memory usage that has been seen in each group. A group is kept for as long as it has jobs.
///
/// The methods take an optional id, and do nothing for a job that is in no group.
#[derive(Default)]
pub struct Groups(HashMap<GroupId, Group>);

#[derive(Default)]
struct Group {
    jobs: usize,
    /// The highest peak of any run, finished or not.
    peak: ByteSize,
    finished_jobs: u64,
    finished_peaks_sum: ByteSize,
    /// The peaks of the latest jobs that have finished.
    recent_peaks: VecDeque<ByteSize>,
}

impl Groups {
    pub fn add_job(&mut self, id: Option<GroupId>) {
        if let Some(id) = id {
            self.0.entry(id).or_default().jobs += 1;
        }
    }

    pub fn remove_job(&mut self, id: Option<GroupId>) {
        if let Some(id) = id
            && let Some(group) = self.0.get_mut(&id)
        {
            group.jobs -= 1;
            if group.jobs == 0 {
                self.0.remove(&id);
            }
        }
    }

    pub fn record_peak(&mut self, id: Option<GroupId>, peak: ByteSize) {
        if let Some(group) = id.and_then(|id| self.0.get_mut(&id)) {
            group.peak = group.peak.max(peak);
        }
    }

    pub fn record_finished(&mut self, id: Option<GroupId>, peak: ByteSize) {
        self.record_peak(id, peak);
        if let Some(group) = id.and_then(|id| self.0.get_mut(&id)) {
            group.finished_jobs += 1;
            group.finished_peaks_sum = group.finished_peaks_sum + peak;
            group.recent_peaks.truncate(MAX_RECENT_PEAKS - 1);
            group.recent_peaks.push_front(peak);
        }
    }

    /// Returns the memory to reserve for `job` now. A job with no history gets at least the mean peak of the finished
    /// jobs in its group, because a target's files tend to be submitted together, before any of them is in the history.
    pub fn expected_memory(&self, job: &Job) -> ByteSize {
        let group =
            job.spec.group.filter(|_| job.spec.estimate.duration.is_none()).and_then(|id| self.0.get(&id));
        let mean = group.and_then(|group| group.finished_peaks_sum.0.checked_div(group.finished_jobs));
        job.memory.max(ByteSize(mean.unwrap_or(0)))
    }

    /// Returns the memory to reserve for `job` if it can be parked. A job with no history gets the median of its own
    /// bold guess and the latest peaks of its group, so one heavy sibling does not hold the others back.
    pub fn bold_memory(&self, job: &Job) -> ByteSize {
        let Estimate { memory, bold_memory, duration, .. } = job.spec.estimate;
        let group = job.spec.group.filter(|_| duration.is_none()).and_then(|id| self.0.get(&id));
        let recent = group.into_iter().flat_map(|group| group.recent_peaks.iter().copied());
        let median = lower_median(recent.chain([bold_memory]));
        // A guess that is not below the estimate comes from a rule or from the file itself, which siblings cannot refute.
        if bold_memory < memory { median } else { median.max(bold_memory) }
    }

    /// Returns the highest peak of any run in the group.
    pub fn peak(&self, id: Option<GroupId>) -> ByteSize {
        id.and_then(|id| self.0.get(&id)).map(|group| group.peak).unwrap_or_default()
    }
}
