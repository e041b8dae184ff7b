//! Why a run gave no result, and so whose problem it is.

use std::{
    error::Error,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use headroom_client::{cas::CasError, connect::describe};
use headroom_proto::{Digest, Invalid, v1};
use tonic::{Code, Status};

/// How long a transfer is retried while the server is there, and yet fails it.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub enum Failure {
    /// The action's own: it would fail like this on any worker.
    Refused(Status),
    /// The store's.
    Missing(Vec<Digest>),
    /// The network's. It may pass.
    Unreachable(String),
    /// The server says that its database or bucket is down. Another worker would do no better.
    Outage(String),
    /// The store has no room for now.
    Full(String),
    /// This worker's disk was full.
    DiskFull(v1::DiskFull),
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
        let message = format!("the work directory failed: {error}");
        if crate::bounds::is_for_lack_of_room(&error) {
            Self::DiskFull(v1::DiskFull { message, ..Default::default() })
        } else {
            Self::Fault(message)
        }
    }
}

impl From<CasError> for Failure {
    fn from(error: CasError) -> Self {
        match error {
            CasError::Missing(digests) => Self::Missing(digests),
            CasError::Io(error) => error.into(),
            CasError::Rpc(status) if status.code() == Code::ResourceExhausted => {
                Self::Full(status.message().into())
            }
            // One that the network caused has a source.
            CasError::Rpc(status) if status.code() == Code::Unavailable && status.source().is_none() => {
                Self::Outage(status.message().into())
            }
            CasError::Rpc(status) => {
                let why = format!("a call to the store failed: {}", describe(&status));
                let passing =
                    [Code::Unavailable, Code::Unknown, Code::Cancelled, Code::Aborted, Code::Internal];
                if passing.contains(&status.code()) { Self::Unreachable(why) } else { Self::Fault(why) }
            }
        }
    }
}

/// Tries `transfer` again while its failure may pass, so that a blip does not cost a long compile.
/// While the worker has no stream to the server it waits for as long as that takes.
pub async fn patiently<T, F: Future<Output = Result<T, Failure>>>(
    is_joined: &AtomicBool,
    mut transfer: impl FnMut() -> F,
) -> Result<T, Failure> {
    let (mut pause, mut waited) = (Duration::from_millis(50), Duration::ZERO);
    loop {
        let began = Instant::now();
        match transfer().await {
            Err(Failure::Unreachable(why) | Failure::Outage(why) | Failure::Full(why))
                if waited < PATIENCE =>
            {
                tracing::debug!("{why}; trying again");
            }
            outcome => return outcome,
        }
        // A long transfer that broke off has not used it all up.
        let spent = began.elapsed().min(PATIENCE / 4) + pause;
        tokio::time::sleep(pause).await;
        waited = if is_joined.load(Relaxed) { waited + spent } else { Duration::ZERO };
        pause = (2 * pause).min(Duration::from_secs(1));
    }
}
