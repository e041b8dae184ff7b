//! Verifies a server's certificate by a rule that the caller supplies, and reads PEM files. The handshake's signatures
//! are verified in the usual way.

use std::{fmt::Debug, path::Path, sync::Arc};

use headroom_proto::{Invalid, invalid};
use tokio_rustls::rustls::{
    self, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};

/// Returns the provider of cryptography that all of Headroom uses, which is ring.
pub fn provider() -> CryptoProvider {
    #[allow(deprecated, reason = "one provider is enough")]
    crypto::ring::default_provider()
}

/// The certificate chain that a server has presented.
pub struct Chain<'a> {
    /// The server's own, end-entity certificate.
    pub own: &'a CertificateDer<'a>,
    /// The other certificates that the server sent.
    pub others: &'a [CertificateDer<'a>],
    name: &'a ServerName<'a>,
    now: UnixTime,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Chain<'_> {
    /// Fails unless the chain is valid now, and leads to one of `roots`.
    pub fn check_signed_by(&self, roots: &RootCertStore) -> Result<(), rustls::Error> {
        let own = ParsedCertificate::try_from(self.own)?;
        verify_server_cert_signed_by_trust_anchor(&own, roots, self.others, self.now, self.algorithms.all)
    }

    /// Fails unless the server's certificate is for the name that the client asked for.
    pub fn check_name(&self) -> Result<(), rustls::Error> {
        verify_server_name(&ParsedCertificate::try_from(self.own)?, self.name)
    }
}

/// A rule for which certificates a client accepts. Each kind of client supplies only this, and shares the rest of
/// [`Verifier`].
pub trait Rule: Debug + Send + Sync {
    /// Fails unless the client should trust the server that presented `chain`.
    fn check(&self, chain: &Chain) -> Result<(), rustls::Error>;
}

/// A rustls verifier of server certificates that applies a [`Rule`].
#[derive(Debug)]
pub struct Verifier<R> {
    /// The rule that decides which chains are accepted.
    pub rule: R,
    algorithms: WebPkiSupportedAlgorithms,
}

impl<R: Rule> Verifier<R> {
    /// Makes a verifier that applies `rule`, in the `Arc` that rustls takes.
    pub fn new(rule: R) -> Arc<Self> {
        Arc::new(Self { rule, algorithms: provider().signature_verification_algorithms })
    }
}

impl<R: Rule> ServerCertVerifier for Verifier<R> {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        others: &[CertificateDer],
        name: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let chain = Chain { own, others, name, now, algorithms: self.algorithms };
        self.rule.check(&chain).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Reads the certificates in the PEM file at `path`, which the option `flag` named. This call blocks.
pub fn certificates(path: &Path, flag: &str) -> Result<Vec<CertificateDer<'static>>, Invalid> {
    let all = CertificateDer::pem_slice_iter(&read_pem(path, flag)?).collect::<Result<Vec<_>, _>>();
    all.ok()
        .filter(|all| !all.is_empty())
        .ok_or_else(|| invalid!("{flag} {} holds no certificate. It must be PEM", path.display()))
}

/// Reads the PEM file at `path` without its byte order mark. This call blocks.
pub fn read_pem(path: &Path, flag: &str) -> Result<Vec<u8>, Invalid> {
    let bytes =
        std::fs::read(path).map_err(|error| invalid!("cannot read {flag} {}: {error}", path.display()))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into())
}
