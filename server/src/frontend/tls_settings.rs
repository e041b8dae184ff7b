//! The rustls settings that do not depend on where the server's certificate comes from.

use std::sync::Arc;

use headroom_proto::{Invalid, invalid};
use headroom_support::tls::provider;
use tokio_rustls::rustls::{ConfigBuilder, ServerConfig, WantsVerifier};

pub(super) fn builder() -> Result<ConfigBuilder<ServerConfig, WantsVerifier>, Invalid> {
    let builder =
        ServerConfig::builder_with_provider(provider().into()).with_safe_default_protocol_versions();
    builder.map_err(|error| invalid!("cannot set up TLS: {error}"))
}

/// Offers HTTP/2 and HTTP/1.1 by ALPN.
pub(super) fn with_http(mut settings: ServerConfig) -> Arc<ServerConfig> {
    settings.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Arc::new(settings)
}
