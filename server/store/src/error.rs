//! Defines the store's errors. Each variant tells the caller whether trying again can help.

use std::io;

use headroom_proto::{Digest, Invalid};
use rustix::io::Errno;

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

/// The reason why an operation on the store failed.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// The request or a setting is wrong, and will fail again.
    #[error(transparent)]
    Invalid(#[from] Invalid),
    /// The operation needs these blobs, and the store lacks them.
    #[error("{} blobs are missing from the store", .0.len())]
    Missing(Vec<Digest>),
    /// The store or the instance is at its size limit, and nothing can be evicted. The text says what takes the space.
    #[error("{0}")]
    Full(String),
    /// The disk or the Unix user's disk quota is full. The text is the system's own error.
    #[error("{0}")]
    DiskFull(String),
    /// A blob did not match its checksum, and the store has deleted it.
    #[error("the blob was corrupt, and has been dropped")]
    Corrupt,
    /// The process has no file descriptor to spare just now.
    #[error("the server has too many files open. Try again, or raise its `ulimit -n`")]
    TooManyFiles,
    /// A file in the data directory could not be read or written.
    #[error("the store's disk failed: {0}")]
    Io(#[source] io::Error),
    /// RocksDB failed.
    #[error("the store's database failed: {0}")]
    Database(#[source] rocksdb::Error),
    /// A stored message could not be decoded.
    #[error("a record in the store is damaged: {0}")]
    Damaged(#[from] prost::DecodeError),
    /// PostgreSQL or the bucket failed, so nothing is known of what was asked for. A retry may succeed.
    #[error("{0}")]
    Unavailable(String),
    /// Another server has become the leader, so this one may write no more records.
    #[error("this server is no longer the scheduler. Try again")]
    NotLeader,
}

impl From<io::Error> for StoreError {
    fn from(error: io::Error) -> Self {
        Self::Io(error).classified()
    }
}

impl From<rocksdb::Error> for StoreError {
    fn from(error: rocksdb::Error) -> Self {
        Self::Database(error).classified()
    }
}

impl StoreError {
    /// Gives a full disk and a lack of descriptors their own variants. The comparison is by text, since RocksDB gives
    /// the system's words for an error and not its number.
    fn classified(self) -> Self {
        let text = self.to_string();
        let mentions = |code: Errno| {
            io::Error::from(code).to_string().split(" (").next().is_some_and(|words| text.contains(words))
        };
        if mentions(Errno::NOSPC) || mentions(Errno::DQUOT) {
            Self::DiskFull(text)
        } else if mentions(Errno::MFILE) || mentions(Errno::NFILE) {
            Self::TooManyFiles
        } else {
            self
        }
    }
}
