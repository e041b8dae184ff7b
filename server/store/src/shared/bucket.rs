//! Reads and writes the farm's objects in an S3-compatible bucket.

use std::{ffi::OsString, fmt, time::Duration};

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use headroom_proto::{Invalid, invalid};
use object_store::{
    BackoffConfig, ClientConfigKey, Error, ObjectStore, ObjectStoreExt, RetryConfig, WriteMultipart,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Setting},
    path::Path,
};
use prost::bytes::Bytes;
use tokio::{sync::Semaphore, time::timeout};

use super::outage::outage;
use crate::{
    error::{Result, StoreError},
    reader::Reader,
};

/// The most objects that one request transfers at the same time.
pub const OBJECT_CONCURRENCY: usize = 16;
/// The name of an object that is always there, which shows that a 404 comes from the right bucket.
const MARKER: &str = "FORMAT";
/// The name of the object that says which database owns the others.
const OWNER: &str = "OWNER";
const MAX_OWNER_BYTES: usize = 64 * 1024;
const PART_BYTES: u64 = 8 << 20;
/// The most parts of one upload. S3 allows 10,000.
const MAX_PARTS: u64 = 9000;
/// The memory that all uploads may hold together, in units of [`UNIT_BYTES`].
const MAX_UPLOAD_UNITS: u32 = 256;
const UNIT_BYTES: u64 = 1 << 20;
/// The longest wait for an answer, or for more of one.
const READ_TIMEOUT: Duration = Duration::from_secs(20);
/// The HTTP client cannot tell a slow upload from one that has stalled, so each upload gets the time that it would
/// take at this rate.
const MIN_UPLOAD_BYTES_PER_SECOND: u64 = 32 << 10;

/// The settings of the bucket in which a shared store keeps large blobs.
#[derive(Debug, Clone)]
pub struct BucketConfig {
    /// The bucket's name.
    pub name: String,
    /// The path within the bucket under which the farm's objects are. The path may be empty.
    pub prefix: String,
    /// The URL of the S3-compatible service, if it is not Amazon's.
    pub endpoint: Option<String>,
    /// The bucket's region, if the environment does not give it.
    pub region: Option<String>,
    /// This says whether the host's metadata service may be asked for credentials.
    pub instance_role: bool,
}

pub struct Bucket {
    client: AmazonS3,
    /// A client whose timeouts allow for a long request.
    uploader: AmazonS3,
    root: Path,
    upload_memory: Semaphore,
}

impl fmt::Display for BucketConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "s3://{}/{}", self.name, self.prefix)?;
        self.endpoint.iter().try_for_each(|endpoint| write!(f, " at {endpoint}"))
    }
}

impl BucketConfig {
    /// Builds the general client and the one for uploads, with the `AWS_` settings among `environment`. This blocks,
    /// and does not connect yet.
    pub(super) fn clients(&self, environment: Vec<(OsString, OsString)>) -> Result<[AmazonS3; 2], Invalid> {
        let mut builder = AmazonS3Builder::new();
        // A secret that was read from a file often ends in a newline.
        for (name, value) in environment
            .into_iter()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
        {
            if let (true, Ok(key)) =
                (name.starts_with("AWS_") && !value.trim().is_empty(), name.to_ascii_lowercase().parse())
            {
                if value.trim().contains(char::is_control) {
                    return Err(invalid!("{name} holds more than one line; set it to the value alone"));
                }
                builder = builder.with_config(key, value.trim());
            }
        }
        let has = |keys: &[Setting]| keys.iter().all(|key| builder.get_config_value(key).is_some());
        if !(self.instance_role
            || has(&[Setting::AccessKeyId, Setting::SecretAccessKey])
            || has(&[Setting::WebIdentityTokenFile, Setting::RoleArn])
            || has(&[Setting::ContainerCredentialsRelativeUri])
            || has(&[Setting::ContainerCredentialsFullUri, Setting::ContainerAuthorizationTokenFile]))
        {
            return Err(invalid!(
                "there are no credentials for the bucket. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or on EC2 give --s3-instance-role"
            ));
        }
        for (key, value) in [
            (Setting::Endpoint, &self.endpoint),
            (Setting::S3Endpoint, &self.endpoint),
            (Setting::Region, &self.region),
        ] {
            if let Some(value) = value {
                builder = builder.with_config(key, value);
            }
        }
        // The HTTP client takes the process's TLS provider. Installing one fails only if there is one already.
        _ = headroom_support::tls::provider().install_default();
        let backoff = BackoffConfig { max_backoff: Duration::from_secs(1), ..BackoffConfig::default() };
        let builder = builder
            .with_bucket_name(&self.name)
            .with_allow_http(true)
            // Every object is checked against its hash when it is read.
            .with_unsigned_payload(true)
            .with_retry(RetryConfig { backoff, max_retries: 3, retry_timeout: Duration::from_secs(10) });
        let limit = |key, time: Duration| (Setting::Client(key), format!("{}s", time.as_secs()));
        let build = |limits: &[(Setting, String)]| {
            let builder =
                limits.iter().fold(builder.clone(), |builder, (key, time)| builder.with_config(*key, time));
            builder.build().map_err(|error| invalid!("cannot use --bucket: {error}"))
        };
        Ok([
            build(&[
                limit(ClientConfigKey::Timeout, Duration::from_hours(1)),
                limit(ClientConfigKey::ReadTimeout, READ_TIMEOUT),
            ])?,
            build(&[limit(ClientConfigKey::Timeout, upload_timeout(PART_BYTES))])?,
        ])
    }
}

