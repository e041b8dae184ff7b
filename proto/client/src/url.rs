//! Parses and prints a server's address.

use std::{fmt, net::SocketAddr, str::FromStr};

use headroom_proto::{Invalid, invalid, quoted};
use headroom_support::process;
use tonic::transport::Uri;

/// The port of a server whose address gives none.
pub const DEFAULT_PORT: u16 = 8980;

/// A server's address: `grpc://HOST:PORT`, or `grpcs://` for TLS. The scheme and the port may be left out.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServerUrl {
    /// This says whether the scheme asks for TLS, or `None` if the scheme was left out.
    tls: Option<bool>,
    host: String,
    port: u16,
}

impl Default for ServerUrl {
    fn default() -> Self {
        Self { tls: None, host: "127.0.0.1".into(), port: DEFAULT_PORT }
    }
}

impl ServerUrl {
    /// Returns the URL of a server that listens on `address`.
    pub fn new(address: SocketAddr, tls: bool) -> Self {
        let host = if address.is_ipv6() { format!("[{}]", address.ip()) } else { address.ip().to_string() };
        Self { tls: Some(tls), host, port: address.port() }
    }

    /// Returns the host's name or IP address. An IPv6 address is in brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// Returns the TCP port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Returns the URL with the scheme `http` or `https`, for browsers and HTTP libraries.
    pub fn for_http(&self) -> String {
        self.to_string().replacen("grpc", "http", 1)
    }

    /// Returns true if the host is `localhost` or a loopback address.
    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.ip().is_some_and(|ip| ip.is_loopback())
    }

    /// Returns true if the scheme is `grpcs`.
    pub fn uses_tls(&self) -> bool {
        self.tls == Some(true)
    }

    /// Returns the URL with the scheme `grpcs`.
    #[must_use]
    pub fn with_tls(self) -> Self {
        Self { tls: Some(true), ..self }
    }

    /// Gives a URL that has no scheme `grpcs` if `tls` is true, and otherwise `grpc`.
    #[must_use]
    pub fn with_default_scheme(self, tls: bool) -> Self {
        Self { tls: self.tls.or(Some(tls)), ..self }
    }

    /// Returns true if data that is sent to this address stays on this host.
    pub fn is_local(&self) -> bool {
        self.is_loopback() || self.ip().is_some_and(|ip| ip.is_unspecified())
    }

    /// Returns true if TLS clients send this host as the server name (SNI). Java sends no name that lacks a dot.
    pub fn is_domain_name(&self) -> bool {
        self.ip().is_none() && self.host.contains('.')
    }

    /// Returns the URL that other hosts should use: a wildcard address such as `0.0.0.0` becomes this host's name.
    #[must_use]
    pub fn with_public_host(mut self) -> Self {
        if self.ip().is_some_and(|ip| ip.is_unspecified()) {
            self.host = process::host_name().to_lowercase();
        }
        self
    }

    /// Returns the URL with another host, and with another port if one is given.
    #[must_use]
    pub fn with_host(self, host: &str, port: Option<u16>) -> Self {
        Self { host: host.into(), port: port.unwrap_or(self.port), ..self }
    }

    fn ip(&self) -> Option<std::net::IpAddr> {
        self.host.trim_matches(['[', ']']).parse().ok()
    }
}

impl FromStr for ServerUrl {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let error = || {
            invalid!(
                "{} is not a server's address; write grpc://HOST:PORT, or grpcs:// for TLS",
                quoted(text)
            )
        };
        let lower = text.trim().to_ascii_lowercase();
        let (tls, authority) = match lower.split_once("://") {
            None => (None, lower.as_str()),
            Some(("grpc" | "http", rest)) => (Some(false), rest),
            Some(("grpcs" | "https", rest)) => (Some(true), rest),
            Some(_) => return Err(error()),
        };
        let authority = authority.trim_end_matches('/');
        let uri: Uri = format!("http://{authority}").parse().map_err(|_| error())?;
        let host = uri.host().filter(|host| !host.is_empty()).ok_or_else(error)?;
        let port = match authority.strip_prefix(host).ok_or_else(error)? {
            "" => DEFAULT_PORT,
            rest => rest.strip_prefix(':').and_then(|port| port.parse().ok()).ok_or_else(error)?,
        };
        Ok(Self { tls, host: host.to_owned(), port })
    }
}

impl fmt::Display for ServerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "grpc{}://{}:{}", if self.uses_tls() { "s" } else { "" }, self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_addresses_as_people_type_them() {
        for (text, expected) in [
            ("grpc://farm:1", Some("grpc://farm:1")),
            (" GRPCS://Farm:443/ ", Some("grpcs://farm:443")),
            ("farm", Some("grpc://farm:8980")),
            ("http://[::1]:7", Some("grpc://[::1]:7")),
            ("ftp://farm", None),
            ("grpc://", None),
            ("farm:99999", None),
            ("farm:1/path", None),
            ("user@farm:1", None),
        ] {
            let url = text.parse::<ServerUrl>().ok().map(|url| url.to_string());
            assert_eq!(url.as_deref(), expected, "{text}");
        }
    }
}
