//! Follows one action through the Execution service, and reconnects if the server goes away for a while.

use std::time::{Duration, Instant};

use backon::{ConstantBuilder, Retryable};
use headroom_proto::{
    google::longrunning::{Operation, operation},
    limits,
    reapi::{self, execution_client::ExecutionClient, execution_stage::Value as Stage},
};
use prost::Message;
use tonic::{Code, IntoRequest, Status, Streaming};

use crate::connect::{Connection, describe};

/// The time for which a lost server is retried.
const RECONNECT_TIMEOUT: Duration = Duration::from_mins(1);
const RECONNECT_DELAY: Duration = Duration::from_millis(250);

/// An action that has been sent to a server.
pub struct Execution {
    client: ExecutionClient<Connection>,
    updates: Streaming<Operation>,
    name: String,
}

/// How far an action has got.
pub enum Update {
    /// The action waits for a worker.
    Queued,
    /// A worker has the action.
    Running,
    /// The action has ended with this response.
    Done(Box<reapi::ExecuteResponse>),
}

/// Returns whether a call that failed with `status` may succeed once the server or the network is back.
pub fn is_transient(status: &Status) -> bool {
    [Code::Unavailable, Code::Unknown, Code::Cancelled, Code::Internal].contains(&status.code())
}

impl Execution {
    /// Calls Execute.
    pub async fn start(
        connection: Connection,
        request: impl IntoRequest<reapi::ExecuteRequest>,
    ) -> Result<Self, Status> {
        let mut client =
            ExecutionClient::new(connection).max_decoding_message_size(limits::MAX_MESSAGE_BYTES);
        Ok(Self { updates: client.execute(request).await?.into_inner(), client, name: String::new() })
    }

    /// Returns the action's id, which is empty until the first update.
    pub fn id(&self) -> &str {
        self.name.rsplit('/').next().unwrap_or_default()
    }

    /// Waits for the next update. The status is ABORTED if the server has lost the action, which must be sent again.
    pub async fn next(&mut self) -> Result<Update, Status> {
        let update = loop {
            match self.updates.message().await {
                Ok(Some(update)) => break update,
                Err(status) if self.name.is_empty() || !is_transient(&status) => return Err(status),
                _ => self.reconnect().await?,
            }
        };
        self.name = update.name;
        let malformed = |error| Status::data_loss(format!("the server's answer is malformed: {error}"));
        match update.result {
            Some(operation::Result::Response(response)) => {
                Ok(Update::Done(Message::decode(response.value.as_slice()).map_err(malformed)?))
            }
            Some(operation::Result::Error(status)) => Err(Status::failed_precondition(status.message)),
            None => {
                let metadata = update.metadata.unwrap_or_default().value;
                let stage =
                    reapi::ExecuteOperationMetadata::decode(metadata.as_slice()).map_err(malformed)?.stage();
                Ok(if stage == Stage::Executing { Update::Running } else { Update::Queued })
            }
        }
    }

    /// Resumes the updates with `WaitExecution`, so that a running action survives a restart of the server.
    async fn reconnect(&mut self) -> Result<(), Status> {
        let began = Instant::now();
        // The first try waits too, or a server that ends each stream at once would be called in a tight loop.
        tokio::time::sleep(RECONNECT_DELAY).await;
        let (client, name) = (&self.client, &self.name);
        let wait_execution = || async {
            client.clone().wait_execution(reapi::WaitExecutionRequest { name: name.clone() }).await
        };
        let backoff = ConstantBuilder::new().with_delay(RECONNECT_DELAY).with_jitter().without_max_times();
        let should_retry = |status: &Status| is_transient(status) && began.elapsed() < RECONNECT_TIMEOUT;
        let updates = wait_execution.retry(backoff).when(should_retry).await.map_err(|status| {
            Status::aborted(format!(
                "the server stopped before the command ended ({}). Run it again",
                describe(&status)
            ))
        })?;
        self.updates = updates.into_inner();
        Ok(())
    }
}
