//! A REAPI client for tests. It keeps gRPC's default message limit of 4 MiB, as Bazel does.

use headroom_client::{
    cas::Cas,
    connect::{ConnectArgs, Connection},
};
use headroom_proto::{
    ByteSize,
    google::{
        bytestream::byte_stream_client::ByteStreamClient,
        longrunning::{Operation, operation},
    },
    reapi::{
        ActionResult, ExecuteResponse, action_cache_client::ActionCacheClient,
        content_addressable_storage_client::ContentAddressableStorageClient,
        execution_client::ExecutionClient, execution_stage::Value as Stage,
    },
    v1::{self, admin_client::AdminClient},
};
use tonic::{Status, Streaming};

use super::{Code, Digest, DigestFunction, Job, Message, WAIT_TIMEOUT, reapi};

/// Returns a SHA-256 digest and its blob: `size` bytes that depend on `seed` and do not compress.
pub fn blob(seed: u64, size: usize) -> (Digest, Vec<u8>) {
    let mut state = seed.wrapping_mul(0x9E37_79B9_7F4A_7C15) | 1;
    let mut data = Vec::with_capacity(size + 8);
    while data.len() < size {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        data.extend_from_slice(&state.to_le_bytes());
    }
    data.truncate(size);
    (DigestFunction::Sha256.digest(&data), data)
}

/// A client of one instance of a farm. A method that returns no `Result` panics if its call fails.
#[derive(Clone)]
pub struct Client {
    /// The connection, which clones of this client share.
    pub connection: Connection,
    /// The instance name that requests carry. It is empty at first.
    pub instance: String,
    /// The digest function that requests use. It is SHA-256 at first.
    pub function: DigestFunction,
}

impl Client {
    /// Connects to `url` with no credentials.
    pub async fn connect(url: &str) -> Self {
        Self::new(&ConnectArgs { server: Some(url.parse().unwrap()), ..Default::default() }).await
    }

    /// Connects with the address, token and certificates in `arguments`.
    pub async fn new(arguments: &ConnectArgs) -> Self {
        Self {
            connection: arguments.connect().await.unwrap(),
            instance: String::new(),
            function: DigestFunction::Sha256,
        }
    }

    /// Returns a client of the instance `instance`, on the same connection.
    pub fn of(&self, instance: &str) -> Self {
        Self { instance: instance.into(), ..self.clone() }
    }

    /// Returns the product's own CAS client, which chooses between batch calls and ByteStream.
    pub fn cas(&self) -> Cas {
        Cas::new(self.connection.clone(), self.instance.parse().unwrap(), self.function)
    }

    /// Returns the generated client of the ContentAddressableStorage service.
    pub fn raw_cas(&self) -> ContentAddressableStorageClient<Connection> {
        ContentAddressableStorageClient::new(self.connection.clone())
    }

    /// Returns the generated client of the ByteStream service.
    pub fn byte_stream(&self) -> ByteStreamClient<Connection> {
        ByteStreamClient::new(self.connection.clone())
    }

    /// Returns the generated client of the ActionCache service.
    pub fn action_cache(&self) -> ActionCacheClient<Connection> {
        ActionCacheClient::new(self.connection.clone())
    }

    /// Returns the generated client of the Execution service.
    pub fn execution(&self) -> ExecutionClient<Connection> {
        ExecutionClient::new(self.connection.clone())
    }

    /// Returns the generated client of Headroom's Admin service.
    pub fn admin(&self) -> AdminClient<Connection> {
        AdminClient::new(self.connection.clone())
    }

    /// Returns the farm's status, as this instance sees it.
    pub async fn status(&self) -> v1::FarmStatus {
        let request = v1::GetStatusRequest { instance: self.instance.clone() };
        self.admin().get_status(request).await.unwrap().into_inner()
    }

    /// Uploads `data` to the CAS, and returns its digest.
    pub async fn put(&self, data: impl Into<Vec<u8>>) -> Digest {
        let data = data.into();
        let digest = self.function.digest(&data);
        self.cas().write(vec![(digest, data)]).await.unwrap();
        digest
    }

    /// Returns the chunks of a large blob, or `None` if the server has none.
    pub async fn chunks_of(&self, digest: Digest) -> Option<Vec<Digest>> {
        self.cas().saving_bandwidth(true).split(digest).await.unwrap()
    }

