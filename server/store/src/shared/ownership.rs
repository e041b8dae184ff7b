//! Decides which database owns the farm's objects. A copy of the database names the same objects, and would delete
//! them.
//!
//! The bucket's `OWNER` object identifies the database, which reveals a dump that has been restored. A snapshot of the
//! disk has the same identity, so the leader also keeps adding random stamps to the database, and puts each in `OWNER`
//! one interval later. A snapshot soon lacks the bucket's stamp, while a replica that takes over has it.

use std::time::Duration;

use headroom_proto::invalid;
use headroom_support::clock;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{
    bucket::Bucket,
    connections::{Connections, SharedConfig},
    postgres::{Postgres, failure},
};
use crate::{
    error::{Result, StoreError},
    record_store::SUSPENDED_TOKEN_PREFIX,
};

/// The leader adds a stamp this often. A replica that lags by more is taken for a restored database.
const STAMP_INTERVAL: Duration = Duration::from_secs(10);
/// A database that has started since the last stamp may be a new snapshot, so it waits this long for its original to
/// publish another stamp.
const RESTART_GRACE_PERIOD: Duration = Duration::from_secs(35);
/// The names of objects begin with this if the bucket had an `OWNER` when they were made.
pub const OBJECT_PREFIX: &str = "o";

/// Reads the database's identity. A table gets a new id when it is restored, and a database when it is copied.
const IDENTITY: &str = "
    SELECT (SELECT oid FROM pg_database WHERE datname = current_database()) || '/' || 'headroom_farm'::regclass::oid,
      current_database()::text, extract(epoch FROM pg_postmaster_start_time())::text";
/// Asks whether the cluster's id may be read. Some hosted services keep it from their users.
const CAN_READ_CLUSTER_ID: &str = "SELECT has_function_privilege('pg_control_system()', 'EXECUTE')";
const CLUSTER_ID: &str = "SELECT '/' || system_identifier FROM pg_control_system()";
const HAS_STAMP: &str = "SELECT FROM headroom_records WHERE kind = 'stamps' AND key = $1";
const ADD_STAMP: &str = "INSERT INTO headroom_records VALUES ('stamps', $1, '')";
/// Deletes all but the newest stamps and the published one. Stamps sort by their age. Many are kept, since the bucket
/// may yet be given one that a former leader sent late.
const DROP_STAMPS: &str = "
    DELETE FROM headroom_records WHERE kind = 'stamps' AND key <> $1
      AND key NOT IN (SELECT key FROM headroom_records WHERE kind = 'stamps' ORDER BY key DESC LIMIT 1000)";
const HAS_OBJECTS: &str = "
    SELECT EXISTS (SELECT FROM headroom_entries WHERE object IS NOT NULL) OR EXISTS (SELECT FROM headroom_strays)";
const SUSPEND_TOKENS: &str = "
    UPDATE headroom_records SET key = $1 || key WHERE kind = 'tokens' AND position($1 IN key) <> 1";
/// Clears the journal and the lease of an adopted database. No worker will report to it, and its original's leader is
/// not its own.
const CLEAR_LEADER_STATE: &str = "
    DELETE FROM headroom_records WHERE kind = 'journal'; UPDATE headroom_scheduler SET expires = 'epoch';
    UPDATE headroom_revisions SET revision = revision + 1";
/// Gives a copy a place of its own in the bucket, and forgets the original's objects.
const DETACH_COPY: &str = "
    DELETE FROM headroom_entries WHERE object IS NOT NULL; DELETE FROM headroom_strays;
    UPDATE headroom_farm SET id = replace(gen_random_uuid()::text, '-', ''), bucket = NULL";

/// The origin of a database, as the operator states it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Provenance {
    /// The farm's one database, with nothing lost, as after an upgrade or a move
    Original,
    /// A backup that takes the place of the farm's database. Its tokens are suspended
    Restored,
    /// A copy that is to be a separate farm, as for staging. Its tokens are suspended
    Copy,
}

