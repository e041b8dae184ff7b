//! Stops the actions that a user has cancelled, and keeps a cancelled build from submitting more.

use std::{
    collections::HashSet,
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, Instant},
};

use headroom_proto::v1;
use headroom_scheduler::{Event, Time};
use lru::LruCache;
use tonic::Code;

use super::Driver;
use crate::{
    execution::{command::Cancellation, responses::failure},
    invocations::{BuildKey, RequestContext},
};

const MAX_CANCELLED_BUILDS: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();
/// A cancelled build is refused for this long. After that, a script that always passes the same id can build again.
const REFUSAL_TIME: Duration = Duration::from_hours(1);

/// The builds that have been cancelled lately, by their user. Each has the time and the message of its cancellation.
pub struct CancelledBuilds(LruCache<(Arc<str>, BuildKey), (Instant, Arc<str>)>);

impl Default for CancelledBuilds {
    fn default() -> Self {
        Self(LruCache::sparse(MAX_CANCELLED_BUILDS))
    }
}

impl CancelledBuilds {
    /// Fails with the cancellation's message if the request's build has been cancelled.
    pub fn check(&self, request: &RequestContext) -> Result<(), String> {
        let key = (!self.0.is_empty()).then(|| BuildKey::of(request)).flatten();
        match key.and_then(|key| self.0.peek(&(request.user.clone(), key))) {
            Some((at, message)) if at.elapsed() < REFUSAL_TIME => Err(message.to_string()),
            _ => Ok(()),
        }
    }

    fn add(&mut self, build: &RequestContext, message: &Arc<str>) {
        if let Some(key) = BuildKey::of(build) {
            self.0.put((build.user.clone(), key), (Instant::now(), message.clone()));
        }
    }
}

impl Driver {
    /// Ends each action whose waiters are all selected. An action that someone else waits for too goes on.
    pub(super) fn cancel(
        &mut self,
        Cancellation { selects, ends_builds, message, is_by_operation }: Cancellation,
    ) -> v1::CancelResponse {
        let (message, mut jobs, mut counts) = (Arc::from(message), Vec::new(), v1::CancelResponse::default());
        ends_builds.iter().flatten().for_each(|build| self.cancelled_builds.add(build, &message));
        let mut code = if is_by_operation { Code::Cancelled } else { Code::FailedPrecondition };
        let polled_since = Time(self.now().0.saturating_sub(self.scheduler.policy().abandon_after));
        let all_waiters: Vec<_> = self.operations.waiters(polled_since).collect();
        for (job, id, waiters) in all_waiters {
            let selected: Vec<_> = waiters.iter().filter(|waiter| selects(id, waiter)).collect();
            for waiter in &selected {
                self.operations.forget_polls(job, &waiter.user);
            }
            for build in selected.iter().filter(|_| ends_builds.is_some()) {
                self.cancelled_builds.add(build, &message);
            }
            // Bazel would run the action again if the code were CANCELLED.
            if selected.iter().any(|waiter| waiter.tool.starts_with("bazel")) {
                code = Code::FailedPrecondition;
            }
            jobs.extend((selected.len() == waiters.len()).then_some(job));
            counts.spared += u64::from(!selected.is_empty() && selected.len() < waiters.len());
        }
        let (selected, count): (HashSet<_>, _) = (jobs.iter().copied().collect(), jobs.len());
        jobs.retain(|job| self.operations.followers(*job).iter().all(|follower| selected.contains(follower)));
        counts.spared += (count - jobs.len()) as u64;
        counts.cancelled = jobs.len() as u64;
        // Queued jobs and followers are mostly the newer ones. Ending them first keeps them from being started.
        jobs.sort_unstable_by(|a, b| b.cmp(a));
        for job in jobs {
            let response = failure(code, &*message);
            if self.abandon_follower(job, &response) {
                self.operations.end(job, response, self.now());
            } else {
                self.handle(Event::Cancel { job }, Some(response));
            }
        }
        counts
    }
}
