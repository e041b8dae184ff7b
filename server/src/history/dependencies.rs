//! Records in the history how long a build goes on after each output, so that the longest paths start first.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use headroom_proto::{Digest, wire};
use headroom_scheduler::estimator::{DependencyGraph, FileId, Record, Signature, Tiers};
use headroom_store::{InputTree, Table};
use headroom_support::blocking;
use parking_lot::Mutex;

use super::History;

/// The graph of recent actions. It is not stored, since the history keeps what it has shown.
#[derive(Default)]
pub struct Dependencies {
    graph: Mutex<DependencyGraph>,
    /// The hasher that keeps the files of one instance from matching those of another.
    hasher: RandomState,
}

impl History {
    /// Records that `action` took `duration` to make `outputs` from `inputs`. A failure is only logged.
    pub async fn record_dependencies(
        &self,
        action: &Signature,
        duration: Duration,
        inputs: Arc<InputTree>,
        outputs: Vec<Digest>,
    ) {
        let (dependencies, key) = (self.dependencies.clone(), Tiers::of(action).output);
        let salt = dependencies.hasher.hash_one(&action.instance);
        let added = blocking(move || {
            let inputs: Vec<_> = inputs.short_hashes().into_iter().map(|hash| FileId(hash ^ salt)).collect();
            let outputs = outputs.iter().filter_map(InputTree::short_hash).map(|hash| FileId(hash ^ salt));
            dependencies.graph.lock().add(key, duration, &inputs, outputs.collect())
        });
        let Some(paths) = added.await.ok().filter(|paths| !paths.is_empty()) else { return };
        let _writing = self.free_records.lock().await;
        let keys = paths.iter().map(|(key, _)| key.clone()).collect();
        let change = self.store.change_records(Table::History, keys, move |found: Vec<Option<Record>>| {
            // The changes go from the newest action to the oldest, and the newest action for an output must win.
            let changed = paths.into_iter().zip(found).rev().filter_map(|((key, downstream), record)| {
                Some((key, Some(Record { downstream_ms: wire::millis(downstream).max(1), ..record? })))
            });
            (changed.collect(), ())
        });
        if let Err(error) = change.await {
            tracing::warn!("cannot record what {} depends on: {error}", action.label);
        }
    }
}
