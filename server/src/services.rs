//! The table of gRPC services, and the router that serves them together with the pages and the HTTP cache.
//!
//! Routing, health checks, forwarding to the leader and the labels of metrics all read [`SERVICES`].

use std::{sync::Arc, time::Duration};

use axum::{Router, http::StatusCode, routing::get};
use headroom_proto::{
    asset::{
        fetch_server::{self, FetchServer},
        push_server::{self, PushServer},
    },
    bes::publish_build_event_server::{self, PublishBuildEventServer},
    bytestream::byte_stream_server::{self, ByteStreamServer},
    google::longrunning::operations_server::{self, OperationsServer},
    limits::MAX_MESSAGE_BYTES,
    reapi::{
        action_cache_server::{self, ActionCacheServer},
        capabilities_server::{self, CapabilitiesServer},
        content_addressable_storage_server::{self, ContentAddressableStorageServer},
        execution_server::{self, ExecutionServer},
    },
    v1::{
        admin_server::{self, AdminServer},
        archives_server::{self, ArchivesServer},
        images_server::{self, ImagesServer},
        logins_server::{self, LoginsServer},
        workers_server::{self, WorkersServer},
    },
};
use tonic::service::Routes;
use tower::util::{MapRequestLayer, MapResponseLayer};

use crate::{
    api::{self, Api},
    cluster::Cluster,
    web,
};

/// Anyone can send a request to log in, so such a request must be small.
const MAX_LOGIN_BYTES: usize = 32 << 10;

/// One gRPC service that the server offers.
pub struct Service {
    /// The service's full protobuf name, which is also the first segment of its paths.
    name: &'static str,
    /// Only the leader can answer, so the other servers forward the service's requests to it.
    is_leader_only: bool,
    /// Adds the service's handlers to the routes.
    add_to: fn(Routes, Api) -> Routes,
}

const SERVICES: &[Service] = &[
    Service {
        name: capabilities_server::SERVICE_NAME,
        is_leader_only: false,
        add_to: |routes, api| routes.add_service(CapabilitiesServer::new(api)),
    },
    Service {
        name: content_addressable_storage_server::SERVICE_NAME,
        is_leader_only: false,
        add_to: |routes, api| {
            routes.add_service(
                ContentAddressableStorageServer::new(api).max_decoding_message_size(MAX_MESSAGE_BYTES),
            )
        },
    },
    Service {
        name: byte_stream_server::SERVICE_NAME,
        is_leader_only: false,
        add_to: |routes, api| {
            routes.add_service(ByteStreamServer::new(api).max_decoding_message_size(MAX_MESSAGE_BYTES))
        },
    },
    Service {
        name: action_cache_server::SERVICE_NAME,
        is_leader_only: false,
        add_to: |routes, api| {
            routes.add_service(ActionCacheServer::new(api).max_decoding_message_size(MAX_MESSAGE_BYTES))
        },
    },
    Service {
        name: execution_server::SERVICE_NAME,
        is_leader_only: true,
        add_to: |routes, api| routes.add_service(ExecutionServer::new(api)),
    },
    Service {
        name: operations_server::SERVICE_NAME,
        is_leader_only: true,
        add_to: |routes, api| routes.add_service(OperationsServer::new(api)),
    },
    Service {
        name: workers_server::SERVICE_NAME,
        is_leader_only: true,
        add_to: |routes, api| {
            routes.add_service(WorkersServer::new(api).max_decoding_message_size(MAX_MESSAGE_BYTES))
        },
    },
    Service {
        name: admin_server::SERVICE_NAME,
        is_leader_only: true,
        add_to: |routes, api| {
            routes.add_service(AdminServer::new(api).max_decoding_message_size(MAX_MESSAGE_BYTES))
        },
    },
    Service {
        name: publish_build_event_server::SERVICE_NAME,
        is_leader_only: true,
        add_to: |routes, api| {
            routes.add_service(PublishBuildEventServer::new(api).max_decoding_message_size(MAX_MESSAGE_BYTES))
        },
    },
    Service {
        name: fetch_server::SERVICE_NAME,
        is_leader_only: true,
        add_to: |routes, api| routes.add_service(FetchServer::new(api)),
    },
    Service {
        name: push_server::SERVICE_NAME,
        is_leader_only: true,
        add_to: |routes, api| routes.add_service(PushServer::new(api)),
    },
    Service {
        name: archives_server::SERVICE_NAME,
        is_leader_only: true,
        add_to: |routes, api| routes.add_service(ArchivesServer::new(api)),
    },
    Service {
        name: images_server::SERVICE_NAME,
        is_leader_only: true,
        add_to: |routes, api| routes.add_service(ImagesServer::new(api)),
    },
    Service {
        name: logins_server::SERVICE_NAME,
        is_leader_only: true,
        add_to: |routes, api| {
            routes.add_service(LoginsServer::new(api).max_decoding_message_size(MAX_LOGIN_BYTES))
        },
    },
];

