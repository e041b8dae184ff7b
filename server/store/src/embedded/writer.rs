//! Stores small writes that arrive together as a group: with one append, and one write to the database.

use std::sync::Arc;

use headroom_support::blocking;
use tokio::sync::{mpsc, oneshot};

use super::index::Index;
use crate::{error::Result, key::Key};

/// The most writes in a group, and in the queue.
const WRITE_BATCH_SIZE: usize = 256;

struct Request {
    index: Arc<Index>,
    record: (Key, Vec<u8>),
    reply: oneshot::Sender<Result<()>>,
}

/// A handle to the task that groups writes. The task ends when the last clone is dropped.
#[derive(Clone)]
pub struct Writer(mpsc::Sender<Request>);

impl Writer {
    pub fn start() -> Self {
        let (sender, mut queue) = mpsc::channel::<Request>(WRITE_BATCH_SIZE);
        tokio::spawn(async move {
            let mut requests = Vec::new();
            while queue.recv_many(&mut requests, WRITE_BATCH_SIZE).await > 0 {
                let Some(index) = requests.first().map(|request| request.index.clone()) else { continue };
                let (records, replies): (Vec<_>, Vec<_>) =
                    requests.drain(..).map(|request| (request.record, request.reply)).unzip();
                let outcomes = blocking(move || index.insert_each(&records)).await;
                replies
                    .into_iter()
                    .zip(outcomes.unwrap_or_default())
                    .for_each(|(reply, outcome)| _ = reply.send(outcome));
            }
        });
        Self(sender)
    }

    pub async fn write(&self, index: Arc<Index>, key: Key, data: Vec<u8>) -> Result<()> {
        let (reply, outcome) = oneshot::channel();
        _ = self.0.send(Request { index, record: (key, data), reply }).await;
        outcome.await.map_err(std::io::Error::other)?
    }
}
