//! Gets the container images that actions name, and keeps their layers in the store for the workers.
//!
//! [`tags`] resolves a name to a digest once for each build, [`registry`] pulls the image of that digest, and [`catalog`]
//! keeps it. An imported image is never asked of a registry.

mod catalog;
mod error;
mod name;
mod registry;
mod tags;

use std::{sync::Arc, time::Instant};

use futures::Stream;
use headroom_proto::{ByteSize, invalid, quoted, v1};
use headroom_store::{Store, StoreError};
use headroom_support::Reloadable;
use tokio::sync::Mutex;

use catalog::Catalog;
pub use catalog::Image;
pub use error::ImageError;
use name::{AllowRule, ImageName};
use registry::Registry;
use tags::Tags;

/// The contents of the `[images]` table.
#[derive(Debug, Default)]
pub struct ImagesConfig {
    pub allow: Vec<AllowRule>,
    /// The images' layers may take this much in all. The default is half of the store's size.
    pub max_size: Option<ByteSize>,
}

/// The way in which the last pull failed.
struct FailedPull {
    digest: String,
    at: Instant,
    error: ImageError,
}

/// The part of the server that provides images. Only the leader has one, so that an image is pulled once for the farm.
pub struct Images {
    config: Reloadable<ImagesConfig>,
    default_max_size: ByteSize,
    catalog: Catalog,
    tags: Tags,
    /// Pulls, imports and deletions take turns with this lock, so that each sees the room that the last has left.
    writing: Arc<Mutex<Option<FailedPull>>>,
}

impl Images {
    pub async fn open(store: Store, config: Reloadable<ImagesConfig>) -> Result<Self, StoreError> {
        Ok(Self {
            config,
            default_max_size: ByteSize(store.status().await?.max_bytes / 2),
            catalog: Catalog::load(store).await?,
            tags: Tags::default(),
            writing: Arc::default(),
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
        let latest = known.iter().filter(|image| image.record.arch == arch).max_by_key(|image| image.rank());
        if let Some(imported) = latest.filter(|image| image.record.is_imported) {
            return Ok(imported.record.digest.clone());
        }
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
        let ask = async {
            let asked = async { Registry::new(&name, is_plain_http).await?.digest_of_tag().await };
            match (asked.await, latest) {
                (Err(ImageError::Unreachable(why)), Some(latest)) => {
                    tracing::warn!("{name} stands for the image that it last did, since {why}");
                    Ok(latest.record.digest.clone())
                }
                (asked, _) => asked,
            }
        };
        self.tags.resolve(name.to_string(), invocation, ask).await
    }

    /// Returns the image `name` for `arch`, and pulls it if the store lacks it. Its layers are not evicted while the
    /// returned value lives.
    pub async fn get(
        self: &Arc<Self>,
        name: &str,
        arch: &str,
        invocation: &str,
    ) -> Result<Arc<Image>, ImageError> {
        let (began, digest) = (Instant::now(), self.resolve(name, arch, invocation).await?);
        let (name, arch): (ImageName, _) = (name.parse()?, arch.to_owned());
        if let Some(image) = self.catalog.find(&name.to_string(), &digest, &arch).await? {
            return Ok(image);
        }
        let (mut last_failure, images) = (self.writing.clone().lock_owned().await, self.clone());
        if let Some(image) = self.catalog.find(&name.to_string(), &digest, &arch).await? {
            return Ok(image);
        } else if let Some(failed) =
            last_failure.as_ref().filter(|last| last.at > began && last.digest == digest)
        {
            return Err(failed.error.clone());
        }
        // The pull goes on if the client gives up, so that the client's next try finds the image.
        let pull = tokio::spawn(async move {
            let pulled = images.pull(&name, &digest, &arch).await;
            *last_failure =
                pulled.clone().err().map(|error| FailedPull { digest, at: Instant::now(), error });
            pulled
        });
        pull.await.map_err(|error| ImageError::Unreachable(error.to_string()))?
    }

    async fn pull(&self, name: &ImageName, digest: &str, arch: &str) -> Result<Arc<Image>, ImageError> {
        if self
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
                self.catalog.store_layer(layer, std::pin::pin!(registry.blob(layer).await?)).await?;
            }
            Ok(())
        };
        let stored = store_layers.await;
        let image = self.catalog.finish(&image, stored).await?;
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
        v1::Layer::from_descriptor(&record.digest, 1)?;
        let arch = headroom_proto::image::canonical_arch(&record.arch)?;
        let (record, mut pieces) =
            (v1::Image { name, arch, is_imported: true, ..record }, std::pin::pin!(pieces));
        let _writing = self.writing.lock().await;
        let image = self.catalog.begin(record, self.max_size()).await?;
        let store_layers = async {
            for layer in &image.layers {
                self.catalog.store_layer(*layer, pieces.as_mut()).await?;
            }
            Ok(())
        };
        let stored = store_layers.await;
        let record = self.catalog.finish(&image, stored).await?.record.clone();
        for other in self.catalog.named(&record.name) {
            if other.record.arch == record.arch && other.record.digest != record.digest {
                self.catalog.remove(&other).await?;
            }
        }
        Ok(record)
    }

    pub fn list(&self) -> Vec<v1::Image> {
        self.catalog.list()
    }

    /// Deletes every image called `name`, and returns their records.
    pub async fn delete(&self, name: &str) -> Result<Vec<v1::Image>, ImageError> {
        let _writing = self.writing.lock().await;
        let found = self.catalog.named(&name.parse::<ImageName>()?.to_string());
        if found.is_empty() {
            return Err(invalid!(
                "the farm has no image {}. `headroom image list` shows its images",
                quoted(name)
            )
            .into());
        }
        for image in &found {
            self.catalog.remove(image).await?;
        }
        Ok(found.iter().map(|image| image.record.clone()).collect())
    }

    fn max_size(&self) -> ByteSize {
        self.config.get().max_size.unwrap_or(self.default_max_size)
    }
}
