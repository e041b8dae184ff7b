//! Tells the leader who sent a request that another server has authenticated and forwarded.

use std::sync::Arc;

use axum::http::{HeaderValue, header, request::Parts};
use base64::{Engine, prelude::BASE64_STANDARD};
use headroom_proto::v1;
use prost::Message;

use super::{AuthError, Authenticator, Grant, scope::Scope};

const HEADER: &str = "x-headroom-caller";

/// Describes a caller who has no token. Servers of different releases exchange this message, so its tags must stay.
#[derive(Message)]
struct Caller {
    #[prost(message, required, tag = "1")]
    grant: v1::Token,
    #[prost(bool, tag = "2")]
    is_anonymous: bool,
    #[prost(bool, tag = "3")]
    is_bootstrap_admin: bool,
}

impl Authenticator {
    /// Writes the caller into the headers of a request that is about to be forwarded. A token is passed on as it is,
    /// so that revoking it ends the caller's streams.
    pub fn describe_caller(request: &mut Parts) {
        request.headers.remove(HEADER);
        if request.extensions.get::<Arc<Grant>>().is_some_and(|grant| grant.token.is_some()) {
            return;
        }
        request.headers.remove(header::COOKIE);
        request.headers.remove(header::AUTHORIZATION);
        if let Some(grant) = request.extensions.get::<Arc<Grant>>() {
            let caller = Caller {
                grant: grant.describe(),
                is_anonymous: grant.is_anonymous,
                is_bootstrap_admin: grant.is_bootstrap_admin,
            };
            if let Ok(value) = HeaderValue::try_from(BASE64_STANDARD.encode(caller.encode_to_vec())) {
                request.headers.insert(HEADER, value);
            }
        }
    }

    /// Finds the caller of a request that is known to come from another server of this farm. A request that names
    /// no caller is that server's own, and gets a grant with no roles.
    pub async fn authenticate_forwarded(&self, request: &Parts) -> Result<Arc<Grant>, AuthError> {
        if let Some(grant) = self.grant_of_secret(request).await? {
            return Ok(grant);
        }
        let caller = request
            .headers
            .get(HEADER)
            .and_then(|value| Caller::decode(&*BASE64_STANDARD.decode(value).ok()?).ok());
        let Caller { grant, is_anonymous, is_bootstrap_admin } = caller.unwrap_or_default();
        Ok(Arc::new(Grant {
            user: grant.user.into(),
            scopes: vec![Scope {
                roles: grant.roles.iter().flat_map(|role| role.parse()).collect(),
                instances: grant.instances.iter().flat_map(|instance| instance.parse()).collect(),
                pools: grant.action_pools.iter().flat_map(|pool| pool.parse()).collect(),
            }],
            pools: grant.pools.iter().flat_map(|pool| pool.parse()).collect(),
            is_anonymous,
            is_bootstrap_admin: is_bootstrap_admin && !self.tokens.has_operator(),
            ..Grant::default()
        }))
    }
}
