//! Prepares a build's flags for its page. Any flag's value may be a secret, so only a few are known to be fit to show.

use headroom_support::text::HIDDEN;

const MAX_FLAGS: usize = 100;
const MAX_FLAG_BYTES: usize = 200;
/// The values of these flags are names or numbers.
const FLAGS_WITH_PLAIN_VALUES: [&str; 16] = [
    "--build_tag_filters",
    "--compilation_mode",
    "--config",
    "--cpu",
    "--flaky_test_attempts",
    "--jobs",
    "--platforms",
    "--runs_per_test",
    "--spawn_strategy",
    "--strategy",
    "--test_filter",
    "--test_output",
    "--test_tag_filters",
    "--test_timeout",
    "-c",
    "-j",
];

/// Returns the first `flags`, with their values hidden unless those are plain.
pub fn without_values(flags: &[String]) -> Vec<String> {
    let hide = |flag: &String| match flag.split_once(['=', ' ']) {
        Some((name, value)) if value.len() > MAX_FLAG_BYTES || !FLAGS_WITH_PLAIN_VALUES.contains(&name) => {
            format!("{name}={HIDDEN}")
        }
        _ => flag.clone(),
    };
    // Bazel's launcher adds these to every command line.
    let is_typed = |flag: &&String| {
        !["--client_", "--default_override", "--rc_source"].iter().any(|start| flag.starts_with(start))
    };
    flags.iter().filter(is_typed).take(MAX_FLAGS).map(|flag| super::printable(&hide(flag))).collect()
}
