//! Parses the address to listen on as people type it, and binds the port.

use std::{fmt, io, net::SocketAddr, str::FromStr};

use headroom_client::connect::DEFAULT_PORT;
use headroom_proto::{Invalid, invalid, quoted};
use tokio::net::{TcpListener, TcpSocket};

/// An address that was typed as `HOST:PORT`, or as either of those alone.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ListenAddress {
    host: String,
    port: u16,
}

impl Default for ListenAddress {
    fn default() -> Self {
        Self { host: "127.0.0.1".into(), port: DEFAULT_PORT }
    }
}

impl ListenAddress {
    pub fn host(&self) -> &str {
        &self.host
    }
}

impl FromStr for ListenAddress {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let error =
            || invalid!("{} is not an address to listen on; write one like 127.0.0.1:8980", quoted(text));
        let lower = text.trim().to_ascii_lowercase();
        let address = lower.trim_start_matches("grpc://").trim_start_matches("http://").trim_end_matches('/');
        let (host, port) = match address.rsplit_once(':') {
            _ if address.bytes().all(|byte| byte.is_ascii_digit()) => ("127.0.0.1", Some(address)),
            _ if address.ends_with(']') || address.parse::<std::net::Ipv6Addr>().is_ok() => (address, None),
            // As in Go programs, no host means every interface.
            Some(("" | "*", port)) => ("0.0.0.0", Some(port)),
            Some((host, port)) => (host, Some(port)),
            None => (address, None),
        };
        let host = host.trim_matches(['[', ']']);
        if host.is_empty() || !host.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:%".contains(c)) {
            return Err(error());
        }
        Ok(Self { host: host.into(), port: port.map_or(Ok(DEFAULT_PORT), str::parse).map_err(|_| error())? })
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// A port that is bound, but still refuses connections.
pub struct Port {
    socket: TcpSocket,
    address: ListenAddress,
    pub is_loopback: bool,
}

impl Port {
    /// Binds the port. Fails if other hosts could reach it, unless `beyond_loopback` allows that.
    pub async fn bind(address: ListenAddress, beyond_loopback: bool) -> Result<Self, Invalid> {
        let found = tokio::net::lookup_host((address.host.as_str(), address.port)).await;
        // Clients that are given "localhost" mostly try IPv4 first.
        let resolved = (found.map_err(|error| failure(&address, &error))?.min_by_key(SocketAddr::is_ipv6))
            .ok_or_else(|| invalid!("{} has no address. Choose another with --listen", address.host))?;
        let is_loopback = resolved.ip().to_canonical().is_loopback();
        if !is_loopback && !beyond_loopback {
            return Err(invalid!(
                "listening on {address} would let anyone who can reach it run programs on the workers and write to the cache. \
                 Listen on 127.0.0.1, pass --auth to require tokens, or pass --allow-unauthenticated if you trust the network"
            ));
        }
        let bind = || {
            let socket = if resolved.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(resolved).map(|()| socket)
        };
        Ok(Self { socket: bind().map_err(|error| failure(&address, &error))?, address, is_loopback })
    }

    /// Begins to accept connections. Returns the socket and its address.
    pub fn listen(self) -> Result<(TcpListener, SocketAddr), Invalid> {
        (self.socket.listen(4096).and_then(|listener| listener.local_addr().map(|bound| (listener, bound))))
            .map_err(|error| failure(&self.address, &error))
    }
}

fn failure(address: &ListenAddress, error: &io::Error) -> Invalid {
    match error.kind() {
        io::ErrorKind::AddrInUse => {
            invalid!(
                "{address} is already in use. Stop the program that listens there, or choose another port with --listen"
            )
        }
        _ => invalid!("cannot listen on {address}: {error}. Choose another address with --listen"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_addresses_as_people_type_them() {
        let check = |text: &str, expected: Option<&str>| {
            assert_eq!(
                text.parse::<ListenAddress>().ok().map(|address| address.to_string()).as_deref(),
                expected,
                "{text}"
            );
        };
        check(" LocalHost:99 ", Some("localhost:99"));
        check("9000", Some("127.0.0.1:9000"));
        check(":9000", Some("0.0.0.0:9000"));
        check("0.0.0.0", Some("0.0.0.0:8980"));
        check("grpc://[::1]:1/", Some("[::1]:1"));
        check("::1", Some("[::1]:8980"));
        for bad in ["", "host:", "host:99999", "a b:1", "grpcs://host:1", "99999"] {
            check(bad, None);
        }
    }
}
