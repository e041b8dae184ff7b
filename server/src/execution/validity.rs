//! Decides whether a result that the farm made is still valid, which means that its pool would give the same today.

use std::{
    num::NonZeroUsize,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use headroom_proto::{Digest, Instance, PoolName, platform::Requirements, reapi::ActionResult, v1};
use headroom_scheduler::Pools;
use headroom_store::{Origin, Store, StoreError};
use headroom_support::clock;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot, watch};

use super::{
    ExecutionService, Session,
    action::Action,
    command::{DriverCommand, HostFileCheck},
};

/// A check that takes longer than this counts as a miss, since Bazel gives up on a call after a minute.
const CHECK_TIMEOUT: Duration = Duration::from_secs(45);
/// Workers come back within this time of a server's start, so until then a pool is not taken to have none.
const RECONNECT_GRACE: Duration = Duration::from_secs(3);
const CHECK_CONCURRENCY: usize = 256;
const MAX_CONFIRMED: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

/// Bounds the checks of host files that are under way, and remembers those that found no change.
pub struct HostFileChecks {
    started: Instant,
    permits: Semaphore,
    /// A worker last found each state of host files unchanged at this time, in milliseconds since 1970.
    confirmed: Mutex<LruCache<(PoolName, Vec<u8>), u64>>,
}

impl Default for HostFileChecks {
    fn default() -> Self {
        let confirmed = Mutex::new(LruCache::sparse(MAX_CONFIRMED));
        Self { started: Instant::now(), permits: Semaphore::new(CHECK_CONCURRENCY), confirmed }
    }
}

/// A valid result from the action cache.
pub struct CachedResult {
    pub result: ActionResult,
    /// This pool made the result. The name is empty if a client uploaded it.
    pub pool: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Validity {
    Current,
    Retired,
    /// No worker is there to check the result.
    Unchecked,
}

/// Finds an action's result in the store, and returns it if it is valid. A result that the farm made is valid only while
/// its action would run in the same pool, that pool has the same fingerprint, and `is_current` says that the pool's
/// hosts and the action's image have not changed.
pub async fn find_valid_result<F: Future<Output = bool>>(
    store: &Store,
    pools: &watch::Receiver<Arc<Pools>>,
    instance: &Instance,
    action: Digest,
    is_current: impl FnOnce(Origin) -> F,
) -> Result<Option<CachedResult>, StoreError> {
    let (mut to_check, mut pool) = (None, String::new());
    let is_same_pool = |origin: &Origin| {
        let pools = pools.borrow().clone();
        let Ok(mut wanted) = Requirements::parse(&origin.properties) else { return false };
        if pools.take_image(&mut wanted).is_some() == origin.image.is_empty() {
            return false;
        }
        pool.clone_from(&origin.pool);
        to_check = (origin.host_files.is_some() || !origin.image.is_empty()).then(|| origin.clone());
        // The result is valid even if no worker is large enough to make it again.
        pools.resolve_ignoring_memory(&wanted).is_ok_and(|pool| {
            pool.as_str() == origin.pool
                && pools.platform(&pool).is_some_and(|own| *own.fingerprint == origin.fingerprint)
        })
    };
    let Some(result) = store.result(instance, action, is_same_pool).await? else { return Ok(None) };
    let result = CachedResult { result, pool };
    let Some(origin) = to_check else { return Ok(Some(result)) };
    Ok(is_current(origin).await.then_some(result))
}

/// Judges a result when its pool has no worker to ask, if the operator allows that. The result is valid if it was made
/// or confirmed after the last change that a worker noticed, and if it suits the last worker's processor.
pub fn was_current(pools: &Pools, origin: &Origin, confirmed_ms: u64) -> bool {
    let Ok(pool) = origin.pool.parse() else { return false };
    let suits = |last: &v1::Toolset| origin.processor.is_empty() || origin.processor == last.processor;
    pools.allows_unchecked_hits(&pool)
        && origin.made_at_ms.max(confirmed_ms) >= pools.host_changed_at_ms(&pool)
        && pools.platform(&pool).is_some_and(|platform| suits(&platform.toolset))
}

impl ExecutionService {
    /// Returns an action's cached result, if it has one that is valid for the build `invocation`.
    pub async fn cached_result(
        &self,
        instance: &Instance,
        action: Digest,
        invocation: &str,
    ) -> Result<Option<CachedResult>, StoreError> {
        Ok(self.look_up(instance, action, invocation).await?.0)
    }

