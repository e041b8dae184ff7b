//! Serves the cache over HTTP: `/ac/` and `/cas/` for Bazel, and `/kv/` for ccache and sccache.

use std::sync::Arc;

use axum::{
    body::Body,
    extract::Request,
    http::{Method, StatusCode, header, request::Parts},
    response::{IntoResponse, Response},
};
use futures::StreamExt;
use headroom_proto::{
    ByteSize, Instance, entries, invalid, limits, quoted,
    reapi::{ActionResult, RequestMetadata},
    resource::HttpName,
};
use headroom_store::{Item, Reader};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use prost::Message;
use tonic::Status;

use super::Api;
use crate::{
    auth::{Grant, Permission},
    http::{OrStatus, download, is_grpc, refuse, send_blob, store_status},
    invocations::RequestContext,
};

/// These characters of a path are percent-encoded, which makes the path safe in XML too.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// Answers every request that no other route matches.
pub async fn serve_http_cache(api: Api, request: Request) -> Response {
    let (head, mut body) = request.into_parts();
    match route(&api, &head, &mut body).await {
        Ok(response) => response,
        Err(status) => refuse(&head.headers, body, status).await,
    }
}

async fn route(api: &Api, head: &Parts, body: &mut Body) -> Result<Response, Status> {
    if is_grpc(&head.headers) {
        return Err(Status::unimplemented(format!("Headroom does not offer {}", quoted(head.uri.path()))));
    }
    let caller: &Arc<Grant> =
        head.extensions.get().ok_or_else(|| Status::not_found("there is no such page"))?;
    let path =
        percent_decode_str(head.uri.path()).decode_utf8().map_err(|_| invalid!("the path is not UTF-8"))?;
    let Some((instance, name)) = HttpName::parse(&path)? else {
        return Err(Status::not_found(
            "there is no such page. The cache is at [INSTANCE/]ac/HASH, cas/HASH and kv/KEY. \
             For remote execution, give Bazel this address as grpc://HOST:PORT",
        ));
    };
    let check = |permission| api.authorize(caller, permission, &instance);
    let metadata = RequestMetadata::default();
    let context = RequestContext::new(caller.user.clone(), instance.clone(), &metadata);
    let method = if head.method == Method::HEAD { "GET" } else { head.method.as_str() };
    match (method, name) {
        ("GET", HttpName::Result(action)) => {
            check(Permission::Read).await?;
            let encoded = api.look_up(&context, action).await?.encode_to_vec();
            Ok(download(encoded.len() as u64, encoded.into()))
        }
        ("PUT", HttpName::Result(action)) => {
            check(Permission::Write).await?;
            api.accept_result(&context, action, receive_result(api, body).await?, &metadata).await?;
            Ok(StatusCode::OK.into_response())
        }
        ("GET", HttpName::Blob(digest)) => {
            check(Permission::ReadBlobs).await?;
            send_blob(open_item(api, &instance, &Item::Blob(digest)).await?).await
        }
        ("PUT", HttpName::Blob(digest)) => {
            check(Permission::Upload).await?;
            receive_item(api, &instance, &Item::Blob(digest), head, body)
                .await
                .map(|()| StatusCode::OK.into_response())
        }
        ("GET", HttpName::Value(key)) => {
            check(Permission::Read).await?;
            send_blob(open_item(api, &instance, &Item::Value(key)).await?).await
        }
        ("PUT", HttpName::Value(key)) => {
            check(Permission::Write).await?;
            if is_directory(&key) {
                return Err(invalid!("a key must follow kv/, and must not end in a slash").into());
            }
            receive_item(api, &instance, &Item::Value(key), head, body)
                .await
                .map(|()| StatusCode::CREATED.into_response())
        }
        ("DELETE", HttpName::Value(key)) => {
            check(Permission::Write).await?;
            let deleted = api.delete_logged_value(caller, &instance, &key).await?;
            Ok(if deleted { StatusCode::NO_CONTENT } else { StatusCode::NOT_FOUND }.into_response())
        }
        // sccache speaks WebDAV. Every directory exists for it, and none is ever listed.
        ("MKCOL", HttpName::Value(_)) => {
            check(Permission::Write).await.map(|()| StatusCode::CREATED.into_response())
        }
        ("PROPFIND", HttpName::Value(key)) => {
            check(Permission::Read).await?;
            let size = if is_directory(&key) {
                None
            } else {
                Some(open_item(api, &instance, &Item::Value(key)).await?.size())
            };
            Ok(webdav_properties(&path, size))
        }
        _ => Err(Status::unimplemented(format!(
            "the cache does not take {} there. Use GET, HEAD or PUT",
            quoted(method)
        ))),
    }
}

