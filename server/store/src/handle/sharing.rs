//! Moves the outputs of actions to a sharing group, and gives them to the group's other instances.
//!
//! The store does not decide who may have a result. Whoever calls these methods must know that the instance holds all of
//! the action's inputs.

use std::collections::HashSet;

use headroom_proto::{Digest, DigestFunction, Instance, reapi::ActionResult};

use super::store::Store;
use crate::{
    ac, cas,
    error::{Result, StoreError},
};

/// Some blobs as they are stored. Chunks are shared like any other blob, and each instance has its own manifests.
struct Parts {
    /// The blobs that are stored whole, and the chunks of the others.
    whole: Vec<Digest>,
    /// Each of the others, with its chunks.
    chunked: Vec<(Digest, Vec<Digest>)>,
}

impl Store {
    /// Returns the instance that holds the results which `instance` shares with others, if it shares any.
    pub fn sharing_group(&self, instance: &Instance) -> Option<Instance> {
        self.blobs.group_of(instance.as_str())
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
        let digests = ac::blobs_of(&self.cas, &self.trees, instance, function, result).await?;
        let _pin = self.cas.pin(instance, &digests);
        let Parts { whole, chunked } = self.parts_of(instance, digests).await?;
        let _pin = self.cas.pin(instance, &whole);
        cas::copy(&self.cas, instance, group, whole.clone()).await?;
        self.put_manifests(group, chunked).await?;
        self.blobs.link(instance, group, whole).await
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
        let digests = ac::blobs_of(&self.cas, &self.trees, group, function, result).await?;
        let Parts { whole, chunked } = self.parts_of(group, digests).await?;
        let _pin = self.cas.pin(instance, &whole);
        // A link leads only to a blob that is stored whole.
        let missing = self.cas.find_missing_whole(group, whole.clone()).await?;
        if !missing.is_empty() {
            return Err(StoreError::Missing(missing));
        }
        self.blobs.link(instance, group, whole).await?;
        self.put_manifests(instance, chunked).await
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

    async fn parts_of(&self, instance: &Instance, digests: Vec<Digest>) -> Result<Parts> {
        let (mut whole, mut chunked) = (HashSet::new(), Vec::new());
        for digest in digests {
            let chunks = self.cas.split(instance, digest).await?;
            whole.extend(chunks.as_deref().unwrap_or(&[digest]));
            chunked.extend(chunks.map(|chunks| (digest, chunks)));
        }
        Ok(Parts { whole: whole.into_iter().collect(), chunked })
    }

    async fn put_manifests(&self, instance: &Instance, chunked: Vec<(Digest, Vec<Digest>)>) -> Result<()> {
        for (digest, chunks) in chunked {
            self.cas.put_manifest(instance, digest, &chunks).await?;
        }
        Ok(())
    }

    /// Fails if a change of the config has taken `instance` out of `group`.
    fn check_member(&self, instance: &Instance, group: &Instance) -> Result<()> {
        if self.sharing_group(instance).as_ref() == Some(group) {
            return Ok(());
        }
        Err(StoreError::Unavailable("the instance no longer shares its results with that group".into()))
    }
}