    /// Returns how much the whole store holds.
    pub async fn stored(&self) -> ByteSize {
        ByteSize(self.status().await.store.unwrap().used_bytes)
    }

    /// Returns whether the CAS has the blob `digest`.
    pub async fn has(&self, digest: Digest) -> bool {
        self.cas().find_missing(&[digest]).await.unwrap().is_empty()
    }

    /// Downloads a blob. `digest` has the type of a field in a REAPI message, and must be set.
    pub async fn get(&self, digest: Option<&reapi::Digest>) -> Vec<u8> {
        self.cas().read(self.function.parse(digest, "digest").unwrap()).await.unwrap()
    }

    /// Downloads a blob that must be UTF-8.
    pub async fn text(&self, digest: Option<&reapi::Digest>) -> String {
        String::from_utf8(self.get(digest).await).unwrap()
    }

    /// Looks `action` up in the action cache.
    pub async fn result(&self, action: Digest) -> Result<ActionResult, Status> {
        let request = reapi::GetActionResultRequest {
            instance_name: self.instance.clone(),
            action_digest: Some(action.to_wire()),
            digest_function: self.function.to_wire(),
            ..Default::default()
        };
        Ok(self.action_cache().get_action_result(request).await?.into_inner())
    }

    /// Stores `result` in the action cache as the result of `action`.
    pub async fn put_result(&self, action: Digest, result: ActionResult) -> Result<ActionResult, Status> {
        let request = reapi::UpdateActionResultRequest {
            instance_name: self.instance.clone(),
            action_digest: Some(action.to_wire()),
            action_result: Some(result),
            ..Default::default()
        };
        Ok(self.action_cache().update_action_result(request).await?.into_inner())
    }

    /// Uploads every blob that `job` needs, and returns the request that runs it.
    pub async fn upload(&self, job: &Job) -> reapi::ExecuteRequest {
        let (action, blobs) = job.blobs(self.function);
        self.cas().write(blobs).await.unwrap();
        self.request(job, action)
    }

    /// Returns the request that runs `action` with the options of `job`. Uploads nothing.
    pub fn request(&self, job: &Job, action: Digest) -> reapi::ExecuteRequest {
        reapi::ExecuteRequest {
            instance_name: self.instance.clone(),
            action_digest: Some(action.to_wire()),
            digest_function: self.function.to_wire(),
            inline_stdout: true,
            inline_stderr: true,
            ..job.request.clone()
        }
    }

    /// Calls `Execute`, and returns once the stream's first message has arrived.
    pub async fn execute(
        &self,
        request: impl tonic::IntoRequest<reapi::ExecuteRequest>,
    ) -> Result<Run, Status> {
        Run::new(self.execution().execute(request).await?.into_inner()).await
    }

    /// Starts `job` with the RequestMetadata that Bazel would send for this invocation and target.
    pub async fn start_for(&self, invocation: &str, target: &str, job: &Job) -> Run {
        let metadata = reapi::RequestMetadata {
            tool_invocation_id: invocation.into(),
            target_id: target.into(),
            ..Default::default()
        };
        self.execute(self.request_with(&metadata, job).await).await.unwrap()
    }

    /// Starts `job` with RequestMetadata that names this version of Bazel. The reply may have any size.
    pub async fn start_as_bazel(&self, version: &str, job: &Job) -> Run {
        let tool_details =
            Some(reapi::ToolDetails { tool_name: "bazel".into(), tool_version: version.into() });
        let request =
            self.request_with(&reapi::RequestMetadata { tool_details, ..Default::default() }, job).await;
        let stream = self.execution().max_decoding_message_size(usize::MAX).execute(request).await;
        Run::new(stream.unwrap().into_inner()).await.unwrap()
    }

    /// Uploads `job`, and returns its request with `metadata` in the header.
    async fn request_with(
        &self,
        metadata: &reapi::RequestMetadata,
        job: &Job,
    ) -> tonic::Request<reapi::ExecuteRequest> {
        let mut request = tonic::Request::new(self.upload(job).await);
        let value = tonic::metadata::MetadataValue::from_bytes(&metadata.encode_to_vec());
        request.metadata_mut().insert_bin("build.bazel.remote.execution.v2.requestmetadata-bin", value);
        request
    }

    /// Uploads and starts `job`. Returns the error if the server refuses it.
    pub async fn try_start(&self, job: &Job) -> Result<Run, Status> {
        self.execute(self.upload(job).await).await
    }

