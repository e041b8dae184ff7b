//! This module carries out the operator's commands `headroom pool accept_fingerprint` and `headroom pool forget_pool`.

use headroom_proto::{PoolName, v1};

use crate::{events::Effect, reasons::CommandError, retry::RetryCause, state::Scheduler, time::Time};

impl Scheduler {
    /// Gives `pool` the fingerprint of a worker that it has refused, and removes the pool's present workers.
    /// `fingerprint` may be `None` if the pool has refused only one. Returns the answer for the operator, and the
    /// effects to carry out.
    pub fn accept_fingerprint(
        &mut self,
        pool: &PoolName,
        fingerprint: Option<&str>,
        now: Time,
    ) -> Result<(v1::AcceptPoolResponse, Vec<Effect>), String> {
        let current = self.pools.platform(pool).cloned().unwrap_or_default();
        let worker = self.pools.worker_to_accept(pool, fingerprint).map_err(|error| error.to_string())?;
        let Some(worker) = worker.cloned() else {
            let unchanged =
                v1::AcceptPoolResponse { fingerprint: current.fingerprint.to_string(), ..Default::default() };
            return Ok((unchanged, Vec::new()));
        };
        self.now = self.now.max(now);
        let members = self.workers_where(|member| member.spec.pool == *pool);
        let response = v1::AcceptPoolResponse {
            fingerprint: worker.platform.fingerprint.to_string(),
            differences: worker.platform.differences_from(&current),
            dismissed_workers: members.len().try_into().unwrap_or(u32::MAX),
        };
        for id in members {
            self.remove_worker(id, &RetryCause::HandedBack);
        }
        self.pools.reset(pool);
        self.pools.record_worker(&worker, self.now);
        self.effects.push(Effect::PoolChanged(pool.clone()));
        Ok((response, std::mem::take(&mut self.effects)))
    }

    /// Drops all that was learned of `pool`, so that its next worker sets its fingerprint. Fails with a message if the
    /// pool is unknown or has workers.
    pub fn forget_pool(&mut self, pool: &PoolName) -> Result<Vec<Effect>, String> {
        if self.workers.values().any(|worker| worker.spec.pool == *pool) {
            return Err(CommandError::PoolHasWorkers { pool: pool.clone() }.to_string());
        }
        self.pools.forget_pool(pool).map_err(|error| error.to_string())?;
        if self.pool_states.get(pool).is_some_and(|pool| pool.queue.is_empty()) {
            self.pool_states.remove(pool);
        }
        Ok(vec![Effect::PoolChanged(pool.clone())])
    }
}
