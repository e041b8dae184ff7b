//! The gRPC services and the HTTP cache, one to a file.
//!
//! Each handler parses its request, checks the caller's permission, calls the store or the execution service, and
//! turns any error into a status.

mod action_cache;
mod admin;
mod archives;
mod assets;
mod build_events;
mod bytestream;
mod capabilities;
mod cas;
mod client_tool;
mod compression;
mod entry_limit;
mod execution;
mod http_cache;
mod images;
mod large_reads;
mod logins;
mod operations;
mod uploads;
mod workers;

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, stream::BoxStream};
use headroom_proto::{Instance, reapi::RequestMetadata, wire};
use headroom_store::Store;
use tonic::{Request, Response, Status, metadata::BinaryMetadataValue};

pub use entry_limit::limit_entries;
pub use http_cache::serve_http_cache;
pub use large_reads::use_attached_body;

use crate::{
    auth::{Authenticator, Grant, Permission},
    cluster::Cluster,
    http::OrStatus,
};

type Reply<T> = Result<Response<T>, Status>;
type ReplyStream<T> = BoxStream<'static, Result<T, Status>>;

/// What the handlers share. This one type implements every gRPC service.
#[derive(Clone)]
pub struct Api {
    store: Store,
    cluster: Arc<Cluster>,
    authenticator: Arc<Authenticator>,
    uploads: Arc<uploads::Uploads>,
}

/// Splits a request into the grant of whoever sent it, and its message.
fn caller_and_message<T>(request: Request<T>) -> Result<(Arc<Grant>, T), Status> {
    let (_, mut extensions, message) = request.into_parts();
    Ok((extensions.remove().ok_or_else(|| Status::internal("the request was not authenticated"))?, message))
}

/// Returns what the client says of its build and target. Some clients say nothing.
fn metadata_of<T>(request: &Request<T>) -> RequestMetadata {
    decode_metadata(metadata_header(request))
}

/// Returns the header of [`metadata_of`] undecoded, for a call that seldom needs it.
fn metadata_header<T>(request: &Request<T>) -> Option<BinaryMetadataValue> {
    request.metadata().get_bin(wire::REQUEST_METADATA_HEADER).cloned()
}

fn decode_metadata(header: Option<BinaryMetadataValue>) -> RequestMetadata {
    header.and_then(|value| prost::Message::decode(value.to_bytes().ok()?).ok()).unwrap_or_default()
}

impl Api {
    pub fn new(cluster: Arc<Cluster>, idle_upload: Duration) -> Self {
        let (store, authenticator) =
            (cluster.dependencies.store.clone(), cluster.dependencies.authenticator.clone());
        Self {
            uploads: uploads::Uploads::start(store.disk_limit(), idle_upload),
            store,
            cluster,
            authenticator,
        }
    }

    /// Deletes the value `key`, and records that in the admin log. Returns false if there was no such value.
    async fn delete_logged_value(
        &self,
        caller: &Grant,
        instance: &Instance,
        key: &str,
    ) -> Result<bool, Status> {
        let deleted = self.store.delete_value(instance, key).await.or_status()?;
        if deleted {
            let what = format!("deleted the value {key:?} in instance {:?}", instance.as_str());
            self.cluster.log_change(caller, what).await;
        }
        Ok(deleted)
    }

    /// Parses the instance `name`, and fails unless `caller` has `permission` there.
    async fn instance(&self, caller: &Grant, permission: Permission, name: &str) -> Result<Instance, Status> {
        let instance = name.parse()?;
        self.authorize(caller, permission, &instance).await.map(|()| instance)
    }

    /// Fails unless `caller` has `permission` in `instance`. A worker may read and upload an instance's blobs only
    /// while one of its pools has work for that instance.
    async fn authorize(
        &self,
        caller: &Grant,
        permission: Permission,
        instance: &Instance,
    ) -> Result<(), Status> {
        let is_working_for_instance = matches!(permission, Permission::ReadBlobs | Permission::Upload)
            && !caller.pools.is_empty()
            && !caller.may(permission, instance.as_str())
            && self.cluster.has_work(caller, instance).boxed().await?;
        if is_working_for_instance { Ok(()) } else { Ok(caller.check(permission, instance)?) }
    }
}
