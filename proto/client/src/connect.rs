//! Reaching a server: its address, TLS and a token.

use std::{fmt, net::SocketAddr, path::PathBuf, str::FromStr, sync::Arc, time::Duration};

use headroom_proto::{Invalid, invalid, quoted};
use headroom_support::{config_file, dirs, process, tls::Verifier};
use tonic::{
    Status,
    codegen::http::HeaderValue,
    transport::{Certificate, ClientTlsConfig, Endpoint, Identity, Uri},
};

pub use crate::connection::Connection;
use crate::pin::{self, Expected, FarmRule};

pub const DEFAULT_PORT: u16 = 8980;

/// `grpc://HOST:PORT`, or `grpcs://` for TLS. The scheme and the port may be left out.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServerUrl {
    /// `None` if the scheme was left out.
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
    pub fn new(address: SocketAddr, tls: bool) -> Self {
        let host = if address.is_ipv6() { format!("[{}]", address.ip()) } else { address.ip().to_string() };
        Self { tls: Some(tls), host, port: address.port() }
    }

    pub fn host(&self) -> &str {
        &self.host
    }

    /// With the scheme that browsers and HTTP libraries know it by.
    pub fn for_http(&self) -> String {
        self.to_string().replacen("grpc", "http", 1)
    }

    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.ip().is_some_and(|ip| ip.is_loopback())
    }

    pub fn uses_tls(&self) -> bool {
        self.tls == Some(true)
    }

    #[must_use]
    pub fn with_tls(self) -> Self {
        Self { tls: Some(true), ..self }
    }

    /// Gives an address that has no scheme the one for `tls`.
    #[must_use]
    pub fn with_default_scheme(self, tls: bool) -> Self {
        Self { tls: self.tls.or(Some(tls)), ..self }
    }

    /// Says whether what is sent to this address stays on this host.
    fn is_local(&self) -> bool {
        self.is_loopback() || self.ip().is_some_and(|ip| ip.is_unspecified())
    }

    /// Says whether TLS clients send this host in their greeting. Java sends no name that lacks a dot.
    pub fn is_domain_name(&self) -> bool {
        self.ip().is_none() && self.host.contains('.')
    }

    /// With this host's name in place of an address that stands for all of its own.
    #[must_use]
    pub fn for_others(mut self) -> Self {
        if self.ip().is_some_and(|ip| ip.is_unspecified()) {
            self.host = process::host_name().to_lowercase();
        }
        self
    }

    #[must_use]
    pub fn moved_to(self, host: &str, port: Option<u16>) -> Self {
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

/// The flags with which workers and client commands find a server.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct ConnectArgs {
    /// The server's address: grpc://HOST:PORT, or grpcs:// for TLS [default: grpc://127.0.0.1:8980]
    #[arg(long, env = "HEADROOM_SERVER", value_name = "URL", global = true)]
    #[allow(clippy::doc_markdown, rustdoc::bare_urls, reason = "help text")]
    pub server: Option<ServerUrl>,
    /// A file that holds a token from `headroom token create`
    #[arg(long, env = "HEADROOM_TOKEN_FILE", value_name = "FILE", global = true)]
    pub token_file: Option<PathBuf>,
    /// A PEM certificate to trust for TLS, in place of the system's
    #[arg(long, env = "HEADROOM_CA_CERT", value_name = "FILE", global = true)]
    pub ca_cert: Option<PathBuf>,
    /// A PEM certificate to show to a server that has --client-ca
    #[arg(long, env = "HEADROOM_CLIENT_CERT", value_name = "FILE", global = true)]
    pub client_cert: Option<PathBuf>,
    /// That certificate's PEM private key
    #[arg(long, env = "HEADROOM_CLIENT_KEY", value_name = "FILE", global = true)]
    pub client_key: Option<PathBuf>,
    /// Send the token to another host even without TLS, as to a server that has --allow-plaintext
    #[arg(long, env = "HEADROOM_ALLOW_PLAINTEXT", value_name = "BOOL", value_parser = config_file::parse_flag)]
    #[arg(global = true, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub allow_plaintext: Option<bool>,
}

impl ConnectArgs {
    /// An address with no scheme means TLS if a token would otherwise cross the network.
    pub fn url(&self) -> ServerUrl {
        let url = self.server.clone().unwrap_or_default();
        let tls = self.needs_tls(&url);
        url.with_default_scheme(tls)
    }

    fn needs_tls(&self, url: &ServerUrl) -> bool {
        self.token_file.is_some() && !url.is_local() && self.allow_plaintext != Some(true)
    }

    /// Reads the token, if there is one.
    pub async fn token(&self) -> Result<Option<String>, Invalid> {
        let Some(path) = &self.token_file else { return Ok(None) };
        let token = read(path, "--token-file").await?.trim().to_owned();
        if token.is_empty() || HeaderValue::from_str(&token).is_err() {
            return Err(invalid!("--token-file {} must hold one token, on one line", path.display()));
        }
        Ok(Some(token))
    }

    /// Fetches the certificate authority that the farm made for itself, as PEM. There is none if the server has no TLS,
    /// or has a certificate that this host or `--ca-cert` trusts.
    pub async fn farm_authority(&self) -> Result<Option<String>, Invalid> {
        let (endpoint, Some(verifier)) = self.endpoint(tuned, self.token().await?.as_deref()).await? else {
            return Ok(None);
        };
        endpoint
            .connect()
            .await
            .map_err(|error| invalid!("cannot reach {}: {}", self.url(), causes(&error)))?;
        let encode = |der: &Vec<u8>| {
            let plain = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
            pem::encode_config(&pem::Pem::new("CERTIFICATE", &**der), plain)
        };
        Ok(verifier.rule.found.get().map(encode))
    }

