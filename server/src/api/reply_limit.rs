//! Knows how large a reply a client can receive.

use headroom_proto::{ByteSize, limits::GRPC_DEFAULT_BYTES, platform::Version, reapi::RequestMetadata};
use prost::Message;

/// The client's version, if the client is a Bazel that keeps gRPC's default limit. Other clients are sent replies of
/// any size.
pub struct ReplyLimit(Option<Version>);

impl ReplyLimit {
    pub fn of(metadata: &RequestMetadata) -> Self {
        let bazel = metadata.tool_details.as_ref().filter(|tool| tool.tool_name == "bazel");
        let version = bazel.and_then(|tool| Version::leading(&tool.tool_version));
        Self(version.filter(|version| {
            version.compare_to(if version.major() == 9 { &[9, 2] } else { &[8, 8] }).is_lt()
        }))
    }

    /// Returns a message if `reply` is too large for the client. The client's own error would name neither the cause
    /// nor the fix.
    pub fn why_too_large(&self, reply: &impl Message) -> Option<String> {
        let (version, size) = (self.0.as_ref()?, reply.encoded_len());
        (size > GRPC_DEFAULT_BYTES).then(|| {
            format!(
                "the list of the action's outputs takes {}, and Bazel {version} can receive only 4 MiB. \
                 Use Bazel 8.8 or 9.2 and later, or declare a directory as the output",
                ByteSize(size as u64)
            )
        })
    }
}
