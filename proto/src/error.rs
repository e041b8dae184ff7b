//! Defines the error that every parser here returns, and helpers for wording it.

/// An error for input that cannot be used. The text says what is wrong and how to fix it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

impl Invalid {
    /// Prefixes the message with `what`, the part of the input that the error is about.
    #[must_use]
    pub fn within(self, what: impl std::fmt::Display) -> Self {
        Self(format!("{what}: {}", self.0))
    }
}

impl From<Invalid> for tonic::Status {
    fn from(error: Invalid) -> Self {
        Self::invalid_argument(error.0)
    }
}

/// Makes an [`Invalid`] from a format string.
#[macro_export]
macro_rules! invalid {
    ($($argument:tt)*) => { $crate::Invalid(format!($($argument)*)) };
}

/// Quotes and escapes a user's text for a message, and truncates it so that it fits in a gRPC trailer.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(160) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// Returns ` Did you mean "x"?` if one of `known` is close to `input`, and otherwise an empty string.
pub fn suggestion<'a>(input: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    known
        .into_iter()
        .filter(|name| name.len().abs_diff(input.len()) <= 2)
        .map(|name| (strsim::damerau_levenshtein(input, name), name))
        .filter(|(distance, name)| (1..=2).contains(distance) && distance * 2 < name.len())
        .min()
        .map(|(_, name)| format!(" Did you mean {name:?}?"))
        .unwrap_or_default()
}
