//! The pages, one to a file, and `/metrics`. They are for whoever may call `GetStatus`, and name only
//! what is in the instances that the caller may read.
//!
//! Each path has one segment, which no name in the HTTP cache has, so links can be relative.

mod action;
mod advice;
mod builds;
mod curve;
mod farm;
mod inputs;
mod layout;
mod list;
mod parts;
mod timeline;

use std::{collections::HashMap, sync::Arc};

use axum::{
    Router,
    extract::Request,
    http::header,
    response::{IntoResponse, Response},
    routing::{MethodRouter, get},
};
use futures::future::BoxFuture;
use headroom_proto::v1;
use headroom_store::Store;
use tokio::sync::Semaphore;
use tonic::{Code, Status};
use uuid::Uuid;

use crate::{
    auth::{Grant, Permission},
    cluster::Cluster,
    execution::ExecutionService,
    http,
    http::OrStatus,
};

/// A page may go through every record, and builds must not wait for that.
const PAGES_AT_ONCE: usize = 2;

#[derive(Clone)]
struct Site {
    cluster: Arc<Cluster>,
    turns: Arc<Semaphore>,
}

/// One request for a page.
struct Visit {
    store: Store,
    execution: ExecutionService,
    caller: Arc<Grant>,
    query: HashMap<String, String>,
}

type Page = Result<Response, Status>;
type Maker = fn(Visit) -> BoxFuture<'static, Page>;

const PAGES: [(&str, Maker); 8] = [
    ("/", |visit| Box::pin(farm::page(visit))),
    ("/builds", |visit| Box::pin(builds::all(visit))),
    ("/build", |visit| Box::pin(builds::one(visit))),
    ("/actions", |visit| Box::pin(list::page(visit))),
    ("/action", |visit| Box::pin(action::page(visit))),
    ("/inputs", |visit| Box::pin(inputs::page(visit))),
    ("/download", |visit| Box::pin(inputs::download(visit))),
    ("/advice", |visit| Box::pin(advice::page(visit))),
];

/// Returns whether `path` is that of a page. Only the leader can serve those.
pub fn is_page(path: &str) -> bool {
    PAGES.iter().any(|(own, _)| *own == path)
}

pub fn routes(cluster: Arc<Cluster>) -> Router {
    let site = Site { cluster: cluster.clone(), turns: Arc::new(Semaphore::new(PAGES_AT_ONCE)) };
    let asset = |kind, text| {
        get(
            move || async move { ([(header::CONTENT_TYPE, kind), (header::CACHE_CONTROL, "no-cache")], text) },
        )
    };
    let pages =
        PAGES.into_iter().fold(Router::new(), |router, (path, page)| router.route(path, site.serve(page)));
    pages
        .route("/metrics", get(move |request| metrics(cluster, request)))
        .route("/style.css", asset("text/css; charset=utf-8", include_str!("style.css")))
        .route("/live.js", asset("text/javascript; charset=utf-8", include_str!("live.js")))
        .route("/icon.svg", asset("image/svg+xml", include_str!("icon.svg")))
}

impl Site {
    fn serve(&self, page: Maker) -> MethodRouter {
        let site = self.clone();
        get(move |request: Request| async move {
            let (Self { cluster, turns }, (mut head, body)) = (site, request.into_parts());
            let query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes())
                .into_owned()
                .collect();
            let caller: Arc<Grant> = head.extensions.remove().unwrap_or_default();
            let answer = async {
                caller.check_client()?;
                let _turn = turns.acquire().await;
                page(Visit {
                    store: cluster.dependencies.store.clone(),
                    execution: cluster.execution()?,
                    caller,
                    query,
                })
                .await
            };
            match answer.await {
                Ok(response) => response,
                // This one has the browser ask for a token.
                Err(status) if status.code() == Code::Unauthenticated => {
                    http::refuse(&head.headers, body, status).await
                }
                Err(status) => layout::refusal(&status),
            }
        })
    }
}

impl Visit {
    /// Empty if it is absent.
    fn parameter(&self, name: &str) -> &str {
        self.query.get(name).map_or("", String::as_str)
    }

    /// How many of a list's items come before this page of it.
    fn skipped(&self) -> usize {
        self.parameter("from").parse::<u32>().map_or(0, |from| from as usize)
    }

    fn may_read(&self) -> impl Fn(&str) -> bool + Clone + Send + use<> {
        let caller = self.caller.clone();
        move |instance| caller.may(Permission::Read, instance)
    }

    /// The one that `id` names. Another tenant's is as if absent. Redact it before any of it is shown.
    async fn action(&self) -> Result<(Uuid, v1::ActionRecord), Status> {
        let id = self.parameter("id").trim().parse().unwrap_or_default();
        let record = self
            .execution
            .invocations()
            .action(id)
            .await
            .or_status()?
            .filter(|record| self.may_read()(&record.instance));
        Ok((
            id,
            record.ok_or_else(|| {
                Status::not_found("there is no record of that action. It may have aged out")
            })?,
        ))
    }
}

/// It names no instance, user or worker. Each server has its own, and only the scheduler's describe the farm.
async fn metrics(cluster: Arc<Cluster>, request: Request) -> Response {
    let (mut head, body) = request.into_parts();
    let caller: Arc<Grant> = head.extensions.remove().unwrap_or_default();
    let render = async {
        caller.check_client()?;
        let status = match cluster.execution() {
            Ok(execution) => Some(execution.status(|_| true).await?),
            Err(_) => None,
        };
        cluster
            .dependencies
            .metrics
            .render(status.as_ref())
            .map_err(|error| Status::internal(error.to_string()))
    };
    match render.await {
        Ok(text) => ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(status) => http::refuse(&head.headers, body, status).await,
    }
}