    /// Does the same as [`Self::cached_result`]. After a miss, it also returns whether the store has a result that a
    /// worker may yet confirm.
    pub(super) async fn look_up(
        &self,
        instance: &Instance,
        action: Digest,
        invocation: &str,
    ) -> Result<(Option<CachedResult>, bool), StoreError> {
        let is_unchecked = AtomicBool::new(false);
        let is_current = |origin| async {
            let validity = self.validity(origin, invocation).await;
            is_unchecked.store(validity == Validity::Unchecked, Ordering::Relaxed);
            validity == Validity::Current
        };
        let result = find_valid_result(&self.store, &self.shared.pools, instance, action, is_current).await?;
        Ok((result, is_unchecked.into_inner()))
    }

    /// Arranges to look `action` up again once it has been given a worker, since that worker can check the cached
    /// result's host files. The worker gets the lease only if that look-up is a miss too.
    pub(super) fn recheck_cache_when_placed(&self, action: &Action) {
        let (sender, placed) = oneshot::channel();
        *action.recheck_cache.lock() = Some(sender);
        let (service, context, digest) = (self.clone(), action.context.clone(), action.digest);
        let group = action.sharing_group.clone();
        tokio::spawn(async move {
            // The sender is dropped if the action ends before it is placed.
            let Ok((job, lease)) = placed.await else { return };
            let cached = service.cached_result(&context.instance, digest, &context.invocation).await;
            let mut result = cached.ok().flatten().map(|cached| cached.result);
            if let Some(group) = group.filter(|_| result.is_none()) {
                result = service
                    .look_up_shared(&context, &group, digest)
                    .await
                    .ok()
                    .and_then(|(result, _)| result);
            }
            let result = result.map(Box::new);
            _ = service.driver.send(DriverCommand::CacheRechecked { job, lease, result }).await;
        });
    }

    /// Returns whether the host files of a result from `origin` are unchanged, and its image is that of the build
    /// `invocation`.
    pub async fn is_current(&self, origin: Origin, invocation: &str) -> bool {
        self.validity(origin, invocation).await == Validity::Current
    }

    /// Has a worker of the result's pool check that the files that the action read are unchanged.
    async fn validity(&self, origin: Origin, invocation: &str) -> Validity {
        if !origin.image.is_empty() && !Box::pin(self.has_current_image(&origin, invocation)).await {
            return Validity::Retired;
        }
        let (checks, origin) = (&self.shared.host_file_checks, Arc::new(origin));
        let (Ok(pool), Some(files)) = (origin.pool.parse::<PoolName>(), &origin.host_files) else {
            return Validity::Current;
        };
        let (key, asked_at) = ((pool.clone(), files.state.clone()), clock::now_ms());
        let was_current = || {
            let confirmed = checks.confirmed.lock().get(&key).copied().unwrap_or(0);
            was_current(&self.shared.pools.borrow(), &origin, confirmed)
        };
        let decide = async {
            let _permit = checks.permits.acquire().await;
            loop {
                let (pool, origin) = (pool.clone(), origin.clone());
                match self.driver.call(|reply| DriverCommand::CheckHostFiles { pool, origin, reply }).await {
                    Err(_) | Ok(HostFileCheck::OtherProcessor) => return Validity::Retired,
                    Ok(HostFileCheck::NoWorker) if checks.started.elapsed() < RECONNECT_GRACE => {
                        tokio::time::sleep(Duration::from_millis(50)).await;
                    }
                    Ok(HostFileCheck::NoWorker) if was_current() => return Validity::Current,
                    Ok(HostFileCheck::NoWorker) => return Validity::Unchecked,
                    Ok(HostFileCheck::Asked(answer)) => match answer.await {
                        Ok(true) => {
                            checks.confirmed.lock().put(key.clone(), asked_at);
                            return Validity::Current;
                        }
                        Ok(false) => break,
                        // The worker has gone, and another may answer.
                        Err(_) => {}
                    },
                }
            }
            if was_current() {
                let pool = pool.clone();
                _ = self.driver.call(|reply| DriverCommand::HostFilesChanged { pool, reply }).await;
            }
            Validity::Retired
        };
        tokio::time::timeout(CHECK_TIMEOUT, decide).await.unwrap_or(Validity::Unchecked)
    }

    /// Passes on a worker's answer to a check of host files.
    pub async fn on_host_files_checked(&self, session: Session, answer: v1::Checked) {
        _ = self.driver.send(DriverCommand::HostFilesChecked { session, answer }).await;
    }
}
