//! Reads the TOML config file. Keys may differ in case and separators, but an unknown key is an error.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    path::Path,
    str::FromStr,
    time::Duration,
};

use headroom_proto::{Invalid, invalid, quoted, suggestion};
use toml::Value;

/// A table of the config file. Take each known key from it, and then call [`Table::finish`].
#[derive(Debug, Clone, Default)]
pub struct Table {
    /// The prefix that an error puts before a key, such as `farm.toml: pools.gpu.`.
    location: String,
    /// The entries that have not been taken yet, in the file's order and with their keys as written.
    entries: Vec<(String, Value)>,
    /// The keys that have been asked for, which the error for an unknown key lists.
    known_keys: Vec<&'static str>,
}

impl Table {
    /// Reads the file at `path`, or returns an empty table if there is no path. This call blocks.
    pub fn read(path: Option<&Path>) -> Result<Self, Invalid> {
        let Some(path) = path else { return Ok(Self::default()) };
        let name = path.display().to_string();
        let bytes =
            std::fs::read(path).map_err(|error| invalid!("cannot read the config file {name}: {error}"))?;
        let text = decode(&bytes).ok_or_else(|| invalid!("{name} is not UTF-8 text; save it as UTF-8"))?;
        Self::parse(&name, &text)
    }

    /// Parses `text` as TOML. Errors refer to it as `name`.
    pub fn parse(name: &str, text: &str) -> Result<Self, Invalid> {
        let table: toml::Table =
            (text.replace("\r\n", "\n").replace('\r', "\n").parse()).map_err(|error: toml::de::Error| {
                // The parser's full message quotes the line, which may hold a password.
                let full_message = error.to_string();
                match full_message
                    .lines()
                    .next()
                    .filter(|_| full_message.contains('@') || full_message.contains("password"))
                {
                    Some(location) => invalid!("{name}: {location}: {}", error.message()),
                    None => invalid!("{name}: {}", full_message.trim_end()),
                }
            })?;
        Ok(Self {
            location: format!("{name}: "),
            entries: table.into_iter().collect(),
            known_keys: Vec::new(),
        })
    }

    /// Takes the value of `key`, and parses it as it would be on the command line. Numbers may be quoted or not.
    pub fn value<T: FromStr<Err: Display>>(&mut self, key: &'static str) -> Result<Option<T>, Invalid> {
        self.take(key, |value| parse_scalar(&value))
    }

    /// Takes the value of `key` as a boolean, in any form that [`parse_flag`] accepts.
    pub fn flag(&mut self, key: &'static str) -> Result<Option<bool>, Invalid> {
        self.take(key, |value| parse_flag(&scalar_text(&value)?))
    }

    /// Takes the value of `key` as a duration, in any form that [`parse_duration`] accepts.
    pub fn duration(&mut self, key: &'static str) -> Result<Option<Duration>, Invalid> {
        self.take(key, |value| parse_duration(&scalar_text(&value)?))
    }

    /// Takes the value of `key` as a retention period: a duration, or `forever`, which gives [`Duration::MAX`].
    pub fn retention(&mut self, key: &'static str) -> Result<Option<Duration>, Invalid> {
        self.take(key, |value| match scalar_text(&value)? {
            text if text.trim().eq_ignore_ascii_case("forever") => Ok(Duration::MAX),
            text => parse_duration(&text),
        })
    }

    /// Takes the value of `key` as a list. A single value is a list of one, and an absent key is an empty list.
    pub fn list<T: FromStr<Err: Display>>(&mut self, key: &'static str) -> Result<Vec<T>, Invalid> {
        let list = self.take(key, |value| match value {
            Value::Array(items) => items.iter().map(parse_scalar).collect(),
            single => Ok(vec![parse_scalar(&single)?]),
        });
        Ok(list?.unwrap_or_default())
    }

