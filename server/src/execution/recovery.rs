//! Takes up the actions that were running when the last leader stopped.

use std::{
    sync::{Arc, OnceLock, Weak},
    time::{Duration, UNIX_EPOCH},
};

use futures::{StreamExt, stream};
use headroom_proto::{ByteSize, DigestFunction, Invalid, platform::Requirements, v1};
use headroom_scheduler::{Devices, RunningLease, Time, WorkerId, estimator::Signature};
use headroom_store::{Store, StoreError, Table};
use tokio_util::sync::CancellationToken;

use super::{
    ExecutionService, INPUT_CHECK_CONCURRENCY,
    action::{Action, ActionImage},
    command::DriverCommand,
    journal::Record,
};
use crate::{auth::LimitOverrides, invocations::RequestContext};

/// Pins the inputs of the `actions` that are still in progress, and then cancels `done`. A shared store evicts nothing
/// until then.
async fn pin_inputs(store: Store, actions: Vec<Weak<Action>>, done: CancellationToken) {
    let store = &store;
    let pin = |action: Weak<Action>| async move {
        // If some inputs are gone, the worker either has them already or will report them as missing.
        if let Some(action) = action.upgrade()
            && let Ok(tree) = store.pin_tree(&action.signature.instance, action.input_root).await
        {
            _ = action.inputs.set(tree);
        }
    };
    stream::iter(actions).for_each_concurrent(INPUT_CHECK_CONCURRENCY, pin).await;
    done.cancel();
}

impl ExecutionService {
    /// Takes up the actions that the journal lists as running. Their inputs are pinned again in the background.
    pub(super) async fn recover_running_actions(&self) -> Result<(), StoreError> {
        let list = |all: &mut Vec<(Vec<u8>, Record)>, key: &[u8], record| all.push((key.into(), record));
        let records = self.store.fold_records(Table::Journal, Vec::new(), Vec::new(), list).await?;
        let (mut adopted, mut dropped) = (Vec::new(), Vec::new());
        for (key, record) in records {
            match self.restore(&key, record) {
                Ok((action, wanted, run)) => adopted.push((Arc::new(action), wanted, run)),
                Err(_) => dropped.push((key, None::<Record>)),
            }
        }
        if !dropped.is_empty() {
            _ = self.store.put_records(Table::Journal, dropped).await;
        }
        if !adopted.is_empty() {
            tracing::info!(
                "{} actions were running when the server stopped; waiting for their workers",
                adopted.len()
            );
        }
        let actions: Vec<_> = adopted.iter().map(|(action, ..)| Arc::downgrade(action)).collect();
        let signatures: Vec<_> = adopted.iter().map(|(action, ..)| &action.signature).collect();
        let estimates = self.history.estimates(&signatures).await;
        let specified = adopted.into_iter().zip(estimates).map(|((action, wanted, run), estimate)| {
            let spec = action.job_spec(
                self.shared.config.limits_of(&action.context.user, LimitOverrides::default()).weight,
                wanted,
                estimate,
                run.may_park,
                &mut v1::ActionRecord::default(),
            );
            (action, spec, run)
        });
        let adopt = DriverCommand::Adopt(specified.collect());
        _ = self.driver.send(adopt).await;
        tokio::spawn(pin_inputs(self.store.clone(), actions, self.shared.inputs_pinned.clone()));
        Ok(())
    }

    fn restore(&self, key: &[u8], record: Record) -> Result<(Action, Requirements, RunningLease), Invalid> {
        let Record { lease, pool, label, output, source, flags, target, tool, priority, .. } = record;
        let function = DigestFunction::from_wire(lease.digest_function)?;
        let (instance, pool) = (lease.instance.parse()?, pool.parse()?);
        let signature =
            Signature { instance, pool, label: label.into(), output, source, flags, target, tool };
        let mut wanted = Requirements::parse(&record.properties)?;
        let image = lease.image.map(|record| {
            wanted.take_image();
            ActionImage { record, constraints: lease.image_constraints, _in_use: None }
        });
        let (digest, command) = (
            function.parse(record.action.as_ref(), "action")?,
            function.parse(lease.command.as_ref(), "command")?,
        );
        let context = RequestContext {
            user: record.user.into(),
            instance: signature.instance.clone(),
            invocation: lease.invocation.into(),
            tool: String::new(),
        };
        let action = Action {
            id: uuid::Uuid::from_slice(key).map_err(|error| Invalid(error.to_string()))?,
            digest,
            command,
            input_root: function.parse(lease.input_root.as_ref(), "input_root")?,
            timeout: Duration::from_millis(lease.timeout_ms),
            do_not_cache: record.do_not_cache,
            properties: record.properties,
            devices: Devices { gpus: lease.gpus, tpu_chips: lease.tpu_chips },
            image,
            input_mounts: lease.input_mounts,
            is_compile: lease.is_compile,
            sharing_group: self.store.sharing_group(&signature.instance).filter(|_| !record.do_not_cache),
            context,
            priority,
            queued_at: UNIX_EPOCH + Duration::from_millis(record.queued_ms),
            inputs: OnceLock::new(),
            recheck_cache: None.into(),
            had_suspect_run: false.into(),
            _pin: self.store.pin(&signature.instance, [digest, command]),
            _active: self.shared.active_instances.add(&signature.pool, &signature.instance),
            signature,
        };
        let run = RunningLease {
            worker: WorkerId(u128::from_be_bytes(record.worker.try_into().unwrap_or_default())),
            lease: lease.id.unwrap_or_default().into(),
            started: Time(Duration::from_millis(record.started_ms)),
            reserved: ByteSize(record.reserved),
            may_park: lease.may_park,
        };
        self.shared.recorder.invocations.resume(action.id, record.timeline);
        Ok((action, wanted, run))
    }
}
