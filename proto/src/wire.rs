//! Conversions to and from Google's well-known types.

use std::time::{SystemTime, UNIX_EPOCH};

use prost::Message;

use crate::google::{protobuf, rpc};

pub fn timestamp(time: SystemTime) -> protobuf::Timestamp {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    protobuf::Timestamp { seconds: since.as_secs().cast_signed(), nanos: since.subsec_nanos().cast_signed() }
}

pub fn millis(duration: std::time::Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// Wraps `message`, whose full protobuf name is `type_name`.
pub fn any(type_name: &str, message: &impl Message) -> protobuf::Any {
    protobuf::Any { type_url: format!("type.googleapis.com/{type_name}"), value: message.encode_to_vec() }
}

/// A status as it appears inside a reply, details included.
pub fn embedded_status(status: &tonic::Status) -> rpc::Status {
    rpc::Status {
        code: status.code().into(),
        message: status.message().to_owned(),
        details: rpc::Status::decode(status.details()).unwrap_or_default().details,
    }
}
