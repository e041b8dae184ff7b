//! What the server knows of the other end of a connection.

use std::net::SocketAddr;

use axum::http::HeaderMap;
use headroom_support::blocking;
use tokio::sync::OnceCell;

use super::socket_owner;

/// The other end of one connection.
pub struct Peer {
    address: SocketAddr,
    own_address: SocketAddr,
    pub is_encrypted: bool,
    /// The common name in the peer's certificate, which the TLS handshake has verified.
    pub certificate: Option<String>,
    /// The user who owns the peer's socket. The kernel is asked at most once for each connection.
    unix_user: OnceCell<Option<u32>>,
}

impl Peer {
    pub fn new(address: SocketAddr, own_address: SocketAddr) -> Self {
        Self { address, own_address, is_encrypted: false, certificate: None, unix_user: OnceCell::new() }
    }

    pub fn ip(&self) -> std::net::IpAddr {
        self.address.ip().to_canonical()
    }

    /// Returns the server's port that the peer has connected to.
    pub fn own_port(&self) -> u16 {
        self.own_address.port()
    }

    pub fn is_on_loopback(&self) -> bool {
        self.ip().is_loopback()
    }

    /// Returns whether the Unix user who runs this server sent the request that has `headers`. A request that came
    /// through a proxy does not count, even if that user runs the proxy.
    pub(super) async fn is_owner(&self, headers: &HeaderMap) -> bool {
        let (peer, own) = (self.address, self.own_address);
        let is_local = self.is_on_loopback() || peer.ip() == own.ip();
        let is_proxied =
            ["forwarded", "x-forwarded-for", "x-real-ip"].iter().any(|name| headers.contains_key(*name));
        let find_user = async || blocking(move || socket_owner::find(peer, own)).await.ok()?;
        is_local
            && !is_proxied
            && *self.unix_user.get_or_init(find_user).await == Some(rustix::process::geteuid().as_raw())
    }
}
