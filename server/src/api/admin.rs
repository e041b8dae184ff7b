//! The Admin service, which the command line uses.

use std::time::Duration;

use futures::{StreamExt, stream};
use headroom_proto::{
    Digest, DigestFunction, PoolName,
    v1::{self, admin_server::Admin},
};
use headroom_store::ProgressReports;
use headroom_support::{glob::path_glob, text};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::{Api, Replies, Reply, open};
use crate::{
    api::OrStatus,
    auth::{Grant, Mode, Right},
    history::Selection,
};

#[tonic::async_trait]
impl Admin for Api {
    async fn get_status(&self, request: Request<v1::GetStatusRequest>) -> Reply<v1::FarmStatus> {
        let (caller, request) = open(request)?;
        caller.check_client()?;
        let instance = self.instance(&caller, Right::Read, &request.instance).await?;
        let mut status = self.office.farm()?.status(move |name| name == instance.as_str()).await?;
        status.scheduler = self.office.own_url();
        status.users.retain(|user| caller.may_know_of(&user.name));
        status.lookup_only_builds.iter_mut().for_each(|build| caller.redact(&mut build.user));
        Ok(Response::new(status))
    }

    async fn explain(&self, request: Request<v1::ExplainRequest>) -> Reply<v1::ExplainResponse> {
        let (caller, request) = open(request)?;
        caller.check_client()?;
        let instance = self.instance(&caller, Right::Read, &request.instance).await?;
        Ok(Response::new(
            self.office.farm()?.explain_all(&caller, &instance, &request.query, request.limit).await?,
        ))
    }

    async fn delete_result(
        &self,
        request: Request<v1::DeleteResultRequest>,
    ) -> Reply<v1::DeleteResultResponse> {
        let (caller, request) = open(request)?;
        let (instance, mut deleted) = (self.instance(&caller, Right::Write, &request.instance).await?, false);
        for function in DigestFunction::ALL {
            deleted |= self
                .store
                .delete_result(&instance, Digest::new(function, &request.action_hash, 0)?)
                .await
                .or_status()?;
        }
        Ok(Response::new(v1::DeleteResultResponse { deleted }))
    }

    type ListHistoryStream = Replies<v1::HistoryEntry>;

    async fn list_history(&self, request: Request<v1::ListHistoryRequest>) -> Reply<Self::ListHistoryStream> {
        let (caller, request) = open(request)?;
        caller.check_client()?;
        let limit = usize::try_from(request.limit).ok().filter(|limit| *limit > 0).unwrap_or(usize::MAX);
        let entries = self
            .office
            .farm()?
            .history()
            .list(self.selection(&caller, Right::Read, request.selection).await?, limit)
            .await
            .or_status()?;
        Ok(Response::new(stream::iter(entries).map(Ok).boxed()))
    }

    async fn import_history(
        &self,
        request: Request<v1::ImportHistoryRequest>,
    ) -> Reply<v1::ImportHistoryResponse> {
        let (caller, request) = open(request)?;
        let instance = self.instance(&caller, Right::Manage, &request.instance).await?;
        let imported = self.office.farm()?.history().import(&instance, &request.entries).await.or_status()?;
        Ok(Response::new(v1::ImportHistoryResponse { imported }))
    }

    async fn forget_history(
        &self,
        request: Request<v1::ForgetHistoryRequest>,
    ) -> Reply<v1::ForgetHistoryResponse> {
        let (caller, request) = open(request)?;
        let forgotten = self
            .office
            .farm()?
            .history()
            .forget(self.selection(&caller, Right::Manage, request.selection).await?)
            .await
            .or_status()?;
        Ok(Response::new(v1::ForgetHistoryResponse { forgotten }))
    }

    type ListPoolsStream = Replies<v1::Pool>;

    async fn list_pools(&self, request: Request<v1::ListPoolsRequest>) -> Reply<Self::ListPoolsStream> {
        let (caller, v1::ListPoolsRequest { pool, with_libraries }) = open(request)?;
        caller.check_client()?;
        let pools = self.office.farm()?.pools((!pool.is_empty()).then(|| pool.parse()).transpose()?).await?;
        let filled = stream::iter(pools).map(move |(mut pool, toolset)| {
            pool.toolset = toolset.map(|toolset| v1::Toolset::clone(&toolset));
            if let Some(toolset) = pool.toolset.as_mut().filter(|_| !with_libraries) {
                toolset.libraries.clear();
            }
            if !caller.is_operator() {
                hide_variables(&mut pool);
            }
            Ok(pool)
        });
        Ok(Response::new(filled.boxed()))
    }

