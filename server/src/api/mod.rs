//! The gRPC services, one to a file. Each parses a request, calls the farm and maps the error.

mod action_cache;
mod admin;
mod bytestream;
mod capabilities;
mod cas;
mod compression;
mod errors;
mod execution;
mod uploads;
mod workers;

use std::sync::Arc;

use axum::{http::StatusCode, routing::get};
use futures::stream::BoxStream;
use headroom_proto::{
    google::bytestream::byte_stream_server::{self, ByteStreamServer},
    limits::MESSAGE_BYTES,
    reapi::{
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
use tonic::{Response, Status, service::Routes};

use crate::{execution::Farm, history::History, store::Store};

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
struct Api {
    store: Store,
    history: History,
    farm: Farm,
    uploads: Arc<uploads::Uploads>,
}

/// Everything that the server's one port answers.
pub async fn routes(
    store: Store,
    history: History,
    farm: Farm,
) -> Result<Routes, tonic_reflection::server::Error> {
    let uploads = uploads::Uploads::start(store.status().await.map_or(0, |status| status.max_bytes));
    let api = Api { store, history, farm, uploads };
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

    let ready = move || async move {
        match api.farm.status(headroom_proto::Instance::default()).await {
            Ok(_) => (StatusCode::OK, "ok\n".to_owned()),
            Err(status) => (StatusCode::SERVICE_UNAVAILABLE, format!("{}\n", status.message())),
        }
    };
    let router =
        grpc.into_axum_router().route("/healthz", get(|| async { "ok\n" })).route("/readyz", get(ready));
    Ok(router.fallback(errors::unknown_route).into())
}
