//! Reading one blob.

use std::{fs::File, io, os::unix::fs::FileExt, sync::Arc};

use headroom_proto::{Digest, DigestFunction, Instance};

use super::{Result, blocking, database::Key, index::Index};

/// An open blob. It stays readable even if it is evicted meanwhile.
pub struct Reader(Source);

enum Source {
    Memory(Vec<u8>),
    File { file: Arc<File>, size: u64 },
}

impl Reader {
    pub(super) fn open(index: &Index, instance: &Instance, digest: Digest) -> Result<Option<Self>> {
        if digest.is_empty() {
            return Ok(Some(Self(Source::Memory(Vec::new()))));
        }
        let key = Key::blob(instance, &digest);
        loop {
            let entry = index.use_entries(std::slice::from_ref(&key))?.pop().flatten();
            let Some(entry) = entry.filter(|entry| entry.size == digest.size) else { return Ok(None) };
            if entry.file.is_empty() {
                return Ok(index.inline_data(&key)?.map(|data| Self(Source::Memory(data))));
            }
            match index.files.read(&entry.file) {
                Ok(file) if file.metadata()?.len() == entry.size => {
                    return Ok(Some(Self(Source::File { file: Arc::new(file), size: entry.size })));
                }
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
                // Unless the file is damaged, it was evicted or replaced since the look-up.
                _ if index.remove(&key, |current| current.file == entry.file)? => {
                    tracing::warn!("dropped blob {digest}, whose file is missing or has the wrong size");
                }
                _ => {}
            }
        }
    }

    /// Exactly `length` bytes from `offset`.
    pub async fn read_at(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        match &self.0 {
            Source::Memory(data) => {
                let rest = usize::try_from(offset).ok().and_then(|offset| data.get(offset..)?.get(..length));
                Ok(rest.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?.to_vec())
            }
            Source::File { file, .. } => {
                let file = file.clone();
                blocking(move || read_exactly(&file, offset, length)).await
            }
        }
    }

    pub(super) fn into_bytes(self) -> Result<Vec<u8>> {
        match self.0 {
            Source::Memory(data) => Ok(data),
            Source::File { file, size } => read_exactly(&file, 0, size.try_into().map_err(io::Error::other)?),
        }
    }

    pub(super) fn hash(self, function: DigestFunction) -> io::Result<Digest> {
        match self.0 {
            Source::Memory(data) => Ok(function.digest(&data)),
            Source::File { file, .. } => function.hasher().read_all(&*file),
        }
    }
}

fn read_exactly(file: &File, offset: u64, length: usize) -> Result<Vec<u8>> {
    let mut data = vec![0; length];
    file.read_exact_at(&mut data, offset)?;
    Ok(data)
}
