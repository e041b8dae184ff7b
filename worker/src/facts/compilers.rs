//! Detects the C and C++ compilers that actions find, and what a Bazel toolchain must know of them.

use std::path::{Component, Path, PathBuf};

use headroom_proto::{
    platform::{Elf, TOOLS, newest},
    v1::Compiler,
};

use super::{
    libraries::Libraries,
    probe::{Probe, ProgramOutput, text_after, version_in_macros},
};

/// The programs that can be installed under a compiler's name, and then run the next compiler in PATH.
const COMPILER_WRAPPERS: [&str; 4] = ["ccache", "sccache", "distcc", "icecc"];

/// Finds at most one compiler of each kind: the one that CC names, and then the first gcc and clang in PATH. Adds a
/// message to `broken` for each compiler that does not run.
pub fn find(probe: &Probe, arch: &str, libraries: &Libraries, broken: &mut Vec<String>) -> Vec<Compiler> {
    let named = probe.env.get("CC").map(|name| (name, named_compiler(probe, name)));
    if let Some((name, None)) = named {
        broken.push(format!("CC is {name:?}, which is not a program in the actions' PATH"));
    }
    let named = named.and_then(|(_, path)| path).map(|path| ("", path));
    let mut in_path: Vec<_> = ["gcc", "clang"]
        .into_iter()
        .filter_map(|kind| Some((find_in_path(probe, arch, kind)?, kind)))
        .collect();
    in_path.sort_by_key(|((path_index, _), _)| *path_index);

    let mut found: Vec<Compiler> = Vec::new();
    for (kind, path) in named.into_iter().chain(in_path.into_iter().map(|((_, path), kind)| (kind, path))) {
        if found.iter().any(|compiler| compiler.kind == kind) {
            continue;
        }
        match describe(probe, &path, libraries) {
            Ok(compiler) if found.iter().all(|other| other.kind != compiler.kind) => found.push(compiler),
            Ok(_) => {}
            Err(reason) => broken.push(format!("{} does not work for actions: {reason}", path.display())),
        }
    }
    found
}

/// Finds the compiler in a value of CC, such as `gcc`, `/opt/bin/gcc` or `ccache gcc`.
fn named_compiler(probe: &Probe, value: &str) -> Option<PathBuf> {
    let after_wrapper = value.trim().split_once(' ').filter(|(first, _)| is_wrapper(Path::new(first)));
    let name = after_wrapper.map_or(value, |(_, rest)| rest).trim();
    let link = probe.program(name)?;
    let in_path = probe.directories("PATH").into_iter().filter_map(|dir| Some(dir.join(link.file_name()?)));
    [link.clone()].into_iter().chain(in_path).find(|path| is_real_compiler(probe, path))
}

fn is_wrapper(path: &Path) -> bool {
    path.file_name().is_some_and(|name| COMPILER_WRAPPERS.iter().any(|known| name == *known))
}

fn is_real_compiler(probe: &Probe, path: &Path) -> bool {
    probe.is_program(path) && !probe.resolve(path).is_some_and(|real| is_wrapper(&real))
}

/// Finds the first compiler of `kind` in PATH, and the index of its directory there. conda's compilers have only names
/// such as `x86_64-conda-linux-gnu-gcc`, and Debian's clang may have only `clang-16`.
pub fn find_in_path(probe: &Probe, arch: &str, kind: &str) -> Option<(usize, PathBuf)> {
    let (start, end) = (format!("{}-", arch.replace("ppc64le", "powerpc64le")), format!("-{kind}"));
    probe.directories("PATH").iter().enumerate().find_map(|(path_index, dir)| {
        let other_name = || {
            let names = probe.list(dir);
            let prefixed = names.iter().find(|name| name.starts_with(&start) && name.ends_with(&end));
            let number = |name: &String| name.strip_prefix(kind)?.strip_prefix('-')?.parse::<u32>().ok();
            let numbered = names.iter().filter(|name| number(name).is_some()).max_by_key(|name| number(name));
            prefixed.or(numbered).map(|name| dir.join(name))
        };
        let runnable = |path: &PathBuf| is_real_compiler(probe, path);
        Some((path_index, Some(dir.join(kind)).filter(runnable).or_else(other_name).filter(runnable)?))
    })
}

fn describe(probe: &Probe, path: &Path, libraries: &Libraries) -> Result<Compiler, String> {
    let query = |language| probe.run(path, &[language, "-E", "-dM", "-v", "/dev/null"]);
    let cxx = query("-xc++").filter(|output| output.succeeded);
    let compiles_cxx = cxx.is_some();
    let output = cxx.or_else(|| query("-xc")).ok_or("it does not start, or does not answer")?;
    let text = output.text;
    let clang = version_in_macros(&text, ["__clang_major__", "__clang_minor__", "__clang_patchlevel__"]);
    let gcc = || version_in_macros(&text, ["__GNUC__", "__GNUC_MINOR__", "__GNUC_PATCHLEVEL__"]);
    let (kind, version) = (clang.map(|version| ("clang", version)).or_else(|| Some(("gcc", gcc()?))))
        .ok_or_else(|| text.lines().last().unwrap_or("it says nothing").to_owned())?;

    let include_directories = include_directories(probe, path, kind, &text);
    let (linker, linker_has_push_state) = linker(probe, path);
    let banner = text.lines().find(|line| line.contains(&format!("{kind} version ")));
    let tools = TOOLS
        .into_iter()
        .filter_map(|name| Some((name.into(), tool(probe, path, name)?.display().to_string())));
    Ok(Compiler {
        kind: kind.into(),
        path: path.display().to_string(),
        version,
        banner: banner.unwrap_or_default().trim().into(),
        target: text_after(&text, "Target: ").unwrap_or_default().into(),
        include_directories,
        tools: tools.collect(),
        compiles_cxx,
        unloaded_runtime: unloaded_runtime(probe, path, libraries).unwrap_or_default(),
        linker: linker.into(),
        linker_has_push_state,
    })
}

