//! The gRPC services and the HTTP cache, one to a file. Each parses a request, checks the caller's
//! right to it, calls the farm and maps the error.

mod action_cache;
mod admin;
mod bytestream;
mod capabilities;
mod cas;
mod compression;
mod entry_limit;
mod errors;
mod execution;
mod http_cache;
mod reply_limit;
mod uploads;
mod workers;

use std::{sync::Arc, time::Duration};

use axum::{Router, http::StatusCode, routing::get};
use futures::{FutureExt, stream::BoxStream};
use headroom_proto::{
    Instance,
    bytestream::byte_stream_server::{self, ByteStreamServer},
    limits::MESSAGE_BYTES,
    reapi::{
        RequestMetadata,
        action_cache_server::{self, ActionCacheServer},
        capabilities_server::{self, CapabilitiesServer},
        content_addressable_storage_server::{self, ContentAddressableStorageServer},
        execution_server::{self, ExecutionServer},
    },
    v1::{
        admin_server::{self, AdminServer},
        workers_server::{self, WorkersServer},
    },
};
use headroom_store::Store;
use tonic::{Request, Response, Status, service::Routes};
use tower::util::MapRequestLayer;

pub use errors::{OrStatus, http_code, is_grpc, label_answer, refuse, store_status};
pub use http_cache::send;

use crate::{
    auth::{Gate, Grant, Right},
    office::Office,
};

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
struct Api {
    store: Store,
    office: Arc<Office>,
    gate: Arc<Gate>,
    uploads: Arc<uploads::Uploads>,
}

/// Who sent a request, and what it says.
fn open<T>(request: Request<T>) -> Result<(Arc<Grant>, T), Status> {
    let (_, mut extensions, message) = request.into_parts();
    Ok((extensions.remove().ok_or_else(|| Status::internal("the request did not pass the gate"))?, message))
}

/// What a client says of its build and target. Some send none.
fn metadata_of<T>(request: &Request<T>) -> RequestMetadata {
    let header = request.metadata().get_bin("build.bazel.remote.execution.v2.requestmetadata-bin");
    header.and_then(|value| prost::Message::decode(value.to_bytes().ok()?).ok()).unwrap_or_default()
}

impl Api {
    /// The instance `name`, if `caller` has `right` there.
    async fn instance(&self, caller: &Grant, right: Right, name: &str) -> Result<Instance, Status> {
        let instance = name.parse()?;
        self.check(caller, right, &instance).await.map(|()| instance)
    }

    /// A worker reaches an instance's blobs only while one of its pools has work for that instance.
    async fn check(&self, caller: &Grant, right: Right, instance: &Instance) -> Result<(), Status> {
        let is_its_work = matches!(right, Right::ReadBlobs | Right::Upload)
            && !caller.pools.is_empty()
            && !caller.may(right, instance.as_str())
            && self.office.has_work(caller, instance).boxed().await?;
        if is_its_work { Ok(()) } else { caller.check(right, instance) }
    }
}

/// These are answered for anyone.
pub fn is_health_check(path: &str) -> bool {
    ["/healthz", "/readyz", "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"].contains(&path)
}

/// Everything that the server's one port answers.
pub async fn routes(
    office: Arc<Office>,
    idle_upload: Duration,
) -> Result<Router, tonic_reflection::server::Error> {
    let (store, gate) = (office.charter.store.clone(), office.charter.gate.clone());
    let api = Api { uploads: uploads::Uploads::start(store.local_limit(), idle_upload), store, office, gate };
    let (health, health_service) = tonic_health::server::health_reporter();
    for service in [
        action_cache_server::SERVICE_NAME,
        admin_server::SERVICE_NAME,
        byte_stream_server::SERVICE_NAME,
        capabilities_server::SERVICE_NAME,
        content_addressable_storage_server::SERVICE_NAME,
        execution_server::SERVICE_NAME,
        workers_server::SERVICE_NAME,
    ] {
        health.set_service_status(service, tonic_health::ServingStatus::Serving).await;
    }
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(headroom_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let grpc = Routes::new(CapabilitiesServer::new(api.clone()))
        .add_service(
            ContentAddressableStorageServer::new(api.clone()).max_decoding_message_size(MESSAGE_BYTES),
        )
        .add_service(ByteStreamServer::new(api.clone()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(ActionCacheServer::new(api.clone()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(ExecutionServer::new(api.clone()))
        .add_service(WorkersServer::new(api.clone()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(AdminServer::new(api.clone()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);

    let office = api.office.clone();
    let ready = move || async move {
        match office.check_ready().await {
            Ok(()) => (StatusCode::OK, "ok\n".to_owned()),
            Err(status) => (StatusCode::SERVICE_UNAVAILABLE, format!("{}\n", status.message())),
        }
    };
    let grpc = grpc.into_axum_router().route_layer(MapRequestLayer::new(entry_limit::guard));
    let router = grpc.route("/healthz", get(|| async { "ok\n" })).route("/readyz", get(ready));
    let router = router.merge(crate::web::routes(api.office.clone()));
    Ok(router.fallback(move |request| http_cache::answer(api, request)))
}
