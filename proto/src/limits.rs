//! Bounds that the server, workers and clients agree on.

use crate::ByteSize;

const MIB: usize = 1 << 20;

/// The payload that one batch call may carry, as advertised.
pub const BATCH_BYTES: usize = 3 * MIB;
/// The largest request, and the largest Action, Command or Directory.
pub const MESSAGE_BYTES: usize = 16 * MIB;
/// The entries of all the repeated fields of one message.
pub const MESSAGE_ENTRIES: usize = 250_000;
/// The largest message that gRPC's clients receive unless they are told otherwise.
pub const GRPC_DEFAULT_BYTES: usize = 4 * MIB;
/// The largest reply to a batch call. The rest of gRPC's default is left for envelopes.
pub const REPLY_BYTES: usize = GRPC_DEFAULT_BYTES - 64 * 1024;
/// The largest result of an action. It fits in one of [`MESSAGE_BYTES`] with its envelopes.
pub const RESULT_BYTES: usize = 15 * MIB;
/// The data in one ByteStream message that Headroom sends.
pub const CHUNK_BYTES: usize = 256 * 1024;
/// The largest blob or value, and the most that one action's outputs may take together.
pub const BLOB_BYTES: u64 = 64 << 30;
/// The largest Tree of an output directory.
pub const TREE_BYTES: usize = 64 * MIB;
/// How deep directories may nest.
pub const TREE_DEPTH: usize = 128;
/// How many files, directories and links a tree may expand to.
pub const TREE_ENTRIES: u64 = 1_000_000;
/// The longest path in a tree. It leaves room for a work directory within Linux's 4,096.
pub const PATH_BYTES: usize = 3072;
/// The longest file name that Linux takes.
pub const NAME_BYTES: usize = 255;
/// The most actions that one worker may run at once.
pub const SLOTS: u32 = 4096;
/// The GPUs, or the TPU chips, of one worker.
pub const DEVICES: u32 = 256;
/// The shared libraries that a worker reports, and the size of all that it says of its tools.
pub const LIBRARIES: usize = 8000;
pub const TOOLSET_BYTES: usize = 2 * MIB;

/// The memory up to which the scheduler admits actions to a worker, and above which the worker
/// evicts them. It is one line for both, or an evicted action would be admitted straight back.
/// Only an action that is alone may use the rest of the budget.
pub fn memory_line(budget: ByteSize) -> ByteSize {
    budget.percent(98)
}

/// What a worker keeps back from a limit on its memory: for itself, the kernel, and the page cache
/// that compilers run from. The server needs it to foresee what a Slurm job will offer.
pub fn memory_margin(limit: ByteSize) -> ByteSize {
    limit.percent(5).clamp(ByteSize::mib(256), ByteSize::gib(4)).min(limit.percent(25))
}
