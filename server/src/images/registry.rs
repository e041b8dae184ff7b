//! Reads one repository of an OCI registry, with no credentials.

use std::time::Duration;

use futures::{Stream, TryStreamExt};
use headroom_proto::{Digest, image::canonical_arch, v1};
use headroom_support::{blocking, text, tls};
use oci_client::{
    Client, Reference, RegistryOperation,
    client::{ClientConfig, ClientProtocol},
    errors::{OciDistributionError, OciErrorCode},
    manifest::{OciImageManifest, OciManifest},
    secrets::RegistryAuth,
};

use super::{error::ImageError, name::ImageName};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A transfer fails once the registry has sent nothing for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// A transfer fails if it takes longer than this, beyond the time that its bytes take at the lowest rate.
const BASE_DEADLINE: Duration = Duration::from_mins(1);
const MIN_BYTES_PER_SECOND: u64 = 64 << 10;
const MAX_CONFIG_BYTES: u64 = 4 << 20;

/// A client for the repository of one image.
pub struct Registry {
    client: Client,
    name: Reference,
}

impl Registry {
    pub async fn new(name: &ImageName, is_plain_http: bool) -> Result<Self, ImageError> {
        let config = ClientConfig {
            protocol: if is_plain_http { ClientProtocol::Http } else { ClientProtocol::Https },
            connect_timeout: Some(CONNECT_TIMEOUT),
            read_timeout: Some(IDLE_TIMEOUT),
            user_agent: concat!("headroom/", env!("CARGO_PKG_VERSION")),
            ..ClientConfig::default()
        };
        // The client takes its cryptography from the process's default. Setting that fails only if it is set already.
        _ = tls::provider().install_default();
        let client = blocking(|| Client::try_from(config)).await.map_err(|error| unreachable(&error))?;
        Ok(Self { client: client.map_err(failed)?, name: name.0.clone() })
    }

    /// Asks which digest the image's tag stands for now.
    pub async fn digest_of_tag(&self) -> Result<String, ImageError> {
        let ask = async {
            // Left to itself, the client would report a token service that is down as a wrong password.
            self.client
                .auth(&self.name, &RegistryAuth::Anonymous, RegistryOperation::Pull)
                .await
                .map_err(failed)?;
            self.client.fetch_manifest_digest(&self.name, &RegistryAuth::Anonymous).await.map_err(failed)
        };
        with_deadline(0, ask).await
    }

    /// Reads the manifest and the config of the image that `digest` is on `arch`.
    pub async fn describe(&self, digest: &str, arch: &str) -> Result<v1::Image, ImageError> {
        let manifest = with_deadline(0, self.manifest_for(digest, arch)).await?;
        let config = v1::Layer::from_descriptor(&manifest.config.digest, manifest.config.size)?.digest()?;
        let config = with_deadline(0, self.read_config(config)).await?;
        let (os, own_arch) = (config["os"].as_str(), config["architecture"].as_str().unwrap_or_default());
        // Tools that make an image from a tar file may leave both out.
        if os.is_some_and(|os| !["", "linux"].contains(&os))
            || !["", arch].contains(&&*canonical_arch(own_arch)?)
        {
            return Err(other_platform(&[format!("{}/{own_arch}", os.unwrap_or_default())], arch));
        }
        let layers =
            manifest.layers.iter().map(|layer| v1::Layer::from_descriptor(&layer.digest, layer.size));
        let variables = config["config"]["Env"].as_array().into_iter().flatten();
        Ok(v1::Image {
            name: self.name.whole(),
            digest: digest.into(),
            arch: arch.into(),
            layers: layers.collect::<Result<_, _>>()?,
            environment: variables.filter_map(|variable| variable.as_str().map(String::from)).collect(),
            ..Default::default()
        })
    }

    /// Streams a blob. The caller checks it against its digest.
    pub async fn blob(
        &self,
        digest: Digest,
    ) -> Result<impl Stream<Item = Result<Vec<u8>, ImageError>> + use<>, ImageError> {
        // A blob is asked for by its digest alone, so that no URL from the manifest is followed.
        let name = format!("sha256:{}", digest.short(64));
        let blob = self.client.pull_blob_stream(&self.name, name.as_str()).await.map_err(failed)?;
        Ok(blob.stream.map_ok(Vec::from).map_err(|error| unreachable(&error)))
    }