/// The contents of `OWNER`.
#[derive(Clone, Serialize, Deserialize)]
struct Owner {
    #[serde(flatten)]
    database: Identity,
    stamp: String,
    stamped_at_seconds: u64,
    /// This says whether the database owns the objects without [`OBJECT_PREFIX`]. The value is false if the farm had
    /// objects before it had an owner, and no one has said that this database is their owner.
    owns_older_objects: bool,
}

#[derive(Clone, Serialize, Deserialize)]
struct Identity {
    id: String,
    name: String,
    started: String,
}

/// A database and the part of a bucket that it names.
pub struct Ownership<'a> {
    pub database: &'a Postgres,
    pub bucket: &'a Bucket,
}

/// The objects that the database may delete just now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Deletable {
    None,
    /// Only the objects whose names have [`OBJECT_PREFIX`].
    Newer,
    All,
}

impl Ownership<'_> {
    /// Returns which objects the database may delete, and fails unless it owns them. The database becomes the owner of
    /// a bucket that has none.
    pub async fn check(&self) -> Result<Deletable> {
        let (owner, own) = self.verified_owner().await?;
        Ok(match owner {
            _ if owner.database.started != own.started => Deletable::None,
            Owner { owns_older_objects: false, .. } => Deletable::Newer,
            _ => Deletable::All,
        })
    }

    /// Keeps the bucket's stamp fresh. Returns, with the reason, only when the database turns out not to be the owner.
    pub async fn keep_renewing(&self) -> String {
        let (began, mut pending) = (tokio::time::Instant::now(), None);
        loop {
            match self.renew(pending.take(), began.elapsed() >= RESTART_GRACE_PERIOD).await {
                Ok(stamp) => pending = stamp,
                Err(StoreError::Invalid(why)) => return why.0,
                // An outage has been logged where it happened.
                Err(_) => {}
            }
            tokio::time::sleep(STAMP_INTERVAL).await;
        }
    }

    /// Publishes the stamp that the previous call added, and returns the next one.
    async fn renew(&self, pending: Option<String>, has_waited: bool) -> Result<Option<String>> {
        let (owner, own) = self.verified_owner().await?;
        self.database.rows(DROP_STAMPS, &[&owner.stamp.as_bytes()]).await?;
        if let Some(stamp) = pending.filter(|_| has_waited || owner.database.started == own.started)
            && self.has_stamp(&stamp).await?
        {
            self.publish(own, stamp, owner.owns_older_objects).await?;
        }
        self.add_stamp().await.map(Some)
    }

    async fn verified_owner(&self) -> Result<(Owner, Identity)> {
        let own = self.identity().await?;
        let Some(stored) = self.bucket.owner().await? else {
            let has_objects = self.database.column(HAS_OBJECTS, &[]).await?.contains(&true);
            return Ok((self.publish(own.clone(), self.add_stamp().await?, !has_objects).await?, own));
        };
        let difference = match serde_json::from_slice::<Owner>(&stored) {
            Ok(owner) if owner.database.id == own.id && self.has_stamp(&owner.stamp).await? => {
                return Ok((owner, own));
            }
            Ok(Owner { database, stamped_at_seconds, .. }) => {
                let age = humantime::format_duration(Duration::from_secs(
                    clock::now_seconds().saturating_sub(stamped_at_seconds),
                ));
                let which = if database.id == own.id { "a later state of" } else { "another database," };
                format!("They belong to {which} \"{}\", which used them {age} ago", database.name)
            }
            Err(_) => "The bucket's record of their owner is damaged".into(),
        };
        Err(invalid!(
            "the database \"{}\" does not own the farm's objects in the bucket, and might delete some that are in use. \
             {difference}. Say what this one is, with the server's flags:\n  \
             headroom adopt copy       if it is to be a separate farm, as for staging\n  \
             headroom adopt restored   if it is a backup, and the farm's servers have all left the other\n  \
             headroom adopt original   if it is the farm's own, moved or upgraded with nothing lost",
            own.name
        )
        .into())
    }

    /// Fails if what the operator says of the database would take a live farm's objects from it.
    async fn check_claim(&self, own: &Identity, provenance: Provenance) -> Result<()> {
        let recorded = async || {
            let stored = self.bucket.owner().await?;
            Ok::<_, StoreError>(stored.and_then(|stored| serde_json::from_slice::<Owner>(&stored).ok()))
        };
        let mut other = recorded().await?;
        if let Some(owner) = other.as_ref().filter(|owner| owner.database.id == own.id)
            && self.has_stamp(&owner.stamp).await?
        {
            other = None;
        }
        match (other, provenance) {
            (None, Provenance::Copy) => Err(invalid!(
                "the database \"{}\" owns its objects, so it is no copy. Check --database. If it is one all the same, run \
                 `headroom adopt original` on the farm's own database, start that farm's server, and try again in a minute",
                own.name
            )
            .into()),
            (Some(owner), Provenance::Original | Provenance::Restored) => {
                let age = Duration::from_secs(clock::now_seconds().saturating_sub(owner.stamped_at_seconds));
                tokio::time::sleep((STAMP_INTERVAL + STAMP_INTERVAL / 2).saturating_sub(age)).await;
                if recorded().await?.is_some_and(|later| later.stamp == owner.stamp) {
                    return Ok(());
                }
                let name = owner.database.name;
                Err(invalid!("a server is using these objects with the database \"{name}\". Stop it, and try again").into())
            }
            _ => Ok(()),
        }
    }

    async fn identity(&self) -> Result<Identity> {
        let parse = |row: &tokio_postgres::Row| {
            Ok(Identity { id: row.try_get(0)?, name: row.try_get(1)?, started: row.try_get(2)? })
        };
        let mut own =
            self.database.read(IDENTITY, &[], parse).await?.pop().ok_or_else(|| invalid!("no database"))?;
        if self.database.column(CAN_READ_CLUSTER_ID, &[]).await?.contains(&true) {
            own.id += &self.database.column::<String>(CLUSTER_ID, &[]).await?.concat();
        }
        Ok(own)
    }

    async fn has_stamp(&self, stamp: &str) -> Result<bool> {
        Ok(!self.database.rows(HAS_STAMP, &[&stamp.as_bytes()]).await?.is_empty())
    }

    async fn add_stamp(&self) -> Result<String> {
        let stamp = Uuid::now_v7().simple().to_string();
        self.database.rows(ADD_STAMP, &[&stamp.as_bytes()]).await.map(|_| stamp)
    }

    async fn publish(&self, database: Identity, stamp: String, owns_older_objects: bool) -> Result<Owner> {
        let owner = Owner { database, stamp, stamped_at_seconds: clock::now_seconds(), owns_older_objects };
        self.bucket.set_owner(serde_json::to_vec(&owner).unwrap_or_default()).await.map(|()| owner)
    }
}

