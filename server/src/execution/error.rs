//! The ways in which a request to the execution service fails.

use headroom_proto::Invalid;
use headroom_store::StoreError;

use crate::images::ImageError;

/// Why the execution service did not do what was asked. Each text is meant for the caller.
#[derive(Debug, thiserror::Error)]
pub enum ExecutionError {
    /// The request is well formed, but cannot succeed until the farm's pools or workers change.
    #[error("{0}")]
    Rejected(String),
    /// The request concerns another user's actions.
    #[error("{0}")]
    Denied(String),
    /// The request names a pool, a worker or an action that is not known.
    #[error("{0}")]
    NotFound(String),
    /// The user or the farm has too many actions just now. A retry may succeed.
    #[error("{0}")]
    LimitReached(String),
    /// The driver has ended. A retry reaches the next leader.
    #[error("the scheduler is stopping. Try again")]
    Stopping,
    #[error(transparent)]
    Image(#[from] ImageError),
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error(transparent)]
    Store(#[from] StoreError),
}
