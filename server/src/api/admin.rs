//! The Admin service, which the command line uses.

use std::time::Duration;

use futures::{StreamExt, stream};
use headroom_proto::{
    Digest, DigestFunction, Instance, PoolName,
    v1::{self, admin_server::Admin},
};
use headroom_store::ProgressReports;
use headroom_support::{glob::path_glob, text};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::{Api, Reply, ReplyStream, caller_and_message};
use crate::{
    auth::{AuthError, Grant, Mode, Permission},
    history::Selection,
    http::OrStatus,
};

/// The statistics of the cache list at most this many instances.
const MAX_INSTANCES_LISTED: usize = 1000;

#[tonic::async_trait]
impl Admin for Api {
    async fn get_status(&self, request: Request<v1::GetStatusRequest>) -> Reply<v1::FarmStatus> {
        let (caller, request) = caller_and_message(request)?;
        caller.check_client()?;
        let instance = self.instance(&caller, Permission::Read, &request.instance).await?;
        let mut status = self.cluster.execution()?.status(move |name| name == instance.as_str()).await?;
        status.scheduler = self.cluster.own_url();
        if caller.is_operator() {
            status.config_error = self.cluster.dependencies.reload_error.get().to_string();
        }
        caller.redact_status(&mut status);
        Ok(Response::new(status))
    }

    async fn explain(&self, request: Request<v1::ExplainRequest>) -> Reply<v1::ExplainResponse> {
        let (caller, request) = caller_and_message(request)?;
        caller.check_client()?;
        let instance = self.instance(&caller, Permission::Read, &request.instance).await?;
        Ok(Response::new(
            self.cluster.execution()?.explain_all(&caller, &instance, &request.query, request.limit).await?,
        ))
    }

    async fn read_output(&self, request: Request<v1::ReadOutputRequest>) -> Reply<v1::ReadOutputResponse> {
        let (caller, request) = caller_and_message(request)?;
        caller.check_client()?;
        let (instance, execution) =
            (self.instance(&caller, Permission::Read, &request.instance).await?, self.cluster.execution()?);
        let found =
            execution.invocations().action(request.id.parse().unwrap_or_default()).await.or_status()?;
        let found = found.filter(|action| action.instance == instance.as_str());
        let mut action = found.ok_or_else(|| Status::not_found("that action has no record any more"))?;
        let is_same_run =
            action.runs.last().is_some_and(|run| run.started_at_ms == request.run_started_at_ms);
        let offsets = request.offsets.try_into().ok().filter(|_| is_same_run).unwrap_or_default();
        let pieces = execution.read_live_logs(&action, Some(offsets)).await.into_iter().flatten().collect();
        caller.redact_action(&mut action);
        Ok(Response::new(v1::ReadOutputResponse { action: Some(action), pieces }))
    }

    async fn cancel(&self, request: Request<v1::CancelRequest>) -> Reply<v1::CancelResponse> {
        let (caller, v1::CancelRequest { instance, query, user }) = caller_and_message(request)?;
        caller.check_client()?;
        let execution = self.cluster.execution()?;
        let (counts, what) = if user.is_empty() {
            (execution.cancel(caller.clone(), instance.parse()?, &query).await?, format!("{query:?}"))
        } else {
            caller.check_may_act_for(&user)?;
            (execution.cancel_user(caller.clone(), &user).await?, format!("user {user:?}"))
        };
        self.cluster
            .log_change(&caller, format!("cancelled {} of {what}", text::counted(counts.cancelled, "action")))
            .await;
        Ok(Response::new(counts))
    }

    type GetUsageStream = ReplyStream<v1::UsageRow>;

    async fn get_usage(&self, request: Request<v1::GetUsageRequest>) -> Reply<Self::GetUsageStream> {
        let (caller, request) = caller_and_message(request)?;
        caller.check_client()?;
        let rows = self.cluster.execution()?.accounts().report(caller, request).await.or_status()?;
        Ok(Response::new(stream::iter(rows).map(Ok).boxed()))
    }

