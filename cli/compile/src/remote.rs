//! Gets the result of a compile's action from the farm, and writes its outputs where the local compiler would.

use std::{
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
    time::{Duration, Instant},
};

use backon::{ExponentialBuilder, Retryable};
use headroom_client::{
    cas::{Cas, CasError},
    connect::{ConnectArgs, Connection, describe},
    execution::{Execution, Update, is_transient},
};
use headroom_proto::{
    Digest, DigestFunction, Instance, PoolName, batch,
    reapi::{self, ActionResult, action_cache_client::ActionCacheClient},
    wire,
};
use headroom_support::try_blocking;
use prost::Message;
use tempfile::NamedTempFile;
use tonic::{Code, Request, Status, metadata::BinaryMetadataValue};

use crate::action::{Action, Source};

const FUNCTION: DigestFunction = DigestFunction::Sha256;
/// A farm that has never answered is given up on soon, so that a build away from the farm is not held up.
const FIRST_CONTACT: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(100)).with_max_times(2);
/// A first call that has failed this slowly is not repeated, since the farm is frozen or its host is off.
const SLOW_FAILURE: Duration = Duration::from_secs(4);
/// A farm that has answered is retried for about a minute, which outlasts a restart.
const RETRIES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(250))
    .with_max_delay(Duration::from_secs(4))
    .with_jitter()
    .with_max_times(14);

/// The farm and the pool to compile on.
pub struct Target {
    /// The server's address, and the user's credentials.
    pub connect: ConnectArgs,
    /// The instance whose cache is used.
    pub instance: Instance,
    /// The pool, or `None` for the farm's choice.
    pub pool: Option<PoolName>,
}

/// Why a compile has no result from the farm.
pub enum RemoteError {
    /// The compile should run on this host, for this reason.
    Unsuitable(String),
    /// The build should fail.
    Failed(Status),
}

/// A connection to the farm, for one compile.
pub struct Farm<'a> {
    target: &'a Target,
    connection: Connection,
    cas: Cas,
    metadata: BinaryMetadataValue,
}

impl<'a> Farm<'a> {
    pub async fn connect(target: &'a Target, metadata: &reapi::RequestMetadata) -> Result<Self, RemoteError> {
        let connection = target.connect.connect().await.map_err(|error| RemoteError::Failed(error.into()))?;
        let cas = Cas::new(connection.clone(), target.instance.clone(), FUNCTION);
        Ok(Self {
            target,
            connection,
            cas,
            metadata: BinaryMetadataValue::from_bytes(&metadata.encode_to_vec()),
        })
    }

    /// Returns the cached result of `action`, or else runs it.
    pub async fn result_of(&self, action: &Action) -> Result<ActionResult, RemoteError> {
        let encoded = action.encode(self.target.pool.as_ref());
        let digest = FUNCTION.digest(&encoded);
        let began = Instant::now();
        let may_retry = |status: &Status| is_transient(status) && began.elapsed() < SLOW_FAILURE;
        let result = match (|| self.look_up(digest)).retry(FIRST_CONTACT).when(may_retry).await {
            Err(status) if status.code() == Code::NotFound => {
                let execute = || async {
                    self.upload(action, (digest, &encoded)).await.map_err(to_status)?;
                    self.execute(digest).await
                };
                execute.retry(RETRIES).when(may_pass).await
            }
            found => found,
        };
        result.map_err(|status| self.classify(status))
    }

    /// Writes the outputs of `result`, and prints its logs. Returns false, and does neither, if an output is not what a
    /// local compile would give.
    pub async fn deliver(&self, action: Action, result: &ActionResult) -> Result<bool, RemoteError> {
        let mut fetched = Vec::new();
        for output in &result.output_files {
            let Some(path) = action.outputs.get(&output.path).cloned() else { continue };
            let digest = FUNCTION
                .parse(output.digest.as_ref(), "output")
                .map_err(|error| self.classify(error.into()))?;
            let fetch = || async { self.fetch(digest, &path).await.map_err(to_status) };
            fetched.push((
                fetch.retry(RETRIES).when(is_transient).await.map_err(|status| self.classify(status))?,
                path,
            ));
        }
        let (stdout, stderr) =
            (self.log(result.stdout_digest.as_ref()).await?, self.log(result.stderr_digest.as_ref()).await?);
        let deliver = move || {
            for (file, _) in &fetched {
                if action.layout.shows_in(file.reopen()?)? {
                    return Ok(false);
                }
            }
            let is_complete = !fetched.is_empty();
            fetched.into_iter().try_for_each(|(file, path)| file.persist(path).map(drop))?;
            io::stdout().write_all(&action.layout.restore(stdout))?;
            io::stderr().write_all(&action.layout.restore(stderr))?;
            io::Result::Ok(is_complete)
        };
        try_blocking(deliver).await.map_err(|error| self.classify(to_status(error.into())))
    }

