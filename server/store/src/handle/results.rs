//! Looks up, stores and deletes action results.

use headroom_proto::{Digest, DigestFunction, Instance, reapi::ActionResult};

use super::store::Store;
use crate::{
    ac::{self, Inline, Origin},
    error::Result,
};

impl Store {
    /// Returns the result of `action`, if it is complete and `is_valid` accepts its origin. A result that a client
    /// uploaded has no origin. A hit counts as using all of the result's blobs.
    pub async fn result(
        &self,
        instance: &Instance,
        action: Digest,
        is_valid: impl FnOnce(&Origin) -> bool,
    ) -> Result<Option<ActionResult>> {
        ac::get(&self.cas, &self.trees, instance, action, is_valid).await
    }

    /// Stores or replaces the result of `action`. `origin` is `None` for a result that a client uploads.
    pub async fn put_result(
        &self,
        instance: &Instance,
        action: Digest,
        result: ActionResult,
        origin: Option<Origin>,
    ) -> Result<()> {
        ac::put(&self.cas, instance, action, result, origin).await
    }

    /// Deletes the result of `action`. Returns false if there was none. The result's corrupt files are deleted too, or
    /// no later run would replace them.
    pub async fn delete_result(&self, instance: &Instance, action: Digest) -> Result<bool> {
        ac::delete(&self.cas, &self.trees, instance, action).await
    }

    /// Copies the small blobs that `wanted` names into `result`, as far as they fit in one reply.
    pub async fn inline(
        &self,
        instance: &Instance,
        function: DigestFunction,
        result: &mut ActionResult,
        wanted: &Inline,
    ) -> Result<()> {
        ac::inline(&self.cas, instance, function, result, wanted).await
    }

    /// Fails, listing what is missing, unless every blob of `result` is stored.
    pub async fn check_complete(
        &self,
        instance: &Instance,
        function: DigestFunction,
        result: &ActionResult,
    ) -> Result<()> {
        ac::check_complete(&self.cas, &self.trees, instance, function, result).await
    }
}
