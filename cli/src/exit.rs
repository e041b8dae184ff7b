//! Defines the exit codes, by which a script can tell one kind of failure from another.

use std::process::ExitCode;

/// A kind of failure that has its own exit code. A usage error exits with 2, and any other failure with 1.
#[derive(Debug, Clone, Copy)]
pub enum Exit {
    /// The server cannot be reached.
    Unreachable = 3,
    /// The caller has no valid token, or lacks a role.
    Denied = 4,
    /// The action, pool or result does not exist.
    NotFound = 5,
    /// A check ran, and found something wrong.
    CheckFailed = 6,
    /// `headroom run` itself failed. Its other exit codes are those of the remote command.
    CouldNotRun = 125,
}

pub const HELP: &str = "\
Exit codes:
  0  Success          3  The server cannot be reached    6    A check found something wrong
  1  Any other error  4  A token or a role is lacking    125  `run` could not run its command
  2  Wrong usage      5  No such action, pool or result";

#[derive(Debug, thiserror::Error)]
#[error("{1}")]
struct Failure(Exit, String);

impl Exit {
    /// Returns an error with `message` that makes the program exit with this code.
    pub fn error(self, message: String) -> anyhow::Error {
        Failure(self, message).into()
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        (exit as u8).into()
    }
}

pub fn code_of(error: &anyhow::Error) -> ExitCode {
    error.downcast_ref().map_or(ExitCode::FAILURE, |Failure(exit, _)| (*exit).into())
}
