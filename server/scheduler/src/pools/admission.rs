//! This module decides whether a worker may join a pool: it must have the declared facts and the pool's fingerprint.

use headroom_proto::PoolName;

use super::{KnownPool, Pools};
use crate::{
    reasons::{AdmissionError, CommandError},
    spec::WorkerSpec,
};

const MAX_POOLS: usize = 256;
const MAX_REFUSED_WORKERS: usize = 8;

impl Pools {
    /// Checks the conditions that accepting a new fingerprint cannot change: that the farm has room for the worker's
    /// pool, and that the worker has the facts that the config declares for that pool.
    pub(crate) fn check_declared<'a>(&'a self, worker: &'a WorkerSpec) -> Result<(), AdmissionError<'a>> {
        let (pool, facts) = (&worker.pool, &worker.platform.facts);
        if !self.known.contains_key(pool) && self.known.len() >= MAX_POOLS {
            return Err(AdmissionError::TooManyPools { max: MAX_POOLS });
        }
        let mut declared = self.config(pool).into_iter().flat_map(|config| config.facts.as_map());
        match declared.find(|(name, value)| !facts.provides(name, value)) {
            None => Ok(()),
            Some((name, value)) => Err(AdmissionError::MissingDeclaredFact {
                worker: &worker.name,
                pool,
                name,
                value,
                actual: facts.get(name),
            }),
        }
    }

    /// Checks that the worker has its pool's fingerprint, if the pool has one yet. Remembers a worker that differs.
    pub(crate) fn check_fingerprint<'a>(&mut self, worker: &'a WorkerSpec) -> Result<(), AdmissionError<'a>> {
        let (pool, fingerprint) = (&worker.pool, &worker.platform.fingerprint);
        let Some(KnownPool { accepted: Some(accepted), refused, .. }) = self.known.get_mut(pool) else {
            return Ok(());
        };
        if accepted.fingerprint == *fingerprint {
            return Ok(());
        }
        refused.retain(|other| other.platform.fingerprint != *fingerprint);
        refused.push(worker.clone());
        if refused.len() > MAX_REFUSED_WORKERS {
            refused.remove(0);
        }
        let differences = worker.platform.differences_from(accepted);
        Err(AdmissionError::FingerprintMismatch { worker: &worker.name, pool, fingerprint, differences })
    }

    /// Returns the refused worker that has `fingerprint`, or the only refused worker if no fingerprint is named.
    /// Returns `None` if the pool has that fingerprint already.
    pub(crate) fn worker_to_accept(
        &self,
        pool: &PoolName,
        fingerprint: Option<&str>,
    ) -> Result<Option<&WorkerSpec>, CommandError> {
        let known = self.known.get(pool).ok_or_else(|| self.unknown_pool(pool))?;
        if fingerprint == Some(known.accepted.as_ref().map_or("", |platform| &platform.fingerprint)) {
            return Ok(None);
        }
        let is_named =
            |worker: &&WorkerSpec| fingerprint.is_none_or(|named| *worker.platform.fingerprint == *named);
        match known.refused.iter().filter(is_named).collect::<Vec<_>>()[..] {
            [worker] => Ok(Some(worker)),
            [] => Err(CommandError::NoRefusedWorker {
                pool: pool.clone(),
                fingerprint: fingerprint.map(str::to_owned),
            }),
            _ => Err(CommandError::SeveralRefusedWorkers { pool: pool.clone() }),
        }
    }
}
