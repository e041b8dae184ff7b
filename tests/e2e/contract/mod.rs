//! Tests what holds of every kind of store. Each test runs once on the embedded store, and once on PostgreSQL and S3.
#![allow(clippy::duplicate_mod, reason = "see above")]

macro_rules! suite {
    ($name:ident, $back_end:ident) => {
        #[path = "."]
        mod $name {
            const BACK_END: crate::harness::BackEnd = crate::harness::BackEnd::$back_end;

            mod action_cache;
            mod bytestream;
            mod cas;
            mod chunks;
            mod downloads;
            mod http_cache;
            mod invitations;
            mod maintenance;
            mod sharing;
            mod usage;
        }
    };
}

suite!(embedded, Embedded);
suite!(shared, Shared);
