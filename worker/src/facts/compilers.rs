//! The C and C++ compilers that actions find, and what a Bazel toolchain must know of them.

use std::path::{Component, Path, PathBuf};

use headroom_proto::{
    platform::{Elf, TOOLS, newest},
    v1::Compiler,
};

use super::{
    libraries::Libraries,
    probe::{Probe, after, version_in_macros},
};

/// What CC names, then the first gcc and clang in PATH: one of each kind. `broken` gets those that
/// do not run, and why.
pub fn find(probe: &Probe, arch: &str, libraries: &Libraries, broken: &mut Vec<String>) -> Vec<Compiler> {
    let named = probe.env.get("CC").map(|name| (name, probe.program(name.trim())));
    if let Some((name, None)) = named {
        broken.push(format!("CC is {name:?}, which is not a program in the actions' PATH"));
    }
    let named = named.and_then(|(_, path)| path).map(|path| ("", path));
    let mut in_path: Vec<_> =
        ["gcc", "clang"].into_iter().filter_map(|kind| Some((first(probe, arch, kind)?, kind))).collect();
    in_path.sort_by_key(|((place, _), _)| *place);

    let mut found: Vec<Compiler> = Vec::new();
    for (kind, path) in named.into_iter().chain(in_path.into_iter().map(|((_, path), kind)| (kind, path))) {
        if found.iter().any(|compiler| compiler.kind == kind) {
            continue;
        }
        match describe(probe, &path, libraries) {
            Ok(compiler) if found.iter().all(|other| other.kind != compiler.kind) => found.push(compiler),
            Ok(_) => {}
            Err(why) => broken.push(format!("{} does not work for actions: {why}", path.display())),
        }
    }
    found
}

/// With its directory's place in PATH. conda's compilers have only names such as
/// `x86_64-conda-linux-gnu-gcc`, and Debian's clang may have only `clang-16`.
pub fn first(probe: &Probe, arch: &str, kind: &str) -> Option<(usize, PathBuf)> {
    let (start, end) = (format!("{}-", arch.replace("ppc64le", "powerpc64le")), format!("-{kind}"));
    probe.directories("PATH").iter().enumerate().find_map(|(place, dir)| {
        let other_name = || {
            let names = probe.list(dir);
            let prefixed = names.iter().find(|name| name.starts_with(&start) && name.ends_with(&end));
            let number = |name: &String| name.strip_prefix(kind)?.strip_prefix('-')?.parse::<u32>().ok();
            let numbered = names.iter().filter(|name| number(name).is_some()).max_by_key(|name| number(name));
            prefixed.or(numbered).map(|name| dir.join(name))
        };
        let runnable = |path: &PathBuf| probe.is_program(path);
        Some((place, Some(dir.join(kind)).filter(runnable).or_else(other_name).filter(runnable)?))
    })
}

fn describe(probe: &Probe, path: &Path, libraries: &Libraries) -> Result<Compiler, String> {
    let ask = |language| probe.run(path, &[language, "-E", "-dM", "-v", "/dev/null"]);
    let cxx = ask("-xc++").filter(|said| said.succeeded);
    let compiles_cxx = cxx.is_some();
    let said = cxx.or_else(|| ask("-xc")).ok_or("it does not start, or does not answer")?;
    let text = said.text;
    let clang = version_in_macros(&text, ["__clang_major__", "__clang_minor__", "__clang_patchlevel__"]);
    let gcc = || version_in_macros(&text, ["__GNUC__", "__GNUC_MINOR__", "__GNUC_PATCHLEVEL__"]);
    let (kind, version) = (clang.map(|version| ("clang", version)).or_else(|| Some(("gcc", gcc()?))))
        .ok_or_else(|| text.lines().last().unwrap_or("it says nothing").to_owned())?;

    let listed = text.split_once("#include <...> search starts here:").map_or("", |(_, rest)| rest);
    let listed = listed.lines().skip(1).map_while(|line| line.strip_prefix(' '));
    let mut include_directories = Vec::new();
    // Bazel compares text, and a compiler may report a header by either path.
    for dir in listed.flat_map(|dir| [Some(without_dots(Path::new(dir))), probe.resolve(dir)]).flatten() {
        let dir = dir.display().to_string();
        if dir.starts_with('/') && !include_directories.contains(&dir) {
            include_directories.push(dir);
        }
    }
    let banner = text.lines().find(|line| line.contains(&format!("{kind} version ")));
    let tools = TOOLS
        .into_iter()
        .filter_map(|name| Some((name.into(), tool(probe, path, name)?.display().to_string())));
    Ok(Compiler {
        kind: kind.into(),
        path: path.display().to_string(),
        version,
        banner: banner.unwrap_or_default().trim().into(),
        target: after(&text, "Target: ").unwrap_or_default().into(),
        include_directories,
        tools: tools.collect(),
        compiles_cxx,
        unloaded_runtime: unloaded_runtime(probe, path, libraries).unwrap_or_default(),
    })
}

fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => _ = plain.pop(),
            part => plain.push(part),
        }
    }
    plain
}

/// The compiler's own, if it has one beside it.
fn tool(probe: &Probe, compiler: &Path, name: &str) -> Option<PathBuf> {
    let own_name = compiler.file_name()?.to_str()?;
    let prefix =
        ["gcc", "clang", "cc"].iter().find_map(|kind| Some(own_name.rsplit_once(kind)?.0)).unwrap_or("");
    let beside = [format!("{prefix}{name}"), name.into(), format!("llvm-{name}")]
        .map(|name| compiler.with_file_name(name));
    beside.into_iter().find(|path| probe.is_program(path)).or_else(|| probe.program(name))
}

/// What a module's compiler links against is not what the loader finds, unless it is told.
fn unloaded_runtime(probe: &Probe, compiler: &Path, libraries: &Libraries) -> Option<String> {
    let printed = probe.run(compiler, &["-print-file-name=libstdc++.so"])?.if_succeeded()?;
    let own = probe.resolve(printed.trim())?;
    let version = newest(&Elf::read(probe.open(&own)?)?.defines, "GLIBCXX");
    (version > libraries.newest("libstdc++.so.6", "GLIBCXX")).then_some(own.parent()?.display().to_string())
}
