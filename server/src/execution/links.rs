//! The connections to workers, and the messages that wait to go out on them.

use std::collections::HashMap;

use headroom_proto::{
    limits,
    v1::{self, server_message::Kind},
};
use tokio::sync::mpsc;

use crate::scheduler::WorkerId;

/// A worker that falls this far behind in reading is cut off, and rejoins.
const OUTBOX: usize = 8 * limits::SLOTS as usize;

/// One connection of one worker. Once the worker has connected again, this one is not heard.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Session {
    pub worker: WorkerId,
    serial: u64,
}

#[derive(Default)]
pub struct Links {
    open: HashMap<WorkerId, (Session, mpsc::Sender<v1::ServerMessage>)>,
    last_session: u64,
    unsent: Vec<(Session, Kind)>,
}

impl Links {
    pub fn open(&mut self, worker: WorkerId) -> (Session, mpsc::Receiver<v1::ServerMessage>) {
        self.last_session += 1;
        let session = Session { worker, serial: self.last_session };
        let (outbox, messages) = mpsc::channel(OUTBOX);
        self.open.insert(worker, (session, outbox));
        (session, messages)
    }

    pub fn close(&mut self, worker: WorkerId) {
        self.open.remove(&worker);
    }

    pub fn is_current(&self, session: Session) -> bool {
        self.open.get(&session.worker).is_some_and(|(current, _)| *current == session)
    }

    /// It goes out at the next [`Self::flush`].
    pub fn post(&mut self, worker: WorkerId, kind: Kind) {
        self.unsent.extend(self.open.get(&worker).map(|(session, _)| (*session, kind)));
    }

    /// A message that cannot be sent closes its connection, and joining again sets the leases right.
    /// Returns the workers that were cut off so.
    pub fn flush(&mut self) -> Vec<WorkerId> {
        let mut cut_off = Vec::new();
        for (session, kind) in self.unsent.drain(..) {
            let link = self.open.get(&session.worker).filter(|(current, _)| *current == session);
            if link
                .is_some_and(|(_, outbox)| outbox.try_send(v1::ServerMessage { kind: Some(kind) }).is_err())
            {
                self.open.remove(&session.worker);
                cut_off.push(session.worker);
            }
        }
        cut_off
    }
}
