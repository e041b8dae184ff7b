//! This module learns which actions needed the outputs of which others, and so how long a build waits after each.
//!
//! A client submits an action only once its inputs exist, so the farm never sees a build's graph in advance. It sees
//! the graph afterwards: an action whose input has the digest of a recent output depends on the action that made it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    time::Duration,
};

use super::record::Key;

/// The most actions that the graph holds. A build of jaxlib has about 7,500.
const MAX_ACTIONS: usize = 100_000;
/// The most outputs and dependencies that those actions have together.
const MAX_LINKS: usize = 2_000_000;
/// The most outputs of one action that later actions are matched against.
const MAX_OUTPUTS: usize = 256;
/// A path must grow by this share to be passed on, which saves most of the writes to the history.
const MIN_GROWTH_PERCENT: u32 = 2;

/// A hash of a file's digest and instance.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileId(pub u64);

/// The actions that have succeeded most recently, and which of them fed which.
#[derive(Default)]
pub struct DependencyGraph {
    /// The actions, the oldest first. Each has a serial number, and depends only on actions with lower numbers.
    actions: VecDeque<Node>,
    first_serial: u64,
    producers: HashMap<FileId, u64>,
    links: usize,
}

struct Node {
    key: Key,
    duration: Duration,
    downstream: Duration,
    outputs: Vec<FileId>,
    dependencies: Vec<u64>,
}

impl DependencyGraph {
    /// Adds an action that has succeeded, whose record has `key`. Returns the keys of the earlier actions that this one
    /// has given a longer path, each with the time from its end to the end of that path.
    pub fn add(
        &mut self,
        key: Key,
        duration: Duration,
        inputs: &[FileId],
        mut outputs: Vec<FileId>,
    ) -> Vec<(Key, Duration)> {
        let dependencies: BTreeSet<_> =
            inputs.iter().filter_map(|file| self.producers.get(file).copied()).collect();
        let changes = self.lengthen_paths(dependencies.iter().map(|serial| (*serial, duration)).collect());

        outputs.truncate(MAX_OUTPUTS);
        outputs.shrink_to_fit();
        let serial = self.first_serial + self.actions.len() as u64;
        self.producers.extend(outputs.iter().map(|file| (*file, serial)));
        self.links += outputs.len() + dependencies.len();
        let dependencies = dependencies.into_iter().collect();
        self.actions.push_back(Node { key, duration, downstream: Duration::ZERO, outputs, dependencies });
        while self.actions.len() > MAX_ACTIONS || self.links > MAX_LINKS {
            self.remove_oldest();
        }
        changes
    }

    /// Offers each action in `offers` a path, and passes what it gains on to its dependencies. The newest action goes
    /// first, so each is visited once.
    fn lengthen_paths(&mut self, mut offers: BTreeMap<u64, Duration>) -> Vec<(Key, Duration)> {
        let mut changes = Vec::new();
        while let Some((serial, downstream)) = offers.pop_last() {
            let index = serial.checked_sub(self.first_serial).and_then(|index| index.try_into().ok());
            let Some(node) = index.and_then(|index| self.actions.get_mut(index)) else { break };
            if downstream > node.downstream.saturating_add(node.downstream / 100 * MIN_GROWTH_PERCENT) {
                node.downstream = downstream;
                changes.push((node.key.clone(), downstream));
                for dependency in &node.dependencies {
                    let offer = offers.entry(*dependency).or_default();
                    *offer = downstream.saturating_add(node.duration).max(*offer);
                }
            }
        }
        changes
    }

    fn remove_oldest(&mut self) {
        let Some(node) = self.actions.pop_front() else { return };
        for file in &node.outputs {
            if self.producers.get(file) == Some(&self.first_serial) {
                self.producers.remove(file);
            }
        }
        self.links -= node.outputs.len() + node.dependencies.len();
        self.first_serial += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Adds the action `name`, whose one output has the same name. Returns the changes as "NAME SECONDS".
    fn add(graph: &mut DependencyGraph, name: u8, seconds: u64, inputs: &[u8]) -> Vec<String> {
        let inputs: Vec<_> = inputs.iter().map(|name| FileId((*name).into())).collect();
        let changes = graph.add(vec![name], Duration::from_secs(seconds), &inputs, vec![FileId(name.into())]);
        changes.iter().map(|(key, time)| format!("{} {}", char::from(key[0]), time.as_secs())).collect()
    }

    #[test]
    fn one_build_teaches_the_longest_path_after_every_action() {
        let graph = &mut DependencyGraph::default();
        assert!(add(graph, b'a', 1, b"s").is_empty());
        assert_eq!(add(graph, b'b', 10, b"a"), ["a 10"]);
        assert!(add(graph, b'c', 3, b"as").is_empty());
        assert_eq!(add(graph, b'd', 20, b"c"), ["c 20", "a 23"]);
        assert_eq!(add(graph, b'e', 5, b"bd"), ["d 5", "c 25", "b 5", "a 28"]);
    }

    #[test]
    fn the_graph_stays_within_its_bounds() {
        let mut graph = DependencyGraph::default();
        for serial in 0..MAX_ACTIONS as u64 + 10 {
            graph.add(Key::new(), Duration::ZERO, &[FileId(serial)], vec![FileId(serial + 1)]);
        }
        assert_eq!([graph.actions.len(), graph.producers.len(), graph.links / 2], [MAX_ACTIONS; 3]);
    }
}
