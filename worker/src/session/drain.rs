//! Tracks whether a worker is draining, and its deadline. A draining worker finishes its actions and takes no more.

use std::time::Duration;

use tokio::{sync::watch, time::Instant};

#[derive(Clone, Copy, Default)]
struct State {
    has_begun: bool,
    deadline: Option<Instant>,
    by_signal: bool,
}

/// A handle to a worker's drain state. Clones share the state.
#[derive(Clone, Default)]
pub struct Drain(watch::Sender<State>);

impl Drain {
    /// Begins the drain, with a deadline if there is a `timeout`. A later call can bring the deadline forward, but not
    /// put it off.
    pub fn begin(&self, timeout: Option<Duration>, by_signal: bool) {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        self.0.send_modify(|state| {
            state.has_begun = true;
            state.by_signal |= by_signal;
            state.deadline = state.deadline.into_iter().chain(deadline).min();
        });
    }

    pub fn has_begun(&self) -> bool {
        self.0.borrow().has_begun
    }

    pub fn is_by_signal(&self) -> bool {
        self.0.borrow().by_signal
    }

    /// Waits until the drain has begun.
    pub async fn begun(&self) {
        _ = self.0.subscribe().wait_for(|state| state.has_begun).await;
    }

    /// Waits until the deadline has passed.
    pub async fn deadline_passed(&self) {
        let mut changes = self.0.subscribe();
        loop {
            let deadline = changes.borrow_and_update().deadline;
            match deadline {
                Some(deadline) if tokio::time::timeout_at(deadline, changes.changed()).await.is_err() => {
                    return;
                }
                Some(_) => {}
                None => _ = changes.changed().await,
            }
        }
    }
}
