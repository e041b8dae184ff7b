//! Lets a browser see the pages with no token typed in. A link that works once gives the browser a cookie.

use std::{sync::Arc, time::Duration};

use axum::http::{Method, header, request::Parts};
use headroom_proto::v1;

use super::{AuthError, Authenticator, Grant, token_kind::TokenKind};

const COOKIE: &str = "headroom-session";
const LINK_LIFETIME: Duration = Duration::from_mins(5);
const SESSION_LIFETIME: Duration = Duration::from_hours(12);

impl Authenticator {
    /// Returns the secret of a new link for `caller`, or `None` if the caller got in without a token.
    pub async fn create_link(&self, caller: &Grant) -> Result<Option<String>, AuthError> {
        let Some(parent) = &caller.token else { return Ok(None) };
        let (user, parent_id) = (parent.user.clone(), parent.id.clone());
        let link = v1::Token { kind: TokenKind::Link.name(), user, parent_id, ..Default::default() };
        Ok(Some(self.tokens.create(link, Some(LINK_LIFETIME), None).await?.1))
    }

    /// Uses a link up, and returns the value of the `Set-Cookie` header that begins a session.
    pub async fn open_link(&self, secret: &str) -> Result<String, AuthError> {
        let link = self.tokens.find(secret, &[TokenKind::Link]).await?.and_then(|link| link.token.clone());
        let link = link.ok_or_else(|| {
            AuthError::Unauthenticated(
                "this link has been used, and works only once. Run `headroom web` again".into(),
            )
        })?;
        let session = v1::Token { kind: TokenKind::Session.name(), ..v1::Token::clone(&link) };
        let (_, secret) = self.tokens.create(session, Some(SESSION_LIFETIME), Some(secret)).await?;
        Ok(format!("{COOKIE}={secret}; Max-Age={}; HttpOnly; SameSite=Lax", SESSION_LIFETIME.as_secs()))
    }

    /// Revokes the request's session, if it has one. Returns the value of the `Set-Cookie` header that deletes the cookie.
    pub async fn end_session(&self, request: &Parts) -> Result<String, AuthError> {
        if let Some(secret) = secret_in(request)
            && let Ok(Some(session)) = self.tokens.find(secret, &[TokenKind::Session]).await
            && let Some(token) = &session.token
        {
            self.tokens.revoke(std::slice::from_ref(&token.id), "").await?;
        }
        Ok(format!("{COOKIE}=; Max-Age=0"))
    }

    /// Returns the grant of the token behind the request's cookie, or `None` if the request has no valid session.
    ///
    /// A browser sends a cookie to every port of a host, so a session opens only the pages, whose paths have one segment.
    pub(super) async fn grant_of_session(&self, request: &Parts) -> Result<Option<Arc<Grant>>, AuthError> {
        let is_for_page = request.method == Method::GET && request.uri.path().matches('/').count() == 1;
        let Some(secret) = secret_in(request).filter(|_| is_for_page) else { return Ok(None) };
        let session = self.tokens.find(secret, &[TokenKind::Session]).await.ok().flatten();
        match session.and_then(|session| self.tokens.parent_of(session.token.as_ref()?)) {
            Some(parent) => self.with_current_rules(parent).await.map(Some),
            None => Ok(None),
        }
    }
}

fn secret_in(request: &Parts) -> Option<&str> {
    let headers = request.headers.get_all(header::COOKIE).iter().flat_map(|value| value.to_str());
    headers
        .flat_map(|list| list.split(';'))
        .find_map(|pair| pair.trim().strip_prefix(COOKIE)?.strip_prefix('='))
}
