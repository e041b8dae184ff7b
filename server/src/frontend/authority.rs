//! The certificate authority that a farm makes for itself when it is given no certificate.
//!
//! A server cannot know all the names by which it is reached, so it issues a certificate for the name that each
//! client asks for. Clients trust the authority for this farm alone, by the pin in their tokens.

use std::{net::IpAddr, num::NonZeroUsize, sync::Arc};

use headroom_client::pin;
use headroom_proto::{Invalid, invalid};
use lru::LruCache;
use parking_lot::Mutex;
use prost::Message;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use tokio_rustls::rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};

use super::tls_settings;
use crate::cluster::PEER_NAME;

const MAX_ISSUED: NonZeroUsize = NonZeroUsize::new(256).unwrap();

/// The authority as the store keeps it.
#[derive(Message)]
struct Stored {
    #[prost(bytes, tag = "1")]
    key: Vec<u8>,
    #[prost(bytes, tag = "2")]
    certificate: Vec<u8>,
    #[prost(string, tag = "3")]
    name: String,
}

/// Issues the server's certificates.
pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: Vec<u8>,
    /// A client that asks for no name gets a certificate for these, and for the address that it reached.
    hosts: Vec<String>,
    issued: Mutex<LruCache<String, Arc<ServerConfig>>>,
    /// The farm's other servers get these settings and this certificate. It is made once, since they accept no other.
    for_peers: (Arc<ServerConfig>, Vec<u8>),
}

fn failed(error: impl std::fmt::Display) -> Invalid {
    invalid!("cannot make a certificate: {error}")
}

fn parameters(name: &str) -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    parameters
}

impl Authority {
    /// Makes a new authority, in the form that [`Self::load`] reads.
    pub fn generate() -> Result<Vec<u8>, Invalid> {
        let name = format!("{} {:.8}", pin::AUTHORITY_NAME, uuid::Uuid::new_v4().to_string());
        let key = KeyPair::generate().map_err(failed)?;
        let certificate = parameters(&name).self_signed(&key).map_err(failed)?.der().to_vec();
        Ok(Stored { key: key.serialize_der(), certificate, name }.encode_to_vec())
    }

    pub fn load(stored: &[u8], mut hosts: Vec<String>) -> Result<Self, Invalid> {
        let Stored { key, certificate, name } = Stored::decode(stored).map_err(failed)?;
        let issuer = Issuer::new(parameters(&name), KeyPair::try_from(key).map_err(failed)?);
        hosts.extend(["127.0.0.1", "::1"].map(String::from));
        hosts.retain(|host| !host.is_empty() && host.is_ascii());
        let for_peers = issue(&issuer, &certificate, vec![PEER_NAME.into()])?;
        Ok(Self { issuer, certificate, hosts, issued: Mutex::new(LruCache::new(MAX_ISSUED)), for_peers })
    }

    pub fn pin(&self) -> String {
        pin::pin_of(&self.certificate)
    }

    pub fn peer_certificate(&self) -> &[u8] {
        &self.for_peers.1
    }

    /// Returns the settings for a client that asked for `name`, and reached the server at `address`.
    pub fn settings_for(&self, name: Option<&str>, address: IpAddr) -> Result<Arc<ServerConfig>, Invalid> {
        if name == Some(PEER_NAME) {
            return Ok(self.for_peers.0.clone());
        }
        let wanted = name.map_or_else(|| address.to_canonical().to_string(), String::from);
        let names = self.hosts.iter().filter(|_| name.is_none()).chain([&wanted]).cloned().collect();
        let make = || issue(&self.issuer, &self.certificate, names).map(|(settings, _)| settings);
        self.issued.lock().try_get_or_insert(wanted, make).cloned()
    }
}

/// Issues a certificate for `names`. Returns the settings that use it, and the certificate.
fn issue(
    issuer: &Issuer<KeyPair>,
    authority: &[u8],
    names: Vec<String>,
) -> Result<(Arc<ServerConfig>, Vec<u8>), Invalid> {
    let (mut parameters, key) =
        (CertificateParams::new(names).map_err(failed)?, KeyPair::generate().map_err(failed)?);
    parameters.distinguished_name.push(DnType::CommonName, "Headroom server");
    parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    parameters.use_authority_key_identifier_extension = true;
    let own = parameters.signed_by(&key, issuer).map_err(failed)?.der().to_vec();
    let chain = vec![own.clone().into(), authority.to_vec().into()];
    let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
    let settings =
        tls_settings::builder()?.with_no_client_auth().with_single_cert(chain, key).map_err(failed)?;
    Ok((tls_settings::with_http(settings), own))
}