    async fn manifest_for(&self, digest: &str, arch: &str) -> Result<OciImageManifest, ImageError> {
        let index = match self.manifest(digest).await? {
            OciManifest::Image(manifest) => return Ok(manifest),
            OciManifest::ImageIndex(index) => index,
        };
        let mut offered = Vec::new();
        for (entry, platform) in
            index.manifests.iter().filter_map(|entry| Some((entry, entry.platform.as_ref()?)))
        {
            let (os, own_arch) = (platform.os.to_string(), platform.architecture.to_string());
            if os == "linux"
                && canonical_arch(&own_arch)? == arch
                && let OciManifest::Image(manifest) = self.manifest(&entry.digest).await?
            {
                return Ok(manifest);
            }
            offered.push(format!("{os}/{own_arch}"));
        }
        Err(other_platform(&offered, arch))
    }

    async fn manifest(&self, digest: &str) -> Result<OciManifest, ImageError> {
        let name = self.name.clone_with_digest(digest.into());
        Ok(self.client.pull_manifest(&name, &RegistryAuth::Anonymous).await.map_err(failed)?.0)
    }

    async fn read_config(&self, digest: Digest) -> Result<serde_json::Value, ImageError> {
        let damaged =
            |why: &dyn std::fmt::Display| ImageError::Refused(format!("its config is damaged: {why}"));
        let (mut pieces, mut config) = (std::pin::pin!(self.blob(digest).await?), Vec::new());
        while (config.len() as u64) < digest.size.min(MAX_CONFIG_BYTES)
            && let Some(piece) = pieces.try_next().await?
        {
            config.extend(piece);
        }
        digest.verify(&digest.function.digest(&config)).map_err(|error| damaged(&error))?;
        serde_json::from_slice(&config).map_err(|error| damaged(&error))
    }
}

/// Awaits the `transfer` of `size` bytes, and fails if the registry is too slow with it.
pub async fn with_deadline<T>(
    size: u64,
    transfer: impl Future<Output = Result<T, ImageError>>,
) -> Result<T, ImageError> {
    let deadline = BASE_DEADLINE.saturating_add(Duration::from_secs(size / MIN_BYTES_PER_SECOND));
    let slow = |_| {
        ImageError::Unreachable("its registry is too slow. Try again, or run `headroom image import`".into())
    };
    tokio::time::timeout(deadline, transfer).await.map_err(slow)?
}

fn other_platform(offered: &[String], arch: &str) -> ImageError {
    let offered = text::one_line(&text::shortened(&offered.join(", "), 300)).into_owned();
    ImageError::Refused(format!(
        "it is for {offered}, and the pool is linux/{arch}. Choose another pool or image"
    ))
}

fn failed(error: OciDistributionError) -> ImageError {
    let refused = |why: &str| ImageError::Refused(text::one_line(&text::shortened(why, 500)).into());
    match error {
        OciDistributionError::RequestError(error) => unreachable(&error.without_url()),
        OciDistributionError::ServerError { code: code @ (429 | 500..), .. } => {
            ImageError::Unreachable(format!("its registry answered with the status {code}"))
        }
        OciDistributionError::RegistryError { envelope, .. }
            if envelope.errors.iter().any(|error| error.code == OciErrorCode::Toomanyrequests) =>
        {
            ImageError::Unreachable("its registry has had too many requests from this server".into())
        }
        OciDistributionError::AuthenticationFailure(answer)
            if !["DENIED", "UNAUTHORIZED"].iter().any(|code| answer.contains(code)) =>
        {
            ImageError::Unreachable("its registry's token service has failed".into())
        }
        OciDistributionError::UnauthorizedError { .. } | OciDistributionError::AuthenticationFailure(_) => {
            refused(
                "its registry has no such image, or wants a password, which the farm never sends. Check the name, or run \
             `headroom image import`",
            )
        }
        OciDistributionError::RegistryError { envelope, .. } => {
            refused(&format!("its registry answered: {envelope}. Check the name and the tag"))
        }
        error => refused(&format!("its registry gave an answer that the farm cannot use: {error}")),
    }
}

/// Describes a failed transfer by its innermost cause.
fn unreachable(error: &dyn std::error::Error) -> ImageError {
    let cause =
        std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string();
    if cause.contains("InvalidContentType") {
        return ImageError::Refused("its registry has no TLS. Start its rule in `allow` with http://".into());
    }
    ImageError::Unreachable(format!(
        "the server cannot read from its registry: {cause}. If it needs a proxy, start it with HTTPS_PROXY set"
    ))
}
