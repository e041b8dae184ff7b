//! An action's Command, checked so that no path in it leaves the input root.

use std::collections::BTreeMap;

use prost::Message;
use reapi::command::OutputDirectoryFormat;

use crate::{Invalid, directory::check_name, invalid, limits, quoted, reapi};

/// What to run, and what to collect afterwards.
#[derive(Debug, Clone, PartialEq)]
pub struct Command {
    /// Never empty.
    pub arguments: Vec<String>,
    pub environment: BTreeMap<String, String>,
    /// From the input root, with no `.` or `..`. Empty for the root itself.
    pub working_directory: String,
    /// In the client's order, without repeats.
    pub outputs: Vec<Output>,
    pub directory_format: OutputDirectoryFormat,
    pub platform: Option<reapi::Platform>,
}

/// A path that the action may produce.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Output {
    /// As the client wrote it, and as the result must repeat it.
    pub declared: String,
    /// From the input root, with no `.` or `..`.
    pub path: String,
    pub kind: OutputKind,
}

/// What the client expects at an output path. Clients before API 2.1 say; later ones do not.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OutputKind {
    Any,
    File,
    Directory,
}

impl Command {
    #[allow(deprecated, reason = "Bazel 6 and Buck2 still send the old fields")]
    pub fn parse(encoded: &[u8]) -> Result<Self, Invalid> {
        crate::entries::check("Command", encoded)?;
        let command = reapi::Command::decode(encoded).map_err(|error| invalid!("not a Command: {error}"))?;
        if command.arguments.first().is_none_or(String::is_empty) {
            return Err(invalid!("the command names no program to run"));
        }
        if let Some(argument) = command.arguments.iter().find(|argument| argument.contains('\0')) {
            return Err(invalid!("argument {} holds a NUL", quoted(argument)));
        }
        let directory_format = command.output_directory_format();
        let mut environment = BTreeMap::new();
        for reapi::command::EnvironmentVariable { name, value } in command.environment_variables {
            if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
                return Err(invalid!("environment variable {} has '=' in its name, or a NUL", quoted(&name)));
            }
            environment.insert(name, value);
        }
        let working_directory =
            resolve("", &command.working_directory).map_err(|error| error.within("working directory"))?;

        let lists = if command.output_paths.is_empty() {
            vec![
                (command.output_files, OutputKind::File),
                (command.output_directories, OutputKind::Directory),
            ]
        } else {
            vec![(command.output_paths, OutputKind::Any)]
        };
        let mut seen = std::collections::HashSet::new();
        let mut outputs = Vec::new();
        for (list, kind) in lists {
            for declared in list.into_iter().filter(|declared| seen.insert(declared.clone())) {
                let path = resolve(&working_directory, &declared).map_err(|error| error.within("output"))?;
                outputs.push(Output { declared, path, kind });
            }
        }
        Ok(Self {
            arguments: command.arguments,
            environment,
            working_directory,
            outputs,
            directory_format,
            platform: command.platform,
        })
    }
}

/// Follows `path` from `base` by name alone. Both are relative to the input root, as is the result.
fn resolve(base: &str, path: &str) -> Result<String, Invalid> {
    let escapes = || invalid!("path {} leaves the input root; give a relative path within it", quoted(path));
    if path.starts_with('/') {
        return Err(escapes());
    }
    let mut parts = Vec::new();
    for part in base.split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." => _ = parts.pop().ok_or_else(escapes)?,
            name => {
                check_name(name)?;
                parts.push(name);
            }
        }
    }
    let resolved = parts.join("/");
    if resolved.len() > limits::PATH_BYTES || parts.len() > limits::TREE_DEPTH {
        return Err(invalid!(
            "path {} is too long: the limits are {} bytes and {} levels",
            quoted(path),
            limits::PATH_BYTES,
            limits::TREE_DEPTH
        ));
    }
    Ok(resolved)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_stay_within_the_root() {
        for (base, path, expected) in [
            ("", ".", Some("")),
            ("out/Release", "../../gen/a.h", Some("gen/a.h")),
            ("a", "./b//c/", Some("a/b/c")),
            ("a", "../../etc", None),
            ("", "a/../..", None),
            ("", "/etc/passwd", None),
            ("", "a\0b", None),
        ] {
            assert_eq!(resolve(base, path).ok().as_deref(), expected, "{base} {path}");
        }
    }
}
