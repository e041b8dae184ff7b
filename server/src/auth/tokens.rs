//! Tokens. Only a hash of each is stored, and all are in memory too.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::FutureExt;
use headroom_client::pin;
use headroom_proto::{DigestFunction, invalid, quoted, v1};
use headroom_store::{RevisionTracker, SUSPENDED, Store, StoreError, Table};
use headroom_support::clock;
use parking_lot::RwLock;
use ring::rand::{SecureRandom, SystemRandom};
use tonic::Status;

use super::grant::{Grant, user_name};
use crate::api::OrStatus;

const MAX_TOKENS: usize = 50_000;
const MAX_LIFE: Duration = Duration::from_hours(100 * 365 * 24);
/// Lets secret scanners find one that has leaked.
const PREFIX: &str = "headroom";

/// The secret has 192 random bits, so a fast hash with no salt is enough.
type Hash = [u8; 32];

struct Known {
    /// This is what is stored, under the hash.
    record: v1::Token,
    grant: Arc<Grant>,
}

pub struct Tokens {
    store: Store,
    known: RwLock<HashMap<Hash, Known>>,
    freshness: RevisionTracker,
    /// The pin of the farm's own certificate authority, with which each new token ends.
    pin: Option<String>,
}

impl Tokens {
    pub async fn load(store: Store, pin: Option<String>) -> Result<Self, StoreError> {
        let tokens = Self { store, known: RwLock::default(), freshness: RevisionTracker::default(), pin };
        tokens.refresh().await.map(|()| tokens)
    }

    /// Takes in what other servers have changed.
    pub async fn refresh(&self) -> Result<(), StoreError> {
        self.freshness.ensure(&self.store, Table::Tokens, self.read_all()).await
    }

    async fn read_all(&self) -> Result<(), StoreError> {
        let restore = |known: &mut HashMap<Hash, Known>, key: &[u8], record: v1::Token| {
            let (key, suspended) = key.strip_prefix(SUSPENDED).map_or((key, false), |hash| (hash, true));
            let record = v1::Token { suspended, ..record };
            // One that a later version made, with a role that this one lacks, opens nothing.
            if let (Ok(hash), Ok(grant)) =
                (key.try_into(), Grant::parse(&record.user, &record.roles, &record.instances, &record.pools))
            {
                let expires = Some(record.expires_seconds).filter(|end| *end > 0);
                known.insert(hash, Known { record, grant: Arc::new(Grant { expires, ..grant }) });
            }
        };
        let stored = self.store.fold_records(Table::Tokens, Vec::new(), HashMap::new(), restore).await?;
        let mut known = self.known.write();
        // Open streams hold the grants that were there before.
        for (hash, old) in std::mem::replace(&mut *known, stored) {
            match known.get_mut(&hash) {
                Some(kept) => kept.grant = old.grant,
                None => old.grant.revoked.store(true, Relaxed),
            }
        }
        Ok(())
    }

    pub async fn grant(&self, secret: &str) -> Result<Arc<Grant>, Status> {
        let hash = hash(secret);
        let find = || self.known.read().get(&hash).map(|known| (known.grant.clone(), known.record.suspended));
        let mut found = find();
        if found.as_ref().is_none_or(|(_, is_suspended)| *is_suspended) {
            self.refresh().boxed().await.or_status()?;
            found = find();
        }
        let (grant, is_suspended) = found.ok_or_else(|| {
            Status::unauthenticated("the token is not one of this farm's, or has been revoked. Check it, or ask the farm's operator for another")
        })?;
        if is_suspended {
            return Err(Status::unauthenticated(
                "the farm has been restored from a backup, and its tokens are suspended. Its operator can run \
                 `headroom token reinstate`, on the server's host and with no token",
            ));
        }
        grant.check_current().map(|()| grant)
    }

    /// One that has expired counts, so that the passing of time never opens the farm up.
    pub fn has_operator(&self) -> bool {
        self.known.read().values().any(|known| known.grant.is_operator() && !known.record.suspended)
    }

    /// Returns its record and its secret.
    pub async fn create(
        &self,
        mut grant: Grant,
        lifetime: Option<Duration>,
    ) -> Result<(v1::Token, String), Status> {
        if self.known.read().len() >= MAX_TOKENS {
            return Err(Status::resource_exhausted(format!(
                "the farm has {MAX_TOKENS} tokens. Revoke those that have expired"
            )));
        }
        let mut random = [0; 4 + 24];
        SystemRandom::new()
            .fill(&mut random)
            .map_err(|_| Status::internal("the system gave no random bytes"))?;
        let id = hex::encode(&random[..4]);
        let parts = [PREFIX.into(), id.clone(), hex::encode(&random[4..])];
        let secret = parts.into_iter().chain(self.pin.clone()).collect::<Vec<_>>().join("_");
        grant.expires = lifetime.map(|lifetime| clock::now_seconds() + lifetime.min(MAX_LIFE).as_secs());
        let record = v1::Token { id, created_seconds: clock::now_seconds(), ..grant.describe() };
        let _turn = self.freshness.hold().await;
        self.store
            .put_records(Table::Tokens, vec![(hash(&secret).into(), Some(record.clone()))])
            .await
            .or_status()?;
        self.known.write().insert(hash(&secret), Known { record: record.clone(), grant: Arc::new(grant) });
        Ok((record, secret))
    }

