//! An action's path from Execute to its answer: the scheduler joined to the store, the history,
//! the workers and the clients that wait.

mod driver;
mod inquiry;
mod journal;
mod links;
mod operations;
mod pools;
mod reports;
mod submit;
mod validity;
mod visits;
mod witness;

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock, atomic::AtomicBool},
    time::{Duration, SystemTime},
};

use headroom_proto::{Digest, Instance, PoolName, reapi, v1};
use headroom_scheduler::{Devices, Policy, PoolConfig, Pools, Scheduler, User, estimator::Signature};
use headroom_store::{InputTree, Pin, Store, StoreError};
use headroom_support::clock;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use driver::Driver;
pub use links::Session;
pub use operations::{Operation, Progress};
pub use pools::stored_pools;
pub use submit::Request;
pub use validity::{cached, was_current};
use witness::Witness;
pub use witness::describe_upload;

use crate::{
    activity::{Activity, Asker, State},
    api::OrStatus,
    history::History,
    metrics::Metrics,
};

/// How many actions have their inputs checked at once. Each check holds a tree in memory, and
/// later ones reuse what earlier ones checked.
const CHECKS_AT_ONCE: usize = 4;
const LOOKUP_ONLY_SHOWN_MS: u64 = 3_600_000;

#[derive(Debug, Clone)]
pub struct ExecutionConfig {
    pub policy: Policy,
    pub pools: Vec<PoolConfig>,
    /// For an action that sets none. Only tests do.
    pub default_timeout: Duration,
    pub max_timeout: Duration,
    /// How many actions may be queued or running.
    pub max_actions: usize,
    pub default_allowance: Allowance,
    /// By user.
    pub allowances: BTreeMap<String, Allowance>,
}

/// What one user may have of the farm.
#[derive(Debug, Clone, Copy)]
pub struct Allowance {
    pub weight: u32,
    pub max_queued: usize,
}

impl ExecutionConfig {
    fn allowance(&self, user: &str) -> Allowance {
        self.allowances.get(user).copied().unwrap_or(self.default_allowance)
    }

    fn user(&self, name: &Arc<str>) -> User {
        User { name: name.clone(), weight: self.allowance(name).weight }
    }
}

impl Default for ExecutionConfig {
    fn default() -> Self {
        Self {
            policy: Policy::default(),
            pools: Vec::new(),
            default_timeout: Duration::from_hours(4),
            max_timeout: Duration::from_hours(24),
            max_actions: 100_000,
            default_allowance: Allowance { weight: 1, max_queued: 20_000 },
            allowances: BTreeMap::new(),
        }
    }
}

/// An action that has been checked, and whose inputs stay in the store for as long as this lives.
struct Action {
    /// Its operation's. It is partly random, so that no name comes again by chance after a restart.
    id: uuid::Uuid,
    digest: Digest,
    command: Digest,
    input_root: Digest,
    timeout: Duration,
    do_not_cache: bool,
    properties: Vec<reapi::platform::Property>,
    devices: Devices,
    signature: Signature,
    queued_at: SystemTime,
    /// Who asked for it first, and how.
    asker: Asker,
    priority: i32,
    /// Set from the start, unless the action comes from the journal.
    inputs: OnceLock<Arc<InputTree>>,
    /// Set while the action has a cached result that no worker has been there to check.
    to_confirm: Mutex<Option<Farm>>,
    /// An earlier run only seemed to have met a full disk, so the next one's word stands.
    had_suspect_run: AtomicBool,
    _pin: Pin,
    _visit: visits::Visit,
}

type Errand = Box<dyn FnOnce(&mut Driver) + Send>;

/// A handle to the running farm. Clones share it.
#[derive(Clone)]
pub struct Farm {
    errands: mpsc::Sender<Errand>,
    store: Store,
    history: History,
    shared: Arc<Shared>,
}

struct Shared {
    config: ExecutionConfig,
    /// A copy of the scheduler's, so that a cache lookup need not wait for it.
    pools: watch::Receiver<Arc<Pools>>,
    checks: Semaphore,
    host_checks: validity::Checks,
    visits: visits::Visits,
    witness: Witness,
    /// To cancel it ends the driver, and the driver's end cancels it.
    over: CancellationToken,
    /// Set once the inputs of the journal's actions are pinned.
    repinned: CancellationToken,
}

