//! Defines the layout of a blob's file: its blocks, and then a CRC-32 of each.
//!
//! The checksums let any part be checked before it is sent, which the digest of the whole does not allow. A block may be
//! a zstd frame. The file's entry then lists where each block ends, and a block is compressed if it is shorter than its
//! share of the blob.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::FileExt,
};

use crc32fast::Hasher;
use headroom_proto::{compression, limits::PIECE_BYTES};
use rustix::io::{ReadWriteFlags, preadv2};

/// The size of a checksummed block, which is part of the data format. A whole read takes one block at a time.
const BLOCK_BYTES: u64 = 256 * 1024;
const _: () = assert!(PIECE_BYTES as u64 == BLOCK_BYTES);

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

/// Writes a blob's bytes in this layout.
pub struct BlockWriter {
    id: Vec<u8>,
    size: u64,
    sums: Vec<u8>,
    open_block: OpenBlock,
    block_ends: Vec<u64>,
}

enum OpenBlock {
    /// The block's bytes go straight to the file, and this is their checksum so far.
    Plain(Hasher),
    /// The block's bytes wait here until it is full.
    ToCompress(Vec<u8>),
}

impl BlockWriter {
    pub fn new(id: &[u8], compresses: bool) -> Self {
        let open_block =
            if compresses { OpenBlock::ToCompress(Vec::new()) } else { OpenBlock::Plain(hasher(id, 0)) };
        Self { id: id.into(), size: 0, sums: Vec::new(), open_block, block_ends: Vec::new() }
    }

    /// Returns how many of the blob's bytes have been given.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn write(&mut self, mut file: &File, mut data: &[u8]) -> io::Result<()> {
        if matches!(self.open_block, OpenBlock::Plain(_)) {
            file.write_all(data)?;
        }
        while !data.is_empty() {
            let left_in_block = usize::try_from(BLOCK_BYTES - self.size % BLOCK_BYTES).unwrap_or(usize::MAX);
            let (piece, rest) = data.split_at(left_in_block.min(data.len()));
            match &mut self.open_block {
                OpenBlock::Plain(sum) => sum.update(piece),
                OpenBlock::ToCompress(block) => block.extend_from_slice(piece),
            }
            (self.size, data) = (self.size + piece.len() as u64, rest);
            if self.size.is_multiple_of(BLOCK_BYTES) {
                self.end_block(file)?;
            }
        }
        Ok(())
    }

    /// Ends the file with its checksums. Returns where each block ends, or nothing if none is compressed.
    pub fn finish(&mut self, mut file: &File) -> io::Result<Vec<u64>> {
        if !self.size.is_multiple_of(BLOCK_BYTES) {
            self.end_block(file)?;
        }
        file.write_all(&self.sums)?;
        let block_ends = std::mem::take(&mut self.block_ends);
        Ok(if block_ends.last() == Some(&self.size) { Vec::new() } else { block_ends })
    }

    fn end_block(&mut self, mut file: &File) -> io::Result<()> {
        let number = self.sums.len() as u64 / 4;
        let sum = match &mut self.open_block {
            OpenBlock::Plain(sum) => std::mem::replace(sum, hasher(&self.id, number + 1)),
            OpenBlock::ToCompress(block) => {
                let (compressed, mut sum) = (compression::compress(block), hasher(&self.id, number));
                let stored = compressed.as_ref().unwrap_or(block);
                file.write_all(stored)?;
                sum.update(stored);
                self.block_ends.push(self.block_ends.last().unwrap_or(&0) + stored.len() as u64);
                block.clear();
                sum
            }
        };
        self.sums.extend(sum.finalize().to_le_bytes());
        Ok(())
    }
}

/// An open file that holds a blob of `size` bytes.
pub struct CheckedFile {
    pub file: File,
    pub id: Vec<u8>,
    pub size: u64,
    pub block_ends: Vec<u64>,
}

impl CheckedFile {
    pub fn has_right_length(&self) -> io::Result<bool> {
        let blocks = self.size.div_ceil(BLOCK_BYTES);
        Ok(self.file.metadata()?.len() == self.start_of(blocks) + 4 * blocks)
    }

    /// Reads exactly `length` bytes from `offset`. Returns `None` if the file is damaged there.
    pub fn read_at(&self, offset: u64, length: usize) -> io::Result<Option<Vec<u8>>> {
        self.read_with(offset, length, File::read_exact_at)
    }

