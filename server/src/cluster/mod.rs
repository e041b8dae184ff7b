//! Knows which server is the leader, and how the other servers reach it.
//!
//! The leader is the one server that runs the [`ExecutionService`], and users know it as the scheduler. A server with
//! an embedded store is always the leader. With a shared store each server answers for the cache itself, and forwards
//! everything else to the leader.

mod election;
mod forward;
mod peer_rpc;
mod remote_leader;

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use futures::FutureExt;
use headroom_client::connect::ServerUrl;
use headroom_proto::Digest;
use headroom_scheduler::Pools;
use headroom_store::{Candidate, RevisionTracker, Store, StoreError, Table};
use headroom_support::Reloadable;
use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout};
use tonic::Status;

pub use peer_rpc::PEER_RPC_PATH;
use remote_leader::RemoteLeader;
pub use remote_leader::{PEER_NAME, is_forwarded};

use crate::{
    admin_log::AdminLog,
    assets::{Assets, DownloadsConfig},
    auth::Authenticator,
    execution::{self, CachedResult, ExecutionConfig, ExecutionService},
    history::{History, HistoryConfig},
    invocations::{Invocations, InvocationsConfig, RequestContext},
    metrics::Metrics,
    slurm::SlurmConfig,
};

/// A request waits this long for a new leader, since Bazel's five retries take only three seconds in all.
const FAILOVER_WAIT: Duration = Duration::from_secs(8);
/// A follower that has not heard from the database for this long is not ready.
const MAX_POLL_AGE: Duration = Duration::from_secs(4);

/// What a server needs in order to serve requests, and to start the execution service if it becomes the leader.
pub struct Dependencies {
    pub store: Store,
    pub authenticator: Arc<Authenticator>,
    pub metrics: Arc<Metrics>,
    pub execution: ExecutionConfig,
    pub history: HistoryConfig,
    pub invocations: InvocationsConfig,
    pub slurm: Vec<SlurmConfig>,
    pub downloads: Reloadable<DownloadsConfig>,
    pub reload_error: Reloadable<String>,
    pub data_dir: PathBuf,
}

/// The server that is the leader now.
#[derive(Clone)]
pub enum Leader {
    Local(Arc<Term>),
    Remote(Arc<RemoteLeader>),
}

/// The leader as this server last saw it, or else the reason why the farm has none.
type Leadership = Result<Leader, Arc<str>>;

/// One period in which this server is the leader.
pub struct Term {
    execution: ExecutionService,
    pub admin_log: AdminLog,
    pub assets: Arc<Assets>,
    /// This server wrote this description of itself in the lease. It is empty with an embedded store.
    candidate: Candidate,
}

/// This server's view of the farm's servers.
pub struct Cluster {
    pub dependencies: Dependencies,
    /// Other hosts reach this server at this URL, once it listens.
    pub url: OnceLock<ServerUrl>,
    leadership: watch::Sender<Leadership>,
    /// The database last named a leader at this time.
    last_poll: Mutex<Instant>,
    /// A follower judges cached results by this copy of the stored pools.
    pools: watch::Sender<Arc<Pools>>,
    pools_revision: RevisionTracker,
    peer_rpc: Mutex<peer_rpc::State>,
    /// This is set to the reason when the server must stop, because its database has turned out to be a copy.
    pub fatal_error: watch::Sender<Option<String>>,
}

impl Dependencies {
    /// Starts all that only the leader runs. `store` must be able to write every table.
    async fn begin_term(&self, store: Store, candidate: Candidate) -> Result<Arc<Term>, StoreError> {
        let history = History::new(store.clone(), self.history.clone());
        let invocations = Invocations::open(store.clone(), &self.invocations).await?;
        let admin_log = AdminLog::new(store.clone());
        let assets =
            Arc::new(Assets::open(store.clone(), self.downloads.clone(), self.data_dir.clone()).await?);
        let execution = ExecutionService::start(
            store,
            history,
            invocations,
            self.metrics.clone(),
            self.execution.clone(),
        )
        .await?;
        Ok(Arc::new(Term { execution, admin_log, assets, candidate }))
    }
}

