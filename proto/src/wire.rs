//! Converts Rust values to the types that carry them in protobuf messages.

use std::time::{SystemTime, UNIX_EPOCH};

use prost::Message;

use crate::google::{protobuf, rpc};

/// A client sends its RequestMetadata in this header.
pub const REQUEST_METADATA_HEADER: &str = "build.bazel.remote.execution.v2.requestmetadata-bin";
/// A client that sends this header wants none of the files that its build events name to be stored. Those include the
/// logs of processes that ran on the client, which may hold its secrets.
pub const NO_EVENT_FILES_HEADER: &str = "x-headroom-no-event-files";

/// Converts `time` to a protobuf Timestamp. A time before 1970 becomes zero.
pub fn timestamp(time: SystemTime) -> protobuf::Timestamp {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    protobuf::Timestamp { seconds: since.as_secs().cast_signed(), nanos: since.subsec_nanos().cast_signed() }
}

/// Returns the whole milliseconds in `duration`, saturating at `u64::MAX`.
pub fn millis(duration: std::time::Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// Wraps `message`, whose full protobuf name is `type_name`, in an Any.
pub fn any(type_name: &str, message: &impl Message) -> protobuf::Any {
    protobuf::Any { type_url: format!("type.googleapis.com/{type_name}"), value: message.encode_to_vec() }
}

/// Converts a gRPC status, with its details, to the Status message that a reply embeds.
pub fn embedded_status(status: &tonic::Status) -> rpc::Status {
    rpc::Status {
        code: status.code().into(),
        message: status.message().to_owned(),
        details: rpc::Status::decode(status.details()).unwrap_or_default().details,
    }
}
