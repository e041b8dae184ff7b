//! Keeps the container images that actions run in, unpacked and within a size limit.

mod layer;

use std::{
    fs,
    io::{self, Seek},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use headroom_client::cas::Cas;
use headroom_proto::{ByteSize, Digest, platform::Facts, v1};
use headroom_support::{blocking, dirs, try_blocking};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use crate::{failure::Failure, sandbox::Sandbox, sys::disk};

/// An image is unpacked afresh after this long, before a cleaner of old files could take any of it.
const MAX_AGE: Duration = Duration::from_hours(24);
/// An image that does not fit beside those in use looks for room this often.
const ROOM_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// An unpacked image. Its files stay while anyone holds it.
pub struct Image {
    /// The worker's sandbox, with the image in place of the host's system.
    pub sandbox: Arc<Sandbox>,
    /// The facts of the image's software, once an action has needed them.
    pub facts: OnceLock<Facts>,
    record: v1::Image,
    dir: PathBuf,
    size: ByteSize,
    unpacked_at: Instant,
}

/// An image that is being unpacked. If that is given up, dropping this removes the directory in the background.
struct Unpacked {
    dir: PathBuf,
    size: ByteSize,
}

impl Drop for Unpacked {
    fn drop(&mut self) {
        let dir = std::mem::take(&mut self.dir);
        if !dir.as_os_str().is_empty() {
            drop(blocking(move || disk::remove(&dir)));
        }
    }
}

/// The worker's cache of images.
pub struct Images {
    dir: PathBuf,
    max_size: ByteSize,
    /// The most recently used image comes last.
    unpacked: Mutex<Vec<Arc<Image>>>,
    /// One image is unpacked at a time, so that all the actions that need it wait for the same work.
    unpacking: Arc<tokio::sync::Mutex<()>>,
}

impl Images {
    /// Makes an empty cache in `work_dir`. This blocks.
    pub fn new(work_dir: &Path, max_size: Option<ByteSize>) -> io::Result<Arc<Self>> {
        let default = dirs::free_space(work_dir)?.0.percent(50).min(ByteSize::gib(50));
        Ok(Arc::new(Self {
            dir: work_dir.join("images"),
            max_size: max_size.unwrap_or(default),
            unpacked: Mutex::default(),
            unpacking: Arc::default(),
        }))
    }

    /// Returns the image `record`, which is fetched from `cas` and unpacked unless the cache has it.
    pub async fn get(
        self: &Arc<Self>,
        record: &v1::Image,
        cas: &Cas,
        host: &Arc<Sandbox>,
    ) -> Result<Arc<Image>, Failure> {
        if let Some(image) = self.find(record) {
            return Ok(image);
        }
        let turn = Arc::new(self.unpacking.clone().lock_owned().await);
        if let Some(image) = self.find(record) {
            return Ok(image);
        }
        // Dropping this future stops the thread that unpacks, which keeps the turn until it has stopped.
        let cancel = CancellationToken::new();
        let _cancel_on_drop = cancel.clone().drop_guard();
        let mut unpacked =
            Unpacked { dir: self.dir.join(uuid::Uuid::new_v4().to_string()), size: ByteSize::ZERO };
        tokio::fs::create_dir_all(unpacked.dir.join("root")).await?;
        for digest in record.layer_digests()? {
            let mut file = tokio::fs::File::from_std(
                blocking({
                    let dir = unpacked.dir.clone();
                    move || tempfile::tempfile_in(dir)
                })
                .await??,
            );
            cas.read_into(digest, &mut file).await?;
            let (file, images, name) = (file.into_std().await, self.clone(), record.name.clone());
            let (cancel, turn) = (cancel.clone(), turn.clone());
            unpacked = try_blocking(move || {
                let _turn = turn;
                images.apply_layer(file, digest, &name, &mut unpacked, &cancel).map(|()| unpacked)
            })
            .await?;
        }
        let (name, dir, host) = (record.name.clone(), unpacked.dir.clone(), host.clone());
        let sandbox =
            try_blocking(move || host.with_image(&name, &dir.join("root"), &dir).map(Arc::new)).await?;
        tracing::info!("unpacked the image {}, which takes {}", record.name, unpacked.size);
        let (record, dir, size) = (record.clone(), std::mem::take(&mut unpacked.dir), unpacked.size);
        let image = Arc::new(Image {
            sandbox,
            facts: OnceLock::new(),
            record,
            dir,
            size,
            unpacked_at: Instant::now(),
        });
        self.unpacked.lock().push(image.clone());
        Ok(image)
    }

    /// Removes every image that no action is using. This blocks.
    pub fn evict_unused(&self) {
        while self.evict_one() {}
    }

    /// Removes the least recently used image that no action is using. Returns false if there is none. This blocks.
    fn evict_one(&self) -> bool {
        let evicted = self.unpacked.lock().extract_if(.., |image| Arc::strong_count(image) == 1).next();
        evicted.inspect(|image| _ = disk::remove(&image.dir)).is_some()
    }

    fn find(&self, record: &v1::Image) -> Option<Arc<Image>> {
        let mut images = self.unpacked.lock();
        let is_same = |image: &Arc<Image>| {
            (&image.record.layers, &image.record.environment) == (&record.layers, &record.environment)
                && image.unpacked_at.elapsed() < MAX_AGE
        };
        let index = images.iter().position(is_same)?;
        images[index..].rotate_left(1);
        images.last().cloned()
    }

    /// Unpacks the layer in `file` over what `unpacked` holds of the image `name`. This blocks.
    fn apply_layer(
        &self,
        mut file: fs::File,
        digest: Digest,
        name: &str,
        unpacked: &mut Unpacked,
        cancel: &CancellationToken,
    ) -> Result<(), Failure> {
        let (root, size) = (unpacked.dir.join("root"), &mut unpacked.size);
        let reserve = |bytes| {
            *size = *size + ByteSize(bytes);
            self.wait_for_room(*size, cancel)
        };
        file.rewind()?;
        layer::apply(file, &root, reserve).map_err(|error| {
            if disk::is_out_of_space(&error) {
                return error.into();
            }
            let why =
                format!("its image {name} cannot be used, since in layer {}, {error}", digest.short(12));
            Failure::ActionError(Status::failed_precondition(why))
        })
    }

    /// Evicts the least recently used images until another of `size` fits. If those in use leave no room, this waits
    /// for their actions to end. This blocks.
    fn wait_for_room(&self, size: ByteSize, cancel: &CancellationToken) -> io::Result<()> {
        if size > self.max_size {
            return Err(io::Error::other(format!(
                "it grows beyond {}. Raise the workers' --image-cache-size",
                self.max_size
            )));
        }
        while !cancel.is_cancelled() {
            let used: ByteSize = self.unpacked.lock().iter().map(|image| image.size).sum();
            if used + size <= self.max_size {
                return Ok(());
            } else if !self.evict_one() {
                std::thread::sleep(ROOM_POLL_INTERVAL);
            }
        }
        Err(io::Error::other("the lease was cancelled"))
    }
}
