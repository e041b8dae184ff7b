//! The Execution service.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use headroom_proto::{
    DigestFunction,
    google::longrunning::{self, operation},
    quoted,
    reapi::{self, execution_server::Execution, execution_stage::Value as Stage},
    wire,
};
use headroom_store::{Inline, Store};
use tonic::{Request, Response, Status};

use super::{Api, Reply, ReplyStream, caller_and_message, client_tool::ClientTool, metadata_of};
use crate::{
    auth::{Grant, Permission},
    execution::{self, ExecutionError, Operation, Progress},
    http::OrStatus,
    invocations::RequestContext,
    usage::remove_measured_usage,
};

/// An operation's state is repeated this often, for clients and proxies that give up on a silent stream.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);

#[tonic::async_trait]
impl Execution for Api {
    type ExecuteStream = ReplyStream<longrunning::Operation>;

    async fn execute(&self, request: Request<reapi::ExecuteRequest>) -> Reply<Self::ExecuteStream> {
        let metadata = metadata_of(&request);
        let tool = ClientTool::of(&metadata);
        let (caller, request) = caller_and_message(request)?;
        let instance = self.instance(&caller, Permission::Execute, &request.instance_name).await?;
        let function = DigestFunction::from_wire(request.digest_function)?;
        let service = self.cluster.execution()?;
        let operation = service.execute(execution::Request {
            caller: caller.clone(),
            context: RequestContext::new(caller.user.clone(), instance, &metadata),
            action: function.parse(request.action_digest.as_ref(), "action_digest")?,
            skip_cache_lookup: request.skip_cache_lookup,
            priority: request.execution_policy.unwrap_or_default().priority,
            metadata,
        });
        let inline = Inline {
            stdout: request.inline_stdout,
            stderr: request.inline_stderr,
            files: request.inline_output_files,
        };
        Ok(Response::new(stream_updates(self.store.clone(), caller, operation.await?, inline, tool)))
    }

    type WaitExecutionStream = ReplyStream<longrunning::Operation>;

    async fn wait_execution(
        &self,
        request: Request<reapi::WaitExecutionRequest>,
    ) -> Reply<Self::WaitExecutionStream> {
        let metadata = metadata_of(&request);
        let tool = ClientTool::of(&metadata);
        let (caller, reapi::WaitExecutionRequest { name }) = caller_and_message(request)?;
        let operation = self.find_operation(&caller, name, &metadata).await?;
        Ok(Response::new(stream_updates(self.store.clone(), caller, operation, Inline::default(), tool)))
    }
}

impl Api {
    /// Returns the operation called `name`, for `caller` to wait on.
    pub(super) async fn find_operation(
        &self,
        caller: &Grant,
        name: String,
        metadata: &reapi::RequestMetadata,
    ) -> Result<Operation, Status> {
        // Permission is checked on the instance in the name before the look-up, so the answer does not reveal whether
        // another tenant's operation exists.
        let instance = name.rsplit_once("operations/").map_or("", |(instance, _)| instance);
        let instance = self.instance(caller, Permission::Execute, instance).await?;
        let unknown =
            Status::not_found(format!("there is no operation {}; execute the action again", quoted(&name)));
        let waiter = RequestContext::new(caller.user.clone(), instance, metadata);
        let operation = self.cluster.execution()?.operation(name, waiter).await?.ok_or(unknown)?;
        Ok(redacted(caller, operation))
    }
}

/// Withholds the action's digest from all but admins, since every reader knows the operation's name and could fetch the
/// action's variables with the digest. The client that sent the action has the digest already.
pub(super) fn redacted(caller: &Grant, mut operation: Operation) -> Operation {
    if !caller.may(Permission::Manage, operation.instance.as_str()) {
        operation.action = operation.action.function.digest(&[]);
    }
    operation
}

/// Returns the message that gives the operation's state now.
pub(super) fn current_state(operation: &Operation) -> longrunning::Operation {
    let (stage, response) = stage_and_response(&operation.progress.borrow());
    to_message(operation, stage, response.as_ref())
}

fn stage_and_response(progress: &Progress) -> (Stage, Option<reapi::ExecuteResponse>) {
    match progress {
        Progress::Queued => (Stage::Queued, None),
        Progress::Running => (Stage::Executing, None),
        Progress::Done(response) => {
            let mut response = reapi::ExecuteResponse::clone(response);
            response.result.iter_mut().for_each(remove_measured_usage);
            (Stage::Completed, Some(response))
        }
    }
}

/// Streams the operation's state, now and at each change. The stream closes after the response, since Bazel waits for
/// it to close.
fn stream_updates(
    store: Store,
    caller: Arc<Grant>,
    operation: Operation,
    inline: Inline,
    tool: ClientTool,
) -> ReplyStream<longrunning::Operation> {
    let updates = stream::try_unfold(Some((store, operation, inline, tool, true)), |state| async move {
        let Some((store, mut operation, inline, tool, is_first)) = state else { return Ok(None) };
        if !is_first
            && let Ok(Err(_)) = tokio::time::timeout(KEEPALIVE_INTERVAL, operation.progress.changed()).await
        {
            return Err(Status::from(ExecutionError::Stopping));
        }
        let (stage, mut response) = stage_and_response(&operation.progress.borrow_and_update());
        if let Some(result) = response.as_mut().and_then(|response| response.result.as_mut()) {
            store
                .inline(&operation.instance, operation.action.function, result, &inline)
                .await
                .or_status()?;
        }
        let mut message = to_message(&operation, stage, response.as_ref());
        if let Some(why) = tool.why_too_large(&message) {
            let status = Some(wire::embedded_status(&Status::failed_precondition(why)));
            message =
                to_message(&operation, stage, Some(&reapi::ExecuteResponse { status, ..Default::default() }));
        }
        Ok(Some((message, response.is_none().then_some((store, operation, inline, tool, false)))))
    });
    updates.map(move |update| caller.check_current().map_err(Status::from).and(update)).boxed()
}

fn to_message(
    operation: &Operation,
    stage: Stage,
    response: Option<&reapi::ExecuteResponse>,
) -> longrunning::Operation {
    let metadata = reapi::ExecuteOperationMetadata {
        stage: stage.into(),
        action_digest: (operation.action.size > 0).then(|| operation.action.to_wire()),
        digest_function: operation.action.function.to_wire(),
        ..Default::default()
    };
    longrunning::Operation {
        name: operation.name.to_string(),
        metadata: Some(wire::any("build.bazel.remote.execution.v2.ExecuteOperationMetadata", &metadata)),
        done: response.is_some(),
        result: response.map(|response| {
            operation::Result::Response(wire::any(
                "build.bazel.remote.execution.v2.ExecuteResponse",
                response,
            ))
        }),
    }
}
