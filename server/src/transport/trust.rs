//! Whom the server trusts when it is the client: of PostgreSQL, or of another server.

use std::{path::PathBuf, sync::Arc};

use headroom_proto::{Invalid, invalid, pin::provider};
use tokio_rustls::rustls::{
    self, CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor,
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

#[derive(Debug, Clone)]
pub enum Trust {
    /// What libpq does by default: it encrypts, and checks nothing.
    Anyone,
    /// The certificate must come from one of the system's authorities, and name the host.
    System,
    /// The certificate must come from an authority in this file, and name the host.
    Authority(PathBuf),
    /// The certificate must come from an authority in this file, and may name any host.
    AuthorityAlone(PathBuf),
}

/// This blocks. `setting` is what names the authority's file.
pub fn client_config(trust: &Trust, setting: &str) -> Result<ClientConfig, Invalid> {
    let builder =
        ClientConfig::builder_with_provider(provider().into()).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| invalid!("cannot set up TLS: {error}"))?;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match trust {
        Trust::Anyone => {
            return Ok(builder
                .dangerous()
                .with_custom_certificate_verifier(Expected::with(Rule::Any))
                .with_no_client_auth());
        }
        Trust::System => rustls_native_certs::load_native_certs().certs,
        Trust::Authority(path) | Trust::AuthorityAlone(path) => super::tls::certificates(path, setting)?,
    });
    if matches!(trust, Trust::AuthorityAlone(_)) {
        let verifier = Expected::with(Rule::IssuedBy(roots));
        return Ok(builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth());
    }
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

/// Accepts whoever has the key of a suitable certificate, whatever its names.
#[derive(Debug)]
pub struct Expected {
    rule: Rule,
    algorithms: WebPkiSupportedAlgorithms,
}

#[derive(Debug)]
enum Rule {
    Any,
    Exactly(Vec<u8>),
    IssuedBy(RootCertStore),
}

impl Expected {
    /// Accepts only `certificate`.
    pub fn new(certificate: Vec<u8>) -> Arc<Self> {
        Self::with(Rule::Exactly(certificate))
    }

    fn with(rule: Rule) -> Arc<Self> {
        Arc::new(Self { rule, algorithms: provider().signature_verification_algorithms })
    }
}

impl ServerCertVerifier for Expected {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer,
        intermediates: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match &self.rule {
            Rule::Exactly(expected) if expected != shown.as_ref() => {
                return Err(CertificateError::ApplicationVerificationFailure.into());
            }
            Rule::IssuedBy(roots) => {
                let parsed = ParsedCertificate::try_from(shown)?;
                verify_server_cert_signed_by_trust_anchor(
                    &parsed,
                    roots,
                    intermediates,
                    now,
                    self.algorithms.all,
                )?;
            }
            Rule::Any | Rule::Exactly(_) => {}
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, shown, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, shown, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
