//! Tells a trace how many of its calls were interrupted because the worker froze the action.
//!
//! Such a call starts again and the action notices nothing, but to the trace it looks like a call that a signal has
//! broken. The worker and the helper are separate processes, so the count passes through a file in the slot.

use std::{fs, io, path::PathBuf};

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ExcusedInterruptions(pub PathBuf);

impl ExcusedInterruptions {
    /// Stores the count for the whole run so far. `None` says that the action is being frozen, so that the count is
    /// not known yet. This blocks.
    pub fn write(&self, count: Option<u64>) -> io::Result<()> {
        fs::write(&self.0, count.map(|count| count.to_string()).unwrap_or_default())
    }

    /// Returns what was last written, or zero if nothing was.
    pub(super) fn read(&self) -> Option<u64> {
        fs::read_to_string(&self.0).map_or(Some(0), |text| text.parse().ok())
    }
}
