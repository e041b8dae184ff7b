//! Gives an instance the results of the other instances in its sharing group.
//!
//! Every caller here has an [`Action`], which proves that the action's own instance holds all of its inputs. Only the
//! completion of a run puts a result in a group, so nothing that a client uploads is ever shared.

use headroom_proto::{Digest, Instance, reapi::ActionResult};
use headroom_store::{Origin, StoreError};
use tokio::sync::oneshot;

use super::{
    ExecutionService,
    action::Action,
    command::{DriverCommand, FollowedEnd},
};
use crate::invocations::RequestContext;

impl ExecutionService {
    /// Gives the group of `action` a result that the farm has made and may cache.
    pub(super) async fn share_result(&self, action: &Action, result: &ActionResult, origin: Origin) {
        let Some(group) = &action.sharing_group else { return };
        let share = async {
            self.store
                .share_outputs(&action.signature.instance, group, action.digest.function, result)
                .await?;
            self.store.put_result(group, action.digest, result.clone(), Some(origin)).await
        };
        if let Err(error) = share.await {
            tracing::warn!(operation = %action.id, "cannot share the result of {}: {error}", action.signature.label);
        }
    }

    /// Looks `action` up in `group` as [`Self::look_up`] does, and gives the caller's instance the result if there is one.
    pub(super) async fn look_up_shared(
        &self,
        RequestContext { instance, invocation, .. }: &RequestContext,
        group: &Instance,
        action: Digest,
    ) -> Result<(Option<ActionResult>, bool), StoreError> {
        match self.look_up(group, action, invocation).await? {
            (Some(_), _) => match self.store.receive_result(instance, group, action).await {
                Err(StoreError::Missing(_)) => Ok((None, false)),
                received => Ok((received?, false)),
            },
            (None, is_unchecked) => Ok((None, is_unchecked)),
        }
    }

    /// Returns the channel on which the driver says that an action which `instance` has followed has ended. The outputs
    /// are then given to that instance, and the driver is told whether its clients may have the response.
    pub(super) fn receive_when_followed_ends(
        &self,
        instance: Instance,
        group: Instance,
        action: Digest,
    ) -> oneshot::Sender<FollowedEnd> {
        let ((sender, ended), service) = (oneshot::channel(), self.clone());
        tokio::spawn(async move {
            // The sender is dropped if the action follows none.
            let Ok(FollowedEnd { job, ran_in, response }) = ended.await else { return };
            let receive = async {
                let (store, Some(result)) = (&service.store, &response.result) else { return Ok(()) };
                // A result that was not cached, such as a failure, has not been shared yet.
                store.share_outputs(&ran_in, &group, action.function, result).await?;
                store.receive_outputs(&instance, &group, action.function, result).await?;
                store.receive_result(&instance, &group, action).await.map(drop)
            };
            let response = receive.await.ok().map(|()| Box::new(response));
            _ = service.driver.send(DriverCommand::FollowedReceived { job, response }).await;
        });
        sender
    }
}
