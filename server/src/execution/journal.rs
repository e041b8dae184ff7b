//! The leases that are out, as they are stored: part of data format 1. With them a server that has
//! restarted takes up the runs that its workers carried on with.

use std::{
    ops::ControlFlow,
    sync::{Arc, OnceLock, Weak},
    time::{Duration, UNIX_EPOCH},
};

use futures::{StreamExt, stream};
use headroom_proto::{ByteSize, DigestFunction, Invalid, platform::Requirements, reapi, v1, wire};
use headroom_scheduler::{Devices, RunningLease, Time, WorkerId, estimator::Signature};
use headroom_store::{Store, StoreError, Table};
use headroom_support::clock;
use tokio_util::sync::CancellationToken;

use super::{Action, CHECKS_AT_ONCE, Farm};
use crate::activity::Asker;

/// Stored under its operation's UUID. It has all that a report needs, so that start-up reads no blob.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Record {
    /// As it was sent.
    #[prost(message, required, tag = "1")]
    lease: v1::Lease,
    #[prost(bytes = "vec", tag = "2")]
    worker: Vec<u8>,
    #[prost(message, optional, tag = "3")]
    action: Option<reapi::Digest>,
    #[prost(bool, tag = "4")]
    do_not_cache: bool,
    #[prost(message, repeated, tag = "5")]
    properties: Vec<reapi::platform::Property>,
    #[prost(string, tag = "6")]
    user: String,
    #[prost(int32, tag = "7")]
    priority: i32,
    /// Milliseconds since 1970.
    #[prost(uint64, tag = "8")]
    queued_ms: u64,
    #[prost(uint64, tag = "9")]
    started_ms: u64,
    #[prost(uint64, tag = "10")]
    reserved: u64,
    /// The rest is its signature.
    #[prost(string, tag = "11")]
    pool: String,
    #[prost(string, tag = "12")]
    label: String,
    #[prost(string, tag = "13")]
    output: String,
    #[prost(fixed64, tag = "14")]
    flags: u64,
    #[prost(string, tag = "15")]
    target: String,
    #[prost(string, tag = "16")]
    tool: String,
    /// With this run as its last.
    #[prost(message, required, tag = "17")]
    story: v1::ActionRecord,
}

impl Record {
    pub(super) fn new(
        action: &Action,
        lease: v1::Lease,
        run: &RunningLease,
        story: v1::ActionRecord,
    ) -> Self {
        let Signature { pool, label, output, flags, target, tool, .. } = action.signature.clone();
        Self {
            lease,
            worker: run.worker.0.to_be_bytes().into(),
            action: Some(action.digest.to_wire()),
            do_not_cache: action.do_not_cache,
            properties: action.properties.clone(),
            user: action.asker.user.to_string(),
            priority: action.priority,
            queued_ms: wire::millis(clock::since_epoch(action.queued_at)),
            started_ms: wire::millis(run.started.0),
            reserved: run.reserved.0,
            pool: pool.to_string(),
            label: label.to_string(),
            output,
            flags,
            target,
            tool,
            story,
        }
    }
}

/// Breaks if another server is the scheduler now, so that nothing more reaches a worker.
pub async fn write_journal(store: &Store, records: Vec<(Vec<u8>, Option<Record>)>) -> ControlFlow<()> {
    match if records.is_empty() { Ok(()) } else { insist(store, Table::Journal, records).await } {
        Err(StoreError::NotLeader) => return ControlFlow::Break(()),
        Err(error) => {
            tracing::warn!("cannot write the journal, so a restart would run some actions again: {error}");
        }
        Ok(()) => {}
    }
    ControlFlow::Continue(())
}

/// Waits out an outage of a shared store. A long one ends the term.
pub async fn insist<T: prost::Message + Clone + 'static>(
    store: &Store,
    table: Table,
    records: Vec<(Vec<u8>, Option<T>)>,
) -> Result<(), StoreError> {
    if !store.is_shared() {
        return store.put_records(table, records).await;
    }
    loop {
        match store.put_records(table, records.clone()).await {
            Err(StoreError::Unavailable(_)) => tokio::time::sleep(Duration::from_millis(200)).await,
            outcome => return outcome,
        }
    }
}

/// Pins the inputs of those that are still in progress, and then cancels `done`. A shared store evicts nothing until then.
async fn repin(store: Store, actions: Vec<Weak<Action>>, done: CancellationToken) {
    let store = &store;
    let pin = |action: Weak<Action>| async move {
        // If some are gone, the worker says so, or has them already.
        if let Some(action) = action.upgrade()
            && let Ok(tree) = store.pin_tree(&action.signature.instance, action.input_root).await
        {
            _ = action.inputs.set(tree);
        }
    };
    stream::iter(actions).for_each_concurrent(CHECKS_AT_ONCE, pin).await;
    done.cancel();
}

impl Farm {
    /// Takes up the stored leases. Their inputs are pinned again in the background.
    pub(super) async fn adopt_journal(&self) -> Result<(), StoreError> {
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
            let spec = self.job_spec(&action, wanted, estimate, &mut v1::ActionRecord::default());
            (action, spec, run)
        });
        let adopted: Vec<_> = specified.collect();
        _ = self
            .ask(|driver| {
                for (action, spec, run) in adopted {
                    driver.adopt(action, spec, run);
                }
            })
            .await;
        tokio::spawn(repin(self.store.clone(), actions, self.shared.repinned.clone()));
        Ok(())
    }

    fn restore(&self, key: &[u8], record: Record) -> Result<(Action, Requirements, RunningLease), Invalid> {
        let Record { lease, pool, label, output, flags, target, tool, priority, .. } = record;
        let function = DigestFunction::from_wire(lease.digest_function)?;
        let (instance, pool) = (lease.instance.parse()?, pool.parse()?);
        let signature = Signature { instance, pool, label: label.into(), output, flags, target, tool };
        let wanted = Requirements::parse(&record.properties)?;
        let (digest, command) = (
            function.parse(record.action.as_ref(), "action")?,
            function.parse(lease.command.as_ref(), "command")?,
        );
        let asker = Asker {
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
            asker,
            priority,
            queued_at: UNIX_EPOCH + Duration::from_millis(record.queued_ms),
            inputs: OnceLock::new(),
            to_confirm: None.into(),
            had_suspect_run: false.into(),
            _pin: self.store.pin(&signature.instance, [digest, command]),
            _visit: self.shared.visits.begin(&signature.pool, &signature.instance),
            signature,
        };
        let run = RunningLease {
            worker: WorkerId(u128::from_be_bytes(record.worker.try_into().unwrap_or_default())),
            lease: lease.id.unwrap_or_default().into(),
            started: Time(Duration::from_millis(record.started_ms)),
            reserved: ByteSize(record.reserved),
        };
        self.shared.witness.activity.resume(action.id, record.story);
        Ok((action, wanted, run))
    }
}
