//! Turns an Execute request into an operation: a hit in the cache, an identical action in progress, or a new action in
//! the queue.

use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use headroom_proto::{
    Digest, Invalid, PoolName,
    command::Command,
    entries,
    google::protobuf,
    invalid, limits,
    platform::Requirements,
    reapi::{self, RequestMetadata},
};
use headroom_scheduler::{
    Devices, User,
    estimator::{Signature, is_compile},
};
use headroom_store::StoreError;
use prost::Message;

use super::{
    CachedResult, ExecutionError, ExecutionService, Operation,
    action::{Action, ActionImage},
    command::{Admission, DriverCommand, Pending, PreparedAction},
    recorder,
};
use crate::{
    auth::Grant,
    invocations::{RequestContext, State},
    usage::Hits,
};

/// An Execute request that has been parsed and authorized.
pub struct Request {
    pub caller: Arc<Grant>,
    pub context: RequestContext,
    pub action: Digest,
    pub skip_cache_lookup: bool,
    pub priority: i32,
    pub metadata: RequestMetadata,
}

impl ExecutionService {
    /// Returns the operation on which the client can wait for the action's response.
    pub async fn execute(&self, request: Request) -> Result<Operation, ExecutionError> {
        let (context, digest, priority) = (request.context.clone(), request.action, request.priority);
        let uses_cache = !request.skip_cache_lookup;
        let (result, mut is_unchecked) = if uses_cache {
            self.look_up(&context.instance, digest, &context.invocation).await?
        } else {
            (None, false)
        };
        if let Some(CachedResult { result, pool }) = result {
            self.count_lookups(&context, &pool, Hits::on(&result), 0);
            return Ok(Operation::cached(context.instance, digest, result));
        }
        let config = &self.shared.config;
        let limits = config.limits_of(&context.user, request.caller.limits);
        let mut admission = Admission {
            image: String::new(),
            user: User { name: context.user.clone(), weight: limits.weight },
            max_queued: limits.max_queued,
            max_actions: config.max_actions,
            context,
            action: digest,
            priority,
        };
        if let Some(operation) =
            self.driver.call(|reply| DriverCommand::Merge { request: admission.clone(), reply }).await??
        {
            return Ok(operation);
        }

        let mut action = Box::new(self.prepare(request, limits.weight).await?);
        admission.image = action.action.image_digest().into();
        // Only now is the caller known to hold all of the inputs, and so to be entitled to another instance's result.
        if let Some(group) = action.action.sharing_group.clone() {
            let instance = &admission.context.instance;
            let (result, is_shared_unchecked) = if uses_cache {
                self.look_up_shared(&admission.context, &group, digest).await?
            } else {
                (None, false)
            };
            if let Some(result) = result {
                self.shared.recorder.shared(&action.action, Some(&result));
                return Ok(Operation::cached(instance.clone(), digest, result));
            }
            is_unchecked |= is_shared_unchecked;
            action.pending.on_followed_end =
                Some(self.receive_when_followed_ends(instance.clone(), group, digest));
        }
        if is_unchecked {
            self.recheck_cache_when_placed(&action.action);
        }
        // The driver tries to merge again, since an identical request may have been prepared alongside this one.
        self.driver.call(|reply| DriverCommand::Submit { request: admission, action, reply }).await?
    }