    /// Uploads and starts `job`, and does not wait for it to end.
    pub async fn start(&self, job: &Job) -> Run {
        self.try_start(job).await.unwrap()
    }

    /// Waits for `run` to succeed. Returns its result, and what the farm has recorded of its last run.
    pub async fn measure(&self, run: Run) -> (ActionResult, v1::RunRecord) {
        let query = run.latest.name.rsplit('/').next().unwrap().to_owned();
        let result = run.succeed().await;
        let request = v1::ExplainRequest { instance: self.instance.as_str().into(), query, limit: 1 };
        let mut explained = self.admin().explain(request).await.unwrap().into_inner();
        (result, explained.actions.remove(0).action.unwrap().runs.pop().unwrap())
    }

    /// Calls `WaitExecution` on the operation `name`.
    pub async fn wait(&self, name: &str) -> Result<Run, Status> {
        Run::new(
            self.execution()
                .wait_execution(reapi::WaitExecutionRequest { name: name.into() })
                .await?
                .into_inner(),
        )
        .await
    }

    /// Runs `job` to its end and returns the response, whether or not the job succeeded.
    pub async fn run(&self, job: &Job) -> ExecuteResponse {
        self.start(job).await.finish().await
    }

    /// Runs `job`, asserts that it exits with code 0, and returns its result.
    pub async fn succeed(&self, job: &Job) -> ActionResult {
        self.start(job).await.succeed().await
    }
}

/// The stream of an `Execute` or `WaitExecution` call. Dropping it cancels the call.
#[derive(Debug)]
pub struct Run {
    /// The last message that was read from the stream.
    pub latest: Operation,
    stream: Streaming<Operation>,
}

impl Run {
    /// Reads the first message of `stream`.
    async fn new(mut stream: Streaming<Operation>) -> Result<Self, Status> {
        Ok(Self { latest: stream.message().await?.expect("a first message"), stream })
    }

    /// Returns the stage that the latest message reports.
    pub fn stage(&self) -> Stage {
        reapi::ExecuteOperationMetadata::decode(&*self.latest.metadata.as_ref().unwrap().value)
            .unwrap()
            .stage()
    }

    /// Waits for the next message and returns its stage, or `None` if the stream has ended.
    pub async fn next(&mut self) -> Option<Stage> {
        self.latest = tokio::time::timeout(WAIT_TIMEOUT, self.stream.message()).await.unwrap().unwrap()?;
        Some(self.stage())
    }

    /// Waits for the operation to end, and returns its response.
    ///
    /// This also asserts what clients need of every finished operation: its stage is `COMPLETED`, its stream closes,
    /// and it has a result or an error.
    pub async fn finish(mut self) -> ExecuteResponse {
        let ended = async {
            while !self.latest.done {
                self.next().await.expect("the stream ended before the operation");
            }
        };
        tokio::time::timeout(WAIT_TIMEOUT, ended).await.expect("the action did not end");
        assert_eq!(self.stage(), Stage::Completed);
        assert_eq!(self.next().await, None, "the stream must close after the answer");
        let Some(operation::Result::Response(response)) = self.latest.result else {
            panic!("no response: {:?}", self.latest)
        };
        let response = ExecuteResponse::decode(&*response.value).unwrap();
        assert!(response.result.is_some() || failure(&response).0 != Code::Ok, "{response:?}");
        response
    }

    /// Waits for the operation to end, asserts that the action exited with code 0, and returns its result.
    pub async fn succeed(self) -> ActionResult {
        let response = self.finish().await;
        assert_eq!(failure(&response), (Code::Ok, ""));
        let result = response.result.unwrap();
        assert_eq!(result.exit_code, 0, "{}{}", stdout(&result), String::from_utf8_lossy(&result.stderr_raw));
        result
    }
}

/// Returns the code and message of the response's status. The code is `Ok` if the action ran to its end, whatever its
/// exit code.
pub fn failure(response: &ExecuteResponse) -> (Code, &str) {
    response.status.as_ref().map_or((Code::Ok, ""), |status| (status.code.into(), &status.message))
}

/// Returns the standard output that is inlined in `result`, without trailing whitespace.
pub fn stdout(result: &ActionResult) -> String {
    String::from_utf8_lossy(&result.stdout_raw).trim_end().to_owned()
}
