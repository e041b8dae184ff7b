//! Holds the cases for `BlobStore`.

use headroom_proto::{Digest, DigestFunction, Instance};

use super::fixture::{Fixture, KIB, LIMIT, QUOTA, blob};
use crate::{
    error::{Result, StoreError},
    key::Key,
    upload::Expected,
};

/// Sizes on both sides of each point at which a back end keeps a blob elsewhere: in a row, an object, a pack or a file.
const SIZES: [usize; 6] = [1, 4 * KIB, 4 * KIB + 1, 64 * KIB, 64 * KIB + 1, 600 * KIB];

async fn upload(f: &Fixture, key: &Key, expected: Expected, data: &[u8]) -> Result<()> {
    let mut upload = f.blobs.clone().upload(key.clone(), expected, 0)?;
    for piece in data.chunks(50 * KIB) {
        upload.append(piece.to_vec().into()).await?;
    }
    upload.commit().await
}

pub async fn blobs_of_every_size_come_back_whole(f: &Fixture) {
    let instance = Instance::default();
    for function in DigestFunction::ALL {
        let contents = SIZES.map(|size| (0..251).cycle().take(size).collect::<Vec<u8>>());
        let digests = contents.each_ref().map(|data| function.digest(data));
        assert_eq!(f.has(&instance, &digests).await, [false; 6]);
        let outcomes =
            f.blobs.put(&instance, digests.into_iter().zip(contents.clone()).collect()).await.unwrap();
        assert_eq!(outcomes.iter().map(Result::is_ok).collect::<Vec<_>>(), [true; 6]);

        assert_eq!(
            f.blobs.sizes(Key::blobs(&instance, &digests)).await.unwrap(),
            digests.map(|it| Some(it.size))
        );
        assert!(f.blobs.read(&instance, digests.into()).await.unwrap() == contents.clone().map(Some));
        for (digest, data) in digests.iter().zip(&contents) {
            let reader =
                f.blobs.open(Key::blob(&instance, digest), Some(digest.size)).await.unwrap().unwrap();
            let middle = data.len() / 2;
            assert!(reader.read_at(middle as u64, data.len() - middle).await.unwrap() == data[middle..]);
            assert!(reader.read_at(digest.size, 1).await.is_err());
        }
    }
    assert_eq!(f.blobs.status().await.unwrap().entries, 12);
}

pub async fn instances_are_separate(f: &Fixture) {
    let (own, other) = ("team".parse().unwrap(), "team/other".parse().unwrap());
    for size in SIZES {
        let digest = f.put(&own, 1, size).await;
        assert_eq!(f.has(&other, &[digest]).await, [false]);
        assert_eq!(f.blobs.read(&other, vec![digest]).await.unwrap(), [None]);
        assert_eq!(f.read(&Key::blob(&other, &digest)).await, None);
        assert!(!f.blobs.remove(Key::blob(&other, &digest)).await.unwrap());
        assert_eq!(f.has(&own, &[digest]).await, [true]);
    }
}

pub async fn a_blob_of_another_size_is_missing(f: &Fixture) {
    let instance = Instance::default();
    for size in SIZES {
        let digest = f.put(&instance, 1, size).await;
        let wrong = Digest { size: digest.size + 1, ..digest };
        assert!(f.blobs.open(Key::blob(&instance, &wrong), Some(wrong.size)).await.unwrap().is_none());
        assert_eq!(f.blobs.read(&instance, vec![wrong]).await.unwrap(), [None]);
        assert_eq!(f.store.find_missing(&instance, vec![digest, wrong]).await.unwrap(), [wrong]);
    }
}

pub async fn a_blob_that_does_not_match_its_digest_is_refused_alone(f: &Fixture) {
    let instance = Instance::default();
    for size in SIZES {
        let (good, bad) = (blob(1, size), (blob(2, size).0, vec![3; size]));
        let digests = [bad.0, good.0];
        assert!(matches!(
            f.blobs.put_one(&instance, bad.0, bad.1.clone()).await,
            Err(StoreError::Invalid(_))
        ));
        let outcomes = f.blobs.put(&instance, vec![bad, good.clone(), good]).await.unwrap();
        assert!(matches!(outcomes[..], [Err(StoreError::Invalid(_)), Ok(()), Ok(())]), "{outcomes:?}");
        assert_eq!(f.has(&instance, &digests).await, [false, true]);
    }
}

