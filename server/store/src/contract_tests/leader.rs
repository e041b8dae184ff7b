//! Checks the part of `RecordStore`'s contract that holds only where several servers share a store.

use strum::VariantArray;

use super::{
    fixture::{LIMIT, open_shared},
    services::Services,
};
use crate::{back_end::BackEnd, error::StoreError, handle::Store, record_store::Table, shared::Candidate};

/// Asserts that `store` can write only tokens, unless `is_leader`.
async fn assert_writes(store: &Store, is_leader: bool, value: u64) {
    for &table in Table::VARIANTS {
        let is_allowed = is_leader || matches!(table, Table::Tokens);
        let revision = store.revision(table).await.unwrap();
        match store.put_records(table, vec![("key".into(), Some(value))]).await {
            Ok(()) => assert!(is_allowed, "{table:?}"),
            Err(error) => {
                assert!(!is_allowed && matches!(error, StoreError::NotLeader), "{table:?}: {error}");
            }
        }
        assert_eq!(store.records(table, vec!["key".into()]).await.unwrap() == [Some(value)], is_allowed);
        let is_revised = is_allowed && matches!(table, Table::Tokens | Table::Pools);
        assert_eq!(store.revision(table).await.unwrap() != revision, is_revised, "{table:?}");
    }
    assert_eq!(store.check_leadership().await.is_ok(), is_leader);
}

pub async fn only_the_current_lease_writes_records(services: &Services) {
    let config = services.new_farm(LIMIT).await;
    let servers = [open_shared(services, &config).await, open_shared(services, &config).await];
    let [first, second] = servers.each_ref().map(|(store, _)| Store::new(BackEnd::shared(store.clone())));
    let candidate = Candidate { url: "first".into(), ..Candidate::default() };
    assert_writes(&first, false, 1).await;

    let lease = first.claim(&candidate).await.unwrap().unwrap();
    let former = lease.store.clone();
    let during_term = async {
        assert!(second.leader().await.unwrap() == Some(candidate));
        assert!(second.claim(&Candidate::default()).await.unwrap().is_none());
        assert_writes(&lease.store, true, 2).await;
        assert_writes(&first, false, 3).await;
    };
    tokio::select! {
        () = during_term => {}
        why = lease.keep_renewing() => panic!("the lease was lost: {why}"),
    }
    lease.resign().await;

    let lease = second.claim(&Candidate::default()).await.unwrap().unwrap();
    assert_writes(&former, false, 4).await;
    assert_writes(&lease.store, true, 5).await;
}
