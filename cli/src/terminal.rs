//! Adds colours and progress bars, but only on a terminal.

use std::{io, time::Duration};

use clap::builder::styling::{AnsiColor, Style};
use headroom_support::{logging::has_colour, text};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub const BOLD: Style = Style::new().bold();
pub const SUCCESS_STYLE: Style = AnsiColor::Green.on_default();
pub const WARNING_STYLE: Style = AnsiColor::Yellow.on_default();
pub const ERROR_STYLE: Style = AnsiColor::Red.on_default();

/// Escapes `content` to one line, and applies `style` if standard output has colours.
pub fn styled(style: Style, content: &str) -> String {
    let style = if has_colour(&io::stdout()) { style } else { Style::new() };
    format!("{style}{}{style:#}", text::one_line(content))
}

/// Shows a progress bar on standard error, or a spinner if there is no `length`. Dropping the bar clears it.
pub fn progress(message: &str, length: Option<u64>) -> ProgressBar {
    let (bar, template) = match length {
        Some(length) => (ProgressBar::new(length), "[{bar:30}] {percent:>3}% {elapsed} {wide_msg}"),
        None => (ProgressBar::no_length(), "{spinner} {elapsed} {wide_msg}"),
    };
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = bar
        .with_style(style.progress_chars("=> ").tick_chars("|/-\\ "))
        .with_finish(ProgressFinish::AndClear);
    bar.set_message(text::one_line(message).into_owned());
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(120));
    }
    bar
}
