//! Writes a server's or worker's log to standard error. Each event is one line, whatever text it holds.

use std::{
    env,
    io::{self, IsTerminal, Write},
    str::FromStr,
};

use headroom_proto::{Invalid, invalid, quoted};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{field::MakeExt, filter::Targets, fmt, prelude::*};

use crate::text;

/// The format of the log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum LogFormat {
    /// Each event is a line of text for people.
    #[default]
    Text,
    /// Each event is a JSON object on one line.
    Json,
}

/// The flags that configure the log.
#[derive(Debug, Clone, Copy, Default, clap::Args)]
pub struct LogArgs {
    /// How to write the log: text or json. `HEADROOM_LOG` sets its level [default: text]
    #[arg(long, env = "HEADROOM_LOG_FORMAT", value_name = "FORMAT")]
    pub log_format: Option<LogFormat>,
}

impl FromStr for LogFormat {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim().to_ascii_lowercase().as_str() {
            "text" => Ok(Self::Text),
            "json" => Ok(Self::Json),
            _ => Err(invalid!("{} is not a log format; use text or json", quoted(text))),
        }
    }
}

/// Returns true if `stream` is a terminal, and neither `NO_COLOR` nor `TERM` turns colours off.
pub fn has_colour(stream: &impl IsTerminal) -> bool {
    stream.is_terminal()
        && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && env::var_os("TERM").is_none_or(|name| name != "dumb")
}

impl LogFormat {
    /// Starts logging, at the level in `HEADROOM_LOG`.
    pub(super) fn install(self) -> Result<(), Invalid> {
        let level = match env::var("HEADROOM_LOG").unwrap_or_default().trim() {
            "" => LevelFilter::INFO,
            text => (text.parse()).map_err(|_| {
                invalid!("HEADROOM_LOG is {}; use error, warn, info, debug or trace", quoted(text))
            })?,
        };
        let targets =
            Targets::new().with_default(level.min(LevelFilter::WARN)).with_target("headroom", level);
        let layer = fmt::layer().with_target(false).log_internal_errors(false).with_writer(io::stderr);
        let fields = fmt::format::debug_fn(|line, field, value| {
            let value = format!("{value:?}");
            match field.name() {
                "message" => write!(line, "{}", text::one_line(&value)),
                name => write!(line, "{name}={}", text::one_line(&value)),
            }
        });
        let layer = match self {
            Self::Text => {
                layer.with_ansi(has_colour(&io::stderr())).fmt_fields(fields.delimited(" ")).boxed()
            }
            Self::Json => layer
                .json()
                .flatten_event(true)
                .with_current_span(false)
                .with_span_list(false)
                .with_writer(|| EscapedJson)
                .boxed(),
        };
        tracing_subscriber::registry().with(layer).with(targets).init();
        Ok(())
    }
}

/// A writer that sends whole lines of JSON to standard error, and escapes the characters that a terminal would act on.
struct EscapedJson;

impl Write for EscapedJson {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        io::stderr().write_all(text::json(&String::from_utf8_lossy(line)).as_bytes()).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
