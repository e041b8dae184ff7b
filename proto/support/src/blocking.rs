//! Runs work that blocks on a thread that is not one of the async runtime's.

use std::io;

/// Starts `work` at once on a thread that may block. The future fails only if `work` panics or the runtime is
/// stopping. The work goes on to its end even if the future is dropped.
pub fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = io::Result<T>> {
    let task = tokio::task::spawn_blocking(work);
    async { task.await.map_err(io::Error::other) }
}

/// Does the same as [`blocking`] for work that can fail, and returns either failure as an `E`.
pub fn try_blocking<T: Send + 'static, E: From<io::Error> + Send + 'static>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> impl Future<Output = Result<T, E>> {
    let task = blocking(work);
    async { task.await? }
}