pub async fn the_empty_blob_is_present_and_never_stored(f: &Fixture) {
    let (instance, (empty, _)) = (Instance::default(), blob(0, 0));
    assert_eq!(f.blobs.read(&instance, vec![empty]).await.unwrap(), [Some(Vec::new())]);
    assert_eq!(f.blobs.verify(&instance, vec![empty]).await.unwrap(), []);
    assert!(f.store.contains(&instance, empty).await.unwrap());
    f.put(&instance, 0, 0).await;
    upload(f, &Key::blob(&instance, &empty), Expected::Digest(empty), &[]).await.unwrap();
    assert_eq!(f.blobs.status().await.unwrap().entries, 0);
}

pub async fn an_upload_is_invisible_until_it_is_committed(f: &Fixture) {
    let instance = Instance::default();
    for size in SIZES {
        let (digest, data) = blob(1, size);
        let key = Key::blob(&instance, &digest);
        for commits in [false, true] {
            let mut upload =
                f.blobs.clone().upload(key.clone(), Expected::Digest(digest), digest.size).unwrap();
            upload.append(data.clone().into()).await.unwrap();
            assert_eq!((upload.received(), f.has(&instance, &[digest]).await), (digest.size, vec![false]));
            if commits {
                upload.commit().await.unwrap();
            }
        }
        assert!(f.read(&key).await == Some(data));
    }
}

pub async fn an_upload_must_match_what_was_expected(f: &Fixture) {
    let instance = Instance::default();
    for size in SIZES {
        let (digest, data) = blob(1, size);
        let (key, hash_only) = (Key::blob(&instance, &digest), Expected::Hash(Digest { size: 0, ..digest }));
        for expected in [Expected::Digest(digest), hash_only] {
            for wrong in [vec![2; size], vec![1; size - 1], vec![1; size + 1]] {
                assert!(matches!(upload(f, &key, expected, &wrong).await, Err(StoreError::Invalid(_))));
            }
        }
        assert_eq!(f.has(&instance, &[digest]).await, [false]);
        upload(f, &key, hash_only, &data).await.unwrap();
        assert!(f.read(&key).await == Some(data));
    }
}

pub async fn values_and_results_are_replaced_and_removed(f: &Fixture) {
    let instance = Instance::default();
    let (value, result) = (Key::value(&instance, "name"), Key::result(&instance, &blob(1, 1).0));
    for size in SIZES.into_iter().chain([0]) {
        upload(f, &value, Expected::Anything, &vec![1; size]).await.unwrap();
        f.blobs.put_result(result.clone(), vec![2; size]).await.unwrap();
        assert!(f.read(&value).await == Some(vec![1; size]) && f.read(&result).await == Some(vec![2; size]));
        assert_eq!(f.blobs.status().await.unwrap().entries, 2);
    }
    for key in [value, result] {
        assert!(f.blobs.remove(key.clone()).await.unwrap());
        assert_eq!(f.read(&key).await, None);
        assert!(!f.blobs.remove(key).await.unwrap());
    }
    assert_eq!(f.blobs.status().await.unwrap().used_bytes, 0);
}

pub async fn a_blob_that_could_never_fit_is_refused(f: &Fixture) {
    for (name, limit) in [("", LIMIT), ("small", QUOTA)] {
        let instance: Instance = name.parse().unwrap();
        let max = f.blobs.max_blob_size(&instance);
        assert!((limit.0 - 8192..limit.0).contains(&max), "{max}");
        let (digest, data) = blob(1, usize::try_from(max).unwrap() + 1);
        let key = Key::blob(&instance, &digest);
        let refusals = [
            f.blobs.clone().upload(key.clone(), Expected::Digest(digest), digest.size).map(drop),
            upload(f, &key, Expected::Hash(digest), &data).await,
            f.blobs.put_one(&instance, digest, data).await,
        ];
        for refusal in refusals {
            assert!(
                matches!(&refusal, Err(StoreError::Invalid(why)) if why.0.contains("does not fit")),
                "{refusal:?}"
            );
        }
    }
}

