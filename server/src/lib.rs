//! Headroom's server: a content-addressed store, an action cache and a scheduler behind one port.

mod api;
mod config;
mod execution;
mod explain;
mod history;
mod listen;
mod pattern;
mod scheduler;
mod store;

use std::{io, net::SocketAddr, time::Duration};

use futures::StreamExt;
use headroom_proto::{
    Invalid,
    connect::{self, Connection, Token},
    invalid,
};
use hyper_util::rt::TokioIo;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{
    service::Routes,
    transport::{self, Endpoint, server::TcpIncoming},
};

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
    port: listen::Port,
    routes: Routes,
    farm: execution::Farm,
}

impl Server {
    pub async fn open(config: ServerConfig) -> Result<Self, Invalid> {
        let port = listen::Port::take(config.listen, config.allow_unauthenticated).await?;
        let failed = |error| match error {
            store::StoreError::Invalid(invalid) => invalid,
            error => invalid!("cannot open {}: {error}", config.data_dir.display()),
        };
        let store = store::Store::open(&config.data_dir, config.max_size).await.map_err(failed)?;
        let history = history::History::new(store.clone(), config.history);
        let farm =
            execution::Farm::start(store.clone(), history.clone(), config.execution).await.map_err(failed)?;
        let routes = api::routes(store, history, farm.clone())
            .await
            .map_err(|error| invalid!("cannot set up reflection: {error}"))?;
        Ok(Self { port, routes, farm })
    }

    /// Has the pool of the worker with this id take its fingerprint, when it first joins.
    pub async fn vouch_for(&self, worker: &str) {
        if let Ok(id) = uuid::Uuid::parse_str(worker) {
            self.farm.vouch_for(scheduler::WorkerId(id.as_u128())).await;
        }
    }

    /// A connection from within this process, which works before [`Self::listen`].
    pub fn connect(&self) -> Connection {
        let (accept, accepted) = tokio::sync::mpsc::channel(1);
        let incoming = ReceiverStream::new(accepted).map(Ok::<_, io::Error>);
        tokio::spawn(transport().add_routes(self.routes.clone()).serve_with_incoming(incoming));
        let dial = tower::service_fn(move |_| {
            let (accept, (near, far)) = (accept.clone(), tokio::io::duplex(512 * 1024));
            async move { accept.send(far).await.map(|()| TokioIo::new(near)).map_err(io::Error::other) }
        });
        let channel =
            connect::tuned(Endpoint::from_static("http://in-process")).connect_with_connector_lazy(dial);
        Connection::new(channel, Token::default())
    }

    /// Opens the port. Returns its address, and the future that serves it.
    pub fn listen(self) -> Result<(SocketAddr, impl Future<Output = Result<(), transport::Error>>), Invalid> {
        let (listener, address) = self.port.open()?;
        // With no pause, a lack of descriptors would make accepting spin.
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true)).then(|accepted| async {
            if let Err(error) = &accepted {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
            accepted
        });
        Ok((address, transport().add_routes(self.routes).serve_with_incoming(incoming)))
    }
}

fn transport() -> transport::Server {
    transport::Server::builder()
        .accept_http1(true)
        .initial_stream_window_size(2 << 20)
        .initial_connection_window_size(8 << 20)
        .max_concurrent_streams(8192)
        // Ctrl-C in a build with many jobs resets hundreds of streams at once.
        .http2_max_pending_accept_reset_streams(Some(8192))
        .http2_max_local_error_reset_streams(None)
        // Pings are how a client that vanished is noticed, and its actions stopped.
        .http2_keepalive_interval(Some(Duration::from_secs(20)))
        .http2_keepalive_timeout(Some(Duration::from_secs(40)))
}
