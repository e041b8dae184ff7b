//! Parses the globs that people type for file names.

use globset::{GlobBuilder, GlobMatcher};
use headroom_proto::{Invalid, invalid, quoted};

/// Compiles a glob that matches a whole path, or any suffix of it that starts after a slash. A `*` matches slashes
/// too.
pub fn path_glob(text: &str) -> Result<GlobMatcher, Invalid> {
    let text = text.trim();
    glob(text)?;
    glob(&format!("{{,*/}}{text}"))
}

/// Compiles a glob that must match the whole of a string. A `*` matches slashes too.
pub fn glob(text: &str) -> Result<GlobMatcher, Invalid> {
    let error = |why: &dyn std::fmt::Display| {
        invalid!("{} is not a glob such as \"*_evaluator*.cc\": {why}", quoted(text))
    };
    // The length is bounded because globset panics on a pattern whose compiled form is too large.
    if text.is_empty() || text.len() > 512 {
        return Err(error(&"it must be 1 to 500 bytes long"));
    }
    let glob = GlobBuilder::new(text).empty_alternates(true).build().map_err(|cause| error(cause.kind()))?;
    globset::GlobSet::new([&glob]).map_err(|cause| error(cause.kind()))?;
    Ok(glob.compile_matcher())
}
