//! Holds a file on the server's disk while its checksums are worked out. The store needs a blob's digest beforehand.

use std::{fs::File, io::Write, os::unix::fs::FileExt, path::PathBuf, sync::Arc};

use futures::{Stream, TryStreamExt};
use headroom_proto::{ByteSize, Digest, DigestFunction, Instance, limits::PIECE_BYTES};
use headroom_store::{Store, StoreError};
use headroom_support::blocking;

use super::{
    AssetError,
    checksum::{Checksum, Hashers, digest_among},
};

/// A file that has no name, and so is gone once it is dropped or the server dies.
pub struct Spool {
    file: Arc<File>,
    pub size: u64,
    pub checksums: Vec<Checksum>,
}

impl Spool {
    /// Writes `pieces` to a new file in `directory`. Fails with `too_large` as soon as they pass `max_size`.
    pub async fn receive<P: AsRef<[u8]>>(
        directory: PathBuf,
        pieces: impl Stream<Item = Result<P, AssetError>>,
        max_size: ByteSize,
        too_large: impl FnOnce() -> AssetError,
    ) -> Result<Self, AssetError> {
        let file = Arc::new(blocking(|| tempfile::tempfile_in(directory)).await??);
        let (mut pieces, mut hashers, mut size, mut is_done) =
            (std::pin::pin!(pieces), Hashers::default(), 0, false);
        while !is_done {
            let mut buffer = Vec::new();
            while buffer.len() < PIECE_BYTES && !is_done {
                match pieces.try_next().await? {
                    Some(piece) => buffer.extend_from_slice(piece.as_ref()),
                    None => is_done = true,
                }
            }
            size += buffer.len() as u64;
            if size > max_size.0 {
                return Err(too_large());
            }
            let file = file.clone();
            let write = move || {
                hashers.update(&buffer);
                (&*file).write_all(&buffer).map(|()| hashers)
            };
            hashers = blocking(write).await??;
        }
        Ok(Self { file, size, checksums: hashers.finish() })
    }

    pub fn digest(&self, function: DigestFunction) -> Result<Digest, StoreError> {
        Ok(digest_among(&self.checksums, function, self.size)?)
    }

    /// Stores the file as a blob of `instance`, and returns its digest.
    pub async fn store(
        &self,
        store: &Store,
        instance: &Instance,
        function: DigestFunction,
    ) -> Result<Digest, StoreError> {
        let digest = self.digest(function)?;
        if store.contains(instance, digest).await? {
            return Ok(digest);
        }
        let mut upload = store.upload(instance, digest)?;
        while upload.received() < self.size {
            let (file, offset) = (self.file.clone(), upload.received());
            let mut data =
                vec![0; usize::try_from(self.size - offset).unwrap_or(usize::MAX).min(PIECE_BYTES)];
            let read = move || file.read_exact_at(&mut data, offset).map(|()| data);
            upload.append(blocking(read).await??.into()).await?;
        }
        upload.commit().await.map(|()| digest)
    }
}
