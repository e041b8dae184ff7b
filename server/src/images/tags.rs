//! Remembers which digest a tag stands for in each build, so that a build uses one image throughout, and the next
//! build sees at once that the tag has moved.

use std::{
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, Instant},
};

use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::error::ImageError;

const MAX_ANSWERS: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();
/// An answer is forgotten once its build has not used it for this long, since a script may pass one id to every build.
const MAX_IDLE: Duration = Duration::from_hours(1);

type Answer = Arc<OnceCell<Result<String, ImageError>>>;

/// The answers by the image's name and the build's id, each with the time of its last use.
pub struct Tags(Mutex<LruCache<(String, String), (Answer, Instant)>>);

impl Default for Tags {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(MAX_ANSWERS)))
    }
}

impl Tags {
    /// Returns the digest of `name` in the build `invocation`, and awaits `ask` if it is not known yet. A failure, and
    /// an answer for a client that names no build, go only to the callers who were waiting for it.
    pub async fn resolve(
        &self,
        name: String,
        invocation: &str,
        ask: impl Future<Output = Result<String, ImageError>>,
    ) -> Result<String, ImageError> {
        let answer = {
            let mut answers = self.0.lock();
            let (answer, used) =
                answers.get_or_insert_mut((name, invocation.into()), || (Answer::default(), Instant::now()));
            let lasts = !invocation.is_empty() && used.elapsed() < MAX_IDLE;
            if answer.get().is_some_and(|known| known.is_err() || !lasts) {
                *answer = Answer::default();
            }
            *used = Instant::now();
            answer.clone()
        };
        answer.get_or_init(|| ask).await.clone()
    }
}
