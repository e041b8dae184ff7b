//! Lets operators and the Slurm autoscaler see and change the farm's pools and workers.

use std::time::Duration;

use headroom_proto::{PoolName, v1};
use headroom_scheduler::{Demand, Event, PoolRecord, Pools, ProvisioningOffer, WorkerId};
use headroom_store::{Store, StoreError, Table};

use super::{
    ExecutionConfig, ExecutionError, ExecutionService,
    command::{DriverCommand, PoolDescription},
};

/// Returns the configured pools, together with what the store knows of every pool.
pub async fn stored_pools(store: &Store, config: &ExecutionConfig) -> Result<Pools, StoreError> {
    let restore = |pools: &mut Vec<(PoolName, PoolRecord)>, name: &[u8], record| {
        pools.extend(String::from_utf8_lossy(name).parse().ok().map(|name| (name, record)));
    };
    let records = store.fold_records(Table::Pools, Vec::new(), Vec::new(), restore).await?;
    Ok(Pools::new(config.pools.clone(), records))
}

impl ExecutionService {
    /// Describes the pool called `only`, or else all pools.
    pub async fn pools(&self, only: Option<PoolName>) -> Result<Vec<PoolDescription>, ExecutionError> {
        self.driver.call(|reply| DriverCommand::DescribePools { only, reply }).await?
    }

    /// Gives `pool` the fingerprint of a worker that it has refused. Returns once the change is stored.
    pub async fn accept_pool(
        &self,
        pool: PoolName,
        fingerprint: Option<String>,
    ) -> Result<v1::AcceptPoolResponse, ExecutionError> {
        let accepted =
            self.driver.call(|reply| DriverCommand::AcceptPool { pool, fingerprint, reply }).await?;
        self.wait_until_pools_are_stored().await?;
        accepted
    }

    /// Forgets all that is known of `pool`. Returns once the change is stored.
    pub async fn forget_pool(&self, pool: PoolName) -> Result<(), ExecutionError> {
        let forgotten = self.driver.call(|reply| DriverCommand::ForgetPool { pool, reply }).await?;
        self.wait_until_pools_are_stored().await?;
        forgotten
    }

    /// Names the worker of `headroom up`. When that worker first joins, its pool accepts its fingerprint.
    pub async fn set_own_worker(&self, worker: WorkerId) {
        _ = self.driver.send(DriverCommand::SetOwnWorker(worker)).await;
    }

    /// Drains the workers with these names, or all if none is named, in the pools that `in_pool` accepts. Returns
    /// their names.
    pub async fn drain(
        &self,
        names: Vec<String>,
        in_pool: impl Fn(&PoolName) -> bool + Send + 'static,
        timeout: Option<Duration>,
    ) -> Result<Vec<String>, ExecutionError> {
        self.driver
            .call(|reply| DriverCommand::Drain { names, in_pool: Box::new(in_pool), timeout, reply })
            .await?
    }

    /// Has one worker finish what it runs, and then exit.
    pub async fn drain_worker(&self, worker: WorkerId) -> Result<(), ExecutionError> {
        self.driver
            .send(DriverCommand::SchedulerEvent(Box::new(Event::Drain { worker, timeout: None })))
            .await
    }

    /// Returns the workers that `pool` should be given.
    pub async fn demand(&self, pool: &PoolName) -> Result<Demand, ExecutionError> {
        self.driver.call(|reply| DriverCommand::Demand { pool: pool.clone(), reply }).await
    }

    /// Tells the scheduler which workers `pool` can be given, and which are on their way.
    pub async fn offer(&self, pool: &PoolName, offer: ProvisioningOffer) -> Result<(), ExecutionError> {
        self.driver
            .send(DriverCommand::SchedulerEvent(Box::new(Event::ProvisioningUpdated {
                pool: pool.clone(),
                offer,
            })))
            .await
    }

    async fn wait_until_pools_are_stored(&self) -> Result<(), ExecutionError> {
        while !self.driver.call(DriverCommand::SavePools).await? {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }
}