fn upload_timeout(bytes: u64) -> Duration {
    READ_TIMEOUT + Duration::from_secs(bytes / MIN_UPLOAD_BYTES_PER_SECOND)
}

impl Bucket {
    pub fn new([client, uploader]: [AmazonS3; 2], prefix: &str, farm: &str) -> Self {
        Self {
            client,
            uploader,
            root: Path::from(format!("{prefix}/{farm}")),
            upload_memory: Semaphore::new(MAX_UPLOAD_UNITS as usize),
        }
    }

    pub fn marker(&self) -> Path {
        self.path(MARKER)
    }

    pub async fn is_marked(&self) -> Result<bool> {
        match self.client.head(&self.marker()).await {
            Err(Error::NotFound { .. }) => Ok(false),
            found => found.map(|_| true).map_err(failure),
        }
    }

    pub async fn mark(&self) -> Result<()> {
        self.put(MARKER, &Reader::from_bytes("1\n".into())).await
    }

    pub async fn owner(&self) -> Result<Option<Vec<u8>>> {
        let (Some(mut pieces), mut all) = (self.get(OWNER).await?, Vec::new()) else { return Ok(None) };
        while let Some(piece) = pieces.try_next().await?.filter(|_| all.len() < MAX_OWNER_BYTES) {
            all.extend(piece);
        }
        Ok(Some(all))
    }

    pub async fn set_owner(&self, record: Vec<u8>) -> Result<()> {
        self.put(OWNER, &Reader::from_bytes(record)).await
    }

    /// Streams an object. Returns `None` only if the object is certainly gone.
    pub async fn get(&self, object: &str) -> Result<Option<BoxStream<'static, Result<Bytes>>>> {
        match self.client.get(&self.path(object)).await {
            Ok(found) => Ok(Some(found.into_stream().map_err(failure).boxed())),
            Err(Error::NotFound { .. }) if self.is_marked().await? => Ok(None),
            Err(Error::NotFound { .. }) => Err(outage(
                "bucket",
                &format!("it lacks {}, so it may be starting, or be the wrong one", self.marker()),
            )),
            Err(error) => Err(failure(error)),
        }
    }

    pub async fn put(&self, object: &str, reader: &Reader) -> Result<()> {
        let (path, size) = (self.path(object), reader.size());
        let part = PART_BYTES.max(size.div_ceil(MAX_PARTS));
        let units = u32::try_from(size.min(3 * part).div_ceil(UNIT_BYTES)).unwrap_or(MAX_UPLOAD_UNITS);
        let _memory = self.upload_memory.acquire_many(units.clamp(4, MAX_UPLOAD_UNITS)).await;
        let length = |offset: u64| usize::try_from(part.min(size - offset)).unwrap_or(usize::MAX);
        if size <= part {
            let sent = self.uploader.put(&path, reader.read_at(0, length(0)).await?.into());
            let sent = timeout(upload_timeout(size), sent)
                .await
                .map_err(|_| outage("bucket", "it does not answer"))?;
            return sent.map(drop).map_err(failure);
        }
        let mut parts = WriteMultipart::new_with_chunk_size(
            self.uploader.put_multipart(&path).await.map_err(failure)?,
            length(0),
        );
        let sent = async {
            for offset in (0..size).step_by(length(0)) {
                parts.wait_for_capacity(2).await.map_err(failure)?;
                parts.put(reader.read_at(offset, length(offset)).await?.into());
            }
            Ok(())
        };
        if let Err(error) = sent.await {
            _ = parts.abort().await;
            return Err(error);
        }
        parts.finish().await.map(drop).map_err(failure)
    }

    pub async fn delete(&self, objects: &[String]) -> Result<()> {
        let paths: Vec<_> = objects.iter().map(|object| Ok(self.path(object))).collect();
        let mut outcomes = self.client.delete_stream(stream::iter(paths).boxed());
        while let Some(outcome) = outcomes.next().await {
            match outcome {
                Ok(_) | Err(Error::NotFound { .. }) => {}
                Err(error) => return Err(failure(error)),
            }
        }
        Ok(())
    }

    fn path(&self, object: &str) -> Path {
        self.root.clone().join(object)
    }
}

#[allow(clippy::needless_pass_by_value, reason = "for map_err")]
fn failure(error: Error) -> StoreError {
    let causes = std::iter::successors(Some::<&dyn std::error::Error>(&error), |error| error.source());
    let (whole, root) = (error.to_string(), causes.last().map(ToString::to_string).unwrap_or_default());
    let whole = if whole.contains(&root) { whole } else { format!("{root}: {whole}") };
    // Clients see this message, and the rest of S3's XML may name the key and what it signed.
    let code = whole.split_once("<Code>").and_then(|(_, rest)| rest.split('<').next()).unwrap_or_default();
    outage("bucket", &format!("{}{code}", whole.split('<').next().unwrap_or_default()))
}
