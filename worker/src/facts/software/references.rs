//! Finds the paths that a program, a library or a Python installation refers to. Everything here blocks.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use headroom_proto::platform::Elf;

use super::{is_prefix_subdir, is_program};

/// The size of the longest script that counts as a wrapper. A longer one is a program in its own right, and the paths
/// in it are as likely to be examples.
const MAX_WRAPPER_BYTES: u64 = 8 * 1024;
const MAX_TEXT_BYTES: u64 = 256 * 1024;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reference {
    File(PathBuf),
    /// A directory in which something is looked for.
    Directory(PathBuf),
    /// A directory in which something is installed.
    Prefix(PathBuf),
    /// The target of a link or a path in a script, which may be software or not.
    Mention(PathBuf),
}

impl Reference {
    pub fn path(&self) -> &Path {
        let (Self::File(path) | Self::Directory(path) | Self::Prefix(path) | Self::Mention(path)) = self;
        path
    }
}

/// Returns true if a file is a program, a library, or the source of one that an interpreter runs.
pub fn is_code(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    is_program(path)
        || name.contains(".so")
        || [".a", ".jar", ".pl", ".py", ".sh"].iter().any(|end| name.ends_with(end))
}

/// Returns true if a file's name suggests that it is worth opening to look for references.
pub fn may_have_references(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_among_programs = path.parent().is_some_and(|dir| is_prefix_subdir(dir) || dir.ends_with("shims"));
    name.contains(".so") || is_python_path_file(&name) || is_among_programs || !name.contains('.')
}

/// Returns true if a file of this name adds directories to Python's path. `pip install -e` writes the `__editable__`
/// kind.
fn is_python_path_file(name: &str) -> bool {
    [".pth", ".egg-link"].iter().any(|end| name.ends_with(end)) || name.starts_with("__editable__")
}

/// Lists what the plain file `real` needs.
pub fn of_file(real: &Path) -> Vec<Reference> {
    let dir = real.parent().unwrap_or(real);
    let name = real.file_name().unwrap_or_default().to_string_lossy();
    if is_python_path_file(&name) {
        let text = read_start(real, MAX_TEXT_BYTES);
        let lines =
            text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with(['#', '"']));
        let paths = lines.chain(text.split(['"', '\'']).filter(|quoted| quoted.starts_with('/')));
        // A finder names a module of one file without its extension.
        let paths = paths.flat_map(|path| [dir.join(path), dir.join(format!("{path}.py"))]);
        return paths.filter(|path| path.exists()).map(Reference::Directory).collect();
    }
    match read_start(real, 2).as_str() {
        "#!" => of_script(&read_start(real, MAX_WRAPPER_BYTES + 1)),
        "\x7fE" => File::open(real).ok().and_then(Elf::read).map(|elf| of_elf(&elf, dir)).unwrap_or_default(),
        _ => Vec::new(),
    }
}

/// Lists the interpreter that a virtual environment in `prefix` was made from.
pub fn of_prefix(prefix: &Path) -> Vec<Reference> {
    let settings = read_start(&prefix.join("pyvenv.cfg"), MAX_TEXT_BYTES);
    let home =
        settings.lines().filter_map(|line| line.split_once('=')).find(|(name, _)| name.trim() == "home");
    home.map(|(_, dir)| Reference::Directory(dir.trim().into())).into_iter().collect()
}

/// Lists a script's interpreter, and the paths that a short shell script names.
fn of_script(text: &str) -> Vec<Reference> {
    let first_line = text.lines().next().unwrap_or_default();
    let is_wrapper = first_line.contains("sh") && text.len() as u64 <= MAX_WRAPPER_BYTES;
    let code = text.lines().filter(|line| is_wrapper && !line.trim_start().starts_with('#'));
    let words = code
        .chain([first_line])
        .flat_map(|line| line.split(|c: char| c.is_whitespace() || "!\"'=:;()`".contains(c)));
    // These directories hold the host's state, and no software.
    let is_state = |path: &PathBuf| ["/dev", "/proc", "/run", "/var"].iter().any(|top| path.starts_with(top));
    let paths = words.filter(|word| word.starts_with('/')).map(PathBuf::from);
    paths.filter(|path| !is_state(path)).map(Reference::Mention).collect()
}

/// Lists the loader, and the directories of the rpath that hold a needed library.
fn of_elf(elf: &Elf, origin: &Path) -> Vec<Reference> {
    let origin = origin.to_string_lossy();
    let rpath =
        elf.search_path.iter().map(|dir| dir.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin));
    let used =
        rpath.map(PathBuf::from).filter(|dir| elf.needed.iter().any(|library| dir.join(library).exists()));
    let files = elf.interpreter.iter().chain(&elf.needed).filter(|path| path.starts_with('/'));
    used.map(Reference::Directory).chain(files.map(|path| Reference::File(path.into()))).collect()
}

/// Reads the first `bytes` of a plain file, or nothing if it is not one.
fn read_start(path: &Path, bytes: u64) -> String {
    let mut start = Vec::new();
    if path.is_file() {
        _ = File::open(path).and_then(|file| file.take(bytes).read_to_end(&mut start));
    }
    String::from_utf8_lossy(&start).into_owned()
}
