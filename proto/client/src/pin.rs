//! Lets a client trust a farm that made its own certificate authority (CA). Each of such a farm's tokens ends in a
//! pin, which is a hash of that CA's certificate.

use std::sync::OnceLock;

use headroom_proto::DigestFunction;
use headroom_support::tls::{Chain, Rule};
use tokio_rustls::rustls::{self, CertificateError, RootCertStore};

/// The prefix of the name of every CA that a farm makes.
pub const AUTHORITY_NAME: &str = "Headroom farm";
/// The number of hex digits that a pin takes from the SHA-256 of the CA's certificate.
const PIN_DIGITS: usize = 32;

/// Returns the pin of the CA whose DER certificate is `authority`.
pub fn pin_of(authority: &[u8]) -> String {
    DigestFunction::Sha256.digest(authority).short(PIN_DIGITS)
}

/// Splits `headroom_ID_SECRET_PIN` into the token without its pin, and the pin if it has one.
pub fn split(token: &str) -> (&str, Option<&str>) {
    match token.rsplit_once('_') {
        Some((bare_token, pin)) if pin.len() == PIN_DIGITS && bare_token.matches('_').count() == 2 => {
            (bare_token, Some(pin))
        }
        _ => (token, None),
    }
}

/// The farm-made CA that a client accepts, if any.
#[derive(Debug, Clone)]
pub enum Expected {
    /// The client accepts the CA that has this pin.
    Pinned(String),
    /// The client accepts the CA that has this pin, and none of the system's CAs.
    OnlyPinned(String),
    /// The client accepts any farm's CA, because it sends no secret, or because it talks to its own host.
    Any,
    /// The client accepts only the system's CAs.
    None,
}

/// A rule that accepts a certificate from the expected farm CA under any name, or a certificate from the system's CAs
/// that names the server.
#[derive(Debug)]
pub struct FarmRule {
    expected: Expected,
    system_roots: RootCertStore,
    /// The DER certificate of the farm's own CA, once a server has presented a chain that it signed.
    pub found: OnceLock<Vec<u8>>,
}

impl FarmRule {
    /// Makes the rule. This call blocks while it reads the system's CAs.
    pub fn new(expected: Expected) -> Self {
        let mut system_roots = RootCertStore::empty();
        if !matches!(expected, Expected::OnlyPinned(_)) {
            system_roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        }
        Self { expected, system_roots, found: OnceLock::new() }
    }

    fn is_expected(&self, authority: &[u8]) -> bool {
        match &self.expected {
            Expected::Pinned(pin) | Expected::OnlyPinned(pin) => pin_of(authority).eq_ignore_ascii_case(pin),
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