    /// Checks everything about an action that can be checked before it runs.
    async fn prepare(&self, request: Request, weight: u32) -> Result<PreparedAction, ExecutionError> {
        let Request { caller, context, action: digest, priority, metadata, .. } = request;
        let instance = context.instance.clone();
        let checking = self.shared.input_checks.acquire().await;
        let encoded =
            self.store.read_message(&instance, digest, limits::MAX_MESSAGE_BYTES, "the Action").await?;
        entries::check("Action", &encoded)?;
        let action = reapi::Action::decode(encoded.as_slice())
            .map_err(|error| invalid!("{digest} is not an Action: {error}"))?;
        let command_digest =
            digest.function.parse(action.command_digest.as_ref(), "the action's command_digest")?;
        let input_root =
            digest.function.parse(action.input_root_digest.as_ref(), "the action's input_root_digest")?;

        let pin = self.store.pin(&instance, [digest, command_digest]);
        let command = self
            .store
            .read_message(&instance, command_digest, limits::MAX_MESSAGE_BYTES, "the Command")
            .await;
        let (command, inputs) = match (command, self.store.pin_tree(&instance, input_root).await) {
            (Err(StoreError::Missing(first)), Err(StoreError::Missing(second))) => {
                return Err(StoreError::Missing([first, second].concat()).into());
            }
            (command, inputs) => (Command::parse(&command?)?, inputs?),
        };

        self.store.keep_pinned(inputs.clone());
        drop(checking);

        let platform =
            action.platform.filter(|platform| !platform.properties.is_empty()).or(command.platform.clone());
        let properties = platform.unwrap_or_default().properties;
        let wanted = Requirements::parse(&properties);
        let input_mounts: Vec<_> = wanted.iter().flat_map(|wanted| wanted.input_mounts.clone()).collect();
        let mut signature = Signature::new(instance, PoolName::default(), &command, &input_mounts, &metadata);
        let mut record = recorder::with_client_names(
            recorder::describe(digest, &context, &signature),
            &command,
            &metadata,
        );
        record.declared_bytes = wanted.as_ref().map_or(0, |wanted| wanted.memory.0);
        let admit = async {
            let timeout = self.timeout(action.timeout)?;
            Ok((timeout, self.choose_platform(wanted?, &caller, &context, &signature.label).await?))
        };
        let refuse = |error: &ExecutionError| {
            self.shared.recorder.ended_without_queueing(
                record.clone(),
                &context,
                State::Failed,
                &error.to_string(),
            );
        };
        let (timeout, (pool, wanted, image)) = admit.await.inspect_err(refuse)?;
        signature.pool = pool;
        let (mut id, mut queued_at) = (uuid::Uuid::now_v7(), SystemTime::now());
        if let Some((lost_id, lost)) = self.invocations().claim_lost(&context, digest).await {
            (id, queued_at) = (lost_id, UNIX_EPOCH + Duration::from_millis(lost.queued_at_ms));
            (record.runs, record.waited_ms) = (lost.runs, lost.waited_ms);
        }
        let action = Action {
            id,
            digest,
            command: command_digest,
            input_root,
            timeout,
            do_not_cache: action.do_not_cache,
            properties,
            devices: Devices { gpus: wanted.gpus.unwrap_or(0), tpu_chips: wanted.tpu_chips.unwrap_or(0) },
            image,
            input_mounts,
            is_compile: is_compile(&command, &metadata),
            sharing_group: self.store.sharing_group(&signature.instance).filter(|_| !action.do_not_cache),
            context,
            priority,
            queued_at,
            inputs: inputs.into(),
            recheck_cache: None.into(),
            had_suspect_run: false.into(),
            _pin: pin,
            _active: self.shared.active_instances.add(&signature.pool, &signature.instance),
            signature,
        };
        let estimate = self.history.estimate(&action.signature).await;
        // A test often has deadlines of its own, and a device would stay leased to an action that cannot use it.
        let is_test =
            metadata.action_mnemonic == "TestRunner" || command.environment.contains_key("TEST_TIMEOUT");
        let is_parkable = !is_test && action.devices == Devices::default();
        let spec = action.job_spec(weight, wanted, estimate, is_parkable, &mut record);
        Ok(PreparedAction { action, pending: Pending { spec, record, on_followed_end: None } })
    }

    /// Chooses the pool of the action `label`, and gets its image if it has one. Also returns what its worker must have.
    async fn choose_platform(
        &self,
        mut wanted: Requirements,
        caller: &Grant,
        context: &RequestContext,
        label: &str,
    ) -> Result<(PoolName, Requirements, Option<ActionImage>), ExecutionError> {
        let rejected = |why| ExecutionError::Rejected(format!("{label} {why}"));
        let image = self.shared.pools.borrow().take_image(&mut wanted);
        if let Some(image) = &image {
            self.check_image(image, &wanted, label)?;
        }
        let resolved = self.driver.call(|reply| DriverCommand::ResolvePool { wanted, reply }).await?;
        let (pool, wanted) = resolved.map_err(rejected)?;
        caller.check_pool(&context.instance, &pool).map_err(rejected)?;
        let image = match image {
            Some(image) => Some(Box::pin(self.get_image(image, &pool, label, &context.invocation)).await?),
            None => None,
        };
        Ok((pool, wanted, image))
    }

    /// Returns the timeout of an action that has `asked` for one, or has not.
    fn timeout(&self, asked: Option<protobuf::Duration>) -> Result<Duration, Invalid> {
        let config = &self.shared.config;
        let protobuf::Duration { seconds, nanos } = asked.unwrap_or_default();
        let (Ok(seconds), Ok(nanos)) = (seconds.try_into(), nanos.try_into()) else {
            return Err(invalid!("the action's timeout is negative"));
        };
        match Duration::from_secs(seconds) + Duration::from_nanos(nanos) {
            Duration::ZERO => Ok(config.default_timeout.min(config.max_timeout)),
            timeout if timeout <= config.max_timeout => Ok(timeout),
            _ => Err(invalid!(
                "the action's timeout of {seconds} s is above this farm's limit of {} s. \
                 Lower it, or raise `max-timeout` in the server's config",
                config.max_timeout.as_secs()
            )),
        }
    }
}
