//! The Fetch and Push services of the Remote Asset API.

use std::time::Duration;

use headroom_proto::{
    asset::{self, fetch_server::Fetch, push_server::Push},
    google::{protobuf, rpc},
    invalid, wire,
};
use tonic::{Request, Response, Status};

use super::{Api, Reply, caller_and_message, metadata_of};
use crate::{
    assets::{AssetError, AssetRequest, Content, Fetched, Fetcher, Kind},
    auth::Permission,
    http::OrStatus,
};

#[tonic::async_trait]
impl Fetch for Api {
    async fn fetch_blob(&self, request: Request<asset::FetchBlobRequest>) -> Reply<asset::FetchBlobResponse> {
        let is_bazel = metadata_of(&request).tool_details.is_some_and(|tool| tool.tool_name == "bazel");
        let (caller, request) = caller_and_message(request)?;
        caller.check_client()?;
        let instance = self.instance(&caller, Permission::Read, &request.instance_name).await?;
        let may_upload = caller.may(Permission::Upload, instance.as_str());
        let wanted =
            AssetRequest::parse(instance, request.digest_function, request.uris, request.qualifiers)?;
        let fetcher = Fetcher { user: caller.user.clone(), may_upload, only_reads: is_bazel };
        let fetch = self.cluster.own_term()?.assets.clone().fetch_blob(
            fetcher,
            wanted,
            request.oldest_content_accepted,
        );
        let timed_out = |_| {
            AssetError::TimedOut(
                "the download goes on, but has not ended within the request's timeout".into(),
            )
        };
        match tokio::time::timeout(patience(request.timeout), fetch)
            .await
            .map_err(timed_out)
            .and_then(|fetched| fetched)
        {
            Ok(Fetched { uri, digest, expires_at }) => Ok(Response::new(asset::FetchBlobResponse {
                status: Some(rpc::Status::default()),
                uri,
                expires_at,
                blob_digest: Some(digest.to_wire()),
                digest_function: digest.function.to_wire(),
                ..Default::default()
            })),
            Err(error @ (AssetError::Invalid(_) | AssetError::Store(_))) => Err(error.into()),
            // Older releases of Bazel ignore a status within the response, and all retry most codes many times.
            Err(error) if is_bazel => Err(Status::failed_precondition(error.to_string())),
            Err(error) => Ok(Response::new(asset::FetchBlobResponse {
                status: Some(wire::embedded_status(&error.into())),
                ..Default::default()
            })),
        }
    }

    async fn fetch_directory(
        &self,
        request: Request<asset::FetchDirectoryRequest>,
    ) -> Reply<asset::FetchDirectoryResponse> {
        let (caller, request) = caller_and_message(request)?;
        let instance = self.instance(&caller, Permission::Read, &request.instance_name).await?;
        let wanted =
            AssetRequest::parse(instance, request.digest_function, request.uris, request.qualifiers)?;
        let assets = &self.cluster.own_term()?.assets;
        let response = match assets
            .find_associated(&wanted, Kind::Directory, request.oldest_content_accepted)
            .await
            .or_status()?
        {
            Some(Fetched { uri, digest, expires_at }) => asset::FetchDirectoryResponse {
                status: Some(rpc::Status::default()),
                uri,
                expires_at,
                root_directory_digest: Some(digest.to_wire()),
                digest_function: digest.function.to_wire(),
                ..Default::default()
            },
            None => asset::FetchDirectoryResponse {
                status: Some(wire::embedded_status(&Status::not_found(
                    "no such directory has been pushed, and the server does not unpack downloads",
                ))),
                ..Default::default()
            },
        };
        Ok(Response::new(response))
    }
}

#[tonic::async_trait]
impl Push for Api {
    async fn push_blob(&self, request: Request<asset::PushBlobRequest>) -> Reply<asset::PushBlobResponse> {
        let (caller, request) = caller_and_message(request)?;
        let instance = self.instance(&caller, Permission::Write, &request.instance_name).await?;
        let name = AssetRequest::parse(instance, request.digest_function, request.uris, request.qualifiers)?;
        let blob = request.blob_digest.ok_or_else(|| invalid!("blob_digest is not set"))?;
        let blobs = [vec![blob], request.references_blobs].concat();
        let content =
            Content { blobs, directories: request.references_directories, expires_at: request.expire_at };
        self.cluster.own_term()?.assets.push(&name, Kind::Blob, content).await.or_status()?;
        Ok(Response::new(asset::PushBlobResponse {}))
    }

    async fn push_directory(
        &self,
        request: Request<asset::PushDirectoryRequest>,
    ) -> Reply<asset::PushDirectoryResponse> {
        let (caller, request) = caller_and_message(request)?;
        let instance = self.instance(&caller, Permission::Write, &request.instance_name).await?;
        let name = AssetRequest::parse(instance, request.digest_function, request.uris, request.qualifiers)?;
        let root =
            request.root_directory_digest.ok_or_else(|| invalid!("root_directory_digest is not set"))?;
        let directories = [vec![root], request.references_directories].concat();
        let content = Content { blobs: request.references_blobs, directories, expires_at: request.expire_at };
        self.cluster.own_term()?.assets.push(&name, Kind::Directory, content).await.or_status()?;
        Ok(Response::new(asset::PushDirectoryResponse {}))
    }
}

/// Returns how long a client waits that has `asked` for a timeout, or has not.
fn patience(asked: Option<protobuf::Duration>) -> Duration {
    let duration = |asked: protobuf::Duration| {
        Some(
            Duration::from_secs(asked.seconds.try_into().ok()?)
                + Duration::from_nanos(asked.nanos.try_into().ok()?),
        )
    };
    asked.and_then(duration).filter(|duration| !duration.is_zero()).unwrap_or(Duration::MAX)
}