    /// Reads what an action has printed.
    pub async fn log(&self, digest: Option<&reapi::Digest>) -> Result<Vec<u8>, RemoteError> {
        let Some(digest) = FUNCTION.parse(digest, "log").ok().filter(|digest| !digest.is_empty()) else {
            return Ok(Vec::new());
        };
        let read = || async { self.cas.read(digest).await.map_err(to_status) };
        read.retry(RETRIES).when(is_transient).await.map_err(|status| self.classify(status))
    }

    async fn look_up(&self, action: Digest) -> Result<ActionResult, Status> {
        let request = self.request(reapi::GetActionResultRequest {
            instance_name: self.target.instance.as_str().into(),
            action_digest: Some(action.to_wire()),
            ..Default::default()
        });
        Ok(ActionCacheClient::new(self.connection.clone()).get_action_result(request).await?.into_inner())
    }

    /// Uploads those blobs of `action` that the farm lacks, and the action's own `message`.
    async fn upload(&self, action: &Action, message: (Digest, &[u8])) -> Result<(), CasError> {
        let missing = self.cas.find_missing(&action.blobs.keys().copied().collect::<Vec<_>>()).await?;
        let sources =
            missing.into_iter().filter_map(|digest| Some((digest, action.blobs.get(&digest)?.clone())));
        let sources: Vec<_> = sources.chain([(message.0, Source::Memory(message.1.into()))]).collect();
        for group in batch::batches(sources, |(digest, _)| digest.size) {
            let read = |(digest, source)| match source {
                Source::File(path) => fs::read(path).map(|data| (digest, data)),
                Source::Memory(data) => Ok((digest, data)),
            };
            self.cas
                .write(try_blocking(move || group.into_iter().map(read).collect::<io::Result<_>>()).await?)
                .await?;
        }
        Ok(())
    }

    async fn execute(&self, action: Digest) -> Result<ActionResult, Status> {
        let request = self.request(reapi::ExecuteRequest {
            instance_name: self.target.instance.as_str().into(),
            action_digest: Some(action.to_wire()),
            ..Default::default()
        });
        let mut execution = Execution::start(self.connection.clone(), request).await?;
        let response = loop {
            if let Update::Done(response) = execution.next().await? {
                break response;
            }
        };
        match response.status.filter(|status| status.code != 0) {
            // Details list blobs that have been evicted since they were uploaded.
            Some(status) if !status.details.is_empty() => Err(Status::aborted(status.message)),
            Some(status) if status.code == Code::Cancelled as i32 => {
                Err(Status::failed_precondition(status.message))
            }
            Some(status) => Err(Status::new(status.code.into(), status.message)),
            None => response.result.ok_or_else(|| Status::data_loss("the farm sent no result")),
        }
    }

    /// Downloads a blob to a temporary file beside `path`.
    async fn fetch(&self, digest: Digest, path: &Path) -> Result<NamedTempFile, CasError> {
        let dir = path.parent().unwrap_or(path).join(".");
        let create =
            move || tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(dir);
        let file = try_blocking(create).await?;
        self.cas.read_into(digest, &mut tokio::fs::File::from_std(file.as_file().try_clone()?)).await?;
        Ok(file)
    }

    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.metadata_mut().insert_bin(wire::REQUEST_METADATA_HEADER, self.metadata.clone());
        request
    }

    /// Decides whether a failure leaves the compile to this host. A lack of memory, a cancellation and a lack of
    /// permission do not.
    fn classify(&self, status: Status) -> RemoteError {
        let why = describe(&status);
        match status.code() {
            _ if may_pass(&status) => {
                RemoteError::Unsuitable(format!("{} is not available: {why}", self.target.connect.url()))
            }
            Code::InvalidArgument | Code::DataLoss => {
                RemoteError::Unsuitable(format!("the farm cannot compile it: {why}"))
            }
            _ => RemoteError::Failed(status),
        }
    }
}

/// Returns whether uploading and executing again may help.
fn may_pass(status: &Status) -> bool {
    is_transient(status)
        || [Code::Aborted, Code::ResourceExhausted].contains(&status.code())
        || status.code() == Code::FailedPrecondition && !status.details().is_empty()
}

fn to_status(error: CasError) -> Status {
    match error {
        CasError::Rpc(status) => status,
        error => Status::data_loss(error.to_string()),
    }
}
