//! An action's path from Execute to its answer: the scheduler joined to the store, the history,
//! the workers and the clients that wait.

mod driver;
mod journal;
mod links;
mod operations;
mod pools;
mod reports;
mod submit;
mod visits;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use headroom_proto::{Digest, Instance, PoolName, reapi, v1};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tonic::Status;

use driver::Driver;
pub use links::Session;
pub use operations::{Operation, Progress};
pub use submit::Request;

use crate::{
    history::{History, Signature},
    scheduler::{Devices, Policy, PoolConfig, PoolRecord, Pools, Scheduler, User},
    store::{InputTree, Pin, Store, StoreError, Table},
};

/// How many actions have their inputs checked at once. Each check holds a tree in memory, and
/// later ones reuse what earlier ones checked.
const CHECKS_AT_ONCE: usize = 4;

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
    user: Arc<str>,
    priority: i32,
    /// Set from the start, unless the action comes from the journal.
    inputs: OnceLock<Arc<InputTree>>,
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
    visits: visits::Visits,
    cache_hits: AtomicU64,
    cache_misses: AtomicU64,
}

impl Farm {
    /// Starts the task that owns the scheduler. It ends with the last handle.
    pub async fn start(store: Store, history: History, config: ExecutionConfig) -> Result<Self, StoreError> {
        let restore = |pools: &mut Vec<(PoolName, PoolRecord)>, name: &[u8], record| {
            pools.extend(String::from_utf8_lossy(name).parse().ok().map(|name| (name, record)));
        };
        let stored = store.fold_records(Table::Pools, Vec::new(), Vec::new(), restore).await?;
        let (epoch, _) = uuid::Uuid::new_v4().as_u64_pair();
        let scheduler =
            Scheduler::new(config.policy.clone(), Pools::new(config.pools.clone(), stored), epoch);
        let (errands, inbox) = mpsc::channel(1024);
        let driver = Driver::new(scheduler, store.clone(), history.clone());
        let pools = driver.published_pools.subscribe();
        tokio::spawn(driver.run(inbox));
        let (visits, cache_hits, cache_misses) = Default::default();
        let shared = Shared {
            config,
            pools,
            checks: Semaphore::new(CHECKS_AT_ONCE),
            visits,
            cache_hits,
            cache_misses,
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

    pub fn count_lookup(&self, hit: bool) {
        (if hit { &self.shared.cache_hits } else { &self.shared.cache_misses }).fetch_add(1, Relaxed);
    }

    /// Running actions are named only if they belong to `instance`.
    pub async fn status(&self, instance: Instance) -> Result<v1::FarmStatus, Status> {
        let mut status = self.ask(move |driver| driver.status(&instance)).await?;
        let counts = status.actions.get_or_insert_default();
        counts.cache_hits = self.shared.cache_hits.load(Relaxed);
        counts.cache_misses = self.shared.cache_misses.load(Relaxed);
        status.store = Some(self.store.status().await?);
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
        answer.await.map_err(|_| Status::unavailable("the server is stopping"))
    }
}
