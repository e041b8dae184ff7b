//! Holds what the server, the workers and the command line must agree on about container images.

use prost::Message;

use crate::{Digest, DigestFunction, Invalid, invalid, platform::Facts, quoted, v1};

/// An action in an image that has only this argument prints a [`v1::Survey`] of the image.
pub const SURVEY_COMMAND: &str = "headroom-survey";
const MAX_LAYERS: usize = 256;
const MAX_ENVIRONMENT_BYTES: usize = 128 << 10;

impl v1::Layer {
    /// Describes the layer that a manifest lists with this digest, such as `sha256:1f3a…`, and this size.
    pub fn from_descriptor(digest: &str, size: i64) -> Result<Self, Invalid> {
        let hash = digest.strip_prefix("sha256:");
        let hash =
            hash.ok_or_else(|| invalid!("the layer {} is not named by its SHA-256", quoted(digest)))?;
        Digest::new(DigestFunction::Sha256, hash, size).map(Self::from)
    }

    /// Returns the digest under which the store has the layer.
    pub fn digest(&self) -> Result<Digest, Invalid> {
        Digest::new(DigestFunction::Sha256, &self.sha256, self.size_bytes.cast_signed())
    }
}

impl From<Digest> for v1::Layer {
    fn from(digest: Digest) -> Self {
        Self { sha256: digest.short(64), size_bytes: digest.size }
    }
}

impl v1::Image {
    /// Returns the digests of the layers. Fails if the image is malformed or beyond the limits.
    pub fn layer_digests(&self) -> Result<Vec<Digest>, Invalid> {
        if !(1..=MAX_LAYERS).contains(&self.layers.len()) {
            return Err(invalid!(
                "an image has 1 to {MAX_LAYERS} layers, but this has {}",
                self.layers.len()
            ));
        }
        if self.environment.iter().map(String::len).sum::<usize>() > MAX_ENVIRONMENT_BYTES
            || self.environment.iter().any(|variable| variable.contains('\0'))
        {
            return Err(invalid!("the image's variables take over 128 KiB, or hold a NUL"));
        }
        self.layers.iter().map(v1::Layer::digest).collect()
    }

    /// Returns a digest of all that an action can see of the image, which is its layers and its variables.
    pub fn content_digest(&self) -> String {
        let content =
            Self { layers: self.layers.clone(), environment: self.environment.clone(), ..Self::default() };
        format!("sha256:{}", DigestFunction::Sha256.digest(&content.encode_to_vec()).short(64))
    }

    /// Returns the size of the layers as they are stored.
    pub fn size_bytes(&self) -> u64 {
        self.layers.iter().fold(0, |sum, layer| sum.saturating_add(layer.size_bytes))
    }
}

/// Returns an image's architecture, such as `amd64`, as the fact `arch` spells it.
pub fn canonical_arch(architecture: &str) -> Result<String, Invalid> {
    Ok(Facts::parse([("arch", architecture)])?.get("arch").unwrap_or_default().into())
}
