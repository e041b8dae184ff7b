//! Telling the scheduler who sent a request that another server has let in.

use std::sync::Arc;

use axum::http::{HeaderValue, header, request::Parts};
use base64::{Engine, prelude::BASE64_STANDARD};
use headroom_proto::v1;
use prost::Message;
use tonic::Status;

use super::{Gate, Grant, Mode, secret};

const HEADER: &str = "x-headroom-caller";

/// A caller who has no token. Servers of different releases exchange this.
#[derive(Message)]
struct Caller {
    #[prost(message, required, tag = "1")]
    rights: v1::Token,
    #[prost(bool, tag = "2")]
    is_anonymous: bool,
    #[prost(bool, tag = "3")]
    is_founder: bool,
}

impl Gate {
    /// A token is passed on as it is, so that to revoke it ends the caller's streams.
    pub fn vouch_for(&self, request: &mut Parts) {
        request.headers.remove(HEADER);
        if self.config.mode == Mode::Authenticated && matches!(secret(&request.headers), Ok(Some(_))) {
            return;
        }
        request.headers.remove(header::AUTHORIZATION);
        if let Some(grant) = request.extensions.get::<Arc<Grant>>() {
            let caller = Caller {
                rights: grant.describe(),
                is_anonymous: grant.is_anonymous,
                is_founder: grant.is_founder,
            };
            if let Ok(value) = HeaderValue::try_from(BASE64_STANDARD.encode(caller.encode_to_vec())) {
                request.headers.insert(HEADER, value);
            }
        }
    }

    /// For a request that is known to come from another server. One that is that server's own may do nothing.
    pub async fn identify_forwarded(&self, request: &Parts) -> Result<Arc<Grant>, Status> {
        if let Some(secret) = secret(&request.headers)? {
            return self.tokens.grant(&secret).await;
        }
        let caller = request
            .headers
            .get(HEADER)
            .and_then(|value| Caller::decode(&*BASE64_STANDARD.decode(value).ok()?).ok());
        let Caller { rights, is_anonymous, is_founder } = caller.unwrap_or_default();
        Ok(Arc::new(Grant {
            user: rights.user.into(),
            roles: rights.roles.iter().flat_map(|role| role.parse()).collect(),
            instances: rights.instances.iter().flat_map(|instance| instance.parse()).collect(),
            pools: rights.pools.iter().flat_map(|pool| pool.parse()).collect(),
            is_anonymous,
            is_founder: is_founder && !self.tokens.has_operator(),
            ..Grant::default()
        }))
    }
}
