//! Collects what `/metrics` gives to Prometheus.
//!
//! The pool is the only label whose value a user can choose, and a farm has at most 256 pools.

use std::time::Duration;

use headroom_proto::v1;
use headroom_scheduler::{WaitCause, WaitTimes};
use prometheus::{
    CounterVec, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry, Result, TextEncoder,
    core::Collector,
    exponential_buckets,
    proto::{self, MetricFamily, MetricType},
};
use strum::VariantArray;

use crate::invocations::{Outcome, State};

const WORKER_STATES: [&str; 5] = ["ready", "draining", "disconnected", "silent", "quarantined"];

/// The server's counters and histograms.
pub struct Metrics {
    registry: Registry,
    hits: IntCounter,
    misses: IntCounter,
    requests: IntCounterVec,
    actions: IntCounterVec,
    runs: IntCounterVec,
    run_time: CounterVec,
    parks: IntCounterVec,
    parked_time: CounterVec,
    waits: CounterVec,
    queue_time: HistogramVec,
    durations: HistogramVec,
    peaks: HistogramVec,
}

impl Metrics {
    pub fn new() -> Result<Self> {
        fn add<T: Collector + Clone + 'static>(registry: &Registry, metric: Result<T>) -> Result<T> {
            let metric = metric?;
            registry.register(Box::new(metric.clone())).map(|()| metric)
        }
        let registry = Registry::new_custom(Some("headroom".into()), None)?;
        let counter = |name, help, labels| add(&registry, IntCounterVec::new(Opts::new(name, help), labels));
        let seconds = |name, help, labels| add(&registry, CounterVec::new(Opts::new(name, help), labels));
        let histogram = |name, help, first, factor, count| {
            let options = HistogramOpts::new(name, help).buckets(exponential_buckets(first, factor, count)?);
            add(&registry, HistogramVec::new(options, &["pool"]))
        };
        let lookups = counter("cache_lookups_total", "Look-ups in the action cache.", &["result"])?;
        Ok(Self {
            hits: lookups.with_label_values(&["hit"]),
            misses: lookups.with_label_values(&["miss"]),
            requests: counter(
                "requests_total",
                "Requests, by the code that their answers began with.",
                &["service", "code"],
            )?,
            actions: counter("actions_total", "Actions that have ended.", &["pool", "state"])?,
            runs: counter(
                "runs_total",
                "Runs that have ended. An action may take several.",
                &["pool", "outcome"],
            )?,
            run_time: seconds("run_seconds_total", "How long those runs lasted.", &["pool", "outcome"])?,
            parks: counter("parks_total", "Times that a run was parked to make room.", &["pool"])?,
            parked_time: seconds(
                "parked_seconds_total",
                "How long runs were parked. It counts when they resume.",
                &["pool"],
            )?,
            waits: seconds(
                "wait_seconds_total",
                "How long actions waited, by what for. It counts when a wait ends.",
                &["pool", "cause"],
            )?,
            queue_time: histogram(
                "queue_duration_seconds",
                "How long a run waited to start.",
                0.0625,
                4.0,
                9,
            )?,
            durations: histogram(
                "finished_run_duration_seconds",
                "How long a run took to finish.",
                0.0625,
                4.0,
                10,
            )?,
            peaks: histogram(
                "finished_run_peak_bytes",
                "The most memory that a finished run used.",
                33_554_432.0,
                2.0,
                12,
            )?,
            registry,
        })
    }

    pub fn count_lookups(&self, hits: u64, misses: u64) {
        self.misses.inc_by(misses);
        self.hits.inc_by(hits);
    }

    /// Returns how many look-ups in the action cache were hits, and how many were misses.
    pub fn lookups(&self) -> (u64, u64) {
        (self.hits.get(), self.misses.get())
    }

    /// Counts a request. `service` and `code` must each come from a short list.
    pub fn count_request(&self, service: &str, code: &str) {
        self.requests.with_label_values(&[service, code]).inc();
    }

    pub fn count_waits(&self, pool: &str, waits: WaitTimes) {
        for (cause, wait) in WaitCause::ALL.into_iter().zip(waits).filter(|(_, wait)| !wait.is_zero()) {
            self.waits.with_label_values(&[pool, cause.name()]).inc_by(wait.as_secs_f64());
        }
    }

    pub fn count_run_start(&self, pool: &str, waited_ms: u64) {
        self.queue_time.with_label_values(&[pool]).observe(Duration::from_millis(waited_ms).as_secs_f64());
    }

    pub fn count_park(&self, pool: &str) {
        self.parks.with_label_values(&[pool]).inc();
    }

    pub fn count_parked_time(&self, pool: &str, ms: u64) {
        self.parked_time.with_label_values(&[pool]).inc_by(Duration::from_millis(ms).as_secs_f64());
    }

    pub fn count_run_end(&self, pool: &str, outcome: Outcome, run: &v1::RunRecord) {
        let seconds = Duration::from_millis(run.ended_at_ms.saturating_sub(run.started_at_ms)).as_secs_f64();
        self.runs.with_label_values(&[pool, outcome.name()]).inc();
        self.run_time.with_label_values(&[pool, outcome.name()]).inc_by(seconds);
        if outcome == Outcome::Finished {
            self.durations.with_label_values(&[pool]).observe(seconds);
            self.peaks.with_label_values(&[pool]).observe(run.peak_bytes as f64);
        }
    }

    /// Counts an action that has ended. `pool` is empty for an action that never had one.
    pub fn count_action_end(&self, pool: &str, state: State) {
        self.actions.with_label_values(&[pool, state.name()]).inc();
    }

    /// Returns all metrics in Prometheus's text format. Only the leader has a `status` to pass.
    pub fn render(&self, status: Option<&v1::FarmStatus>) -> Result<String> {
        let Some(status) = status else {
            return TextEncoder::new().encode_to_string(&Scrape::server(self.registry.gather(), false).0);
        };
        // Prometheus sees no increase in a counter that first appears above zero.
        for pool in status.pools.iter().map(|pool| pool.name.as_str()) {
            for state in [State::Succeeded, State::Failed, State::Cancelled] {
                self.actions.with_label_values(&[pool, state.name()]);
            }
            for outcome in Outcome::VARIANTS.iter().copied().filter(|outcome| *outcome != Outcome::Running) {
                self.runs.with_label_values(&[pool, outcome.name()]);
                self.run_time.with_label_values(&[pool, outcome.name()]);
            }
            self.parks.with_label_values(&[pool]);
            self.parked_time.with_label_values(&[pool]);
            for cause in WaitCause::ALL {
                self.waits.with_label_values(&[pool, cause.name()]);
            }
        }
        let mut scrape = Scrape::server(self.registry.gather(), true);
        scrape.farm(status);
        for pool in &status.pools {
            scrape.pool(
                pool,
                &status.workers.iter().filter(|worker| worker.pool == pool.name).collect::<Vec<_>>(),
            );
        }
        TextEncoder::new().encode_to_string(&scrape.0)
    }
}

