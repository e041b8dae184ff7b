//! Remembers, within one instance, which blob or directory a URI stands for.
//!
//! An association is stored as an action result, under a digest that no action can have. So it counts towards its
//! instance's quota, and is found only while all that it refers to is still stored.

use std::time::SystemTime;

use headroom_proto::{
    Digest, DigestFunction, Instance, asset,
    google::protobuf::Timestamp,
    reapi::{self, ActionResult},
    wire,
};
use headroom_store::{Store, StoreError};
use prost::Message;

/// The hashed name of an association starts with this. No protobuf message starts with a zero byte.
const NAME_PREFIX: &[u8] = b"\0asset";

/// What an association refers to.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    Blob = b'b',
    Directory = b'd',
}

/// The name under which a blob or a directory is asked for.
pub struct Name<'a> {
    pub kind: Kind,
    pub function: DigestFunction,
    pub uri: &'a str,
    /// These qualifiers are in the order of their names.
    pub qualifiers: &'a [asset::Qualifier],
}

/// A blob or a directory, with the others that must stay for as long as it does.
#[derive(Clone, Default)]
pub struct Content {
    /// The content itself is the first in the list of its kind.
    pub blobs: Vec<reapi::Digest>,
    pub directories: Vec<reapi::Digest>,
    pub expires_at: Option<Timestamp>,
}

impl Name<'_> {
    fn digest(&self) -> Digest {
        let name = asset::FetchBlobRequest {
            uris: vec![self.uri.into()],
            qualifiers: self.qualifiers.into(),
            ..Default::default()
        };
        self.function.digest(&[NAME_PREFIX, &[self.kind as u8], &name.encode_to_vec()].concat())
    }
}

/// Makes `name` stand for `content` in `instance`. Fails if the instance lacks any of the content.
pub async fn put(
    store: &Store,
    instance: &Instance,
    name: &Name<'_>,
    content: Content,
) -> Result<(), StoreError> {
    let file = |digest| reapi::OutputFile { digest: Some(digest), ..Default::default() };
    let directory =
        |digest| reapi::OutputDirectory { root_directory_digest: Some(digest), ..Default::default() };
    let result = ActionResult {
        output_files: content.blobs.into_iter().map(file).collect(),
        output_directories: content.directories.into_iter().map(directory).collect(),
        execution_metadata: Some(reapi::ExecutedActionMetadata {
            worker_start_timestamp: Some(wire::timestamp(SystemTime::now())),
            worker_completed_timestamp: content.expires_at,
            ..Default::default()
        }),
        ..Default::default()
    };
    store.check_complete(instance, name.function, &result).await?;
    store.put_result(instance, name.digest(), result, None).await
}

/// Returns the digest that `name` stands for in `instance`, and its expiry, unless it has expired or was stored before
/// `oldest`.
pub async fn find(
    store: &Store,
    instance: &Instance,
    name: &Name<'_>,
    oldest: Option<Timestamp>,
) -> Result<Option<(Digest, Option<Timestamp>)>, StoreError> {
    let Some(result) = store.result(instance, name.digest(), |_| false).await? else { return Ok(None) };
    let times = result.execution_metadata.unwrap_or_default();
    let (order, now) = (
        |time: Option<Timestamp>| time.map(|time| (time.seconds, time.nanos)),
        wire::timestamp(SystemTime::now()),
    );
    let has_expired =
        order(times.worker_completed_timestamp).is_some_and(|end| Some(end) <= order(Some(now)));
    if has_expired || order(times.worker_start_timestamp) < order(oldest) {
        return Ok(None);
    }
    let digest = match name.kind {
        Kind::Blob => result.output_files.first().and_then(|file| file.digest.as_ref()),
        Kind::Directory => {
            result.output_directories.first().and_then(|root| root.root_directory_digest.as_ref())
        }
    };
    Ok(Some((name.function.parse(digest, "the asset's digest")?, times.worker_completed_timestamp)))
}
