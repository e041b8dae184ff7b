//! Defines content digests, and the hash functions that compute them.

use std::fmt;

use crate::{Invalid, invalid, quoted, reapi, reapi::digest_function::Value};

/// A hash function that Headroom supports.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DigestFunction {
    /// SHA-256, which is the default of Bazel and of the Remote Execution API.
    #[default]
    Sha256,
    /// BLAKE3, with a hash of 32 bytes.
    Blake3,
}

impl DigestFunction {
    /// Every supported function.
    pub const ALL: [Self; 2] = [Self::Sha256, Self::Blake3];

    /// Parses a request's `digest_function` field. An unset field means SHA-256.
    pub fn from_wire(value: i32) -> Result<Self, Invalid> {
        let name = match Value::try_from(value) {
            Ok(Value::Unknown | Value::Sha256) => return Ok(Self::Sha256),
            Ok(Value::Blake3) => return Ok(Self::Blake3),
            Ok(other) => other.as_str_name().to_owned(),
            Err(_) => value.to_string(),
        };
        Err(invalid!("digest function {name} is not supported; use SHA256 or BLAKE3"))
    }

    /// Returns this function's number in the Remote Execution API.
    pub fn to_wire(self) -> i32 {
        match self {
            Self::Sha256 => Value::Sha256.into(),
            Self::Blake3 => Value::Blake3.into(),
        }
    }

    /// Returns a hasher for data that arrives in pieces.
    pub fn hasher(self) -> Hasher {
        let state = match self {
            Self::Sha256 => State::Sha256(Box::new(ring::digest::Context::new(&ring::digest::SHA256))),
            Self::Blake3 => State::Blake3(Box::default()),
        };
        Hasher { state, size: 0 }
    }

    /// Computes the digest of `data`.
    pub fn digest(self, data: &[u8]) -> Digest {
        let mut hasher = self.hasher();
        hasher.update(data);
        hasher.finish()
    }

    /// Validates a wire digest that was made with this function. `what` names the field in an error.
    pub fn parse(self, digest: Option<&reapi::Digest>, what: &str) -> Result<Digest, Invalid> {
        let digest = digest.ok_or_else(|| invalid!("{what} is not set"))?;
        Digest::new(self, &digest.hash, digest.size_bytes).map_err(|error| error.within(what))
    }

    /// Parses `HASH/SIZE`, which is how a [`Digest`] is displayed. Returns `None` if `text` is malformed.
    pub fn parse_text(self, text: &str) -> Option<Digest> {
        let (hash, size) = text.split_once('/')?;
        Digest::new(self, hash, size.parse().ok()?).ok()
    }
}

/// The hash and size that identify a blob. It is displayed as `HASH/SIZE`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest {
    /// The function that computed the hash.
    pub function: DigestFunction,
    /// The hash of the blob's contents.
    pub hash: [u8; 32],
    /// The blob's size in bytes.
    pub size: u64,
}

impl Digest {
    /// Makes a digest from its wire fields. Fails unless the hash is 64 hex digits and the size is not negative.
    pub fn new(function: DigestFunction, hex_hash: &str, size: i64) -> Result<Self, Invalid> {
        let mut hash = [0; 32];
        // The length is checked here because the hex library would accept a leading "0x".
        if hex_hash.len() != 64 || hex::decode_to_slice(hex_hash, &mut hash).is_err() {
            return Err(invalid!("hash {} is not the 64 hex digits of SHA-256 or BLAKE3", quoted(hex_hash)));
        }
        let size = u64::try_from(size).map_err(|_| invalid!("size {size} is negative"))?;
        Ok(Self { function, hash, size })
    }

    /// Returns true if this is the digest of the empty blob, which always exists.
    pub fn is_empty(&self) -> bool {
        self.size == 0 && *self == self.function.digest(&[])
    }

    /// Converts this digest to its message in the Remote Execution API.
    pub fn to_wire(&self) -> reapi::Digest {
        reapi::Digest { hash: hex::encode(self.hash), size_bytes: self.wire_size() }
    }

    /// Returns the size as the signed number that the protocols use, saturating at `i64::MAX`.
    pub fn wire_size(&self) -> i64 {
        self.size.try_into().unwrap_or(i64::MAX)
    }

    /// Returns the first eight bytes of the hash, which are enough to recognise a blob where a mistake costs only time.
    pub fn short_hash(&self) -> u64 {
        self.hash.first_chunk().copied().map_or(0, u64::from_le_bytes)
    }

    /// Returns the first `digits` hex digits of the hash, for use in a name or as a checksum.
    pub fn short(&self, digits: usize) -> String {
        format!("{:.digits$}", hex::encode(self.hash))
    }

    /// Checks that `actual`, the digest computed from some data, equals this digest.
    pub fn verify(&self, actual: &Self) -> Result<(), Invalid> {
        if self == actual {
            return Ok(());
        }
        Err(invalid!(
            "the data does not match its digest: it was sent as {self}, but its {:?} hash and size are {actual}. \
             Did the file change while it was being read?",
            self.function
        ))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", hex::encode(self.hash), self.size)
    }
}

/// A hasher that computes a [`Digest`] incrementally.
#[derive(Clone)]
pub struct Hasher {
    state: State,
    size: u64,
}

#[derive(Clone)]
enum State {
    Sha256(Box<ring::digest::Context>),
    Blake3(Box<blake3::Hasher>),
}

impl Hasher {
    /// Adds `data` to the hash.
    pub fn update(&mut self, data: &[u8]) {
        self.size += data.len() as u64;
        match &mut self.state {
            State::Sha256(context) => context.update(data),
            State::Blake3(hasher) => _ = hasher.update(data),
        }
    }

    /// Returns the number of bytes hashed so far.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Returns the digest of all the data that was added.
    pub fn finish(self) -> Digest {
        let (function, hash) = match self.state {
            State::Sha256(context) => {
                let mut hash = [0; 32];
                hash.copy_from_slice(context.finish().as_ref());
                (DigestFunction::Sha256, hash)
            }
            State::Blake3(hasher) => (DigestFunction::Blake3, hasher.finalize().into()),
        };
        Digest { function, hash, size: self.size }
    }

    /// Adds everything that `reader` holds, and returns the digest. This call blocks.
    pub fn read_all(mut self, mut reader: impl std::io::Read) -> std::io::Result<Digest> {
        let mut buffer = vec![0; 64 * 1024];
        loop {
            match reader.read(&mut buffer) {
                Ok(0) => return Ok(self.finish()),
                Ok(count) => self.update(&buffer[..count]),
                Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_published_vectors() {
        assert_eq!(
            DigestFunction::Sha256.digest(b"abc").to_string(),
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad/3"
        );
        assert_eq!(
            DigestFunction::Blake3.digest(b"").to_string(),
            "af1349b9f5f9a1a6a0404dea36dcc9499bcb25c9adc112b7cc9a93cae41f3262/0"
        );
    }

    #[test]
    fn only_the_true_empty_blob_is_empty() {
        let empty = DigestFunction::Sha256.digest(b"");
        assert!(empty.is_empty());
        assert!(!Digest { size: 1, ..empty }.is_empty());
        assert!(!Digest { hash: [0; 32], ..empty }.is_empty());
        assert!(!Digest { function: DigestFunction::Blake3, ..empty }.is_empty());
    }
}