impl Cluster {
    /// With an embedded store, this starts the execution service. With a shared store, [`Self::run`] may do so later.
    pub async fn open(dependencies: Dependencies) -> Result<Self, StoreError> {
        let leadership = if dependencies.store.is_shared() {
            Err("this server is starting".into())
        } else {
            Ok(Leader::Local(
                dependencies.begin_term(dependencies.store.clone(), Candidate::default()).await?,
            ))
        };
        Ok(Self {
            dependencies,
            url: OnceLock::new(),
            leadership: watch::Sender::new(leadership),
            last_poll: Instant::now().into(),
            pools: watch::Sender::new(Arc::new(Pools::new(Vec::new(), Vec::new()))),
            pools_revision: RevisionTracker::default(),
            peer_rpc: Mutex::default(),
            fatal_error: watch::Sender::default(),
        })
    }

    /// Returns this server's term. Fails unless this server is the leader.
    pub fn own_term(&self) -> Result<Arc<Term>, Status> {
        self.term().ok_or_else(|| Status::unavailable(StoreError::NotLeader.to_string()))
    }

    /// Returns the execution service. Fails unless this server is the leader.
    pub fn execution(&self) -> Result<ExecutionService, Status> {
        Ok(self.own_term()?.execution.clone())
    }

    /// Returns this server's address if it is the leader of a shared store, and otherwise an empty text.
    pub fn own_url(&self) -> String {
        self.term().map(|term| term.candidate.url.clone()).unwrap_or_default()
    }

    /// Returns the leader. If the farm has none, this waits a few seconds for one.
    pub async fn leader(&self) -> Result<Leader, Status> {
        self.wait_for(Result::is_ok).await.map_err(|why| no_leader(&why))
    }

    /// Fails unless this server can answer every kind of request, by itself or through the leader.
    pub async fn check_ready(&self) -> Result<(), Status> {
        match self.leadership().map_err(|why| no_leader(&why))? {
            Leader::Local(term) => {
                term.execution.check_ready().await.map_err(|error| Status::unavailable(error.to_string()))
            }
            Leader::Remote(_) if self.last_poll.lock().elapsed() < MAX_POLL_AGE => Ok(()),
            Leader::Remote(_) => Err(Status::unavailable("this server cannot reach the farm's database")),
        }
    }

    /// Looks an action up in the action cache, and returns its result if that is still valid.
    pub async fn cached_result(
        &self,
        RequestContext { instance, invocation, .. }: &RequestContext,
        action: Digest,
    ) -> Result<Option<CachedResult>, StoreError> {
        if let Some(term) = self.term() {
            return term.execution.cached_result(instance, action, invocation).await;
        }
        // A follower checks the pools' revision at each look-up, so that every server retires a result at once.
        let Dependencies { store, execution: config, .. } = &self.dependencies;
        let reload = async {
            self.pools.send_replace(Arc::new(execution::stored_pools(store, config).await?));
            Ok(())
        };
        self.pools_revision.ensure(store, Table::Pools, reload).boxed().await?;
        let is_current = |origin| self.is_current(origin, invocation).boxed();
        execution::find_valid_result(store, &self.pools.subscribe(), instance, action, is_current).await
    }

    /// Returns whether this server is the leader.
    pub fn is_leader(&self) -> bool {
        matches!(*self.leadership.borrow(), Ok(Leader::Local(_)))
    }

    fn term(&self) -> Option<Arc<Term>> {
        if let Ok(Leader::Local(term)) = &*self.leadership.borrow() { Some(term.clone()) } else { None }
    }

    fn leadership(&self) -> Leadership {
        self.leadership.borrow().clone()
    }

    /// Waits up to [`FAILOVER_WAIT`] for a leadership that is `wanted`, and then returns the latest.
    async fn wait_for(&self, wanted: impl Fn(&Leadership) -> bool) -> Leadership {
        _ = timeout(FAILOVER_WAIT, async { drop(self.leadership.subscribe().wait_for(wanted).await) }).await;
        self.leadership()
    }
}

fn no_leader(why: &str) -> Status {
    Status::unavailable(format!("the farm has no scheduler just now: {why}"))
}

fn leader_changed() -> Status {
    Status::unavailable("the scheduler has changed. Try again")
}
