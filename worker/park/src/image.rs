//! Writes a process's pages to a file, and reads them back.
//!
//! The pages of each process form one zstd frame, which ends with a checksum of its contents. The addresses stay in
//! this program's memory, so a damaged file cannot send bytes to the wrong place.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek, SeekFrom, Write},
};

use crate::{Error, pages::Batch, tracee::Tracee};

/// A compiler's heap shrinks to about a seventh at this level. Higher levels take much longer and gain little.
const COMPRESSION_LEVEL: i32 = 1;

/// The saved pages of one process.
pub struct Image {
    /// A thread of the process.
    thread: Tracee,
    /// The position of the frame in the file.
    offset: u64,
    pub batches: Vec<Batch>,
}

impl Image {
    /// Appends the pages of `batches` to `file`, and calls `on_copied` after each batch.
    pub fn write(
        mut file: &File,
        thread: Tracee,
        batches: Vec<Batch>,
        mut on_copied: impl FnMut(&Batch) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let offset = file.seek(SeekFrom::End(0))?;
        let (mut encoder, mut buffer) = (zstd::Encoder::new(file, COMPRESSION_LEVEL)?, Vec::new());
        encoder.include_checksum(true)?;
        for batch in &batches {
            let bytes = sized_for(batch, &mut buffer)?;
            thread.read_ranges(&batch.ranges, bytes)?;
            encoder.write_all(bytes)?;
            on_copied(batch)?;
        }
        encoder.finish()?;
        Ok(Self { thread, offset, batches })
    }

    /// Writes the pages back to their process, and fails if they are not as they were saved.
    pub fn restore(&self, mut file: &File) -> Result<(), Error> {
        let damaged = |error| Error::Aborted(format!("its memory cannot be read back: {error}"));
        file.seek(SeekFrom::Start(self.offset))?;
        let mut decoder = zstd::Decoder::with_buffer(BufReader::with_capacity(1 << 17, file))?.single_frame();
        let mut buffer = Vec::new();
        for batch in &self.batches {
            let bytes = sized_for(batch, &mut buffer)?;
            decoder.read_exact(bytes).map_err(damaged)?;
            self.thread.write_ranges(&batch.ranges, bytes)?;
        }
        // The decoder compares the checksum once it reaches the end of the frame.
        match decoder.read(&mut [0]).map_err(damaged)? {
            0 => Ok(()),
            _ => Err(damaged(io::ErrorKind::InvalidData.into())),
        }
    }
}

fn sized_for<'a>(batch: &Batch, buffer: &'a mut Vec<u8>) -> io::Result<&'a mut [u8]> {
    let length = batch.bytes.try_into().map_err(io::Error::other)?;
    if buffer.len() < length {
        *buffer = vec![0; length.next_power_of_two()];
    }
    Ok(&mut buffer[..length])
}
