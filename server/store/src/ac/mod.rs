//! Implements the action cache (AC) over any back end. A result is a hit only
//! while every blob that it refers to is stored.

mod completeness;
mod inline;
mod origin;
mod results;

pub use completeness::{blobs_of, check_complete};
pub use inline::{Inline, inline};
pub use origin::Origin;
pub use results::{delete, get, put};
