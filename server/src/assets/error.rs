//! The ways in which a download fails.

use headroom_proto::Invalid;
use headroom_store::StoreError;

/// Why the server has not got a file. Each text is meant for the caller.
#[derive(Debug, thiserror::Error)]
pub enum AssetError {
    /// The config does not allow the download, or the site has refused it.
    #[error("{0}")]
    Denied(String),
    #[error("{0}")]
    NotFound(String),
    /// The site cannot be reached, or has failed.
    #[error("{0}")]
    Unreachable(String),
    /// The file is not the one that its checksum names.
    #[error("{0}")]
    WrongChecksum(String),
    /// The file or the archives are too large, or too many downloads wait.
    #[error("{0}")]
    LimitReached(String),
    #[error("{0}")]
    TimedOut(String),
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl AssetError {
    /// Returns the same error, for another caller.
    #[must_use]
    pub fn repeat(&self) -> Self {
        let kind = match self {
            Self::Denied(_) => Self::Denied,
            Self::NotFound(_) => Self::NotFound,
            Self::WrongChecksum(_) => Self::WrongChecksum,
            Self::LimitReached(_) => Self::LimitReached,
            Self::TimedOut(_) => Self::TimedOut,
            Self::Unreachable(_) | Self::Invalid(_) | Self::Store(_) => Self::Unreachable,
        };
        kind(self.to_string())
    }

    /// Replaces the error's text with what `change` makes of it. An error of the request or of the store stays as it is.
    #[must_use]
    pub fn map_text(mut self, change: impl FnOnce(&str) -> String) -> Self {
        match &mut self {
            Self::Denied(text)
            | Self::NotFound(text)
            | Self::Unreachable(text)
            | Self::WrongChecksum(text)
            | Self::LimitReached(text)
            | Self::TimedOut(text) => *text = change(text),
            Self::Invalid(_) | Self::Store(_) => {}
        }
        self
    }
}

impl From<std::io::Error> for AssetError {
    fn from(error: std::io::Error) -> Self {
        Self::Store(error.into())
    }
}
