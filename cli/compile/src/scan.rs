//! Preprocesses a source on this host. That writes the user's depfile, lists the inputs, and gives the text that the
//! worker must arrive at too. Everything here blocks.

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    io::{self, Read, Seek},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use headroom_proto::{Digest, DigestFunction};
use memchr::memmem;

use crate::{
    arguments::Arguments,
    depfile,
    layout::Project,
    paths::{is_system, normalized},
};

/// This script prints how the compiler `$1` and its assembler name themselves. Workers run it too.
pub const IDENTIFY_SCRIPT: &str = include_str!("identify.sh");
/// These variables list directories of headers.
const INCLUDE_VARIABLES: [&str; 3] = ["CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"];
/// These variables change what the compiler runs or writes.
const LOCAL_VARIABLES: [&str; 5] = [
    "CCC_OVERRIDE_OPTIONS",
    "COMPILER_PATH",
    "DEPENDENCIES_OUTPUT",
    "GCC_EXEC_PREFIX",
    "SUNPRO_DEPENDENCIES",
];
const MAX_TEXT_BYTES: u64 = 512 << 20;

/// The preprocessed text, the files that were read, and the directories that were searched for them.
type Preprocessed = (Vec<u8>, Vec<String>, Vec<PathBuf>);

/// What preprocessing has shown of a compile.
pub struct Scan {
    /// This is the compiler's absolute path.
    pub program: String,
    /// This is what [`IDENTIFY_SCRIPT`] printed.
    pub compiler: String,
    /// These are the commands that the compiler's driver would run, with no quotes. They show the flags that a wrapper
    /// script or the environment adds.
    pub subcommands: String,
    /// This is the digest of the preprocessed text.
    pub text: Digest,
    /// These are the files that the compile reads, by their paths as the compiler spells them. The headers of the
    /// system and of the compiler have no digest, since the worker has its own.
    pub files: BTreeMap<String, Option<Digest>>,
    /// These directories of headers exist, and are not the system's.
    pub include_dirs: Vec<String>,
    pub environment: BTreeMap<String, String>,
    /// This says whether the text or an input holds the path of the checkout or of the build directory.
    pub holds_project_path: bool,
    /// This says whether the text asks the compiler for its own file's name, in a way that the text does not show.
    pub asks_for_file_name: bool,
    pub reads_unlisted_files: bool,
}

/// Returns the reason why every compile must run on this host, if the environment gives one.
pub fn why_local() -> Option<String> {
    LOCAL_VARIABLES.iter().find(|name| env::var_os(name).is_some()).map(|name| format!("{name} is set"))
}

impl Scan {
    /// Returns `None` if the compiler is not GCC or Clang, or if it fails.
    pub fn run(arguments: &Arguments, project: &Project) -> io::Result<Option<Self>> {
        let Ok(program) = which::which(&arguments.compiler) else { return Ok(None) };
        let Some(program) = project.cwd.join(program).to_str().map(String::from) else { return Ok(None) };
        let identity = Command::new("/bin/sh").args(["-c", IDENTIFY_SCRIPT, "sh", &program]).output()?;
        let compiler = String::from_utf8_lossy(&identity.stdout).trim().to_owned();
        let Some((text, listed, search_path)) =
            identity.status.success().then(|| preprocess(&program, arguments)).transpose()?.flatten()
        else {
            return Ok(None);
        };

        let environment = environment();
        let from_variables = INCLUDE_VARIABLES
            .iter()
            .filter_map(|name| environment.get(*name))
            .flat_map(|list| list.split(':'));
        let mut include_dirs: Vec<_> =
            arguments.include_dirs.iter().cloned().chain(from_variables.map(String::from)).collect();
        let absolute = |path: &str| normalized(&project.cwd.join(path));
        let named: BTreeSet<_> = include_dirs.iter().map(|dir| absolute(dir)).collect();
        let built_in = search_path.iter().filter(|dir| !named.contains(&normalized(&project.cwd.join(dir))));
        let built_in: Vec<_> =
            built_in.flat_map(|dir| [Some(normalized(dir)), dir.canonicalize().ok()]).flatten().collect();
        let is_workers_own = |path: &str| {
            let path = absolute(path);
            built_in.iter().any(|dir| path.starts_with(dir)) || is_system(&path) && !project.holds(&path)
        };
        include_dirs.retain(|dir| !is_workers_own(dir) && project.cwd.join(dir).is_dir());

        let names_project =
            |data: &[u8]| project.spellings().any(|root| memmem::find(data, root.as_bytes()).is_some());
        let (mut files, mut holds_project_path) = (BTreeMap::new(), names_project(&text));
        for path in listed {
            let Ok(data) = (!is_workers_own(&path)).then(|| fs::read(&path)).transpose() else {
                return Ok(None);
            };
            holds_project_path |= data.as_deref().is_some_and(names_project);
            files.insert(path, data.map(|data| DigestFunction::Sha256.digest(&data)));
        }
        let has_any =
            |words: &[&str]| words.iter().any(|word| memmem::find(&text, word.as_bytes()).is_some());
        Ok(Some(Self {
            // Clang names a lambda's type after the file that it is in.
            asks_for_file_name: has_any(&["__builtin_FILE", "__builtin_source_location"])
                || compiler.contains("clang") && has_any(&["__PRETTY_FUNCTION__", "__FUNCSIG__"]),
            reads_unlisted_files: has_any(&[".incbin", ".include \\\""]),
            subcommands: subcommands(&program, arguments)?,
            text: DigestFunction::Sha256.digest(&text),
            program,
            compiler,
            files,
            include_dirs,
            environment,
            holds_project_path,
        }))
    }
}