    async fn delete_result(
        &self,
        request: Request<v1::DeleteResultRequest>,
    ) -> Reply<v1::DeleteResultResponse> {
        let (caller, request) = caller_and_message(request)?;
        let (instance, mut deleted) =
            (self.instance(&caller, Permission::Write, &request.instance).await?, false);
        for function in DigestFunction::ALL {
            let action = Digest::new(function, &request.action_hash, 0)?;
            let had_own = self.store.delete_result(&instance, action).await.or_status()?;
            // The shared result would come straight back. A caller who never had it must not learn that it exists.
            if let Some(group) = self.store.sharing_group(&instance).filter(|_| had_own) {
                self.store.delete_result(&group, action).await.or_status()?;
            }
            deleted |= had_own;
        }
        if deleted {
            let what =
                format!("deleted the result of {} in instance {:?}", request.action_hash, instance.as_str());
            self.cluster.log_change(&caller, what).await;
        }
        Ok(Response::new(v1::DeleteResultResponse { deleted }))
    }

    type ListHistoryStream = ReplyStream<v1::HistoryEntry>;

    async fn list_history(&self, request: Request<v1::ListHistoryRequest>) -> Reply<Self::ListHistoryStream> {
        let (caller, request) = caller_and_message(request)?;
        caller.check_client()?;
        let limit = usize::try_from(request.limit).ok().filter(|limit| *limit > 0).unwrap_or(usize::MAX);
        let entries = self
            .cluster
            .execution()?
            .history()
            .list(self.history_selection(&caller, Permission::Read, request.selection).await?, limit)
            .await
            .or_status()?;
        Ok(Response::new(stream::iter(entries).map(Ok).boxed()))
    }

    async fn import_history(
        &self,
        request: Request<v1::ImportHistoryRequest>,
    ) -> Reply<v1::ImportHistoryResponse> {
        let (caller, request) = caller_and_message(request)?;
        let instance = self.instance(&caller, Permission::Manage, &request.instance).await?;
        let imported =
            self.cluster.execution()?.history().import(&instance, &request.entries).await.or_status()?;
        Ok(Response::new(v1::ImportHistoryResponse { imported }))
    }

    async fn forget_history(
        &self,
        request: Request<v1::ForgetHistoryRequest>,
    ) -> Reply<v1::ForgetHistoryResponse> {
        let (caller, request) = caller_and_message(request)?;
        let forgotten = self
            .cluster
            .execution()?
            .history()
            .forget(self.history_selection(&caller, Permission::Manage, request.selection).await?)
            .await
            .or_status()?;
        Ok(Response::new(v1::ForgetHistoryResponse { forgotten }))
    }

    type ListPoolsStream = ReplyStream<v1::Pool>;

    async fn list_pools(&self, request: Request<v1::ListPoolsRequest>) -> Reply<Self::ListPoolsStream> {
        let (caller, v1::ListPoolsRequest { pool, with_libraries }) = caller_and_message(request)?;
        caller.check_client()?;
        let pools =
            self.cluster.execution()?.pools((!pool.is_empty()).then(|| pool.parse()).transpose()?).await?;
        let filled = stream::iter(pools).map(move |(mut pool, toolset)| {
            pool.toolset = toolset.map(|toolset| v1::Toolset::clone(&toolset));
            if let Some(toolset) = pool.toolset.as_mut().filter(|_| !with_libraries) {
                toolset.libraries.clear();
            }
            pool.is_denied = pool.name.parse().is_ok_and(|name| !caller.may_use_pool(&name));
            if !caller.is_operator() {
                hide_variables(&mut pool);
            }
            Ok(pool)
        });
        Ok(Response::new(filled.boxed()))
    }

    async fn accept_pool(&self, request: Request<v1::AcceptPoolRequest>) -> Reply<v1::AcceptPoolResponse> {
        let (caller, v1::AcceptPoolRequest { pool, fingerprint }) = caller_and_message(request)?;
        caller.check_operator("change pools")?;
        let fingerprint = (!fingerprint.is_empty()).then_some(fingerprint);
        let accepted = self.cluster.execution()?.accept_pool(pool.parse()?, fingerprint).await?;
        let what = format!("accepted fingerprint {} for pool {pool:?}", accepted.fingerprint);
        self.cluster.log_change(&caller, what).await;
        Ok(Response::new(accepted))
    }