/// The metrics of one scrape: the counters, and the figures that are read from the farm's status each time.
struct Scrape(Vec<MetricFamily>);

impl Scrape {
    fn server(counted: Vec<MetricFamily>, is_scheduler: bool) -> Self {
        let mut scrape = Self(counted);
        scrape.add("build_info", "The server's version.", &[("version", env!("CARGO_PKG_VERSION"))], 1);
        scrape.add("scheduler", "Whether this server is the scheduler.", &[], is_scheduler.into());
        scrape
    }

    fn farm(&mut self, status: &v1::FarmStatus) {
        let store = status.store.unwrap_or_default();
        for (name, help, value) in [
            ("uptime_seconds", "How long the server has run.", status.uptime_seconds),
            (
                "merged_actions_total",
                "Requests that joined an identical action.",
                status.actions.unwrap_or_default().merged,
            ),
            (
                "lookup_only_builds",
                "Builds of the last hour that missed the cache and executed nothing.",
                status.lookup_only_builds.len() as u64,
            ),
            ("store_used_bytes", "What the store holds.", store.used_bytes),
            ("store_limit_bytes", "The most that it may hold.", store.max_bytes),
            ("store_entries", "Its blobs, results and values.", store.entries),
            ("store_evictions_total", "Entries evicted from it.", store.evicted),
            (
                "store_early_evictions_total",
                "Those of them that were used within three hours.",
                store.evicted_early,
            ),
        ] {
            self.add(name, help, &[], value);
        }
    }