    async fn accept_pool(&self, request: Request<v1::AcceptPoolRequest>) -> Reply<v1::AcceptPoolResponse> {
        let (caller, v1::AcceptPoolRequest { pool, fingerprint }) = open(request)?;
        caller.check_operator("change pools")?;
        let fingerprint = (!fingerprint.is_empty()).then_some(fingerprint);
        Ok(Response::new(self.office.farm()?.accept_pool(pool.parse()?, fingerprint).await?))
    }

    async fn forget_pool(&self, request: Request<v1::ForgetPoolRequest>) -> Reply<v1::ForgetPoolResponse> {
        let (caller, request) = open(request)?;
        caller.check_operator("change pools")?;
        self.office.farm()?.forget_pool(request.pool.parse()?).await?;
        Ok(Response::new(v1::ForgetPoolResponse {}))
    }

    async fn drain(&self, request: Request<v1::DrainRequest>) -> Reply<v1::DrainResponse> {
        let (caller, v1::DrainRequest { workers, pool, timeout_ms }) = open(request)?;
        let only: Option<PoolName> = (!pool.is_empty()).then(|| pool.parse()).transpose()?;
        caller.check_worker(only.as_ref())?;
        if workers.is_empty() && only.is_none() {
            return Err(Status::invalid_argument("name the workers to drain, or their pool"));
        }
        let wanted =
            move |pool: &PoolName| caller.may_work_in(pool) && only.as_ref().is_none_or(|only| only == pool);
        let workers =
            self.office.farm()?.drain(workers, wanted, timeout_ms.map(Duration::from_millis)).await?;
        Ok(Response::new(v1::DrainResponse { workers }))
    }

    async fn create_token(&self, request: Request<v1::CreateTokenRequest>) -> Reply<v1::CreateTokenResponse> {
        let (caller, request) = open(request)?;
        check_keeper(&caller)?;
        let grant = Grant::parse(&request.user, &request.roles, &request.instances, &request.pools)?;
        if &*grant.user == crate::slurm::USER {
            return Err(Status::invalid_argument(
                "that name is kept for the tokens of Slurm jobs; choose another",
            ));
        }
        let lifetime =
            Some(Duration::from_secs(request.lifetime_seconds)).filter(|lifetime| !lifetime.is_zero());
        let (token, secret) = self.gate.tokens.create(grant, lifetime).await?;
        tracing::info!(
            "{} made token {} for {:?}, with roles {:?}",
            name(&caller),
            token.id,
            token.user,
            token.roles
        );
        let enforced = self.gate.config.mode == Mode::Authenticated;
        Ok(Response::new(v1::CreateTokenResponse { token: Some(token), secret, enforced }))
    }

    type ListTokensStream = Replies<v1::Token>;

    async fn list_tokens(&self, request: Request<v1::ListTokensRequest>) -> Reply<Self::ListTokensStream> {
        check_keeper(&open(request)?.0)?;
        Ok(Response::new(stream::iter(self.gate.tokens.list()).map(Ok).boxed()))
    }

    async fn revoke_tokens(
        &self,
        request: Request<v1::RevokeTokensRequest>,
    ) -> Reply<v1::RevokeTokensResponse> {
        let (caller, request) = open(request)?;
        check_keeper(&caller)?;
        let revoked = self.gate.tokens.revoke(&request.ids, &request.user).await?;
        for token in &revoked {
            tracing::info!("{} revoked token {} of {:?}", name(&caller), token.id, token.user);
        }
        if !self.gate.tokens.has_operator() {
            tracing::warn!("no admin token is left, so the server's Unix user may make tokens without one");
        }
        Ok(Response::new(v1::RevokeTokensResponse { revoked }))
    }

