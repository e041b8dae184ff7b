//! Recognises a command that compiles for the very processor that it runs on.

use std::{fs::File, io::Read, path::Path};

/// The text by which such an option of GCC, clang, rustc, nvcc or Intel's compilers is recognised.
const OPTIONS: [&str; 5] = ["arch=native", "cpu=native", "tune=native", "-arch native", "-xHost"];
/// The most bytes that are read of one response file.
const MAX_FILE_BYTES: u64 = 16 << 20;
/// The most response files that are read for one command.
const MAX_FILES: usize = 64;

/// Returns true if `args`, or the response files that they name with `@`, hold such an option. A relative name is in
/// `directory`, and an absolute one is beneath `root` if there is one. This blocks.
pub fn has_native_flag<'a>(
    args: impl IntoIterator<Item = &'a str>,
    root: Option<&Path>,
    directory: &Path,
) -> bool {
    let has_option = |text: &str| OPTIONS.iter().any(|option| text.contains(option));
    let file_in = |arg: &str| {
        let name = arg.strip_prefix('@')?;
        name.strip_prefix('/').map_or(Some(directory.join(name)), |rest| Some(root?.join(rest)))
    };
    let mut files = Vec::new();
    for arg in args {
        if has_option(arg) {
            return true;
        }
        files.extend(file_in(arg));
    }
    for _ in 0..MAX_FILES {
        let Some(file) = files.pop() else { break };
        let text = read(&file).unwrap_or_default();
        if has_option(&text) {
            return true;
        }
        files.extend(
            text.split_whitespace().filter_map(|arg| file_in(arg.trim_matches(['"', '\'']))).take(MAX_FILES),
        );
    }
    false
}

fn read(path: &Path) -> Option<String> {
    // Only a regular file is read, since opening a pipe would disturb the command.
    let file = path.is_file().then(|| File::open(path))?.ok()?;
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
