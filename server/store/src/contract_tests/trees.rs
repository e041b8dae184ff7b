//! Holds the cases for input trees and action results, which are written once over `BlobStore`.

use headroom_proto::{Digest, DigestFunction, Instance, reapi};
use prost::Message;

use super::fixture::{Fixture, KIB, blob};
use crate::{error::StoreError, key::Key};

async fn put_directory(f: &Fixture, directory: reapi::Directory) -> Digest {
    let data = directory.encode_to_vec();
    let digest = DigestFunction::Sha256.digest(&data);
    f.blobs.put_one(&Instance::default(), digest, data).await.unwrap();
    digest
}

pub async fn a_tree_is_pinned_only_if_it_is_complete(f: &Fixture) {
    let (instance, file) = (Instance::default(), blob(1, 10 * KIB).0);
    let node = reapi::FileNode { name: "file".into(), digest: Some(file.to_wire()), ..Default::default() };
    let child = put_directory(f, reapi::Directory { files: vec![node], ..Default::default() }).await;
    let node = reapi::DirectoryNode { name: "child".into(), digest: Some(child.to_wire()) };
    let root = put_directory(f, reapi::Directory { directories: vec![node], ..Default::default() }).await;
    assert!(
        matches!(f.store.pin_tree(&instance, root).await, Err(StoreError::Missing(missing)) if missing == [file])
    );

    let mut walk = f.store.walk_tree(&instance, root).await.unwrap();
    for expected in [Some(root), Some(child), None] {
        assert_eq!(walk.next().await.unwrap().map(|data| DigestFunction::Sha256.digest(&data)), expected);
    }

    f.put(&instance, 1, 10 * KIB).await;
    let tree = f.store.pin_tree(&instance, root).await.unwrap();
    assert_eq!(f.run(|blobs, progress| blobs.clear(&instance, progress)).await.dropped, 0);
    // A tree that is only retained gives way.
    f.store.keep_pinned(tree);
    assert!(f.blobs.pins().is_pinned(&Key::blob(&instance, &file)));
    assert_eq!(f.run(|blobs, progress| blobs.clear(&instance, progress)).await.dropped, 3);
}

pub async fn a_result_is_a_hit_only_while_it_is_complete(f: &Fixture) {
    let (instance, action, output) = (Instance::default(), blob(9, 9).0, blob(1, 10 * KIB).0);
    let result = reapi::ActionResult { stdout_digest: Some(output.to_wire()), ..Default::default() };
    let get = async |is_valid: bool| f.store.result(&instance, action, |_| is_valid).await.unwrap();
    f.store.put_result(&instance, action, result.clone(), Some(crate::ac::Origin::default())).await.unwrap();
    assert_eq!(get(true).await, None);
    f.put(&instance, 1, 10 * KIB).await;
    assert_eq!((get(true).await, get(false).await), (Some(result), None));
    f.blobs.remove(Key::blob(&instance, &output)).await.unwrap();
    assert_eq!(get(true).await, None);
    assert!(f.store.delete_result(&instance, action).await.unwrap());
}
