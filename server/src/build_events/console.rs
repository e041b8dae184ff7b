//! Picks Bazel's errors out of all that it prints.

use std::sync::LazyLock;

use regex::Regex;

use crate::invocations::plain_text;

const MAX_ERROR_BYTES: usize = 32 << 10;
/// A longer line is left out whole, since the part of a secret that a cut would leave could not be recognised.
const MAX_LINE_BYTES: usize = 8 << 10;

/// A line that starts like this is Bazel's next message or its progress, and so ends an error. A failed tool's own lines may
/// start with `INFO:`, `WARNING:` or `FAIL:`, so those words alone end nothing.
static OTHER_MESSAGE: LazyLock<Result<Regex, regex::Error>> = LazyLock::new(|| {
    Regex::new(concat!(
        r"^(INFO: (From |Elapsed |Found |Analyzed |Build |Reading |Options |Streaming |Repository |\d+ process)",
        r"|(FAIL|PASS|FLAKY|TIMEOUT): +(//|@)|DEBUG: /|(SUBCOMMAND|Loading|Analyzing):|FAILED:( Build|$)",
        r"|Target (//|@)|Computing main|Executed \d|\[[\d,]+ / |(//|@)\S+ +(\(cached\) )?[A-Z]{2})",
    ))
});

/// The errors of one build, each with the lines that follow it.
#[derive(Default)]
pub struct Console {
    errors: String,
    /// The start of a line whose end has yet to come.
    unfinished_line: String,
    is_line_too_long: bool,
    is_in_error: bool,
}

impl Console {
    pub fn errors(&self) -> &str {
        &self.errors
    }

    /// Takes in the next piece of Bazel's standard error.
    pub fn add(&mut self, output: &str) {
        for piece in output.split_inclusive('\n') {
            self.is_line_too_long |= self.unfinished_line.len() + piece.len() > MAX_LINE_BYTES;
            if !self.is_line_too_long {
                self.unfinished_line.push_str(piece);
            }
            if piece.ends_with('\n') {
                let line = std::mem::take(&mut self.unfinished_line);
                let is_too_long = std::mem::take(&mut self.is_line_too_long);
                self.add_line(if is_too_long { "(a long line is left out)" } else { line.trim_end() });
            }
        }
    }

    fn add_line(&mut self, line: &str) {
        if self.errors.len() >= MAX_ERROR_BYTES {
            return;
        }
        // On a terminal, Bazel returns to the start of the line to erase its progress.
        let line = plain_text(line.rsplit('\r').next().unwrap_or_default().as_bytes());
        // --show_timestamps puts the time in parentheses first.
        let timed = line.split_once(") ").filter(|(time, _)| time.len() == 9 && time.starts_with('('));
        let line = timed.map_or(line.as_str(), |(_, rest)| rest);
        let is_other = OTHER_MESSAGE.as_ref().is_ok_and(|other| other.is_match(line));
        self.is_in_error = line.starts_with("ERROR:") || self.is_in_error && !is_other;
        // --verbose_failures lists the action's variables, one to a line.
        let is_variable = line.starts_with("    ")
            && line.split_whitespace().next().is_some_and(|word| word.contains('='))
            && line.ends_with('\\');
        if self.is_in_error && !is_variable && !line.starts_with("Use --") {
            self.errors.extend([line, "\n"]);
            if self.errors.len() >= MAX_ERROR_BYTES {
                self.errors.push_str("(the rest is left out)\n");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_are_kept_however_the_output_is_cut() {
        let output = "INFO: Reading rc options:\n  --remote_header=a=b\n[1 / 3] Compiling\r\n\r\x1b[1A\x1b[K\x1b[31mERROR: \x1b[0ma.cc failed\r\n  \
                      exec env - \\\n    KEY=x \\\n  gcc\na.cc:1: error: no\n[2 / 3] Waiting\n    Compiling b.cc\n(09:30:00) ERROR: Build failed\n";
        for size in 1..20 {
            let mut console = Console::default();
            output.as_bytes().chunks(size).for_each(|piece| console.add(str::from_utf8(piece).unwrap()));
            assert_eq!(
                console.errors(),
                "ERROR: a.cc failed\n  exec env - \\\n  gcc\na.cc:1: error: no\nERROR: Build failed\n"
            );
        }
    }

    #[test]
    fn endless_output_takes_bounded_memory() {
        let mut console = Console::default();
        for piece in ["ERROR: x\n", "y"] {
            (0..20).for_each(|_| console.add(&piece.repeat(5000)));
        }
        assert!(console.errors.len() + console.unfinished_line.len() <= MAX_ERROR_BYTES + 2 * MAX_LINE_BYTES);
    }
}
