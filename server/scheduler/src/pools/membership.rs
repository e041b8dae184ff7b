//! Which workers belong in a pool, and how the operator changes that.

use headroom_proto::{PoolName, quoted, v1};

use super::{Known, Pools};
use crate::{Effect, Scheduler, Time, WorkerSpec};

const MAX_POOLS: usize = 256;
const MAX_REFUSED: usize = 8;

impl Pools {
    /// Checks what no fingerprint can change.
    fn check_declared(&self, worker: &WorkerSpec) -> Result<(), String> {
        let (pool, facts) = (&worker.pool, &worker.platform.facts);
        if !self.known.contains_key(pool) && self.known.len() >= MAX_POOLS {
            return Err(format!(
                "the farm has {MAX_POOLS} pools, and can have no more. Join one with --pool, or drop one with `headroom pool forget`"
            ));
        }
        let mut declared = self.config(pool).into_iter().flat_map(|config| config.facts.as_map());
        match declared.find(|(name, value)| !facts.provides(name, value)) {
            None => Ok(()),
            Some((name, value)) => Err(format!(
                "the server's config gives pool \"{pool}\" {name}={value}, but worker {} has {}. \
                 Join another pool with --pool, or correct the config. `headroom doctor` shows what this host has",
                worker.name,
                facts.get(name).map_or_else(|| format!("no fact {name:?}"), |own| format!("{name}={own}"))
            )),
        }
    }
}

impl Scheduler {
    /// Checks that a worker belongs in the pool that it names. One that differs is remembered, so that
    /// [`Self::accept`] can make it the pool's.
    pub fn admit(&mut self, worker: &WorkerSpec) -> Result<(), String> {
        self.known.check_declared(worker)?;
        let (pool, fingerprint) = (&worker.pool, &worker.platform.fingerprint);
        let Some(Known { accepted: Some(accepted), refused, .. }) = self.known.known.get_mut(pool) else {
            return Ok(());
        };
        if accepted.fingerprint == *fingerprint {
            return Ok(());
        }
        refused.retain(|other| other.platform.fingerprint != *fingerprint);
        refused.push(worker.clone());
        if refused.len() > MAX_REFUSED {
            refused.remove(0);
        }
        Err(format!(
            "worker {} differs from pool \"{pool}\": {}. Join another pool with --pool. Or, if the whole pool has changed, run \
             `headroom pool accept {pool} {fingerprint}`, which retires its cached results and its other workers",
            worker.name,
            worker.platform.differences_from(accepted).join("; "),
        ))
    }

    /// Gives `pool` the fingerprint of a worker that it refused, and lets go of its present workers.
    pub fn accept(
        &mut self,
        pool: &PoolName,
        fingerprint: Option<&str>,
        now: Time,
    ) -> Result<(v1::AcceptPoolResponse, Vec<Effect>), String> {
        let known = self.known.known.get(pool).ok_or_else(|| self.known.unknown(pool))?;
        let present = known.accepted.clone().unwrap_or_default();
        if fingerprint == Some(&present.fingerprint) {
            let unchanged =
                v1::AcceptPoolResponse { fingerprint: present.fingerprint.to_string(), ..Default::default() };
            return Ok((unchanged, Vec::new()));
        }
        let is_named =
            |worker: &&WorkerSpec| fingerprint.is_none_or(|named| *worker.platform.fingerprint == *named);
        let worker = match known.refused.iter().filter(is_named).collect::<Vec<_>>()[..] {
            [worker] => worker.clone(),
            [] => {
                return Err(format!(
                    "pool \"{pool}\" has refused no worker{} since the server started. Start the new worker, and run the command that it prints",
                    fingerprint
                        .map(|named| format!(" with fingerprint {}", quoted(named)))
                        .unwrap_or_default()
                ));
            }
            _ => {
                return Err(format!(
                    "pool \"{pool}\" has refused several kinds of worker. Name one's fingerprint, which `headroom pool show {pool}` lists"
                ));
            }
        };
        self.now = self.now.max(now);
        let members = self.workers_where(|member| member.spec.pool == *pool);
        let response = v1::AcceptPoolResponse {
            fingerprint: worker.platform.fingerprint.to_string(),
            differences: worker.platform.differences_from(&present),
            dismissed_workers: members.len().try_into().unwrap_or(u32::MAX),
        };
        for id in members {
            self.remove_worker(id, None);
        }
        self.known.known.insert(pool.clone(), Known::default());
        self.known.note(&worker, self.now);
        self.effects.push(Effect::PoolChanged(pool.clone()));
        Ok((response, std::mem::take(&mut self.effects)))
    }

    /// Drops all that was learned of a pool that has no workers. Its next worker sets its fingerprint.
    pub fn forget(&mut self, pool: &PoolName) -> Result<Vec<Effect>, String> {
        if !self.workers_where(|worker| worker.spec.pool == *pool).is_empty() {
            return Err(format!("pool \"{pool}\" has workers. Stop them first"));
        }
        self.known.known.remove(pool).ok_or_else(|| self.known.unknown(pool))?;
        if *pool == PoolName::default() || self.known.config(pool).is_some() {
            self.known.known.insert(pool.clone(), Known::default());
        }
        if self.pools.get(pool).is_some_and(|pool| pool.queue.is_empty()) {
            self.pools.remove(pool);
        }
        Ok(vec![Effect::PoolChanged(pool.clone())])
    }
}