fn is_directory(key: &str) -> bool {
    key.is_empty() || key.ends_with('/')
}

async fn open_item(api: &Api, instance: &Instance, item: &Item) -> Result<Reader, Status> {
    api.store
        .item_reader(instance, item)
        .await
        .or_status()?
        .ok_or_else(|| Status::not_found("it is not in the cache"))
}

/// Stores the request's body as `item`. If the store fails, the unread rest is left in `body` for the caller to drain.
async fn receive_item(
    api: &Api,
    instance: &Instance,
    item: &Item,
    head: &Parts,
    body: &mut Body,
) -> Result<(), Status> {
    if head.headers.contains_key(header::CONTENT_RANGE)
        || head.headers.get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity")
    {
        return Err(invalid!("send the whole of it, with no Content-Range or Content-Encoding").into());
    }
    let size = head.headers.get(header::CONTENT_LENGTH).and_then(|size| size.to_str().ok()?.parse().ok());
    let mut upload = api.store.upload_item(instance, item, size).or_status()?;
    let mut pieces = std::mem::take(body).into_data_stream();
    while let Some(piece) = api.uploads.with_idle_timeout(pieces.next()).await? {
        if let Err(error) = upload.append(piece.map_err(upload_interrupted)?).await {
            *body = Body::from_stream(pieces);
            return Err(store_status(error));
        }
    }
    upload.commit().await.or_status()
}

async fn receive_result(api: &Api, body: &mut Body) -> Result<ActionResult, Status> {
    let (mut encoded, mut pieces) = (Vec::new(), std::mem::take(body).into_data_stream());
    while let Some(piece) = api.uploads.with_idle_timeout(pieces.next()).await? {
        encoded.extend_from_slice(&piece.map_err(upload_interrupted)?);
        if encoded.len() > limits::MAX_RESULT_BYTES {
            return Err(invalid!(
                "a result may take {}. Refer to blobs by digest",
                ByteSize(limits::MAX_RESULT_BYTES as u64)
            )
            .into());
        }
    }
    entries::check("ActionResult", &encoded)?;
    Ok(ActionResult::decode(encoded.as_slice()).map_err(|error| {
        invalid!("the body is not an ActionResult: {error}. Other tools' data goes under kv/")
    })?)
}

fn upload_interrupted(_: axum::Error) -> Status {
    Status::aborted("the upload was cut short")
}

/// Returns the WebDAV description of a value of `size` bytes, or else of a directory. The date is a constant, since
/// sccache needs one and ignores it.
fn webdav_properties(path: &str, size: Option<u64>) -> Response {
    let kind = size.map_or("<D:resourcetype><D:collection/></D:resourcetype>".into(), |size| {
        format!("<D:resourcetype/><D:getcontentlength>{size}</D:getcontentlength>")
    });
    let xml = format!(
        "<?xml version=\"1.0\" encoding=\"utf-8\"?>\n<D:multistatus xmlns:D=\"DAV:\"><D:response><D:href>{}</D:href>\
         <D:propstat><D:prop>{kind}<D:getlastmodified>Thu, 01 Jan 1970 00:00:00 GMT</D:getlastmodified></D:prop>\
         <D:status>HTTP/1.1 200 OK</D:status></D:propstat></D:response></D:multistatus>\n",
        utf8_percent_encode(path, ESCAPED)
    );
    (StatusCode::MULTI_STATUS, [(header::CONTENT_TYPE, "application/xml; charset=utf-8")], xml)
        .into_response()
}
