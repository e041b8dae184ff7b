//! Fetches what a running action has printed from its worker. Nothing is sent or kept until someone asks.

use std::time::Duration;

use headroom_proto::v1;

use super::{ExecutionService, Session, command::DriverCommand, operations};
use crate::invocations::State;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

impl ExecutionService {
    /// Returns pieces of the standard output and standard error of the last run in `record`, from these `offsets` or else
    /// from their ends. Returns `None` unless that run goes on, and its worker answers.
    pub async fn read_live_logs(
        &self,
        record: &v1::ActionRecord,
        offsets: Option<[u64; 2]>,
    ) -> Option<[Vec<u8>; 2]> {
        let id = record.id.parse().ok().filter(|_| State::of(record) == State::Running)?;
        let (operation, offsets) =
            (operations::name(&record.instance.parse().ok()?, id), offsets.into_iter().flatten().collect());
        let answer =
            self.driver.call(|reply| DriverCommand::ReadLogs { operation, offsets, reply }).await.ok()??;
        let pieces = tokio::time::timeout(ANSWER_TIMEOUT, answer).await.ok()?.ok()?;
        let is_same_run =
            self.invocations().row(id)?.runs.last()?.started_at_ms == record.runs.last()?.started_at_ms;
        pieces.try_into().ok().filter(|_| is_same_run)
    }

    /// Passes on a worker's answer to a read of logs.
    pub async fn on_logs_read(&self, session: Session, answer: v1::LogsRead) {
        _ = self.driver.send(DriverCommand::LogsRead { session, answer }).await;
    }
}
