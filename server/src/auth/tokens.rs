//! Makes, checks and revokes tokens. The store holds only a hash of each secret, and memory holds a copy of them all.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::FutureExt;
use headroom_client::pin;
use headroom_proto::{DigestFunction, invalid, quoted, v1};
use headroom_store::{RevisionTracker, SUSPENDED_TOKEN_PREFIX, Store, StoreError, Table};
use headroom_support::clock;
use parking_lot::RwLock;
use ring::rand::{SecureRandom, SystemRandom};

use super::{
    AuthError,
    grant::{Grant, user_name},
};

const MAX_TOKENS: usize = 50_000;
const MAX_LIFETIME: Duration = Duration::from_hours(100 * 365 * 24);
/// Every token starts with this word, which lets secret scanners find a token that has leaked.
const PREFIX: &str = "headroom";

/// The secret has 192 random bits, so a fast hash with no salt is enough.
type Hash = [u8; 32];

struct Entry {
    /// The store keeps this record under the hash.
    record: v1::Token,
    grant: Arc<Grant>,
}

/// The farm's tokens.
pub struct Tokens {
    store: Store,
    by_hash: RwLock<HashMap<Hash, Entry>>,
    revision: RevisionTracker,
    /// The pin of the farm's own certificate authority, with which each new token ends.
    pin: Option<String>,
}

impl Tokens {
    pub async fn load(store: Store, pin: Option<String>) -> Result<Self, StoreError> {
        let tokens = Self { store, by_hash: RwLock::default(), revision: RevisionTracker::default(), pin };
        tokens.refresh().await.map(|()| tokens)
    }

    /// Reads the tokens again if another server has changed them.
    pub async fn refresh(&self) -> Result<(), StoreError> {
        self.revision.ensure(&self.store, Table::Tokens, self.read_all()).await
    }

    async fn read_all(&self) -> Result<(), StoreError> {
        let restore = |tokens: &mut HashMap<Hash, Entry>, key: &[u8], record: v1::Token| {
            let (key, suspended) =
                key.strip_prefix(SUSPENDED_TOKEN_PREFIX).map_or((key, false), |hash| (hash, true));
            let record = v1::Token { suspended, ..record };
            // A token is ignored if a later release made it with a role that this release lacks.
            if let (Ok(hash), Ok(grant)) =
                (key.try_into(), Grant::parse(&record.user, &record.roles, &record.instances, &record.pools))
            {
                let expires = Some(record.expires_seconds).filter(|end| *end > 0);
                tokens.insert(hash, Entry { record, grant: Arc::new(Grant { expires, ..grant }) });
            }
        };
        let stored = self.store.fold_records(Table::Tokens, Vec::new(), HashMap::new(), restore).await?;
        let mut tokens = self.by_hash.write();
        // Open streams hold the old grants, so each old grant is either kept or marked as revoked.
        for (hash, old) in std::mem::replace(&mut *tokens, stored) {
            match tokens.get_mut(&hash) {
                Some(kept) => kept.grant = old.grant,
                None => old.grant.revoked.store(true, Relaxed),
            }
        }
        Ok(())
    }

    /// Returns the grant of the token `secret`.
    pub async fn grant(&self, secret: &str) -> Result<Arc<Grant>, AuthError> {
        let hash = hash(secret);
        let find =
            || self.by_hash.read().get(&hash).map(|token| (token.grant.clone(), token.record.suspended));
        let mut found = find();
        if found.as_ref().is_none_or(|(_, is_suspended)| *is_suspended) {
            self.refresh().boxed().await?;
            found = find();
        }
        let (grant, is_suspended) = found.ok_or_else(|| {
            AuthError::Unauthenticated("the token is not one of this farm's, or has been revoked. Check it, or ask the farm's operator for another".into())
        })?;
        if is_suspended {
            return Err(AuthError::Unauthenticated(
                "the farm has been restored from a backup, and its tokens are suspended. Its operator can run \
                 `headroom token reinstate`, on the server's host and with no token".into(),
            ));
        }
        grant.check_current().map(|()| grant)
    }

    /// Returns whether some token is an admin of all instances. An expired token counts, so that the passing of time
    /// never opens the farm up.
    pub fn has_operator(&self) -> bool {
        self.by_hash.read().values().any(|token| token.grant.is_operator() && !token.record.suspended)
    }

