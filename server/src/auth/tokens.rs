//! Makes, checks and revokes tokens. The store holds only a hash of each secret, and memory holds a copy of them all.

use std::{
    cmp::Reverse,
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
    token_kind::TokenKind,
};

const MAX_TOKENS: usize = 50_000;
/// A user has at most this many logins, and as many links and sessions. A newer one displaces the one that expires first.
const MAX_OWN_TOKENS: usize = 16;
/// An expired login or invitation is kept for this long, so that its holder is told that it has expired.
const EXPIRED_KEPT: Duration = Duration::from_hours(7 * 24);
const MAX_LIFETIME: Duration = Duration::from_hours(100 * 365 * 24);
/// Every token starts with this word, which lets secret scanners find a token that has leaked.
const PREFIX: &str = "headroom";

/// The secret has 192 random bits, so a fast hash with no salt is enough.
type Hash = [u8; 32];

#[derive(Clone)]
struct Entry {
    /// The store keeps this record under the hash.
    record: Arc<v1::Token>,
    kind: TokenKind,
    grant: Arc<Grant>,
}

impl Entry {
    /// Parses `record`. Returns `None` if a later release made it, with a kind or a role that this release lacks.
    /// The entry takes the place of `earlier`, and is revoked together with it.
    fn new(record: v1::Token, earlier: Option<&Self>) -> Option<Self> {
        let (kind, pools) = (TokenKind::of(&record)?, [&record.pools[..], &record.action_pools].concat());
        let grant = match kind {
            TokenKind::Link | TokenKind::Session => {
                Grant { user: user_name(&record.user).ok()?, ..Grant::default() }
            }
            _ => Grant::parse(&record.user, &record.roles, &record.instances, &pools).ok()?,
        };
        let (record, revoked) =
            (Arc::new(record), earlier.map(|entry| entry.grant.revoked.clone()).unwrap_or_default());
        Some(Self { grant: Arc::new(Grant { token: Some(record.clone()), revoked, ..grant }), record, kind })
    }

    fn is_operators(&self) -> bool {
        self.grant.is_operator() && self.kind != TokenKind::Invitation
    }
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

    /// Returns the pin of the farm's own certificate authority, if it has one.
    pub fn pin(&self) -> Option<&str> {
        self.pin.as_deref()
    }

    async fn read_all(&self) -> Result<(), StoreError> {
        let restore = |(old, new): &mut (HashMap<Hash, Entry>, HashMap<Hash, Entry>), key: &[u8], record| {
            let (key, suspended) =
                key.strip_prefix(SUSPENDED_TOKEN_PREFIX).map_or((key, false), |hash| (hash, true));
            let Ok(hash) = key.try_into() else { return };
            new.extend(
                Entry::new(v1::Token { suspended, ..record }, old.get(&hash)).map(|entry| (hash, entry)),
            );
        };
        let tables = (self.by_hash.read().clone(), HashMap::new());
        let (old, new) = self.store.fold_records(Table::Tokens, Vec::new(), tables, restore).await?;
        // Open streams hold the old grants.
        for (_, gone) in old.iter().filter(|(hash, _)| !new.contains_key(*hash)) {
            gone.grant.revoked.store(true, Relaxed);
        }
        *self.by_hash.write() = new;
        Ok(())
    }

    /// Returns the grant that `secret` was stored with, or `None` unless it is a token of one of `kinds`. Fails if the
    /// token is suspended or no longer current.
    pub async fn find(&self, secret: &str, kinds: &[TokenKind]) -> Result<Option<Arc<Grant>>, AuthError> {
        let hash = hash(secret);
        let find = || self.by_hash.read().get(&hash).cloned();
        let mut found = find();
        if found.as_ref().is_none_or(|entry| entry.record.suspended || entry.grant.check_current().is_err()) {
            self.refresh().boxed().await?;
            found = find();
        }
        let Some(Entry { record, grant, .. }) = found.filter(|entry| kinds.contains(&entry.kind)) else {
            return Ok(None);
        };
        if record.suspended {
            return Err(AuthError::Unauthenticated(
                "the farm has been restored from a backup, and its tokens are suspended. Its operator can run \
                 `headroom token reinstate`, on the server's host and with no token".into(),
            ));
        }
        grant.check_current().map(|()| Some(grant))
    }

    /// Returns the grant of the token that `session` stands for, if that token still works.
    pub fn parent_of(&self, session: &v1::Token) -> Option<Arc<Grant>> {
        let tokens = self.by_hash.read();
        let parent = tokens
            .values()
            .find(|token| token.record.id == session.parent_id && token.record.user == session.user)?;
        (!parent.record.suspended && parent.grant.check_current().is_ok()).then(|| parent.grant.clone())
    }

    /// Returns whether some token is an admin of all instances. An expired token counts, so that the passing of time
    /// never opens the farm up.
    pub fn has_operator(&self) -> bool {
        self.by_hash.read().values().any(|token| token.is_operators() && !token.record.suspended)
    }

