//! Takes connections, and passes their requests through tower layers to the router.
//!
//! A request passes [`metrics`], [`authentication`], [`limits`] and [`forwarding`], in that order. Each layer may
//! answer the request itself.

mod authentication;
mod authority;
mod forwarding;
mod limits;
mod listener;
mod metrics;
mod port;
mod tls;
mod tls_settings;

use std::{convert::Infallible, sync::Arc};

use axum::{
    Router,
    extract::Request,
    middleware::{from_fn, from_fn_with_state},
    response::Response,
};
use futures::FutureExt;
use headroom_client::connect::Connection;
use tower::{ServiceBuilder, ServiceExt, util::BoxCloneSyncService};

pub use authentication::Plaintext;
pub use authority::Authority;
pub use limits::ConnectionLimiter;
pub use listener::Listener;
pub use port::{ListenAddress, Port};
pub use tls::{Tls, TlsConfig};

use crate::{auth::Grant, cluster::Cluster};

/// The router inside all of its layers.
pub type Stack = BoxCloneSyncService<Request, Response, Infallible>;

/// Wraps `router` in the layers that every request from the network passes.
pub fn stack(router: Router, cluster: &Arc<Cluster>, plaintext: Plaintext) -> Stack {
    let layers = ServiceBuilder::new()
        .layer(from_fn_with_state(cluster.dependencies.metrics.clone(), metrics::count_request))
        .layer(from_fn_with_state((cluster.clone(), plaintext), authentication::authenticate))
        .layer(from_fn(limits::limit_connections))
        .option_layer(
            cluster
                .dependencies
                .store
                .is_shared()
                .then(|| from_fn_with_state(cluster.clone(), forwarding::forward_to_leader)),
        );
    BoxCloneSyncService::new(layers.service(router))
}

/// Returns a connection from within this process straight to `router`, on which the caller may do anything. The worker
/// of `headroom up` uses it.
pub fn connect_in_process(router: Router) -> Connection {
    let grant = Arc::new(Grant::unlimited("owner"));
    Connection::local(move |mut request| {
        request.extensions_mut().insert(grant.clone());
        router.clone().oneshot(request).map(|Ok(response)| response.map(tonic::body::Body::new))
    })
}
