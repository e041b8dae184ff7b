//! Writing one blob in pieces, in bounded memory.

use std::sync::Arc;

use headroom_proto::{Digest, Hasher, invalid};
use tokio::task::JoinHandle;

use super::{
    INLINE_BYTES, Result, blocking,
    database::Key,
    files::NewFile,
    index::{Content, Index},
};

/// Data goes to disk once this much has gathered. It must exceed what is stored inline.
const FLUSH_BYTES: usize = 128 * 1024;

/// A blob on its way in. Nothing is visible until [`Upload::commit`]; dropping it leaves nothing.
///
/// One piece is hashed and written while the next arrives. A call may be cancelled and the upload
/// taken up again from [`Upload::received`].
pub struct Upload {
    digest: Digest,
    received: u64,
    buffer: Vec<u8>,
    state: State,
}

enum State {
    Idle(Sink),
    Flushing(JoinHandle<Result<Sink>>),
    Failed,
}

struct Sink {
    index: Arc<Index>,
    key: Key,
    hasher: Hasher,
    file: Option<NewFile>,
}

impl Upload {
    pub(super) fn new(index: Arc<Index>, key: Key, digest: Digest) -> Self {
        let sink = Sink { index, key, hasher: digest.function.hasher(), file: None };
        Self { digest, received: 0, buffer: Vec::new(), state: State::Idle(sink) }
    }

    pub fn size(&self) -> u64 {
        self.digest.size
    }

    pub fn received(&self) -> u64 {
        self.received
    }

    pub async fn append(&mut self, data: &[u8]) -> Result<()> {
        if self.received + data.len() as u64 > self.digest.size {
            return Err(invalid!("the data is longer than its digest {} says", self.digest).into());
        }
        self.buffer.extend_from_slice(data);
        self.received += data.len() as u64;
        if self.buffer.len() >= FLUSH_BYTES {
            let mut sink = self.take_sink().await?;
            let data = std::mem::take(&mut self.buffer);
            self.state = State::Flushing(tokio::task::spawn_blocking(move || {
                sink.hasher.update(&data);
                sink.file = Some(sink.append(&data)?);
                Ok(sink)
            }));
        }
        Ok(())
    }

    /// Checks the data against the digest, and stores it.
    pub async fn commit(mut self) -> Result<()> {
        let mut sink = self.take_sink().await?;
        blocking(move || {
            sink.hasher.update(&self.buffer);
            self.digest.verify(&sink.hasher.clone().finish())?;
            let content = match self.digest.size {
                0 => return Ok(()),
                1..=INLINE_BYTES => Content::Inline(self.buffer),
                _ => Content::File(sink.append(&self.buffer)?),
            };
            sink.index.insert(&sink.key, content)
        })
        .await
    }

    async fn take_sink(&mut self) -> Result<Sink> {
        if let State::Flushing(task) = &mut self.state {
            let flushed = task.await;
            self.state = State::Failed;
            return flushed.map_err(std::io::Error::other)?;
        }
        match std::mem::replace(&mut self.state, State::Failed) {
            State::Idle(sink) => Ok(sink),
            _ => Err(std::io::Error::other("an earlier part of this upload could not be written").into()),
        }
    }
}

impl Sink {
    /// Takes the file, with `data` added to it.
    fn append(&mut self, data: &[u8]) -> Result<NewFile> {
        let mut file = self.file.take().map_or_else(|| self.index.files.create(&self.key), Ok)?;
        file.append(data)?;
        Ok(file)
    }
}
