//! Headroom's server: a content-addressed store, an action cache and a scheduler behind one port.

mod activity;
mod api;
mod auth;
mod config;
mod execution;
mod explain;
mod history;
mod metrics;
mod pattern;
mod scheduler;
mod slurm;
mod store;
mod transport;
mod web;

use std::{convert::Infallible, sync::Arc};

use headroom_proto::{
    Invalid,
    connect::{Connection, ServerUrl},
    invalid,
};

use auth::Mode;
pub use config::{ServerArgs, ServerConfig};

/// The pure cores, for the simulator. They are no stable interface.
#[doc(hidden)]
pub mod internals {
    pub use crate::{
        history::{Estimator, Key, Observation, Record, Signature, Tiers, learn},
        scheduler::*,
    };
}

/// A server that has its port and its data directory, but takes no connections yet.
pub struct Server {
    port: transport::Port,
    door: Arc<transport::Door>,
    farm: execution::Farm,
    slurm: Vec<slurm::SlurmConfig>,
}

impl Server {
    pub async fn open(config: ServerConfig) -> Result<Self, Invalid> {
        let port = transport::Port::take(config.listen, config.auth.mode != Mode::Owner).await?;
        let tls = tokio::task::spawn_blocking(move || config.tls.map(|tls| tls.acceptor()).transpose());
        let tls = tls.await.map_err(|error| invalid!("cannot start: {error}"))??;
        let failed = |error| match error {
            store::StoreError::Invalid(invalid) => invalid,
            error if error.is_for_lack_of_room() => invalid!(
                "cannot open {}, since its disk is full. Free 50 MiB. Files under blobs/ there may be deleted, if you then run `headroom cache verify`",
                config.data_dir.display()
            ),
            error => invalid!("cannot open {}: {error}", config.data_dir.display()),
        };
        let store = store::Store::open(&config.data_dir, config.store).await.map_err(failed)?;
        let history = history::History::new(store.clone(), config.history);
        let activity = activity::Activity::open(store.clone(), &config.activity).await.map_err(failed)?;
        let metrics =
            Arc::new(metrics::Metrics::new().map_err(|error| invalid!("cannot set up metrics: {error}"))?);
        let farm = execution::Farm::start(
            store.clone(),
            history.clone(),
            activity,
            metrics.clone(),
            config.execution,
        );
        let farm = farm.await.map_err(failed)?;
        let tokens = auth::Tokens::load(store.clone()).await.map_err(failed)?;
        let gate = Arc::new(auth::Gate { config: config.auth, tokens });
        let router = api::routes(store, history, farm.clone(), gate.clone(), config.limits.idle_upload)
            .await
            .map_err(|error| invalid!("cannot set up reflection: {error}"))?;
        let seats = transport::Seats::new(config.limits.connections);
        Ok(Self {
            port,
            door: Arc::new(transport::Door { router, gate, tls, seats, metrics }),
            farm,
            slurm: config.slurm,
        })
    }

    /// Has the pool of the worker with this id take its fingerprint, when it first joins.
    pub async fn vouch_for(&self, worker: &str) {
        if let Ok(id) = uuid::Uuid::parse_str(worker) {
            self.farm.vouch_for(scheduler::WorkerId(id.as_u128())).await;
        }
    }

    /// Await this last of all, to store the records of the latest actions.
    pub fn on_stop(&self) -> impl Future<Output = ()> + use<> {
        let activity = self.farm.activity().clone();
        async move { activity.save().await }
    }

    /// A connection from within this process, which works before [`Self::listen`].
    pub fn connect(&self) -> Connection {
        self.door.for_own_worker()
    }

    /// Opens the port. Returns its address, and the future that serves it.
    pub fn listen(self) -> Result<(ServerUrl, impl Future<Output = Infallible>), Invalid> {
        let (listener, address) = self.port.open()?;
        let (url, gate) = (ServerUrl::new(address, self.door.tls.is_some()), &self.door.gate);
        if gate.config.mode == Mode::Authenticated {
            if !gate.tokens.has_operator() {
                tracing::warn!(
                    "there is no admin token, so this Unix user may make tokens without one. Make it now, on this host: \
                     `headroom token create admin --role admin`"
                );
            }
            if self.door.tls.is_none() && !address.ip().is_loopback() {
                tracing::warn!("tokens will cross the network in plain text. Give --tls-cert and --tls-key");
            }
        }
        tokio::spawn(slurm::supply(self.farm, gate.clone(), self.slurm, url.clone().for_others()));
        Ok((url, self.door.serve(listener)))
    }
}
