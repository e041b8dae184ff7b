//! Compresses and decompresses zstd for ByteStream and the batch calls, in bounded memory.

use std::io::{self, Write};

use headroom_proto::{Digest, Invalid, compression, invalid};
use zstd::stream::raw::{self, InBuffer, Operation, OutBuffer};

/// A frame may make the decoder keep 32 MiB. Levels up to 20 need no more.
const MAX_WINDOW_LOG: u32 = 25;
const MAX_PIECE_BYTES: usize = 128 * 1024;

/// An encoder that makes a single frame from many pieces, since not every client reads past the end of a frame.
pub struct Compressor(zstd::Encoder<'static, Vec<u8>>);

impl Compressor {
    pub fn new(total_size: u64) -> io::Result<Self> {
        let mut encoder = zstd::Encoder::new(Vec::new(), compression::LEVEL)?;
        encoder.set_pledged_src_size(Some(total_size))?;
        Ok(Self(encoder))
    }

    /// Compresses `data`, and ends the frame if it is the `last`. Returns the bytes that are ready to send, which may
    /// be none yet.
    pub fn push(&mut self, data: &[u8], last: bool) -> io::Result<Vec<u8>> {
        self.0.write_all(data)?;
        if last {
            self.0.do_finish()?;
        }
        Ok(std::mem::take(self.0.get_mut()))
    }
}

/// A decoder that expands an upload one piece at a time.
pub struct Decompressor {
    decoder: raw::Decoder<'static>,
    piece: Vec<u8>,
    /// The last piece was full, so the decoder may hold more.
    has_more: bool,
    /// At most this many more compressed bytes may come. Frames that expand to nothing could otherwise go on for ever.
    remaining_input_bytes: u64,
}

impl Decompressor {
    pub fn new(blob_size: u64) -> io::Result<Self> {
        let piece_size =
            usize::try_from(blob_size).map_or(MAX_PIECE_BYTES, |size| size.clamp(64, MAX_PIECE_BYTES));
        let mut decoder = raw::Decoder::new()?;
        decoder.set_parameter(raw::DParameter::WindowLogMax(MAX_WINDOW_LOG))?;
        Ok(Self {
            decoder,
            piece: vec![0; piece_size],
            has_more: false,
            remaining_input_bytes: blob_size.saturating_mul(2).saturating_add(4096),
        })
    }

    /// Returns the next piece that `input` expands to, or `None` once `input` is used up.
    pub fn next(&mut self, input: &mut &[u8]) -> Result<Option<&[u8]>, Invalid> {
        if input.is_empty() && !self.has_more {
            return Ok(None);
        }
        let (mut source, mut sink) = (InBuffer::around(input), OutBuffer::around(self.piece.as_mut_slice()));
        self.decoder.run(&mut source, &mut sink).map_err(|error| {
            invalid!("the data is not valid zstd with a window of at most 32 MiB: {error}")
        })?;
        let (read, written) = (source.pos(), sink.pos());
        self.remaining_input_bytes =
            (self.remaining_input_bytes.checked_sub(read as u64)).ok_or_else(|| {
                invalid!("the compressed data is over twice as long as its digest says that the blob is")
            })?;
        *input = &input[read..];
        self.has_more = written == self.piece.len();
        Ok(Some(&self.piece[..written]))
    }
}

/// Expands a whole blob. The caller must bound the size in `digest`.
pub fn decompress(digest: Digest, data: &[u8]) -> Result<Vec<u8>, Invalid> {
    compression::decompress(data, digest.size)
        .map_err(|error| invalid!("the data is not valid zstd of the size in its digest {digest}: {error}"))
}
