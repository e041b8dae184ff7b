//! Runs one set of cases against every back end, to check the contracts of `BlobStore` and `RecordStore`.
//!
//! To test a new back end, give [`Fixture`] a constructor for it and add it to `contract_tests!`.

mod blobs;
mod fixture;
mod leader;
mod records;
mod services;
mod trees;

use fixture::Fixture;
pub(crate) use fixture::blob;
use services::Services;

macro_rules! contract_tests {
    ($($module:ident::$case:ident,)*) => {
        mod embedded {
            $(
                #[tokio::test]
                async fn $case() {
                    super::$module::$case(&super::Fixture::embedded().await).await;
                }
            )*
        }

        /// Runs every case on a database of its own. This is one test, since the services take seconds to start.
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn shared() {
            let (began, services) = (std::time::Instant::now(), Services::start());
            $(
                eprintln!("{:.1?}: starting {}", began.elapsed(), stringify!($case));
                Box::pin($module::$case(&Box::pin(Fixture::shared(&services)).await)).await;
            )*
            eprintln!("{:.1?}: starting the case of the leader", began.elapsed());
            Box::pin(leader::only_the_current_lease_writes_records(&services)).await;
        }
    };
}

contract_tests! {
    blobs::blobs_of_every_size_come_back_whole,
    blobs::instances_are_separate,
    blobs::a_blob_of_another_size_is_missing,
    blobs::a_blob_that_does_not_match_its_digest_is_refused_alone,
    blobs::the_empty_blob_is_present_and_never_stored,
    blobs::an_upload_is_invisible_until_it_is_committed,
    blobs::an_upload_must_match_what_was_expected,
    blobs::values_and_results_are_replaced_and_removed,
    blobs::a_blob_that_could_never_fit_is_refused,
    blobs::eviction_takes_the_oldest_and_spares_pins,
    blobs::a_quota_evicts_only_from_its_instance,
    blobs::a_clear_spares_pins_and_other_instances,
    blobs::verification_keeps_intact_entries,
    blobs::a_corrupt_blob_is_dropped,
    records::records_are_written_read_and_deleted,
    records::a_scan_gives_one_prefix_in_order,
    records::an_update_writes_what_it_made_of_its_reads,
    records::a_callback_can_fail_the_call,
    records::the_first_authority_stays,
    trees::a_tree_is_pinned_only_if_it_is_complete,
    trees::a_result_is_a_hit_only_while_it_is_complete,
}
