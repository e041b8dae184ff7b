//! The Admin service, which the command line uses.

use futures::{StreamExt, stream};
use headroom_proto::{
    Digest, DigestFunction, Invalid,
    v1::{self, admin_server::Admin},
};
use tonic::{Request, Response};

use super::{Api, Replies, Reply};
use crate::{history::Selection, pattern::path_glob};

#[tonic::async_trait]
impl Admin for Api {
    async fn get_status(&self, request: Request<v1::GetStatusRequest>) -> Reply<v1::FarmStatus> {
        Ok(Response::new(self.farm.status(request.get_ref().instance.parse()?).await?))
    }

    async fn delete_result(
        &self,
        request: Request<v1::DeleteResultRequest>,
    ) -> Reply<v1::DeleteResultResponse> {
        let request = request.into_inner();
        let (instance, mut deleted) = (request.instance.parse()?, false);
        for function in DigestFunction::ALL {
            deleted |=
                self.store.delete_result(&instance, Digest::new(function, &request.action_hash, 0)?).await?;
        }
        Ok(Response::new(v1::DeleteResultResponse { deleted }))
    }

    type ListHistoryStream = Replies<v1::HistoryEntry>;

    async fn list_history(&self, request: Request<v1::ListHistoryRequest>) -> Reply<Self::ListHistoryStream> {
        let request = request.into_inner();
        let limit = usize::try_from(request.limit).ok().filter(|limit| *limit > 0).unwrap_or(usize::MAX);
        let entries = self.history.list(parse(request.selection)?, limit).await?;
        Ok(Response::new(stream::iter(entries).map(Ok).boxed()))
    }

    async fn import_history(
        &self,
        request: Request<v1::ImportHistoryRequest>,
    ) -> Reply<v1::ImportHistoryResponse> {
        let request = request.into_inner();
        let imported = self.history.import(&request.instance.parse()?, &request.entries).await?;
        Ok(Response::new(v1::ImportHistoryResponse { imported }))
    }

    async fn forget_history(
        &self,
        request: Request<v1::ForgetHistoryRequest>,
    ) -> Reply<v1::ForgetHistoryResponse> {
        let forgotten = self.history.forget(parse(request.into_inner().selection)?).await?;
        Ok(Response::new(v1::ForgetHistoryResponse { forgotten }))
    }

    type ListPoolsStream = Replies<v1::Pool>;

    async fn list_pools(&self, request: Request<v1::ListPoolsRequest>) -> Reply<Self::ListPoolsStream> {
        let v1::ListPoolsRequest { pool, with_libraries } = request.into_inner();
        let pools = self.farm.pools((!pool.is_empty()).then(|| pool.parse()).transpose()?).await?;
        let filled = stream::iter(pools).map(move |(mut pool, toolset)| {
            pool.toolset = toolset.map(|toolset| v1::Toolset::clone(&toolset));
            if let Some(toolset) = pool.toolset.as_mut().filter(|_| !with_libraries) {
                toolset.libraries.clear();
            }
            Ok(pool)
        });
        Ok(Response::new(filled.boxed()))
    }

    async fn accept_pool(&self, request: Request<v1::AcceptPoolRequest>) -> Reply<v1::AcceptPoolResponse> {
        let v1::AcceptPoolRequest { pool, fingerprint } = request.into_inner();
        let fingerprint = (!fingerprint.is_empty()).then_some(fingerprint);
        Ok(Response::new(self.farm.accept_pool(pool.parse()?, fingerprint).await?))
    }

    async fn forget_pool(&self, request: Request<v1::ForgetPoolRequest>) -> Reply<v1::ForgetPoolResponse> {
        self.farm.forget_pool(request.get_ref().pool.parse()?).await?;
        Ok(Response::new(v1::ForgetPoolResponse {}))
    }
}

fn parse(selection: Option<v1::HistorySelection>) -> Result<Selection, Invalid> {
    let v1::HistorySelection { instance, pool, pattern } = selection.unwrap_or_default();
    Ok(Selection {
        instance: instance.parse()?,
        pool: (!pool.is_empty()).then(|| pool.parse()).transpose()?,
        pattern: (!pattern.is_empty()).then(|| path_glob(&pattern)).transpose()?,
    })
}
