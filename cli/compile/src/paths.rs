//! Works on paths as text, without asking the file system.

use std::path::{Component, Path, PathBuf};

/// Resolves `.` and `..` in the absolute `path`, as if it had no symbolic links.
pub fn normalized(path: &Path) -> PathBuf {
    let mut resolved = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => _ = resolved.pop(),
            part => resolved.push(part),
        }
    }
    resolved
}

/// Returns whether the normalized `path` lies in a directory of the operating system, which each worker has its own of.
pub fn is_system(path: &Path) -> bool {
    let top = path.iter().nth(1).unwrap_or_default().to_string_lossy();
    ["bin", "dev", "etc", "proc", "sbin", "sys", "usr"].contains(&&*top) || top.starts_with("lib")
}

/// Replaces the directory `from` with `to` wherever it starts a path in `argument`.
pub fn replace_directory(argument: &str, from: &str, to: &str) -> String {
    let is_separator = |character: char| "=:,;\"'\\ \n".contains(character);
    let (mut replaced, mut done) = (String::new(), 0);
    for (start, _) in argument.match_indices(from) {
        let (before, after) = (&argument[..start], &argument[start + from.len()..]);
        let word = before.rsplit(is_separator).next().unwrap_or_default();
        let starts_path = word.is_empty() || word.starts_with('-') && !word.contains(['/', '.']);
        if starts_path && after.chars().next().is_none_or(|next| next == '/' || is_separator(next)) {
            replaced.extend([&argument[done..start], to]);
            done = start + from.len();
        }
    }
    replaced + &argument[done..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_directory_at_the_start_of_a_path_is_replaced() {
        for (argument, expected) in [
            ("/src/a.cc", "/X/a.cc"),
            ("-I/src", "-I/X"),
            ("-DDATA=\"/src/data\"", "-DDATA=\"/X/data\""),
            ("-ffile-prefix-map=/src=.", "-ffile-prefix-map=/X=."),
            ("/src/a:/src/src", "/X/a:/X/src"),
            ("-I/src2", "-I/src2"),
            ("-I/opt/src", "-I/opt/src"),
            ("-I../src", "-I../src"),
            ("lib/src/a.cc", "lib/src/a.cc"),
        ] {
            assert_eq!(replace_directory(argument, "/src", "/X"), expected);
        }
    }
}
