//! The ways in which authentication, authorization and the management of tokens fail.

use headroom_proto::Invalid;
use headroom_store::StoreError;

/// Why a caller was refused, or why a token could not be changed. Each text is meant for the caller.
#[derive(Debug, thiserror::Error)]
pub enum AuthError {
    /// The caller showed no credentials, or credentials that are not valid.
    #[error("{0}")]
    Unauthenticated(String),
    /// The caller is known, but may not do this.
    #[error("{0}")]
    PermissionDenied(String),
    /// A worker has no sandbox, and its pool requires one.
    #[error("{0}")]
    SandboxRequired(String),
    /// The server is not set up for this way of logging in.
    #[error("{0}")]
    NotOffered(String),
    /// The host's directory of users does not answer. A retry may succeed.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    NoSuchToken(String),
    #[error("the farm has {0} tokens. Revoke those that have expired")]
    TooManyTokens(usize),
    #[error("the system gave no random bytes")]
    NoRandomness,
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl AuthError {
    /// Returns the error for a caller who needs a token and has shown none.
    pub fn no_token() -> Self {
        Self::Unauthenticated(
            "this farm needs a token. Run `headroom login`, and then `headroom init` for Bazel or `headroom web` for a \
             browser. If the farm's operator has made you a token with `headroom token create`, give it with --token-file"
                .into(),
        )
    }
}