impl Service {
    /// Returns the service that a request's `path` belongs to.
    pub fn of(path: &str) -> Option<&'static Self> {
        let (name, _method) = path.strip_prefix('/')?.split_once('/')?;
        SERVICES.iter().find(|service| service.name == name)
    }

    /// Returns the service's name without its package, which is its label in metrics.
    pub fn label(&self) -> &'static str {
        self.name.rsplit('.').next().unwrap_or(self.name)
    }
}

/// Returns whether `path` is that of a health check. Those need no credentials, and each server answers its own.
pub fn is_health_check(path: &str) -> bool {
    ["/healthz", "/readyz", "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"].contains(&path)
}

/// Returns whether `path` is that of a request by which a caller gets credentials or a browser gives them up, and so needs none.
pub fn is_login(path: &str) -> bool {
    [web::LOGIN_PATH, web::LOGOUT_PATH, "/headroom.v1.Logins/Greet", "/headroom.v1.Logins/LogIn"]
        .contains(&path)
}

/// Returns whether only the leader can answer a request for `path`.
pub fn is_leader_only(path: &str) -> bool {
    Service::of(path).is_some_and(|service| service.is_leader_only) || web::is_page(path)
}

/// Returns the router of everything that the server's port answers. An upload fails once it has been silent for
/// `idle_upload`.
pub async fn router(
    cluster: Arc<Cluster>,
    idle_upload: Duration,
) -> Result<Router, tonic_reflection::server::Error> {
    let api = Api::new(cluster.clone(), idle_upload);
    let (health, health_service) = tonic_health::server::health_reporter();
    let mut grpc = Routes::new(health_service);
    for service in SERVICES {
        health.set_service_status(service.name, tonic_health::ServingStatus::Serving).await;
        grpc = (service.add_to)(grpc, api.clone());
    }
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(headroom_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let grpc = grpc.add_service(reflection().build_v1()?).add_service(reflection().build_v1alpha()?);

    let pages = web::routes(cluster.clone());
    let ready = move || async move {
        match cluster.check_ready().await {
            Ok(()) => (StatusCode::OK, "ok\n".to_owned()),
            Err(status) => (StatusCode::SERVICE_UNAVAILABLE, format!("{}\n", status.message())),
        }
    };
    Ok(grpc
        .into_axum_router()
        .route_layer(MapRequestLayer::new(api::limit_entries))
        .route_layer(MapResponseLayer::new(api::use_attached_body))
        .route("/healthz", get(|| async { "ok\n" }))
        .route("/readyz", get(ready))
        .merge(pages)
        .fallback(move |request| {
            web::or_not_found_page(request, |request| api::serve_http_cache(api, request))
        }))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// The end-to-end test of roles asks reflection for its list of calls, so this makes it cover the whole table.
    #[test]
    fn reflection_describes_exactly_the_services_in_the_table() {
        let descriptors = prost_reflect::DescriptorPool::decode(headroom_proto::DESCRIPTORS).unwrap();
        let described: BTreeSet<_> =
            descriptors.services().map(|service| service.full_name().to_owned()).collect();
        assert_eq!(described, SERVICES.iter().map(|service| service.name.to_owned()).collect());
    }
}
