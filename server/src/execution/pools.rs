//! The farm's pools as operators see and change them.

use std::{sync::Arc, time::Duration};

use headroom_proto::{PoolName, v1};
use headroom_scheduler::{Demand, Event, PoolRecord, Pools, ProvisioningOffer, WorkerId};
use headroom_store::{Store, StoreError, Table};
use tonic::Status;

use super::{ExecutionConfig, Farm};

pub async fn stored_pools(store: &Store, config: &ExecutionConfig) -> Result<Pools, StoreError> {
    let restore = |pools: &mut Vec<(PoolName, PoolRecord)>, name: &[u8], record| {
        pools.extend(String::from_utf8_lossy(name).parse().ok().map(|name| (name, record)));
    };
    Ok(Pools::new(
        config.pools.clone(),
        store.fold_records(Table::Pools, Vec::new(), Vec::new(), restore).await?,
    ))
}

impl Farm {
    /// Each comes with its toolset apart, which is slow to copy.
    pub async fn pools(
        &self,
        only: Option<PoolName>,
    ) -> Result<Vec<(v1::Pool, Option<Arc<v1::Toolset>>)>, Status> {
        let described = self.ask(move |driver| {
            let (scheduler, pools) = (driver.scheduler(), driver.scheduler().pools());
            let describe = |name: &PoolName| {
                let pool = v1::Pool { workers: scheduler.workers_in(name), ..pools.describe(name)? };
                Ok((pool, pools.platform(name).map(|platform| platform.toolset.clone())))
            };
            only.iter()
                .chain(pools.names().filter(|_| only.is_none()))
                .map(describe)
                .collect::<Result<_, String>>()
        });
        described.await?.map_err(Status::not_found)
    }

    pub async fn accept_pool(
        &self,
        pool: PoolName,
        fingerprint: Option<String>,
    ) -> Result<v1::AcceptPoolResponse, Status> {
        let accepted = self.ask(move |driver| driver.accept(&pool, fingerprint.as_deref())).await?;
        self.pools_are_stored().await?;
        accepted.map_err(Status::failed_precondition)
    }

    pub async fn forget_pool(&self, pool: PoolName) -> Result<(), Status> {
        let forgotten = self.ask(move |driver| driver.forget(&pool)).await?;
        self.pools_are_stored().await?;
        forgotten.map_err(Status::failed_precondition)
    }

    pub async fn vouch_for(&self, worker: WorkerId) {
        _ = self.ask(move |driver| driver.own_worker = Some((worker, false))).await;
    }

    /// Returns the workers' names.
    pub async fn drain(
        &self,
        names: Vec<String>,
        pools: impl Fn(&PoolName) -> bool + Send + 'static,
        timeout: Option<Duration>,
    ) -> Result<Vec<String>, Status> {
        self.ask(move |driver| {
            let workers = driver.scheduler().find_workers(&names, pools).map_err(Status::not_found)?;
            let names =
                workers.iter().filter_map(|id| Some(driver.scheduler().worker(*id)?.name.clone())).collect();
            for worker in workers {
                driver.handle(Event::Drain { worker, timeout }, None);
            }
            Ok(names)
        })
        .await?
    }

    pub async fn demand(&self, pool: &PoolName) -> Result<Demand, Status> {
        let pool = pool.clone();
        self.ask(move |driver| driver.scheduler().demand(&pool)).await
    }

    pub async fn offer(&self, pool: &PoolName, offer: ProvisioningOffer) -> Result<(), Status> {
        let event = Event::Offered { pool: pool.clone(), offer };
        self.ask(move |driver| driver.handle(event, None)).await
    }

    /// Has a worker finish what it runs, and exit.
    pub async fn dismiss(&self, worker: WorkerId) -> Result<(), Status> {
        self.ask(move |driver| driver.handle(Event::Drain { worker, timeout: None }, None)).await
    }

    async fn pools_are_stored(&self) -> Result<(), Status> {
        while !self.ask(super::Driver::save_pools).await? {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }
}
