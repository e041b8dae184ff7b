//! Who is calling, and what they may do.

mod browser;
mod forwarded;
mod grant;
mod owner;
mod tokens;

use std::{net::SocketAddr, sync::Arc};

use axum::http::{HeaderMap, Version, header, request::Parts};
use base64::{Engine, prelude::BASE64_STANDARD};
use globset::GlobMatcher;
use headroom_proto::{InstancePattern, PoolName, quoted};
use headroom_support::blocking;
use tokio::sync::OnceCell;
use tonic::Status;

pub use grant::{Grant, Right, Role, user_name};
pub use tokens::Tokens;

/// Whom the server serves.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Mode {
    /// The Unix user who started it, from this host.
    #[default]
    Owner,
    /// Whoever has a token or a certificate.
    Authenticated,
    Anyone,
}

#[derive(Debug, Clone, Default)]
pub struct AuthConfig {
    pub mode: Mode,
    /// Tokens may cross the network with no TLS.
    pub allows_plaintext: bool,
    /// Every caller must show a certificate from the configured authority.
    pub needs_certificate: bool,
    /// For a caller with no token: a glob for its certificate's common name, and what it may do.
    pub certificates: Vec<(GlobMatcher, Grant)>,
    /// Those that anyone may read.
    pub public_instances: Vec<InstancePattern>,
    /// The names that the server answers to.
    pub hosts: Vec<String>,
    /// The pools that take workers with no sandbox. `None` for all.
    pub unsandboxed_pools: Option<Vec<PoolName>>,
}

/// The other end of one connection.
pub struct Peer {
    address: SocketAddr,
    own_address: SocketAddr,
    pub is_encrypted: bool,
    /// The common name in its certificate, which has been verified.
    pub certificate: Option<String>,
    unix_user: OnceCell<Option<u32>>,
}

impl Peer {
    pub fn new(address: SocketAddr, own_address: SocketAddr) -> Self {
        Self { address, own_address, is_encrypted: false, certificate: None, unix_user: OnceCell::new() }
    }

    pub fn is_on_loopback(&self) -> bool {
        self.address.ip().to_canonical().is_loopback()
    }

    /// What comes through a proxy is not from whoever runs the proxy.
    async fn is_owner(&self, headers: &HeaderMap) -> bool {
        let (peer, own) = (self.address, self.own_address);
        let is_local = self.is_on_loopback() || peer.ip() == own.ip();
        let is_forwarded =
            ["forwarded", "x-forwarded-for", "x-real-ip"].iter().any(|name| headers.contains_key(*name));
        let look = async || blocking(move || owner::of(peer, own)).await.ok()?;
        is_local
            && !is_forwarded
            && *self.unix_user.get_or_init(look).await == Some(rustix::process::geteuid().as_raw())
    }
}

pub struct Gate {
    pub config: AuthConfig,
    pub tokens: Tokens,
}

impl Gate {
    /// Finds out who sent a request. Each handler then checks that they may do what they ask.
    pub async fn identify(&self, peer: &Peer, request: &Parts) -> Result<Arc<Grant>, Status> {
        let config = &self.config;
        browser::check_origin(request)?;
        if config.needs_certificate && peer.certificate.is_none() {
            return Err(Status::unauthenticated(
                "this farm needs a client certificate. Give one with --client-cert and --client-key",
            ));
        }
        if config.mode == Mode::Authenticated
            && let Some(secret) = secret(&request.headers)?
        {
            return self.tokens.grant(&secret).await;
        }
        // No browser speaks HTTP/2 without TLS, and with TLS it checks the name itself.
        if !peer.is_encrypted && request.version != Version::HTTP_2 {
            browser::check_host(request, &config.hosts).map_err(|refusal| {
                if config.mode == Mode::Authenticated && config.public_instances.is_empty() {
                    grant::no_token()
                } else {
                    refusal
                }
            })?;
        }
        let grant = match config.mode {
            // With nothing else to go on, the pool is shared between hosts.
            Mode::Anyone => Grant::unlimited(&peer.address.ip().to_canonical().to_string()),
            Mode::Owner if peer.is_owner(&request.headers).await => Grant::unlimited("owner"),
            Mode::Owner => {
                return Err(Status::permission_denied(
                    "this server serves only the Unix user who started it. Start your own with another --listen, \
                     or have its owner start it with --auth and make you a token",
                ));
            }
            Mode::Authenticated => self.without_token(peer, request).await?,
        };
        Ok(Arc::new(grant))
    }

    async fn without_token(&self, peer: &Peer, request: &Parts) -> Result<Grant, Status> {
        let is_founder = !self.tokens.has_operator() && peer.is_owner(&request.headers).await;
        let listed = peer.certificate.as_ref().and_then(|name| {
            let name = user_name(name).ok()?;
            let (_, grant) = self.config.certificates.iter().find(|(glob, _)| glob.is_match(&*name))?;
            Some(Grant { user: name, is_founder, ..grant.clone() })
        });
        let instances = self.config.public_instances.clone();
        match (listed, &peer.certificate) {
            (Some(grant), _) => Ok(grant),
            _ if is_founder || !instances.is_empty() => Ok(Grant {
                roles: vec![Role::Read],
                instances,
                is_anonymous: true,
                is_founder,
                ..Grant::default()
            }),
            (None, Some(name)) => Err(Status::unauthenticated(format!(
                "the certificate of {} matches nothing under `certificates` in the server's config. Give a token too, with --token-file",
                quoted(name)
            ))),
            (None, None) => Err(grant::no_token()),
        }
    }

    pub fn check_sandbox(&self, pool: &PoolName, worker: &str, sandbox: &str) -> Result<(), Status> {
        let allowed = self.config.unsandboxed_pools.as_ref().is_none_or(|pools| pools.contains(pool));
        if allowed || sandbox != "none" || self.config.mode != Mode::Authenticated {
            return Ok(());
        }
        Err(Status::failed_precondition(format!(
            "worker {worker} has no sandbox, so any user's action could read its token and the others' files. \
             Start it without --sandbox none; `headroom doctor` there says which sandboxes work. If all users \
             trust each other, set `allow-unsandboxed = true` under [pools.{pool}] in the server's config"
        )))
    }
}

/// The token in a Bearer header, or in a Basic one: its password, or its user if it has no password.
fn secret(headers: &HeaderMap) -> Result<Option<String>, Status> {
    let Some(value) = headers.get(header::AUTHORIZATION) else { return Ok(None) };
    let text = value.to_str().unwrap_or_default().trim();
    let (scheme, rest) = text.split_once(' ').unwrap_or((text, ""));
    let basic = || {
        let pair = String::from_utf8(BASE64_STANDARD.decode(rest.trim()).ok()?).ok()?;
        let (user, password) = pair.split_once(':').unwrap_or((&pair, ""));
        Some(if password.is_empty() { user } else { password }.to_owned())
    };
    let secret = match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(rest.to_owned()),
        "basic" => basic(),
        _ => None,
    };
    let secret = secret.ok_or_else(|| {
        Status::unauthenticated("the authorization header must be \"Bearer TOKEN\", or Basic")
    })?;
    // CI gives a pull request from a fork an empty secret.
    Ok(Some(secret.trim().to_owned()).filter(|secret| !secret.is_empty()))
}
