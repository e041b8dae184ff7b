//! Defines the two ways in which parking fails.

use std::io;

/// The reason why processes were not parked, or not resumed. Each text is a clause for a log.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The processes cannot be parked safely. They are unharmed, and are running again.
    #[error("{0}")]
    Refused(String),
    /// The processes may no longer behave as undisturbed ones would, and have been killed.
    #[error("{0}")]
    Aborted(String),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Aborted(error.to_string())
    }
}

impl From<procfs::ProcError> for Error {
    fn from(error: procfs::ProcError) -> Self {
        Self::Aborted(error.to_string())
    }
}
