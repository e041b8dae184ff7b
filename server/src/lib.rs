//! Headroom's server: a content-addressed store, an action cache and a scheduler behind one port.

mod activity;
mod api;
mod auth;
mod config;
mod execution;
mod explain;
mod history;
mod metrics;
mod office;
mod slurm;
mod transport;
mod web;

use std::{path::Path, sync::Arc};

use headroom_client::connect::{Connection, ServerUrl};
use headroom_proto::{Invalid, invalid, v1};
pub use headroom_store::Provenance;
use headroom_store::StoreError;
use headroom_support::blocking;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use auth::Mode;
pub use config::{ServerArgs, ServerConfig};
use transport::{Authority, Tls};

/// A server that has its port and its data directory, but takes no connections yet.
pub struct Server {
    port: transport::Port,
    door: Arc<transport::Door>,
    advertised: Option<config::Advertised>,
    stopping: CancellationToken,
    duties: TaskTracker,
}

impl Server {
    pub async fn open(config: ServerConfig) -> Result<Self, Invalid> {
        let port = transport::Port::take(config.listen, config.auth.mode != Mode::Owner).await?;
        let given = blocking(move || config.tls.map(|tls| tls.load()).transpose());
        let mut tls = given.await.map_err(|error| invalid!("cannot start: {error}"))??;
        let failed = |error| cannot_open(&config.data_dir, error);
        let store = headroom_store::Store::open(&config.data_dir, config.store).await.map_err(failed)?;
        let (allows_plaintext, mut pin) = (config.auth.allows_plaintext, None);
        if tls.is_none() && config.auth.mode == Mode::Authenticated && !port.is_loopback && !allows_plaintext
        {
            let stored = store.authority(Authority::generate()?).await.map_err(failed)?;
            let authority = Authority::load(&stored, config.auth.hosts.clone())?;
            pin = Some(authority.pin());
            tracing::info!("this farm's certificate authority has the pin {}", authority.pin());
            tls = Some(Tls::Own(authority.into()));
        }
        let metrics =
            Arc::new(metrics::Metrics::new().map_err(|error| invalid!("cannot set up metrics: {error}"))?);
        let tokens = auth::Tokens::load(store.clone(), pin).await.map_err(failed)?;
        let gate = Arc::new(auth::Gate { config: config.auth, tokens });
        let ServerConfig { execution, history, activity, slurm, .. } = config;
        let charter = office::Charter { store, gate, metrics, execution, history, activity, slurm };
        let office = Arc::new(office::Office::open(charter).await.map_err(failed)?);
        let router = api::routes(office.clone(), config.limits.idle_upload)
            .await
            .map_err(|error| invalid!("cannot set up reflection: {error}"))?;
        let seats = transport::Seats::new(config.limits.connections);
        Ok(Self {
            port,
            door: Arc::new(transport::Door { router, office, tls, allows_plaintext, seats }),
            advertised: config.advertised,
            stopping: CancellationToken::new(),
            duties: TaskTracker::new(),
        })
    }

    /// Has the pool of the worker with this id take its fingerprint, when it first joins.
    pub async fn vouch_for(&self, worker: &str) {
        if let (Ok(id), Ok(farm)) = (uuid::Uuid::parse_str(worker), self.door.office.farm()) {
            farm.vouch_for(headroom_scheduler::WorkerId(id.as_u128())).await;
        }
    }

    /// Await this last of all, to store the records of the latest actions and let another server take over.
    pub fn on_stop(&self) -> impl Future<Output = ()> + use<> {
        let (stopping, duties) = (self.stopping.clone(), self.duties.clone());
        async move {
            stopping.cancel();
            duties.close();
            duties.wait().await;
        }
    }

    /// A connection from within this process, which works before [`Self::listen`].
    pub fn connect(&self) -> Connection {
        self.door.for_own_worker()
    }

    /// Opens the port. Returns its address, and the future that serves it, which ends only if the server must not go on.
    pub fn listen(self) -> Result<(ServerUrl, impl Future<Output = Invalid>), Invalid> {
        let (listener, address) = self.port.open()?;
        let (url, gate) = (ServerUrl::new(address, self.door.tls.is_some()), &self.door.office.charter.gate);
        if gate.config.mode == Mode::Authenticated {
            let suspended = gate.tokens.list().iter().filter(|token| token.suspended).count();
            if suspended > 0 {
                tracing::warn!(
                    "{suspended} tokens came back with a backup, and are suspended. Revoke any that were revoked after it was \
                     taken, and then run `headroom token reinstate --all`"
                );
            } else if !gate.tokens.has_operator() {
                tracing::warn!(
                    "there is no admin token, so this Unix user may make tokens without one. Make it now, on this host: \
                     `headroom token create admin --role admin`"
                );
            }
        }
        let own =
            self.advertised.map_or_else(|| url.clone().for_others(), |address| address.in_place_of(&url));
        let office = self.door.office.clone();
        let certificate =
            self.door.tls.as_ref().map(|tls| tls.peer_certificate().to_vec()).unwrap_or_default();
        self.duties.spawn(async move { Box::pin(office.serve(own, certificate, self.stopping)).await });
        let mut disowned = self.door.office.disowned.subscribe();
        let serving = async move {
            tokio::select! {
                never = self.door.serve(listener) => match never {},
                Ok(why) = disowned.wait_for(Option::is_some) => Invalid(why.clone().unwrap_or_default()),
            }
        };
        Ok((url, serving))
    }
}

/// Moves the data directory of a server that has stopped to the shared store. `report` hears how far it has got, and of how many entries.
pub async fn migrate(
    config: ServerConfig,
    mut report: impl FnMut(v1::CacheProgress, u64),
) -> Result<v1::CacheProgress, Invalid> {
    let shared =
        config.store.shared.ok_or_else(|| invalid!("say where to move it, with --database and --bucket"))?;
    let (entries, mut reports) = headroom_store::migrate(&config.data_dir, shared)
        .await
        .map_err(|error| cannot_open(&config.data_dir, error))?;
    let mut latest = v1::CacheProgress::default();
    while let Some(progress) = reports.recv().await {
        latest = progress.map_err(|error| invalid!("{error}. Nothing is lost: run this again to go on"))?;
        report(latest, entries);
    }
    Ok(latest)
}

/// Records what the shared store's database is, so that servers may use it. Returns how many tokens that suspended.
pub async fn adopt_database(config: ServerConfig, provenance: Provenance) -> Result<u64, Invalid> {
    let shared =
        config.store.shared.ok_or_else(|| invalid!("say which database, with --database and --bucket"))?;
    headroom_store::adopt(shared, provenance).await.map_err(|error| cannot_open(&config.data_dir, error))
}

fn cannot_open(dir: &Path, error: StoreError) -> Invalid {
    let dir = dir.display();
    match error {
        StoreError::Invalid(invalid) => invalid,
        StoreError::Unavailable(why) => Invalid(why),
        StoreError::DiskFull(_) => invalid!(
            "cannot open {dir}, since its disk is full. Free 50 MiB. Files under blobs/ there may be deleted, if you then run `headroom cache verify`"
        ),
        error => invalid!("cannot open {dir}: {error}"),
    }
}
