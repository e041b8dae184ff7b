//! Passing requests on to the scheduler, as they are.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use axum::{
    Router,
    body::Body,
    extract::Request,
    http::{HeaderMap, HeaderValue, StatusCode, Version, header, request::Parts},
    response::Response,
};
use futures::{StreamExt, stream};
use headroom_client::connect;
use headroom_proto::{Invalid, invalid};
use headroom_store::Candidate;
use headroom_support::tls::{Chain, Rule, Verifier};
use http_body_util::{BodyStream, StreamBody};
use hyper::body::Frame;
use tokio_rustls::rustls::{self, CertificateError};
use tonic::{
    Code, Status,
    transport::{Channel, ClientTlsConfig, Endpoint},
};
use tower::ServiceExt;

use super::{Holder, Office, notes, vacancy};
use crate::{api, web};

/// It holds the term's secret, which only those who can read the database know.
const HEADER: &str = "x-headroom-peer";
/// Each carries up to 8,192 streams, and a farm has up to 100,000 actions in progress.
const CONNECTIONS: usize = 16;
const SERVICES: [&str; 3] =
    ["/build.bazel.remote.execution.v2.Execution/", "/headroom.v1.Workers/", "/headroom.v1.Admin/"];

pub fn is_forwarded(request: &Parts) -> bool {
    request.headers.contains_key(HEADER)
}

/// Another server, for one term.
pub struct Leader {
    pub candidate: Candidate,
    secret: HeaderValue,
    channels: Vec<Channel>,
    next: AtomicUsize,
}

impl Leader {
    pub fn new(candidate: Candidate) -> Result<Self, Invalid> {
        let failed = |error: &dyn std::fmt::Display| {
            invalid!("cannot use the scheduler's address, {}: {error}", candidate.url)
        };
        let url: connect::ServerUrl = candidate.url.parse().map_err(|error| failed(&error))?;
        let endpoint = Endpoint::from_shared(url.for_http()).map_err(|error| failed(&error))?;
        let mut endpoint = connect::tuned(endpoint);
        if !candidate.certificate.is_empty() {
            // Its certificate names the farm, and seldom the host.
            let (tls, expected) = (
                ClientTlsConfig::new().domain_name(crate::transport::PEER_NAME),
                Verifier::new(ExactCertificate(candidate.certificate.clone())),
            );
            endpoint = endpoint.tls_config_with_verifier(tls, expected).map_err(|error| failed(&error))?;
        }
        let mut secret = HeaderValue::try_from(&candidate.secret).map_err(|error| failed(&error))?;
        secret.set_sensitive(true);
        let channels = (0..CONNECTIONS).map(|_| endpoint.connect_lazy()).collect();
        Ok(Self { candidate, secret, channels, next: AtomicUsize::new(0) })
    }

    pub async fn send(&self, mut request: Request) -> Result<Response, Status> {
        request.headers_mut().insert(HEADER, self.secret.clone());
        *request.version_mut() = Version::HTTP_2;
        let channel = self.channels[self.next.fetch_add(1, Relaxed) % CONNECTIONS].clone();
        let response = channel.oneshot(request.map(tonic::body::Body::new)).await;
        response
            .map(|response| response.map(Body::new))
            .map_err(|error| self.unreachable(&connect::describe(&Status::from_error(error.into()))))
    }

    fn unreachable(&self, why: &str) -> Status {
        Status::unavailable(format!(
            "cannot reach the scheduler at {}: {why}. If this lasts, check its --advertise",
            self.candidate.url
        ))
    }
}

/// Accepts only the certificate that the leader has written in the database.
#[derive(Debug)]
struct ExactCertificate(Vec<u8>);

impl Rule for ExactCertificate {
    fn check(&self, chain: &Chain) -> Result<(), rustls::Error> {
        if self.0 == chain.own.as_ref() {
            Ok(())
        } else {
            Err(CertificateError::ApplicationVerificationFailure.into())
        }
    }
}

impl Holder {
    fn is(&self, leader: &Arc<Leader>) -> bool {
        matches!(self, Self::Other(holder) if Arc::ptr_eq(holder, leader))
    }
}