    /// Makes and stores a token. Returns its record and its secret.
    pub async fn create(
        &self,
        mut grant: Grant,
        lifetime: Option<Duration>,
    ) -> Result<(v1::Token, String), AuthError> {
        if self.by_hash.read().len() >= MAX_TOKENS {
            return Err(AuthError::TooManyTokens(MAX_TOKENS));
        }
        let mut random = [0; 4 + 24];
        SystemRandom::new().fill(&mut random).map_err(|_| AuthError::NoRandomness)?;
        let id = hex::encode(&random[..4]);
        let parts = [PREFIX.into(), id.clone(), hex::encode(&random[4..])];
        let secret = parts.into_iter().chain(self.pin.clone()).collect::<Vec<_>>().join("_");
        grant.expires = lifetime.map(|lifetime| clock::now_seconds() + lifetime.min(MAX_LIFETIME).as_secs());
        let record = v1::Token { id, created_seconds: clock::now_seconds(), ..grant.describe() };
        let _no_refresh = self.revision.hold().await;
        self.store.put_records(Table::Tokens, vec![(hash(&secret).into(), Some(record.clone()))]).await?;
        self.by_hash.write().insert(hash(&secret), Entry { record: record.clone(), grant: Arc::new(grant) });
        Ok((record, secret))
    }

    pub fn list(&self) -> Vec<v1::Token> {
        let mut all: Vec<_> = self.by_hash.read().values().map(|token| token.record.clone()).collect();
        all.sort_by(|a, b| (&a.user, a.created_seconds, &a.id).cmp(&(&b.user, b.created_seconds, &b.id)));
        all
    }

    /// Revokes the tokens with these ids, or all tokens of `user`. Revokes none if one of the ids is unknown.
    pub async fn revoke(&self, ids: &[String], user: &str) -> Result<Vec<v1::Token>, AuthError> {
        if ids.is_empty() == user.is_empty() {
            return Err(invalid!("name either the ids of tokens, or a user").into());
        }
        let (hashes, records) = self.select(ids, user)?;
        // The tokens stop working at once, even if the disk is full. In that case the caller can try again.
        for hash in &hashes {
            self.by_hash.read().get(hash).inspect(|token| token.grant.revoked.store(true, Relaxed));
        }
        let keys = hashes.iter().flat_map(|hash| [hash.to_vec(), [SUSPENDED_TOKEN_PREFIX, hash].concat()]);
        let _no_refresh = self.revision.hold().await;
        self.store.put_records(Table::Tokens, keys.map(|key| (key, None::<v1::Token>)).collect()).await?;
        let mut tokens = self.by_hash.write();
        for hash in &hashes {
            tokens.remove(hash);
        }
        Ok(records)
    }

    /// Makes the suspended tokens that are named work again, or all of them if none is named.
    pub async fn reinstate(&self, ids: &[String], user: &str) -> Result<Vec<v1::Token>, AuthError> {
        let _no_refresh = self.revision.hold().await;
        let (hashes, records) = self.select(ids, user)?;
        let suspended = hashes.into_iter().zip(records).filter(|(_, record)| record.suspended);
        let chosen: Vec<_> =
            suspended.map(|(hash, record)| (hash, v1::Token { suspended: false, ..record })).collect();
        let moves = chosen.iter().flat_map(|(hash, record)| {
            [(hash.to_vec(), Some(record.clone())), ([SUSPENDED_TOKEN_PREFIX, hash].concat(), None)]
        });
        self.store.put_records(Table::Tokens, moves.collect()).await?;
        let mut tokens = self.by_hash.write();
        for (hash, _) in &chosen {
            tokens.entry(*hash).and_modify(|token| token.record.suspended = false);
        }
        Ok(chosen.into_iter().map(|(_, record)| record).collect())
    }

    /// Finds the tokens with these ids, or those of `user`, or else all. A whole secret may stand for its id.
    fn select(&self, ids: &[String], user: &str) -> Result<(Vec<Hash>, Vec<v1::Token>), AuthError> {
        let user = (!user.is_empty()).then(|| user_name(user)).transpose()?;
        let id = |text: &String| {
            text.trim().split('_').find(|part| *part != PREFIX).unwrap_or_default().to_ascii_lowercase()
        };
        let ids: Vec<_> = ids.iter().map(id).collect();
        let is_all = ids.is_empty() && user.is_none();
        let is_named = |token: &Entry| {
            is_all || ids.contains(&token.record.id) || user.as_ref() == Some(&token.grant.user)
        };
        let (hashes, records): (Vec<Hash>, Vec<_>) = self
            .by_hash
            .read()
            .iter()
            .filter(|(_, token)| is_named(token))
            .map(|(hash, token)| (*hash, token.record.clone()))
            .unzip();
        let absent = ids.iter().find(|id| !records.iter().any(|record| record.id == **id));
        if absent.is_some() || (records.is_empty() && !is_all) {
            // The text may be a mistyped secret, so the error repeats no more of it than the length of an id.
            let name = absent.map_or_else(
                || format!("of user {}", quoted(&user.unwrap_or_default())),
                |id| quoted(&format!("{id:.8}")),
            );
            return Err(AuthError::NoSuchToken(format!(
                "there is no token {name}. `headroom token list` shows them"
            )));
        }
        Ok((hashes, records))
    }
}

/// Hashes a token without its pin, so that the token outlives a change of certificate.
fn hash(secret: &str) -> Hash {
    DigestFunction::Sha256.digest(pin::split(secret).0.as_bytes()).hash
}
