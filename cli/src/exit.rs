//! Exit codes, by which a script can tell one kind of failure from another.

use std::process::ExitCode;

/// Anything else exits 1, and a mistake on the command line 2.
#[derive(Debug, Clone, Copy)]
pub enum Exit {
    Unreachable = 3,
    /// A token or a right is lacking.
    Denied = 4,
    NotFound = 5,
    /// A check ran, and found something wrong.
    CheckFailed = 6,
    /// `run` failed itself. Its other codes are the command's.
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
