//! The connections to workers, and the messages that wait to go out on them.

use std::collections::HashMap;

use headroom_proto::{
    limits,
    v1::{self, server_message::Kind},
};
use headroom_scheduler::WorkerId;
use tokio::sync::{mpsc, oneshot};

/// A worker that falls this far behind in reading is cut off, and rejoins.
const OUTBOX: usize = 8 * limits::SLOTS as usize;

/// One connection of one worker. Once the worker has connected again, this one is not heard.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Session {
    pub worker: WorkerId,
    serial: u64,
}

struct Link {
    session: Session,
    outbox: mpsc::Sender<v1::ServerMessage>,
    /// Those who wait for the answer to a check, by its id. They learn of a broken connection when this is dropped.
    checks: HashMap<u64, oneshot::Sender<bool>>,
}

#[derive(Default)]
pub struct Links {
    open: HashMap<WorkerId, Link>,
    last_session: u64,
    unsent: Vec<(Session, Kind)>,
}

impl Links {
    pub fn open(&mut self, worker: WorkerId) -> (Session, mpsc::Receiver<v1::ServerMessage>) {
        self.last_session += 1;
        let session = Session { worker, serial: self.last_session };
        let (outbox, messages) = mpsc::channel(OUTBOX);
        self.open.insert(worker, Link { session, outbox, checks: HashMap::new() });
        (session, messages)
    }

    pub fn close(&mut self, worker: WorkerId) {
        self.open.remove(&worker);
    }

    pub fn is_current(&self, session: Session) -> bool {
        self.open.get(&session.worker).is_some_and(|link| link.session == session)
    }

    /// It goes out at the next [`Self::flush`].
    pub fn post(&mut self, worker: WorkerId, kind: Kind) {
        self.unsent.extend(self.open.get(&worker).map(|link| (link.session, kind)));
    }

    /// Asks a worker whether `host_files` are unchanged.
    pub fn check(&mut self, worker: WorkerId, host_files: Option<v1::HostFiles>) -> oneshot::Receiver<bool> {
        // A worker may answer a check from before the server restarted, so ids are not counted.
        let ((id, _), (waiter, answer)) = (uuid::Uuid::new_v4().as_u64_pair(), oneshot::channel());
        if let Some(Link { checks, .. }) = self.open.get_mut(&worker) {
            checks.retain(|_, waiter| !waiter.is_closed());
            checks.insert(id, waiter);
        }
        self.post(worker, Kind::Check(v1::Check { id, host_files }));
        answer
    }

    pub fn answer(&mut self, session: Session, answer: &v1::Checked) {
        if let Some(waiter) =
            self.open.get_mut(&session.worker).and_then(|link| link.checks.remove(&answer.id))
        {
            _ = waiter.send(answer.is_unchanged);
        }
    }

    /// A message that cannot be sent closes its connection, and joining again sets the leases right.
    /// Returns the workers that were cut off so.
    pub fn flush(&mut self) -> Vec<WorkerId> {
        let mut cut_off = Vec::new();
        for (session, kind) in self.unsent.drain(..) {
            let link = self.open.get(&session.worker).filter(|link| link.session == session);
            if link.is_some_and(|link| link.outbox.try_send(v1::ServerMessage { kind: Some(kind) }).is_err())
            {
                self.open.remove(&session.worker);
                cut_off.push(session.worker);
            }
        }
        cut_off
    }
}
