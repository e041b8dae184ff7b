//! Prints to standard output, and formats what several subcommands show.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    time::{Duration, UNIX_EPOCH},
};

use anyhow::Result;
use comfy_table::{Table, presets::NOTHING};
use headroom_proto::{ByteSize, Instance, v1};
use headroom_support::text;

use crate::terminal::{BOLD, styled};

/// Prints a line to standard output. Unlike `println!`, it returns an error if the pipe is closed.
pub fn print(text: impl std::fmt::Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{text}")?)
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(text::json(&serde_json::to_string_pretty(value)?))
}

/// Formats a table with no lines between its columns. The cells may hold any text, since they are escaped.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    table_of(header.map(String::from).into(), rows.into_iter().map(Vec::from))
}

/// Does the same as [`table`], for columns that are chosen while the program runs.
pub fn table_of(header: Vec<String>, rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    let rows = rows.map(|row| row.into_iter().map(|cell| text::one_line(&cell).into_owned()));
    table.load_style(NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    let table = table.trim_fmt();
    let (header, rest) = table.split_at(table.find('\n').unwrap_or(table.len()));
    styled(BOLD, header) + rest
}

pub fn format_seconds(seconds: u64) -> String {
    humantime::format_duration(Duration::from_secs(seconds)).to_string()
}

/// Formats a time that is given in seconds since 1970, in UTC.
pub fn format_time(seconds: u64) -> String {
    // humantime cannot print a year beyond 9999.
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds.min(1 << 37))).to_string()
}

/// Returns an instance's name as a table shows it.
pub fn instance_label(name: &str) -> String {
    match Instance::sharing_group_in(name) {
        Some(group) => format!("(shared: {group})"),
        None if name == Instance::ARCHIVES => "(archives)".into(),
        None => if name.is_empty() { "(unnamed)" } else { name }.into(),
    }
}

pub fn entries_and_size(progress: v1::CacheProgress) -> String {
    format!("{} entries ({})", progress.entries, ByteSize(progress.bytes))
}

pub fn store_summary(store: v1::StoreStatus) -> String {
    let early = match store.evicted_early {
        0 => String::new(),
        count => format!(
            " ({count} within three hours of use: raise {} or a quota)",
            if store.is_shared { "--bucket-size" } else { "--max-size" }
        ),
    };
    format!(
        "{} of {} in {} entries, {} evicted{early}",
        ByteSize(store.used_bytes),
        ByteSize(store.max_bytes),
        store.entries,
        store.evicted
    )
}

/// Formats the facts that tell pools apart at a glance.
pub fn key_facts(facts: &BTreeMap<String, String>) -> String {
    let names = ["arch", "glibc", "gcc", "clang", "cuda", "gpus", "tpu", "tpu-chips"];
    let known: Vec<_> =
        names.iter().filter_map(|name| Some(format!("{name}={}", facts.get(*name)?))).collect();
    known.join(" ")
}
