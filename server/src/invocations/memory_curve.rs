//! Records a run's memory over time, in a bounded number of points that never hide a peak.

use headroom_proto::{ByteSize, v1};

pub const MAX_POINTS: usize = 64;
/// Workers report twice a second, so a longer time than this between two samples is a gap.
pub const MAX_SAMPLE_INTERVAL_MS: u64 = 2500;
const MAX_GAPS: usize = 8;

/// Appends a sample that was taken `at_ms` after the run's start.
pub fn add(run: &mut v1::RunRecord, at_ms: u64, usage: ByteSize) {
    let (times, sizes) = (&mut run.curve_ms, &mut run.curve_kib);
    if let Some(&last) = times.last().filter(|last| at_ms > **last + MAX_SAMPLE_INTERVAL_MS)
        && run.gap_ms.len() < 2 * MAX_GAPS
    {
        run.gap_ms.extend([last, at_ms]);
    }
    times.push(at_ms.max(times.last().copied().unwrap_or(0)));
    sizes.push(usage.0 >> 10);
    if times.len() > MAX_POINTS {
        // The point whose neighbours are closest is merged into the next, which keeps the rest evenly spread.
        let gap = |index: &usize| times[index + 1] - index.checked_sub(1).map_or(0, |before| times[before]);
        let index = (0..MAX_POINTS).min_by_key(gap).unwrap_or(0);
        times.remove(index);
        let size = sizes.remove(index);
        sizes[index] = sizes[index].max(size);
    }
}
