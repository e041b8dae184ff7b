//! Decides which certificates the store accepts from PostgreSQL.

use std::path::PathBuf;

use headroom_proto::{Invalid, invalid};
use headroom_support::tls::{Chain, Rule, Verifier, provider};
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore};

/// The certificates that are accepted, as `sslmode` and `sslrootcert` choose them.
#[derive(Debug, Clone)]
pub enum Trust {
    /// Any certificate is accepted. This is libpq's default: it encrypts, and checks nothing.
    Anyone,
    /// The certificate must come from one of the system's authorities, and name the host.
    System,
    /// The certificate must come from an authority in this file, and name the host.
    Authority(PathBuf),
    /// The certificate must come from an authority in this file, and may name any host.
    AuthorityAlone(PathBuf),
}

/// Builds the TLS settings for `trust`. This blocks. `setting` is the name of the setting that gave the authority's
/// file, for use in errors.
pub fn client_config(trust: &Trust, setting: &str) -> Result<ClientConfig, Invalid> {
    let builder =
        ClientConfig::builder_with_provider(provider().into()).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| invalid!("cannot set up TLS: {error}"))?;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match trust {
        Trust::Anyone => {
            return Ok(builder
                .dangerous()
                .with_custom_certificate_verifier(Verifier::new(IssuerRule::Any))
                .with_no_client_auth());
        }
        Trust::System => rustls_native_certs::load_native_certs().certs,
        Trust::Authority(path) | Trust::AuthorityAlone(path) => {
            headroom_support::tls::certificates(path, setting)?
        }
    });
    if matches!(trust, Trust::AuthorityAlone(_)) {
        let verifier = Verifier::new(IssuerRule::IssuedBy(roots));
        return Ok(builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth());
    }
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

/// A rule that accepts whoever has the key of a suitable certificate, whatever its names.
#[derive(Debug)]
pub enum IssuerRule {
    Any,
    IssuedBy(RootCertStore),
}

impl Rule for IssuerRule {
    fn check(&self, chain: &Chain) -> Result<(), rustls::Error> {
        match self {
            Self::IssuedBy(roots) => chain.check_signed_by(roots),
            Self::Any => Ok(()),
        }
    }
}
