//! Trusting a farm that made its own certificate authority. Each of its tokens ends in that authority's pin.

use std::sync::{Arc, OnceLock};

use tokio_rustls::rustls::{
    self, CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

use crate::DigestFunction;

/// The name of every authority that a farm makes begins with this.
pub const AUTHORITY_NAME: &str = "Headroom farm";
/// A pin is this many hexadecimal digits of the SHA-256 of the authority's certificate.
const PIN_DIGITS: usize = 32;

pub fn pin_of(authority: &[u8]) -> String {
    DigestFunction::Sha256.digest(authority).short(PIN_DIGITS)
}

/// Splits `headroom_ID_SECRET_PIN` into the token proper and its pin, if it has one.
pub fn split(token: &str) -> (&str, Option<&str>) {
    match token.rsplit_once('_') {
        Some((proper, pin)) if pin.len() == PIN_DIGITS && proper.matches('_').count() == 2 => {
            (proper, Some(pin))
        }
        _ => (token, None),
    }
}

/// One library of cryptography serves all of Headroom.
pub fn provider() -> CryptoProvider {
    #[allow(deprecated, reason = "the other provider needs a C toolchain that old hosts lack")]
    crypto::ring::default_provider()
}

/// Which farm's own authority a client accepts.
#[derive(Debug)]
pub enum Expected {
    Pinned(String),
    /// The client talks to its own host, where plain text would do as well.
    Any,
    None,
}

/// Accepts a certificate from the expected authority under any name, or one from the system's authorities that
/// names the server.
#[derive(Debug)]
pub struct Verifier {
    expected: Expected,
    system: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
    /// The farm's own authority, once a server has proved to have it.
    pub found: OnceLock<Vec<u8>>,
}

impl Verifier {
    /// This blocks, to read the system's authorities.
    pub fn new(expected: Expected) -> Arc<Self> {
        let mut system = RootCertStore::empty();
        system.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let algorithms = provider().signature_verification_algorithms;
        Arc::new(Self { expected, system, algorithms, found: OnceLock::new() })
    }

    fn expects(&self, authority: &[u8]) -> bool {
        match &self.expected {
            Expected::Pinned(pin) => pin_of(authority).eq_ignore_ascii_case(pin),
            Expected::Any => {
                authority.windows(AUTHORITY_NAME.len()).any(|part| part == AUTHORITY_NAME.as_bytes())
            }
            Expected::None => false,
        }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer,
        others: &[CertificateDer],
        name: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let parsed = ParsedCertificate::try_from(shown)?;
        let signed_by = |roots| {
            verify_server_cert_signed_by_trust_anchor(&parsed, roots, others, now, self.algorithms.all)
        };
        if let Some(authority) = others.iter().find(|other| self.expects(other)) {
            let mut roots = RootCertStore::empty();
            roots.add(authority.clone())?;
            signed_by(&roots)?;
            _ = self.found.set(authority.to_vec());
        } else if self.system.is_empty() {
            return Err(CertificateError::UnknownIssuer.into());
        } else {
            signed_by(&self.system)?;
            verify_server_name(&parsed, name)?;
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