/// Asks the compiler for every directory whose headers it may read. `verbose` is its output under `-v` alone.
fn include_directories(probe: &Probe, path: &Path, kind: &str, verbose: &str) -> Vec<String> {
    // The toolchain passes this option, which changes how the compiler spells its own directories.
    let no_canonical_paths =
        if kind == "gcc" { "-fno-canonical-system-headers" } else { "-no-canonical-prefixes" };
    let mut queries = vec![vec!["-xc", no_canonical_paths], vec!["-xc++", no_canonical_paths]];
    queries.extend((kind == "clang").then(|| vec!["-xc++", no_canonical_paths, "-stdlib=libc++"]));
    let query = |options: Vec<&str>| probe.run(path, &[&options[..], &["-E", "-v", "/dev/null"]].concat());
    let outputs: Vec<_> = queries.into_iter().filter_map(query).map(|output| output.text).collect();

    let mut listed = Vec::new();
    for text in [verbose].into_iter().chain(outputs.iter().map(String::as_str)) {
        let list = text.split_once("#include <...> search starts here:").map_or("", |(_, rest)| rest);
        listed.extend(list.lines().skip(1).map_while(|line| line.strip_prefix(' ')).map(PathBuf::from));
    }
    if kind == "clang" {
        // The sanitizers' ignore lists are in the resource directory, and clang reports them as it does headers.
        let printed = probe
            .run(path, &[no_canonical_paths, "-print-resource-dir"])
            .and_then(ProgramOutput::if_succeeded);
        listed.extend(printed.map(|dir| Path::new(dir.trim()).join("share")));
    }
    let mut found = Vec::new();
    // Bazel compares text, and a compiler may report a header by either path.
    for dir in listed.iter().flat_map(|dir| [Some(normalize(dir)), probe.resolve(dir)]).flatten() {
        let dir = dir.display().to_string();
        if dir.starts_with('/') && !found.contains(&dir) {
            found.push(dir);
        }
    }
    found
}

/// Chooses the linker as Bazel's own toolchain does. Returns its name, and whether it supports `--push-state`.
fn linker(probe: &Probe, compiler: &Path) -> (&'static str, bool) {
    let search = format!("-B{}", compiler.parent().unwrap_or(compiler).display());
    let links = |name: &str, options: &str| {
        let choice = format!("-fuse-ld={name}");
        let mut arguments =
            vec![&*search, options, "-shared", "-nostdlib", "-xc", "/dev/null", "-o", "/dev/null"];
        arguments.extend((!name.is_empty()).then_some(&*choice));
        probe.run(compiler, &arguments).is_some_and(|output| output.succeeded)
    };
    let name =
        ["lld", "gold"].into_iter().find(|name| links(name, "-Wl,--start-lib,--end-lib")).unwrap_or("");
    (name, links(name, "-Wl,--push-state,--pop-state"))
}

fn normalize(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => _ = plain.pop(),
            part => plain.push(part),
        }
    }
    plain
}

/// Finds the tool `name`, such as `ar`, preferring one that is installed beside the compiler.
fn tool(probe: &Probe, compiler: &Path, name: &str) -> Option<PathBuf> {
    let own_name = compiler.file_name()?.to_str()?;
    let prefix =
        ["gcc", "clang", "cc"].iter().find_map(|kind| Some(own_name.rsplit_once(kind)?.0)).unwrap_or("");
    let beside = |name: String| Some(compiler.with_file_name(name)).filter(|path| probe.is_program(path));
    let own = beside(format!("{prefix}{name}")).or_else(|| beside(name.into()));
    // Bazel's own toolchain takes the one in PATH, even for clang.
    own.or_else(|| probe.program(name)).or_else(|| beside(format!("llvm-{name}")))
}

/// Returns the directory of the compiler's libstdc++ if that is newer than the one that the loader finds. This happens
/// with a compiler from an environment module, unless `LD_LIBRARY_PATH` is set.
fn unloaded_runtime(probe: &Probe, compiler: &Path, libraries: &Libraries) -> Option<String> {
    let printed = probe.run(compiler, &["-print-file-name=libstdc++.so"])?.if_succeeded()?;
    let own = probe.resolve(printed.trim())?;
    let version = newest(&Elf::read(probe.open(&own)?)?.defines, "GLIBCXX");
    (version > libraries.newest("libstdc++.so.6", "GLIBCXX")).then_some(own.parent()?.display().to_string())
}
