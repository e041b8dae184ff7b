//! This module defines the record that is stored under a pool's name. The record is part of data format 1.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use headroom_proto::{ByteSize, platform::Facts, v1};

use super::{KnownPool, WorkerType};
use crate::{spec::Platform, time::Time};

/// The stored form of what a pool's workers have shown, from which [`Pools::new`](crate::Pools::new) restores it.
#[derive(Clone, PartialEq, prost::Message)]
pub struct PoolRecord {
    /// The types of worker that the pool has had.
    #[prost(message, repeated, tag = "1")]
    worker_types: Vec<WorkerTypeRecord>,
    /// The facts of the latest worker with the accepted fingerprint.
    #[prost(btree_map = "string, string", tag = "2")]
    facts: BTreeMap<String, String>,
    /// The toolset of that same worker.
    #[prost(message, optional, tag = "3")]
    toolset: Option<v1::Toolset>,
    #[prost(uint64, tag = "4")]
    host_changed_at_ms: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
struct WorkerTypeRecord {
    #[prost(btree_map = "string, string", tag = "1")]
    facts: BTreeMap<String, String>,
    #[prost(uint64, tag = "2")]
    capacity: u64,
    #[prost(uint64, tag = "3")]
    last_seen_seconds: u64,
    #[prost(string, tag = "4")]
    last_worker: String,
}

impl From<PoolRecord> for KnownPool {
    fn from(record: PoolRecord) -> Self {
        let restore = |worker_type: WorkerTypeRecord| {
            Some(WorkerType {
                facts: Facts::parse(worker_type.facts).ok()?,
                capacity: ByteSize(worker_type.capacity),
                last_seen: Time(Duration::from_secs(worker_type.last_seen_seconds)),
                last_worker: worker_type.last_worker,
            })
        };
        let accepted = Facts::parse(record.facts).ok().zip(record.toolset);
        Self {
            worker_types: record.worker_types.into_iter().filter_map(restore).collect(),
            accepted: accepted.map(|(facts, toolset)| Platform::new(Arc::new(facts), Arc::new(toolset))),
            refused: Vec::new(),
            host_changed_at_ms: record.host_changed_at_ms,
        }
    }
}

impl From<&KnownPool> for PoolRecord {
    fn from(known: &KnownPool) -> Self {
        let worker_types = known.worker_types.iter().map(|worker_type| WorkerTypeRecord {
            facts: worker_type.facts.as_map().clone(),
            capacity: worker_type.capacity.0,
            last_seen_seconds: worker_type.last_seen.0.as_secs(),
            last_worker: worker_type.last_worker.clone(),
        });
        let accepted = known.accepted.as_ref();
        Self {
            worker_types: worker_types.collect(),
            host_changed_at_ms: known.host_changed_at_ms,
            facts: accepted.map(|platform| platform.facts.as_map().clone()).unwrap_or_default(),
            toolset: accepted.map(|platform| v1::Toolset::clone(&platform.toolset)),
        }
    }
}
