//! Names what is stored. Both back ends store these keys, so their layout is part of the data format.

use std::sync::LazyLock;

use headroom_proto::{Digest, DigestFunction, Instance};

/// The length of the part of a [`Key`] that follows its scope.
const SUFFIX_BYTES: usize = 34;

/// Returns the scope of `instance`, which starts each of its keys: the length of its name, and then the name.
pub fn scope(instance: &Instance) -> Vec<u8> {
    let name = instance.as_str().as_bytes();
    let mut scope = Vec::with_capacity(1 + name.len() + SUFFIX_BYTES);
    scope.push(u8::try_from(name.len()).unwrap_or(u8::MAX));
    scope.extend(name);
    scope
}

/// The scope of the archives, which are outside the store's size limit and are never evicted.
pub static ARCHIVES_SCOPE: LazyLock<Vec<u8>> = LazyLock::new(|| scope(&Instance::archives()));

/// Returns roughly how many bytes an entry takes beside its data. Its key is stored twice in the database, and once in
/// its record.
pub fn entry_overhead(scope: &[u8]) -> u64 {
    192 + 3 * instance_name(scope).len() as u64
}

/// Returns the name of the instance whose scope is `scope`.
pub fn instance_name(scope: &[u8]) -> &str {
    std::str::from_utf8(scope.get(1..).unwrap_or_default()).unwrap_or_default()
}

/// The name of a blob, a manifest, a result, a value or a link: the instance's [`scope`], a kind, the digest function and the hash. A key
/// leaves out the size, which HTTP clients do not send.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Key(pub Box<[u8]>);

impl Key {
    pub fn blob(instance: &Instance, digest: &Digest) -> Self {
        Self::new(instance, b'b', digest)
    }

    pub fn blobs(instance: &Instance, digests: &[Digest]) -> Vec<Self> {
        digests.iter().map(|digest| Self::blob(instance, digest)).collect()
    }

    /// Returns the key of the list of a blob's chunks.
    pub fn manifest(instance: &Instance, blob: &Digest) -> Self {
        Self::new(instance, b'm', blob)
    }

    pub fn result(instance: &Instance, action: &Digest) -> Self {
        Self::new(instance, b'r', action)
    }

    pub fn value(instance: &Instance, name: &str) -> Self {
        Self::new(instance, b'v', &DigestFunction::Sha256.digest(name.as_bytes()))
    }

    /// Returns the key whose presence lets the instance of `scope` use the blob that `group` stores under `digest`.
    pub fn link(scope: &[u8], group: &Instance, digest: &Digest) -> Self {
        let target = DigestFunction::Sha256.digest(&Self::blob(group, digest).0);
        Self::in_scope(scope.into(), b'l', &target)
    }

    fn new(instance: &Instance, kind: u8, digest: &Digest) -> Self {
        Self::in_scope(scope(instance), kind, digest)
    }

    fn in_scope(mut key: Vec<u8>, kind: u8, digest: &Digest) -> Self {
        let function = match digest.function {
            DigestFunction::Sha256 => b's',
            DigestFunction::Blake3 => b'3',
        };
        key.extend([kind, function]);
        key.extend(digest.hash);
        Self(key.into())
    }

    pub fn scope(&self) -> &[u8] {
        self.0.split_last_chunk::<SUFFIX_BYTES>().map_or(&[], |(scope, _)| scope)
    }

    pub fn is_blob(&self) -> bool {
        self.digest(0).is_some()
    }

    pub fn is_result_or_manifest(&self) -> bool {
        matches!(self.0.get(self.scope().len()), Some(b'r' | b'm'))
    }

    /// Returns the digest of the blob under this key, given its size, or `None` if the key is not a blob's.
    pub fn digest(&self, size: u64) -> Option<Digest> {
        let (start, hash) = self.0.split_last_chunk()?;
        let function = match start.last_chunk()? {
            b"bs" => DigestFunction::Sha256,
            b"b3" => DigestFunction::Blake3,
            _ => return None,
        };
        Some(Digest { function, hash: *hash, size })
    }
}

/// A blob or a value that an HTTP client reads or writes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Item {
    /// A blob in the CAS. The digest's size is not known, and is ignored.
    Blob(Digest),
    /// Any bytes, under a name that the client chooses.
    Value(String),
}
