//! Parses and formats resource names: the names of the ByteStream API, and the paths of the HTTP cache.

use crate::{Digest, DigestFunction, Instance, Invalid, invalid, quoted};

/// The name of a blob in the ByteStream API.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct BlobName {
    /// The instance that holds the blob.
    pub instance: Instance,
    /// The digest of the uncompressed blob.
    pub digest: Digest,
    /// True if the data travels compressed with zstd.
    pub compressed: bool,
}

/// The name of one client's upload of one blob.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct UploadName {
    /// The id that the client chose for the upload, which is usually a UUID.
    pub id: String,
    /// The blob that is uploaded.
    pub blob: BlobName,
}

const BLOB_FORM: &str = "blobs/[blake3/]HASH/SIZE, or compressed-blobs/zstd/[blake3/]HASH/SIZE";

impl BlobName {
    /// Parses the resource name of a Read call.
    pub fn parse(name: &str) -> Result<Self, Invalid> {
        let parse = || {
            let (instance, rest) = split_instance(name, &["blobs", "compressed-blobs"])?;
            let mut parts = rest.split('/');
            let blob = Self::from_parts(instance, &mut parts)?;
            match parts.next() {
                None => Ok(blob),
                Some(_) => Err(invalid!("it goes on after the size")),
            }
        };
        parse().map_err(|error| malformed(name, &error, "[INSTANCE/]"))
    }

    fn from_parts<'a>(
        instance: Instance,
        parts: &mut impl Iterator<Item = &'a str>,
    ) -> Result<Self, Invalid> {
        let mut next = |what: &str| parts.next().ok_or_else(|| invalid!("it ends before the {what}"));
        let compressed = match next("word \"blobs\"")? {
            "blobs" => false,
            "compressed-blobs" => match next("compressor")? {
                "zstd" => true,
                other => return Err(invalid!("compressor {} is not supported", quoted(other))),
            },
            other => return Err(invalid!("{} stands where \"blobs\" should", quoted(other))),
        };
        let (function, hash) = match next("hash")? {
            "blake3" => (DigestFunction::Blake3, next("hash")?),
            "sha256" => (DigestFunction::Sha256, next("hash")?),
            hash => (DigestFunction::Sha256, hash),
        };
        let unsized_digest = Digest::new(function, hash, 0)?;
        let size = next("size")?;
        let size = (size.parse::<i64>().ok())
            .and_then(|size| u64::try_from(size).ok())
            .ok_or_else(|| invalid!("size {} is not a number of bytes", quoted(size)))?;
        Ok(Self { instance, digest: Digest { size, ..unsized_digest }, compressed })
    }

    /// Returns the resource name for a Read of this blob.
    pub fn to_read(&self) -> String {
        format!("{}{}", self.instance.prefix(), self.tail())
    }

    /// Returns the resource name for a Write of this blob, as the upload `id`.
    pub fn to_write(&self, id: &str) -> String {
        format!("{}uploads/{id}/{}", self.instance.prefix(), self.tail())
    }

    fn tail(&self) -> String {
        let kind = if self.compressed { "compressed-blobs/zstd" } else { "blobs" };
        match self.digest.function {
            DigestFunction::Sha256 => format!("{kind}/{}", self.digest),
            DigestFunction::Blake3 => format!("{kind}/blake3/{}", self.digest),
        }
    }
}

impl UploadName {
    /// Parses the resource name of a Write call. Anything after the size is the client's own metadata, and is ignored.
    pub fn parse(name: &str) -> Result<Self, Invalid> {
        let parse = || {
            let (instance, rest) = split_instance(name, &["uploads"])?;
            let mut parts = rest.split('/').skip(1);
            let id = (parts.next())
                .filter(|id| (1..=128).contains(&id.len()))
                .ok_or_else(|| invalid!("its UUID is missing or too long"))?;
            Ok(Self { id: id.to_owned(), blob: BlobName::from_parts(instance, &mut parts)? })
        };
        parse().map_err(|error| malformed(name, &error, "[INSTANCE/]uploads/UUID/ and then "))
    }
}

/// The entry that a path of the HTTP cache names. Paths carry no size, so each digest has a size of zero.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum HttpName {
    /// An entry of the action cache, at `ac/HASH`.
    Result(Digest),
    /// A blob of the CAS, at `cas/HASH`.
    Blob(Digest),
    /// A value, at `kv/KEY`. The key is empty, or ends in a slash, for what a WebDAV client takes to be a directory.
    Value(String),
}

