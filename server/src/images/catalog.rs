//! Keeps the images' records, and their layers among the archives, which the store never evicts.
//!
//! The catalog bounds the layers itself, by deleting the pulled images that were used longest ago. Its caller makes
//! sure that only one change is under way at a time.

use std::{
    collections::{BTreeMap, HashSet},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use futures::{Stream, TryStreamExt};
use headroom_proto::{ByteSize, Digest, Instance, Invalid, v1};
use headroom_store::{Store, StoreError, Table};
use headroom_support::clock;
use parking_lot::RwLock;

use super::error::ImageError;

/// The key of an image's record is this byte, and then the image's name, digest and architecture.
const KEY_PREFIX: u8 = b'i';
const MAX_IMAGES: usize = 2000;
/// The time of an image's last use is stored again once the stored time is this many seconds old.
const MAX_STORED_AGE_SECONDS: u64 = 3600;

/// An image whose layers the farm has, or is storing.
pub struct Image {
    pub record: v1::Image,
    pub(super) layers: Vec<Digest>,
    /// Images are ordered by this time of their last use, in milliseconds since 1970.
    used_ms: AtomicU64,
    /// The stored record has this time of the last use, in seconds since 1970.
    stored_seconds: AtomicU64,
}

impl Image {
    fn new(record: v1::Image, used_ms: u64) -> Result<Arc<Self>, Invalid> {
        let (layers, stored_seconds) = (record.layer_digests()?, record.used_seconds.into());
        Ok(Arc::new(Self { record, layers, used_ms: used_ms.into(), stored_seconds }))
    }

    /// Returns a value that is highest for the image that a name should stand for when no registry says.
    pub(super) fn rank(&self) -> (bool, u64) {
        (self.record.is_imported, self.used_ms.load(Relaxed))
    }

    fn key(&self) -> Vec<u8> {
        key(&self.record.name, &self.record.digest, &self.record.arch)
    }

    fn current_record(&self) -> v1::Image {
        v1::Image { used_seconds: self.used_ms.load(Relaxed) / 1000, ..self.record.clone() }
    }
}

fn key(name: &str, digest: &str, arch: &str) -> Vec<u8> {
    [&[KEY_PREFIX], format!("{name} {digest} {arch}").as_bytes()].concat()
}

/// The farm's images. An image is in use while anyone else holds its `Arc`.
pub struct Catalog {
    store: Store,
    images: RwLock<BTreeMap<Vec<u8>, Arc<Image>>>,
}

impl Catalog {
    pub async fn load(store: Store) -> Result<Self, StoreError> {
        let restore = |images: &mut BTreeMap<_, _>, key: &[u8], record: v1::Image| {
            let used_ms = record.used_seconds.saturating_mul(1000);
            images.extend(Image::new(record, used_ms).map(|image| (key.to_vec(), image)));
        };
        let images = store.fold_records(Table::Activity, vec![KEY_PREFIX], BTreeMap::new(), restore).await?;
        Ok(Self { store, images: images.into() })
    }

    /// Returns the records of the complete images.
    pub fn list(&self) -> Vec<v1::Image> {
        let images = self.images.read();
        images.values().filter(|image| image.record.is_complete).map(|image| image.current_record()).collect()
    }

    /// Returns the complete images that are called `name`.
    pub fn named(&self, name: &str) -> Vec<Arc<Image>> {
        let images = self.images.read();
        let from_name = images.range(key(name, "", "")..).map(|(_, image)| image);
        from_name
            .take_while(|image| image.record.name == name)
            .filter(|it| it.record.is_complete)
            .cloned()
            .collect()
    }

    /// Returns an image if the store has all of its layers, and counts that as a use.
    pub async fn find(&self, name: &str, digest: &str, arch: &str) -> Result<Option<Arc<Image>>, StoreError> {
        let image = self.images.read().get(&key(name, digest, arch)).cloned();
        let Some(image) = image.filter(|image| image.record.is_complete) else { return Ok(None) };
        if !self.missing_layers(&image).await?.is_empty() {
            return Ok(None);
        }
        let now = clock::now_ms();
        image.used_ms.store(now, Relaxed);
        let is_due = |stored| (now / 1000 > stored + MAX_STORED_AGE_SECONDS).then_some(now / 1000);
        if image.stored_seconds.fetch_update(Relaxed, Relaxed, is_due).is_ok() {
            self.store
                .put_records(Table::Activity, vec![(image.key(), Some(image.current_record()))])
                .await?;
        }
        Ok(Some(image))
    }

    pub async fn missing_layers(&self, image: &Image) -> Result<Vec<Digest>, StoreError> {
        self.store.find_missing(&Instance::archives(), image.layers.clone()).await
    }

    /// Makes room for the image `record` within `max_size`, and lists it as incomplete. The record comes before the
    /// layers, so that no layer is ever kept without being counted.
    pub async fn begin(&self, record: v1::Image, max_size: ByteSize) -> Result<Arc<Image>, ImageError> {
        let image = Image::new(v1::Image { is_complete: false, ..record }, clock::now_ms())?;
        for victim in self.choose_victims(&image, max_size)? {
            self.remove(&victim).await?;
        }
        if !self.images.read().contains_key(&image.key()) {
            self.put(&image).await?;
        }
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
        image: &Image,
        stored: Result<(), ImageError>,
    ) -> Result<Arc<Image>, ImageError> {
        if let Err(error) = stored {
            if self.images.read().get(&image.key()).is_some_and(|listed| !listed.record.is_complete) {
                self.remove(image).await?;
            }
            return Err(error);
        }
        let record =
            v1::Image { is_complete: true, used_seconds: clock::now_seconds(), ..image.record.clone() };
        let image = Image::new(record, clock::now_ms())?;
        self.put(&image).await?;
        Ok(image)
    }

    /// Deletes `image`, and those of its layers that no other image has.
    pub async fn remove(&self, image: &Image) -> Result<(), StoreError> {
        let (key, mut own) = (image.key(), image.layers.iter().copied().collect::<HashSet<_>>());
        for (_, other) in self.images.read().iter().filter(|(other, _)| **other != key) {
            own.retain(|layer| !other.layers.contains(layer));
        }
        for layer in own {
            self.store.delete_archive(layer).await?;
        }
        self.store.put_records(Table::Activity, vec![(key.clone(), None::<v1::Image>)]).await?;
        self.images.write().remove(&key);
        Ok(())
    }

    async fn put(&self, image: &Arc<Image>) -> Result<(), StoreError> {
        self.store.put_records(Table::Activity, vec![(image.key(), Some(image.record.clone()))]).await?;
        self.images.write().insert(image.key(), image.clone());
        Ok(())
    }

    /// Returns the images that must go for `new` to fit: any that a crash has left incomplete, and then pulled images
    /// that no action is using, the least recently used first.
    fn choose_victims(&self, new: &Image, max_size: ByteSize) -> Result<Vec<Arc<Image>>, ImageError> {
        let images = self.images.read();
        let may_go = |image: &&Arc<Image>| {
            !image.record.is_complete || !image.record.is_imported && Arc::strong_count(image) == 1
        };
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
        spare.sort_by_key(|image| std::cmp::Reverse((image.record.is_complete, image.used_ms.load(Relaxed))));
        let within_count = spare.iter().take(MAX_IMAGES - needed.len() - 1);
        let kept = within_count.take_while(|image| image.record.is_complete && fits_with(image)).count();
        Ok(spare[kept..].iter().copied().cloned().collect())
    }
}