    /// Takes the table `key`, whose keys the user chooses, and returns its entries in the file's order.
    pub fn pairs<T: FromStr<Err: Display>>(
        &mut self,
        key: &'static str,
    ) -> Result<Vec<(String, T)>, Invalid> {
        let Self { location, entries, .. } = self.table(key)?;
        (entries.into_iter())
            .map(|(name, value)| match parse_scalar(&value) {
                Ok(value) => Ok((name, value)),
                Err(error) => Err(error.within(format!("{location}{name}"))),
            })
            .collect()
    }

    /// Takes the table `key`. Returns an empty table if the file lacks it.
    pub fn table(&mut self, key: &'static str) -> Result<Self, Invalid> {
        let value = self.take(key, Ok)?.unwrap_or_else(|| Value::Table(toml::Table::new()));
        self.child(key, value)
    }

    /// Takes the table `key`, or returns `None` if the file lacks it. Use this where a table's presence has a meaning.
    pub fn optional_table(&mut self, key: &'static str) -> Result<Option<Self>, Invalid> {
        self.take(key, Ok)?.map(|value| self.child(key, value)).transpose()
    }

    /// Takes the table `key`, whose entries are tables that the user names, and returns them in the file's order.
    pub fn tables(&mut self, key: &'static str) -> Result<Vec<(String, Self)>, Invalid> {
        let mut outer = self.table(key)?;
        (std::mem::take(&mut outer.entries).into_iter())
            .map(|(name, value)| Ok((name.clone(), outer.child(&name, value)?)))
            .collect()
    }

    /// Returns the keys that have not been taken yet, and whose values are not the same in `other`.
    pub fn differing_keys(&self, other: &Self) -> BTreeSet<String> {
        let [own, others] = [self, other].map(|table| {
            table.entries.iter().map(|(key, value)| (normalize_key(key), value)).collect::<BTreeMap<_, _>>()
        });
        own.keys().chain(others.keys()).filter(|key| own.get(*key) != others.get(*key)).cloned().collect()
    }

    /// Prefixes `error` with the file's name and this table's place in it.
    pub fn locate(&self, error: Invalid) -> Invalid {
        error.within(self.location.trim_end_matches(['.', ':', ' ']))
    }

    /// Does the same as [`Self::finish`], but allows `others`: the keys of another program that reads the same file.
    pub fn finish_allowing(mut self, others: &[&'static str]) -> Result<(), Invalid> {
        self.entries.retain(|(raw_key, _)| !others.contains(&normalize_key(raw_key).as_str()));
        self.known_keys.extend(others);
        self.finish()
    }

    /// Fails if the table has a key that was not taken.
    pub fn finish(self) -> Result<(), Invalid> {
        let Some((key, _)) = self.entries.first() else { return Ok(()) };
        let hint = suggestion(&normalize_key(key), self.known_keys.iter().copied());
        Err(self.locate(invalid!(
            "unknown key {}.{hint} The keys here are: {}",
            quoted(key),
            self.known_keys.join(", ")
        )))
    }

    fn child(&self, key: &str, value: Value) -> Result<Self, Invalid> {
        let location = format!("{}{key}", self.location);
        match value {
            Value::Table(table) => Ok(Self {
                location: location + ".",
                entries: table.into_iter().collect(),
                known_keys: Vec::new(),
            }),
            other => {
                Err(invalid!("{location}: expected a table, such as [{key}], but found {}", other.type_str()))
            }
        }
    }

    fn take<T>(
        &mut self,
        key: &'static str,
        read: impl FnOnce(Value) -> Result<T, Invalid>,
    ) -> Result<Option<T>, Invalid> {
        self.known_keys.push(key);
        let mut found: BTreeMap<_, _> =
            self.entries.extract_if(.., |(raw_key, _)| normalize_key(raw_key) == key).collect();
        let location = format!("{}{key}", self.location);
        if found.len() > 1 {
            return Err(invalid!(
                "{location} is set twice, as {:?}; keep one",
                found.keys().collect::<Vec<_>>()
            ));
        }
        found.pop_first().map(|(_, value)| read(value).map_err(|error| error.within(location))).transpose()
    }
}

/// Parses a boolean such as `true`, `Yes`, `on` or `0`. An empty string is false.
pub fn parse_flag(text: &str) -> Result<bool, Invalid> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" | "" => Ok(false),
        _ => Err(invalid!("{} is neither true nor false", quoted(text))),
    }
}

