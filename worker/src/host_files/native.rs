//! Recognises a command that compiles for the very processor that it runs on.

use std::{fs::File, io::Read, os::unix::fs::OpenOptionsExt, path::Path};

/// GCC, clang, rustc, nvcc and Intel's compilers have options that hold one of these.
const OPTIONS: [&str; 5] = ["arch=native", "cpu=native", "tune=native", "-arch native", "-xHost"];
/// This much of a file of arguments is read.
const MAX_FILE_BYTES: u64 = 16 << 20;

/// Says whether `words`, or a file of arguments that one of them names with `@`, hold such an option. Those files are
/// relative to `directory`. This blocks.
pub fn is_asked_for<'a>(words: impl IntoIterator<Item = &'a str>, directory: &Path) -> bool {
    let has_option = |text: &str| OPTIONS.iter().any(|option| text.contains(option));
    let read = |name: &str| {
        let file =
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open(directory.join(name)).ok()?;
        // To read a pipe would take its contents from the command.
        let mut bytes = Vec::new();
        file.metadata().ok()?.is_file().then(|| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes))?.ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    };
    words.into_iter().any(|word| {
        let file = word.strip_prefix('@').filter(|name| !name.starts_with('/')).and_then(read);
        has_option(word) || file.is_some_and(|text| has_option(&text))
    })
}
