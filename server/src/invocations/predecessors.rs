//! Finds the earlier actions with which to compare one that missed the cache.

use headroom_scheduler::estimator::portable_path;
use headroom_store::StoreError;
use uuid::Uuid;

use super::{
    Invocations,
    row::{Row, State},
};

/// More than one earlier action is compared, since people switch between a few sets of flags, and the last action is
/// not always the most similar.
const MAX_PREDECESSORS: usize = 4;

impl Invocations {
    /// Returns the earlier actions that say most about why action `id` missed the cache, the latest first. These are
    /// the very same action, or else the last few with its output, or else those with that output in another
    /// configuration.
    pub async fn predecessors(&self, id: Uuid) -> Result<Vec<Row>, StoreError> {
        let Some(action) = self.row(id).filter(|row| !row.output.is_empty()) else {
            return Ok(Vec::new());
        };
        let (stem, is_object) = portable_stem(&action.output);
        let stem = stem.to_owned();
        let keep = move |(closest, found): &mut (u8, Vec<Row>), row: &Row| {
            if row.id >= id
                || row.instance != action.instance
                || portable_stem(&row.output) != (&stem, is_object)
            {
                return;
            }
            let was_cached = matches!(row.state, State::Succeeded | State::Uploaded);
            let is_same = row.hash == action.hash && (was_cached || found.is_empty());
            let closeness = u8::from(row.output == action.output) + u8::from(is_same);
            // The same build's action in another configuration is no predecessor, since a build compiles a file for its
            // tools as well as for its targets.
            let is_from_same_build =
                closeness == 0 && row.builds.iter().any(|build| action.builds.contains(build));
            if closeness > *closest {
                (*closest, *found) = (closeness, Vec::new());
            }
            let is_new =
                (is_same || row.hash != action.hash) && found.iter().all(|other| other.hash != row.hash);
            if !is_from_same_build && is_new && closeness == *closest && found.len() < MAX_PREDECESSORS {
                found.push(row.clone());
            }
        };
        Ok(self.fold((0, Vec::new()), keep).await?.1)
    }
}

/// Returns an output's path without what depends on the configuration, and whether it is an object file. An object file
/// loses its extension, which is `.pic.o` in some configurations.
fn portable_stem(output: &str) -> (&str, bool) {
    let output = portable_path(output);
    output.strip_suffix(".o").map_or((output, false), |stem| (stem.trim_end_matches(".pic"), true))
}
