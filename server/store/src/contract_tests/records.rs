//! Holds the cases for `RecordStore`. Most reach it through the handle, which only encodes and decodes the messages.

use headroom_proto::invalid;
use strum::VariantArray;

use super::fixture::Fixture;
use crate::{error::StoreError, record_store::Table};

fn keys(names: &[&str]) -> Vec<Vec<u8>> {
    names.iter().map(|name| name.as_bytes().to_vec()).collect()
}

pub async fn records_are_written_read_and_deleted(f: &Fixture) {
    f.records.check_fence().await.unwrap();
    for &table in Table::VARIANTS {
        let read = async || f.store.records::<u64>(table, keys(&["b", "c", "a", "b"])).await.unwrap();
        assert_eq!(read().await, [None; 4], "{table:?} sees another table's records");
        // Zero encodes to no bytes, which is not the same as no record.
        let records = vec![("a".into(), Some(1_u64)), ("b".into(), Some(2)), ("a".into(), Some(0))];
        f.store.put_records(table, records).await.unwrap();
        assert_eq!(read().await, [Some(2), None, Some(0), Some(2)]);
        let records = vec![("a".into(), None), ("b".into(), Some(3_u64)), ("c".into(), None)];
        f.store.put_records(table, records).await.unwrap();
        assert_eq!(read().await, [Some(3), None, None, Some(3)]);
    }
}

pub async fn a_scan_gives_one_prefix_in_order(f: &Fixture) {
    // There are more records than a back end writes or reads in one batch.
    let key = |prefix: u8, number: u32| [&[prefix][..], &number.to_be_bytes()].concat();
    let records = (0..4500).rev().map(|number| (key(1, number), Some(number)));
    let neighbours = [0, 2].map(|prefix| (key(prefix, 7), Some(7)));
    f.store.put_records(Table::History, records.chain(neighbours).collect()).await.unwrap();
    let list = |all: &mut Vec<(Vec<u8>, u32)>, key: &[u8], number| all.push((key.into(), number));
    let found = f.store.fold_records(Table::History, vec![1], Vec::new(), list).await.unwrap();
    assert!(found.into_iter().eq((0..4500).map(|number| (key(1, number), number))));
    assert_eq!(f.store.fold_records(Table::History, Vec::new(), Vec::new(), list).await.unwrap().len(), 4502);
    assert_eq!(f.store.fold_records(Table::Pools, Vec::new(), Vec::new(), list).await.unwrap(), []);
}

pub async fn an_update_writes_what_it_made_of_its_reads(f: &Fixture) {
    let increment = |found: Vec<Option<u64>>| (vec![("a".into(), Some(found[0].unwrap_or(0) + 1))], found);
    for expected in [None, Some(1), Some(2)] {
        let found = f.store.change_records(Table::History, keys(&["a", "b"]), increment).await.unwrap();
        assert_eq!(found, [expected, None]);
    }
}

pub async fn a_callback_can_fail_the_call(f: &Fixture) {
    let (table, refusal) = (Table::Pools, || Err(invalid!("refused").into()));
    f.store.put_records(table, vec![("a".into(), Some(1_u64))]).await.unwrap();
    let deletion = Box::new([("a".into(), None)].into_iter());
    let outcomes = [
        f.records.get(table, keys(&["a"]), Box::new(move |_| refusal())).await,
        f.records.scan(table, Vec::new(), Box::new(move |_, _| refusal())).await,
        f.records.update(table, keys(&["a"]), Box::new(move |_| refusal()), deletion).await,
    ];
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Err(StoreError::Invalid(_)))), "{outcomes:?}");
    assert_eq!(f.store.records::<u64>(table, keys(&["a"])).await.unwrap(), [Some(1)]);
}

pub async fn the_first_authority_stays(f: &Fixture) {
    for fresh in ["first", "second"] {
        assert_eq!(f.records.get_or_insert_authority(fresh.into()).await.unwrap(), b"first");
    }
}
