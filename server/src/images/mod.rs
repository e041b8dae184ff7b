//! Gets the container images that actions name, and keeps their layers in the store for the workers.
//!
//! [`tags`] resolves a name to a digest once for each build, [`registry`] pulls the image of that digest, [`pulls`]
//! lets actions share a pull, and [`catalog`] keeps the image.
//! An imported image is never asked of a registry.

mod catalog;
mod error;
mod name;
mod pulls;
mod registry;
mod tags;

use std::sync::Arc;

use futures::Stream;
use headroom_proto::{ByteSize, invalid, quoted, v1};
use headroom_store::{Store, StoreError};
use headroom_support::Reloadable;

use catalog::Catalog;
pub use catalog::Image;
pub use error::ImageError;
use name::{AllowRule, ImageName};
use pulls::Pulls;
use registry::Registry;
use tags::Tags;

/// The contents of the `[images]` table.
#[derive(Debug, Default)]
pub struct ImagesConfig {
    pub allow: Vec<AllowRule>,
    /// The images' layers may take this much in all. The default is half of the store's size.
    pub max_size: Option<ByteSize>,
}

/// The part of the server that provides images. Only the leader has one, so that an image is pulled once for the farm.
pub struct Images {
    config: Reloadable<ImagesConfig>,
    default_max_size: ByteSize,
    catalog: Catalog,
    tags: Tags,
    pulls: Arc<Pulls>,
}

impl Images {
    pub async fn open(store: Store, config: Reloadable<ImagesConfig>) -> Result<Self, StoreError> {
        Ok(Self {
            config,
            default_max_size: ByteSize(store.status().await?.max_bytes / 2),
            catalog: Catalog::load(store).await?,
            tags: Tags::default(),
            pulls: Arc::default(),
        })
    }

    /// Fails unless the image `name` has been imported, or may be pulled.
    pub fn check_available(&self, name: &str) -> Result<(), ImageError> {
        let name: ImageName = name.parse()?;
        if self.catalog.named(&name.to_string()).iter().any(|image| image.record.is_imported) {
            return Ok(());
        }
        name.check_allowed(&self.config.get().allow).map(drop)
    }

    /// Returns the digest that the image `name` has on `arch`, for the build `invocation`.
    pub async fn resolve(&self, name: &str, arch: &str, invocation: &str) -> Result<String, ImageError> {
        let name: ImageName = name.parse()?;
        let known = self.catalog.named(&name.to_string());
        let of_arch = || known.iter().filter(|image| image.record.arch == arch);
        if let Some(imported) = of_arch().find(|image| image.record.is_imported) {
            return Ok(imported.record.digest.clone());
        }
        let last = of_arch().find(|image| image.is_current()).map(|image| image.record.digest.clone());
        let is_plain_http = name.check_allowed(&self.config.get().allow).map_err(|denied| {
            known.iter().find(|image| image.record.is_imported).map_or(denied, |other| {
                ImageError::Refused(format!(
                    "it was imported for {}, and the pool is {arch}",
                    other.record.arch
                ))
            })
        })?;
        if let Some(digest) = name.digest() {
            return Ok(digest.into());
        }
        drop(known);
        let ask = async {
            let asked = async { self.ask(&name, &Registry::new(&name, is_plain_http).await?).await };
            match (asked.await, last) {
                (Err(ImageError::Unreachable(why)), Some(last)) => {
                    tracing::warn!("{name} stands for the image that it last did, since {why}");
                    Ok(last)
                }
                (asked, _) => asked,
            }
        };
        self.tags.resolve(name.to_string(), invocation, Box::pin(ask)).await
    }

    /// Asks `registry` for the digest of the tag `name`, and keeps the answer for a time when the registry is down.
    async fn ask(&self, name: &ImageName, registry: &Registry) -> Result<String, ImageError> {
        let digest = registry.digest_of_tag().await?;
        self.catalog.set_current(&name.to_string(), &digest).await?;
        Ok(digest)
    }

    /// Returns the image `name` for `arch`, and pulls it if the store lacks it. Its layers are not evicted while the
    /// returned value lives.
    pub async fn get(
        self: &Arc<Self>,
        name: &str,
        arch: &str,
        invocation: &str,
    ) -> Result<Arc<Image>, ImageError> {
        let digest = self.resolve(name, arch, invocation).await?;
        let (name, arch, images): (ImageName, _, _) = (name.parse()?, arch.to_owned(), self.clone());
        if let Some(image) = self.catalog.find(&name.to_string(), &digest, &arch).await? {
            return Ok(image);
        }
        let key = format!("{name} {digest} {arch}");
        self.pulls.join(key, async move { images.pull(&name, &digest, &arch).await }).await
    }

    async fn pull(&self, name: &ImageName, digest: &str, arch: &str) -> Result<Arc<Image>, ImageError> {
        if let Some(image) = self.catalog.find(&name.to_string(), digest, arch).await? {
            return Ok(image);
        } else if self
            .catalog
            .named(&name.to_string())
            .iter()
            .any(|it| it.record.is_imported && it.record.digest == digest)
        {
            return Err(ImageError::Refused("the store has lost one of its layers. Import it again".into()));
        }
        let registry = Registry::new(name, name.check_allowed(&self.config.get().allow)?).await?;
        let record = registry.describe(digest, arch).await?;
        let image = self.catalog.begin(record, self.max_size()).await?;
        let store_layers = async {
            for layer in self.catalog.missing_layers(&image).await? {
                let store = async {
                    self.catalog.store_layer(layer, std::pin::pin!(registry.blob(layer).await?)).await
                };
                registry::with_deadline(layer.size, store).await?;
            }
            Ok(())
        };
        let stored = store_layers.await;
        let image = self.catalog.finish(image, stored).await?;
        // The tag may have moved since the build began, so only a fresh answer makes the image its current one.
        if name.digest().is_none() {
            _ = self.ask(name, &registry).await;
        }
        tracing::info!("pulled {name}, which is {digest} and takes {}", ByteSize(image.record.size_bytes()));
        Ok(image)
    }

    /// Adds the image `record`, in place of any that was imported with its name and architecture. `pieces` make up its
    /// layers, in order.
    pub async fn import(
        &self,
        record: v1::Image,
        pieces: impl Stream<Item = Result<Vec<u8>, ImageError>>,
    ) -> Result<v1::Image, ImageError> {
        let name = record.name.parse::<ImageName>()?.to_string();
        let (digest, arch) = (record.content_digest(), headroom_proto::image::canonical_arch(&record.arch)?);
        let (record, mut pieces) =
            (v1::Image { name, digest, arch, is_imported: true, ..record }, std::pin::pin!(pieces));
        let image = self.catalog.begin(record, self.max_size()).await?;
        let store_layers = async {
            for layer in &image.layers {
                self.catalog.store_layer(*layer, pieces.as_mut()).await?;
            }
            Ok(())
        };
        let stored = store_layers.await;
        Ok(self.catalog.finish(image, stored).await?.current_record())
    }

    pub fn list(&self) -> Vec<v1::Image> {
        self.catalog.list()
    }

    /// Deletes every image called `name`, and returns their records.
    pub async fn delete(&self, name: &str) -> Result<Vec<v1::Image>, ImageError> {
        let found = self.catalog.delete(&name.parse::<ImageName>()?.to_string()).await?;
        if found.is_empty() {
            return Err(invalid!(
                "the farm has no image {}. `headroom image list` shows its images",
                quoted(name)
            )
            .into());
        }
        Ok(found)
    }

    fn max_size(&self) -> ByteSize {
        self.config.get().max_size.unwrap_or(self.default_max_size)
    }
}
