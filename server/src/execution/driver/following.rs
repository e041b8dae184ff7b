//! Lets an action wait for the same action of another instance in its sharing group, in place of running again.
//!
//! A follower has an operation of its own, in its own instance, but the scheduler does not know of it.

use headroom_proto::reapi::ExecuteResponse;
use headroom_scheduler::{Ending, Event, JobId};

use super::Driver;
use crate::execution::{
    command::{FollowedEnd, Pending},
    operations::Progress,
    responses::is_success,
};

/// A job that follows another.
pub struct Follower {
    followed: JobId,
    /// The job needs this if it has to run after all.
    pending: Pending,
}

impl Driver {
    /// Makes `job` follow another if it may and can, and otherwise gives it to the scheduler.
    pub(super) fn follow_or_queue(&mut self, job: JobId, pending: Pending) {
        let Some(action) = self.operations.action(job) else { return };
        self.recorder.queued(action, pending.record.clone());
        if pending.on_followed_end.is_some()
            && let Some(followed) = self.operations.follow(job)
        {
            let event = Event::Reprioritize {
                job: followed,
                priority: pending.spec.priority,
                user: pending.spec.user.clone(),
            };
            self.followers.insert(job, Follower { followed, pending });
            self.merged += 1;
            return self.handle(event, None);
        }
        self.operations.offer_to_group(job);
        self.handle(Event::Submit { job, spec: pending.spec }, None);
    }

    /// Passes the `response` of `job` on to its followers. Returns those to which the response does not apply, because
    /// the job was stopped or its own instance lacked something. They must be given to [`Self::start_again`].
    pub(super) fn end_followers(
        &mut self,
        job: JobId,
        ending: &Ending,
        response: &ExecuteResponse,
    ) -> Vec<JobId> {
        let followers = self.operations.followers(job);
        let applies = response.result.is_some() || matches!(ending, Ending::Failed(_));
        let Some(action) = self.operations.action(job).filter(|_| applies) else { return followers };
        for job in followers {
            if let Some(sender) =
                self.followers.get_mut(&job).and_then(|follower| follower.pending.on_followed_end.take())
            {
                _ = sender.send(FollowedEnd {
                    job,
                    ran_in: action.signature.instance.clone(),
                    response: response.clone(),
                });
            }
        }
        Vec::new()
    }

    /// Starts a follower afresh. Of several, the first is queued and the others follow that one.
    pub(super) fn start_again(&mut self, job: JobId) {
        if let Some(pending) = self.stop_following(job) {
            self.operations.set_progress(job, &Progress::Queued);
            self.follow_or_queue(job, pending);
        }
    }

    pub(super) fn on_followed_received(&mut self, job: JobId, response: Option<ExecuteResponse>) {
        let Some(response) = response else { return self.start_again(job) };
        if let Some(action) = self.stop_following(job).and(self.operations.action(job)) {
            if is_success(&response) {
                self.recorder.shared(action, response.result.as_ref());
            } else {
                self.recorder.ended(action, &Ending::Completed, &response);
            }
            self.operations.end(job, response, self.now());
        }
    }

    /// Records that no client wants `job` any more. Returns false, and does nothing, unless `job` is a follower.
    pub(super) fn abandon_follower(&mut self, job: JobId, response: &ExecuteResponse) -> bool {
        let action = self.stop_following(job).and(self.operations.action(job));
        action.inspect(|action| self.recorder.ended(action, &Ending::Abandoned, response)).is_some()
    }

    /// Says what `job` waits for, if it is queued or follows another.
    pub(super) fn why_waiting(&self, job: JobId) -> Option<String> {
        if self.followers.contains_key(&job) {
            return Some(
                "It waits for the same action of another instance, with which this one shares results."
                    .into(),
            );
        }
        self.scheduler.why_waiting(job)
    }

    /// Returns `None`, and does nothing, unless `job` is a follower.
    fn stop_following(&mut self, job: JobId) -> Option<Pending> {
        let Follower { followed, pending } = self.followers.remove(&job)?;
        self.operations.unfollow(job, followed);
        Some(pending)
    }
}
