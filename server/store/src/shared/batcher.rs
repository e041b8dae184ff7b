//! Gathers small requests that arrive together, so that PostgreSQL answers them with one statement.

use std::sync::Arc;

use tokio::sync::{Semaphore, mpsc, oneshot};

use crate::error::{Result, StoreError};

/// The most requests in a batch, and in the queue.
const MAX_BATCH_SIZE: usize = 128;
/// The most batches that are under way. A request waits only while there are this many, and so gathers company.
const BATCH_CONCURRENCY: usize = 3;

/// A handle to the task that makes the batches. The task ends when the handle is dropped.
pub struct Batcher<Request, Answer>(mpsc::Sender<(Request, oneshot::Sender<Result<Answer>>)>);

impl<Request: Send + 'static, Answer: Send + 'static> Batcher<Request, Answer> {
    /// Starts the task. `run` gives an answer to each request of a batch, in order. It starts after they have all been made.
    pub fn start<F>(run: impl Fn(Vec<Request>) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<Vec<Answer>>> + Send + 'static,
    {
        let (sender, mut queue) = mpsc::channel::<(Request, oneshot::Sender<_>)>(MAX_BATCH_SIZE);
        tokio::spawn(async move {
            let (permits, mut batch) = (Arc::new(Semaphore::new(BATCH_CONCURRENCY)), Vec::new());
            while let Ok(permit) = permits.clone().acquire_owned().await
                && queue.recv_many(&mut batch, MAX_BATCH_SIZE).await > 0
            {
                let (requests, replies): (Vec<_>, Vec<_>) = batch.drain(..).unzip();
                let answers = run(requests);
                tokio::spawn(async move {
                    let answers = answers.await;
                    drop(permit);
                    let mut answers = answers.map(Vec::into_iter);
                    for reply in replies {
                        _ = reply.send(match &mut answers {
                            Ok(answers) => answers.next().ok_or_else(no_answer),
                            Err(error) => Err(StoreError::Unavailable(error.to_string())),
                        });
                    }
                });
            }
        });
        Self(sender)
    }

    pub async fn ask(&self, request: Request) -> Result<Answer> {
        let (reply, answer) = oneshot::channel();
        _ = self.0.send((request, reply)).await;
        answer.await.map_err(|_| no_answer())?
    }
}

fn no_answer() -> StoreError {
    StoreError::Unavailable("the server is stopping. Try again".into())
}