    /// Does the same as [`Self::read_at`] without blocking. Returns `None` also if the kernel lacks the bytes in
    /// memory, or if they would have to be expanded.
    pub fn read_nonblocking(&self, offset: u64, length: usize) -> Option<Vec<u8>> {
        self.block_ends.is_empty().then(|| self.read_with(offset, length, read_from_page_cache).ok())??
    }

    /// Returns where `block` starts in the file. The checksums start where a block after the last would.
    fn start_of(&self, block: u64) -> u64 {
        let end_of_previous =
            usize::try_from(block).ok().and_then(|block| self.block_ends.get(block.checked_sub(1)?));
        end_of_previous.copied().unwrap_or((block * BLOCK_BYTES).min(self.size))
    }

    fn read_with(
        &self,
        offset: u64,
        length: usize,
        read: fn(&File, &mut [u8], u64) -> io::Result<()>,
    ) -> io::Result<Option<Vec<u8>>> {
        let end = offset.saturating_add(length as u64);
        if end > self.size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let mut data = Vec::new();
        for number in offset / BLOCK_BYTES..end.div_ceil(BLOCK_BYTES) {
            match self.read_block(number, read)? {
                None => return Ok(None),
                Some(block) if data.is_empty() => data = block,
                Some(block) => data.extend(block),
            }
        }
        data.drain(..usize::try_from(offset % BLOCK_BYTES).map_err(io::Error::other)?.min(data.len()));
        data.truncate(length);
        Ok(Some(data))
    }

    fn read_block(
        &self,
        number: u64,
        read: fn(&File, &mut [u8], u64) -> io::Result<()>,
    ) -> io::Result<Option<Vec<u8>>> {
        let (start, size) = (self.start_of(number), BLOCK_BYTES.min(self.size - number * BLOCK_BYTES));
        let length = self.start_of(number + 1).saturating_sub(start).min(size);
        let (mut stored, mut sum) = (vec![0; length.try_into().map_err(io::Error::other)?], [0; 4]);
        let sums_start = self.start_of(self.size.div_ceil(BLOCK_BYTES));
        match read(&self.file, &mut sum, sums_start + 4 * number)
            .and_then(|()| read(&self.file, &mut stored, start))
        {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
            // EIO means a bad sector.
            Err(error) if rustix::io::Errno::from_io_error(&error) == Some(rustix::io::Errno::IO) => {
                return Ok(None);
            }
            read => read?,
        }
        let mut hasher = hasher(&self.id, number);
        hasher.update(&stored);
        if hasher.finalize() != u32::from_le_bytes(sum) {
            return Ok(None);
        }
        let block = if length < size { compression::decompress(&stored, size).ok() } else { Some(stored) };
        Ok(block.filter(|block| block.len() as u64 == size))
    }

    /// Passes each block to `visit`. Returns false if a block is damaged.
    pub fn read_all(&self, mut visit: impl FnMut(&[u8])) -> io::Result<bool> {
        for offset in (0..self.size).step_by(PIECE_BYTES) {
            let length = usize::try_from(self.size - offset).unwrap_or(usize::MAX).min(PIECE_BYTES);
            let Some(block) = self.read_at(offset, length)? else { return Ok(false) };
            visit(&block);
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_read_gives_the_right_bytes_or_none(
            size in prop_oneof![Just(PIECE_BYTES), Just(2 * PIECE_BYTES), 1..3 * PIECE_BYTES],
            compresses: bool,
            piece in 1000..400_000_usize,
            [start, length, flipped]: [prop::sample::Index; 3],
        ) {
            let data: Vec<u8> = (0..251).cycle().take(size).collect();
            let (file, mut writer) = (tempfile::NamedTempFile::new().unwrap(), BlockWriter::new(b"id", compresses));
            data.chunks(piece).for_each(|piece| writer.write(file.as_file(), piece).unwrap());
            let block_ends = writer.finish(file.as_file()).unwrap();
            let stored = std::fs::read(&file).unwrap();
            prop_assert_eq!(stored.len() < size / 2, compresses && size > 1000);
            let file = CheckedFile { file: file.into_file(), id: b"id".into(), size: size as u64, block_ends };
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
