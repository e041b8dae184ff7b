//! Finds the recent actions that have a given file among their inputs, such as a header.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use headroom_proto::{Digest, Instance, directory::Node, limits::MAX_TREE_DEPTH};
use headroom_store::{Store, StoreError};
use uuid::Uuid;

use super::{ActionDefinition, Invocations, Row, read_directory, search::ends_with_segments};

/// The search covers the latest action of this many outputs.
pub const MAX_SEARCHED_ACTIONS: usize = 200;
const MAX_DIRECTORIES: usize = 10_000;
const MAX_PATHS_PER_DIRECTORY: usize = 16;

/// One search for the files of one name.
struct Search<'a> {
    store: &'a Store,
    name: &'a str,
    /// The paths of such files beneath each directory that has been read. Actions share most of their directories.
    found: HashMap<(Instance, Digest), Arc<[String]>>,
}

impl Search<'_> {
    async fn paths_in(&mut self, instance: &Instance, directory: Digest, depth: usize) -> Arc<[String]> {
        let key = (instance.clone(), directory);
        if let Some(paths) = self.found.get(&key) {
            return paths.clone();
        } else if self.found.len() >= MAX_DIRECTORIES || depth > MAX_TREE_DEPTH {
            return Arc::default();
        }
        let mut paths = Vec::new();
        for (name, node) in read_directory(self.store, instance, directory).await.unwrap_or_default() {
            if let Node::Directory(digest) = node {
                let beneath = Box::pin(self.paths_in(instance, digest, depth + 1)).await;
                paths.extend(beneath.iter().map(|path| format!("{name}/{path}")));
            } else if name.eq_ignore_ascii_case(self.name) {
                paths.push(self.name.into());
            }
            paths.truncate(MAX_PATHS_PER_DIRECTORY);
        }
        self.found.entry(key).or_insert(paths.into()).clone()
    }
}

impl Invocations {
    /// Returns the latest actions, in the instances that `may_read` accepts, that have an input whose path ends in `path`.
    pub async fn with_input(
        &self,
        path: &str,
        may_read: impl Fn(&str) -> bool + Send + 'static,
    ) -> Result<HashSet<Uuid>, StoreError> {
        let keep = move |latest: &mut HashMap<_, _>, row: &Row| {
            if latest.len() < MAX_SEARCHED_ACTIONS && may_read(&row.instance) {
                latest.entry((row.instance.clone(), row.output.clone())).or_insert(row.id);
            }
        };
        let path = path.trim_start_matches("./");
        let mut search = Search {
            store: &self.store,
            name: path.rsplit('/').next().unwrap_or_default(),
            found: HashMap::new(),
        };
        let mut matching = HashSet::new();
        for id in self.fold(HashMap::new(), keep).await?.into_values() {
            let Some(record) = self.action(id).await? else { continue };
            let Some(definition) = ActionDefinition::of(&self.store, &record).await else { continue };
            let paths = search.paths_in(&record.instance.parse()?, definition.input_root, 0).await;
            matching.extend(
                paths
                    .iter()
                    .any(|found| ends_with_segments(found, path) || ends_with_segments(path, found))
                    .then_some(id),
            );
        }
        Ok(matching)
    }
}
