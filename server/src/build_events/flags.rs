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
    let hide = |flag: &String| {
        name_and_hidden_value(flag).map_or(flag.clone(), |(name, _)| format!("{name}={HIDDEN}"))
    };
    typed(flags).take(MAX_FLAGS).map(|flag| super::printable(&hide(flag))).collect()
}

/// Returns the name and the value of each of `flags` whose value is hidden.
pub fn hidden_values(flags: &[String]) -> impl Iterator<Item = (&str, &str)> {
    typed(flags).filter_map(|flag| name_and_hidden_value(flag))
}

/// Leaves out the flags that Bazel's launcher adds to every command line.
fn typed(flags: &[String]) -> impl Iterator<Item = &String> {
    let added = ["--client_", "--default_override", "--rc_source"];
    flags.iter().filter(move |flag| !added.iter().any(|start| flag.starts_with(start)))
}

fn name_and_hidden_value(flag: &str) -> Option<(&str, &str)> {
    flag.split_once(['=', ' ']).filter(|(name, value)| {
        // Bazel reports `--noflag` as `--flag=0`.
        let is_plain = FLAGS_WITH_PLAIN_VALUES.contains(name) || ["0", "1", "false", "true"].contains(value);
        value.len() > MAX_FLAG_BYTES || !is_plain
    })
}
