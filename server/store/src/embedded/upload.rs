//! Writes one blob or value in pieces, in bounded memory.

use std::sync::Arc;

use async_trait::async_trait;
use futures::TryFutureExt;
use headroom_proto::{Digest, Hasher, Invalid, invalid};
use headroom_support::{blocking, try_blocking};
use prost::bytes::Bytes;
use tokio::task::JoinHandle;

use super::{files::NewFile, index::Index, packs::MAX_PACKED_BYTES, writer::Writer};
use crate::{
    error::{Result, StoreError},
    key::Key,
    upload::{Expected, UploadSession},
};

/// Data goes to disk once this much is buffered. The value must exceed [`MAX_PACKED_BYTES`].
const FLUSH_BYTES: usize = 128 * 1024;
/// While the previous piece is still being written, the buffer may grow to this size.
const MAX_BUFFER_BYTES: usize = 512 * 1024;

/// An upload to the data directory. Each piece is hashed and written, on two threads, while the next arrives.
pub struct EmbeddedUpload {
    expected: Expected,
    received: u64,
    buffer: Vec<u8>,
    state: State,
    writer: Writer,
}

/// The state of an upload once its data has been checked.
pub enum Finished {
    /// The data was large, and is now stored in a file.
    Stored,
    /// The data is small, and has yet to be stored.
    Buffered(Vec<u8>),
    /// The data is the empty blob, which is never stored.
    EmptyBlob,
}

#[allow(clippy::large_enum_variant, reason = "an upload is boxed already")]
enum State {
    Idle(Sink),
    Flushing(JoinHandle<Result<Sink>>),
    Failed,
}

struct Sink {
    index: Arc<Index>,
    key: Key,
    announced_size: u64,
    hasher: Option<Hasher>,
    file: Option<NewFile>,
}

impl EmbeddedUpload {
    pub(super) fn new(
        index: Arc<Index>,
        writer: Writer,
        key: Key,
        expected: Expected,
        announced_size: u64,
    ) -> Self {
        let sink = Sink {
            index,
            hasher: key.digest(0).map(|digest| digest.function.hasher()),
            key,
            announced_size,
            file: None,
        };
        Self { expected, received: 0, buffer: Vec::new(), state: State::Idle(sink), writer }
    }

    /// Checks the data, and stores it only if it is large. A shared store ends its staged uploads with this.
    pub async fn finish(mut self) -> Result<Finished> {
        let sink = self.take_sink().await?;
        sink.finish(self.buffer, self.received, self.expected).await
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

#[async_trait]
impl UploadSession for EmbeddedUpload {
    fn received(&self) -> u64 {
        self.received
    }

    async fn append(&mut self, data: Bytes) -> Result<()> {
        if let Expected::Digest(digest) = self.expected
            && self.received + data.len() as u64 > digest.size
        {
            return Err(invalid!("the data is longer than its digest {digest} says").into());
        }
        if self.buffer.is_empty() && data.len() >= FLUSH_BYTES {
            let sink = self.take_sink().await?;
            self.received += data.len() as u64;
            self.state = State::Flushing(tokio::spawn(sink.hash_and_write(data)));
            return Ok(());
        }
        self.buffer.extend_from_slice(&data);
        self.received += data.len() as u64;
        let is_busy = matches!(&self.state, State::Flushing(task) if !task.is_finished());
        if self.buffer.len() >= if is_busy { MAX_BUFFER_BYTES } else { FLUSH_BYTES } {
            let sink = self.take_sink().await?;
            let capacity = if data.len() < FLUSH_BYTES { self.buffer.capacity() } else { 0 };
            let data = std::mem::replace(&mut self.buffer, Vec::with_capacity(capacity));
            self.state = State::Flushing(tokio::spawn(sink.hash_and_write(data.into())));
        }
        Ok(())
    }

    async fn commit(mut self: Box<Self>) -> Result<()> {
        let sink = self.take_sink().await?;
        let (index, key) = (sink.index.clone(), sink.key.clone());
        let Self { buffer, received, expected, writer, .. } = *self;
        match sink.finish(buffer, received, expected).await? {
            Finished::Buffered(data) => writer.write(index, key, data).await,
            Finished::Stored | Finished::EmptyBlob => Ok(()),
        }
    }
}

impl Sink {
    async fn hash_and_write(mut self, data: Bytes) -> Result<Self> {
        let (mut hasher, to_hash) = (self.hasher.take(), data.clone());
        let hashing = blocking(move || {
            if let Some(hasher) = &mut hasher {
                hasher.update(&to_hash);
            }
            hasher
        });
        let written = try_blocking(move || Ok(Self { file: Some(self.append(&data)?), ..self }));
        let (hasher, sink) = tokio::try_join!(hashing.err_into::<StoreError>(), written)?;
        Ok(Self { hasher, ..sink })
    }

    /// Ends an upload of `size` bytes, of which `buffer` holds those that have not been written yet.
    async fn finish(mut self, buffer: Vec<u8>, size: u64, expected: Expected) -> Result<Finished> {
        if size > MAX_PACKED_BYTES {
            let stored = try_blocking(move || {
                self.check(&buffer, expected)?;
                let file = self.append(&buffer)?;
                self.index.insert_file(&self.key, file)
            });
            return stored.await.map(|()| Finished::Stored);
        }
        self.check(&buffer, expected)?;
        let is_empty_blob = size == 0 && !matches!(expected, Expected::Anything);
        Ok(if is_empty_blob { Finished::EmptyBlob } else { Finished::Buffered(buffer) })
    }

    fn check(&mut self, last: &[u8], expected: Expected) -> Result<(), Invalid> {
        self.hasher.iter_mut().for_each(|hasher| hasher.update(last));
        match (expected, self.hasher.take().map(Hasher::finish)) {
            (Expected::Digest(digest), Some(actual)) => digest.verify(&actual),
            (Expected::Hash(digest), Some(actual)) => Digest { size: actual.size, ..digest }.verify(&actual),
            _ => Ok(()),
        }
    }

    /// Takes the file out of the sink, and returns it with `data` appended.
    fn append(&mut self, data: &[u8]) -> Result<NewFile> {
        let file =
            self.file.take().map_or_else(|| self.index.create_file(&self.key, self.announced_size), Ok)?;
        self.index.append(&self.key, file, data)
    }
}
