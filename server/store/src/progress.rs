//! Reports the progress of a job that goes through every entry: a clear, a verification, a backup or a migration.

use std::time::{Duration, Instant};

use headroom_proto::{invalid, v1};
use tokio::sync::mpsc;

use crate::error::Result;

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// The reports of a job. The last one holds the job's totals or its error. Dropping this receiver stops the job.
pub type ProgressReports = mpsc::Receiver<Result<v1::CacheProgress>>;

/// The counts of a running job.
pub struct Progress {
    totals: v1::CacheProgress,
    reports: mpsc::Sender<Result<v1::CacheProgress>>,
    reported_at: Instant,
}

/// The means to send the last report of a job.
pub struct FinalReport(mpsc::Sender<Result<v1::CacheProgress>>);

impl Progress {
    pub fn start() -> (Self, FinalReport, ProgressReports) {
        let (reports, receiver) = mpsc::channel(4);
        let final_report = FinalReport(reports.clone());
        (
            Self { totals: v1::CacheProgress::default(), reports, reported_at: Instant::now() },
            final_report,
            receiver,
        )
    }

    /// Counts one entry, and then does what [`Self::report`] does.
    pub fn count(&mut self, size: u64, is_dropped: bool) -> Result<()> {
        self.totals.entries += 1;
        self.totals.bytes += size;
        self.totals.dropped += u64::from(is_dropped);
        self.report()
    }

    /// Sends a report if one is due. Fails if nobody listens any more, so that the job stops.
    pub fn report(&mut self) -> Result<()> {
        if self.reported_at.elapsed() >= REPORT_INTERVAL {
            self.reported_at = Instant::now();
            _ = self.reports.try_send(Ok(self.totals));
        }
        if self.reports.is_closed() { Err(invalid!("it was cancelled").into()) } else { Ok(()) }
    }

    pub fn into_totals(self) -> v1::CacheProgress {
        self.totals
    }
}

impl FinalReport {
    pub async fn send(self, outcome: Result<v1::CacheProgress>) {
        _ = self.0.send(outcome).await;
    }
}
