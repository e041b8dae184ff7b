//! The Archives service, which lists, imports and deletes the files that the farm keeps for downloads.

use futures::{StreamExt, stream};
use headroom_proto::{
    Digest, DigestFunction, invalid,
    v1::{self, archives_server::Archives},
};
use tonic::{Request, Response, Streaming};

use super::{Api, Reply, ReplyStream, caller_and_message};
use crate::assets::AssetError;

#[tonic::async_trait]
impl Archives for Api {
    async fn get_archive_stats(
        &self,
        request: Request<v1::GetArchiveStatsRequest>,
    ) -> Reply<v1::ArchiveStats> {
        caller_and_message(request)?.0.check_client()?;
        Ok(Response::new(self.cluster.own_term()?.assets.stats()))
    }

    type ListArchivesStream = ReplyStream<v1::Archive>;

    async fn list_archives(
        &self,
        request: Request<v1::ListArchivesRequest>,
    ) -> Reply<Self::ListArchivesStream> {
        caller_and_message(request)?.0.check_operator("list the archives")?;
        Ok(Response::new(stream::iter(self.cluster.own_term()?.assets.list()).map(Ok).boxed()))
    }

    async fn import_archive(
        &self,
        request: Request<Streaming<v1::ImportArchiveRequest>>,
    ) -> Reply<v1::ImportArchiveResponse> {
        let (caller, mut messages) = caller_and_message(request)?;
        caller.check_operator("import archives")?;
        let first = self.uploads.with_idle_timeout(messages.message()).await??;
        let v1::ImportArchiveRequest { name, sha256, size_bytes, data } =
            first.ok_or_else(|| invalid!("the import has no messages"))?;
        let digest = Digest::new(DigestFunction::Sha256, &sha256, size_bytes.cast_signed())?;
        let rest = stream::try_unfold(messages, |mut messages| async move {
            let next = self.uploads.with_idle_timeout(messages.message()).await.and_then(|next| next);
            let next = next.map_err(|status| AssetError::Unreachable(status.message().into()))?;
            Ok(next.map(|piece| (piece.data, messages)))
        });
        let pieces = stream::iter([Ok(data)]).chain(rest);
        let is_new = self.cluster.own_term()?.assets.import(&caller.user, &name, digest, pieces).await?;
        if is_new {
            self.cluster
                .log_change(&caller, format!("imported archive {} from {name:?}", digest.short(12)))
                .await;
        }
        Ok(Response::new(v1::ImportArchiveResponse { is_new }))
    }

    async fn delete_archive(&self, request: Request<v1::DeleteArchiveRequest>) -> Reply<v1::Archive> {
        let (caller, request) = caller_and_message(request)?;
        caller.check_operator("delete archives")?;
        let archive = self.cluster.own_term()?.assets.delete(&request.sha256).await?;
        self.cluster
            .log_change(&caller, format!("deleted archive {:.12}, {:?}", archive.sha256, archive.name))
            .await;
        Ok(Response::new(archive))
    }
}