    fn pool(&mut self, pool: &v1::PoolStatus, workers: &[&v1::WorkerStatus]) {
        let own = ("pool", pool.name.as_str());
        let sum = |part: fn(&v1::WorkerStatus) -> u64| {
            workers
                .iter()
                .filter(|worker| worker.state != "disconnected")
                .map(|worker| part(worker))
                .fold(0, u64::saturating_add)
        };
        for (name, help, value) in [
            ("running_actions", "Actions that are running.", pool.running),
            (
                "parked_actions",
                "Those of them that are parked.",
                sum(|worker| worker.running.iter().filter(|action| action.is_parked).count() as u64),
            ),
            (
                "parked_memory_bytes",
                "What parked actions will use once they resume.",
                sum(|worker| {
                    worker.running.iter().map(|action| action.parked_bytes).fold(0, u64::saturating_add)
                }),
            ),
            ("queued_memory_bytes", "What waiting actions are expected to need.", pool.queued_bytes),
            ("slots", "The slots of connected workers.", sum(|worker| worker.slots.into())),
            ("used_slots", "Those that actions hold.", sum(|worker| worker.slots_used.into())),
            (
                "memory_budget_bytes",
                "What connected workers may spend on actions.",
                sum(|worker| worker.budget_bytes),
            ),
            (
                "memory_reserved_bytes",
                "What is set aside for running actions.",
                sum(|worker| worker.reserved_bytes),
            ),
            ("memory_used_bytes", "What running actions use.", sum(|worker| worker.usage_bytes)),
            ("largest_worker_bytes", "The most that one action could have.", pool.largest_capacity_bytes),
        ] {
            self.add(name, help, &[own], value);
        }
        for cause in WaitCause::ALL.map(WaitCause::name) {
            let count = pool.waiting_for.get(cause).copied().unwrap_or(0);
            self.add("queued_actions", "Actions that wait, by what for.", &[own, ("cause", cause)], count);
        }
        let is_failing = pool.slurm.as_ref().is_some_and(|slurm| !slurm.error.is_empty());
        self.add(
            "slurm_failing",
            "Whether jobs fail to be submitted or to start.",
            &[own],
            is_failing.into(),
        );
        if let Some(slurm) = &pool.slurm {
            for state in headroom_support::text::SLURM_STATES {
                let count = slurm.jobs.iter().filter(|job| job.state == state).count() as u64;
                self.add("slurm_jobs", "Slurm jobs, by state.", &[own, ("state", state)], count);
            }
        }
        for state in WORKER_STATES {
            let count = workers.iter().filter(|worker| worker.state == state).count() as u64;
            self.add("workers", "Workers, by state.", &[own, ("state", state)], count);
        }
    }

    fn add(&mut self, name: &str, help: &str, labels: &[(&str, &str)], value: u64) {
        let pair = |(name, value): &(&str, &str)| {
            let mut pair = proto::LabelPair::default();
            pair.set_name((*name).into());
            pair.set_value((*value).into());
            pair
        };
        let (name, is_counter) = (format!("headroom_{name}"), name.ends_with("_total"));
        let mut metric = proto::Metric::from_label(labels.iter().map(pair).collect());
        let (mut counter, mut gauge) = (proto::Counter::default(), proto::Gauge::default());
        counter.set_value(value as f64);
        gauge.set_value(value as f64);
        if is_counter {
            metric.set_counter(counter);
        } else {
            metric.set_gauge(gauge);
        }
        if let Some(family) = self.0.iter_mut().find(|family| family.name() == name) {
            return family.mut_metric().push(metric);
        }
        let mut family = MetricFamily::default();
        family.set_name(name);
        family.set_help(help.into());
        family.set_field_type(if is_counter { MetricType::COUNTER } else { MetricType::GAUGE });
        family.set_metric(vec![metric]);
        self.0.push(family);
    }
}