    /// A connection that dials on first use, and again whenever it is lost.
    pub async fn connect(&self) -> Result<Connection, Invalid> {
        self.connect_with(tuned).await
    }

    /// For a worker's stream. It gives up on a silent server in time to join that server's successor.
    pub async fn connect_for_control(&self) -> Result<Connection, Invalid> {
        let alert = |endpoint| {
            tuned(endpoint)
                .http2_keep_alive_interval(Duration::from_secs(3))
                .keep_alive_timeout(Duration::from_secs(7))
        };
        self.connect_with(alert).await
    }

    async fn connect_with(&self, tuned: fn(Endpoint) -> Endpoint) -> Result<Connection, Invalid> {
        let token = self.token().await?;
        let (endpoint, _) = self.endpoint(tuned, token.as_deref()).await?;
        let mut header = token.and_then(|token| HeaderValue::try_from(format!("Bearer {token}")).ok());
        if let Some(header) = &mut header {
            header.set_sensitive(true);
        }
        Ok(Connection::remote(endpoint.connect_lazy(), header))
    }

    /// Returns the verifier of the server's certificate too, unless `--ca-cert` does that job or there is no TLS.
    async fn endpoint(
        &self,
        tuned: fn(Endpoint) -> Endpoint,
        token: Option<&str>,
    ) -> Result<(Endpoint, Option<Arc<Verifier<FarmRule>>>), Invalid> {
        let url = self.url();
        let endpoint =
            tuned(Endpoint::from_shared(url.for_http()).map_err(|error| invalid!("{url}: {error}"))?);
        if !url.uses_tls() {
            if self.ca_cert.is_some() || self.client_cert.is_some() {
                return Err(invalid!("a certificate is given, but {url} does not use TLS; write grpcs://"));
            }
            if self.needs_tls(&url) {
                return Err(invalid!(
                    "{url} would get the token in plain text, so it was not sent. Write grpcs://, or pass \
                     --allow-plaintext if you trust the network"
                ));
            }
            return Ok((endpoint, None));
        }
        let mut tls = ClientTlsConfig::new();
        match (&self.client_cert, &self.client_key) {
            (Some(cert), Some(key)) => {
                let (cert, key) = (read(cert, "--client-cert").await?, read(key, "--client-key").await?);
                tls = tls.identity(Identity::from_pem(cert, key));
            }
            (None, None) => {}
            _ => return Err(invalid!("give both --client-cert and --client-key")),
        }
        let failed = |error: &dyn std::error::Error| invalid!("cannot set up TLS: {}", causes(error));
        if let Some(path) = &self.ca_cert {
            let tls = tls.ca_certificate(Certificate::from_pem(read(path, "--ca-cert").await?));
            return Ok((endpoint.tls_config(tls).map_err(|error| failed(&error))?, None));
        }
        let expected = match token.map(pin::split) {
            Some((_, Some(pin))) => Expected::Pinned(pin.into()),
            _ if url.is_local() => Expected::Any,
            // The server's owner makes the first token so, and sends no secret.
            None if url.host.eq_ignore_ascii_case(&process::host_name()) => Expected::Any,
            _ => Expected::None,
        };
        let verifier = tokio::task::spawn_blocking(|| Verifier::new(FarmRule::new(expected)))
            .await
            .map_err(|error| failed(&error))?;
        let endpoint =
            endpoint.tls_config_with_verifier(tls, verifier.clone()).map_err(|error| failed(&error))?;
        Ok((endpoint, Some(verifier)))
    }
}

/// Sets the windows for bulk transfers, and pings that notice a server that has vanished.
pub fn tuned(endpoint: Endpoint) -> Endpoint {
    endpoint
        .connect_timeout(Duration::from_secs(5))
        .http2_keep_alive_interval(Duration::from_secs(10))
        .keep_alive_timeout(Duration::from_secs(20))
        .max_frame_size(256 << 10)
        .initial_stream_window_size(2 << 20)
        .initial_connection_window_size(16 << 20)
}

/// A failed call in one line. tonic's own text for a transport error leaves out the cause.
pub fn describe(status: &Status) -> String {
    match std::error::Error::source(status) {
        Some(source) => causes(source),
        None if status.message().is_empty() => status.code().to_string(),
        None => status.message().to_owned(),
    }
}

/// The innermost cause of `error`.
fn causes(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    match error.to_string() {
        // This is how the TLS library describes a reply in plain text.
        text if text.contains("InvalidContentType") => {
            "it does not use TLS, so try grpc:// in place of grpcs://".into()
        }
        text if text.contains("UnknownIssuer") => {
            "its certificate is signed by no one that this host or the token trusts. Use a token that this farm made while it \
             had its present certificate, or name the signer's certificate with --ca-cert"
                .into()
        }
        text if text.contains("CaUsedAsEndEntity") => {
            "its certificate is an authority's. Make it again with `-addext basicConstraints=CA:FALSE`".into()
        }
        text if text.contains("received fatal alert") => format!("it rejected this client's certificate ({text})"),
        text => text,
    }
}

async fn read(path: &std::path::Path, flag: &str) -> Result<String, Invalid> {
    let failed = |why: &dyn fmt::Display| invalid!("cannot read {flag} {}: {why}", shown(path));
    let bytes = tokio::fs::read(dirs::expand_home(path.into())).await.map_err(|error| failed(&error))?;
    config_file::decode(&bytes).ok_or_else(|| failed(&"it is not text"))
}

/// People give the token itself in place of its file, and it must not reach a log.
fn shown(path: &std::path::Path) -> String {
    let text = path.display().to_string();
    if text.starts_with("headroom_") && text.len() > 60 {
        "(give a file that holds the token, not the token)".into()
    } else {
        text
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
