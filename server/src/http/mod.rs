//! What the gRPC services, the HTTP cache and the pages share: errors as statuses, and blobs as responses.

mod blobs;
mod errors;

pub use blobs::{download, send_blob};
pub use errors::{OrStatus, http_code, is_grpc, refuse, store_status};
