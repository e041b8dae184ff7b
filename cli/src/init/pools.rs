//! Chooses the pool that a workspace is set up for.

use anyhow::{Result, bail};
use headroom_proto::{PoolName, v1};

use crate::{client::Client, exit::Exit, run::Run};

/// Returns the pool that is `named`, or else the obvious one, and with it all the pools that the user may use.
pub async fn choose(client: &Client, named: Option<&PoolName>) -> Result<(v1::Pool, Vec<v1::Pool>)> {
    let mut chosen = choose_among(client.pools(named, false).await?)?;
    if chosen.toolset.is_none() && starts_own_workers(client, &chosen.name).await? {
        eprintln!(
            "Pool \"{}\" has had no worker yet. Waiting for Slurm to start one, to learn its compiler.",
            chosen.name
        );
        let name: PoolName = chosen.name.parse()?;
        Run::do_nothing_in(client.clone(), name.clone()).await?;
        chosen = choose_among(client.pools(Some(&name), false).await?)?;
    }
    let mut all = client.pools(None, false).await?;
    all.retain(|pool| !pool.is_denied);
    Ok((chosen, all))
}

/// Replaces what `pool` says of its software with what one of its workers finds in `image`. Returns warnings.
pub async fn apply_image(client: &Client, pool: &mut v1::Pool, image: &str) -> Result<Vec<String>> {
    let survey = Run::survey_image(client.clone(), pool.name.parse()?, image).await?;
    pool.facts.extend(survey.facts);
    pool.toolset = survey.toolset;
    Ok(survey.errors.into_iter().map(|error| format!("in the image, {error}")).collect())
}

async fn starts_own_workers(client: &Client, pool: &str) -> Result<bool> {
    let request = v1::GetStatusRequest { instance: client.instance() };
    let status = client.call(async |admin| admin.get_status(request).await).await?;
    Ok(status.pools.iter().any(|known| known.name == pool && known.slurm.is_some()))
}

/// Chooses the pool `default`, or else the only pool. Pools that have had a worker are preferred.
fn choose_among(mut pools: Vec<v1::Pool>) -> Result<v1::Pool> {
    let names = |pools: &[v1::Pool]| pools.iter().map(|pool| &*pool.name).collect::<Vec<_>>().join(", ");
    if !pools.is_empty() && pools.iter().all(|pool| pool.is_denied) {
        return Err(Exit::Denied
            .error(format!("you may not use {}. `headroom whoami` lists your pools", names(&pools))));
    }
    pools.retain(|pool| !pool.is_denied);
    if pools.iter().any(|pool| pool.toolset.is_some()) {
        pools.retain(|pool| pool.toolset.is_some());
    }
    let default = pools.iter().position(|pool| pool.name == PoolName::default().as_str());
    let Some(index) = default.or((pools.len() == 1).then_some(0)) else {
        bail!("the farm has several pools: {}. Choose one with --pool", names(&pools));
    };
    Ok(pools.swap_remove(index))
}
