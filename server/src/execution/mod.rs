//! Takes an action from Execute to its response, by joining the scheduler to the store, the history, the workers and
//! the clients that wait.
//!
//! [`admission`] checks a request and queues it. The [`driver`] task owns the scheduler, and sends leases to workers
//! once they are in the [`journal`]. [`completion`] stores what a worker reports, and [`operations`] gives the response
//! to the clients.

mod action;
mod active_instances;
mod admission;
mod cancellation;
mod command;
mod completion;
mod config;
mod diagnostics;
mod driver;
mod error;
mod images;
mod journal;
mod live_logs;
mod operations;
mod pools;
mod recorder;
mod recovery;
mod responses;
mod sharing;
mod validity;
mod worker_connections;

use std::sync::Arc;

use headroom_proto::{Instance, PoolName, v1};
use headroom_scheduler::{Pools, Scheduler};
use headroom_store::{Store, StoreError};
use headroom_support::clock;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

use active_instances::ActiveInstances;
pub use admission::Request;
use command::{DriverCommand, DriverHandle};
pub use config::ExecutionConfig;
use driver::Driver;
pub use error::ExecutionError;
pub use operations::{Operation, OperationQuery, Progress};
pub use pools::stored_pools;
use recorder::ActionRecorder;
pub use recorder::describe_upload;
pub use responses::missing_blobs;
pub use validity::{CachedResult, find_valid_result, was_current};
pub use worker_connections::Session;

use crate::{
    history::History,
    images::Images,
    invocations::{Invocations, RequestContext, State},
    metrics::Metrics,
    usage::{Accounts, Hits},
};

/// This many actions have their inputs checked at once. Each check holds a tree in memory, and later checks reuse the
/// work of earlier ones.
const INPUT_CHECK_CONCURRENCY: usize = 4;
/// The status lists builds that use the cache but execute nothing. Each is listed for this long after its last request.
const LOOKUP_ONLY_SHOWN_MS: u64 = 3_600_000;

/// A handle to the part of the server that executes actions. Only the leader has one, and clones share it.
#[derive(Clone)]
pub struct ExecutionService {
    driver: DriverHandle,
    store: Store,
    history: History,
    shared: Arc<Shared>,
}

struct Shared {
    config: ExecutionConfig,
    images: Arc<Images>,
    /// The driver publishes this copy of the scheduler's pools, so that a cache look-up need not wait for the driver.
    pools: watch::Receiver<Arc<Pools>>,
    input_checks: Semaphore,
    host_file_checks: validity::HostFileChecks,
    active_instances: ActiveInstances,
    recorder: ActionRecorder,
    /// Cancelling this token ends the driver, and the driver cancels it when it ends.
    shutdown: CancellationToken,
    /// This token is cancelled once the inputs of the journal's actions are pinned.
    inputs_pinned: CancellationToken,
}

impl ExecutionService {
    /// Starts the driver, and takes up the actions that the journal lists as running.
    pub async fn start(
        store: Store,
        history: History,
        invocations: Invocations,
        metrics: Arc<Metrics>,
        config: ExecutionConfig,
    ) -> Result<Self, StoreError> {
        let (epoch, _) = uuid::Uuid::new_v4().as_u64_pair();
        let scheduler = Scheduler::new(config.policy.clone(), stored_pools(&store, &config).await?, epoch);
        let shutdown = CancellationToken::new();
        let recorder = ActionRecorder {
            invocations,
            metrics,
            accounts: Accounts::open(store.clone(), shutdown.clone()),
        };
        let driver = Driver::new(scheduler, store.clone(), history.clone(), recorder.clone());
        let shared = Shared {
            images: Arc::new(Images::open(store.clone(), config.images.clone()).await?),
            config,
            pools: driver.subscribe_to_pools(),
            input_checks: Semaphore::new(INPUT_CHECK_CONCURRENCY),
            host_file_checks: validity::HostFileChecks::default(),
            active_instances: ActiveInstances::default(),
            recorder,
            shutdown: shutdown.clone(),
            inputs_pinned: CancellationToken::new(),
        };
        let service = Self { driver: driver.spawn(shutdown), store, history, shared: Arc::new(shared) };
        service.recover_running_actions().await?;
        Ok(service)
    }

