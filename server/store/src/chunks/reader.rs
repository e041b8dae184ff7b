//! Reads a row of chunks as one blob.

use std::{io, ops::Range, sync::Arc};

use async_trait::async_trait;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use headroom_proto::{Digest, Instance};
use tokio::sync::Mutex;

use crate::{
    blob_store::BlobStore,
    error::{Result, StoreError},
    key::Key,
    pins::Pin,
    reader::{BlobFile, Reader},
};

pub struct ChunkedFile {
    store: Arc<dyn BlobStore>,
    instance: Instance,
    chunks: Arc<[Digest]>,
    /// The place in the blob at which each chunk ends.
    ends: Vec<u64>,
    /// This many chunks are opened at once, ahead of their use.
    read_ahead: usize,
    cursor: Mutex<Cursor>,
    _pin: Pin,
}

struct Cursor {
    /// The chunk that was read last, and its index.
    current: Option<(usize, Reader)>,
    /// The chunks that follow the current one.
    upcoming: BoxStream<'static, Result<Reader>>,
}

impl ChunkedFile {
    /// Pins `chunks`, and returns a reader of them.
    pub fn open(
        store: Arc<dyn BlobStore>,
        instance: &Instance,
        chunks: &[Digest],
        read_ahead: usize,
    ) -> Reader {
        let ends = chunks.iter().scan(0, |end: &mut u64, chunk| {
            *end = end.saturating_add(chunk.size);
            Some(*end)
        });
        Reader::from_file(Self {
            _pin: store.pin(instance, chunks),
            store,
            instance: instance.clone(),
            chunks: chunks.into(),
            ends: ends.collect(),
            read_ahead,
            cursor: Mutex::new(Cursor { current: None, upcoming: stream::empty().boxed() }),
        })
    }

    fn index_at(&self, offset: u64) -> usize {
        self.ends.partition_point(|end| *end <= offset)
    }

    async fn chunk(&self, index: usize) -> Result<Reader> {
        let mut cursor = self.cursor.lock().await;
        // Until the next chunk is open there is no current one, so a call that is cancelled or fails starts afresh.
        match cursor.current.take() {
            Some((current, reader)) if current == index => {
                return Ok(cursor.current.insert((index, reader)).1.clone());
            }
            Some((current, _)) if current + 1 == index => {}
            _ => cursor.upcoming = self.open_from(index),
        }
        let reader = cursor.upcoming.next().await.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))??;
        Ok(cursor.current.insert((index, reader)).1.clone())
    }

    fn open_from(&self, first: usize) -> BoxStream<'static, Result<Reader>> {
        let (store, instance, chunks) = (self.store.clone(), self.instance.clone(), self.chunks.clone());
        let open = move |index: usize| {
            let (store, key, size) =
                (store.clone(), Key::blob(&instance, &chunks[index]), chunks[index].size);
            let opening = tokio::spawn(async move { store.open(key, Some(size)).await });
            async move { opening.await.map_err(io::Error::other)??.ok_or(StoreError::Corrupt) }
        };
        stream::iter(first..self.chunks.len()).map(open).buffered(self.read_ahead).boxed()
    }

    async fn read(&self, mut offset: u64, length: usize) -> Result<Vec<u8>> {
        let mut data = Vec::new();
        while data.len() < length {
            let (chunk, part) = (self.chunk(self.index_at(offset)).await?, self.part_at(offset));
            let wanted = usize::try_from(part.end - offset).unwrap_or(usize::MAX).min(length - data.len());
            let piece = chunk.read_at(offset - part.start, wanted).await?;
            if data.is_empty() {
                data = piece;
            } else {
                data.extend(piece);
            }
            offset += wanted as u64;
        }
        Ok(data)
    }
}

#[async_trait]
impl BlobFile for ChunkedFile {
    fn size(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    fn part_at(&self, offset: u64) -> Range<u64> {
        let index = self.index_at(offset);
        self.ends
            .get(index)
            .zip(self.chunks.get(index))
            .map_or(offset..offset, |(end, chunk)| end - chunk.size..*end)
    }

    async fn read_at(self: Arc<Self>, offset: u64, length: usize) -> Result<Vec<u8>> {
        self.read(offset, length).await
    }
}
