//! This module defines the records that the history stores, and their keys. Both are part of data format 1.

use headroom_proto::{Instance, PoolName};

use super::signature::{Signature, fingerprint};

/// The key of a record: a scope, a kind and a hash. The scope is `i` with the length and the name of an instance, or
/// `s` for a record that all instances share.
pub type Key = Vec<u8>;

const OUTPUT: u8 = b'o';
const SOURCE: u8 = b's';
const TARGET: u8 = b't';
const TOOL: u8 = b'm';

/// The history of one output or source, or of all the actions of one target or tool.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Record {
    /// The time of the last change, in seconds since 1970. The oldest records are dropped when the history is full.
    #[prost(uint64, tag = "1")]
    pub updated: u64,
    /// The pool in which the actions ran. A shared record leaves this field empty.
    #[prost(string, tag = "2")]
    pub pool: String,
    /// The path of the output. Only an instance's own record of an output sets this field.
    #[prost(string, tag = "3")]
    pub output: String,
    /// The name of the action in messages. Only an instance's own record of an output sets this field.
    #[prost(string, tag = "4")]
    pub label: String,
    /// The runs of an output, one for each set of flags, the latest first.
    #[prost(message, repeated, tag = "5")]
    pub variants: Vec<Variant>,
    /// The peaks of the latest new outputs of a target or a tool, in bytes, the latest first.
    #[prost(uint64, repeated, tag = "6")]
    pub peaks: Vec<u64>,
    /// The time that the longest chain of actions that needed this output took, in the last build that had any.
    #[prost(uint64, tag = "7")]
    pub downstream_ms: u64,
    /// This says whether a run for this output has ever been killed for memory.
    #[prost(bool, tag = "8")]
    pub was_evicted: bool,
}

/// The history of one output with one set of flags.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Variant {
    /// The hash of the arguments, as in [`Signature::flags`].
    #[prost(fixed64, tag = "1")]
    pub flags: u64,
    /// The peak of the last successful run, in bytes.
    #[prost(uint64, tag = "2")]
    pub peak: u64,
    /// The wall time of the last successful run.
    #[prost(uint64, tag = "3")]
    pub duration_ms: u64,
    /// The number of cores that the last successful run kept busy, or zero if no run has succeeded.
    #[prost(uint32, tag = "4")]
    pub cpus: u32,
    /// The highest peak that an unfinished run has reached since the last successful one, in bytes.
    #[prost(uint64, tag = "5")]
    pub unfinished_peak: u64,
}

impl Variant {
    /// Returns whether a run with these flags has ever succeeded.
    pub fn has_succeeded(&self) -> bool {
        self.cpus > 0
    }
}

/// A value, such as a key or a record, for each of the five records that bear on an action.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Tiers<T> {
    /// The value for the action's output in its own instance.
    pub output: T,
    /// The value for the action's output in all instances, whose record holds only successful runs.
    pub shared_output: T,
    /// The value for a compile's source, whose record holds only successful runs.
    pub source: T,
    /// The value for the action's target.
    pub target: T,
    /// The value for the action's tool.
    pub tool: T,
}

impl<T> Tiers<T> {
    /// Returns the values in the order of the fields.
    pub fn into_array(self) -> [T; 5] {
        [self.output, self.shared_output, self.source, self.target, self.tool]
    }

    /// Takes the values in the order that [`Self::into_array`] gives them.
    pub fn from_array([output, shared_output, source, target, tool]: [T; 5]) -> Self {
        Self { output, shared_output, source, target, tool }
    }
}

impl Tiers<Key> {
    /// Returns the keys of the records that bear on `action`.
    pub fn of(action: &Signature) -> Self {
        let (own_scope, pool) = (key_prefix(&action.instance), action.pool.as_str());
        Self {
            output: output_key(&action.instance, &action.pool, &action.output),
            shared_output: key(b"s", OUTPUT, &[pool, &action.output]),
            source: key(&own_scope, SOURCE, &[pool, &action.source]),
            target: key(&own_scope, TARGET, &[pool, &action.target, &action.tool]),
            tool: key(&own_scope, TOOL, &[pool, &action.tool]),
        }
    }
}

/// Returns the key of an instance's own record of `output`.
pub fn output_key(instance: &Instance, pool: &PoolName, output: &str) -> Key {
    key(&key_prefix(instance), OUTPUT, &[pool.as_str(), output])
}

/// Returns the prefix of every key of `instance`.
pub fn key_prefix(instance: &Instance) -> Vec<u8> {
    let name = instance.as_str().as_bytes();
    [&[b'i', name.len().try_into().unwrap_or(u8::MAX)], name].concat()
}

fn key(key_prefix: &[u8], kind: u8, parts: &[&str]) -> Key {
    [key_prefix, &[kind], &fingerprint(parts.iter().copied())[..16]].concat()
}