/// Makes the database the owner of the farm's objects, or a separate farm, as `provenance` says. Returns how many
/// tokens that suspended.
pub async fn adopt(config: SharedConfig, provenance: Provenance) -> Result<u64> {
    let Connections { bucket, records: database, .. } = Connections::open(&config).await?;
    let (ownership, mut suspended) = (Ownership { database: &database, bucket: &bucket }, 0);
    let own = ownership.identity().await?;
    ownership.check_claim(&own, provenance).await?;
    if provenance != Provenance::Original {
        let mut client = database.connection().await?;
        let transaction = client.transaction().await.map_err(failure)?;
        transaction.batch_execute("SET LOCAL statement_timeout = 0").await.map_err(failure)?;
        suspended = transaction.execute(SUSPEND_TOKENS, &[&SUSPENDED_TOKEN_PREFIX]).await.map_err(failure)?;
        transaction.batch_execute(CLEAR_LEADER_STATE).await.map_err(failure)?;
        if provenance == Provenance::Copy {
            transaction.batch_execute(DETACH_COPY).await.map_err(failure)?;
        }
        transaction.commit().await.map_err(failure)?;
    }
    if provenance != Provenance::Copy {
        ownership.publish(own, ownership.add_stamp().await?, true).await?;
    }
    Ok(suspended)
}
