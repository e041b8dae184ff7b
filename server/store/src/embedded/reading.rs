//! Opens entries for reading. An entry that is damaged is dropped, and none of it is given out.

use std::sync::Arc;

use async_trait::async_trait;
use headroom_proto::{Digest, Instance, limits::PIECE_BYTES};
use headroom_support::try_blocking;

use super::{database::Entry, files::OpenFile, index::Index};
use crate::{
    error::{Result, StoreError},
    key::Key,
    reader::{BlobFile, LocalFile, Reader},
};

struct EntryFile {
    file: OpenFile,
    key: Key,
    index: Arc<Index>,
}

impl Index {
    /// Opens a blob, which counts as a use. A blob of another size counts as missing.
    pub fn open_blob(self: &Arc<Self>, instance: &Instance, digest: Digest) -> Result<Option<Reader>> {
        if digest.is_empty() {
            return Ok(Some(Reader::from_bytes(Vec::new())));
        }
        Ok(self.open_key(&Key::blob(instance, &digest))?.filter(|reader| reader.size() == digest.size))
    }

    /// Opens the entry under `key`, which counts as a use.
    pub fn open_key(self: &Arc<Self>, key: &Key) -> Result<Option<Reader>> {
        // The entry may be evicted, replaced or moved between the look-up and the opening.
        while let Some(entry) = self.look_up(std::slice::from_ref(key))?.pop().flatten() {
            let reader = self.open_entry(key, &entry)?;
            if reader.is_some() {
                return Ok(reader);
            }
            self.discard(key, &entry)?;
        }
        Ok(None)
    }

    /// Opens the bytes of `entry`, which does not count as a use. Returns `None` if they are gone.
    pub fn open_entry(self: &Arc<Self>, key: &Key, entry: &Entry) -> Result<Option<Reader>> {
        if let Some(location) = entry.location {
            return Ok(self.packs.read(key, location, entry.size)?.map(Reader::from_bytes));
        }
        let file = self.files.read(entry)?;
        Ok(file.map(|file| Reader::from_file(EntryFile { file, key: key.clone(), index: self.clone() })))
    }

    /// Does the same as [`Self::open_entry`], and also returns `None` if any of the bytes are damaged.
    pub fn open_verified(self: &Arc<Self>, key: &Key, entry: &Entry) -> Result<Option<Reader>> {
        match self.open_entry(key, entry)? {
            Some(reader) if reader.is_intact(key)? => Ok(Some(reader)),
            _ => Ok(None),
        }
    }
}

#[async_trait]
impl BlobFile for EntryFile {
    fn size(&self) -> u64 {
        self.file.checked.size
    }

    async fn read_at(self: Arc<Self>, offset: u64, length: usize) -> Result<Vec<u8>> {
        if length <= PIECE_BYTES
            && let Some(data) = self.file.checked.read_nonblocking(offset, length)
        {
            return Ok(data);
        }
        try_blocking(move || self.read_blocking(offset, length)).await
    }

    fn as_local(&self) -> Option<&dyn LocalFile> {
        Some(self)
    }
}

impl LocalFile for EntryFile {
    fn read_blocking(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        if let Some(data) = self.file.checked.read_at(offset, length)? {
            return Ok(data);
        }
        self.index.discard(&self.key, &Entry { file: self.file.checked.id.clone(), ..Entry::default() })?;
        Err(if self.index.is_cache {
            StoreError::Unavailable(
                "the server's copy of the blob was corrupt, and has been dropped. Try again".into(),
            )
        } else {
            StoreError::Corrupt
        })
    }

    fn visit_blocks(&self, visit: &mut dyn FnMut(&[u8])) -> Result<bool> {
        Ok(self.file.checked.read_all(visit)?)
    }
}
