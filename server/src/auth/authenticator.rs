//! Finds out who sent a request: by a token, by a client certificate, or by the Unix user who owns the socket.

use std::sync::Arc;

use axum::http::{HeaderMap, Version, header, request::Parts};
use base64::{Engine, prelude::BASE64_STANDARD};
use globset::GlobMatcher;
use headroom_proto::{InstancePattern, PoolName, quoted};
use headroom_support::Reloadable;

use super::{AuthError, Grant, Peer, Tokens, browser, role::Role, user_name};

/// Says whom the server serves.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Mode {
    /// The server serves only the Unix user who started it, and only on its own host.
    #[default]
    Owner,
    /// The server serves whoever has a token or a client certificate.
    Authenticated,
    /// The server serves whoever can reach its port.
    Anyone,
}

/// The settings that say who may use the server.
#[derive(Debug, Clone, Default)]
pub struct AuthConfig {
    pub mode: Mode,
    /// Tokens may cross the network with no TLS.
    pub allows_plaintext: bool,
    /// Every caller must show a certificate from the configured authority.
    pub needs_certificate: bool,
    pub rules: Reloadable<AccessRules>,
    /// The server answers to these host names.
    pub hosts: Vec<String>,
    /// These pools take workers that have no sandbox. `None` means that every pool does.
    pub unsandboxed_pools: Option<Vec<PoolName>>,
}

/// The settings of access that can change while the server runs.
#[derive(Debug, Default)]
pub struct AccessRules {
    /// A caller with no token gets the first grant whose glob matches the common name in their certificate.
    pub certificates: Vec<(GlobMatcher, Grant)>,
    /// Anyone may read these instances.
    pub public_instances: Vec<InstancePattern>,
}

/// Turns a request's credentials into a [`Grant`].
pub struct Authenticator {
    pub config: AuthConfig,
    pub tokens: Tokens,
}

impl Authenticator {
    /// Finds out who sent a request. Each handler then checks that the caller may do what they ask.
    pub async fn authenticate(&self, peer: &Peer, request: &Parts) -> Result<Arc<Grant>, AuthError> {
        let config = &self.config;
        browser::check_origin(request)?;
        if config.needs_certificate && peer.certificate.is_none() {
            return Err(AuthError::Unauthenticated(
                "this farm needs a client certificate. Give one with --client-cert and --client-key".into(),
            ));
        }
        if config.mode == Mode::Authenticated
            && let Some(secret) = token_in(&request.headers)?
        {
            return self.tokens.grant(&secret).await;
        }
        // No browser speaks HTTP/2 without TLS, and with TLS the browser checks the host's name itself.
        if !peer.is_encrypted && request.version != Version::HTTP_2 {
            browser::check_host(request, &config.hosts).map_err(|refusal| {
                if config.mode == Mode::Authenticated && config.rules.get().public_instances.is_empty() {
                    AuthError::no_token()
                } else {
                    refusal
                }
            })?;
        }
        let grant = match config.mode {
            // The caller's address stands for a user, so that pools are shared fairly between hosts.
            Mode::Anyone => Grant::unlimited(&peer.ip().to_string()),
            Mode::Owner if peer.is_owner(&request.headers).await => Grant::unlimited("owner"),
            Mode::Owner => {
                return Err(AuthError::PermissionDenied(
                    "this server serves only the Unix user who started it. Start your own with another --listen, \
                     or have its owner start it with --auth and make you a token".into(),
                ));
            }
            Mode::Authenticated => self.grant_without_token(peer, request).await?,
        };
        Ok(Arc::new(grant))
    }

    async fn grant_without_token(&self, peer: &Peer, request: &Parts) -> Result<Grant, AuthError> {
        let is_bootstrap_admin = !self.tokens.has_operator() && peer.is_owner(&request.headers).await;
        let rules = self.config.rules.get();
        let by_certificate = peer.certificate.as_ref().and_then(|name| {
            let name = user_name(name).ok()?;
            let (_, grant) = rules.certificates.iter().find(|(glob, _)| glob.is_match(&*name))?;
            Some(Grant { user: name, is_bootstrap_admin, ..grant.clone() })
        });
        let instances = rules.public_instances.clone();
        match (by_certificate, &peer.certificate) {
            (Some(grant), _) => Ok(grant),
            _ if is_bootstrap_admin || !instances.is_empty() => Ok(Grant {
                roles: vec![Role::Read],
                instances,
                is_anonymous: true,
                is_bootstrap_admin,
                ..Grant::default()
            }),
            (None, Some(name)) => Err(AuthError::Unauthenticated(format!(
                "the certificate of {} matches nothing under `certificates` in the server's config. Give a token too, with --token-file",
                quoted(name)
            ))),
            (None, None) => Err(AuthError::no_token()),
        }
    }

    /// Fails if a worker has no sandbox, and its pool has users who may not trust each other.
    pub fn check_sandbox(&self, pool: &PoolName, worker: &str, sandbox: &str) -> Result<(), AuthError> {
        let allowed = self.config.unsandboxed_pools.as_ref().is_none_or(|pools| pools.contains(pool));
        if allowed || sandbox != "none" || self.config.mode != Mode::Authenticated {
            return Ok(());
        }
        Err(AuthError::SandboxRequired(format!(
            "worker {worker} has no sandbox, so any user's action could read its token and the others' files. \
             Start it without --sandbox none; `headroom doctor` there says which sandboxes work. If all users \
             trust each other, set `allow-unsandboxed = true` under [pools.{pool}] in the server's config"
        )))
    }
}

/// Returns the token in the authorization header. With the Basic scheme the token is the password, or the user's name
/// if there is no password.
pub(super) fn token_in(headers: &HeaderMap) -> Result<Option<String>, AuthError> {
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
        AuthError::Unauthenticated("the authorization header must be \"Bearer TOKEN\", or Basic".into())
    })?;
    // An empty token counts as none, since CI gives an empty secret to a pull request from a fork.
    Ok(Some(secret.trim().to_owned()).filter(|secret| !secret.is_empty()))
}
