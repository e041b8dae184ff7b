//! Trusting a farm that made its own certificate authority. Each of its tokens ends in that authority's pin.

use std::sync::OnceLock;

use headroom_proto::DigestFunction;
use headroom_support::tls::{Chain, Rule};
use tokio_rustls::rustls::{self, CertificateError, RootCertStore};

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
        Some((bare_token, pin)) if pin.len() == PIN_DIGITS && bare_token.matches('_').count() == 2 => {
            (bare_token, Some(pin))
        }
        _ => (token, None),
    }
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
pub struct FarmRule {
    expected: Expected,
    system_roots: RootCertStore,
    /// The farm's own authority, once a server has proved to have it.
    pub found: OnceLock<Vec<u8>>,
}

impl FarmRule {
    /// This blocks, to read the system's authorities.
    pub fn new(expected: Expected) -> Self {
        let mut system_roots = RootCertStore::empty();
        system_roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        Self { expected, system_roots, found: OnceLock::new() }
    }

    fn is_expected(&self, authority: &[u8]) -> bool {
        match &self.expected {
            Expected::Pinned(pin) => pin_of(authority).eq_ignore_ascii_case(pin),
            Expected::Any => {
                authority.windows(AUTHORITY_NAME.len()).any(|part| part == AUTHORITY_NAME.as_bytes())
            }
            Expected::None => false,
        }
    }
}

impl Rule for FarmRule {
    fn check(&self, chain: &Chain) -> Result<(), rustls::Error> {
        let Some(authority) = chain.others.iter().find(|other| self.is_expected(other)) else {
            if self.system_roots.is_empty() {
                return Err(CertificateError::UnknownIssuer.into());
            }
            return chain.check_signed_by(&self.system_roots).and_then(|()| chain.check_name());
        };
        let mut roots = RootCertStore::empty();
        roots.add(authority.clone())?;
        chain.check_signed_by(&roots).map(|()| _ = self.found.set(authority.to_vec()))
    }
}