    async fn forget_pool(&self, request: Request<v1::ForgetPoolRequest>) -> Reply<v1::ForgetPoolResponse> {
        let (caller, request) = caller_and_message(request)?;
        caller.check_operator("change pools")?;
        self.cluster.execution()?.forget_pool(request.pool.parse()?).await?;
        self.cluster.log_change(&caller, format!("made the farm forget pool {:?}", request.pool)).await;
        Ok(Response::new(v1::ForgetPoolResponse {}))
    }

    async fn drain(&self, request: Request<v1::DrainRequest>) -> Reply<v1::DrainResponse> {
        let (caller, v1::DrainRequest { workers, pool, timeout_ms }) = caller_and_message(request)?;
        let only: Option<PoolName> = (!pool.is_empty()).then(|| pool.parse()).transpose()?;
        caller.check_worker(only.as_ref())?;
        if workers.is_empty() && only.is_none() {
            return Err(Status::invalid_argument("name the workers to drain, or their pool"));
        }
        let grant = caller.clone();
        let wanted =
            move |pool: &PoolName| grant.may_work_in(pool) && only.as_ref().is_none_or(|only| only == pool);
        let workers =
            self.cluster.execution()?.drain(workers, wanted, timeout_ms.map(Duration::from_millis)).await?;
        self.cluster.log_change(&caller, format!("drained the workers {}", workers.join(", "))).await;
        Ok(Response::new(v1::DrainResponse { workers }))
    }

    async fn create_token(&self, request: Request<v1::CreateTokenRequest>) -> Reply<v1::CreateTokenResponse> {
        let (caller, request) = caller_and_message(request)?;
        check_may_manage_tokens(&caller)?;
        let grant = Grant::parse(&request.user, &request.roles, &request.instances, &request.pools)?;
        check_name_is_free(&request.user)?;
        let lifetime =
            Some(Duration::from_secs(request.lifetime_seconds)).filter(|lifetime| !lifetime.is_zero());
        let (token, secret) = self.authenticator.tokens.create(grant.describe(), lifetime, None).await?;
        self.cluster.log_change(&caller, format!("made token {}", describe(&token))).await;
        let enforced = self.authenticator.config.mode == Mode::Authenticated;
        Ok(Response::new(v1::CreateTokenResponse { token: Some(token), secret, enforced }))
    }

    type ListTokensStream = ReplyStream<v1::Token>;

    async fn list_tokens(&self, request: Request<v1::ListTokensRequest>) -> Reply<Self::ListTokensStream> {
        check_may_manage_tokens(&caller_and_message(request)?.0)?;
        Ok(Response::new(stream::iter(self.authenticator.tokens.list()).map(Ok).boxed()))
    }

    async fn revoke_tokens(
        &self,
        request: Request<v1::RevokeTokensRequest>,
    ) -> Reply<v1::RevokeTokensResponse> {
        let (caller, request) = caller_and_message(request)?;
        check_may_manage_tokens(&caller)?;
        let revoked = self.authenticator.tokens.revoke(&request.ids, &request.user).await?;
        for token in &revoked {
            self.cluster.log_change(&caller, format!("revoked token {}", describe(token))).await;
        }
        if !self.authenticator.tokens.has_operator() {
            tracing::warn!("no admin token is left, so the server's Unix user may make tokens without one");
        }
        Ok(Response::new(v1::RevokeTokensResponse { revoked }))
    }

    async fn reinstate_tokens(
        &self,
        request: Request<v1::ReinstateTokensRequest>,
    ) -> Reply<v1::ReinstateTokensResponse> {
        let (caller, request) = caller_and_message(request)?;
        check_may_manage_tokens(&caller)?;
        let reinstated = self.authenticator.tokens.reinstate(&request.ids, &request.user).await?;
        for token in &reinstated {
            self.cluster.log_change(&caller, format!("reinstated token {}", describe(token))).await;
        }
        Ok(Response::new(v1::ReinstateTokensResponse { reinstated }))
    }

