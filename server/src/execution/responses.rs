//! Makes the responses of actions that have no result. The code in each decides what Bazel does next.

use headroom_proto::{Digest, google::rpc, reapi::ExecuteResponse, wire};
use tonic::Code;
use tonic_types::pb::{PreconditionFailure, precondition_failure::Violation};

/// A status names at most this many missing blobs, since clients cap trailers near 8 KiB. Bazel asks which blobs are
/// missing anyway.
const MAX_VIOLATIONS: usize = 32;

/// Returns a response that has no result, and a status with no details.
pub fn failure(code: Code, message: impl Into<String>) -> ExecuteResponse {
    let status = rpc::Status { code: code.into(), message: message.into(), details: Vec::new() };
    ExecuteResponse { status: Some(status), ..Default::default() }
}

/// Returns the status that makes a client upload `digests` and try again. Bazel does so only if the status has no
/// other kind of detail.
pub fn missing_blobs(digests: &[Digest]) -> rpc::Status {
    let violation = |digest| Violation {
        r#type: "MISSING".into(),
        subject: format!("blobs/{digest}"),
        description: String::new(),
    };
    let failure =
        PreconditionFailure { violations: digests.iter().take(MAX_VIOLATIONS).map(violation).collect() };
    let first = digests.first().map(ToString::to_string).unwrap_or_default();
    rpc::Status {
        code: Code::FailedPrecondition.into(),
        message: format!(
            "the store lacks {} of the action's blobs, such as {first}; upload them",
            digests.len()
        ),
        details: vec![wire::any("google.rpc.PreconditionFailure", &failure)],
    }
}

/// Returns whether the action has succeeded. One that exits with 0 has a message only if it has left an output out.
pub fn is_success(response: &ExecuteResponse) -> bool {
    response.status.is_none()
        && response.message.is_empty()
        && response.result.as_ref().is_some_and(|result| result.exit_code == 0)
}
