//! Keeps the images' records, and their layers among the archives, which the store never evicts.
//!
//! The catalog bounds the layers itself, by deleting the pulled images that were used longest ago. The layers of
//! an image that is in use are never deleted, even after the image itself has been.

use std::{
    collections::{BTreeMap, HashSet},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use futures::{Stream, TryStreamExt};
use headroom_proto::{ByteSize, Digest, Instance, Invalid, v1};
use headroom_store::{Store, StoreError, Table};
use headroom_support::clock;
use parking_lot::RwLock;
use tokio::sync::Mutex;

use super::error::ImageError;

/// The key of an image's record is this byte, and then the image's name, digest and architecture.
const KEY_PREFIX: u8 = b'i';
const MAX_IMAGES: usize = 2000;
/// The time of an image's last use is stored again once the stored time is this many seconds old.
const MAX_STORED_AGE_SECONDS: u64 = 3600;

/// An image whose layers the farm has, or is storing.
pub struct Image {
    /// The fields below take the place of the record's own, which do not change.
    pub record: v1::Image,
    pub(super) layers: Vec<Digest>,
    is_complete: AtomicBool,
    is_current: AtomicBool,
    /// Images are ordered by this time of their last use, in milliseconds since 1970.
    used_ms: AtomicU64,
    /// The stored record has this time of the last use, in seconds since 1970.
    stored_seconds: AtomicU64,
}

impl Image {
    fn new(record: v1::Image) -> Result<Arc<Self>, Invalid> {
        Ok(Arc::new(Self {
            layers: record.layer_digests()?,
            is_complete: record.is_complete.into(),
            is_current: record.is_current.into(),
            used_ms: record.used_seconds.saturating_mul(1000).into(),
            stored_seconds: record.used_seconds.into(),
            record,
        }))
    }

    /// Returns whether the registry's last answer for the image's tag was this image.
    pub(super) fn is_current(&self) -> bool {
        self.is_current.load(Relaxed)
    }

    fn is_complete(&self) -> bool {
        self.is_complete.load(Relaxed)
    }

    fn key(&self) -> Vec<u8> {
        key(&self.record.name, &self.record.digest, &self.record.arch)
    }

    pub(super) fn current_record(&self) -> v1::Image {
        v1::Image {
            is_complete: self.is_complete(),
            is_current: self.is_current(),
            used_seconds: self.used_ms.load(Relaxed) / 1000,
            ..self.record.clone()
        }
    }
}

fn key(name: &str, digest: &str, arch: &str) -> Vec<u8> {
    [&[KEY_PREFIX], format!("{name} {digest} {arch}").as_bytes()].concat()
}

/// The farm's images. An image is in use while anyone else holds its `Arc`.
pub struct Catalog {
    store: Store,
    images: RwLock<BTreeMap<Vec<u8>, Arc<Image>>>,
    /// Changes to the stored records take turns with this lock. It is not held while layers arrive.
    changing: Mutex<()>,
}

impl Catalog {
    pub async fn load(store: Store) -> Result<Self, StoreError> {
        let restore = |images: &mut BTreeMap<_, _>, key: &[u8], record: v1::Image| {
            images.extend(Image::new(record).map(|image| (key.to_vec(), image)));
        };
        let images = store.fold_records(Table::Activity, vec![KEY_PREFIX], BTreeMap::new(), restore).await?;
        Ok(Self { store, images: images.into(), changing: Mutex::default() })
    }

    /// Returns the records of the complete images.
    pub fn list(&self) -> Vec<v1::Image> {
        let images = self.images.read();
        images.values().filter(|image| image.is_complete()).map(|image| image.current_record()).collect()
    }

    /// Returns the complete images that are called `name`.
    pub fn named(&self, name: &str) -> Vec<Arc<Image>> {
        let images = self.images.read();
        let from_name = images.range(key(name, "", "")..).map(|(_, image)| image);
        from_name
            .take_while(|image| image.record.name == name)
            .filter(|image| image.is_complete())
            .cloned()
            .collect()
    }

    /// Returns an image if the store has all of its layers, and counts that as a use.
    pub async fn find(&self, name: &str, digest: &str, arch: &str) -> Result<Option<Arc<Image>>, StoreError> {
        let image = self.images.read().get(&key(name, digest, arch)).cloned();
        let Some(image) = image.filter(|image| image.is_complete()) else { return Ok(None) };
        if !self.missing_layers(&image).await?.is_empty() {
            return Ok(None);
        }
        let now = clock::now_ms();
        image.used_ms.store(now, Relaxed);
        let is_due = |stored| (now / 1000 > stored + MAX_STORED_AGE_SECONDS).then_some(now / 1000);
        if image.stored_seconds.fetch_update(Relaxed, Relaxed, is_due).is_ok() {
            let _changing = self.changing.lock().await;
            self.save(&image).await?;
        }
        Ok(Some(image))
    }

    /// Records that the registry has answered `digest` for the tag `name`.
    pub async fn set_current(&self, name: &str, digest: &str) -> Result<(), StoreError> {
        let is_outdated = |image: &Arc<Image>| image.is_current() != (image.record.digest == digest);
        if self.named(name).iter().any(is_outdated) {
            let _changing = self.changing.lock().await;
            for image in self.named(name).into_iter().filter(is_outdated) {
                image.is_current.fetch_not(Relaxed);
                self.save(&image).await?;
            }
        }
        Ok(())
    }

    pub async fn missing_layers(&self, image: &Image) -> Result<Vec<Digest>, StoreError> {
        self.store.find_missing(&Instance::archives(), image.layers.clone()).await
    }

    /// Makes room for the image `record` within `max_size`, and lists it as incomplete. The record comes before the
    /// layers, so that no layer is ever kept without being counted.
    pub async fn begin(&self, record: v1::Image, max_size: ByteSize) -> Result<Arc<Image>, ImageError> {
        let _changing = self.changing.lock().await;
        let used_seconds = clock::now_seconds();
        let new = Image::new(v1::Image { is_complete: false, is_current: false, used_seconds, ..record })?;
        self.sweep().await?;
        for victim in self.choose_victims(&new, max_size)? {
            self.unlist(&victim).await?;
        }
        self.sweep().await?;
        let image = self.images.write().entry(new.key()).or_insert(new).clone();
        self.save(&image).await?;
        Ok(image)
    }

    /// Stores the next of `pieces` as the layer `digest`, and takes no more of them than its size.
    pub async fn store_layer(
        &self,
        digest: Digest,
        mut pieces: Pin<&mut impl Stream<Item = Result<Vec<u8>, ImageError>>>,
    ) -> Result<(), ImageError> {
        let damaged = |error| match error {
            StoreError::Invalid(why) => {
                ImageError::Refused(format!("its layer {} is damaged: {why}", digest.short(12)))
            }
            error => error.into(),
        };
        let mut upload = self.store.upload(&Instance::archives(), digest)?;
        while upload.received() < digest.size
            && let Some(piece) = pieces.try_next().await?
        {
            upload.append(piece.into()).await.map_err(damaged)?;
        }
        upload.commit().await.map_err(damaged)
    }

    /// Lists `image` as complete if its layers were `stored`. Otherwise this deletes what was stored of it.
    pub async fn finish(
        &self,
        image: Arc<Image>,
        stored: Result<(), ImageError>,
    ) -> Result<Arc<Image>, ImageError> {
        let _changing = self.changing.lock().await;
        if let Err(error) = stored {
            drop(image);
            self.sweep().await?;
            return Err(error);
        }
        image.is_complete.store(true, Relaxed);
        image.used_ms.store(clock::now_ms(), Relaxed);
        // An import takes the place of every other image of its name and architecture.
        let is_replaced = |other: &Arc<Image>| {
            image.record.is_imported && other.record.arch == image.record.arch && !Arc::ptr_eq(other, &image)
        };
        self.save(&image).await?;
        for other in self.named(&image.record.name).into_iter().filter(is_replaced) {
            self.unlist(&other).await?;
        }
        self.sweep().await?;
        Ok(image)
    }

    /// Deletes the images called `name`, and returns their records.
    pub async fn delete(&self, name: &str) -> Result<Vec<v1::Image>, StoreError> {
        let (_changing, mut records) = (self.changing.lock().await, Vec::new());
        for image in self.named(name) {
            records.push(image.current_record());
            self.unlist(&image).await?;
        }
        self.sweep().await?;
        Ok(records)
    }

    /// Hides `image` from new actions, and leaves its layers to [`Self::sweep`].
    async fn unlist(&self, image: &Image) -> Result<(), StoreError> {
        image.is_complete.store(false, Relaxed);
        self.save(image).await
    }

    async fn save(&self, image: &Image) -> Result<(), StoreError> {
        self.store.put_records(Table::Activity, vec![(image.key(), Some(image.current_record()))]).await
    }

    /// Removes each incomplete image that nobody holds, and those of its layers that no other image has.
    async fn sweep(&self) -> Result<(), StoreError> {
        let is_garbage = |image: &&Arc<Image>| !image.is_complete() && Arc::strong_count(image) == 1;
        let garbage: Vec<_> = self.images.read().values().filter(is_garbage).cloned().collect();
        for image in garbage {
            let (key, mut own) = (image.key(), image.layers.iter().copied().collect::<HashSet<_>>());
            for (_, other) in self.images.read().iter().filter(|(other, _)| **other != key) {
                own.retain(|layer| !other.layers.contains(layer));
            }
            for layer in own {
                self.store.delete_archive(layer).await?;
            }
            self.store.put_records(Table::Activity, vec![(key.clone(), None::<v1::Image>)]).await?;
            self.images.write().remove(&key);
        }
        Ok(())
    }

    /// Returns the pulled images that must go for `new` to fit. They are those of the unused that were used longest ago.
    fn choose_victims(&self, new: &Image, max_size: ByteSize) -> Result<Vec<Arc<Image>>, ImageError> {
        let images = self.images.read();
        let may_go = |image: &&Arc<Image>| !image.record.is_imported && Arc::strong_count(image) == 1;
        let (mut spare, needed): (Vec<_>, Vec<_>) =
            images.values().filter(|image| image.key() != new.key()).partition(may_go);
        let (mut layers, mut bytes) = (HashSet::new(), 0_u64);
        let mut fits_with = |image: &Image| {
            let added = image.layers.iter().filter(|layer| layers.insert(**layer));
            bytes = added.fold(bytes, |sum, layer| sum.saturating_add(layer.size));
            bytes <= max_size.0
        };
        if !(fits_with(new) && needed.iter().all(|image| fits_with(image)) && needed.len() < MAX_IMAGES) {
            return Err(ImageError::Refused(format!(
                "its layers take {}, and do not fit in {max_size} beside the images that are imported or in use. Raise \
                 `max-size` under [images] in the server's config, or run `headroom image delete`",
                ByteSize(new.record.size_bytes())
            )));
        }
        spare.sort_by_key(|image| std::cmp::Reverse(image.used_ms.load(Relaxed)));
        let within_count = spare.iter().take(MAX_IMAGES - needed.len() - 1);
        let kept = within_count.take_while(|image| fits_with(image)).count();
        Ok(spare[kept..].iter().copied().cloned().collect())
    }
}
