//! Prepares what a command printed for display.

use headroom_support::text;

/// Returns `output` as text, without colours or other terminal escapes. An escape that never ends removes only the rest
/// of its own line.
pub fn plain_text(output: &[u8]) -> String {
    let output = String::from_utf8_lossy(output);
    let lines: Vec<_> = output
        .split('\n')
        .map(|line| anstream::adapter::strip_str(line.trim_end_matches('\r')).to_string())
        .collect();
    text::lines(&lines.join("\n")).into_owned()
}
