//! Why a run gave no result, and so whose problem it is.

use std::time::Duration;

use headroom_proto::{Digest, Invalid, cas::CasError, connect::describe};
use tonic::{Code, Status};

/// How long a transfer is retried while the server is out of reach.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub enum Failure {
    /// The action's own: it would fail like this on any worker.
    Refused(Status),
    /// The store's.
    Missing(Vec<Digest>),
    /// The network's. It may pass.
    Unreachable(String),
    /// This worker's.
    Fault(String),
}

impl From<Invalid> for Failure {
    fn from(error: Invalid) -> Self {
        Self::Refused(error.into())
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::Fault(format!("the work directory failed: {error}"))
    }
}

impl From<CasError> for Failure {
    fn from(error: CasError) -> Self {
        match error {
            CasError::Missing(digests) => Self::Missing(digests),
            CasError::Io(error) => error.into(),
            // Bazel would run the action five more times on the server's own code.
            CasError::Rpc(status) if status.code() == Code::ResourceExhausted => Self::Refused(
                Status::failed_precondition(format!("its outputs cannot be stored: {}", status.message())),
            ),
            CasError::Rpc(status) => {
                let why = format!("a call to the store failed: {}", describe(&status));
                let passing =
                    [Code::Unavailable, Code::Unknown, Code::Cancelled, Code::Aborted, Code::Internal];
                if passing.contains(&status.code()) { Self::Unreachable(why) } else { Self::Fault(why) }
            }
        }
    }
}

/// Tries `transfer` again while the network is at fault, so that a blip does not cost a long compile.
pub async fn patiently<T, F: Future<Output = Result<T, Failure>>>(
    mut transfer: impl FnMut() -> F,
) -> Result<T, Failure> {
    let (mut pause, mut waited) = (Duration::from_millis(50), Duration::ZERO);
    loop {
        match transfer().await {
            Err(Failure::Unreachable(why)) if waited < PATIENCE => tracing::debug!("{why}; trying again"),
            outcome => return outcome,
        }
        tokio::time::sleep(pause).await;
        waited += pause;
        pause = (2 * pause).min(Duration::from_secs(2));
    }
}
