//! Connects to the database and the bucket of a shared store.

use std::ffi::OsString;

use headroom_proto::{ByteSize, invalid};
use headroom_support::try_blocking;

use super::{
    bucket::{Bucket, BucketConfig},
    postgres::{DatabaseConfig, Postgres},
    schema,
};
use crate::error::{Result, StoreError};

/// The settings of a store that several servers share.
#[derive(Debug, Clone)]
pub struct SharedConfig {
    /// The PostgreSQL database, which holds the catalogue, the records and the small entries.
    pub database: DatabaseConfig,
    /// The bucket, which holds the large entries.
    pub bucket: BucketConfig,
    /// The most that the database and the bucket may hold together.
    pub max_size: ByteSize,
}

/// The bucket, and a pool of database connections for each kind of work.
pub struct Connections {
    pub bucket: Bucket,
    /// The pool for clients' requests to the catalogue.
    pub entries: Postgres,
    /// The pool for records, and for the leader's background work.
    pub records: Postgres,
    /// The pool for the leader's lease.
    pub election: Postgres,
}

impl Connections {
    /// Connects to the bucket and the database, and sets them up if they are new.
    pub async fn open(config: &SharedConfig) -> Result<Self> {
        Self::open_with_environment(config, std::env::vars_os().collect()).await
    }

    /// Does the same as [`Self::open`], with the bucket's credentials from `environment`.
    pub async fn open_with_environment(
        config: &SharedConfig,
        environment: Vec<(OsString, OsString)>,
    ) -> Result<Self> {
        let SharedConfig { database, bucket, .. } = config.clone();
        let clients = try_blocking(move || {
            Ok::<_, StoreError>((bucket.clients(environment)?, Postgres::pools(&database, [16, 4, 1])?))
        });
        let (clients, [entries, records, election]) = clients.await?;
        let advise = |advice: &'static str| {
            move |error| match error {
                StoreError::Unavailable(why) => invalid!("{why}. Check {advice}").into(),
                error => error,
            }
        };
        let farm = schema::prepare(&records)
            .await
            .map_err(advise("--database. Its user must be able to create tables"))?;
        let bucket = Bucket::new(clients, &config.bucket.prefix, &farm);
        let about_bucket =
            advise("--bucket, --s3-endpoint, --s3-region and the AWS_ variables. The bucket must exist");
        if !bucket.is_marked().await.map_err(about_bucket)? {
            mark(&bucket, &config.bucket.to_string(), &records).await.map_err(about_bucket)?;
        }
        Ok(Self { bucket, entries, records, election })
    }
}

/// Marks a bucket as the farm's, unless the farm has another. A server on the wrong one would drop every blob as lost.
async fn mark(bucket: &Bucket, name: &str, database: &Postgres) -> Result<()> {
    let claim = "UPDATE headroom_farm SET bucket = coalesce(bucket, $1)
        RETURNING bucket, EXISTS (SELECT FROM headroom_entries WHERE object IS NOT NULL)";
    let found = database
        .read(claim, &[&name], |row| Ok((row.try_get::<_, String>(0)?, row.try_get::<_, bool>(1)?)))
        .await?;
    if let Some((first, _)) = found.iter().find(|(first, has_objects)| first != name || *has_objects) {
        // Another server may have marked it meanwhile.
        return if bucket.is_marked().await? {
            Ok(())
        } else {
            Err(invalid!(
                "{name} lacks {}, so it is not the one that has this database's blobs. The farm began with {first}. Check --bucket. \
                 If that is lost, put any file at that path, and run `headroom cache verify`",
                bucket.marker()
            ).into())
        };
    }
    let marked = bucket.mark().await;
    if marked.is_err() {
        database.rows("UPDATE headroom_farm SET bucket = NULL", &[]).await?;
    }
    marked
}
