//! Classifies the reasons why a run gave no result, by which party is at fault.

use std::error::Error;

use headroom_client::{cas::CasError, connect::describe};
use headroom_proto::{Digest, Invalid, v1};
use tonic::{Code, Status};

#[derive(Debug)]
pub enum Failure {
    /// The action is at fault, and would fail in the same way on any worker.
    ActionError(Status),
    /// The store lacks these blobs.
    MissingBlobs(Vec<Digest>),
    /// The network failed, and may recover.
    Unreachable(String),
    /// The server says that its database or bucket is down. Another worker would do no better.
    StoreUnavailable(String),
    /// The store has no space for now.
    StoreFull(String),
    /// This worker's disk was full.
    DiskFull(v1::DiskFull),
    /// This worker is at fault.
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
            // A status that the network caused has a source, so this one came from the server.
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
