//! This module defines the identifiers of jobs, workers, leases and groups.

use headroom_proto::v1;

/// The identifier of a job, which is an action to run. Later submissions have greater ids.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(pub u64);

/// The identifier of a worker's process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerId(pub u128);

/// The identifier of one run of a job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LeaseId {
    /// The epoch of the scheduler that granted the lease.
    pub epoch: u64,
    /// The number of the lease within that epoch.
    pub serial: u64,
}

/// The identifier of a group: the actions of one target, which tend to need similar amounts of memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct GroupId(pub u64);

impl From<LeaseId> for v1::LeaseId {
    fn from(LeaseId { epoch, serial }: LeaseId) -> Self {
        Self { epoch, serial }
    }
}

impl From<v1::LeaseId> for LeaseId {
    fn from(v1::LeaseId { epoch, serial }: v1::LeaseId) -> Self {
        Self { epoch, serial }
    }
}
