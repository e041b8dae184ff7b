//! What history stores, and under which keys: part of data format 1.

use headroom_proto::{Instance, PoolName};

use super::signature::{Signature, fingerprint};

/// A key is a scope (`i` and an instance's length and name, or `s` for shared), a kind and a hash.
pub type Key = Vec<u8>;

const OUTPUT: u8 = b'o';
const TARGET: u8 = b't';
const TOOL: u8 = b'm';

/// What is known of one output, or of all the actions of one target or tool.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Record {
    /// Seconds since 1970. The oldest records go when history is full.
    #[prost(uint64, tag = "1")]
    pub updated: u64,
    /// These three are never set in a shared record, and the last two only for an output.
    #[prost(string, tag = "2")]
    pub pool: String,
    #[prost(string, tag = "3")]
    pub output: String,
    #[prost(string, tag = "4")]
    pub label: String,
    /// For an output: one for each set of flags, the latest first.
    #[prost(message, repeated, tag = "5")]
    pub variants: Vec<Variant>,
    /// For a target or a tool: the peaks of its latest new outputs, the latest first.
    #[prost(uint64, repeated, tag = "6")]
    pub peaks: Vec<u64>,
}

#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Variant {
    #[prost(fixed64, tag = "1")]
    pub flags: u64,
    /// These three are from the last successful run. `cpus` is zero if there has been none.
    #[prost(uint64, tag = "2")]
    pub peak: u64,
    #[prost(uint64, tag = "3")]
    pub duration_ms: u64,
    #[prost(uint32, tag = "4")]
    pub cpus: u32,
    /// The most that a run has reached since then without finishing.
    #[prost(uint64, tag = "5")]
    pub at_least: u64,
}

impl Variant {
    pub fn has_succeeded(&self) -> bool {
        self.cpus > 0
    }
}

/// One of something for each record that bears on an action.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Tiers<T> {
    pub output: T,
    /// Holds the successful runs of every instance.
    pub shared_output: T,
    pub target: T,
    pub tool: T,
}

impl<T> Tiers<T> {
    pub fn into_array(self) -> [T; 4] {
        [self.output, self.shared_output, self.target, self.tool]
    }

    pub fn from_array([output, shared_output, target, tool]: [T; 4]) -> Self {
        Self { output, shared_output, target, tool }
    }
}

impl Tiers<Key> {
    pub fn of(action: &Signature) -> Self {
        let (own, pool) = (scope(&action.instance), action.pool.as_str());
        Self {
            output: output_key(&action.instance, &action.pool, &action.output),
            shared_output: key(b"s", OUTPUT, &[pool, &action.output]),
            target: key(&own, TARGET, &[pool, &action.target, &action.tool]),
            tool: key(&own, TOOL, &[pool, &action.tool]),
        }
    }
}

pub fn output_key(instance: &Instance, pool: &PoolName, output: &str) -> Key {
    key(&scope(instance), OUTPUT, &[pool.as_str(), output])
}

/// Starts every key of `instance`.
pub fn scope(instance: &Instance) -> Vec<u8> {
    let name = instance.as_str().as_bytes();
    [&[b'i', name.len().try_into().unwrap_or(u8::MAX)], name].concat()
}

fn key(scope: &[u8], kind: u8, parts: &[&str]) -> Key {
    [scope, &[kind], &fingerprint(parts.iter().copied())[..16]].concat()
}
