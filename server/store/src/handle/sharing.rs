//! Moves the outputs of actions to a sharing group, and gives them to the group's other instances.
//!
//! The store does not decide who may have a result. Whoever calls these methods must know that the instance holds all of
//! the action's inputs.

use headroom_proto::{Digest, DigestFunction, Instance, reapi::ActionResult};

use super::store::Store;
use crate::{
    ac, cas,
    error::{Result, StoreError},
};

impl Store {
    /// Returns the instance that holds the results which `instance` shares with others, if it shares any.
    pub fn sharing_group(&self, instance: &Instance) -> Option<Instance> {
        self.links.group_of(instance.as_str())
    }

    /// Moves the blobs of `result` from `instance` to its `group`. The instance can still use them.
    pub async fn share_outputs(
        &self,
        instance: &Instance,
        group: &Instance,
        function: DigestFunction,
        result: &ActionResult,
    ) -> Result<()> {
        self.check_member(instance, group)?;
        let digests = ac::blobs_of(&*self.blobs, &self.trees, instance, function, result).await?;
        let _pin = self.blobs.pin(instance, &digests);
        cas::copy(&self.blobs, instance, group, digests.clone()).await?;
        self.links.link(instance, group, digests).await
    }

    /// Lets `instance` use the blobs of `result`, which its `group` must have.
    pub async fn receive_outputs(
        &self,
        instance: &Instance,
        group: &Instance,
        function: DigestFunction,
        result: &ActionResult,
    ) -> Result<()> {
        self.check_member(instance, group)?;
        let digests = ac::blobs_of(&*self.blobs, &self.trees, group, function, result).await?;
        let _pin = self.blobs.pin(instance, &digests);
        let missing = self.find_missing(group, digests.clone()).await?;
        if !missing.is_empty() {
            return Err(StoreError::Missing(missing));
        }
        self.links.link(instance, group, digests).await
    }

    /// Gives `instance` the result that its `group` has for `action`, with the outputs. Returns `None` if there is none.
    pub async fn receive_result(
        &self,
        instance: &Instance,
        group: &Instance,
        action: Digest,
    ) -> Result<Option<ActionResult>> {
        let mut origin = None;
        let found = self.result(group, action, |found| origin.replace(found.clone()).is_none()).await?;
        let Some(result) = found else { return Ok(None) };
        self.receive_outputs(instance, group, action.function, &result).await?;
        self.put_result(instance, action, result.clone(), origin).await?;
        Ok(Some(result))
    }

    /// Fails if a change of the config has taken `instance` out of `group`.
    fn check_member(&self, instance: &Instance, group: &Instance) -> Result<()> {
        if self.sharing_group(instance).as_ref() == Some(group) {
            return Ok(());
        }
        Err(StoreError::Unavailable("the instance no longer shares its results with that group".into()))
    }
}
