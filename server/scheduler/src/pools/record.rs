//! What is stored about a pool, under its name: part of data format 1.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use headroom_proto::{ByteSize, platform::Facts, v1};

use super::{Kind, Known, Platform};
use crate::Time;

#[derive(Clone, PartialEq, prost::Message)]
pub struct PoolRecord {
    /// The kinds of worker that it has had.
    #[prost(message, repeated, tag = "1")]
    kinds: Vec<KindRecord>,
    /// These two are of the latest worker with the accepted fingerprint.
    #[prost(btree_map = "string, string", tag = "2")]
    facts: BTreeMap<String, String>,
    #[prost(message, optional, tag = "3")]
    toolset: Option<v1::Toolset>,
    #[prost(uint64, tag = "4")]
    host_changed_at_ms: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
struct KindRecord {
    #[prost(btree_map = "string, string", tag = "1")]
    facts: BTreeMap<String, String>,
    #[prost(uint64, tag = "2")]
    capacity: u64,
    #[prost(uint64, tag = "3")]
    last_seen_seconds: u64,
    #[prost(string, tag = "4")]
    last_worker: String,
}

impl From<PoolRecord> for Known {
    fn from(record: PoolRecord) -> Self {
        let restore = |kind: KindRecord| {
            Some(Kind {
                facts: Facts::parse(kind.facts).ok()?,
                capacity: ByteSize(kind.capacity),
                last_seen: Time(Duration::from_secs(kind.last_seen_seconds)),
                last_worker: kind.last_worker,
            })
        };
        let accepted = Facts::parse(record.facts).ok().zip(record.toolset);
        Self {
            kinds: record.kinds.into_iter().filter_map(restore).collect(),
            accepted: accepted.map(|(facts, toolset)| Platform::new(Arc::new(facts), Arc::new(toolset))),
            refused: Vec::new(),
            host_changed_at_ms: record.host_changed_at_ms,
        }
    }
}

impl From<&Known> for PoolRecord {
    fn from(known: &Known) -> Self {
        let kinds = known.kinds.iter().map(|kind| KindRecord {
            facts: kind.facts.as_map().clone(),
            capacity: kind.capacity.0,
            last_seen_seconds: kind.last_seen.0.as_secs(),
            last_worker: kind.last_worker.clone(),
        });
        let accepted = known.accepted.as_ref();
        Self {
            kinds: kinds.collect(),
            host_changed_at_ms: known.host_changed_at_ms,
            facts: accepted.map(|platform| platform.facts.as_map().clone()).unwrap_or_default(),
            toolset: accepted.map(|platform| v1::Toolset::clone(&platform.toolset)),
        }
    }
}
