//! Small writes that arrive together are stored together: one append, and one change to the database.

use std::{collections::HashSet, sync::Arc};

use headroom_support::blocking;
use tokio::sync::{mpsc, oneshot};

use super::{Result, database::Key, index::Index};

/// It bounds the queue too.
const AT_ONCE: usize = 256;

struct Job {
    index: Arc<Index>,
    record: (Key, Vec<u8>),
    reply: oneshot::Sender<Result<()>>,
}

/// Its task ends with the last clone.
#[derive(Clone)]
pub struct Writer(mpsc::Sender<Job>);

impl Writer {
    pub fn start() -> Self {
        let (sender, mut queue) = mpsc::channel::<Job>(AT_ONCE);
        tokio::spawn(async move {
            let mut jobs = Vec::new();
            while queue.recv_many(&mut jobs, AT_ONCE).await > 0 {
                let Some(index) = jobs.first().map(|job| job.index.clone()) else { continue };
                let (records, replies): (Vec<_>, Vec<_>) =
                    jobs.drain(..).map(|job| (job.record, job.reply)).unzip();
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
        _ = self.0.send(Job { index, record: (key, data), reply }).await;
        outcome.await.map_err(std::io::Error::other)?
    }
}

impl Index {
    /// Stores records in packs, and gives each one's outcome.
    pub fn insert_each(&self, mut records: &[(Key, Vec<u8>)]) -> Vec<Result<()>> {
        let mut outcomes = Vec::with_capacity(records.len());
        while let Some((first, _)) = records.first() {
            // A group is of one instance, has no key twice, and is too small to evict much more than one would.
            let (mut seen, mut room) =
                (HashSet::new(), (self.bounds.largest(first.scope()) / 64).min(4 << 20));
            let fits = |(key, data): &&(Key, Vec<u8>)| {
                room = room.saturating_sub(data.len() as u64 + super::database::overhead(key.scope()));
                room > 0 && key.scope() == first.scope() && seen.insert(key.clone())
            };
            let group;
            (group, records) = records.split_at(records.iter().take_while(fits).count().max(1));
            match self.insert_packed(group) {
                Ok(()) => outcomes.extend(group.iter().map(|_| Ok(()))),
                Err(error) if group.len() == 1 => outcomes.push(Err(error)),
                Err(_) => outcomes.extend(group.chunks(1).map(|alone| self.insert_packed(alone))),
            }
        }
        outcomes
    }
}