impl HttpName {
    /// Parses a path that has been percent-decoded. Returns `None` if the path does not belong to the cache.
    pub fn parse(path: &str) -> Result<Option<(Instance, Self)>, Invalid> {
        let parts: Vec<_> = path.split('/').filter(|part| !part.is_empty()).collect();
        let digest = |hash| Digest::new(DigestFunction::Sha256, hash, 0);
        // The "kv" segment is looked for first, since ccache can put "ac" in its keys.
        let (instance, name) = match (parts.iter().position(|part| *part == "kv"), &parts[..]) {
            (Some(index), _) => {
                let key = parts[index + 1..].join("/");
                let end = if path.ends_with('/') && !key.is_empty() { "/" } else { "" };
                (&parts[..index], Self::Value(key + end))
            }
            (None, [instance @ .., "ac", hash]) => (instance, Self::Result(digest(hash)?)),
            (None, [instance @ .., "cas", hash]) => (instance, Self::Blob(digest(hash)?)),
            _ => return Ok(None),
        };
        Ok(Some((instance.join("/").parse()?, name)))
    }
}

/// Splits `name` before the first segment that is one of `keywords`.
fn split_instance<'a>(name: &'a str, keywords: &[&str]) -> Result<(Instance, &'a str), Invalid> {
    let mut start = 0;
    for part in name.split('/') {
        if keywords.contains(&part) {
            return Ok((name[..start].parse()?, &name[start..]));
        }
        start += part.len() + 1;
    }
    Err(invalid!("it has no {:?} segment", keywords[0]))
}

fn malformed(name: &str, error: &Invalid, prefix: &str) -> Invalid {
    invalid!("resource name {} is malformed: {error}. The form is {prefix}{BLOB_FORM}", quoted(name))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const HASH: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

    #[test]
    fn malformed_names_say_why() {
        for (name, cause) in [
            ("", "no \"blobs\" segment"),
            ("blobs", "ends before the hash"),
            ("blobs/HASH", "ends before the size"),
            ("blobs/HASH/-3", "size \"-3\""),
            ("blobs/HASH/3/more", "goes on after"),
            ("blobs/abc/3", "64 hex digits"),
            ("blobs/sha512/HASH/3", "\"sha512\""),
            ("compressed-blobs/gzip/HASH/3", "\"gzip\" is not supported"),
            ("uploads/u/blobs/HASH/3", "reserved word \"uploads\""),
        ] {
            let error = BlobName::parse(&name.replace("HASH", HASH)).unwrap_err();
            assert!(error.0.contains(cause), "{name}: {error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn names_survive_a_round_trip(
            instance in "([a-z]{1,4}(/[a-z]{1,4}){0,3})?", data: Vec<u8>, blake3: bool, compressed: bool,
        ) {
            let digest = DigestFunction::ALL[usize::from(blake3)].digest(&data);
            let blob = BlobName { instance: instance.parse().unwrap(), digest, compressed };
            prop_assert_eq!(&BlobName::parse(&blob.to_read()).unwrap(), &blob);
            let upload = UploadName::parse(&format!("{}/any/blobs/thing", blob.to_write("u"))).unwrap();
            prop_assert_eq!(upload, UploadName { id: "u".into(), blob });
        }

        #[test]
        fn http_paths_give_their_instance_and_name(instance in "([a-j]{1,4}(/[a-j]{1,4}){0,3})?", key in "(ac|kv|[a-z.]{1,3})(/(ac|cas|x)){0,3}/?") {
            let parse = |rest: String| HttpName::parse(&format!("/{instance}/{rest}")).unwrap().unwrap();
            let (expected, digest) = (instance.parse::<Instance>().unwrap(), Digest::new(DigestFunction::Sha256, HASH, 0).unwrap());
            prop_assert_eq!(parse(format!("ac/{HASH}")), (expected.clone(), HttpName::Result(digest)));
            prop_assert_eq!(parse(format!("cas/{HASH}")), (expected.clone(), HttpName::Blob(digest)));
            prop_assert_eq!(parse(format!("kv/{key}")), (expected, HttpName::Value(key)));
        }

        #[test]
        fn names_without_a_hash_are_refused(name in "(uploads|blobs|compressed-blobs|zstd|blake3|é|7|/){0,12}") {
            prop_assert!(BlobName::parse(&name).is_err() && UploadName::parse(&name).is_err());
        }
    }
}