impl Farm {
    /// Starts the task that owns the scheduler. It ends with the last handle.
    pub async fn start(
        store: Store,
        history: History,
        activity: Activity,
        metrics: Arc<Metrics>,
        config: ExecutionConfig,
    ) -> Result<Self, StoreError> {
        let (epoch, _) = uuid::Uuid::new_v4().as_u64_pair();
        let scheduler = Scheduler::new(config.policy.clone(), stored_pools(&store, &config).await?, epoch);
        let (errands, inbox) = mpsc::channel(1024);
        let witness = Witness { activity, metrics };
        let driver = Driver::new(scheduler, store.clone(), history.clone(), witness.clone());
        let pools = driver.published_pools.subscribe();
        let over = CancellationToken::new();
        let ending = over.clone().drop_guard();
        tokio::spawn(over.clone().run_until_cancelled_owned(async move {
            driver.run(inbox).await;
            drop(ending);
        }));

        let shared = Shared {
            config,
            pools,
            checks: Semaphore::new(CHECKS_AT_ONCE),
            host_checks: validity::Checks::default(),
            visits: visits::Visits::default(),
            witness,
            over,
            repinned: CancellationToken::new(),
        };
        let farm = Self { errands, store, history, shared: Arc::new(shared) };
        farm.adopt_journal().await?;
        Ok(farm)
    }

    /// Whether `instance` has an action queued or running in `pool`.
    pub fn is_working_for(&self, pool: &PoolName, instance: &Instance) -> bool {
        self.shared.visits.includes(pool, instance)
    }

    /// The operation of this name, if it is running or ended a short while ago.
    pub async fn operation(&self, name: String) -> Result<Option<Operation>, Status> {
        self.ask(move |driver| driver.operations.find(&name)).await
    }

    /// Cancel it to stop the farm, and to end its clients' and workers' streams.
    pub fn over(&self) -> &CancellationToken {
        &self.shared.over
    }

    /// Waits until all that its actions need is pinned.
    pub async fn repinned(&self) {
        self.shared.repinned.cancelled().await;
    }

    /// Whether it is certain that no other server has become the scheduler.
    pub async fn is_in_term(&self) -> bool {
        self.store.check_leadership().await.is_ok()
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    pub fn activity(&self) -> &Activity {
        &self.shared.witness.activity
    }

    pub fn metrics(&self) -> &Arc<Metrics> {
        &self.shared.witness.metrics
    }

    /// If it has not, it is a cache, and clients are right to run their own actions.
    pub fn has_had_workers(&self) -> bool {
        let pools = self.shared.pools.borrow();
        pools.names().any(|pool| pools.platform(pool).is_some())
    }

    pub fn count_lookups(&self, asker: &Asker, hits: u64, misses: u64) {
        self.activity().looked_up(asker, hits, misses);
        self.metrics().looked_up(hits, misses);
    }

    /// Records that a client has run an action itself.
    pub fn count_upload(&self, asker: &Asker, record: v1::ActionRecord) {
        self.shared.witness.passed(record, asker, State::Uploaded, "");
    }

    /// Actions and builds are named only if their instance is `shown`.
    pub async fn status(
        &self,
        shown: impl Fn(&str) -> bool + Clone + Send + 'static,
    ) -> Result<v1::FarmStatus, Status> {
        let is_shown = shown.clone();
        let mut status = self.ask(move |driver| driver.status(is_shown)).await?;
        let counts = status.actions.get_or_insert_default();
        (counts.cache_hits, counts.cache_misses) =
            (self.metrics().lookups(true), self.metrics().lookups(false));
        status.store = Some(self.store.status().await.or_status()?);
        if self.has_had_workers() {
            let since = clock::now_ms().saturating_sub(LOOKUP_ONLY_SHOWN_MS);
            let wanted = |build: &v1::BuildRecord| build.last_at_ms > since && shown(&build.instance);
            status.lookup_only_builds = self.activity().lookup_only_builds(wanted, 100);
        }
        Ok(status)
    }

    /// Fails unless the scheduler answers.
    pub async fn check_ready(&self) -> Result<(), Status> {
        self.ask(|_| ()).await
    }

    /// Has the task that owns the scheduler do something.
    async fn ask<T: Send + 'static>(
        &self,
        errand: impl FnOnce(&mut Driver) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let (reply, answer) = oneshot::channel();
        // If it cannot be sent, `reply` is dropped with it.
        _ = self.errands.send(Box::new(|driver| _ = reply.send(errand(driver)))).await;
        answer.await.map_err(|_| Status::unavailable("the scheduler is stopping. Try again"))
    }
}
