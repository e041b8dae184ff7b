//! Reading one blob or value. What is damaged is dropped, and none of it is given out.

use std::{io, sync::Arc};

use headroom_proto::{Digest, Instance, limits::CHUNK_BYTES};
use headroom_support::try_blocking;

use super::{
    Result, StoreError,
    database::{Entry, Key},
    files::OpenFile,
    index::Index,
};

/// It stays readable even if it is evicted meanwhile.
#[derive(Clone)]
pub struct Reader(Arc<Source>);

enum Source {
    Memory(Vec<u8>),
    File { file: OpenFile, key: Key, index: Arc<Index> },
}

impl Reader {
    pub(super) fn of_blob(index: &Arc<Index>, instance: &Instance, digest: Digest) -> Result<Option<Self>> {
        if digest.is_empty() {
            return Ok(Some(Self::of_bytes(Vec::new())));
        }
        Ok(Self::open(index, &Key::blob(instance, &digest))?.filter(|reader| reader.size() == digest.size))
    }

    pub(super) fn of_bytes(data: Vec<u8>) -> Self {
        Self(Arc::new(Source::Memory(data)))
    }

    /// This counts as a use.
    pub(super) fn open(index: &Arc<Index>, key: &Key) -> Result<Option<Self>> {
        // It may be evicted, replaced or moved between the look-up and its opening.
        while let Some(entry) = index.use_entries(std::slice::from_ref(key))?.pop().flatten() {
            let reader = Self::of_entry(index, key, &entry)?;
            if reader.is_some() {
                return Ok(reader);
            }
            discard(index, key, &entry)?;
        }
        Ok(None)
    }

    pub(super) fn of_entry(index: &Arc<Index>, key: &Key, entry: &Entry) -> Result<Option<Self>> {
        let source = if let Some(spot) = entry.spot {
            index.packs.read(key, spot, entry.size)?.map(Source::Memory)
        } else {
            index.files.read(entry)?.map(|file| Source::File { file, key: key.clone(), index: index.clone() })
        };
        Ok(source.map(|source| Self(Arc::new(source))))
    }

    pub fn size(&self) -> u64 {
        match &*self.0 {
            Source::Memory(data) => data.len() as u64,
            Source::File { file, .. } => file.checked.size,
        }
    }

    /// How much of the `left` bytes from `offset` to read at once. It stops at the end of a block.
    pub fn next_length(&self, offset: u64, left: u64) -> usize {
        let block = CHUNK_BYTES as u64;
        (block - offset % block)
            .min(left)
            .min(self.size().saturating_sub(offset))
            .try_into()
            .unwrap_or(CHUNK_BYTES)
    }

    /// Exactly `length` bytes from `offset`.
    pub async fn read_at(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        let Source::File { file, .. } = &*self.0 else { return self.read_blocking(offset, length) };
        if let Some(data) = (length <= CHUNK_BYTES).then(|| file.checked.read_now(offset, length)).flatten() {
            return Ok(data);
        }
        let reader = self.clone();
        try_blocking(move || reader.read_blocking(offset, length)).await
    }

    /// `None` if it is corrupt.
    pub(super) fn into_bytes(self) -> Result<Option<Vec<u8>>> {
        let reader = match Arc::try_unwrap(self.0) {
            Ok(Source::Memory(data)) => return Ok(Some(data)),
            source => Self(source.map_or_else(|shared| shared, Arc::new)),
        };
        match reader.read_blocking(0, reader.size().try_into().map_err(io::Error::other)?) {
            Err(StoreError::Corrupt) => Ok(None),
            data => data.map(Some),
        }
    }

    /// Checks it against its checksums, and against its digest if `key` is a blob's.
    pub(super) fn is_sound(&self, key: &Key) -> Result<bool> {
        let expected = key.digest(self.size());
        let mut hasher = expected.map(|digest| digest.function.hasher());
        let mut hash = |data: &[u8]| hasher.iter_mut().for_each(|hasher| hasher.update(data));
        let is_whole = match &*self.0 {
            Source::Memory(data) => {
                hash(data);
                true
            }
            Source::File { file, .. } => file.checked.read_all(hash)?,
        };
        Ok(is_whole && hasher.map(headroom_proto::Hasher::finish) == expected)
    }

    pub(super) fn read_blocking(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        match &*self.0 {
            Source::Memory(data) => {
                let rest = usize::try_from(offset).ok().and_then(|offset| data.get(offset..)?.get(..length));
                Ok(rest.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?.to_vec())
            }
            Source::File { file, key, index } => file.checked.read_at(offset, length)?.map_or_else(
                || {
                    discard(index, key, &Entry { file: file.checked.id.clone(), ..Entry::default() }).and(
                        Err(if index.is_cache {
                            StoreError::Unavailable(
                                "the server's copy of the blob was corrupt, and has been dropped. Try again"
                                    .into(),
                            )
                        } else {
                            StoreError::Corrupt
                        }),
                    )
                },
                Ok,
            ),
        }
    }
}

/// Drops the entry under `key`, unless its bytes are elsewhere by now. Says whether it did.
pub(super) fn discard(index: &Index, key: &Key, entry: &Entry) -> Result<bool> {
    let removed = index.remove(key, |current| current.has_same_bytes(entry))?;
    if removed {
        index.pins.end_lingering();
        let name =
            key.digest(0).map_or("a value or result".into(), |digest| format!("blob {}", digest.short(64)));
        tracing::warn!("dropped {name}, which is corrupt or has lost its file");
    }
    Ok(removed)
}
