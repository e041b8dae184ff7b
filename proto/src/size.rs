//! Parses and formats amounts of memory and disk space.

use std::{fmt, iter::Sum, ops, str::FromStr};

use crate::{Invalid, invalid, quoted};

/// A number of bytes. Arithmetic saturates.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByteSize(pub u64);

const UNITS: [&str; 6] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

impl ByteSize {
    /// A size of no bytes.
    pub const ZERO: Self = Self(0);

    /// Returns a size of `count` KiB.
    pub const fn kib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 10))
    }

    /// Returns a size of `count` MiB.
    pub const fn mib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 20))
    }

    /// Returns a size of `count` GiB.
    pub const fn gib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 30))
    }

    /// Returns `percent` percent of this size, rounded down.
    #[must_use]
    pub fn percent(self, percent: u64) -> Self {
        let scaled = u128::from(self.0) * u128::from(percent) / 100;
        Self(scaled.try_into().unwrap_or(u64::MAX))
    }

    /// Parses a size such as `8G`, `1.5 GiB` or `512m`. All units are binary, and a bare number counts in `unit`.
    pub fn parse_in(text: &str, unit: Self) -> Result<Self, Invalid> {
        let error = || invalid!("{} is not a size; write one like 512MiB or 8G", quoted(text));
        let lower = text.trim().to_ascii_lowercase().replace('_', "");
        let end = lower.find(|c: char| !c.is_ascii_digit() && c != '.');
        let (number, suffix) = lower.split_at(end.unwrap_or(lower.len()));
        let unit: u128 = match suffix.trim_start() {
            "" => unit.0.into(),
            "b" | "byte" | "bytes" => 1,
            "k" | "kb" | "ki" | "kib" => 1 << 10,
            "m" | "mb" | "mi" | "mib" => 1 << 20,
            "g" | "gb" | "gi" | "gib" => 1 << 30,
            "t" | "tb" | "ti" | "tib" => 1 << 40,
            "p" | "pb" | "pi" | "pib" => 1 << 50,
            _ => return Err(error()),
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: u128 = format!("{whole}{fraction}").parse().map_err(|_| error())?;
        let scale = u32::try_from(fraction.len()).ok().and_then(|n| 10_u128.checked_pow(n));
        digits
            .checked_mul(unit)
            .zip(scale)
            .and_then(|(bytes, scale)| u64::try_from(bytes / scale).ok())
            .map(Self)
            .ok_or_else(|| invalid!("{} is too large a size", quoted(text)))
    }

    /// Returns this size, or an error that names `setting` if it is below `min`. Such a size is usually a number that
    /// lacks its unit.
    pub fn at_least(self, min: Self, setting: &str) -> Result<Self, Invalid> {
        if self < min {
            return Err(invalid!(
                "{setting} is {self}, but must be at least {min}. A bare number counts bytes; add a unit, as in 8G"
            ));
        }
        Ok(self)
    }
}

impl FromStr for ByteSize {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Self::parse_in(text, Self(1))
    }
}

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut value, mut unit) = (self.0 as f64, 0);
        while value >= 1023.5 && unit + 1 < UNITS.len() {
            value /= 1024.0;
            unit += 1;
        }
        let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
        let number = format!("{value:.decimals$}");
        let number = match decimals {
            0 => &number,
            _ => number.trim_end_matches('0').trim_end_matches('.'),
        };
        f.pad(&format!("{number} {}", UNITS[unit]))
    }
}

impl ops::Add for ByteSize {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl ops::Sub for ByteSize {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Sum for ByteSize {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::ZERO, ops::Add::add)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn reads_sizes_as_people_type_them() {
        for (text, expected) in [
            ("8G", 8 << 30),
            ("8GiB", 8 << 30),
            (" 8 gb\r\n", 8 << 30),
            ("8\u{a0}Gi", 8 << 30),
            ("512m", 512 << 20),
            ("2816MiB", 2816 << 20),
            ("2.75G", 2816 << 20),
            (".5k", 512),
            ("1_000", 1000),
            ("0", 0),
        ] {
            assert_eq!(text.parse(), Ok(ByteSize(expected)), "{text}");
        }
    }

    #[test]
    fn refuses_what_is_not_a_size() {
        for text in ["", "G", "-1G", "1,5G", "1.2.3G", "8 gigs", "1e9", "99999999P", "."] {
            let error = text.parse::<ByteSize>().unwrap_err();
            assert!(error.0.contains(&format!("{text:?}")), "{error}");
        }
    }

    #[test]
    fn shows_three_figures() {
        for (size, expected) in [
            (0, "0 B"),
            (100, "100 B"),
            (10 << 20, "10 MiB"),
            (2816 << 20, "2.75 GiB"),
            (15_974 << 20, "15.6 GiB"),
            ((1 << 30) - 1, "1 GiB"),
        ] {
            assert_eq!(ByteSize(size).to_string(), expected);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_spelling_of_a_unit_is_binary(count in 0..16_000_u64, power in 1..=5_usize, space in "[ \t]{0,2}", end in "[iI]?[bB]?") {
            let text = format!("{space}{count}{space}{}{end}{space}", &"bKmGtP"[power..=power]);
            prop_assert_eq!(text.parse(), Ok(ByteSize(count << (10 * power))));
        }

        #[test]
        fn what_is_shown_reads_back_to_three_figures(bits: u64, shift in 1..64_u32) {
            let size = ByteSize(bits >> shift);
            prop_assert!(size.to_string().parse::<ByteSize>().unwrap().0.abs_diff(size.0) <= size.0 / 199);
        }
    }
}
