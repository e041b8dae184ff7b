//! Checks a server's certificate by a rule of Headroom's own, and its handshake in the usual way.

use std::{fmt::Debug, sync::Arc};

use tokio_rustls::rustls::{
    self, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

/// One library of cryptography serves all of Headroom.
pub fn provider() -> CryptoProvider {
    #[allow(deprecated, reason = "one provider is enough")]
    crypto::ring::default_provider()
}

/// The certificates that a server has shown.
pub struct Chain<'a> {
    pub own: &'a CertificateDer<'a>,
    pub others: &'a [CertificateDer<'a>],
    name: &'a ServerName<'a>,
    now: UnixTime,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Chain<'_> {
    pub fn check_signed_by(&self, roots: &RootCertStore) -> Result<(), rustls::Error> {
        let own = ParsedCertificate::try_from(self.own)?;
        verify_server_cert_signed_by_trust_anchor(&own, roots, self.others, self.now, self.algorithms.all)
    }

    /// Fails unless the certificate is for the name that the client asked for.
    pub fn check_name(&self) -> Result<(), rustls::Error> {
        verify_server_name(&ParsedCertificate::try_from(self.own)?, self.name)
    }
}

/// Says which certificates a client accepts.
pub trait Rule: Debug + Send + Sync {
    fn check(&self, chain: &Chain) -> Result<(), rustls::Error>;
}

#[derive(Debug)]
pub struct Verifier<R> {
    pub rule: R,
    algorithms: WebPkiSupportedAlgorithms,
}

impl<R: Rule> Verifier<R> {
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
