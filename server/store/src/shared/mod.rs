//! A store that several servers share: entries and records in PostgreSQL, and large blobs in a bucket.
//!
//! PostgreSQL alone says what exists, and every look-up asks it. The local store keeps copies of objects, under
//! their digests. Only the scheduler evicts, since only it knows what is pinned.

mod bucket;
mod catalog;
mod chores;
mod janitor;
mod lease;
mod ownership;
mod postgres;
mod reads;
mod records;
mod schema;
mod tls;
mod transfer;
mod writes;

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use headroom_proto::{ByteSize, InstancePattern, invalid};
use headroom_support::{clock, text, try_blocking};
use tokio::sync::RwLock;

use bucket::Bucket;
pub use bucket::BucketConfig;
pub use lease::{Candidate, LeaderLease};
use ownership::{Deletable, Ownership};
pub use ownership::{Provenance, adopt};
use postgres::{DatabaseConfig, Postgres};
pub use transfer::migrate;

use super::{Result, Store, StoreError, bounds::Bounds, pins::Pins};

/// How many objects one request moves at once.
const OBJECTS_AT_ONCE: usize = 16;
const COMPLAINT_GAP: Duration = Duration::from_secs(10);

#[derive(Debug, Clone)]
pub struct SharedConfig {
    pub database: DatabaseConfig,
    pub bucket: BucketConfig,
    pub max_size: ByteSize,
}

pub struct Shared {
    pub bounds: Bounds,
    pub pins: Pins,
    pub cache: Store,
    bucket: Bucket,
    entries: Postgres,
    records: Postgres,
    election: Postgres,
    /// Written for the length of a round of eviction.
    evicting: RwLock<()>,
    fetches: reads::Fetches,
    evicted: AtomicU64,
    evicted_early: AtomicU64,
}

impl Shared {
    /// Sets up the database and the bucket, if they are new. No directory becomes a cache unless they work.
    pub async fn open(
        cache: impl Future<Output = Result<Store>>,
        config: SharedConfig,
        quotas: Vec<(InstancePattern, ByteSize)>,
    ) -> Result<Self> {
        let (bucket, [entries, records, election]) = connect(&config).await?;
        if (Ownership { database: &records, bucket: &bucket }).check().await? == Deletable::Newer {
            tracing::warn!(
                "the bucket has objects from before it knew its database, and they are never deleted. If this is the \
                 farm's own database and not a copy, run `headroom adopt original` once, with this server's flags"
            );
        }
        let cache = cache.await?;
        let (pins, evicting, fetches, evicted, evicted_early) = Default::default();
        let bounds = Bounds { limit: config.max_size.0, quotas, flag: "--bucket-size" };
        Ok(Self {
            bounds,
            pins,
            cache,
            bucket,
            entries,
            records,
            election,
            evicting,
            fetches,
            evicted,
            evicted_early,
        })
    }

    fn ownership(&self) -> Ownership<'_> {
        Ownership { database: &self.records, bucket: &self.bucket }
    }
}

/// Connects to the bucket and the database, and sets them up if they are new. The pools are for entries, records and
/// the election.
async fn connect(config: &SharedConfig) -> Result<(Bucket, [Postgres; 3])> {
    let settings = config.clone();
    let clients = try_blocking(move || {
        Ok::<_, StoreError>((settings.bucket.clients()?, Postgres::pools(&settings.database, [16, 4, 1])?))
    });
    let (clients, pools) = clients.await?;
    let advise = |advice: &'static str| {
        move |error| match error {
            StoreError::Unavailable(why) => invalid!("{why}. Check {advice}").into(),
            error => error,
        }
    };
    let farm = schema::prepare(&pools[1])
        .await
        .map_err(advise("--database. Its user must be able to create tables"))?;
    let bucket = Bucket::new(clients, &config.bucket.prefix, &farm);
    let about_bucket =
        advise("--bucket, --s3-endpoint, --s3-region and the AWS_ variables. The bucket must exist");
    if !bucket.is_marked().await.map_err(about_bucket)? {
        mark(&bucket, &config.bucket.to_string(), &pools[1]).await.map_err(about_bucket)?;
    }
    Ok((bucket, pools))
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

/// The error for a failure of the database or the bucket. A few of them are logged.
fn outage(service: &str, why: &str) -> StoreError {
    static LAST_COMPLAINT: AtomicU64 = AtomicU64::new(0);
    let message = format!("the farm's {service} failed: {}", text::shortened(&text::one_line(why), 700));
    let now = clock::now_micros();
    let is_due = |last| (Duration::from_micros(now.abs_diff(last)) > COMPLAINT_GAP).then_some(now);
    if LAST_COMPLAINT.fetch_update(Relaxed, Relaxed, is_due).is_ok() {
        tracing::warn!("{message}");
    }
    StoreError::Unavailable(message)
}
