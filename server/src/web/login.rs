//! Opens the link that `headroom web` prints: gives the browser its cookie, and sends it on to the pages.

use std::sync::Arc;

use axum::{
    extract::Request,
    http::{Method, StatusCode, header},
    response::{IntoResponse, Response},
};
use tonic::Status;

use crate::{auth::Peer, cluster::Cluster, http::http_code};

pub async fn serve(cluster: Arc<Cluster>, request: Request) -> Response {
    // A program that previews links must not use this one up.
    if request.method() == Method::HEAD {
        return StatusCode::OK.into_response();
    }
    let mut query = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
    let link = query.find(|(name, _)| name == "link").unwrap_or_default().1.into_owned();
    let is_encrypted = request.extensions().get::<Arc<Peer>>().is_some_and(|peer| peer.is_encrypted)
        || request.headers().get("x-forwarded-proto").is_some_and(|scheme| scheme == "https");
    let no_store = [(header::CACHE_CONTROL, "no-store"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    match cluster.dependencies.authenticator.open_link(&link).await.map_err(Status::from) {
        Ok(cookie) => {
            let cookie = cookie + if is_encrypted { "; Secure" } else { "" };
            let headers = [(header::SET_COOKIE, cookie), (header::LOCATION, "./".into())];
            (StatusCode::SEE_OTHER, no_store, headers).into_response()
        }
        // The answer does not make the browser ask for a password, since a new link is the way in.
        Err(status) => {
            (http_code(status.code()), no_store, format!("{}\n", status.message())).into_response()
        }
    }
}
