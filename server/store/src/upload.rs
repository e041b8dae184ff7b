//! Writes one blob or value in pieces, to either back end.

use async_trait::async_trait;
use headroom_proto::Digest;
use prost::bytes::Bytes;

use crate::{error::Result, reader::Reader};

/// A blob or a value that is being written. Nothing is visible until [`Upload::commit`], and dropping the upload
/// leaves nothing behind.
///
/// A call may be cancelled, and the upload resumed from [`Upload::received`].
pub struct Upload(Box<dyn UploadSession>);

/// The check that the data of an upload must pass.
#[derive(Clone, Copy)]
pub enum Expected {
    /// The data must have this hash and size.
    Digest(Digest),
    /// The data must have this hash, whatever its size.
    Hash(Digest),
    Anything,
}

/// A back end's side of an [`Upload`], whose methods give the contract.
#[async_trait]
pub trait UploadSession: Send + Sync {
    fn received(&self) -> u64;

    async fn append(&mut self, data: Bytes) -> Result<()>;

    async fn commit(self: Box<Self>) -> Result<()>;

    /// Checks the data and returns it unstored, if the back end would have to send it to another host. Otherwise
    /// commits the upload, and returns `None`.
    async fn commit_if_local(self: Box<Self>) -> Result<Option<Reader>> {
        self.commit().await.map(|()| None)
    }
}

impl Upload {
    pub(crate) fn new(session: impl UploadSession + 'static) -> Self {
        Self(Box::new(session))
    }

    /// Returns how many bytes have been appended.
    pub fn received(&self) -> u64 {
        self.0.received()
    }

    /// Appends `data`. Fails if the upload outgrows its digest or the store's limits.
    pub async fn append(&mut self, data: Bytes) -> Result<()> {
        self.0.append(data).await
    }

    /// Appends all that `reader` holds.
    pub(crate) async fn append_all(&mut self, reader: &Reader) -> Result<()> {
        let mut offset = 0;
        while offset < reader.size() {
            let piece = reader.read_at(offset, reader.next_length(offset, u64::MAX)).await?;
            offset += piece.len() as u64;
            self.append(piece.into()).await?;
        }
        Ok(())
    }

    /// Appends all that `reader` holds, and commits the upload.
    pub async fn copy_from(mut self, reader: &Reader) -> Result<()> {
        self.append_all(reader).await?;
        self.commit().await
    }

    pub(crate) async fn commit_if_local(self) -> Result<Option<Reader>> {
        self.0.commit_if_local().await
    }

    /// Checks the data against the digest, and stores it.
    pub async fn commit(self) -> Result<()> {
        self.0.commit().await
    }
}
