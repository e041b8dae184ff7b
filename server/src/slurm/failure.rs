//! Describes why a Slurm command or a job failed.

use headroom_support::text;

/// An error whose message is shown to the operator, and to the clients that wait for a worker.
#[derive(Debug, Clone)]
pub struct Failure {
    pub message: String,
    /// The failure will not go away by itself.
    pub is_permanent: bool,
}

impl Failure {
    pub fn permanent(message: String) -> Self {
        Self { message, is_permanent: true }
    }

    pub fn transient(message: String) -> Self {
        Self { message, is_permanent: false }
    }
}

/// Joins the last three lines of `output` into one line that is short enough for a gRPC trailer.
pub fn last_lines(output: &str) -> String {
    let lines: Vec<_> = output.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let last = lines[lines.len().saturating_sub(3)..].join(" / ");
    text::shortened(&text::one_line(&last), 900).into()
}
