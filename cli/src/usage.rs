//! `headroom usage` reports what users, instances and pools have used in a period.

use std::io;

use anyhow::{Result, anyhow, ensure};
use headroom_proto::{ByteSize, v1};
use headroom_support::{clock, text};

use crate::{
    client::Client,
    output::{format_time, instance_label, print, print_json, table_of},
};

const SECONDS_PER_DAY: u64 = 86_400;

#[derive(clap::Args)]
pub struct Usage {
    /// The first day, in UTC: a date such as 2026-09-01, or a time ago such as 7d
    #[arg(long, value_name = "DAY", default_value = "30d", value_parser = parse_day)]
    since: u32,
    /// The last day, in the same forms
    #[arg(long, value_name = "DAY", default_value = "today", value_parser = parse_day)]
    until: u32,
    /// What to have a row for. Name several with commas between them
    #[arg(long, value_name = "WHAT", default_value = "user,instance,pool", value_delimiter = ',', value_parser = parse_name)]
    by: Vec<Name>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print CSV, for a spreadsheet
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    client: Client,
}

/// One of the names by which a report can be divided.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Name {
    #[value(alias = "users")]
    User,
    #[value(alias = "instances")]
    Instance,
    #[value(alias = "pools")]
    Pool,
}

fn parse_name(text: &str) -> Result<Name> {
    clap::ValueEnum::from_str(text.trim(), true).map_err(|_| anyhow!("write user, instance or pool"))
}

/// Parses a day into its number, counted from 1970.
fn parse_day(text: &str) -> Result<u32> {
    // A capital M stands for months.
    let text = text
        .trim()
        .strip_suffix('M')
        .map_or_else(|| text.trim().to_ascii_lowercase(), |count| format!("{count}months"));
    let ago = |text: &str| Some(clock::now().saturating_sub(humantime::parse_duration(text).ok()?));
    ensure!(
        !text.ends_with('m'),
        "that counts minutes, and usage is kept by the day. Write months, as in 3months"
    );
    let time = match text.as_str() {
        "today" => ago("0s"),
        "yesterday" => ago("1d"),
        _ => humantime::parse_rfc3339(&format!("{text}T00:00:00Z"))
            .ok()
            .map(clock::since_epoch)
            .or_else(|| ago(&text)),
    };
    let time =
        time.ok_or_else(|| anyhow!("write a date such as 2026-09-01, a time ago such as 7d, or \"today\""))?;
    Ok((time.as_secs() / SECONDS_PER_DAY).try_into()?)
}

fn format_day(day: u32) -> String {
    format!("{:.10}", format_time(u64::from(day) * SECONDS_PER_DAY))
}

impl Usage {
    pub async fn run(self) -> Result<()> {
        let (first_day, last_day) = (self.since, self.until);
        let (since, until) = (format_day(first_day), format_day(last_day));
        ensure!(
            first_day <= last_day,
            "the period would begin on {since}, after it ends on {until}. Check --since"
        );
        let [by_user, by_instance, by_pool] =
            [Name::User, Name::Instance, Name::Pool].map(|name| self.by.contains(&name));
        let instance = self.client.named_instance();
        let request = v1::GetUsageRequest { instance, first_day, last_day, by_user, by_instance, by_pool };
        let rows = self.client.list(async |admin| admin.get_usage(request).await).await?;
        if self.json {
            print_json(&serde_json::json!({ "since": since, "until": until, "rows": rows }))
        } else if self.csv {
            print_csv(rows)
        } else {
            print(format!(
                "From {since} to {until}, in UTC:\n\n{}",
                render(&rows, [by_user, by_instance, by_pool])
            ))
        }
    }
}

/// Formats the rows as a table, with a column for each name that `is_shown`.
fn render(rows: &[v1::UsageRow], is_shown: [bool; 3]) -> String {
    let has_tpus = rows.iter().any(|row| row.tpu_chip_hours > 0.0);
    let keep = |cells: [String; 11]| {
        let shown = is_shown.into_iter().chain([true, true, true, true, has_tpus, true, true, true]);
        cells.into_iter().zip(shown).filter_map(|(cell, is_shown)| is_shown.then_some(cell)).collect()
    };
    let header = [
        "USER",
        "INSTANCE",
        "POOL",
        "RUNS",
        "CPU H",
        "GiB H",
        "GPU H",
        "TPU H",
        "STORAGE",
        "CACHE HITS",
        "SAVED H",
    ];
    let (hours, name) =
        (|hours: f64| format!("{hours:.2}"), |name: &str| if name.is_empty() { "-" } else { name }.into());
    let cells = |row: &v1::UsageRow| {
        keep([
            name(&row.user),
            instance_label(&row.instance),
            name(&row.pool),
            row.runs.to_string(),
            hours(row.cpu_hours),
            hours(row.memory_gib_hours),
            hours(row.gpu_hours),
            hours(row.tpu_chip_hours),
            ByteSize(row.storage_bytes).to_string(),
            row.cache_hits.to_string(),
            hours(row.saved_hours),
        ])
    };
    table_of(keep(header.map(String::from)), rows.iter().map(cells))
}

/// Prints the rows under the same names as in JSON.
fn print_csv(rows: Vec<v1::UsageRow>) -> Result<()> {
    let (mut writer, is_empty) = (csv::Writer::from_writer(Vec::new()), rows.is_empty());
    // The writer takes its header from the first row, so an empty report is given a row that is not printed.
    for mut row in rows.into_iter().chain(is_empty.then(v1::UsageRow::default)) {
        for name in [&mut row.user, &mut row.instance, &mut row.pool] {
            // A spreadsheet would take such a name for a formula.
            let guard = if name.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
            *name = format!("{guard}{}", text::one_line(name));
        }
        writer.serialize(row)?;
    }
    let csv = String::from_utf8(writer.into_inner().map_err(io::Error::other)?)?;
    print(if is_empty { csv.lines().next().unwrap_or_default() } else { csv.trim_end() })
}
