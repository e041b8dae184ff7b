//! A follower's connections to the leader.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::{
    body::Body,
    extract::Request,
    http::{HeaderMap, HeaderValue, Version},
    response::Response,
};
use headroom_client::connect;
use headroom_proto::{Invalid, invalid};
use headroom_store::Candidate;
use headroom_support::tls::{Chain, Rule, Verifier};
use tokio_rustls::rustls::{self, CertificateError};
use tonic::{
    Status,
    transport::{Channel, ClientTlsConfig, Endpoint},
};
use tower::ServiceExt;

/// A follower sends the term's secret in this header. Only those who can read the database know the secret.
pub const SECRET_HEADER: &str = "x-headroom-peer";
/// A follower asks for this name in the TLS handshake, and knows the certificate to expect from the database.
pub const PEER_NAME: &str = "scheduler";
/// Each connection carries up to 8,192 streams, and a farm has up to 100,000 actions in progress.
const CONNECTIONS: usize = 16;

/// Returns whether a request with these headers claims to come from another server of the farm.
pub fn is_forwarded(headers: &HeaderMap) -> bool {
    headers.contains_key(SECRET_HEADER)
}

/// Another server that is the leader. A new term gets a new value of this type.
pub struct RemoteLeader {
    pub(super) candidate: Candidate,
    secret: HeaderValue,
    channels: Vec<Channel>,
    next_channel: AtomicUsize,
}

impl RemoteLeader {
    pub(super) fn new(candidate: Candidate) -> Result<Self, Invalid> {
        let failed = |error: &dyn std::fmt::Display| {
            invalid!("cannot use the scheduler's address, {}: {error}", candidate.url)
        };
        let url: connect::ServerUrl = candidate.url.parse().map_err(|error| failed(&error))?;
        let endpoint = Endpoint::from_shared(url.for_http()).map_err(|error| failed(&error))?;
        let mut endpoint = connect::with_transport_settings(endpoint);
        if !candidate.certificate.is_empty() {
            // The leader's certificate names the farm and seldom the host, so the whole certificate is compared.
            let tls = ClientTlsConfig::new().domain_name(PEER_NAME);
            let verifier = Verifier::new(ExactCertificate(candidate.certificate.clone()));
            endpoint = endpoint.tls_config_with_verifier(tls, verifier).map_err(|error| failed(&error))?;
        }
        let mut secret = HeaderValue::try_from(&candidate.secret).map_err(|error| failed(&error))?;
        secret.set_sensitive(true);
        let channels = (0..CONNECTIONS).map(|_| endpoint.connect_lazy()).collect();
        Ok(Self { candidate, secret, channels, next_channel: AtomicUsize::new(0) })
    }

    /// Sends `request` with the term's secret, on the next connection in turn.
    pub(super) async fn send(&self, mut request: Request) -> Result<Response, Status> {
        request.headers_mut().insert(SECRET_HEADER, self.secret.clone());
        *request.version_mut() = Version::HTTP_2;
        let channel = self.channels[self.next_channel.fetch_add(1, Relaxed) % CONNECTIONS].clone();
        let response = channel.oneshot(request.map(tonic::body::Body::new)).await;
        response
            .map(|response| response.map(Body::new))
            .map_err(|error| self.unreachable(&connect::describe(&Status::from_error(error.into()))))
    }

    pub(super) fn unreachable(&self, why: &str) -> Status {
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