    /// Returns whether `instance` has an action queued or running in `pool`.
    pub fn is_working_for(&self, pool: &PoolName, instance: &Instance) -> bool {
        self.shared.active_instances.contains(pool, instance)
    }

    /// Returns the operation called `name`, if it is in progress or ended a short while ago, for `waiter` to wait on.
    pub async fn operation(
        &self,
        name: String,
        waiter: RequestContext,
    ) -> Result<Option<Operation>, ExecutionError> {
        self.driver.call(|reply| DriverCommand::FindOperation { name, waiter, reply }).await
    }

    /// Lists operations that are in progress or ended a short while ago.
    pub async fn operations(&self, query: OperationQuery) -> Result<Vec<Operation>, ExecutionError> {
        self.driver.call(|reply| DriverCommand::ListOperations { query, reply }).await
    }

    /// Returns the token that stops the service, and so ends the streams of its clients and workers.
    pub fn shutdown(&self) -> &CancellationToken {
        &self.shared.shutdown
    }

    /// Waits until the inputs of the actions from the journal are pinned. Nothing may be evicted before that.
    pub async fn wait_until_inputs_are_pinned(&self) {
        self.shared.inputs_pinned.cancelled().await;
    }

    /// Asks the store, and returns whether it is certain that no other server has become the leader.
    pub async fn is_still_leader(&self) -> bool {
        self.store.check_leadership().await.is_ok()
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    pub fn images(&self) -> &Images {
        &self.shared.images
    }

    pub fn invocations(&self) -> &Invocations {
        &self.shared.recorder.invocations
    }

    pub fn accounts(&self) -> &Accounts {
        &self.shared.recorder.accounts
    }

    /// Stores the records and the charges that are still only in memory, as far as the store takes them.
    pub async fn save_records(&self) {
        _ = tokio::join!(self.invocations().save_all(), self.accounts().save());
    }

    /// Returns whether any pool has ever had a worker. If none has, the farm is only a cache, and its clients are right
    /// to run their own actions.
    pub fn has_had_workers(&self) -> bool {
        let pools = self.shared.pools.borrow();
        pools.names().any(|pool| pools.platform(pool).is_some())
    }

    /// Counts a build's look-ups in the action cache. The hits are on results that `pool` made.
    pub fn count_lookups(&self, context: &RequestContext, pool: &str, hits: Hits, misses: u64) {
        self.invocations().count_lookups(context, hits.count, misses);
        self.shared.recorder.metrics.count_lookups(hits.count, misses);
        self.accounts().credit_hits(context, pool, hits);
    }

    /// Records that a client has run an action itself.
    pub fn count_upload(&self, context: &RequestContext, record: v1::ActionRecord) {
        self.shared.recorder.ended_without_queueing(record, context, State::Uploaded, "");
    }

    /// Returns the farm's status. It names an action or a build only if `is_visible` accepts its instance.
    pub async fn status(
        &self,
        is_visible: impl Fn(&str) -> bool + Clone + Send + 'static,
    ) -> Result<v1::FarmStatus, ExecutionError> {
        let filter = Box::new(is_visible.clone());
        let mut status =
            self.driver.call(|reply| DriverCommand::Status { is_visible: filter, reply }).await?;
        let counts = status.actions.get_or_insert_default();
        (counts.cache_hits, counts.cache_misses) = self.shared.recorder.metrics.lookups();
        status.store = Some(self.store.status().await?);
        if self.has_had_workers() {
            let since = clock::now_ms().saturating_sub(LOOKUP_ONLY_SHOWN_MS);
            let wanted = |build: &v1::BuildRecord| build.last_at_ms > since && is_visible(&build.instance);
            status.lookup_only_builds = self.invocations().lookup_only_builds(wanted, 100);
        }
        Ok(status)
    }

    /// Fails unless the driver answers.
    pub async fn check_ready(&self) -> Result<(), ExecutionError> {
        self.driver.call(DriverCommand::Ping).await
    }
}