    async fn reinstate_tokens(
        &self,
        request: Request<v1::ReinstateTokensRequest>,
    ) -> Reply<v1::ReinstateTokensResponse> {
        let (caller, request) = open(request)?;
        check_keeper(&caller)?;
        let reinstated = self.gate.tokens.reinstate(&request.ids, &request.user).await?;
        for token in &reinstated {
            tracing::info!("{} reinstated token {} of {:?}", name(&caller), token.id, token.user);
        }
        Ok(Response::new(v1::ReinstateTokensResponse { reinstated }))
    }

    async fn get_cache_stats(&self, request: Request<v1::GetCacheStatsRequest>) -> Reply<v1::CacheStats> {
        let (caller, _) = open(request)?;
        caller.check_client()?;
        Ok(Response::new(
            self.store.stats(move |instance| caller.may(Right::Read, instance)).await.or_status()?,
        ))
    }

    async fn delete_value(
        &self,
        request: Request<v1::DeleteValueRequest>,
    ) -> Reply<v1::DeleteResultResponse> {
        let (caller, request) = open(request)?;
        let instance = self.instance(&caller, Right::Write, &request.instance).await?;
        let deleted = self.store.delete_value(&instance, request.key.trim_matches('/')).await.or_status()?;
        Ok(Response::new(v1::DeleteResultResponse { deleted }))
    }

    type ClearCacheStream = Replies<v1::CacheProgress>;

    async fn clear_cache(&self, request: Request<v1::ClearCacheRequest>) -> Reply<Self::ClearCacheStream> {
        let (caller, request) = open(request)?;
        let reports =
            self.store.clear(&self.instance(&caller, Right::Manage, &request.instance).await?).or_status()?;
        tracing::info!("{} is clearing instance {:?}", name(&caller), request.instance);
        Ok(relay(reports))
    }

    type VerifyCacheStream = Replies<v1::CacheProgress>;

    async fn verify_cache(&self, request: Request<v1::VerifyCacheRequest>) -> Reply<Self::VerifyCacheStream> {
        open(request)?.0.check_operator("verify the store")?;
        Ok(relay(self.store.verify_all().or_status()?))
    }

    type BackUpCacheStream = Replies<v1::CacheProgress>;

    async fn back_up_cache(
        &self,
        request: Request<v1::BackUpCacheRequest>,
    ) -> Reply<Self::BackUpCacheStream> {
        let (caller, request) = open(request)?;
        caller.check_operator("back the store up")?;
        Ok(relay(self.store.back_up(request.directory.into()).or_status()?))
    }
}

impl Api {
    async fn selection(
        &self,
        caller: &Grant,
        right: Right,
        selection: Option<v1::HistorySelection>,
    ) -> Result<Selection, Status> {
        let v1::HistorySelection { instance, pool, pattern } = selection.unwrap_or_default();
        Ok(Selection {
            instance: self.instance(caller, right, &instance).await?,
            pool: (!pool.is_empty()).then(|| pool.parse()).transpose()?,
            pattern: (!pattern.is_empty()).then(|| path_glob(&pattern)).transpose()?,
        })
    }
}

/// Hides the values of the workers' `--env`, other than the PATH that `headroom init` gives to Bazel.
fn hide_variables(pool: &mut v1::Pool) {
    for (_, value) in pool
        .toolset
        .iter_mut()
        .flat_map(|toolset| &mut toolset.environment)
        .filter(|(name, _)| *name != "PATH")
    {
        *value = text::HIDDEN.into();
    }
    for difference in pool.refused.iter_mut().flat_map(|worker| &mut worker.differences) {
        if let Some((variable, _)) =
            difference.split_once(" is ").filter(|_| difference.starts_with("--env "))
        {
            *difference = format!("{variable} differs");
        }
    }
}

fn check_keeper(caller: &Grant) -> Result<(), Status> {
    if caller.is_founder { Ok(()) } else { caller.check_operator("manage tokens") }
}

fn name(caller: &Grant) -> String {
    if caller.is_anonymous { "the server's owner".into() } else { format!("{:?}", caller.user) }
}

fn relay(reports: ProgressReports) -> Response<Replies<v1::CacheProgress>> {
    Response::new(ReceiverStream::new(reports).map(OrStatus::or_status).boxed())
}
