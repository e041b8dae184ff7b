//! The ways in which the server fails to get an image.

use headroom_proto::Invalid;
use headroom_store::StoreError;

/// Why the server has not got an image. Each text is meant for the caller.
#[derive(Debug, Clone, thiserror::Error)]
pub enum ImageError {
    /// The config does not allow the image, the registry lacks it, or it is damaged or too large.
    #[error("{0}")]
    Refused(String),
    /// The registry or the store has failed, and a retry may succeed.
    #[error("{0}")]
    Unreachable(String),
}

impl From<Invalid> for ImageError {
    fn from(error: Invalid) -> Self {
        Self::Refused(error.0)
    }
}

impl From<StoreError> for ImageError {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Invalid(invalid) => invalid.into(),
            error => Self::Unreachable(format!("the store has failed: {error}")),
        }
    }
}
