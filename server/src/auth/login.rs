//! Gives tokens to Unix users whom MUNGE vouches for, and to people who have been invited.
//!
//! A MUNGE login takes two calls. The server first greets the client with a credential of its own, from which the client
//! learns the server's Unix user and the pin of its certificate. The client answers with a credential that only that
//! Unix user can decode. So neither Slurm nor another user's server can use it, and this server accepts it only once.

use std::{sync::Arc, time::Duration};

use headroom_client::connect::ServerUrl;
use headroom_proto::{invalid, quoted, v1};
use headroom_support::munge;
use prost::Message;

use super::{AuthError, Authenticator, Grant, Mode, groups, token_kind::TokenKind};

const MAX_NONCE_BYTES: usize = 64;
const MAX_INVITATION_LIFETIME: Duration = Duration::from_hours(30 * 24);

impl Authenticator {
    /// Returns the credential with which the server greets a client that has sent `nonce`.
    pub async fn greet(&self, nonce: Vec<u8>) -> Result<String, AuthError> {
        self.check_takes_munge()?;
        if nonce.len() > MAX_NONCE_BYTES {
            return Err(invalid!("the nonce may have {MAX_NONCE_BYTES} bytes").into());
        }
        let pin = self.tokens.pin().unwrap_or_default().into();
        let greeting = v1::Greeting { nonce, challenge: self.challenges.issue(), pin };
        let _permit = self.munge_permits.acquire().await;
        munge::encode(&greeting.encode_to_vec(), None).await.map_err(|error| {
            AuthError::NotOffered(format!(
                "MUNGE does not work on the server's host: {error}. Tell the farm's operator"
            ))
        })
    }

    /// Exchanges a MUNGE credential for a token. Returns the token's grant and its secret. `own_port` is the port on which
    /// the request arrived, unless another server has forwarded it.
    pub async fn log_in_with_munge(
        &self,
        credential: &str,
        own_port: Option<u16>,
    ) -> Result<(Arc<Grant>, String), AuthError> {
        self.check_takes_munge()?;
        let permit = self.munge_permits.acquire().await;
        let decoded = munge::decode(credential).await;
        let decoded = decoded
            .map_err(|error| AuthError::Unauthenticated(format!("the credential is refused: {error}")))?;
        drop(permit);
        self.check_proof(&v1::LoginProof::decode(&*decoded.payload).unwrap_or_default(), own_port)?;
        let grant = self.grant_of_unix_user(decoded.user_id, Duration::ZERO).await?;
        self.issue_login(v1::Token { unix_user_id: Some(decoded.user_id), ..grant.describe() }, None).await
    }

    /// Exchanges an invitation for a token. Returns the token's grant and its secret.
    pub async fn accept_invitation(&self, secret: &str) -> Result<(Arc<Grant>, String), AuthError> {
        let invitation = self.tokens.find(secret, &[TokenKind::Invitation]).await?.ok_or_else(|| {
            AuthError::Unauthenticated(
                "the invitation has been used or revoked, or is not this farm's. If you did not use it yourself, \
                 tell the farm's operator, who can revoke your tokens and invite you again".into(),
            )
        })?;
        // The invitation is not used up if its groups have left the config.
        let record = self.with_current_rules(invitation).await?.token.as_deref().cloned().unwrap_or_default();
        self.issue_login(record, Some(secret)).await
    }

    /// Makes an invitation. Returns its record and its secret.
    pub async fn invite(&self, request: v1::InviteRequest) -> Result<(v1::Token, String), AuthError> {
        let v1::InviteRequest { user, groups, roles, instances, pools, lifetime_seconds } = request;
        let (rules, lifetime) = (self.config.rules.get(), Duration::from_secs(lifetime_seconds));
        if self.config.mode != Mode::Authenticated {
            return Err(without_auth());
        } else if lifetime.is_zero() || lifetime > MAX_INVITATION_LIFETIME {
            return Err(invalid!("an invitation must expire within 30 days").into());
        } else if let Some(name) =
            groups.iter().find(|name| rules.groups.iter().all(|rule| rule.name != **name))
        {
            return Err(invalid!("the server's config has no table for the group {}", quoted(name)).into());
        }
        let grant = if groups.is_empty() {
            Grant::parse(&user, &roles, &instances, &pools)?
        } else {
            groups::grant_of(&rules.groups, &super::user_name(&user)?, &groups, false)?
        };
        let record = v1::Token { kind: TokenKind::Invitation.name(), groups, ..grant.describe() };
        self.tokens.create(record, Some(lifetime), None).await
    }

    /// Extends the life of the caller's token, if that came from a login and a tenth of its life has passed.
    pub async fn renew(&self, caller: &Grant) {
        if let Err(error) = self.tokens.renew(caller, self.config.rules.get().login.lifetime).await {
            tracing::warn!("cannot renew a token of {:?}: {error}", caller.user);
        }
    }

    async fn issue_login(
        &self,
        record: v1::Token,
        used_up: Option<&str>,
    ) -> Result<(Arc<Grant>, String), AuthError> {
        let record = v1::Token { kind: TokenKind::Login.name(), ..record };
        let lifetime = self.config.rules.get().login.lifetime;
        let (_, secret) = self.tokens.create(record, Some(lifetime), used_up).await?;
        Ok((self.grant_of_token(&secret).await?, secret))
    }

    fn check_takes_munge(&self) -> Result<(), AuthError> {
        if self.config.mode != Mode::Authenticated {
            return Err(without_auth());
        }
        if self.config.rules.get().groups.is_empty() {
            return Err(AuthError::NotOffered(
                "this farm lets no Unix group log in. Its operator can add a [groups.NAME] table to the server's config, \
                 or make you an invitation with `headroom invite`".into(),
            ));
        }
        Ok(())
    }

    /// Fails unless the client made `proof` for this very server, and is talking to no other.
    fn check_proof(&self, proof: &v1::LoginProof, own_port: Option<u16>) -> Result<(), AuthError> {
        let is_own_url = |url: ServerUrl| {
            let is_own_host =
                url.is_local() || self.config.hosts.iter().any(|host| host.eq_ignore_ascii_case(url.host()));
            // Any user of a host can listen on another of its ports, but has no certificate for the host's name.
            is_own_host
                && (url.uses_tls() && !url.is_local() || own_port.is_none_or(|port| port == url.port()))
        };
        let why = if !self.challenges.accept(&proof.challenge) {
            "it was made for another server, has been used, or is over a minute old. Log in again".into()
        } else if self
            .tokens
            .pin()
            .map_or_else(|| proof.url.parse().is_ok_and(is_own_url), |pin| pin == proof.pin)
        {
            return Ok(());
        } else {
            format!(
                "it was sent to {}, which this server does not know as its own address. If the address is right, the \
                 farm's operator can add its name to `hosts` in the server's config",
                quoted(&proof.url)
            )
        };
        Err(AuthError::Unauthenticated(format!("the credential is refused: {why}")))
    }
}

fn without_auth() -> AuthError {
    AuthError::NotOffered(
        "this server was started without --auth, so it needs no login. Name it with --server".into(),
    )
}
