//! This module receives each [`Event`], and passes it to the code that acts on it.

use headroom_proto::ByteSize;

use crate::{
    events::{Effect, Ending, Event, LeaseUsage, Outcome},
    ids::{JobId, LeaseId, WorkerId},
    reasons::LossCause,
    retry::RetryCause,
    spec::User,
    state::{
        Scheduler, Timer,
        worker::{Drain, Worker},
    },
    time::Time,
};

impl Scheduler {
    /// Applies `event`, which happened at `now`, and starts every job that can start. Returns the effects that the
    /// caller must carry out, in order.
    pub fn handle(&mut self, event: Event, now: Time) -> Vec<Effect> {
        self.now = self.now.max(now);
        match event {
            Event::Submit { job, spec } => {
                self.add_job(job, spec, self.now);
                self.enqueue(job);
            }
            Event::Adopt { job, spec, run } => self.adopt(job, spec, run),
            Event::Watched { job, watched } => self.set_watched(job, watched),
            Event::Cancel { job } => self.end_job(job, Ending::Abandoned),
            Event::Reprioritize { job, priority, user } => self.reprioritize(job, priority, user),
            Event::Joined { worker, spec, budget, leases } => {
                self.connect_worker(worker, spec, budget, &leases);
            }
            Event::Disconnected { worker } => {
                _ = self.update_worker(worker, |worker| worker.connected = false);
            }
            Event::Drain { worker, timeout } => self.drain_worker(worker, timeout),
            Event::Draining { worker } => {
                _ = self.update_worker(worker, |worker| _ = worker.drain.get_or_insert(Drain::ByWorker));
            }
            Event::Left { worker } => self.remove_worker(worker, &RetryCause::HandedBack),
            Event::Heartbeat { worker, budget, leases } => self.on_heartbeat(worker, budget, &leases),
            Event::Finished { worker, lease, peak, outcome } => {
                self.on_finished(worker, lease, peak, outcome);
            }
            Event::ProvisioningUpdated { pool, offer } => self.on_provisioning_offer(&pool, offer),
            Event::Tick => self.on_tick(),
        }
        while let Some(pool) = self.pools_to_dispatch.pop_first() {
            self.dispatch(&pool);
        }
        self.set_initial_wait_causes();
        std::mem::take(&mut self.effects)
    }

    /// Gives a job the more urgent of its own priority and `priority`. A queued job also passes to `user` if that user
    /// has fewer jobs queued, so that no one is held up by wanting a job that is deep in another user's queue.
    fn reprioritize(&mut self, id: JobId, priority: i32, user: User) {
        let was_queued = self.dequeue(id);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.spec.priority = job.spec.priority.min(priority);
        if was_queued {
            if self.accounts.queued(&user.name) < self.accounts.queued(&job.spec.user.name) {
                self.accounts.add_job(&user);
                self.accounts.remove_job(&std::mem::replace(&mut job.spec.user, user));
            }
            self.enqueue(id);
        }
    }

    /// Starts or cancels the timer that abandons a job for which no client waits.
    fn set_watched(&mut self, id: JobId, watched: bool) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if let Some(at) = job.abandon_at.take() {
            self.timers.remove(&(at, id, Timer::Abandon));
        }
        if !watched {
            let at = self.now + self.policy.abandon_after;
            job.abandon_at = Some(at);
            self.timers.insert((at, id, Timer::Abandon));
        }
    }

    fn on_heartbeat(&mut self, id: WorkerId, budget: ByteSize, leases: &[LeaseUsage]) {
        let now = self.now;
        let peaks = self.update_worker(id, |worker| {
            worker.record_heartbeat(budget, now);
            leases
                .iter()
                .filter_map(|usage| Some((worker.record_usage(usage)?, usage.peak)))
                .collect::<Vec<_>>()
        });
        for usage in leases.iter().filter(|usage| usage.parks > 0) {
            self.record_parking(id, usage);
        }
        for (job, peak) in peaks.unwrap_or_default() {
            if let Some(job) = self.jobs.get(&job) {
                self.groups.record_peak(job.spec.group, peak);
            }
            self.move_if_outgrowing_worker(job, peak);
        }
    }

    fn on_finished(&mut self, worker: WorkerId, lease: LeaseId, peak: ByteSize, outcome: Outcome) {
        let now = self.now;
        let Some(job) = self.job_of(worker, lease) else { return };
        match outcome {
            Outcome::Completed => {
                self.update_worker(worker, Worker::record_success);
                if let Some(id) = self.release_lease(worker, lease) {
                    self.groups.record_finished(self.jobs.get(&id).and_then(|job| job.spec.group), peak);
                    self.end_job(id, Ending::Completed);
                }
            }
            Outcome::OutOfMemory(mut kill) => {
                // Pages that a run had marked as free come back from parking as used, so its size proves nothing.
                kill.alone &= self
                    .workers
                    .get(&worker)
                    .and_then(|worker| worker.run(lease))
                    .is_some_and(|run| run.parks == 0);
                self.retry_or_fail(worker, lease, RetryCause::OutOfMemory { peak, kill });
            }
            Outcome::ParkingFailed(report) => {
                self.retry_or_fail(worker, lease, RetryCause::ParkingFailed { peak, report });
            }
            Outcome::HandedBack => self.retry_or_fail(worker, lease, RetryCause::HandedBack),
            Outcome::DiskFull { reason, cause } => {
                self.retry_or_fail_after_full_disk(worker, lease, reason, cause);
            }
            Outcome::Fault(reason) => {
                self.update_worker(worker, |worker| worker.record_fault(job, &reason, now));
                self.retry_or_fail(worker, lease, RetryCause::Lost(LossCause::Reported(reason)));
            }
        }
    }

    fn on_tick(&mut self) {
        self.fire_timers();
        self.remove_silent_workers();
        self.end_expired_quarantines();
        self.requeue_runs_of_absent_workers();
        self.give_up_parked_runs();
        self.fail_unschedulable_jobs();
        self.update_wait_causes();
        self.refresh_pool_records();
    }

    fn fire_timers(&mut self) {
        while let Some(&(at, id, timer)) = self.timers.first()
            && at <= self.now
        {
            self.timers.pop_first();
            match timer {
                // Queueing the job again gives it the rank of an aged job.
                Timer::Age if self.dequeue(id) => self.enqueue(id),
                Timer::Age => {}
                Timer::Abandon => self.end_job(id, Ending::Abandoned),
            }
        }
    }
}
