//! Writing one blob or value in pieces, in bounded memory.

use std::sync::Arc;

use futures::{FutureExt, TryFutureExt};
use headroom_proto::{Digest, Hasher, Invalid, invalid};
use headroom_support::{blocking, try_blocking};
use prost::bytes::Bytes;
use tokio::task::JoinHandle;

use super::{
    PACKED_BYTES, Result, Store, database::Key, files::NewFile, index::Index, shared::Shared, writer::Writer,
};

/// Data goes to disk once this much has gathered. It must exceed what is packed.
const FLUSH_BYTES: usize = 128 * 1024;
/// While the last piece is still being written, more gathers, up to this.
const BUFFER_BYTES: usize = 512 * 1024;

/// A blob on its way in. Nothing is visible until [`Upload::commit`]; dropping it leaves nothing.
///
/// One piece is hashed and written, on two threads, while the next arrives. A call may be cancelled and the upload
/// taken up again from [`Upload::received`].
pub struct Upload {
    expected: Expected,
    received: u64,
    buffer: Vec<u8>,
    state: State,
    writer: Writer,
    /// The shared store that it goes on to, and its key there.
    onward: Option<(Arc<Shared>, Key)>,
}

/// What an upload must turn out to be.
#[derive(Clone, Copy)]
pub(super) enum Expected {
    Digest(Digest),
    /// This digest, whatever the size.
    Hash(Digest),
    Anything,
}

enum State {
    Idle(Sink),
    Flushing(JoinHandle<Result<Sink>>),
    Failed,
}

struct Sink {
    index: Arc<Index>,
    key: Key,
    hasher: Option<Hasher>,
    file: Option<NewFile>,
}

impl Upload {
    pub(super) fn new(store: &Store, key: Key, expected: Expected) -> Self {
        let (index, writer) = (store.index.clone(), store.writer.clone());
        let (key, onward) = match &store.shared {
            Some(shared) => (Shared::staging_key(&key), Some((shared.clone(), key))),
            None => (key, None),
        };
        let sink =
            Sink { index, hasher: key.digest(0).map(|digest| digest.function.hasher()), key, file: None };
        Self { expected, received: 0, buffer: Vec::new(), state: State::Idle(sink), writer, onward }
    }

    pub fn received(&self) -> u64 {
        self.received
    }

    pub async fn append(&mut self, data: Bytes) -> Result<()> {
        if let Some((shared, key)) = &self.onward {
            shared.bounds.check_fits(key.scope(), self.received + data.len() as u64)?;
        }
        if let Expected::Digest(digest) = self.expected
            && self.received + data.len() as u64 > digest.size
        {
            return Err(invalid!("the data is longer than its digest {digest} says").into());
        }
        if self.buffer.is_empty() && data.len() >= FLUSH_BYTES {
            let sink = self.take_sink().await?;
            self.received += data.len() as u64;
            self.state = State::Flushing(tokio::spawn(sink.take_in(data)));
            return Ok(());
        }
        self.buffer.extend_from_slice(&data);
        self.received += data.len() as u64;
        let is_busy = matches!(&self.state, State::Flushing(task) if !task.is_finished());
        if self.buffer.len() >= if is_busy { BUFFER_BYTES } else { FLUSH_BYTES } {
            let sink = self.take_sink().await?;
            let room = if data.len() < FLUSH_BYTES { self.buffer.capacity() } else { 0 };
            let data = std::mem::replace(&mut self.buffer, Vec::with_capacity(room));
            self.state = State::Flushing(tokio::spawn(sink.take_in(data.into())));
        }
        Ok(())
    }

    /// Checks the data against the digest, and stores it.
    pub async fn commit(mut self) -> Result<()> {
        let mut sink = self.take_sink().await?;
        if self.received > PACKED_BYTES {
            let onward = self
                .onward
                .map(|onward| (onward, sink.key.clone(), sink.index.pins.hold(vec![sink.key.clone()])));
            try_blocking(move || {
                sink.check(&self.buffer, self.expected)?;
                let file = sink.append(&self.buffer)?;
                sink.index.insert_file(&sink.key, file)
            })
            .await?;
            let Some(((shared, key), staged, _pin)) = onward else { return Ok(()) };
            return shared.put_staged(key, staged).boxed().await;
        }
        sink.check(&self.buffer, self.expected)?;
        if self.received == 0 && !matches!(self.expected, Expected::Anything) {
            return Ok(());
        }
        if let Some((shared, key)) = self.onward {
            return shared.put_bytes(key, self.buffer).boxed().await;
        }
        self.writer.write(sink.index, sink.key, self.buffer).await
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
    async fn take_in(mut self, data: Bytes) -> Result<Self> {
        let (mut hasher, shared) = (self.hasher.take(), data.clone());
        let hashing = blocking(move || {
            if let Some(hasher) = &mut hasher {
                hasher.update(&shared);
            }
            hasher
        });
        let written = try_blocking(move || Ok(Self { file: Some(self.append(&data)?), ..self }));
        let (hasher, sink) = tokio::try_join!(hashing.err_into::<crate::StoreError>(), written)?;
        Ok(Self { hasher, ..sink })
    }

    fn check(&mut self, last: &[u8], expected: Expected) -> Result<(), Invalid> {
        self.hasher.iter_mut().for_each(|hasher| hasher.update(last));
        match (expected, self.hasher.take().map(Hasher::finish)) {
            (Expected::Digest(digest), Some(actual)) => digest.verify(&actual),
            (Expected::Hash(digest), Some(actual)) => Digest { size: actual.size, ..digest }.verify(&actual),
            _ => Ok(()),
        }
    }

    /// Takes the file, with `data` added to it.
    fn append(&mut self, data: &[u8]) -> Result<NewFile> {
        self.index.append(&self.key, self.file.take(), data)
    }
}
