//! The server's certificate, and those of its clients.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use headroom_proto::{Invalid, invalid};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        self, RootCertStore, ServerConfig,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
        server::WebPkiClientVerifier,
    },
};

#[derive(Debug, Clone)]
pub struct TlsConfig {
    pub cert: PathBuf,
    pub key: PathBuf,
    pub client_ca: Option<PathBuf>,
}

impl TlsConfig {
    /// Gives the server's own certificate too. This blocks.
    pub fn acceptor(&self) -> Result<(TlsAcceptor, Vec<u8>), Invalid> {
        let provider = Arc::new(super::provider());
        let builder = (ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions())
        .map_err(|error| invalid!("cannot set up TLS: {error}"))?;
        let builder = if let Some(path) = &self.client_ca {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates(path, "--client-ca")?);
            // A client with none gets as far as being told so, and health checks need none.
            let verifier =
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider).allow_unauthenticated();
            let verifier = verifier
                .build()
                .map_err(|error| invalid!("cannot use --client-ca {}: {error}", path.display()))?;
            builder.with_client_cert_verifier(verifier)
        } else {
            builder.with_no_client_auth()
        };
        let (cert, key) = (self.cert.display(), self.key.display());
        let chain = certificates(&self.cert, "--tls-cert")?;
        let own = chain.first().map(|own| own.to_vec()).unwrap_or_default();
        let secret = PrivateKeyDer::from_pem_slice(&read(&self.key, "--tls-key")?).map_err(|_| {
            invalid!("--tls-key {key} holds no private key. It must be PEM, with no passphrase")
        })?;
        let mut config = builder.with_single_cert(chain, secret).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => {
                invalid!("--tls-key {key} is not the key of the first certificate in {cert}")
            }
            error => invalid!("cannot use --tls-cert {cert} with --tls-key {key}: {error}"),
        })?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok((Arc::new(config).into(), own))
    }
}

/// Empty if it has none.
pub fn common_name(certificate: &CertificateDer) -> String {
    let parsed = x509_parser::parse_x509_certificate(certificate).ok();
    let name =
        parsed.as_ref().and_then(|(_, parsed)| parsed.subject().iter_common_name().last()?.as_str().ok());
    name.unwrap_or_default().into()
}

pub fn certificates(path: &Path, flag: &str) -> Result<Vec<CertificateDer<'static>>, Invalid> {
    let all = CertificateDer::pem_slice_iter(&read(path, flag)?).collect::<Result<Vec<_>, _>>();
    all.ok()
        .filter(|all| !all.is_empty())
        .ok_or_else(|| invalid!("{flag} {} holds no certificate. It must be PEM", path.display()))
}

fn read(path: &Path, flag: &str) -> Result<Vec<u8>, Invalid> {
    let bytes =
        std::fs::read(path).map_err(|error| invalid!("cannot read {flag} {}: {error}", path.display()))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into())
}
