//! Times the same workloads on each server, in alternating runs.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use headroom_proto::ByteSize;

use crate::{
    actions::{self, Headers},
    endpoint::{Endpoint, Sample},
    median, transfers,
};

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

#[derive(clap::Args)]
pub struct Speed {
    /// The servers, as URL or NAME=URL. Each ratio says how many times faster the first is
    #[arg(required = true)]
    servers: Vec<String>,
    /// How many times each workload runs on each server
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    /// Only the workloads whose names hold this text. It may be repeated
    #[arg(long)]
    only: Vec<String>,
}

#[derive(Clone, Copy)]
enum Work {
    Writes { count: usize, size: usize, chunk_size: usize, concurrency: usize },
    Reads { count: usize, size: usize, rounds: usize, concurrency: usize },
    FindMissing,
    ResultHits,
    EmptyCalls,
    Actions { headers: Headers, warm_up: usize, count: usize, concurrency: usize },
}

const WORKLOADS: [(&str, Work); 15] = [
    (
        "writes of 8 KiB, 64 at once",
        Work::Writes { count: 20_000, size: 8 * KIB, chunk_size: MIB, concurrency: 64 },
    ),
    ("reads of 8 KiB, 64 at once", Work::Reads { count: 5000, size: 8 * KIB, rounds: 10, concurrency: 64 }),
    ("FindMissingBlobs of 1,000, half present", Work::FindMissing),
    ("cache hits, 64 at once", Work::ResultHits),
    ("GetCapabilities, 64 at once", Work::EmptyCalls),
    (
        "tiny actions, 16 at once",
        Work::Actions { headers: Headers::None, warm_up: 4, count: 1500, concurrency: 16 },
    ),
    (
        "tiny actions, one at a time",
        Work::Actions { headers: Headers::None, warm_up: 4, count: 400, concurrency: 1 },
    ),
    (
        "actions with 5,000 shared inputs",
        Work::Actions { headers: Headers::All, warm_up: 8, count: 500, concurrency: 16 },
    ),
    (
        "such actions, one at a time",
        Work::Actions { headers: Headers::All, warm_up: 2, count: 200, concurrency: 1 },
    ),
    (
        "the first action with those inputs",
        Work::Actions { headers: Headers::All, warm_up: 0, count: 1, concurrency: 1 },
    ),
    (
        "actions with overlapping inputs",
        Work::Actions { headers: Headers::Overlapping, warm_up: 8, count: 300, concurrency: 16 },
    ),
    (
        "actions with scattered inputs",
        Work::Actions { headers: Headers::Scattered, warm_up: 8, count: 150, concurrency: 16 },
    ),
    ("writes of 128 MiB", Work::Writes { count: 3, size: 128 * MIB, chunk_size: MIB, concurrency: 1 }),
    (
        "writes of 128 MiB, in Bazel's 16 KiB",
        Work::Writes { count: 2, size: 128 * MIB, chunk_size: 16 * KIB, concurrency: 1 },
    ),
    ("reads of 128 MiB", Work::Reads { count: 1, size: 128 * MIB, rounds: 8, concurrency: 1 }),
];

impl Work {
    async fn run(self, server: &Endpoint) -> Result<Sample> {
        match self {
            Self::Writes { count, size, chunk_size, concurrency } => {
                transfers::writes(server, count, size, chunk_size, concurrency).await
            }
            Self::Reads { count, size, rounds, concurrency } => {
                transfers::reads(server, count, size, rounds, concurrency).await
            }
            Self::FindMissing => transfers::find_missing(server).await,
            Self::ResultHits => transfers::result_hits(server).await,
            Self::EmptyCalls => transfers::empty_calls(server).await,
            Self::Actions { headers, warm_up, count, concurrency } => {
                actions::run(server, headers, warm_up, count, concurrency).await
            }
        }
    }

    fn show(self, per_second: f64) -> String {
        match self {
            Self::Writes { size, .. } | Self::Reads { size, .. } if size > MIB => {
                format!("{:.0} MiB/s", per_second * (size / MIB) as f64)
            }
            Self::FindMissing => {
                format!("{:.2} M digests/s", per_second * transfers::LOOKUP_BATCH_SIZE as f64 / 1e6)
            }
            Self::Actions { concurrency: 1, .. } => format!("{:.1} ms", 1000.0 / per_second),
            _ => format!("{per_second:.*}/s", usize::from(per_second < 100.0)),
        }
    }
}

impl Speed {
    pub async fn run(self) -> Result<()> {
        let mut servers = Vec::new();
        for text in &self.servers {
            servers.push(Endpoint::connect(text, Duration::from_secs(2)).await?);
        }
        let is_wanted = |name: &str| {
            self.only.is_empty()
                || self.only.iter().any(|part| name.to_lowercase().contains(&part.to_lowercase()))
        };
        ensure!(
            WORKLOADS.iter().any(|(name, _)| is_wanted(name)),
            "--only matches none of {:?}",
            WORKLOADS.map(|(name, _)| name)
        );
        let mut table = comfy_table::Table::new();
        table.load_style(comfy_table::presets::ASCII_MARKDOWN);
        table.set_header(["Workload", "Server", "Median", "Range", "Ratio", "CPU each", "Peak memory"]);
        for (name, work) in WORKLOADS.into_iter().filter(|(name, _)| is_wanted(name)) {
            let mut samples: Vec<_> = servers.iter().map(|_| Vec::new()).collect();
            for _ in 0..self.runs {
                for (server, samples) in servers.iter().zip(&mut samples) {
                    samples
                        .push(work.run(server).await.with_context(|| format!("{name}, on {}", server.name))?);
                }
            }
            let mut first = None;
            for (server, samples) in servers.iter().zip(samples) {
                let rates = || samples.iter().map(|sample| sample.count as f64 / sample.took.as_secs_f64());
                let (rate, min, max) =
                    (median(rates()), rates().fold(f64::MAX, f64::min), rates().fold(0.0, f64::max));
                let cpu =
                    median(samples.iter().filter_map(|sample| {
                        Some(sample.cost?.0.as_secs_f64() * 1000.0 / sample.count as f64)
                    }));
                let peak: Option<ByteSize> = samples.iter().filter_map(|sample| Some(sample.cost?.1)).max();
                let row = [
                    if first.is_none() { name.into() } else { String::new() },
                    server.name.clone(),
                    work.show(rate),
                    format!("{:+.0}% {:+.0}%", 100.0 * (min / rate - 1.0), 100.0 * (max / rate - 1.0)),
                    first.map(|first: f64| format!("{:.2}", first / rate)).unwrap_or_default(),
                    peak.map(|_| format!("{cpu:.*} ms", if cpu < 1.0 { 3 } else { 1 })).unwrap_or_default(),
                    peak.map(|peak| peak.to_string()).unwrap_or_default(),
                ];
                // Each result is printed at once, so that a run that is cut short still shows something.
                eprintln!("{name}, on {}: {}", server.name, row[2]);
                table.add_row(row);
                first.get_or_insert(rate);
            }
        }
        println!("{table}");
        Ok(())
    }
}
