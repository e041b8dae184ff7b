//! Runs a few pulls at a time, and lets all the actions that need one image wait for the same pull.

use std::{collections::HashMap, sync::Arc};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{Image, error::ImageError};

const MAX_RUNNING: usize = 4;
const MAX_PULLS: usize = 100;

type Pulled = Result<Arc<Image>, ImageError>;

/// The pulls that are running or waiting, each by a key that names its image.
pub struct Pulls {
    pulls: Mutex<HashMap<String, Shared<BoxFuture<'static, Pulled>>>>,
    running: Semaphore,
}

impl Default for Pulls {
    fn default() -> Self {
        Self { pulls: Mutex::default(), running: Semaphore::new(MAX_RUNNING) }
    }
}

impl Pulls {
    /// Waits for the pull of `key`, and starts `pull` if there is none. A pull goes on if its callers give up, so that
    /// their next try finds the image.
    pub async fn join(
        self: &Arc<Self>,
        key: String,
        pull: impl Future<Output = Pulled> + Send + 'static,
    ) -> Pulled {
        let joined = {
            let mut pulls = self.pulls.lock();
            if pulls.len() >= MAX_PULLS && !pulls.contains_key(&key) {
                return Err(ImageError::Unreachable(format!(
                    "{MAX_PULLS} other images are being pulled. Try again later"
                )));
            }
            let start = || {
                let own = self.clone();
                let key = key.clone();
                let task = tokio::spawn(async move {
                    let _permit = own.running.acquire().await;
                    let pulled = pull.await;
                    own.pulls.lock().remove(&key);
                    pulled
                });
                task.map(|ended| ended.map_err(|error| ImageError::Unreachable(error.to_string()))?)
                    .boxed()
                    .shared()
            };
            pulls.entry(key.clone()).or_insert_with(start).clone()
        };
        joined.await
    }
}
