//! Fetches one URL over HTTP. Each redirect is checked against the rules, as the first URL is.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use futures::stream;
use headroom_support::{blocking, text, tls::provider};
use reqwest::{Response, StatusCode, header::LOCATION, redirect::Policy};
use tokio::{net::lookup_host, time::timeout};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};
use url::Url;

use super::{AssetError, DownloadsConfig, allow, spool::Spool};

const MAX_REDIRECTS: usize = 10;
const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// A download fails once the site has sent nothing for this long.
const IDLE_TIMEOUT: Duration = Duration::from_mins(1);

/// Returns `url` as a message or a listing may show it. Its query may be a secret.
pub fn shown(url: &Url) -> String {
    let origin =
        if url.has_host() { url.origin().ascii_serialization() } else { format!("{}://", url.scheme()) };
    text::shortened(&format!("{origin}{}", url.path()), 300).into()
}

/// Fails unless a rule allows `url`.
pub fn check_allowed(config: &DownloadsConfig, url: &Url) -> Result<(), AssetError> {
    if allow::allows(&config.allow, url) {
        return Ok(());
    }
    Err(AssetError::Denied(
        "the farm does not have that file, and may not fetch it. Its operator can add the site to `allow` under \
         [downloads], or run `headroom downloads import`".into(),
    ))
}

/// Downloads `url`, which must be allowed, to a file in `directory`.
pub async fn download(config: &DownloadsConfig, url: &Url, directory: PathBuf) -> Result<Spool, AssetError> {
    let (max_size, max_time) = (config.max_file_size, humantime::format_duration(config.timeout));
    let too_large = || {
        AssetError::LimitReached(format!(
            "the file is larger than {max_size}, which is `max-file-size` under [downloads]"
        ))
    };
    let download = async {
        let response = follow_redirects(config, url.clone()).await?;
        if response.content_length().is_some_and(|length| length > max_size.0) {
            return Err(too_large());
        }
        let next = |mut response: Response| async move {
            Ok(response.chunk().await.map_err(failed)?.map(|piece| (piece, response)))
        };
        Spool::receive(directory, stream::try_unfold(response, next), max_size, too_large).await
    };
    timeout(config.timeout, download).await.map_err(|_| {
        AssetError::TimedOut(format!(
            "the download took over {max_time}, which is `timeout` under [downloads]"
        ))
    })?
}

async fn follow_redirects(config: &DownloadsConfig, mut url: Url) -> Result<Response, AssetError> {
    let tls = blocking(tls_settings).await??;
    for _ in 0..=MAX_REDIRECTS {
        let response = get(config, &url, tls.clone()).await?;
        let location =
            response.headers().get(LOCATION).and_then(|location| url.join(location.to_str().ok()?).ok());
        let (code, answered) =
            (response.status(), || format!("{} answered {}", shown(&url), response.status()));
        url = match (code, location) {
            (StatusCode::OK, _) => return Ok(response),
            (_, Some(next)) if code.is_redirection() && allow::allows(&config.allow, &next) => next,
            (_, Some(next)) if code.is_redirection() => {
                return Err(AssetError::Denied(format!(
                    "it redirects to {}, which the farm may not fetch. Its operator can add that to `allow` under [downloads]",
                    shown(&next)
                )));
            }
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) => {
                return Err(AssetError::Denied(format!("{}, and the farm sends no credentials", answered())));
            }
            (StatusCode::NOT_FOUND | StatusCode::GONE, _) => return Err(AssetError::NotFound(answered())),
            _ => return Err(AssetError::Unreachable(answered())),
        };
    }
    Err(AssetError::Unreachable(format!("it redirects more than {MAX_REDIRECTS} times")))
}

/// Sends one GET. The connection goes to an address that has been checked, or else to the proxy that the server's
/// environment names. The name is not looked up a second time, since the answer could then be a private address.
async fn get(config: &DownloadsConfig, url: &Url, tls: ClientConfig) -> Result<Response, AssetError> {
    let (host, port) = (url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default());
    let addresses: Vec<SocketAddr> = match allow::literal_address(url) {
        Some(address) => vec![(address, port).into()],
        // Behind a proxy, this host may well be unable to look the name up.
        None => timeout(LOOK_UP_TIMEOUT, lookup_host((host, port)))
            .await
            .into_iter()
            .flatten()
            .flatten()
            .collect(),
    };
    let (allowed, private): (Vec<SocketAddr>, Vec<_>) =
        addresses.into_iter().partition(|address| allow::allows_address(&config.allow, url, address.ip()));
    if let Some(address) = private.first().filter(|_| allowed.is_empty()) {
        return Err(AssetError::Denied(format!(
            "{host} is at the private address {}. The farm fetches from there only if `allow` also has \"{}://{address}/*\"",
            address.ip(),
            url.scheme()
        )));
    }
    let client = reqwest::Client::builder()
        .tls_backend_preconfigured(tls)
        .resolve_to_addrs(host, &allowed)
        .redirect(Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .read_timeout(IDLE_TIMEOUT)
        .user_agent(concat!("headroom/", env!("CARGO_PKG_VERSION")));
    client.build().map_err(failed)?.get(url.clone()).send().await.map_err(|error| {
        let unresolved = if allowed.is_empty() { ", whose name it cannot look up" } else { "" };
        failed(error).map_text(|why| {
            format!("the server cannot reach {host}{unresolved}: {why}. If it needs a proxy, start it with HTTPS_PROXY set")
        })
    })
}

/// Returns settings that trust the system's certificate authorities. This call blocks.
fn tls_settings() -> Result<ClientConfig, AssetError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let builder =
        ClientConfig::builder_with_provider(provider().into()).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| AssetError::Unreachable(format!("cannot set up TLS: {error}")))?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

/// Describes `error` by its innermost cause, which leaves out the URL.
fn failed(error: reqwest::Error) -> AssetError {
    let error: &dyn std::error::Error = &error.without_url();
    let causes = std::iter::successors(Some(error), |error| error.source());
    AssetError::Unreachable(causes.last().unwrap_or(error).to_string())
}
