//! Parses an action's Command message, and checks that no path in it leaves the input root.

use std::collections::BTreeMap;

use prost::Message;
use reapi::command::OutputDirectoryFormat;

use crate::{Invalid, directory::check_name, invalid, limits, quoted, reapi};

/// A validated command: the program to run, and the outputs to collect afterwards.
#[derive(Debug, Clone, PartialEq)]
pub struct Command {
    /// The program and its arguments. The list is never empty.
    pub arguments: Vec<String>,
    /// The environment variables, by name.
    pub environment: BTreeMap<String, String>,
    /// The directory to run in, relative to the input root and with no `.` or `..`. It is empty for the root itself.
    pub working_directory: String,
    /// The outputs, in the client's order and without duplicates.
    pub outputs: Vec<Output>,
    /// The form in which the client wants output directories: as a Tree, as Directory messages, or both.
    pub directory_format: OutputDirectoryFormat,
    /// The platform, which older clients set here and not in the Action.
    pub platform: Option<reapi::Platform>,
}

/// A path that the action may produce.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Output {
    /// The path as the client wrote it, which is how the result must repeat it.
    pub declared: String,
    /// The path relative to the input root, with no `.` or `..`.
    pub path: String,
    /// The kind of file that the client expects at this path.
    pub kind: OutputKind,
}

/// The kind of file that a client expects at an output path. Only clients before REAPI 2.1 specify it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OutputKind {
    /// The path is listed in `output_paths`, and may be of any kind.
    Any,
    /// The path is listed in `output_files`.
    File,
    /// The path is listed in `output_directories`.
    Directory,
}

impl Command {
    /// Decodes and validates an encoded Command message.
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

/// Resolves `path` against `base` lexically, without following symlinks. Both `base` and the result are relative to
/// the input root.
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
    if resolved.len() > limits::MAX_TREE_PATH_BYTES || parts.len() > limits::MAX_TREE_DEPTH {
        return Err(invalid!(
            "path {} is too long: the limits are {} bytes and {} levels",
            quoted(path),
            limits::MAX_TREE_PATH_BYTES,
            limits::MAX_TREE_DEPTH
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
