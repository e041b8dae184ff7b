//! Serves the pages, one to a file, and `/metrics`. Whoever may call `GetStatus` may see them, and they name only what
//! is in the instances that the caller may read.
//!
//! Each path has one segment, which no name in the HTTP cache has, so links can be relative.

mod action;
mod action_list;
mod actions;
mod advice;
mod build;
mod build_report;
mod build_summary;
mod builds;
mod components;
mod farm;
mod first_steps;
mod forecasts;
mod inputs;
mod layout;
mod login;
mod memory_chart;
mod metrics;
mod preview;
mod request;
mod test;
mod timeline;

use std::{collections::HashMap, sync::Arc};

use axum::{
    Router,
    extract::Request,
    http::{HeaderMap, StatusCode, header},
    response::Response,
    routing::{MethodRouter, get, post},
};
use futures::future::BoxFuture;
use tokio::sync::Semaphore;
use tonic::{Code, Status};

use forecasts::Forecasts;
use layout::Frame;
use request::{PageRequest, PageResult};

use crate::{auth::Grant, cluster::Cluster, http};

/// Only this many pages are rendered at once, since a page may scan every record, and builds must not wait for that.
const PAGE_CONCURRENCY: usize = 2;

/// The path of the links that `headroom web` prints.
pub const LOGIN_PATH: &str = "/login";
pub const LOGOUT_PATH: &str = "/logout";

/// What the routes of all pages share.
#[derive(Clone)]
struct PageServer {
    cluster: Arc<Cluster>,
    permits: Arc<Semaphore>,
    forecasts: Forecasts,
}

type Handler = fn(PageRequest) -> BoxFuture<'static, PageResult>;

const PAGES: [(&str, Handler); 9] = [
    ("/", |request| Box::pin(farm::page(request))),
    ("/builds", |request| Box::pin(builds::page(request))),
    ("/build", |request| Box::pin(build::page(request))),
    ("/test", |request| Box::pin(test::page(request))),
    ("/actions", |request| Box::pin(actions::page(request))),
    ("/action", |request| Box::pin(action::page(request))),
    ("/inputs", |request| Box::pin(inputs::page(request))),
    ("/download", |request| Box::pin(inputs::download(request))),
    ("/advice", |request| Box::pin(advice::page(request))),
];

/// Returns whether `path` is that of a page. Only the leader can serve those.
pub fn is_page(path: &str) -> bool {
    path == LOGIN_PATH || PAGES.iter().any(|(page_path, _)| *page_path == path)
}

/// Returns the routes of the pages, their static files and `/metrics`.
pub fn routes(cluster: Arc<Cluster>) -> Router {
    let server = PageServer {
        cluster: cluster.clone(),
        permits: Arc::new(Semaphore::new(PAGE_CONCURRENCY)),
        forecasts: Forecasts::default(),
    };
    let asset = |kind, text| {
        get(
            move || async move { ([(header::CONTENT_TYPE, kind), (header::CACHE_CONTROL, "no-cache")], text) },
        )
    };
    let pages =
        PAGES.into_iter().fold(Router::new(), |router, (path, page)| router.route(path, server.serve(page)));
    let sign_out = cluster.clone();
    pages
        .route(LOGOUT_PATH, post(move |request| login::sign_out(sign_out, request)))
        .route(LOGIN_PATH, get(move |request| login::serve(server.cluster, request)))
        .route("/metrics", get(move |request| metrics::serve(cluster, request)))
        .route("/style.css", asset("text/css; charset=utf-8", include_str!("style.css")))
        .route("/live.js", asset("text/javascript; charset=utf-8", include_str!("live.js")))
        .route("/icon.svg", asset("image/svg+xml", include_str!("icon.svg")))
}

fn accepts_html(headers: &HeaderMap) -> bool {
    headers.get(header::ACCEPT).is_some_and(|kinds| kinds.as_bytes().starts_with(b"text/html"))
}

/// Passes `request` to `answer`. If that finds nothing for a browser, answers with a page that leads to the others.
pub async fn or_not_found_page<F: Future<Output = Response>>(
    request: Request,
    answer: impl FnOnce(Request) -> F,
) -> Response {
    let (head, body) = request.into_parts();
    let frame = accepts_html(&head.headers).then(|| Frame::of(&head, String::new()));
    let response = answer(Request::from_parts(head, body)).await;
    match frame.filter(|_| response.status() == StatusCode::NOT_FOUND) {
        Some(frame) => layout::error_page(
            &frame,
            &Status::not_found("there is no such page, and the cache has no such entry"),
        ),
        None => response,
    }
}

impl PageServer {
    /// Returns a route that checks the caller's permission, waits for a permit, and runs `page`.
    fn serve(&self, page: Handler) -> MethodRouter {
        let server = self.clone();
        get(move |request: Request| async move {
            let (Self { cluster, permits, forecasts }, (head, body)) = (server, request.into_parts());
            let query: HashMap<_, _> =
                form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes())
                    .into_owned()
                    .collect();
            let caller: Arc<Grant> = head.extensions.get().cloned().unwrap_or_default();
            let search = query.get("q").cloned().unwrap_or_default();
            let answer = async {
                // A browser asks for another token only if it is told that the one it has is not valid.
                let is_from_browser = accepts_html(&head.headers);
                caller.check_client().map_err(|error| {
                    if is_from_browser { Status::unauthenticated(error.to_string()) } else { error.into() }
                })?;
                let _permit = permits.acquire().await;
                let (store, execution) = (cluster.dependencies.store.clone(), cluster.execution()?);
                let (frame, server) = (Frame::of(&head, search.clone()), request::server_url(&head));
                page(PageRequest { store, execution, caller, query, frame, server, forecasts }).await
            };
            match answer.await {
                Ok(response) => response,
                // This error is not shown as a page, since its header makes the browser ask for a token.
                Err(status) if status.code() == Code::Unauthenticated => {
                    http::refuse(&head.headers, body, status).await
                }
                Err(status) => layout::error_page(&Frame::of(&head, search), &status),
            }
        })
    }
}
