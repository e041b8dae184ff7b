//! A REAPI client that keeps gRPC's default limit of 4 MiB, as Bazel does.

use headroom_client::{
    cas::Cas,
    connect::{ConnectArgs, Connection},
};
use headroom_proto::{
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

use super::{Code, Digest, DigestFunction, Job, Message, PATIENCE, reapi};

/// `size` bytes that differ with `seed` and do not compress, and their SHA-256.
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

#[derive(Clone)]
pub struct Client {
    pub connection: Connection,
    pub instance: String,
    pub function: DigestFunction,
}

impl Client {
    pub async fn connect(url: &str) -> Self {
        Self::new(&ConnectArgs { server: Some(url.parse().unwrap()), ..Default::default() }).await
    }

    pub async fn new(arguments: &ConnectArgs) -> Self {
        Self {
            connection: arguments.connect().await.unwrap(),
            instance: String::new(),
            function: DigestFunction::Sha256,
        }
    }

    pub fn of(&self, instance: &str) -> Self {
        Self { instance: instance.into(), ..self.clone() }
    }

    pub fn cas(&self) -> Cas {
        Cas::new(self.connection.clone(), self.instance.parse().unwrap(), self.function)
    }

    pub fn batches(&self) -> ContentAddressableStorageClient<Connection> {
        ContentAddressableStorageClient::new(self.connection.clone())
    }

    pub fn streams(&self) -> ByteStreamClient<Connection> {
        ByteStreamClient::new(self.connection.clone())
    }

    pub fn results(&self) -> ActionCacheClient<Connection> {
        ActionCacheClient::new(self.connection.clone())
    }

    pub fn execution(&self) -> ExecutionClient<Connection> {
        ExecutionClient::new(self.connection.clone())
    }

    pub fn admin(&self) -> AdminClient<Connection> {
        AdminClient::new(self.connection.clone())
    }

    pub async fn status(&self) -> v1::FarmStatus {
        let request = v1::GetStatusRequest { instance: self.instance.clone() };
        self.admin().get_status(request).await.unwrap().into_inner()
    }

    pub async fn put(&self, data: impl Into<Vec<u8>>) -> Digest {
        let data = data.into();
        let digest = self.function.digest(&data);
        self.cas().write(vec![(digest, data)]).await.unwrap();
        digest
    }

    pub async fn has(&self, digest: Digest) -> bool {
        self.cas().find_missing(&[digest]).await.unwrap().is_empty()
    }

    pub async fn get(&self, digest: Option<&reapi::Digest>) -> Vec<u8> {
        self.cas().read(self.function.parse(digest, "digest").unwrap()).await.unwrap()
    }

    pub async fn text(&self, digest: Option<&reapi::Digest>) -> String {
        String::from_utf8(self.get(digest).await).unwrap()
    }

    pub async fn result(&self, action: Digest) -> Result<ActionResult, Status> {
        let request = reapi::GetActionResultRequest {
            instance_name: self.instance.clone(),
            action_digest: Some(action.to_wire()),
            digest_function: self.function.to_wire(),
            ..Default::default()
        };
        Ok(self.results().get_action_result(request).await?.into_inner())
    }

    pub async fn put_result(&self, action: Digest, result: ActionResult) -> Result<ActionResult, Status> {
        let request = reapi::UpdateActionResultRequest {
            instance_name: self.instance.clone(),
            action_digest: Some(action.to_wire()),
            action_result: Some(result),
            ..Default::default()
        };
        Ok(self.results().update_action_result(request).await?.into_inner())
    }

    /// Uploads what a job needs, and returns the request that runs it.
    pub async fn upload(&self, job: &Job) -> reapi::ExecuteRequest {
        let (action, blobs) = job.blobs(self.function);
        self.cas().write(blobs).await.unwrap();
        self.request(job, action)
    }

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

    pub async fn execute(
        &self,
        request: impl tonic::IntoRequest<reapi::ExecuteRequest>,
    ) -> Result<Run, Status> {
        Run::new(self.execution().execute(request).await?.into_inner()).await
    }

    /// As Bazel would, for this build and target.
    pub async fn start_for(&self, invocation: &str, target: &str, job: &Job) -> Run {
        let metadata = reapi::RequestMetadata {
            tool_invocation_id: invocation.into(),
            target_id: target.into(),
            ..Default::default()
        };
        self.execute(self.request_with(&metadata, job).await).await.unwrap()
    }

    /// Starts `job` under the name of this version of Bazel, and receives replies of any size.
    pub async fn start_as_bazel(&self, version: &str, job: &Job) -> Run {
        let tool_details =
            Some(reapi::ToolDetails { tool_name: "bazel".into(), tool_version: version.into() });
        let request =
            self.request_with(&reapi::RequestMetadata { tool_details, ..Default::default() }, job).await;
        let stream = self.execution().max_decoding_message_size(usize::MAX).execute(request).await;
        Run::new(stream.unwrap().into_inner()).await.unwrap()
    }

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

    pub async fn try_start(&self, job: &Job) -> Result<Run, Status> {
        self.execute(self.upload(job).await).await
    }

    pub async fn start(&self, job: &Job) -> Run {
        self.try_start(job).await.unwrap()
    }

    pub async fn wait(&self, name: &str) -> Result<Run, Status> {
        Run::new(
            self.execution()
                .wait_execution(reapi::WaitExecutionRequest { name: name.into() })
                .await?
                .into_inner(),
        )
        .await
    }

    pub async fn run(&self, job: &Job) -> ExecuteResponse {
        self.start(job).await.finish().await
    }

    /// The result of a job that must succeed.
    pub async fn succeed(&self, job: &Job) -> ActionResult {
        self.start(job).await.succeed().await
    }
}

/// An Execute or `WaitExecution` stream.
#[derive(Debug)]
pub struct Run {
    pub latest: Operation,
    stream: Streaming<Operation>,
}

impl Run {
    async fn new(mut stream: Streaming<Operation>) -> Result<Self, Status> {
        Ok(Self { latest: stream.message().await?.expect("a first message"), stream })
    }

    pub fn stage(&self) -> Stage {
        reapi::ExecuteOperationMetadata::decode(&*self.latest.metadata.as_ref().unwrap().value)
            .unwrap()
            .stage()
    }

    pub async fn next(&mut self) -> Option<Stage> {
        self.latest = tokio::time::timeout(PATIENCE, self.stream.message()).await.unwrap().unwrap()?;
        Some(self.stage())
    }

    /// Also checks what clients need of every finished operation.
    pub async fn finish(mut self) -> ExecuteResponse {
        let ended = async {
            while !self.latest.done {
                self.next().await.expect("the stream ended before the operation");
            }
        };
        tokio::time::timeout(PATIENCE, ended).await.expect("the action did not end");
        assert_eq!(self.stage(), Stage::Completed);
        assert_eq!(self.next().await, None, "the stream must close after the answer");
        let Some(operation::Result::Response(response)) = self.latest.result else {
            panic!("no response: {:?}", self.latest)
        };
        let response = ExecuteResponse::decode(&*response.value).unwrap();
        assert!(response.result.is_some() || failure(&response).0 != Code::Ok, "{response:?}");
        response
    }

    pub async fn succeed(self) -> ActionResult {
        let response = self.finish().await;
        assert_eq!(failure(&response), (Code::Ok, ""));
        let result = response.result.unwrap();
        assert_eq!(result.exit_code, 0, "{}{}", stdout(&result), String::from_utf8_lossy(&result.stderr_raw));
        result
    }
}

pub fn failure(response: &ExecuteResponse) -> (Code, &str) {
    response.status.as_ref().map_or((Code::Ok, ""), |status| (status.code.into(), &status.message))
}

pub fn stdout(result: &ActionResult) -> String {
    String::from_utf8_lossy(&result.stdout_raw).trim_end().to_owned()
}
