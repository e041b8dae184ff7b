//! The Logins service, with which people get tokens for themselves.

use std::sync::Arc;

use headroom_proto::v1::{self, logins_server::Logins};
use tonic::{Request, Response, Status};

use super::{
    Api, Reply,
    admin::{check_may_manage_tokens, check_name_is_free, describe},
    caller_and_message,
};
use crate::{
    auth::{AuthError, Peer, TokenKind},
    cluster,
};

#[tonic::async_trait]
impl Logins for Api {
    async fn greet(&self, request: Request<v1::GreetRequest>) -> Reply<v1::GreetResponse> {
        let credential = self.authenticator.greet(request.into_inner().nonce).await?;
        Ok(Response::new(v1::GreetResponse { credential }))
    }

    async fn log_in(&self, request: Request<v1::LogInRequest>) -> Reply<v1::LogInResponse> {
        let (metadata, extensions, v1::LogInRequest { credential, invitation }) = request.into_parts();
        let peer = extensions.get::<Arc<Peer>>().filter(|_| !cluster::is_forwarded(&metadata.into_headers()));
        let ((grant, secret), how) = if invitation.is_empty() {
            (
                self.authenticator.log_in_with_munge(&credential, peer.map(|peer| peer.own_port())).await?,
                "MUNGE",
            )
        } else {
            (self.authenticator.accept_invitation(invitation.trim()).await?, "an invitation")
        };
        let id = grant.token.as_ref().map_or("", |token| &token.id);
        self.cluster.log_change(&grant, format!("logged in with {how}, and got token {id}")).await;
        Ok(Response::new(v1::LogInResponse { identity: Some(grant.identity()), secret }))
    }

    async fn log_out(&self, request: Request<v1::LogOutRequest>) -> Reply<v1::LogOutResponse> {
        let (caller, _) = caller_and_message(request)?;
        let token = caller.token.as_ref().filter(|token| TokenKind::of(token) == Some(TokenKind::Login));
        let token = token.ok_or_else(|| {
            Status::failed_precondition("this token did not come from a login. An admin can revoke it")
        })?;
        self.authenticator.tokens.revoke(std::slice::from_ref(&token.id), "").await?;
        self.cluster.log_change(&caller, format!("logged out, and revoked token {}", token.id)).await;
        Ok(Response::new(v1::LogOutResponse {}))
    }

    async fn who_am_i(&self, request: Request<v1::WhoAmIRequest>) -> Reply<v1::Identity> {
        let (caller, _) = caller_and_message(request)?;
        if caller.is_anonymous {
            return Err(AuthError::no_token().into());
        }
        Ok(Response::new(caller.identity()))
    }

    async fn invite(&self, request: Request<v1::InviteRequest>) -> Reply<v1::InviteResponse> {
        let (caller, request) = caller_and_message(request)?;
        check_may_manage_tokens(&caller)?;
        check_name_is_free(&request.user)?;
        let (token, secret) = self.authenticator.invite(request).await?;
        self.cluster.log_change(&caller, format!("made invitation {}", describe(&token))).await;
        let url = self.cluster.url.get().map(ToString::to_string).unwrap_or_default();
        Ok(Response::new(v1::InviteResponse { token: Some(token), secret, url }))
    }

    async fn create_link(&self, request: Request<v1::CreateLinkRequest>) -> Reply<v1::CreateLinkResponse> {
        let (caller, _) = caller_and_message(request)?;
        caller.check_client()?;
        let link = self.authenticator.create_link(&caller).await?;
        Ok(Response::new(v1::CreateLinkResponse {
            path: link.map_or("/".into(), |link| format!("/login?link={link}")),
        }))
    }
}
