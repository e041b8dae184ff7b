//! Connects to a server under test, and times work on it.

use std::{
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use headroom_client::{
    cas::Cas,
    connect::{Connection, ServerUrl, with_transport_settings},
};
use headroom_proto::{ByteSize, Digest, DigestFunction, Instance};
use rand::{Rng, SeedableRng, rngs::Xoshiro256PlusPlus as Random};
use tokio::time::timeout;

use crate::host::Process;

pub const FUNCTION: DigestFunction = DigestFunction::Sha256;

/// How long a server may answer nothing before the benchmark fails.
pub const STALL_TIMEOUT: Duration = Duration::from_mins(1);

const IDLE_TIME: Duration = Duration::from_millis(1200);
const MAX_IDLE_WAIT: Duration = Duration::from_secs(15);

pub type Blob = (Digest, Vec<u8>);

pub fn stall_message() -> String {
    format!("the server answered nothing for {STALL_TIMEOUT:?}. Does it have a worker?")
}

pub fn blob(data: Vec<u8>) -> Blob {
    (FUNCTION.digest(&data), data)
}

/// Returns a generator whose seed no earlier call or run has used, so that no cache has the blobs made from it.
pub fn random() -> Random {
    static NEXT: LazyLock<AtomicU64> = LazyLock::new(|| uuid::Uuid::new_v4().as_u64_pair().0.into());
    Random::seed_from_u64(NEXT.fetch_add(1, Relaxed))
}

/// Returns a blob of `size` random bytes.
pub fn new_blob(size: usize) -> Blob {
    let mut data = vec![0; size];
    random().fill_bytes(&mut data);
    blob(data)
}

/// A server under test.
pub struct Endpoint {
    pub name: String,
    pub connection: Connection,
    /// How long one timed run may go on starting more work.
    pub time_budget: Duration,
    process: Option<Process>,
    address: tonic::transport::Endpoint,
}

/// The measurements of one timed run.
pub struct Sample {
    /// The number of items that were completed.
    pub count: usize,
    pub took: Duration,
    /// The server's CPU time and peak memory, if the server is on this host.
    pub cost: Option<(Duration, ByteSize)>,
}

impl Endpoint {
    /// Connects to the server that `text` names, as `URL` or `NAME=URL`.
    pub async fn connect(text: &str, time_budget: Duration) -> Result<Self> {
        let (name, url) = text.split_once('=').unwrap_or((text, text));
        let url: ServerUrl = url.parse()?;
        let address = tonic::transport::Endpoint::from_shared(url.for_http())?;
        let is_local = ["localhost", "127.0.0.1", "[::1]"].contains(&url.host());
        let port = address.uri().port_u16().filter(|_| is_local);
        let address = with_transport_settings(address);
        let channel = address.connect().await.with_context(|| format!("cannot reach {url}"))?;
        let connection = Connection::remote(channel, None);
        Ok(Self {
            name: name.into(),
            connection,
            time_budget,
            address,
            process: port.and_then(Process::listening_on),
        })
    }

    pub async fn another_connection(&self) -> Result<Connection> {
        Ok(Connection::remote(self.address.connect().await?, None))
    }

    pub fn cas(&self) -> Cas {
        Cas::new(self.connection.clone(), Instance::default(), FUNCTION)
    }

    /// Waits until the server, if it is on this host, has used next to no CPU time for a while. A server may put work off,
    /// as Headroom does the cutting of large blobs, and no later run is to pay for that.
    pub async fn wait_until_idle(&self) {
        let (Some(process), began) = (self.process, Instant::now()) else { return };
        let mut used = Duration::ZERO;
        while began.elapsed() < MAX_IDLE_WAIT && process.cpu().saturating_sub(used) > IDLE_TIME / 20 {
            used = process.cpu();
            tokio::time::sleep(IDLE_TIME).await;
        }
    }

    /// Times `work` on each of `items`, with `concurrency` in flight, until the items or the time budget run out.
    pub async fn time<T, F: Future<Output = Result<()>> + Send + 'static>(
        &self,
        items: impl IntoIterator<Item = T>,
        concurrency: usize,
        work: impl Fn(Connection, T) -> F,
    ) -> Result<Sample> {
        // The disks are synced first, so that no run pays for writing out what an earlier one left.
        tokio::task::spawn_blocking(rustix::fs::sync).await?;
        let before = self.process.inspect(|process| process.reset_peak()).map(Process::cpu);
        let (began, mut count) = (Instant::now(), 0);
        let items = items.into_iter().take_while(|_| began.elapsed() < self.time_budget);
        let mut done =
            stream::iter(items).map(|item| work(self.connection.clone(), item)).buffer_unordered(concurrency);
        while timeout(STALL_TIMEOUT, done.next()).await.with_context(stall_message)?.transpose()?.is_some() {
            count += 1;
        }
        let took = began.elapsed();
        let cost = self
            .process
            .zip(before)
            .map(|(process, before)| (process.cpu().saturating_sub(before), process.peak()));
        Ok(Sample { count, took, cost })
    }
}

/// Wraps `message` in a request that names an invocation, as Bazel does, so that a server which records invocations
/// pays for that.
pub fn with_invocation_id<T>(message: T) -> tonic::Request<T> {
    let metadata = headroom_proto::reapi::RequestMetadata {
        tool_invocation_id: "benchmark".into(),
        ..Default::default()
    };
    let value = tonic::metadata::MetadataValue::from_bytes(&prost::Message::encode_to_vec(&metadata));
    let mut request = tonic::Request::new(message);
    request.metadata_mut().insert_bin("build.bazel.remote.execution.v2.requestmetadata-bin", value);
    request
}
