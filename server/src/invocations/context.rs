//! Identifies the user and the build that a request belongs to.

use std::sync::Arc;

use headroom_proto::{Instance, reapi::RequestMetadata};
use headroom_support::text;

/// The sender of a request, and the build that it is for.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct RequestContext {
    pub user: Arc<str>,
    pub instance: Instance,
    /// The build's id, which is empty if the client names none.
    pub invocation: Arc<str>,
    /// The client's name and version.
    pub tool: String,
}

impl RequestContext {
    pub fn new(user: Arc<str>, instance: Instance, metadata: &RequestMetadata) -> Self {
        let tool = metadata
            .tool_details
            .as_ref()
            .map(|tool| format!("{:.40} {:.40}", tool.tool_name, tool.tool_version));
        let invocation = text::shortened(&text::one_line(metadata.tool_invocation_id.trim()), 100).into();
        Self { user, instance, invocation, tool: text::one_line(tool.unwrap_or_default().trim()).into() }
    }
}

/// A hash of a build's instance and invocation id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BuildKey(pub [u8; 16]);

impl BuildKey {
    pub fn new(instance: &str, invocation: &str) -> Self {
        let mut hash = [0; 16];
        let mut hasher = blake3::Hasher::new();
        hasher
            .update(instance.as_bytes())
            .update(b"\0")
            .update(invocation.as_bytes())
            .finalize_xof()
            .fill(&mut hash);
        Self(hash)
    }

    /// Returns the key of the request's build, or `None` if the client names no build.
    pub fn of(context: &RequestContext) -> Option<Self> {
        (!context.invocation.is_empty()).then(|| Self::new(context.instance.as_str(), &context.invocation))
    }
}
