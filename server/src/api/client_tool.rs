//! Knows what each client needs of a reply, where clients differ.

use headroom_proto::{
    ByteSize,
    limits::GRPC_DEFAULT_BYTES,
    platform::Version,
    reapi::{RequestMetadata, ToolDetails},
};
use prost::Message;

/// The program that has sent a request, as it names itself. Both of its texts are empty if it does not.
pub struct ClientTool(ToolDetails);

impl ClientTool {
    pub fn of(metadata: &RequestMetadata) -> Self {
        Self(metadata.tool_details.clone().unwrap_or_default())
    }

    /// Returns whether the client wants a compressed upload acknowledged with the blob's own size. Siso does, while Bazel
    /// and Buck2 accept only the compressed size.
    pub fn expects_uncompressed_size(&self) -> bool {
        self.0.tool_name.split(' ').next().is_some_and(|name| name.ends_with("siso"))
    }

    /// Returns a message if `reply` is too large for the client. The client's own error would name neither the cause
    /// nor the fix.
    pub fn why_too_large(&self, reply: &impl Message) -> Option<String> {
        let version = Version::leading(&self.0.tool_version).filter(|_| self.0.tool_name == "bazel")?;
        let keeps_default_limit =
            version.compare_to(if version.major() == 9 { &[9, 2] } else { &[8, 8] }).is_lt();
        let size = if keeps_default_limit { reply.encoded_len() } else { 0 };
        (size > GRPC_DEFAULT_BYTES).then(|| {
            format!(
                "the list of the action's outputs takes {}, and Bazel {version} can receive only 4 MiB. \
                 Use Bazel 8.8 or 9.2 and later, or declare a directory as the output",
                ByteSize(size as u64)
            )
        })
    }
}
