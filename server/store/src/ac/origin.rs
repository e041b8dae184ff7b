//! Describes where a result was made, so that the result can be refused once that no longer holds.

use headroom_proto::{reapi, v1};
use prost::Message;

/// The circumstances in which the farm made a result.
#[derive(Clone, PartialEq, Message)]
pub struct Origin {
    /// The name of the pool that ran the action.
    #[prost(string, tag = "1")]
    pub pool: String,
    /// The pool's fingerprint at the time.
    #[prost(string, tag = "2")]
    pub fingerprint: String,
    /// The action's platform properties, which chose the pool.
    #[prost(message, repeated, tag = "3")]
    pub properties: Vec<reapi::platform::Property>,
    /// The host's files that the action read beside its inputs, if its worker reported them.
    #[prost(message, optional, tag = "4")]
    pub host_files: Option<v1::HostFiles>,
    /// The kind of processor that the action ran on, if the result may depend on that.
    #[prost(string, tag = "5")]
    pub processor: String,
    /// This says whether the action is known to have compiled for that processor.
    #[prost(bool, tag = "6")]
    pub targets_processor: bool,
    /// The time at which the result was made, in milliseconds since 1970.
    #[prost(uint64, tag = "7")]
    pub made_at_ms: u64,
    /// The digest of the container image that the action ran in. It is empty if the action ran in none.
    #[prost(string, tag = "8")]
    pub image: String,
}
