//! Signs a browser in with the link that `headroom web` prints, and signs it out.

use std::sync::Arc;

use axum::{
    extract::Request,
    http::{Method, StatusCode, header},
    response::{IntoResponse, Response},
};
use tonic::Status;

use super::request::is_encrypted;
use crate::{
    cluster::Cluster,
    http::{http_code, refuse},
};

pub async fn serve(cluster: Arc<Cluster>, request: Request) -> Response {
    // A program that previews links must not use this one up.
    if request.method() == Method::HEAD {
        return StatusCode::OK.into_response();
    }
    let mut query = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
    let link = query.find(|(name, _)| name == "link").unwrap_or_default().1.into_owned();
    let is_encrypted = is_encrypted(&request.into_parts().0);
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

pub async fn sign_out(cluster: Arc<Cluster>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let cookie = match cluster.dependencies.authenticator.end_session(&head).await {
        Ok(cookie) => cookie,
        Err(error) => return refuse(&head.headers, body, error.into()).await,
    };
    let text =
        "You are signed out. To sign in again, run `headroom web`, or open the front page and enter a token.";
    // A browser forgets a token that was typed into its own dialog only once that token has been refused.
    let answer = if head.headers.contains_key(header::AUTHORIZATION) {
        refuse(&head.headers, body, Status::unauthenticated(text)).await
    } else {
        text.into_response()
    };
    ([(header::SET_COOKIE, cookie)], answer).into_response()
}
