//! Keeps the connections to workers, and the messages that wait to go out on them.

use std::collections::HashMap;

use headroom_proto::{
    limits,
    v1::{self, server_message::Kind},
};
use headroom_scheduler::{LeaseId, WorkerId};
use tokio::sync::{mpsc, oneshot};

/// A worker that falls this many messages behind in reading is disconnected, and joins again.
const MAX_OUTBOX_MESSAGES: usize = 8 * limits::MAX_SLOTS as usize;
/// This many reads of logs may wait for one worker, so that watchers cannot crowd its leases out.
const MAX_LOG_READS: usize = 16;

/// Identifies one connection of one worker. Once the worker has connected again, this session's events are ignored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Session {
    pub worker: WorkerId,
    serial: u64,
}

struct Connection {
    session: Session,
    outbox: mpsc::Sender<v1::ServerMessage>,
    /// Each check of host files waits here under its id. Dropping the sender tells it that the connection broke.
    checks: HashMap<u64, oneshot::Sender<bool>>,
    /// Each read of logs waits here in the same way.
    log_reads: HashMap<u64, oneshot::Sender<Vec<Vec<u8>>>>,
}

/// The latest connection of each worker.
#[derive(Default)]
pub struct WorkerConnections {
    open: HashMap<WorkerId, Connection>,
    last_session: u64,
    unsent: Vec<(Session, Kind)>,
}

impl WorkerConnections {
    pub fn open(&mut self, worker: WorkerId) -> (Session, mpsc::Receiver<v1::ServerMessage>) {
        self.last_session += 1;
        let session = Session { worker, serial: self.last_session };
        let (outbox, messages) = mpsc::channel(MAX_OUTBOX_MESSAGES);
        self.open.insert(
            worker,
            Connection { session, outbox, checks: HashMap::new(), log_reads: HashMap::new() },
        );
        (session, messages)
    }

    pub fn close(&mut self, worker: WorkerId) {
        self.open.remove(&worker);
    }

    pub fn is_current(&self, session: Session) -> bool {
        self.open.get(&session.worker).is_some_and(|connection| connection.session == session)
    }

    /// Queues a message for `worker`. The next [`Self::flush`] sends it.
    pub fn queue(&mut self, worker: WorkerId, kind: Kind) {
        self.unsent.extend(self.open.get(&worker).map(|connection| (connection.session, kind)));
    }

    /// Asks a worker whether `host_files` are unchanged.
    pub fn check_host_files(
        &mut self,
        worker: WorkerId,
        host_files: Option<v1::HostFiles>,
    ) -> oneshot::Receiver<bool> {
        // A worker may answer a check from before the server restarted, so ids are random.
        let ((id, _), (waiter, answer)) = (uuid::Uuid::new_v4().as_u64_pair(), oneshot::channel());
        if let Some(Connection { checks, .. }) = self.open.get_mut(&worker) {
            checks.retain(|_, waiter| !waiter.is_closed());
            checks.insert(id, waiter);
        }
        self.queue(worker, Kind::Check(v1::Check { id, host_files }));
        answer
    }

    pub fn on_host_files_checked(&mut self, session: Session, answer: &v1::Checked) {
        if let Some(waiter) =
            self.open.get_mut(&session.worker).and_then(|connection| connection.checks.remove(&answer.id))
        {
            _ = waiter.send(answer.is_unchanged);
        }
    }

    /// Asks a worker for pieces of the logs of `lease`. Returns `None` if it is not connected, or is being asked too much.
    pub fn read_logs(
        &mut self,
        worker: WorkerId,
        lease: LeaseId,
        offsets: Vec<u64>,
    ) -> Option<oneshot::Receiver<Vec<Vec<u8>>>> {
        let ((id, _), (waiter, answer)) = (uuid::Uuid::new_v4().as_u64_pair(), oneshot::channel());
        let reads = &mut self.open.get_mut(&worker)?.log_reads;
        reads.retain(|_, waiter| !waiter.is_closed());
        (reads.len() < MAX_LOG_READS).then(|| reads.insert(id, waiter))?;
        self.queue(worker, Kind::ReadLogs(v1::ReadLogs { id, lease: Some(lease.into()), offsets }));
        Some(answer)
    }

    pub fn on_logs_read(&mut self, session: Session, answer: v1::LogsRead) {
        if let Some(waiter) =
            self.open.get_mut(&session.worker).and_then(|connection| connection.log_reads.remove(&answer.id))
        {
            _ = waiter.send(answer.pieces);
        }
    }

    /// Sends the queued messages. If a message cannot be sent, this closes the connection, and the worker's leases are
    /// reconciled when it joins again. Returns the workers that were disconnected.
    pub fn flush(&mut self) -> Vec<WorkerId> {
        let mut disconnected = Vec::new();
        for (session, kind) in self.unsent.drain(..) {
            let connection =
                self.open.get(&session.worker).filter(|connection| connection.session == session);
            if connection.is_some_and(|connection| {
                connection.outbox.try_send(v1::ServerMessage { kind: Some(kind) }).is_err()
            }) {
                self.open.remove(&session.worker);
                disconnected.push(session.worker);
            }
        }
        disconnected
    }
}
