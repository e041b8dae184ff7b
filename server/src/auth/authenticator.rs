//! Finds out who sent a request: by a token or a session, by a client certificate, or by the Unix user who owns the socket.

use std::{sync::Arc, time::Duration};

use axum::http::{HeaderMap, Version, header, request::Parts};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures::FutureExt;
use globset::GlobMatcher;
use headroom_proto::{InstancePattern, PoolName, quoted, v1};
use headroom_support::Reloadable;

use tokio::sync::Semaphore;

use super::{
    AuthError, Grant, Peer, Tokens, browser,
    challenges::Challenges,
    groups::{self, GroupRule},
    role::Role,
    scope::Scope,
    token_kind::TokenKind,
    unix_users::UnixUsers,
    user_name,
};

/// The server runs at most this many of MUNGE's programs at once, since anyone can make it run one.
const MUNGE_CONCURRENCY: usize = 8;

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
    /// Someone who has logged in gets what all the rules of their groups give.
    pub groups: Vec<GroupRule>,
    pub login: LoginConfig,
}

/// The contents of the `[login]` table.
#[derive(Debug, Clone, Copy)]
pub struct LoginConfig {
    /// A login's token expires once it has not been used for about this long.
    pub lifetime: Duration,
    /// A Unix user's groups are looked up again after this long.
    pub recheck_interval: Duration,
}

impl Default for LoginConfig {
    fn default() -> Self {
        Self { lifetime: Duration::from_hours(30 * 24), recheck_interval: Duration::from_mins(1) }
    }
}

/// Turns a request's credentials into a [`Grant`].
pub struct Authenticator {
    pub config: AuthConfig,
    pub tokens: Tokens,
    unix_users: UnixUsers,
    pub(super) challenges: Challenges,
    pub(super) munge_permits: Semaphore,
}

impl Authenticator {
    pub fn new(config: AuthConfig, tokens: Tokens) -> Self {
        let munge_permits = Semaphore::new(MUNGE_CONCURRENCY);
        Self {
            config,
            tokens,
            unix_users: UnixUsers::default(),
            challenges: Challenges::default(),
            munge_permits,
        }
    }

    /// Fails unless a request that needs no token, such as a login, may go on.
    pub fn admit(&self, peer: &Peer, request: &Parts) -> Result<(), AuthError> {
        browser::check_origin(request)?;
        if self.config.needs_certificate && peer.certificate.is_none() {
            return Err(AuthError::Unauthenticated(
                "this farm needs a client certificate. Give one with --client-cert and --client-key".into(),
            ));
        }
        Ok(())
    }

    /// Finds out who sent a request. Each handler then checks that the caller may do what they ask.
    pub async fn authenticate(&self, peer: &Peer, request: &Parts) -> Result<Arc<Grant>, AuthError> {
        let config = &self.config;
        self.admit(peer, request)?;
        if config.mode == Mode::Authenticated
            && let Some(grant) = self.grant_of_secret(request).await?
        {
            return Ok(grant);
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

    /// Returns the grant of the request's token or session, or `None` if it has neither.
    pub(super) async fn grant_of_secret(&self, request: &Parts) -> Result<Option<Arc<Grant>>, AuthError> {
        match token_in(&request.headers)? {
            // Someone whom the rules now refuse can still revoke their own token.
            Some(secret) if request.uri.path() == "/headroom.v1.Logins/LogOut" => {
                self.stored_grant(&secret).await.map(Some)
            }
            Some(secret) => self.grant_of_token(&secret).await.map(Some),
            None => self.grant_of_session(request).boxed().await,
        }
    }

    pub(super) async fn grant_of_token(&self, secret: &str) -> Result<Arc<Grant>, AuthError> {
        self.with_current_rules(self.stored_grant(secret).await?).await
    }

    async fn stored_grant(&self, secret: &str) -> Result<Arc<Grant>, AuthError> {
        self.tokens.find(secret, &[TokenKind::Plain, TokenKind::Login]).await?.ok_or_else(|| {
            AuthError::Unauthenticated(
                "the token is not one of this farm's, or has been revoked. Check it, log in again, or ask the farm's \
                 operator for another".into(),
            )
        })
    }

    /// Returns what a token gives now. A token that follows groups gives what their rules say today.
    pub(super) async fn with_current_rules(&self, stored: Arc<Grant>) -> Result<Arc<Grant>, AuthError> {
        let follows_groups =
            |token: &&Arc<v1::Token>| token.unix_user_id.is_some() || !token.groups.is_empty();
        let Some(token) = stored.token.as_ref().filter(follows_groups) else { return Ok(stored) };
        let rules = self.config.rules.get();
        let current = match token.unix_user_id {
            Some(id) => self.grant_of_unix_user(id, rules.login.recheck_interval).boxed().await?,
            None => groups::grant_of(&rules.groups, &token.user, &token.groups, false)?,
        };
        if current.user != stored.user {
            let why =
                format!("the Unix user {} has been renamed or replaced. Log in again", quoted(&stored.user));
            return Err(AuthError::Unauthenticated(why));
        }
        Ok(Arc::new(Grant { token: stored.token.clone(), revoked: stored.revoked.clone(), ..current }))
    }

    /// Returns the grant of a Unix user, by groups that were looked up within `max_age`.
    pub(super) async fn grant_of_unix_user(&self, id: u32, max_age: Duration) -> Result<Grant, AuthError> {
        let user = self.unix_users.find(id, max_age).await?.ok_or_else(|| {
            AuthError::PermissionDenied(format!("the server's host knows no Unix user with the id {id}"))
        })?;
        let is_owner = id == rustix::process::geteuid().as_raw();
        groups::grant_of(&self.config.rules.get().groups, &user.name, &user.groups, is_owner)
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
                scopes: vec![Scope { roles: vec![Role::Read], instances, pools: Vec::new() }],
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
fn token_in(headers: &HeaderMap) -> Result<Option<String>, AuthError> {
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
