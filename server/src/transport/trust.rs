//! Whom the server trusts when it is the client: of PostgreSQL, or of another server.

use std::{path::PathBuf, sync::Arc};

use headroom_proto::{Invalid, invalid};
use tokio_rustls::rustls::{
    self, CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime},
};

#[derive(Debug, Clone)]
pub enum Trust {
    /// What libpq does by default: it encrypts, and checks nothing.
    Anyone,
    System,
    Authority(PathBuf),
}

/// The workers and commands use ring too, and one library is enough.
pub fn provider() -> CryptoProvider {
    #[allow(deprecated, reason = "see above")]
    crypto::ring::default_provider()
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
                .with_custom_certificate_verifier(Expected::new(None))
                .with_no_client_auth());
        }
        Trust::System => rustls_native_certs::load_native_certs().certs,
        Trust::Authority(path) => super::tls::certificates(path, setting)?,
    });
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

/// Accepts whoever has the key of one certificate, whatever its names, or else of any.
#[derive(Debug)]
pub struct Expected {
    certificate: Option<Vec<u8>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Expected {
    pub fn new(certificate: Option<Vec<u8>>) -> Arc<Self> {
        Arc::new(Self { certificate, algorithms: provider().signature_verification_algorithms })
    }
}

impl ServerCertVerifier for Expected {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.certificate.as_ref().is_none_or(|expected| expected == shown.as_ref()) {
            Ok(ServerCertVerified::assertion())
        } else {
            Err(CertificateError::ApplicationVerificationFailure.into())
        }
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
