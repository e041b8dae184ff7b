//! Defines what the handler of a page is given, and what it returns.

use std::{collections::HashMap, sync::Arc};

use axum::{http::request::Parts, response::Response};
use headroom_proto::{Instance, v1};
use headroom_store::Store;
use tonic::Status;
use uuid::Uuid;

use super::{forecasts::Forecasts, layout::Frame};
use crate::{
    auth::{Grant, Peer, Permission, authority},
    execution::ExecutionService,
    http::OrStatus,
};

/// The best match for an id is chosen among this many of the latest builds that match it.
const MAX_BUILD_CANDIDATES: usize = 50;

/// A page's response, or the error to show in its place.
pub type PageResult = Result<Response, Status>;

/// A request for a page, with the services that can answer it.
pub struct PageRequest {
    pub store: Store,
    pub execution: ExecutionService,
    pub caller: Arc<Grant>,
    pub query: HashMap<String, String>,
    pub frame: Frame,
    /// The `grpc://` or `grpcs://` URL by which the browser has reached the farm.
    pub server: String,
    pub forecasts: Forecasts,
}

/// Returns whether the browser has sent the request over TLS, to this server or to a proxy.
pub fn is_encrypted(head: &Parts) -> bool {
    head.extensions.get::<Arc<Peer>>().is_some_and(|peer| peer.is_encrypted)
        || head.headers.get("x-forwarded-proto").is_some_and(|scheme| scheme == "https")
}

/// Returns the URL for the commands that a page shows.
pub fn server_url(head: &Parts) -> String {
    let (address, scheme) = (authority(head), if is_encrypted(head) { "grpcs" } else { "grpc" });
    let has_port = address.rsplit(']').next().is_some_and(|rest| rest.contains(':'));
    let port = if has_port {
        ""
    } else if is_encrypted(head) {
        ":443"
    } else {
        ":80"
    };
    format!("{scheme}://{address}{port}")
}

impl Frame {
    pub fn of(head: &Parts, search: String) -> Self {
        let caller = head.extensions.get::<Arc<Grant>>().cloned().unwrap_or_default();
        let is_named = caller.token.is_some()
            || head.extensions.get::<Arc<Peer>>().is_some_and(|peer| peer.certificate.is_some());
        Self {
            user: if is_named { caller.user.to_string() } else { String::new() },
            can_sign_out: caller.token.is_some(),
            search,
            root: "../".repeat(head.uri.path().matches('/').count().saturating_sub(1)),
        }
    }
}

impl PageRequest {
    /// Returns the query parameter `name`, or an empty text if it is absent.
    pub fn parameter(&self, name: &str) -> &str {
        self.query.get(name).map_or("", String::as_str)
    }

    /// Returns how many of a list's items come before this page of it.
    pub fn offset(&self) -> usize {
        self.parameter("from").parse::<u32>().map_or(0, |from| from as usize)
    }

    /// Returns a function that tells whether the caller may read an instance.
    pub fn may_read(&self) -> impl Fn(&str) -> bool + Clone + Send + use<> {
        let caller = self.caller.clone();
        move |instance| caller.may(Permission::Read, instance)
    }

    /// Returns the build that the parameters `id` and `instance` name, if the caller may read it.
    pub fn build(&self) -> Result<Option<v1::BuildRecord>, Status> {
        // The link that Bazel prints has a slash before the id, and no instance.
        let (id, instance) = (
            self.parameter("id").trim().trim_start_matches('/'),
            self.parameter("instance").parse::<Instance>()?,
        );
        let is_match = |build: &v1::BuildRecord| {
            (build.invocation.trim_start_matches('/') == id
                || id.len() >= 8 && build.invocation.starts_with(id))
                && self.caller.may(Permission::Read, &build.instance)
                && ["", &build.instance].contains(&instance.as_str())
        };
        let candidates = self.execution.invocations().builds(is_match, MAX_BUILD_CANDIDATES).into_iter();
        let mut found = candidates.min_by_key(|build| (build.invocation != id, build.instance.len()));
        if let Some(build) = &mut found {
            self.caller.redact(&mut build.user);
        }
        Ok(found)
    }

    /// Returns the action that the parameter `id` names. Another tenant's action is reported as absent. Redact the
    /// record before showing any of it.
    pub async fn action(&self) -> Result<(Uuid, v1::ActionRecord), Status> {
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