/// Parses a duration such as `90s`, `10 min` or `1h 30m`. A bare number counts seconds. The duration must be above
/// zero, and at most a year.
pub fn parse_duration(text: &str) -> Result<Duration, Invalid> {
    const YEAR: Duration = Duration::from_hours(365 * 24);
    let lower = text.trim().to_ascii_lowercase();
    let seconds = lower.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    (seconds.or_else(|| humantime::parse_duration(&lower).ok()))
        .filter(|duration| !duration.is_zero() && *duration <= YEAR)
        .ok_or_else(|| {
            invalid!(
                "{} is not a duration above zero and within a year; write one like 30s or 10m",
                quoted(text)
            )
        })
}

fn normalize_key(key: &str) -> String {
    key.trim().to_ascii_lowercase().replace(['_', ' '], "-")
}

fn scalar_text(value: &Value) -> Result<String, Invalid> {
    match value {
        Value::String(text) => Ok(text.trim().to_owned()),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Boolean(flag) => Ok(flag.to_string()),
        Value::Datetime(time) => Ok(time.to_string()),
        // A version such as 11.10 would silently become 11.1.
        Value::Float(_) => Err(invalid!("put a number that has a decimal point in quotes")),
        other => Err(invalid!("expected one value, but found {}", other.type_str())),
    }
}

fn parse_scalar<T: FromStr<Err: Display>>(value: &Value) -> Result<T, Invalid> {
    scalar_text(value)?.parse().map_err(|error: T::Err| Invalid(error.to_string()))
}

/// Decodes a text file as its byte order mark says, and as UTF-8 if it has none. Returns `None` if it is malformed.
pub fn decode(bytes: &[u8]) -> Option<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    (!is_malformed).then(|| text.into_owned())
}

#[cfg(test)]
mod tests {
    use headroom_proto::ByteSize;

    use super::*;

    fn read(bytes: &[u8]) -> Result<(Option<ByteSize>, Option<Duration>), Invalid> {
        let mut table = Table::parse("farm.toml", &decode(bytes).unwrap())?;
        let size = table.value("max-size")?;
        let mut inner = table.table("scheduler")?;
        let wait = inner.duration("pool-wait")?;
        inner.finish()?;
        table.finish()?;
        Ok((size, wait))
    }

    #[test]
    fn reads_files_as_people_save_them() {
        let plain = "max-size = \"2G\"\n[scheduler]\npool-wait = \"2m\"\n";
        let utf16 = [0xFEFF].into_iter().chain(plain.encode_utf16()).flat_map(u16::to_le_bytes).collect();
        for bytes in [
            plain.into(),
            format!("\u{feff}{}", plain.replace('\n', "\r\n")).into_bytes(),
            "MAX_SIZE=' 2 gb '\n[Scheduler]\nPool_Wait=120".into(),
            "max-size=2147483648\nscheduler.pool-wait='2 Min'".into(),
            utf16,
        ] {
            assert_eq!(read(&bytes), Ok((Some(ByteSize::gib(2)), Some(Duration::from_mins(2)))));
        }
    }

    #[test]
    fn errors_name_the_key_and_the_fix() {
        for (text, expected) in [
            ("max-sise = '1G'", "farm.toml: unknown key \"max-sise\". Did you mean \"max-size\"?"),
            (
                "[scheduler]\nfoo = 1",
                "farm.toml: scheduler: unknown key \"foo\". The keys here are: pool-wait",
            ),
            ("max-size = 'big'", "farm.toml: max-size: \"big\" is not a size"),
            ("max-size = 1\nmax_size = 2", "set twice"),
            ("scheduler = 3", "expected a table"),
            ("scheduler.pool-wait = -1", "scheduler.pool-wait: \"-1\" is not a duration"),
            ("max-size = 8G", "line 1"),
        ] {
            let error = read(text.as_bytes()).unwrap_err();
            assert!(error.0.contains(expected), "{error}");
        }
    }
}
