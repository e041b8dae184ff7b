//! Loads the server's certificate, and reads the certificates of its clients.

use std::{io, path::PathBuf, sync::Arc};

use headroom_proto::{Invalid, invalid};
use headroom_support::{
    Reloadable,
    tls::{certificates, provider, read_pem},
};
use tokio::net::TcpStream;
use tokio_rustls::{
    LazyConfigAcceptor,
    rustls::{
        self, RootCertStore, ServerConfig,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
        server::{Acceptor, WebPkiClientVerifier},
    },
    server::TlsStream,
};

use super::{
    authority::Authority,
    tls_settings::{builder, with_http},
};
use crate::cluster::PEER_NAME;

/// Where the server's certificate comes from.
pub enum Tls {
    /// The operator gave the certificate.
    Given {
        /// The certificate with which the server started. The other servers of the farm expect exactly that one.
        first: Arc<GivenCertificate>,
        latest: Reloadable<GivenCertificate>,
    },
    /// The farm's own authority issues the certificates.
    Own(Box<Authority>),
}

/// A certificate from the operator, and the settings that were made from it.
pub struct GivenCertificate {
    der: Vec<u8>,
    settings: Arc<ServerConfig>,
}

impl Tls {
    /// Reads and checks the operator's files. This blocks.
    pub fn given(files: &TlsConfig) -> Result<Self, Invalid> {
        let latest = Reloadable::from(files.load()?);
        Ok(Self::Given { first: latest.get(), latest })
    }

    /// Reads the operator's files again, and uses them for new connections. This blocks.
    pub fn reload(&self, files: &TlsConfig) -> Result<(), Invalid> {
        if let Self::Given { latest, .. } = self {
            let (old, new) = (latest.get(), Arc::new(files.load()?));
            latest.set(new.clone());
            if old.der != new.der {
                tracing::info!("the server has loaded a new certificate from {}", files.cert.display());
            }
        }
        Ok(())
    }

    pub async fn accept(&self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let address = stream.local_addr()?.ip();
        let hello = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let settings = match self {
            Self::Given { first, .. } if hello.client_hello().server_name() == Some(PEER_NAME) => {
                first.settings.clone()
            }
            Self::Given { latest, .. } => latest.get().settings.clone(),
            Self::Own(authority) => authority
                .settings_for(hello.client_hello().server_name(), address)
                .map_err(io::Error::other)?,
        };
        hello.into_stream(settings).await
    }

    /// Returns the certificate that the farm's other servers are shown.
    pub fn peer_certificate(&self) -> &[u8] {
        match self {
            Self::Given { first, .. } => &first.der,
            Self::Own(authority) => authority.peer_certificate(),
        }
    }
}

/// The files that the operator has given for TLS.
#[derive(Debug, Clone)]
pub struct TlsConfig {
    pub cert: PathBuf,
    pub key: PathBuf,
    pub client_ca: Option<PathBuf>,
}

impl TlsConfig {
    fn load(&self) -> Result<GivenCertificate, Invalid> {
        let (builder, provider) = (builder()?, Arc::new(provider()));
        let builder = if let Some(path) = &self.client_ca {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates(path, "--client-ca")?);
            // The handshake accepts a client with no certificate, so that the server can tell that client why it is
            // refused. Health checks need no certificate.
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
        let secret = PrivateKeyDer::from_pem_slice(&read_pem(&self.key, "--tls-key")?).map_err(|_| {
            invalid!("--tls-key {key} holds no private key. It must be PEM, with no passphrase")
        })?;
        let settings = builder.with_single_cert(chain, secret).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => {
                invalid!("--tls-key {key} is not the key of the first certificate in {cert}")
            }
            error => invalid!("cannot use --tls-cert {cert} with --tls-key {key}: {error}"),
        })?;
        Ok(GivenCertificate { der: own, settings: with_http(settings) })
    }
}

/// Returns the common name in `certificate`, or an empty text if it has none.
pub fn common_name(certificate: &CertificateDer) -> String {
    let parsed = x509_parser::parse_x509_certificate(certificate).ok();
    let name =
        parsed.as_ref().and_then(|(_, parsed)| parsed.subject().iter_common_name().last()?.as_str().ok());
    name.unwrap_or_default().into()
}