    pub fn list(&self) -> Vec<v1::Token> {
        let mut all: Vec<_> = self.known.read().values().map(|known| known.record.clone()).collect();
        all.sort_by(|a, b| (&a.user, a.created_seconds, &a.id).cmp(&(&b.user, b.created_seconds, &b.id)));
        all
    }

    /// Revokes all that are named, or none.
    pub async fn revoke(&self, ids: &[String], user: &str) -> Result<Vec<v1::Token>, Status> {
        if ids.is_empty() == user.is_empty() {
            return Err(invalid!("name either the ids of tokens, or a user").into());
        }
        let (hashes, records) = self.select(ids, user)?;
        // They stop working at once, even if the disk is full. Then this can be tried again.
        for hash in &hashes {
            self.known.read().get(hash).inspect(|known| known.grant.revoked.store(true, Relaxed));
        }
        let keys = hashes.iter().flat_map(|hash| [hash.to_vec(), [SUSPENDED, hash].concat()]);
        let _turn = self.freshness.hold().await;
        self.store
            .put_records(Table::Tokens, keys.map(|key| (key, None::<v1::Token>)).collect())
            .await
            .or_status()?;
        let mut known = self.known.write();
        for hash in &hashes {
            known.remove(hash);
        }
        Ok(records)
    }

    /// Makes the suspended tokens that are named work again, or all of them if none is named.
    pub async fn reinstate(&self, ids: &[String], user: &str) -> Result<Vec<v1::Token>, Status> {
        let _turn = self.freshness.hold().await;
        let (hashes, records) = self.select(ids, user)?;
        let suspended = hashes.into_iter().zip(records).filter(|(_, record)| record.suspended);
        let chosen: Vec<_> =
            suspended.map(|(hash, record)| (hash, v1::Token { suspended: false, ..record })).collect();
        let moves = chosen.iter().flat_map(|(hash, record)| {
            [(hash.to_vec(), Some(record.clone())), ([SUSPENDED, hash].concat(), None)]
        });
        self.store.put_records(Table::Tokens, moves.collect()).await.or_status()?;
        let mut known = self.known.write();
        for (hash, _) in &chosen {
            known.entry(*hash).and_modify(|known| known.record.suspended = false);
        }
        Ok(chosen.into_iter().map(|(_, record)| record).collect())
    }

    /// Finds the tokens with these ids, or those of `user`, or else all. A whole secret may stand for its id.
    fn select(&self, ids: &[String], user: &str) -> Result<(Vec<Hash>, Vec<v1::Token>), Status> {
        let user = (!user.is_empty()).then(|| user_name(user)).transpose()?;
        let id = |text: &String| {
            text.trim().split('_').find(|part| *part != PREFIX).unwrap_or_default().to_ascii_lowercase()
        };
        let ids: Vec<_> = ids.iter().map(id).collect();
        let is_all = ids.is_empty() && user.is_none();
        let is_named = |known: &Known| {
            is_all || ids.contains(&known.record.id) || user.as_ref() == Some(&known.grant.user)
        };
        let (hashes, records): (Vec<Hash>, Vec<_>) = self
            .known
            .read()
            .iter()
            .filter(|(_, known)| is_named(known))
            .map(|(hash, known)| (*hash, known.record.clone()))
            .unzip();
        let absent = ids.iter().find(|id| !records.iter().any(|record| record.id == **id));
        if absent.is_some() || (records.is_empty() && !is_all) {
            // It may be a mistyped secret, so no more than an id's length is repeated.
            let name = absent.map_or_else(
                || format!("of user {}", quoted(&user.unwrap_or_default())),
                |id| quoted(&format!("{id:.8}")),
            );
            return Err(Status::not_found(format!(
                "there is no token {name}. `headroom token list` shows them"
            )));
        }
        Ok((hashes, records))
    }
}

/// The pin is no part of the secret, so a token outlives a change of certificate.
fn hash(secret: &str) -> Hash {
    DigestFunction::Sha256.digest(pin::split(secret).0.as_bytes()).hash
}
