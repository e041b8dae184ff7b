//! Headroom's server: a content-addressed store, an action cache and a scheduler behind one port.
//!
//! The modules are declared in layers, the lowest first. A module imports only from the layers before its own, and no
//! two modules of one layer import each other. docs/architecture.md has the picture.

#![warn(missing_docs)]

mod auth;
mod history;
mod invocations;
mod metrics;

mod admin_log;
mod assets;
mod build_events;
mod explain;
mod images;
mod usage;

mod execution;

mod slurm;

mod cluster;

mod http;

mod api;
mod web;

mod services;

mod frontend;

mod config;

use std::{path::Path, sync::Arc};

use axum::Router;
use headroom_client::connect::{Connection, ServerUrl};
use headroom_proto::{Invalid, invalid, v1};
pub use headroom_store::Provenance;
use headroom_store::StoreError;
use headroom_support::blocking;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use auth::Mode;
use cluster::{Cluster, Dependencies};
pub use config::{ServerArgs, ServerConfig};
use frontend::{Authority, ConnectionLimiter, Listener, Plaintext, Port, Tls};

/// A server that has bound its port and opened its data directory, but takes no connections yet.
pub struct Server {
    port: Port,
    listener: Arc<Listener>,
    router: Router,
    cluster: Arc<Cluster>,
    advertised: Option<config::Advertised>,
    reloader: config::Reloader,
    stopping: CancellationToken,
    background_tasks: TaskTracker,
}

impl Server {
    /// Binds the port, opens the store, and puts the server's parts together.
    pub async fn open(config: ServerConfig) -> Result<Self, Invalid> {
        let running = config.clone();
        let port = Port::bind(config.listen, config.auth.mode != Mode::Owner).await?;
        let given = blocking(move || config.tls.as_ref().map(Tls::given).transpose());
        let mut tls = given.await.map_err(|error| invalid!("cannot start: {error}"))??;
        let failed = |error| cannot_open(&config.data_dir, error);
        let store = headroom_store::Store::open(&config.data_dir, config.store).await.map_err(failed)?;

        let is_tls_required = !config.auth.allows_plaintext;
        let mut plaintext =
            if tls.is_some() && is_tls_required { Plaintext::Refused } else { Plaintext::Allowed };
        let mut pin = None;
        // Tokens would cross the network in plain text, so the farm makes certificates of its own.
        if tls.is_none() && is_tls_required && config.auth.mode == Mode::Authenticated && !port.is_loopback {
            let stored = store.authority(Authority::generate()?).await.map_err(failed)?;
            let authority = Authority::load(&stored, config.auth.hosts.clone())?;
            tracing::info!("this farm's certificate authority has the pin {}", authority.pin());
            pin = Some(authority.pin());
            (tls, plaintext) = (Some(Tls::Own(authority.into())), Plaintext::OnLoopback);
        }

        let metrics =
            Arc::new(metrics::Metrics::new().map_err(|error| invalid!("cannot set up metrics: {error}"))?);
        let tokens = auth::Tokens::load(store.clone(), pin).await.map_err(failed)?;
        let authenticator = Arc::new(auth::Authenticator::new(config.auth, tokens));
        let ServerConfig { execution, history, invocations, slurm, downloads, .. } = config;
        let dependencies = Dependencies {
            store,
            authenticator,
            metrics,
            execution,
            history,
            invocations,
            slurm,
            downloads,
            reload_error: running.reload_error.clone(),
            data_dir: config.data_dir.clone(),
        };
        let cluster = Arc::new(Cluster::open(dependencies).await.map_err(failed)?);
        let router = services::router(cluster.clone(), config.limits.idle_upload)
            .await
            .map_err(|error| invalid!("cannot set up reflection: {error}"))?;
        let listener = Arc::new(Listener {
            stack: frontend::stack(router.clone(), &cluster, plaintext),
            tls,
            limiter: ConnectionLimiter::new(config.limits.connections),
        });
        Ok(Self {
            reloader: config::Reloader::new(running, listener.clone()),
            port,
            listener,
            router,
            cluster,
            advertised: config.advertised,
            stopping: CancellationToken::new(),
            background_tasks: TaskTracker::new(),
        })
    }

    /// Names the worker that runs in this process. When that worker first joins, its pool accepts its fingerprint.
    pub async fn set_own_worker(&self, worker: &str) {
        if let (Ok(id), Ok(execution)) = (uuid::Uuid::parse_str(worker), self.cluster.execution()) {
            execution.set_own_worker(headroom_scheduler::WorkerId(id.as_u128())).await;
        }
    }

    /// Returns a future that stores the records of the latest actions and lets another server take over. Await it last
    /// of all.
    pub fn on_stop(&self) -> impl Future<Output = ()> + use<> {
        let (stopping, tasks) = (self.stopping.clone(), self.background_tasks.clone());
        async move {
            stopping.cancel();
            tasks.close();
            tasks.wait().await;
        }
    }

    /// Returns a connection from within this process, which works even before [`Self::listen`].
    pub fn connect(&self) -> Connection {
        frontend::connect_in_process(self.router.clone())
    }

    /// Opens the port. Returns its address and the future that serves it. That future ends only if the server must not
    /// go on, and then gives the reason.
    pub fn listen(self) -> Result<(ServerUrl, impl Future<Output = Invalid>), Invalid> {
        let Self { port, listener, cluster, advertised, reloader, stopping, background_tasks, .. } = self;
        let (socket, address) = port.listen()?;
        let url = ServerUrl::new(address, listener.tls.is_some());
        warn_of_missing_tokens(&cluster.dependencies.authenticator);
        let own_url =
            advertised.map_or_else(|| url.clone().with_public_host(), |address| address.in_place_of(&url));
        let certificate =
            listener.tls.as_ref().map(|tls| tls.peer_certificate().to_vec()).unwrap_or_default();
        _ = cluster.url.set(own_url.clone());
        let mut fatal_error = cluster.fatal_error.subscribe();
        background_tasks.spawn(async move { Box::pin(cluster.run(own_url, certificate, stopping)).await });
        let serving = async move {
            tokio::select! {
                never = listener.serve(socket) => match never {},
                never = reloader.run() => match never {},
                Ok(why) = fatal_error.wait_for(Option::is_some) => Invalid(why.clone().unwrap_or_default()),
            }
        };
        Ok((url, serving))
    }
}

/// Tells the operator what to do if the server needs tokens, and they are suspended or none is an admin's.
fn warn_of_missing_tokens(authenticator: &auth::Authenticator) {
    if authenticator.config.mode != Mode::Authenticated {
        return;
    }
    let suspended = authenticator.tokens.list().iter().filter(|token| token.suspended).count();
    if suspended > 0 {
        tracing::warn!(
            "{suspended} tokens came back with a backup, and are suspended. Revoke any that were revoked after it was \
             taken, and then run `headroom token reinstate --all`"
        );
    } else if !authenticator.tokens.has_operator() && authenticator.config.rules.get().groups.is_empty() {
        tracing::warn!(
            "there is no admin token, so this Unix user may make tokens without one. Make it now, on this host: \
             `headroom token create admin --role admin`"
        );
    }
}

/// Moves the data directory of a stopped server to the shared store. `report` is called with the progress so far and
/// the total number of entries.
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
