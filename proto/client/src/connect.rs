//! Connects to a server, given its address, the TLS settings and a token.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use headroom_proto::{Invalid, invalid};
use headroom_support::{blocking, config_file, dirs, process, tls::Verifier};
use tonic::{
    Status,
    codegen::http::HeaderValue,
    transport::{Certificate, ClientTlsConfig, Endpoint, Identity},
};

use crate::pin::{self, Expected, FarmRule};
pub use crate::{
    connection::Connection,
    url::{DEFAULT_PORT, ServerUrl},
};

/// The flags with which workers and client commands find a server.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct ConnectArgs {
    /// The server's address: grpc://HOST:PORT, or grpcs:// for TLS [default: that of `headroom login`, or grpc://127.0.0.1:8980]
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
    /// A client that is logging in has no token to take a pin from, and gives the authority that it expects here.
    #[arg(skip)]
    pub logging_in: Option<Expected>,
}

impl ConnectArgs {
    /// Returns the server's URL. An address with no scheme gets TLS if a token would otherwise cross the network in
    /// plain text.
    pub fn url(&self) -> ServerUrl {
        let url = self.server.clone().unwrap_or_default();
        let tls = self.needs_tls(&url);
        url.with_default_scheme(tls)
    }

    fn needs_tls(&self, url: &ServerUrl) -> bool {
        (self.token_file.is_some() || self.logging_in.is_some())
            && !url.is_local()
            && self.allow_plaintext != Some(true)
    }

    /// Reads the token from `--token-file`. Returns `None` if that flag was not given.
    pub async fn token(&self) -> Result<Option<String>, Invalid> {
        let Some(path) = &self.token_file else { return Ok(None) };
        let token = read_text_file(path, "--token-file").await?.trim().to_owned();
        if token.is_empty() || HeaderValue::from_str(&token).is_err() {
            return Err(invalid!("--token-file {} must hold one token, on one line", path.display()));
        }
        Ok(Some(token))
    }

    /// Fetches the certificate of the certificate authority (CA) that the farm made for itself, as PEM. Returns `None`
    /// if the server has no TLS, or has a certificate that this host or `--ca-cert` trusts.
    pub async fn fetch_farm_ca(&self) -> Result<Option<String>, Invalid> {
        let (endpoint, Some(verifier)) =
            self.endpoint(with_transport_settings, self.token().await?.as_deref()).await?
        else {
            return Ok(None);
        };
        endpoint
            .connect()
            .await
            .map_err(|error| invalid!("cannot reach {}: {}", self.url(), root_cause(&error)))?;
        let encode = |der: &Vec<u8>| {
            let pem_config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
            pem::encode_config(&pem::Pem::new("CERTIFICATE", &**der), pem_config)
        };
        Ok(verifier.rule.found.get().map(encode))
    }

    /// Returns a connection that dials on first use, and again whenever it is lost.
    pub async fn connect(&self) -> Result<Connection, Invalid> {
        self.connect_with(with_transport_settings).await
    }

    /// Returns a connection for a worker's control stream. Its short keepalive gives up on a silent server in time for
    /// the worker to join that server's successor.
    pub async fn connect_for_control(&self) -> Result<Connection, Invalid> {
        let with_fast_keepalive = |endpoint| {
            with_transport_settings(endpoint)
                .http2_keep_alive_interval(Duration::from_secs(3))
                .keep_alive_timeout(Duration::from_secs(7))
        };
        self.connect_with(with_fast_keepalive).await
    }

    async fn connect_with(&self, configure: fn(Endpoint) -> Endpoint) -> Result<Connection, Invalid> {
        let token = self.token().await?;
        let (endpoint, _) = self.endpoint(configure, token.as_deref()).await?;
        let mut header = token.and_then(|token| HeaderValue::try_from(format!("Bearer {token}")).ok());
        if let Some(header) = &mut header {
            header.set_sensitive(true);
        }
        Ok(Connection::remote(endpoint.connect_lazy(), header))
    }

    /// Builds the endpoint. Also returns the verifier of the server's certificate, unless `--ca-cert` does that job or
    /// there is no TLS.
    async fn endpoint(
        &self,
        configure: fn(Endpoint) -> Endpoint,
        token: Option<&str>,
    ) -> Result<(Endpoint, Option<Arc<Verifier<FarmRule>>>), Invalid> {
        let url = self.url();
        let endpoint =
            configure(Endpoint::from_shared(url.for_http()).map_err(|error| invalid!("{url}: {error}"))?);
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
                let (cert, key) = (
                    read_text_file(cert, "--client-cert").await?,
                    read_text_file(key, "--client-key").await?,
                );
                tls = tls.identity(Identity::from_pem(cert, key));
            }
            (None, None) => {}
            _ => return Err(invalid!("give both --client-cert and --client-key")),
        }
        let failed = |error: &dyn std::error::Error| invalid!("cannot set up TLS: {}", root_cause(error));
        if let Some(path) = &self.ca_cert {
            let tls = tls.ca_certificate(Certificate::from_pem(read_text_file(path, "--ca-cert").await?));
            return Ok((endpoint.tls_config(tls).map_err(|error| failed(&error))?, None));
        }
        let by_token = match token.map(pin::split) {
            Some((_, Some(pin))) => Expected::Pinned(pin.into()),
            _ if url.is_local() => Expected::Any,
            // The server's owner connects in this way to create the first token, and sends no secret.
            None if url.host().eq_ignore_ascii_case(&process::host_name()) => Expected::Any,
            _ => Expected::None,
        };
        let expected = self.logging_in.clone().unwrap_or(by_token);
        let verifier =
            blocking(|| Verifier::new(FarmRule::new(expected))).await.map_err(|error| failed(&error))?;
        let endpoint =
            endpoint.tls_config_with_verifier(tls, verifier.clone()).map_err(|error| failed(&error))?;
        Ok((endpoint, Some(verifier)))
    }
}

/// Sets the HTTP/2 windows for bulk transfers, a connect timeout, and keepalive pings that detect a dead server.
pub fn with_transport_settings(endpoint: Endpoint) -> Endpoint {
    endpoint
        .connect_timeout(Duration::from_secs(5))
        .http2_keep_alive_interval(Duration::from_secs(10))
        .keep_alive_timeout(Duration::from_secs(20))
        .max_frame_size(256 << 10)
        .initial_stream_window_size(2 << 20)
        .initial_connection_window_size(16 << 20)
}

/// Describes a failed call in one line. tonic's own text for a transport error leaves out the cause.
pub fn describe(status: &Status) -> String {
    match std::error::Error::source(status) {
        Some(source) => root_cause(source),
        None if status.message().is_empty() => status.code().to_string(),
        None => status.message().to_owned(),
    }
}

/// Describes the innermost cause of `error`, and replaces common TLS errors with advice.
fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    match error.to_string() {
        // rustls reports a reply in plain text as an invalid content type.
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

async fn read_text_file(path: &Path, flag: &str) -> Result<String, Invalid> {
    let failed = |why: &dyn fmt::Display| invalid!("cannot read {flag} {}: {why}", redacted_path(path));
    let bytes = tokio::fs::read(dirs::expand_home(path.into())).await.map_err(|error| failed(&error))?;
    config_file::decode(&bytes).ok_or_else(|| failed(&"it is not text"))
}

/// Formats `path` for an error, unless it looks like a token. People give the token itself in place of its file, and
/// it must not reach a log.
fn redacted_path(path: &Path) -> String {
    let text = path.display().to_string();
    if text.starts_with("headroom_") && text.len() > 60 {
        "(give a file that holds the token, not the token)".into()
    } else {
        text
    }
}
