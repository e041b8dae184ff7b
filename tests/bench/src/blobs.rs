//! Measures a store with millions of blobs: its start after `kill -9`, its memory and its look-ups.

use std::{
    io::{BufRead, BufReader},
    path::PathBuf,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use headroom_proto::ByteSize;
use rand::RngExt;

use crate::{
    endpoint::{Blob, Endpoint, blob, random},
    host::Process,
    median,
    transfers::{self, LOOKUP_BATCH_SIZE},
};

const WRITE_BATCH_SIZE: u64 = 5000;

#[derive(clap::Args)]
pub struct Blobs {
    /// The program
    headroom: PathBuf,
    /// A new directory for its data
    data_dir: PathBuf,
    /// The numbers of blobs at which to measure
    #[arg(long, value_delimiter = ',', default_value = "1000000,10000000")]
    counts: Vec<u64>,
}

/// A server process, which is killed when this is dropped.
struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn numbered(number: u64) -> Blob {
    blob(number.to_le_bytes().repeat(12))
}

impl Blobs {
    pub async fn run(self) -> Result<()> {
        ensure!([&[1000], &*self.counts].concat().is_sorted(), "--counts must rise, from 1000 or more");
        println!("| Blobs | Start after kill -9 | Look-ups | Peak memory |\n|---|---|---|---|");
        let (mut server, mut endpoint, _) = self.start().await?;
        let mut stored = 0;
        for &count in &self.counts {
            let write = |connection, first: u64| async move {
                let cas = headroom_client::cas::Cas::new(
                    connection,
                    headroom_proto::Instance::default(),
                    crate::endpoint::FUNCTION,
                );
                Ok(cas.write((first..count.min(first + WRITE_BATCH_SIZE)).map(numbered).collect()).await?)
            };
            endpoint.time((stored..count).step_by(WRITE_BATCH_SIZE.try_into()?), 2, write).await?;
            stored = count;
            let (mut peak, mut slowest) = (Process(server.0.id()).peak(), Duration::ZERO);
            for _ in 0..3 {
                drop(server);
                let took;
                (server, endpoint, took) = self.start().await?;
                slowest = slowest.max(took);
                peak = peak.max(Process(server.0.id()).peak());
            }
            let (mut rates, mut random) = (Vec::new(), random());
            for _ in 0..5 {
                let present = || {
                    (0..LOOKUP_BATCH_SIZE / 2).map(|_| numbered(random.random_range(0..count)).0).collect()
                };
                let sample = transfers::look_up(&endpoint, 100, present).await?;
                rates.push((sample.count * LOOKUP_BATCH_SIZE) as f64 / sample.took.as_secs_f64());
                peak = peak.max(sample.cost.map_or(ByteSize::ZERO, |(_, peak)| peak));
            }
            println!("| {count} | {} ms | {:.0} digests/s | {peak} |", slowest.as_millis(), median(rates));
        }
        Ok(())
    }

    /// Starts the server, and also returns how long it took to answer its first look-up.
    async fn start(&self) -> Result<(Server, Endpoint, Duration)> {
        let mut command = Command::new(&self.headroom);
        command.args(["server", "--listen=127.0.0.1:0", "--max-size=20G", "--data-dir"]).arg(&self.data_dir);
        let began = Instant::now();
        let (mut server, mut line) = (Server(command.stdout(Stdio::piped()).spawn()?), String::new());
        BufReader::new(server.0.stdout.take().context("it has no output")?).read_line(&mut line)?;
        let url = line.split_whitespace().last().context("the server did not start")?;
        let endpoint = Endpoint::connect(url, Duration::MAX).await?;
        endpoint.cas().find_missing(&[numbered(0).0]).await?;
        Ok((server, endpoint, began.elapsed()))
    }
}
