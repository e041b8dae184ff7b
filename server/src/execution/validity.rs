//! Whether a result that the farm made still stands: its pool would give the same today.

use std::{
    num::NonZeroUsize,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use headroom_proto::{
    ByteSize, Digest, Instance, PoolName,
    platform::Requirements,
    reapi::{ActionResult, ExecuteResponse},
    v1,
};
use headroom_scheduler::{Event, HostFileChecker, JobId, Outcome, Pools, RunningLease};
use headroom_store::{Origin, Store, StoreError};
use headroom_support::clock;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot, watch};

use super::{Action, Driver, Farm};

/// A worker that takes longer to check costs the client a miss. Bazel gives up on a call after a minute.
const CHECK_TIMEOUT: Duration = Duration::from_secs(45);
/// Workers come back within this time of a server's start, so until then a pool is not taken to have none.
const WORKERS_RETURN: Duration = Duration::from_secs(3);
const CHECK_CONCURRENCY: usize = 256;
const MAX_CONFIRMED: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

/// The checks of host files that a farm has under way, and those that it remembers.
pub struct Checks {
    started: Instant,
    permits: Semaphore,
    /// When a worker last found each state of host files unchanged, in milliseconds.
    confirmed: Mutex<LruCache<(PoolName, Vec<u8>), u64>>,
}

impl Default for Checks {
    fn default() -> Self {
        let confirmed = Mutex::new(LruCache::sparse(MAX_CONFIRMED));
        Self { started: Instant::now(), permits: Semaphore::new(CHECK_CONCURRENCY), confirmed }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Validity {
    Current,
    Retired,
    /// No worker is there to say.
    Unchecked,
}

enum Progress {
    OtherProcessor,
    Asked(oneshot::Receiver<bool>),
    NoWorker,
}

/// Finds a result that is a hit. One that the farm made is a hit only while its action would run in the same pool,
/// that pool has the same fingerprint, and `is_current` says that its hosts have not changed.
pub async fn cached<F: Future<Output = bool>>(
    store: &Store,
    pools: &watch::Receiver<Arc<Pools>>,
    instance: &Instance,
    action: Digest,
    is_current: impl FnOnce(Origin) -> F,
) -> Result<Option<ActionResult>, StoreError> {
    let mut to_check = None;
    let holds = |origin: &Origin| {
        let pools = pools.borrow().clone();
        let Ok(wanted) = Requirements::parse(&origin.properties) else { return false };
        to_check = origin.host_files.is_some().then(|| origin.clone());
        // The result stands even if no worker is large enough to make it again.
        pools.choose(&wanted).is_ok_and(|pool| {
            pool.as_str() == origin.pool
                && pools.platform(&pool).is_some_and(|own| *own.fingerprint == origin.fingerprint)
        })
    };
    let Some(result) = store.result(instance, action, holds).await? else { return Ok(None) };
    let Some(origin) = to_check else { return Ok(Some(result)) };
    Ok(is_current(origin).await.then_some(result))
}

/// Judges a result by its pool as that was last seen, if the operator allows that. It stands if it was made or
/// `confirmed` after the last change that a worker noticed, and suits the last worker's processor.
pub fn was_current(pools: &Pools, origin: &Origin, confirmed_ms: u64) -> bool {
    let Ok(pool) = origin.pool.parse() else { return false };
    let suits = |last: &v1::Toolset| origin.processor.is_empty() || origin.processor == last.processor;
    pools.allows_unchecked_hits(&pool)
        && origin.made_at_ms.max(confirmed_ms) >= pools.host_changed_at_ms(&pool)
        && pools.platform(&pool).is_some_and(|platform| suits(&platform.toolset))
}

impl Farm {
    pub async fn cached(
        &self,
        instance: &Instance,
        action: Digest,
    ) -> Result<Option<ActionResult>, StoreError> {
        Ok(self.look_up(instance, action).await?.0)
    }

    /// As [`Self::cached`]. After a miss, it says too whether there is a result that a worker may yet confirm.
    pub(super) async fn look_up(
        &self,
        instance: &Instance,
        action: Digest,
    ) -> Result<(Option<ActionResult>, bool), StoreError> {
        let is_unchecked = AtomicBool::new(false);
        let is_current = |origin| async {
            let validity = self.validity(origin).await;
            is_unchecked.store(validity == Validity::Unchecked, Ordering::Relaxed);
            validity == Validity::Current
        };
        let result = cached(&self.store, &self.shared.pools, instance, action, is_current).await?;
        Ok((result, is_unchecked.into_inner()))
    }

    /// Looks an action up again, now that it has been given a worker. It sends the lease only if that is a miss too.
    pub(super) async fn confirm(self, job: JobId, run: RunningLease, action: Arc<Action>) {
        let result = self.cached(&action.signature.instance, action.digest).await.ok().flatten();
        let RunningLease { worker, lease, .. } = run;
        let go_on = move |driver: &mut Driver| {
            if result.is_some() {
                let event =
                    Event::Finished { worker, lease, peak: ByteSize::ZERO, outcome: Outcome::Answered };
                driver.handle(
                    event,
                    Some(ExecuteResponse { result, cached_result: true, ..Default::default() }),
                );
            } else if driver.scheduler().job_of(worker, lease) == Some(job) {
                driver.send_lease(job, &run);
            }
        };
        _ = self.ask(go_on).await;
    }

    /// Says whether a result from `origin` is a hit.
    pub async fn is_current(&self, origin: Origin) -> bool {
        self.validity(origin).await == Validity::Current
    }

    /// Has a worker of the result's pool check that the files that the action read are unchanged.
    async fn validity(&self, origin: Origin) -> Validity {
        let (checks, origin) = (&self.shared.host_checks, Arc::new(origin));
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
                match self.ask(move |driver| driver.begin_check(&pool, &origin)).await {
                    Err(_) | Ok(Progress::OtherProcessor) => return Validity::Retired,
                    Ok(Progress::NoWorker) if checks.started.elapsed() < WORKERS_RETURN => {
                        tokio::time::sleep(Duration::from_millis(50)).await;
                    }
                    Ok(Progress::NoWorker) if was_current() => return Validity::Current,
                    Ok(Progress::NoWorker) => return Validity::Unchecked,
                    Ok(Progress::Asked(answer)) => match answer.await {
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
                _ = self.ask(move |driver| driver.note_host_change(&pool)).await;
            }
            Validity::Retired
        };
        tokio::time::timeout(CHECK_TIMEOUT, decide).await.unwrap_or(Validity::Unchecked)
    }

    pub async fn take_answer(&self, session: super::Session, answer: v1::Checked) {
        _ = self.ask(move |driver| driver.links.answer(session, &answer)).await;
    }
}

impl Driver {
    fn begin_check(&mut self, pool: &PoolName, origin: &Origin) -> Progress {
        let wanted = Requirements::parse(&origin.properties).unwrap_or_default();
        match self.scheduler().host_file_checker(
            pool,
            &wanted.constraints,
            &origin.processor,
            origin.targets_processor,
        ) {
            HostFileChecker::OtherProcessor => Progress::OtherProcessor,
            HostFileChecker::NoWorker => Progress::NoWorker,
            HostFileChecker::By(worker) => {
                Progress::Asked(self.links.check(worker, origin.host_files.clone()))
            }
        }
    }
}