impl Office {
    /// If not, the request goes straight to this server's routes.
    pub fn may_divert(&self, request: &Parts) -> bool {
        let path = request.uri.path();
        self.charter.store.is_shared()
            && !api::is_health_check(path)
            && (is_forwarded(request)
                || SERVICES.iter().any(|service| path.starts_with(service))
                || web::needs_farm(path))
    }

    /// No request is forwarded twice.
    pub async fn check_peer(&self, request: &Parts) -> Result<(), Status> {
        // These compare in constant time.
        let shown = request.headers.get(HEADER).map(|secret| blake3::hash(secret.as_bytes()));
        match self.settled().await {
            Holder::Own(term)
                if !term.own.secret.is_empty() && shown == Some(blake3::hash(term.own.secret.as_bytes())) =>
            {
                Ok(())
            }
            _ => Err(Status::unavailable("the scheduler has changed. Try again")),
        }
    }

    /// Has a request that has been let in answered here, or by the scheduler.
    pub async fn route(&self, own: &Router, mut head: Parts, body: Body) -> Response {
        if is_forwarded(&head) && head.uri.path() == notes::PATH {
            return self.hear_peer(body).await;
        }
        let holder = self.settled().await;
        let leader = match holder {
            Holder::Other(leader) if !is_forwarded(&head) => leader,
            Holder::Vacant(why) => return api::refuse(&head.headers, body, vacancy(&why)).await,
            _ => {
                let Ok(response) = own.clone().oneshot(Request::from_parts(head, body)).await;
                return response;
            }
        };
        self.charter.gate.vouch_for(&mut head);
        let (headers, is_grpc) = (head.headers.clone(), api::is_grpc(&head.headers));
        head.extensions.clear();
        head.headers.remove(header::HOST);
        let answer = self.ask(&leader, leader.send(Request::from_parts(head, body))).await;
        let response = match answer {
            Ok(response) => response,
            Err(status) => api::refuse(&headers, Body::empty(), status).await,
        };
        let code = response.headers().get("grpc-status").map(|code| Code::from_bytes(code.as_bytes()));
        if is_grpc && code == Some(Code::Unavailable) {
            self.await_successor(&leader).await;
        }
        if code.is_some() {
            // The headers must end the stream, as they did.
            response.map(|_| Body::empty())
        } else if is_grpc && response.status() == StatusCode::OK {
            response.map(|body| self.relay(leader, body))
        } else {
            response
        }
    }

    /// Gives up on a scheduler that has been replaced, and may be frozen.
    pub(super) async fn ask<T>(
        &self,
        leader: &Arc<Leader>,
        call: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        tokio::select! {
            answer = call => answer,
            status = self.replacement_of(leader.clone()) => Err(status),
        }
    }

    /// So that the client's next try is of use.
    async fn await_successor(&self, leader: &Arc<Leader>) {
        self.await_holder(|holder| !holder.is(leader) && !matches!(holder, Holder::Vacant(_))).await;
    }

    fn replacement_of(&self, leader: Arc<Leader>) -> impl Future<Output = Status> + use<> {
        let mut holder = self.holder.subscribe();
        async move {
            drop(holder.wait_for(|holder| !holder.is(&leader)).await);
            Status::unavailable("the scheduler has changed. Try again")
        }
    }

    /// Ends a stream with UNAVAILABLE if the scheduler dies or is replaced.
    fn relay(&self, leader: Arc<Leader>, body: Body) -> Body {
        let start = (BodyStream::new(body), Box::pin(self.replacement_of(leader.clone())), leader);
        let frames = stream::unfold(Some(start), |state| async move {
            let (mut frames, mut replaced, leader) = state?;
            let status = tokio::select! {
                biased;
                frame = frames.next() => match frame? {
                    Ok(frame) => return Some((Ok::<_, Status>(frame), Some((frames, replaced, leader)))),
                    Err(_) => leader.unreachable("the connection was lost"),
                },
                status = &mut replaced => status,
            };
            let mut trailers = HeaderMap::new();
            Some((status.add_header(&mut trailers).map(|()| Frame::trailers(trailers)), None))
        });
        Body::new(StreamBody::new(frames))
    }
}