pub async fn eviction_takes_the_oldest_and_spares_pins(f: &Fixture) {
    let (instance, mut digests) = (Instance::default(), Vec::new());
    let _pin = f.blobs.pins().pin(vec![Key::blob(&instance, &blob(0, 450 * KIB).0)]);
    for seed in 0..5 {
        digests.push(f.put(&instance, seed, 450 * KIB).await);
    }
    f.wait_for_eviction().await;
    assert_eq!(f.has(&instance, &digests).await, [true, false, true, true, true]);
}

pub async fn a_quota_evicts_only_from_its_instance(f: &Fixture) {
    let (other, small, mut digests) = (Instance::default(), "small".parse().unwrap(), Vec::new());
    let oldest = f.put(&other, 9, 100 * KIB).await;
    for seed in 0..3 {
        digests.push(f.put(&small, seed, 100 * KIB).await);
    }
    f.wait_for_eviction().await;
    assert_eq!(f.has(&small, &digests).await, [false, true, true]);
    assert_eq!(f.has(&other, &[oldest]).await, [true]);

    let listed = async |only_small: bool| {
        let stats = f.blobs.stats(Box::new(move |name| !only_small || name == "small"), 1000).await.unwrap();
        stats.instances.into_iter().map(|own| (own.name, own.entries, own.quota_bytes)).collect::<Vec<_>>()
    };
    assert_eq!(listed(false).await, [("small".into(), 2, QUOTA.0), (String::new(), 1, 0)]);
    assert_eq!(listed(true).await, [("small".into(), 2, QUOTA.0)]);
}

pub async fn a_clear_spares_pins_and_other_instances(f: &Fixture) {
    let (own, other) = (Instance::default(), "other".parse().unwrap());
    let digests = [f.put(&own, 1, KIB).await, f.put(&own, 2, KIB).await, f.put(&own, 3, 100 * KIB).await];
    f.put(&other, 2, KIB).await;
    let pin = f.blobs.pins().pin(Key::blobs(&own, &digests[..1]));
    let totals = f.run(|blobs, progress| blobs.clear(&own, progress)).await;
    assert_eq!((totals.entries, totals.dropped), (3, 2));
    assert_eq!(f.has(&own, &digests).await, [true, false, false]);
    assert_eq!(f.has(&other, &digests).await, [false, true, false]);
    drop(pin);
    assert_eq!(f.run(|blobs, progress| blobs.clear(&own, progress)).await.dropped, 1);
}

pub async fn verification_keeps_intact_entries(f: &Fixture) {
    let (instance, absent) = (Instance::default(), blob(9, 9).0);
    let mut digests = vec![absent];
    for size in SIZES {
        digests.push(f.put(&instance, 1, size).await);
    }
    upload(f, &Key::value(&instance, "name"), Expected::Anything, &vec![1; 100 * KIB]).await.unwrap();
    assert_eq!(f.blobs.verify(&instance, digests).await.unwrap(), [absent]);
    let totals = f.run(|blobs, progress| blobs.verify_all(progress)).await;
    assert_eq!((totals.entries, totals.dropped), (7, 0));
}

pub async fn a_corrupt_blob_is_dropped(f: &Fixture) {
    let instance = Instance::default();
    for size in [KIB, 100 * KIB] {
        let digests = [blob(1, size).0, blob(2, size).0];
        // An upload that expects anything is not checked, so it can put the wrong bytes under a blob's key.
        for digest in &digests {
            upload(f, &Key::blob(&instance, digest), Expected::Anything, &vec![3; size]).await.unwrap();
        }
        assert_eq!(f.blobs.verify(&instance, vec![digests[0]]).await.unwrap(), digests[..1]);
        assert_eq!(f.has(&instance, &digests).await, [false, true]);
        assert_eq!(f.run(|blobs, progress| blobs.verify_all(progress)).await.dropped, 1);
        assert_eq!(f.has(&instance, &digests).await, [false, false]);
    }
}
