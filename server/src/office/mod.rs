//! Which server is the scheduler, and how the others reach it.
//!
//! With an embedded store it is always this one. With a shared store each server answers for the cache itself, and
//! forwards all else.

mod election;
mod forward;
mod notes;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::FutureExt;
use headroom_proto::{Digest, Instance, reapi::ActionResult};
use headroom_scheduler::Pools;
use headroom_store::{Candidate, RevisionTracker, Store, StoreError, Table};
use tokio::{sync::watch, time::timeout};
use tonic::Status;

use forward::Leader;
pub use forward::is_forwarded;

use crate::{
    activity::{Activity, ActivityConfig},
    api::OrStatus,
    auth::Gate,
    execution::{self, ExecutionConfig, Farm},
    history::{History, HistoryConfig},
    metrics::Metrics,
    slurm::SlurmConfig,
};

/// A request waits this long for a new scheduler. Bazel's five retries take only three seconds between them.
const SUCCESSION_WAIT: Duration = Duration::from_secs(8);

/// A server that has not heard from the database for this long is not ready.
const LOOK_TRUSTED: Duration = Duration::from_secs(4);

/// What it takes to start a farm.
pub struct Charter {
    pub store: Store,
    pub gate: Arc<Gate>,
    pub metrics: Arc<Metrics>,
    pub execution: ExecutionConfig,
    pub history: HistoryConfig,
    pub activity: ActivityConfig,
    pub slurm: Vec<SlurmConfig>,
}

#[derive(Clone)]
enum Holder {
    Own(Arc<Term>),
    Other(Arc<Leader>),
    /// With the reason.
    Vacant(Arc<str>),
}

struct Term {
    farm: Farm,
    own: Candidate,
}

pub struct Office {
    pub charter: Charter,
    holder: watch::Sender<Holder>,
    /// When the database last said who holds the office.
    last_look: parking_lot::Mutex<Instant>,
    /// As they are stored, for a server that is not the scheduler.
    pools: watch::Sender<Arc<Pools>>,
    pools_freshness: RevisionTracker,
    notes: parking_lot::Mutex<notes::Notes>,
    /// Why this server must stop, once its database has turned out to be a copy.
    pub disowned: watch::Sender<Option<String>>,
}

impl Charter {
    async fn start_farm(&self, store: Store) -> Result<Farm, StoreError> {
        let history = History::new(store.clone(), self.history.clone());
        let activity = Activity::open(store.clone(), &self.activity).await?;
        Farm::start(store, history, activity, self.metrics.clone(), self.execution.clone()).await
    }
}

impl Office {
    pub async fn open(charter: Charter) -> Result<Self, StoreError> {
        let pools = Pools::new(Vec::new(), Vec::new());
        let holder = if charter.store.is_shared() {
            Holder::Vacant("this server is starting".into())
        } else {
            Holder::Own(Arc::new(Term {
                farm: charter.start_farm(charter.store.clone()).await?,
                own: Candidate::default(),
            }))
        };
        Ok(Self {
            charter,
            holder: watch::Sender::new(holder),
            last_look: Instant::now().into(),
            pools: watch::Sender::new(Arc::new(pools)),
            pools_freshness: RevisionTracker::default(),
            notes: parking_lot::Mutex::default(),
            disowned: watch::Sender::default(),
        })
    }

    /// Fails unless this server is the scheduler.
    pub fn farm(&self) -> Result<Farm, Status> {
        Ok(self.term().ok_or(StoreError::NotLeader).or_status()?.farm.clone())
    }

    /// Where this server is, if it is the scheduler of a shared store.
    pub fn own_url(&self) -> String {
        self.term().map(|term| term.own.url.clone()).unwrap_or_default()
    }

    pub async fn check_ready(&self) -> Result<(), Status> {
        match self.holder() {
            Holder::Own(term) => term.farm.check_ready().await,
            Holder::Other(_) if self.last_look.lock().elapsed() < LOOK_TRUSTED => Ok(()),
            Holder::Other(_) => Err(Status::unavailable("this server cannot reach the farm's database")),
            Holder::Vacant(why) => Err(vacancy(&why)),
        }
    }

    pub async fn cached(
        &self,
        instance: &Instance,
        action: Digest,
    ) -> Result<Option<ActionResult>, StoreError> {
        let store = &self.charter.store;
        if let Some(term) = self.term() {
            return term.farm.cached(instance, action).await;
        }
        // So that a pool's results are retired on every server at once.
        let reload = async {
            self.pools.send_replace(Arc::new(execution::stored_pools(store, &self.charter.execution).await?));
            Ok(())
        };
        self.pools_freshness.ensure(store, Table::Pools, reload).boxed().await?;
        execution::cached(store, &self.pools.subscribe(), instance, action, |origin| {
            self.is_current(origin).boxed()
        })
        .await
    }

    fn term(&self) -> Option<Arc<Term>> {
        if let Holder::Own(term) = &*self.holder.borrow() { Some(term.clone()) } else { None }
    }

    fn holder(&self) -> Holder {
        self.holder.borrow().clone()
    }

    /// The first holder that is `wanted`, or else the latest.
    async fn await_holder(&self, wanted: impl Fn(&Holder) -> bool) -> Holder {
        _ = timeout(SUCCESSION_WAIT, async { drop(self.holder.subscribe().wait_for(wanted).await) }).await;
        self.holder()
    }

    async fn settled(&self) -> Holder {
        self.await_holder(|holder| !matches!(holder, Holder::Vacant(_))).await
    }
}

fn vacancy(why: &str) -> Status {
    Status::unavailable(format!("the farm has no scheduler just now: {why}"))
}
