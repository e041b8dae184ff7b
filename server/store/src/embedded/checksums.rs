//! Defines the layout of a blob's file: its bytes, and then a CRC-32 of each block of them.
//!
//! The checksums let any part be checked before it is sent, which the digest of the whole does not allow.

use std::{fs::File, io, os::unix::fs::FileExt};

use crc32fast::Hasher;
use headroom_proto::limits::CHUNK_BYTES;
use rustix::io::{ReadWriteFlags, preadv2};

/// The size of a checksummed block, which is part of the data format. A whole read takes one block at a time.
const BLOCK_BYTES: u64 = 256 * 1024;
const _: () = assert!(CHUNK_BYTES as u64 == BLOCK_BYTES);

/// Starts a block's checksum. The checksum covers the file's id and the block's number, so that an intact block in the
/// wrong place is detected.
fn hasher(id: &[u8], block: u64) -> Hasher {
    let mut hasher = Hasher::new();
    hasher.update(id);
    hasher.update(&block.to_le_bytes());
    hasher
}

/// Reads from the kernel's page cache. Fails in place of waiting for the disk, and always on kernels before 4.14.
pub fn read_from_page_cache(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    let length = preadv2(file, &mut [io::IoSliceMut::new(buffer)], offset, ReadWriteFlags::NOWAIT)?;
    if length == buffer.len() { Ok(()) } else { Err(io::ErrorKind::WouldBlock.into()) }
}

/// The checksums of a file, computed as it is written.
#[derive(Default)]
pub struct Trailer {
    size: u64,
    sums: Vec<u8>,
    open: Hasher,
}

impl Trailer {
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn update(&mut self, id: &[u8], mut data: &[u8]) {
        while !data.is_empty() {
            if self.size.is_multiple_of(BLOCK_BYTES) {
                let full = std::mem::replace(&mut self.open, hasher(id, self.size / BLOCK_BYTES));
                self.sums.extend((self.size > 0).then(|| full.finalize().to_le_bytes()).iter().flatten());
            }
            let left_in_block = usize::try_from(BLOCK_BYTES - self.size % BLOCK_BYTES).unwrap_or(usize::MAX);
            let (piece, rest) = data.split_at(left_in_block.min(data.len()));
            self.open.update(piece);
            (self.size, data) = (self.size + piece.len() as u64, rest);
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        [self.sums.as_slice(), &self.open.clone().finalize().to_le_bytes()].concat()
    }
}

/// An open file of `size` bytes and their checksums.
pub struct CheckedFile {
    pub file: File,
    pub id: Vec<u8>,
    pub size: u64,
}

impl CheckedFile {
    pub fn has_right_length(&self) -> io::Result<bool> {
        Ok(self.file.metadata()?.len() == self.size + 4 * self.size.div_ceil(BLOCK_BYTES))
    }

    /// Reads exactly `length` bytes from `offset`. Returns `None` if the file is damaged there.
    pub fn read_at(&self, offset: u64, length: usize) -> io::Result<Option<Vec<u8>>> {
        self.read_with(offset, length, File::read_exact_at)
    }

    /// Does the same as [`Self::read_at`] without blocking. Returns `None` also if the kernel lacks the bytes in
    /// memory.
    pub fn read_nonblocking(&self, offset: u64, length: usize) -> Option<Vec<u8>> {
        self.read_with(offset, length, read_from_page_cache).ok()?
    }

    fn read_with(
        &self,
        offset: u64,
        length: usize,
        read: fn(&File, &mut [u8], u64) -> io::Result<()>,
    ) -> io::Result<Option<Vec<u8>>> {
        let index = |count: u64| usize::try_from(count).map_err(io::Error::other);
        let end = offset.saturating_add(length as u64);
        if end > self.size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let (first, last) = (offset / BLOCK_BYTES, end.div_ceil(BLOCK_BYTES));
        let mut data = vec![0; index((last * BLOCK_BYTES).min(self.size) - first * BLOCK_BYTES)?];
        let mut sums = vec![0; index(4 * (last - first))?];
        let read = read(&self.file, &mut sums, self.size + 4 * first)
            .and_then(|()| read(&self.file, &mut data, first * BLOCK_BYTES));
        match read {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
            // EIO means a bad sector.
            Err(error) if rustix::io::Errno::from_io_error(&error) == Some(rustix::io::Errno::IO) => {
                return Ok(None);
            }
            read => read?,
        }
        for ((block, bytes), sum) in (first..).zip(data.chunks(CHUNK_BYTES)).zip(sums.as_chunks().0) {
            let mut hasher = hasher(&self.id, block);
            hasher.update(bytes);
            if hasher.finalize() != u32::from_le_bytes(*sum) {
                return Ok(None);
            }
        }
        data.drain(..index(offset - first * BLOCK_BYTES)?);
        data.truncate(length);
        Ok(Some(data))
    }

    /// Passes each block to `visit`. Returns false if a block is damaged.
    pub fn read_all(&self, mut visit: impl FnMut(&[u8])) -> io::Result<bool> {
        for offset in (0..self.size).step_by(CHUNK_BYTES) {
            let length = usize::try_from(self.size - offset).unwrap_or(usize::MAX).min(CHUNK_BYTES);
            let Some(block) = self.read_at(offset, length)? else { return Ok(false) };
            visit(&block);
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_read_gives_the_right_bytes_or_none(
            size in prop_oneof![Just(CHUNK_BYTES), Just(2 * CHUNK_BYTES), 1..3 * CHUNK_BYTES],
            piece in 1000..400_000_usize,
            [start, length, flipped]: [prop::sample::Index; 3],
        ) {
            let data: Vec<u8> = (0..251).cycle().take(size).collect();
            let (mut file, mut trailer) = (tempfile::tempfile().unwrap(), Trailer::default());
            data.chunks(piece).for_each(|piece| trailer.update(b"id", piece));
            let stored = [data.clone(), trailer.to_bytes()].concat();
            file.write_all(&stored).unwrap();
            let file = CheckedFile { file, id: b"id".into(), size: size as u64 };
            let start = start.index(size);
            let wanted = &data[start..=start + length.index(size - start)];
            prop_assert!(file.has_right_length().unwrap());
            prop_assert!(file.read_at(start as u64, wanted.len()).unwrap().is_some_and(|read| read == wanted));

            let flipped = flipped.index(stored.len());
            file.file.write_all_at(&[!stored[flipped]], flipped as u64).unwrap();
            prop_assert!(file.read_at(start as u64, wanted.len()).unwrap().is_none_or(|read| read == wanted));
            prop_assert!(!file.read_all(|_| ()).unwrap());
        }
    }
}
