//! Why a run gave no result, and so whose problem it is.

use std::error::Error;

use headroom_client::{cas::CasError, connect::describe};
use headroom_proto::{Digest, Invalid, v1};
use tonic::{Code, Status};

#[derive(Debug)]
pub enum Failure {
    /// The action's own: it would fail like this on any worker.
    ActionError(Status),
    /// The store's.
    MissingBlobs(Vec<Digest>),
    /// The network's. It may pass.
    Unreachable(String),
    /// The server says that its database or bucket is down. Another worker would do no better.
    StoreUnavailable(String),
    /// The store has no room for now.
    StoreFull(String),
    /// This worker's disk was full.
    DiskFull(v1::DiskFull),
    /// This worker's.
    Fault(String),
}

impl Failure {
    /// Returns the failure's message if the failure is transient, which means that a retry may succeed.
    pub fn transient_reason(&self) -> Option<&str> {
        match self {
            Self::Unreachable(reason) | Self::StoreUnavailable(reason) | Self::StoreFull(reason) => {
                Some(reason)
            }
            _ => None,
        }
    }
}

impl From<Invalid> for Failure {
    fn from(error: Invalid) -> Self {
        Self::ActionError(error.into())
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        let message = format!("the work directory failed: {error}");
        if crate::sys::disk::is_out_of_space(&error) {
            Self::DiskFull(v1::DiskFull { message, ..Default::default() })
        } else {
            Self::Fault(message)
        }
    }
}

impl From<CasError> for Failure {
    fn from(error: CasError) -> Self {
        match error {
            CasError::Missing(digests) => Self::MissingBlobs(digests),
            CasError::Io(error) => error.into(),
            CasError::Rpc(status) if status.code() == Code::ResourceExhausted => {
                Self::StoreFull(status.message().into())
            }
            // One that the network caused has a source.
            CasError::Rpc(status) if status.code() == Code::Unavailable && status.source().is_none() => {
                Self::StoreUnavailable(status.message().into())
            }
            CasError::Rpc(status) => {
                let reason = format!("a call to the store failed: {}", describe(&status));
                let transient =
                    [Code::Unavailable, Code::Unknown, Code::Cancelled, Code::Aborted, Code::Internal];
                if transient.contains(&status.code()) {
                    Self::Unreachable(reason)
                } else {
                    Self::Fault(reason)
                }
            }
        }
    }
}
