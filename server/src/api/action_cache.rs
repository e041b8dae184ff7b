//! The ActionCache service.

use headroom_proto::{
    Digest, DigestFunction, Instance, invalid,
    reapi::{self, ActionResult, action_cache_server::ActionCache},
};
use headroom_store::Inline;
use prost::Message;
use tonic::{Request, Response, Status};

use super::{Api, Reply, caller_and_message, client_tool::ClientTool, metadata_of};
use crate::{
    auth::Permission,
    execution::describe_upload,
    http::OrStatus,
    invocations::{ActionDefinition, RequestContext},
    usage::remove_measured_usage,
};

/// A blob larger than this is not read as an Action, which holds only a few digests and properties.
const MAX_ACTION_BYTES: usize = 256 * 1024;

#[tonic::async_trait]
impl ActionCache for Api {
    async fn get_action_result(
        &self,
        request: Request<reapi::GetActionResultRequest>,
    ) -> Reply<ActionResult> {
        let metadata = metadata_of(&request);
        let (caller, request) = caller_and_message(request)?;
        let instance = self.instance(&caller, Permission::Read, &request.instance_name).await?;
        let function = DigestFunction::from_wire(request.digest_function)?;
        let action = function.parse(request.action_digest.as_ref(), "action_digest")?;
        let mut result = self
            .look_up(&RequestContext::new(caller.user.clone(), instance.clone(), &metadata), action)
            .await?;
        let inline = Inline {
            stdout: request.inline_stdout,
            stderr: request.inline_stderr,
            files: request.inline_output_files,
        };
        self.store.inline(&instance, function, &mut result, &inline).await.or_status()?;
        // A result that is too large is reported as a miss, so that a client that uses only the cache builds the action
        // itself.
        ClientTool::of(&metadata)
            .why_too_large(&result)
            .map_or(Ok(Response::new(result)), |why| Err(Status::not_found(why)))
    }

    async fn update_action_result(
        &self,
        request: Request<reapi::UpdateActionResultRequest>,
    ) -> Reply<ActionResult> {
        let metadata = metadata_of(&request);
        let (caller, request) = caller_and_message(request)?;
        let instance = self.instance(&caller, Permission::Write, &request.instance_name).await?;
        let function = DigestFunction::from_wire(request.digest_function)?;
        let action = function.parse(request.action_digest.as_ref(), "action_digest")?;
        let result = request.action_result.ok_or_else(|| invalid!("action_result is not set"))?;
        let context = RequestContext::new(caller.user.clone(), instance, &metadata);
        let accepted = self.accept_result(&context, action, result, &metadata).await?;
        // Bazel ignores this reply, but would report one that it cannot receive as a failed upload.
        let fits = ClientTool::of(&metadata).why_too_large(&accepted).is_none();
        Ok(Response::new(if fits { accepted } else { ActionResult::default() }))
    }
}

impl Api {
    /// Returns the cached result of `action`, and counts the hit or the miss.
    pub(super) async fn look_up(
        &self,
        context: &RequestContext,
        action: Digest,
    ) -> Result<ActionResult, Status> {
        let result = self.cluster.cached_result(context, action).await.or_status()?;
        self.cluster.count_lookup(context, result.as_ref());
        let mut result = result.ok_or_else(|| Status::not_found("the action has no cached result"))?.result;
        remove_measured_usage(&mut result);
        Ok(result)
    }

    /// Caches a result that a client uploads, unless the action failed or forbids caching. Returns the result for the
    /// reply.
    pub(super) async fn accept_result(
        &self,
        context: &RequestContext,
        action: Digest,
        mut result: ActionResult,
        metadata: &reapi::RequestMetadata,
    ) -> Result<ActionResult, Status> {
        // Buck2 rejects a result that has no execution metadata.
        result.execution_metadata.get_or_insert_default();
        // A cached failure would be served to everyone, and no client needs to hear that it was dropped.
        if result.exit_code == 0 && !self.forbids_caching(&context.instance, action).await {
            self.store.put_result(&context.instance, action, result.clone(), None).await.or_status()?;
            if action.size <= MAX_ACTION_BYTES as u64
                && let Ok(definition) = ActionDefinition::read(&self.store, &context.instance, action).await
            {
                self.cluster
                    .count_upload(context, describe_upload(action, context, &definition.command, metadata));
            }
        }
        Ok(result)
    }

    /// Returns whether the Action sets `do_not_cache`. Not every client uploads its Action, so one that cannot be read
    /// forbids nothing.
    async fn forbids_caching(&self, instance: &Instance, action: Digest) -> bool {
        let encoded = self
            .store
            .read_message(instance, action, MAX_ACTION_BYTES, "the Action")
            .await
            .unwrap_or_default();
        reapi::Action::decode(encoded.as_slice()).is_ok_and(|action| action.do_not_cache)
    }
}
