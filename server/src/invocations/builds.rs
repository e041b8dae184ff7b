//! Lists builds, and recognises those that use the cache but execute nothing.

use std::collections::HashSet;

use headroom_proto::v1;
use headroom_support::clock;

use super::{Invocations, Verdict};

/// A client that means to execute an action does so this soon after it has missed the cache.
const MAX_MISS_TO_EXECUTE_MS: u64 = 60_000;

impl Invocations {
    /// Returns up to `max` builds that are `wanted`, the latest first.
    pub fn builds(&self, wanted: impl Fn(&v1::BuildRecord) -> bool, max: usize) -> Vec<v1::BuildRecord> {
        self.page_of_builds(wanted, 0, max).0
    }

    /// Returns the builds for which [`is_lookup_only`] holds. A build is left out if its user has executed actions in a
    /// later one, which shows that the flags have been corrected.
    pub fn lookup_only_builds(
        &self,
        wanted: impl Fn(&v1::BuildRecord) -> bool,
        max: usize,
    ) -> Vec<v1::BuildRecord> {
        let mut executing_users = HashSet::new();
        let mut all =
            self.builds(|build| wanted(build) && (has_executed(build) || is_lookup_only(build)), usize::MAX);
        all.retain(|build| {
            let user_and_instance = (build.user.clone(), build.instance.clone());
            if has_executed(build) {
                executing_users.insert(user_and_instance.clone());
            }
            !executing_users.contains(&user_and_instance)
        });
        all.truncate(max);
        all
    }

    /// Returns what [`Self::builds`] would after leaving out the first `skipped`, and the number of all builds that are
    /// `wanted`.
    pub fn page_of_builds(
        &self,
        wanted: impl Fn(&v1::BuildRecord) -> bool,
        skipped: usize,
        max: usize,
    ) -> (Vec<v1::BuildRecord>, usize) {
        let index = self.index.lock();
        let mut all: Vec<_> = index.builds.values().filter(|build| wanted(build)).collect();
        all.sort_unstable_by_key(|build| std::cmp::Reverse((build.first_at_ms, &build.invocation)));
        (all.iter().skip(skipped).take(max).map(|build| (*build).clone()).collect(), all.len())
    }
}

fn has_executed(build: &v1::BuildRecord) -> bool {
    build.queued + build.running + build.succeeded + build.failed + build.cancelled + build.lost > 0
}

/// Returns whether `build` has missed the cache, and then run those actions itself.
pub fn is_lookup_only(build: &v1::BuildRecord) -> bool {
    let was_cut_short = matches!(Verdict::of(build), Some(Verdict::Interrupted | Verdict::Unfinished));
    build.cache_misses > 0
        && !has_executed(build)
        && (build.uploaded > 0
            || !was_cut_short && clock::now_ms() > build.last_at_ms + MAX_MISS_TO_EXECUTE_MS)
}