/// Runs the preprocessor. Returns `None` if it fails.
fn preprocess(program: &str, arguments: &Arguments) -> io::Result<Option<Preprocessed>> {
    let command = || {
        let mut command = Command::new(program);
        command.args(&arguments.common).args(["-E", "-P", "-w"]).env("LC_ALL", "C").stdin(Stdio::null());
        command
    };
    let (own_depfile, mut log, mut scan) =
        (tempfile::NamedTempFile::new()?, tempfile::tempfile()?, command());
    if arguments.full_depfile.is_some() {
        scan.args(&arguments.depfile_flags);
    } else {
        scan.args(["-MD", "-MT", "object", "-MF"]).arg(own_depfile.path());
    }
    let (mut child, mut text) =
        (scan.arg("-v").stdout(Stdio::piped()).stderr(log.try_clone()?).spawn()?, Vec::new());
    child.stdout.take().map(|stdout| stdout.take(MAX_TEXT_BYTES).read_to_end(&mut text)).transpose()?;
    let mut succeeded = child.wait()?.success();
    if succeeded && arguments.full_depfile.is_none() && !arguments.depfile_flags.is_empty() {
        succeeded = command()
            .args(&arguments.depfile_flags)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .status()?
            .success();
    }
    let depfile = arguments.full_depfile.as_ref().map_or(own_depfile.path(), Path::new);
    let listed = fs::read_to_string(depfile).ok().and_then(|rule| depfile::prerequisites(&rule));
    let mut verbose = Vec::new();
    log.rewind().and_then(|()| log.read_to_end(&mut verbose))?;
    let verbose = String::from_utf8_lossy(&verbose);
    let search_path = verbose.lines().skip_while(|line| !line.starts_with("#include <...>")).skip(1);
    let search_path = search_path.map_while(|line| line.strip_prefix(' ')).map(PathBuf::from).collect();
    Ok(listed.filter(|_| succeeded).map(|listed| (text, listed, search_path)))
}

/// Asks the compiler's driver what it would run. The worker's script filters the answer in the same way.
fn subcommands(program: &str, arguments: &Arguments) -> io::Result<String> {
    let mut command = Command::new(program);
    command.args(&arguments.common).args(["-###", "-pipe", "-o", &arguments.object, "-c"]);
    let printed = command.env("LC_ALL", "C").env_remove("COLUMNS").output()?.stderr;
    let printed = String::from_utf8_lossy(&printed).replace(['"', '\\'], "");
    Ok(printed.split_inclusive('\n').filter(|line| line.starts_with(' ')).collect())
}

/// Returns the variables of this process that change a compile.
fn environment() -> BTreeMap<String, String> {
    let value = |name| env::var(name).ok().filter(|value| !value.is_empty());
    // The locale decides which quotation marks GCC prints. Only its encoding is kept, so that more people share results.
    let locale =
        ["LC_ALL", "LC_CTYPE", "LANG"].into_iter().find_map(value).unwrap_or_default().to_ascii_lowercase();
    let locale =
        (locale.contains("utf-8") || locale.contains("utf8")).then(|| ("LC_ALL".into(), "C.UTF-8".into()));
    let passed = INCLUDE_VARIABLES.into_iter().chain(["SOURCE_DATE_EPOCH"]);
    passed.filter_map(|name| Some((name.into(), value(name)?))).chain(locale).collect()
}
