//! This module holds what the scheduler knows about one run.

use std::time::Duration;

use headroom_proto::ByteSize;

use crate::{
    ids::{JobId, LeaseId},
    resources::ComputeResources,
    time::Time,
};

pub struct Run {
    pub lease: LeaseId,
    pub job: JobId,
    /// The index of the account of the job's user.
    pub account_index: usize,
    pub started: Time,
    pub expected_end: Option<Time>,
    /// The memory that is reserved for the run. The amount rises as the action grows, and falls only while it is parked.
    pub reserved: ByteSize,
    pub usage: ByteSize,
    /// The slots and devices that the run holds. A parked run holds none.
    pub compute: ComputeResources,
    /// This says whether the run must have the worker to itself.
    pub exclusive: bool,
    /// The number of times that the run has been parked.
    pub parks: u32,
    pub parked: Option<Parked>,
    /// The time for which the run was parked, until it was last resumed.
    parked_before: Duration,
}

/// What a parked run had before it was parked.
#[derive(Clone, Copy)]
pub struct Parked {
    pub since: Time,
    /// The memory that the run will have once it is resumed.
    pub size: ByteSize,
    pub reserved: ByteSize,
    pub compute: ComputeResources,
}

impl Run {
    pub fn new(
        lease: LeaseId,
        job: JobId,
        account_index: usize,
        started: Time,
        duration: Option<Duration>,
        reserved: ByteSize,
        compute: ComputeResources,
    ) -> Self {
        Self {
            lease,
            job,
            account_index,
            started,
            expected_end: duration.map(|duration| started + duration),
            reserved,
            usage: ByteSize::ZERO,
            compute,
            exclusive: false,
            parks: 0,
            parked: None,
            parked_before: Duration::ZERO,
        }
    }

    /// Returns the time for which the run has worked, which leaves out the time for which it was parked.
    pub fn age(&self, now: Time) -> Duration {
        self.parked.map_or(now, |parked| parked.since).since(self.started).saturating_sub(self.parked_before)
    }

    /// Marks the run as parked with `size`, and frees all but the memory that it still uses.
    pub fn park(&mut self, size: ByteSize, now: Time) {
        let before = Parked { since: now, size, reserved: self.reserved, compute: self.compute };
        self.parked = Some(Parked { size, ..self.parked.unwrap_or(before) });
        (self.reserved, self.compute) = (self.usage, ComputeResources::default());
    }

    /// Marks a parked run as running, with `reserved` memory.
    pub fn resume(&mut self, reserved: ByteSize, now: Time) {
        if let Some(parked) = self.parked.take() {
            let pause = now.since(parked.since);
            self.parked_before += pause;
            self.expected_end = self.expected_end.map(|end| end + pause);
            (self.reserved, self.usage, self.compute) = (reserved, parked.size, parked.compute);
        }
    }
}