    /// Makes and stores a token like `record`. Returns its record and its secret. The secret `used_up` is deleted in
    /// the same write, and no token is made if it has gone already.
    pub async fn create(
        &self,
        record: v1::Token,
        lifetime: Option<Duration>,
        used_up: Option<&str>,
    ) -> Result<(v1::Token, String), AuthError> {
        let mut random = [0; 4 + 24];
        SystemRandom::new().fill(&mut random).map_err(|_| AuthError::NoRandomness)?;
        let (id, now) = (hex::encode(&random[..4]), clock::now_seconds());
        // Revoking an id must never hit a second token.
        if self.by_hash.read().values().any(|token| token.record.id == id) {
            return Box::pin(self.create(record, lifetime, used_up)).await;
        }
        let parts = [PREFIX.into(), id.clone(), hex::encode(&random[4..])];
        let secret = parts.into_iter().chain(self.pin.clone()).collect::<Vec<_>>().join("_");
        let expires_seconds = lifetime.map_or(0, |lifetime| now + lifetime.min(MAX_LIFETIME).as_secs());
        let record = v1::Token { id, created_seconds: now, expires_seconds, ..record };
        let entry = Entry::new(record.clone(), None).ok_or_else(|| invalid!("that is not a valid token"))?;

        let _no_refresh = self.revision.hold().await;
        let mut removed = self.displaced_by(&entry);
        if let Some(hash) = used_up.map(hash) {
            if self.by_hash.read().get(&hash).is_none_or(|token| token.grant.revoked.load(Relaxed)) {
                return Err(AuthError::Unauthenticated(
                    "that secret works only once, and has just been used".into(),
                ));
            }
            removed.push(hash);
        }
        if self.by_hash.read().len() >= MAX_TOKENS + removed.len() {
            return Err(AuthError::TooManyTokens(MAX_TOKENS));
        }
        let changes = deletions(&removed).chain([(hash(&secret).into(), Some(record.clone()))]);
        self.store.put_records(Table::Tokens, changes.collect()).await?;
        let mut tokens = self.by_hash.write();
        for old in removed.iter().filter_map(|hash| tokens.remove(hash)) {
            old.grant.revoked.store(true, Relaxed);
        }
        tokens.insert(hash(&secret), entry);
        Ok((record, secret))
    }

    /// Returns the tokens to delete when `new` is made: those that have expired, and the excess of its user's own. What
    /// an admin has made stays until it is revoked.
    fn displaced_by(&self, new: &Entry) -> Vec<Hash> {
        let (tokens, now) = (self.by_hash.read(), clock::now_seconds());
        let (mut displaced, mut own) = (Vec::new(), Vec::new());
        for (hash, token) in tokens.iter().filter(|(_, token)| token.kind != TokenKind::Plain) {
            if token.record.expires_seconds + EXPIRED_KEPT.as_secs() < now && !token.is_operators() {
                displaced.push(*hash);
            } else if token.kind == new.kind && token.record.user == new.record.user {
                own.push((Reverse(token.record.expires_seconds), *hash));
            }
        }
        own.sort_unstable();
        displaced.extend(own.into_iter().skip(MAX_OWN_TOKENS - 1).map(|(_, hash)| hash));
        displaced
    }

    /// Makes the caller's token last for `lifetime` from now, if it came from a login and a tenth of that has passed.
    /// Only the leader may call this, since another server could bring back a token that has just been revoked.
    pub async fn renew(&self, caller: &Grant, lifetime: Duration) -> Result<(), StoreError> {
        let is_due = |token: &v1::Token| {
            TokenKind::of(token) == Some(TokenKind::Login)
                && token.expires_seconds <= clock::now_seconds() + lifetime.as_secs() * 9 / 10
        };
        if !caller.token.as_deref().is_some_and(is_due) {
            return Ok(());
        }
        let _no_refresh = self.revision.hold().await;
        let renewed = self.by_hash.read().iter().find_map(|(hash, old)| {
            let is_callers =
                Arc::ptr_eq(&old.grant.revoked, &caller.revoked) && !caller.revoked.load(Relaxed);
            let expires_seconds =
                (is_callers && is_due(&old.record)).then(|| clock::now_seconds() + lifetime.as_secs())?;
            Some((
                *hash,
                Entry::new(v1::Token { expires_seconds, ..v1::Token::clone(&old.record) }, Some(old))?,
            ))
        });
        if let Some((hash, entry)) = renewed {
            self.store
                .put_records(Table::Tokens, vec![(hash.into(), Some(v1::Token::clone(&entry.record)))])
                .await?;
            self.by_hash.write().insert(hash, entry);
        }
        Ok(())
    }

    pub fn list(&self) -> Vec<v1::Token> {
        let mut all: Vec<_> =
            self.by_hash.read().values().map(|token| v1::Token::clone(&token.record)).collect();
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
        let _no_refresh = self.revision.hold().await;
        self.store.put_records(Table::Tokens, deletions(&hashes).collect()).await?;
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
        for (hash, record) in &chosen {
            let entry = Entry::new(record.clone(), tokens.get(hash));
            tokens.extend(entry.map(|entry| (*hash, entry)));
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
            .map(|(hash, token)| (*hash, v1::Token::clone(&token.record)))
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

/// Returns the changes that delete the tokens with these hashes, whether or not they are suspended.
fn deletions(hashes: &[Hash]) -> impl Iterator<Item = (Vec<u8>, Option<v1::Token>)> {
    hashes
        .iter()
        .flat_map(|hash| [hash.to_vec(), [SUSPENDED_TOKEN_PREFIX, hash].concat()])
        .map(|key| (key, None))
}

/// Hashes a token without its pin, so that the token outlives a change of certificate.
fn hash(secret: &str) -> Hash {
    DigestFunction::Sha256.digest(pin::split(secret).0.as_bytes()).hash
}
