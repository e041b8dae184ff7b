//! Defines the limits that the server, workers and clients agree on.

use crate::ByteSize;

const MIB: usize = 1 << 20;

/// The maximum payload of one batch call, as the server advertises it in its capabilities.
pub const MAX_BATCH_BYTES: usize = 3 * MIB;
/// The maximum size of a request, and of an Action, Command or Directory.
pub const MAX_MESSAGE_BYTES: usize = 16 * MIB;
/// The maximum number of entries in all the repeated fields of one message.
pub const MAX_MESSAGE_ENTRIES: usize = 250_000;
/// The maximum size of a message that a gRPC client receives, unless it is configured otherwise.
pub const GRPC_DEFAULT_BYTES: usize = 4 * MIB;
/// The maximum size of a reply to a batch call. The rest of gRPC's default limit is left for framing.
pub const MAX_REPLY_BYTES: usize = GRPC_DEFAULT_BYTES - 64 * 1024;
/// The maximum size of an action's result. With the messages that wrap it, the result fits in [`MAX_MESSAGE_BYTES`].
pub const MAX_RESULT_BYTES: usize = 15 * MIB;
/// The amount of data that Headroom sends in one ByteStream message.
pub const PIECE_BYTES: usize = 256 * 1024;
/// The maximum size of a blob or value, and of one action's outputs together.
pub const MAX_BLOB_BYTES: u64 = 64 << 30;
/// The maximum size of the Tree message of an output directory.
pub const MAX_TREE_BYTES: usize = 64 * MIB;
/// The maximum depth to which directories may nest.
pub const MAX_TREE_DEPTH: usize = 128;
/// The maximum number of files, directories and symlinks that a tree may expand to.
pub const MAX_TREE_ENTRIES: u64 = 1_000_000;
/// The maximum length of a path in a tree. It leaves room for a work directory within Linux's 4,096 bytes.
pub const MAX_TREE_PATH_BYTES: usize = 3072;
/// The maximum length of a file name, as on Linux.
pub const MAX_NAME_BYTES: usize = 255;
/// The maximum number of actions that one worker may run at once.
pub const MAX_SLOTS: u32 = 4096;
/// The maximum number of GPUs, or of TPU chips, on one worker.
pub const MAX_DEVICES: u32 = 256;
/// The maximum number of shared libraries that a worker reports.
pub const MAX_LIBRARIES: usize = 8000;
/// The size from which a file or a directory counts in choosing the worker for an action.
pub const MIN_LARGE_INPUT_BYTES: u64 = 4 << 20;
/// The most large inputs that the scheduler remembers a worker to have.
pub const MAX_CACHED_INPUTS: usize = 256;
/// The maximum size of a worker's Toolset message.
pub const MAX_TOOLSET_BYTES: usize = 2 * MIB;

/// Returns the memory up to which the scheduler admits actions to a worker, and above which the worker evicts them.
/// Only an action that runs alone may use the rest of the budget.
///
/// Admission and eviction share one threshold, because otherwise an evicted action would be admitted straight back.
pub fn memory_threshold(budget: ByteSize) -> ByteSize {
    budget.percent(98)
}

/// Returns how much of its memory `limit` a worker keeps back for itself, the kernel, and the page cache that
/// compilers run from. The server uses it to predict the capacity of a Slurm job.
pub fn memory_margin(limit: ByteSize) -> ByteSize {
    limit.percent(5).clamp(ByteSize::mib(256), ByteSize::gib(4)).min(limit.percent(25))
}

/// Returns the most runs that a worker with `slots` may have. Parked runs hold no slot, and make up the difference.
pub fn max_runs(slots: u32) -> u32 {
    slots.saturating_mul(2)
}