    async fn list_events(&self, request: Request<v1::ListEventsRequest>) -> Reply<v1::ListEventsResponse> {
        let (caller, request) = caller_and_message(request)?;
        caller.check_operator("read the admin log")?;
        let events = self.cluster.own_term()?.admin_log.list(&request.search, request.limit as usize).await;
        Ok(Response::new(v1::ListEventsResponse { events: events.or_status()? }))
    }

    async fn get_cache_stats(&self, request: Request<v1::GetCacheStatsRequest>) -> Reply<v1::CacheStats> {
        let (caller, _) = caller_and_message(request)?;
        caller.check_client()?;
        Ok(Response::new(
            self.store
                .stats(move |instance| caller.may(Permission::Read, instance), MAX_INSTANCES_LISTED)
                .await
                .or_status()?,
        ))
    }

    async fn delete_value(
        &self,
        request: Request<v1::DeleteValueRequest>,
    ) -> Reply<v1::DeleteResultResponse> {
        let (caller, request) = caller_and_message(request)?;
        let instance = self.instance(&caller, Permission::Write, &request.instance).await?;
        let deleted = self.delete_logged_value(&caller, &instance, request.key.trim_matches('/')).await?;
        Ok(Response::new(v1::DeleteResultResponse { deleted }))
    }

    type ClearCacheStream = ReplyStream<v1::CacheProgress>;

    async fn clear_cache(&self, request: Request<v1::ClearCacheRequest>) -> Reply<Self::ClearCacheStream> {
        let (caller, request) = caller_and_message(request)?;
        let instance = if request.sharing_group.is_empty() {
            self.instance(&caller, Permission::Manage, &request.instance).await?
        } else {
            caller.check_operator("delete shared results")?;
            Instance::sharing_group(&request.sharing_group)?
        };
        let reports = self.store.clear(&instance).or_status()?;
        self.cluster.log_change(&caller, format!("cleared instance {:?}", instance.as_str())).await;
        Ok(stream_progress(reports))
    }

    type VerifyCacheStream = ReplyStream<v1::CacheProgress>;

    async fn verify_cache(&self, request: Request<v1::VerifyCacheRequest>) -> Reply<Self::VerifyCacheStream> {
        caller_and_message(request)?.0.check_operator("verify the store")?;
        Ok(stream_progress(self.store.verify_all().or_status()?))
    }

    type BackUpCacheStream = ReplyStream<v1::CacheProgress>;

    async fn back_up_cache(
        &self,
        request: Request<v1::BackUpCacheRequest>,
    ) -> Reply<Self::BackUpCacheStream> {
        let (caller, request) = caller_and_message(request)?;
        caller.check_operator("back the store up")?;
        Ok(stream_progress(self.store.back_up(request.directory.into()).or_status()?))
    }
}

impl Api {
    /// Parses `selection`, and fails unless `caller` has `permission` in its instance.
    async fn history_selection(
        &self,
        caller: &Grant,
        permission: Permission,
        selection: Option<v1::HistorySelection>,
    ) -> Result<Selection, Status> {
        let v1::HistorySelection { instance, pool, pattern } = selection.unwrap_or_default();
        Ok(Selection {
            instance: self.instance(caller, permission, &instance).await?,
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

/// Fails if no person may have the name `user`.
pub(super) fn check_name_is_free(user: &str) -> Result<(), Status> {
    if user.trim().eq_ignore_ascii_case(crate::slurm::USER) {
        return Err(Status::invalid_argument(
            "that name is kept for the tokens of Slurm jobs; choose another",
        ));
    }
    Ok(())
}

pub(super) fn check_may_manage_tokens(caller: &Grant) -> Result<(), AuthError> {
    if caller.is_bootstrap_admin { Ok(()) } else { caller.check_operator("manage tokens") }
}

/// Describes a token for the admin log.
pub(super) fn describe(token: &v1::Token) -> String {
    format!("{} of {:?}, with roles {:?} in {:?}", token.id, token.user, token.roles, token.instances)
}

fn stream_progress(reports: ProgressReports) -> Response<ReplyStream<v1::CacheProgress>> {
    Response::new(ReceiverStream::new(reports).map(OrStatus::or_status).boxed())
}
