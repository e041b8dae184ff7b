//! From an Execute request to an operation: the cache, an identical action, or a place in the queue.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use headroom_proto::{
    Digest, Invalid,
    command::Command,
    entries,
    google::protobuf,
    invalid, limits,
    platform::Requirements,
    quoted,
    reapi::{self, ExecuteResponse, RequestMetadata},
    v1,
};
use headroom_scheduler::{Devices, Estimate, GroupId, JobSpec, estimator::Signature};
use headroom_store::StoreError;
use prost::Message;
use tonic::Status;

use super::{Action, Driver, Farm, Operation, witness};
use crate::{
    activity::{Asker, State},
    api::OrStatus,
};

pub struct Request {
    pub asker: Asker,
    pub action: Digest,
    pub skip_cache_lookup: bool,
    pub priority: i32,
    pub metadata: RequestMetadata,
}

impl Farm {
    pub async fn execute(&self, request: Request) -> Result<Operation, Status> {
        let (asker, digest, priority) = (request.asker.clone(), request.action, request.priority);
        let (result, is_unchecked) = if request.skip_cache_lookup {
            (None, false)
        } else {
            self.look_up(&asker.instance, digest).await.or_status()?
        };
        if let Some(result) = result {
            self.count_lookups(&asker, 1, 0);
            let response =
                ExecuteResponse { result: Some(result), cached_result: true, ..Default::default() };
            return Ok(Operation::answered(asker.instance, digest, response));
        }
        let config = &self.shared.config;
        let (user, allowance, most) =
            (config.user(&asker.user), config.allowance(&asker.user), config.max_actions);
        let merge = move |driver: &mut Driver| {
            if let Some(operation) = driver.merge(&asker, digest, priority, user.clone()) {
                return Ok(Some(operation));
            }
            let why = if driver.scheduler().queued_by(&user.name) >= allowance.max_queued {
                format!(
                    "user {} has {} actions queued, and may have no more",
                    quoted(&user.name),
                    allowance.max_queued
                ) + ". Build with fewer --jobs, or raise `max-queued`"
            } else if driver.operations.in_progress() >= most {
                format!(
                    "the farm has {most} actions in progress, and takes no more. Build with fewer --jobs, or raise `max-actions`"
                )
            } else {
                return Ok(None);
            };
            Err(Status::resource_exhausted(why + " in the server's config"))
        };
        if let Some(operation) = self.ask(merge.clone()).await?? {
            return Ok(operation);
        }

        let (action, spec, record) = self.prepare(request).await?;
        *action.to_confirm.lock() = is_unchecked.then(|| self.clone());
        // Other requests may have been prepared alongside this one.
        self.ask(move |driver| Ok(merge(driver)?.unwrap_or_else(|| driver.submit(action, spec, record))))
            .await?
    }

    /// Checks everything about an action that can be checked before it runs.
    async fn prepare(&self, request: Request) -> Result<(Action, JobSpec, v1::ActionRecord), Status> {
        let Request { asker, action: digest, priority, metadata, .. } = request;
        let instance = asker.instance.clone();
        let _checking = self.shared.checks.acquire().await;
        let encoded = self
            .store
            .read_message(&instance, digest, limits::MESSAGE_BYTES, "the Action")
            .await
            .or_status()?;
        entries::check("Action", &encoded)?;
        let action = reapi::Action::decode(encoded.as_slice())
            .map_err(|error| invalid!("{digest} is not an Action: {error}"))?;
        let command_digest =
            digest.function.parse(action.command_digest.as_ref(), "the action's command_digest")?;
        let input_root =
            digest.function.parse(action.input_root_digest.as_ref(), "the action's input_root_digest")?;

        let pin = self.store.pin(&instance, [digest, command_digest]);
        let command =
            self.store.read_message(&instance, command_digest, limits::MESSAGE_BYTES, "the Command").await;
        let (command, inputs) = match (command, self.store.pin_tree(&instance, input_root).await) {
            (Err(StoreError::Missing(first)), Err(StoreError::Missing(second))) => {
                return Err(crate::api::store_status(StoreError::Missing([first, second].concat())));
            }
            (command, inputs) => (Command::parse(&command.or_status()?)?, inputs.or_status()?),
        };

        self.store.keep_pinned(inputs.clone());

        let platform =
            action.platform.filter(|platform| !platform.properties.is_empty()).or(command.platform.clone());
        let properties = platform.unwrap_or_default().properties;
        let mut signature =
            Signature::new(instance, headroom_proto::PoolName::default(), &command, &metadata);
        let mut record = witness::named(witness::describe(digest, &asker, &signature), &command, &metadata);
        let admit = async {
            let (timeout, mut wanted) = (self.timeout(action.timeout)?, Requirements::parse(&properties)?);
            let (pool, wanted) = self.ask(move |driver| (driver.resolve(&mut wanted), wanted)).await?;
            let pool =
                pool.map_err(|why| Status::failed_precondition(format!("{} {why}", signature.label)))?;
            Ok::<_, Status>((timeout, pool, wanted))
        };
        let refuse =
            |why: &Status| self.shared.witness.passed(record.clone(), &asker, State::Failed, why.message());
        let (timeout, pool, wanted) = admit.await.inspect_err(refuse)?;
        signature.pool = pool;
        let action = Action {
            id: uuid::Uuid::now_v7(),
            digest,
            command: command_digest,
            input_root,
            timeout,
            do_not_cache: action.do_not_cache,
            properties,
            devices: Devices { gpus: wanted.gpus.unwrap_or(0), tpu_chips: wanted.tpu_chips.unwrap_or(0) },
            asker,
            priority,
            queued_at: SystemTime::now(),
            inputs: inputs.into(),
            to_confirm: None.into(),
            had_suspect_run: false.into(),
            _pin: pin,
            _visit: self.shared.visits.begin(&signature.pool, &signature.instance),
            signature,
        };
        let estimate = self.history.estimate(&action.signature).await;
        let spec = self.job_spec(&action, wanted, estimate, &mut record);
        Ok((action, spec, record))
    }

    /// The estimate goes in `record` too.
    pub(super) fn job_spec(
        &self,
        action: &Action,
        wanted: Requirements,
        (mut estimate, basis): (Estimate, &str),
        record: &mut v1::ActionRecord,
    ) -> JobSpec {
        record.estimate_bytes = estimate.memory.max(wanted.memory).0;
        record.estimate_basis =
            if wanted.memory > estimate.memory { "its `memory` property" } else { basis }.into();
        estimate.cpus = wanted.cpus.unwrap_or(1).max(estimate.cpus);
        JobSpec {
            devices: action.devices,
            label: action.signature.label.clone(),
            pool: action.signature.pool.clone(),
            constraints: Arc::new(wanted.constraints),
            user: self.shared.config.user(&action.asker.user),
            priority: action.priority,
            declared_memory: wanted.memory,
            estimate,
            group: action.signature.group().map(GroupId),
        }
    }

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
