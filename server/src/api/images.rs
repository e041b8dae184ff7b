//! The Images service, which lists, imports and deletes container images.

use futures::{StreamExt, stream};
use headroom_proto::{
    invalid,
    v1::{self, images_server::Images},
};
use tonic::{Request, Response, Streaming};

use super::{Api, Reply, ReplyStream, caller_and_message};
use crate::images::ImageError;

#[tonic::async_trait]
impl Images for Api {
    type ListImagesStream = ReplyStream<v1::Image>;

    async fn list_images(&self, request: Request<v1::ListImagesRequest>) -> Reply<Self::ListImagesStream> {
        caller_and_message(request)?.0.check_operator("list the images")?;
        Ok(Response::new(stream::iter(self.cluster.execution()?.images().list()).map(Ok).boxed()))
    }

    async fn import_image(&self, request: Request<Streaming<v1::ImportImageRequest>>) -> Reply<v1::Image> {
        let (caller, mut messages) = caller_and_message(request)?;
        caller.check_operator("import images")?;
        let first = self.uploads.with_idle_timeout(messages.message()).await??;
        let record =
            first.and_then(|first| first.image).ok_or_else(|| invalid!("the import names no image"))?;
        let pieces = stream::try_unfold(messages, |mut messages| async move {
            let next = self.uploads.with_idle_timeout(messages.message()).await.and_then(|next| next);
            let next = next.map_err(|status| ImageError::Unreachable(status.message().into()))?;
            Ok(next.map(|piece| (piece.data, messages)))
        });
        let image = self.cluster.execution()?.images().import(record, pieces).await?;
        self.cluster
            .log_change(&caller, format!("imported image {}, {:.19}", image.name, image.digest))
            .await;
        Ok(Response::new(image))
    }

    type DeleteImageStream = ReplyStream<v1::Image>;

    async fn delete_image(&self, request: Request<v1::DeleteImageRequest>) -> Reply<Self::DeleteImageStream> {
        let (caller, request) = caller_and_message(request)?;
        caller.check_operator("delete images")?;
        let deleted = self.cluster.execution()?.images().delete(&request.name).await?;
        for image in &deleted {
            self.cluster
                .log_change(&caller, format!("deleted image {}, {:.19}", image.name, image.digest))
                .await;
        }
        Ok(Response::new(stream::iter(deleted).map(Ok).boxed()))
    }
}
