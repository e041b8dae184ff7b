//! Reads one blob, result or value that a back end has opened.

use std::{io, ops::Range, sync::Arc};

use async_trait::async_trait;
use headroom_proto::{Hasher, limits::PIECE_BYTES};

use crate::{
    error::{Result, StoreError},
    key::Key,
};

/// An open blob or value. It stays readable even if it is evicted meanwhile, and gives out no damaged bytes.
#[derive(Clone)]
pub struct Reader(Source);

#[derive(Clone)]
enum Source {
    Memory(Arc<Vec<u8>>),
    File(Arc<dyn BlobFile>),
}

/// An open file that holds a blob or a value. The trait keeps the file's format and the index out of [`Reader`].
///
/// A read that finds damage drops the entry from its store, and fails.
#[async_trait]
pub trait BlobFile: Send + Sync {
    fn size(&self) -> u64;

    /// Returns where the chunk that holds `offset` starts and ends, or else the whole file does.
    fn part_at(&self, _offset: u64) -> Range<u64> {
        0..self.size()
    }

    /// Reads exactly `length` bytes from `offset`.
    async fn read_at(self: Arc<Self>, offset: u64, length: usize) -> Result<Vec<u8>>;

    /// Returns the file as one that a blocking thread can read by itself, unless it is made of chunks. Waiting on such a
    /// thread for a chunk, which needs another, could leave none free.
    fn as_local(&self) -> Option<&dyn LocalFile> {
        None
    }
}

/// A [`BlobFile`] that is one file on this host's disk.
pub trait LocalFile {
    /// Reads exactly `length` bytes from `offset` on the calling thread, which it may block.
    fn read_blocking(&self, offset: u64, length: usize) -> Result<Vec<u8>>;

    /// Passes each block to `visit`, on the calling thread. Returns false, and drops nothing, if a block is damaged.
    fn visit_blocks(&self, visit: &mut dyn FnMut(&[u8])) -> Result<bool>;
}

impl Reader {
    pub(crate) fn from_bytes(data: Vec<u8>) -> Self {
        Self(Source::Memory(Arc::new(data)))
    }

    pub(crate) fn from_file(file: impl BlobFile + 'static) -> Self {
        Self(Source::File(Arc::new(file)))
    }

    /// Returns the size in bytes.
    pub fn size(&self) -> u64 {
        match &self.0 {
            Source::Memory(data) => data.len() as u64,
            Source::File(file) => file.size(),
        }
    }

    /// Returns how many of the `left` bytes from `offset` to read in one call. The read stops at the end of a block.
    pub fn next_length(&self, offset: u64, left: u64) -> usize {
        let block = PIECE_BYTES as u64;
        let part = if let Source::File(file) = &self.0 { file.part_at(offset) } else { 0..self.size() };
        (block - offset.saturating_sub(part.start) % block)
            .min(left)
            .min(part.end.saturating_sub(offset))
            .try_into()
            .unwrap_or(PIECE_BYTES)
    }

    /// Reads exactly `length` bytes from `offset`.
    pub async fn read_at(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        match &self.0 {
            Source::Memory(_) => self.read_blocking(offset, length),
            Source::File(file) => file.clone().read_at(offset, length).await,
        }
    }

    /// Reads all the bytes into memory. Returns `None` if they are corrupt.
    pub(crate) async fn read_all(self) -> Result<Option<Vec<u8>>> {
        match &self.0 {
            Source::Memory(_) => self.read_all_blocking(),
            Source::File(_) => {
                unless_corrupt(self.read_at(0, self.size().try_into().map_err(io::Error::other)?).await)
            }
        }
    }

    pub(crate) fn read_all_blocking(self) -> Result<Option<Vec<u8>>> {
        match self.0 {
            Source::Memory(data) => Ok(Some(Arc::unwrap_or_clone(data))),
            Source::File(_) => {
                unless_corrupt(self.read_blocking(0, self.size().try_into().map_err(io::Error::other)?))
            }
        }
    }

    pub(crate) fn read_blocking(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        match &self.0 {
            Source::Memory(data) => {
                let rest = usize::try_from(offset).ok().and_then(|offset| data.get(offset..)?.get(..length));
                Ok(rest.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?.to_vec())
            }
            Source::File(file) => local(&**file)?.read_blocking(offset, length),
        }
    }

    /// Returns the bytes as a stream, whose reads block. An error of the stream holds a [`StoreError`].
    pub(crate) fn into_stream(self) -> impl io::Read {
        BlockingStream { reader: self, offset: 0, piece: io::Cursor::default() }
    }

    /// Checks the bytes against their checksums, and against the digest if `key` is a blob's. This blocks.
    pub(crate) fn is_intact(&self, key: &Key) -> Result<bool> {
        let expected = key.digest(self.size());
        let mut hasher = expected.map(|digest| digest.function.hasher());
        let mut hash = |data: &[u8]| hasher.iter_mut().for_each(|hasher| hasher.update(data));
        let is_whole = match &self.0 {
            Source::Memory(data) => {
                hash(data);
                true
            }
            Source::File(file) => local(&**file)?.visit_blocks(&mut hash)?,
        };
        Ok(is_whole && hasher.map(Hasher::finish) == expected)
    }
}

fn local(file: &dyn BlobFile) -> io::Result<&dyn LocalFile> {
    file.as_local().ok_or_else(|| io::Error::other("chunks cannot be read on a blocking thread"))
}

fn unless_corrupt(read: Result<Vec<u8>>) -> Result<Option<Vec<u8>>> {
    match read {
        Err(StoreError::Corrupt) => Ok(None),
        data => data.map(Some),
    }
}

struct BlockingStream {
    reader: Reader,
    /// The place in the blob that follows `piece`.
    offset: u64,
    piece: io::Cursor<Vec<u8>>,
}

impl io::Read for BlockingStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.piece.position() == self.piece.get_ref().len() as u64 && self.offset < self.reader.size() {
            let length = self.reader.next_length(self.offset, u64::MAX);
            self.piece =
                io::Cursor::new(self.reader.read_blocking(self.offset, length).map_err(io::Error::other)?);
            self.offset += length as u64;
        }
        self.piece.read(buffer)
    }
}
