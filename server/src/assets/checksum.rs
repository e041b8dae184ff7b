//! Parses and computes checksums in the form of Subresource Integrity, such as `sha256-47DEQp…`.

use std::{fmt, str::FromStr};

use base64::{Engine, prelude::BASE64_STANDARD};
use headroom_proto::{Digest, DigestFunction, Invalid, invalid, quoted};
use ring::digest::{self, Context};
use strum::{Display, EnumString};

/// The hash functions that Bazel accepts, the weakest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Display, EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
enum Algorithm {
    Sha1,
    Blake3,
    Sha256,
    Sha384,
    Sha512,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Checksum {
    algorithm: Algorithm,
    hash: Vec<u8>,
}

impl Checksum {
    pub fn of(digest: Digest) -> Self {
        let algorithm =
            if digest.function == DigestFunction::Sha256 { Algorithm::Sha256 } else { Algorithm::Blake3 };
        Self { algorithm, hash: digest.hash.into() }
    }

    /// Returns whether the checksum can stand for one file. Anyone can make two files that have the same SHA-1.
    pub fn is_strong(&self) -> bool {
        self.algorithm != Algorithm::Sha1
    }

    /// Returns the digest of a file of `size` bytes that has this checksum, if `function` is what made the checksum.
    pub fn digest(&self, function: DigestFunction, size: u64) -> Option<Digest> {
        Some(Digest { function, hash: self.hash[..].try_into().ok()?, size })
            .filter(|digest| Self::of(*digest) == *self)
    }

    /// Fails, with both values, unless this is one of the `actual` checksums.
    pub fn check(&self, actual: &[Self]) -> Result<(), String> {
        match actual.iter().find(|actual| actual.algorithm == self.algorithm) {
            Some(actual) if actual == self => Ok(()),
            actual => Err(format!(
                "its {} is {}, and not {}. Check the URL and the checksum",
                self.algorithm,
                hex::encode(actual.map_or(&[][..], |actual| &actual.hash)),
                hex::encode(&self.hash)
            )),
        }
    }
}

impl fmt::Display for Checksum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.algorithm, BASE64_STANDARD.encode(&self.hash))
    }
}

impl FromStr for Checksum {
    type Err = Invalid;

    /// Parses one checksum, or takes the strongest of several.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parse = |word: &str| {
            let (name, encoded) = word.split_once('-')?;
            let (algorithm, hash) = (name.parse().ok()?, BASE64_STANDARD.decode(encoded).ok()?);
            let bytes = match algorithm {
                Algorithm::Sha1 => 20,
                Algorithm::Blake3 | Algorithm::Sha256 => 32,
                Algorithm::Sha384 => 48,
                Algorithm::Sha512 => 64,
            };
            (hash.len() == bytes).then_some(Self { algorithm, hash })
        };
        let strongest = text.split_whitespace().filter_map(parse).max_by_key(|checksum| checksum.algorithm);
        strongest.ok_or_else(|| invalid!("{} is not a checksum such as sha256-BASE64", quoted(text)))
    }
}

/// Computes every kind of checksum of one file, since the next caller may ask for it by another kind.
pub struct Hashers {
    blake3: Box<blake3::Hasher>,
    others: [(Algorithm, Context); 4],
}

impl Default for Hashers {
    fn default() -> Self {
        let others = [
            (Algorithm::Sha1, &digest::SHA1_FOR_LEGACY_USE_ONLY),
            (Algorithm::Sha256, &digest::SHA256),
            (Algorithm::Sha384, &digest::SHA384),
            (Algorithm::Sha512, &digest::SHA512),
        ];
        Self {
            blake3: Box::default(),
            others: others.map(|(algorithm, kind)| (algorithm, Context::new(kind))),
        }
    }
}

impl Hashers {
    pub fn update(&mut self, data: &[u8]) {
        self.blake3.update(data);
        self.others.iter_mut().for_each(|(_, context)| context.update(data));
    }

    pub fn finish(self) -> Vec<Checksum> {
        let blake3 =
            Checksum { algorithm: Algorithm::Blake3, hash: self.blake3.finalize().as_bytes().into() };
        let others = self
            .others
            .map(|(algorithm, context)| Checksum { algorithm, hash: context.finish().as_ref().into() });
        others.into_iter().chain([blake3]).collect()
    }
}

/// Returns the digest that `function` gives a file of `size` bytes which has these `checksums`.
pub fn digest_among(checksums: &[Checksum], function: DigestFunction, size: u64) -> Result<Digest, Invalid> {
    checksums
        .iter()
        .find_map(|checksum| checksum.digest(function, size))
        .ok_or_else(|| invalid!("the file has no such digest"))
}
