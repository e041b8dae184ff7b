//! Takes the values of a client's variables, headers and flags out of the text that is kept of its build.

use std::{cmp::Reverse, collections::BTreeMap, sync::LazyLock};

use regex::Regex;

const MAX_VALUES: usize = 4096;
const MAX_VALUE_BYTES: usize = 4 << 20;
const MAX_CLEANED_BYTES: usize = 256 << 10;
/// A shorter value, such as `true` or `xterm`, would match ordinary words. It is taken out only if it is a header's, or
/// its name has one of [`CREDENTIAL_WORDS`].
const MIN_VALUE_BYTES: usize = 8;
/// Each line of a value, and each word of a credential, is taken out if it has this length.
const MIN_PART_BYTES: usize = 4;
const CREDENTIAL_WORDS: [&str; 7] = ["AUTH", "CRED", "KEY", "PASS", "PIN", "SECRET", "TOKEN"];

/// This matches a flag that sets a variable, a header, a define, a macro or a Starlark flag, alone or within one of the
/// launcher's flags.
static SETTING: LazyLock<Result<Regex, regex::Error>> = LazyLock::new(|| {
    Regex::new(
        r"(?s)--(\w+_env[= ]|\w+_header[= ]|define[= ]|\w*opt[= ]'?-D|test_arg[= ]|[@\w.~+-]*//)'?([^=]+)=(.*)",
    )
});
/// This matches a URL's user and password, and its query.
static URL_SECRETS: LazyLock<Result<Regex, regex::Error>> =
    LazyLock::new(|| Regex::new(r"(://)(?:[^/@\s]*@)?([^?\s]*)(?:\?\S*)?"));

/// The values that must not be stored, each with the name that takes its place. The longest comes first.
#[derive(Default)]
pub struct Secrets {
    names: BTreeMap<(Reverse<usize>, String), String>,
    bytes: usize,
    has_arguments: bool,
    has_options: bool,
}

impl Secrets {
    /// Learns from the arguments that the launcher gave to Bazel's server, which hold the client's environment.
    pub fn add_arguments(&mut self, arguments: &[String]) {
        self.has_arguments = self.add_settings(arguments);
    }

    /// Learns from the parsed options, which have each flag together with its value, and from the names and values of the
    /// flags that were typed and are `hidden`.
    pub fn add_options<'a>(
        &mut self,
        options: &[String],
        mut hidden: impl Iterator<Item = (&'a str, &'a str)>,
    ) {
        self.has_options = self.add_settings(options)
            && hidden.all(|(name, value)| {
                value.contains('=') || self.add(name.trim_start_matches('-'), value, false)
            });
    }

    /// Returns false if there are more values than can be held.
    fn add_settings(&mut self, flags: &[String]) -> bool {
        let Ok(setting) = SETTING.as_ref() else { return false };
        flags.iter().filter_map(|flag| setting.captures(flag)).all(|found| {
            let (_, [kind, name, value]) = found.extract();
            self.add(name, value, kind.contains("_header"))
        })
    }

    /// Returns false if there is no room for `value`.
    fn add(&mut self, name: &str, value: &str, is_header: bool) -> bool {
        let is_credential =
            is_header || CREDENTIAL_WORDS.iter().any(|word| name.to_ascii_uppercase().contains(word));
        if !is_credential && value.len() < MIN_VALUE_BYTES {
            return true;
        }
        let words = value.split_whitespace().filter(|_| is_credential);
        let parts = value.lines().chain(words).map(|part| part.trim().trim_matches('\''));
        for part in parts.filter(|part| part.len() >= MIN_PART_BYTES) {
            if self.names.len() >= MAX_VALUES || self.bytes + part.len() > MAX_VALUE_BYTES {
                return false;
            }
            self.names.entry((Reverse(part.len()), part.into())).or_insert_with(|| {
                self.bytes += part.len();
                format!("${:.40}", super::printable(name))
            });
        }
        true
    }

    /// Returns `text` with `$NAME` in place of each value. Returns `None` unless all the values are known.
    pub fn remove_from(&self, text: &str) -> Option<String> {
        let mut text = (self.has_arguments && self.has_options).then(|| text.to_owned())?;
        for ((_, value), name) in &self.names {
            if text.contains(value) {
                text = Some(text.replace(value, name)).filter(|text| text.len() <= MAX_CLEANED_BYTES)?;
            }
        }
        Some(URL_SECRETS.as_ref().ok()?.replace_all(&text, "$1$2").into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_give_way_to_their_names_once_all_are_known() {
        let mut secrets = Secrets::default();
        let arguments = [
            "--client_env=HOME=/home/ada",
            "--client_env=PWD=/home/ada/project",
            "--client_env=CI=true",
            "--client_env=db_password=1234",
            "--client_env=PEM=line1\nsecond line",
            "--//pkg:flag=starlark-value",
            "--default_override=0:build=--remote_header=authorization=Bearer abcdef",
        ];
        secrets.add_arguments(&arguments.map(String::from));
        assert_eq!(secrets.remove_from("text"), None);
        let options = [
            "--bes_header x-key=ghijkl",
            "--define=A=defined-value",
            "--copt=-DB=macro-value",
            "--copt=-std=gnu++17x",
        ];
        secrets.add_options(&options.map(String::from), [("--test_arg", "typed-value")].into_iter());
        for (text, expected) in [
            ("/home/ada/project/BUILD is true, /home/ada", "$PWD/BUILD is true, $HOME"),
            ("1234 abcdef ghijkl second line", "$db_password $authorization $x-key $PEM"),
            ("line1 starlark-value defined-value macro-value", "$PEM $pkg:flag $A $B"),
            ("typed-value -std=gnu++17x", "$test_arg -std=gnu++17x"),
            ("see https://me:pw@host/a.zip?signature=x now", "see https://host/a.zip now"),
        ] {
            assert_eq!(secrets.remove_from(text).unwrap(), expected);
        }
    }
}
