//! Tests the limits on the records, the counts of builds, and the figures that the pages show.

use headroom_proto::{Instance, reapi::RequestMetadata};
use headroom_store::{StoreConfig, Table};
use headroom_support::clock;
use proptest::{prelude::*, test_runner::RngSeed};
use prost::Message;
use strum::VariantArray;

use super::{
    persistence::{ACTION_PREFIX, BUILD_PREFIX},
    *,
};

fn context(invocation: &str) -> RequestContext {
    let metadata = RequestMetadata { tool_invocation_id: invocation.into(), ..Default::default() };
    RequestContext::new("user".into(), Instance::default(), &metadata)
}

fn record(state: State, ended_at_ms: u64) -> v1::ActionRecord {
    v1::ActionRecord { state: state.name().into(), ended_at_ms, pool: "default".into(), ..Default::default() }
}

async fn open(dir: &tempfile::TempDir, max_size: ByteSize) -> Invocations {
    let store = Store::open(dir.path(), StoreConfig::default()).await.unwrap();
    Invocations::open(
        store,
        &InvocationsConfig { max_age: Duration::from_hours(1), max_size: Some(max_size) },
    )
    .await
    .unwrap()
}

async fn ids(invocations: &Invocations) -> Vec<Uuid> {
    invocations.fold(Vec::new(), |ids, row| ids.push(row.id)).await.unwrap()
}

#[tokio::test]
async fn the_oldest_records_are_deleted_at_the_size_limit_but_none_in_progress() {
    let dir = tempfile::tempdir().unwrap();
    let invocations = open(&dir, ByteSize::mib(1)).await;
    let (running, mut ended) = (Uuid::now_v7(), Vec::new());
    invocations.add(running, record(State::Running, 0), &context("long"));
    for number in 0..20_000 {
        ended.push(Uuid::now_v7());
        invocations.add(
            ended[number],
            record(State::Succeeded, clock::now_ms()),
            &context(&number.to_string()),
        );
    }
    invocations.save().await;

    let kept = ids(&invocations).await;
    assert!((1000..5000).contains(&kept.len()), "{}", kept.len());
    assert!(kept.iter().eq(ended.iter().rev().take(kept.len() - 1).chain([&running])));
    assert_eq!(invocations.builds(|build| build.invocation == "long", 1)[0].running, 1);
    let size =
        |sum: &mut usize, key: &[u8], record: v1::ActionRecord| *sum += key.len() + record.encoded_len();
    assert!(
        invocations.store.fold_records(Table::Activity, vec![ACTION_PREFIX], 0, size).await.unwrap()
            < 1 << 19
    );
    let count = |count: &mut usize, _: &[u8], _: v1::BuildRecord| *count += 1;
    assert!(
        invocations.store.fold_records(Table::Activity, vec![BUILD_PREFIX], 0, count).await.unwrap() < 1000
    );
    assert!(
        invocations.action(ended[0]).await.unwrap().is_none()
            && invocations.action(kept[0]).await.unwrap().is_some()
    );
    assert_eq!(invocations.index.lock().records.len(), 1);
}

#[test]
fn records_age_out() {
    let (mut index, retention) =
        (InvocationIndex::default(), Retention { max_age_ms: 1000, max_bytes: u64::MAX });
    let [old, new] = [Uuid::now_v7(), Uuid::now_v7()];
    index.add(old, record(State::Failed, 100), &context("old"), 100);
    index.add(new, record(State::Failed, 900), &context("new"), 900);
    index.take_unsaved(retention, 1000);
    let unsaved = index.take_unsaved(retention, 1500);
    assert_eq!(
        (unsaved.actions, unsaved.builds),
        (vec![(old, None)], vec![(BuildKey::new("", "old"), None)])
    );
    assert_eq!((index.rows.len(), index.builds.len()), (1, 1));
}

#[test]
fn an_action_that_two_builds_want_counts_once_in_each() {
    let (mut index, id) = (InvocationIndex::default(), Uuid::now_v7());
    index.add(id, record(State::Queued, 0), &context("one"), 1);
    for invocation in ["two", "two", "one"] {
        index.join(id, &context(invocation), 2);
    }
    for _ in 0..2 {
        index.update(id, |record| record.state = State::Succeeded.name().into(), 3);
    }
    assert_eq!(
        index.builds.values().map(|build| (build.queued, build.succeeded)).collect::<Vec<_>>(),
        [(0, 1); 2]
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_curve_is_bounded_evenly_spread_and_keeps_its_peak(sizes in prop::collection::vec(0..1_u64 << 30, 1..2000)) {
        let mut run = v1::RunRecord::default();
        for (second, kib) in (1..).zip(&sizes) {
            memory_curve::add(&mut run, second * 1000, ByteSize::kib(*kib));
        }
        prop_assert_eq!((run.curve_ms.len(), run.curve_kib.len()), (sizes.len().min(memory_curve::MAX_POINTS), run.curve_ms.len()));
        prop_assert_eq!(run.curve_kib.iter().max(), sizes.iter().max());
        let widest = run.curve_ms.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0);
        prop_assert!(widest <= 1000 + sizes.len() as u64 * 1000 / 16);
    }
}

#[test]
fn states_and_outcomes_keep_their_stored_names() {
    let states: Vec<_> = State::VARIANTS.iter().map(|state| state.name()).collect();
    assert_eq!(states, ["running", "queued", "failed", "lost", "cancelled", "succeeded", "uploaded"]);
    let outcomes: Vec<_> = Outcome::VARIANTS.iter().map(|outcome| outcome.name()).collect();
    assert_eq!(outcomes, ["running", "finished", "evicted", "lost", "stopped"]);
}
