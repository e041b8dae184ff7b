//! Reads the command line of GCC or Clang.

use std::{ffi::OsString, path::Path};

const SOURCE_SUFFIXES: [&str; 7] = ["c", "cc", "cp", "cpp", "cxx", "c++", "C"];
/// These flags name a directory of headers, in the same argument or in the next.
const INCLUDE_FLAGS: [&str; 4] = ["-I", "-isystem", "-iquote", "-idirafter"];
/// These other flags take the next argument as their value.
const FLAGS_WITH_VALUE: [&str; 20] = [
    "--param",
    "--sysroot",
    "-B",
    "-D",
    "-L",
    "-MJ",
    "-U",
    "-Xassembler",
    "-Xclang",
    "-Xlinker",
    "-Xpreprocessor",
    "-arch",
    "-imacros",
    "-include",
    "-include-pch",
    "-isysroot",
    "-l",
    "-mllvm",
    "-target",
    "-x",
];
/// With one of these flags, the command makes no object.
const OTHER_MODES: [&str; 7] = ["-E", "-S", "-M", "-MM", "-###", "-fsyntax-only", "-emit-pch"];
/// A flag that starts with one of these reads or writes a file that the farm would not know of, or prints or records
/// something of this very run.
const LOCAL_PREFIXES: [&str; 41] = [
    "@",
    "--config",
    "--save-temps",
    "--serialize-diagnostics",
    "--specs",
    "-B",
    "-H",
    "-MJ",
    "-Wa,--MD",
    "-Wa,-MD",
    "-Wa,-a",
    "-Wp,-M",
    "-aux",
    "-dump",
    "-fauto-profile",
    "-fcallgraph-info",
    "-fdeps",
    "-fdiagnostics-add-output",
    "-fdiagnostics-format=sarif",
    "-fdump",
    "-fembed-bitcode",
    "-fmodule",
    "-fopt-info",
    "-foptimization-record",
    "-fpass-plugin",
    "-fplugin",
    "-fprofile-instr-use",
    "-fprofile-sample-use",
    "-fprofile-use",
    "-fbranch-probabilities",
    "-frecord-command-line",
    "-fsave-optimization",
    "-fthin-link",
    "-ftime-",
    "-grecord-command-line",
    "-include-pch",
    "-load",
    "-save-temps",
    "-specs",
    "-v",
    "-wrapper",
];
/// A flag that starts with one of these may put the checkout's path in an output, in a form that cannot be found there.
const PATH_PREFIXES: [&str; 13] = [
    "--coverage",
    "-Wa,--compress",
    "-fcoverage",
    "-flto",
    "-fmessage-length",
    "-fprofile",
    "-frecord",
    "-fsanitize",
    "-fstack-usage",
    "-ftest-coverage",
    "-funique-internal",
    "-gsplit-dwarf",
    "-gz",
];
/// Each of these flags writes a second file beside the object, with this suffix.
const SIDE_OUTPUTS: [(&str, &str); 4] =
    [("--coverage", "gcno"), ("-ftest-coverage", "gcno"), ("-fstack-usage", "su"), ("-gsplit-dwarf", "dwo")];

/// A command that compiles one source to one object.
#[derive(Debug, Default)]
pub struct Arguments {
    pub compiler: OsString,
    /// These are all the arguments in their order, but for `-c`, the output and those about the depfile.
    pub common: Vec<String>,
    pub source: String,
    pub object: String,
    /// These flags write the user's depfile, and name it and its target outright.
    pub depfile_flags: Vec<String>,
    /// This is the path of the user's depfile, if it lists the system's headers too.
    pub full_depfile: Option<String>,
    pub include_dirs: Vec<String>,
}

impl Arguments {
    /// Returns `None` unless `command` compiles one C or C++ file to an object file.
    pub fn parse(command: &[OsString]) -> Option<Self> {
        // The farm takes the place of a compiler cache. LLVM's build sets ccache's variables before its name.
        let is_cache = |word: &&OsString| {
            let name = Path::new(word).file_name().unwrap_or_default().to_string_lossy();
            ["ccache", "sccache", "env"].contains(&&*name) || word.to_string_lossy().starts_with("CCACHE_")
        };
        let (compiler, rest) = command[command.iter().take_while(is_cache).count()..].split_first()?;
        let mut rest: Vec<_> = rest.iter().map(|argument| argument.to_str()).collect::<Option<_>>()?;
        // CMake names Clang's precompiled header and then the header itself, which gives the same code alone.
        if let Some(at) = rest
            .windows(6)
            .position(|six| matches!(six, ["-Xclang", "-include-pch", _, _, "-Xclang", "-include"]))
        {
            rest.drain(at..at + 4);
        }
        let mut parsed = Self { compiler: compiler.clone(), ..Self::default() };
        let (mut rest, mut stops_at_object, mut object, mut depfile) = (rest.into_iter(), false, None, None);
        while let Some(argument) = rest.next() {
            let mut value_of = |flag| match argument.strip_prefix(flag)? {
                "" => rest.next(),
                joined => Some(joined),
            };
            if let Some(path) = value_of("-o") {
                object = Some(path);
            } else if let Some(path) = value_of("-MF") {
                depfile = Some(path);
            } else if let Some((flag, target)) =
                ["-MT", "-MQ"].into_iter().find_map(|flag| Some((flag, value_of(flag)?)))
            {
                parsed.depfile_flags.extend([flag.into(), target.into()]);
            } else if let Some((flag, dir)) =
                INCLUDE_FLAGS.into_iter().find_map(|flag| Some((flag, value_of(flag)?)))
            {
                parsed
                    .common
                    .extend([argument.into()].into_iter().chain((argument == flag).then(|| dir.into())));
                parsed.include_dirs.push(dir.into());
            } else if argument == "-c" {
                stops_at_object = true;
            } else if ["-MD", "-MMD", "-MP"].contains(&argument) {
                parsed.depfile_flags.push(argument.into());
            } else if FLAGS_WITH_VALUE.contains(&argument) {
                parsed.common.extend([argument.into(), rest.next()?.into()]);
            } else {
                // A second input, as in a link, makes this no compile of one file.
                if !argument.starts_with(['-', '@'])
                    && !std::mem::replace(&mut parsed.source, argument.into()).is_empty()
                {
                    return None;
                }
                parsed.common.push(argument.into());
            }
        }
        let source = Path::new(&parsed.source);
        let default_object = Path::new(source.file_name()?).with_extension("o");
        parsed.object = object.or(default_object.to_str())?.into();
        let is_compile = stops_at_object
            && SOURCE_SUFFIXES.contains(&source.extension()?.to_str()?)
            && parsed.object != "-"
            && !parsed.object.starts_with("/dev/")
            && parsed.makes_object_of_c();
        parsed.name_depfile(depfile);
        is_compile.then_some(parsed)
    }

    /// Returns the reason why the compile must run on this host, if a flag gives one.
    pub fn why_local(&self) -> Option<String> {
        let is_local = |flag: &&String| {
            LOCAL_PREFIXES.iter().any(|prefix| flag.starts_with(prefix))
                || flag.starts_with("-m") && flag.ends_with("=native")
        };
        self.common.iter().find(is_local).map(|flag| format!("it has the flag {flag}"))
    }

    /// Returns whether the outputs may depend on the checkout's path, whatever the source says and however paths are mapped.
    pub fn may_hide_paths(&self) -> bool {
        self.common.iter().any(|flag| PATH_PREFIXES.iter().any(|prefix| flag.starts_with(prefix)))
    }

    pub fn has_debug_info(&self) -> bool {
        let is_level = |flag: &&String| {
            flag.starts_with("-g") && !flag.starts_with("-gno-") && !flag.starts_with("-gcc")
        };
        self.common.iter().rfind(is_level).is_some_and(|flag| flag != "-g0")
    }

    /// Lists the directories that `-ffile-prefix-map`, or the same flag for `kind`, maps to another name.
    pub fn mapped_prefixes(&self, kind: &str) -> Vec<&str> {
        let maps = self.common.iter().filter_map(|flag| flag.strip_prefix("-f")?.split_once("-prefix-map="));
        maps.filter(move |(own, _)| ["file", kind].contains(own))
            .filter_map(|(_, map)| Some(map.split_once('=')?.0))
            .collect()
    }

    /// Lists the object, and then the other files that the compile may write, but for the depfile.
    pub fn outputs(&self) -> Vec<String> {
        let suffixes =
            SIDE_OUTPUTS.iter().filter(|(prefix, _)| self.common.iter().any(|flag| flag.starts_with(prefix)));
        let mut outputs = vec![self.object.clone()];
        outputs.extend(suffixes.map(|(_, suffix)| self.beside_object(suffix)));
        outputs.dedup();
        outputs
    }

    fn makes_object_of_c(&self) -> bool {
        let separate = self.common.windows(2).filter(|pair| pair[0] == "-x").map(|pair| &*pair[1]);
        let joined =
            self.common.iter().filter_map(|flag| flag.strip_prefix("-x").filter(|rest| !rest.is_empty()));
        separate.chain(joined).all(|language| ["c", "c++"].contains(&language))
            && !self.common.iter().any(|flag| OTHER_MODES.contains(&&**flag))
    }

    /// Adds the depfile's name and target where the compiler would take them from the object's name.
    fn name_depfile(&mut self, depfile: Option<&str>) {
        let has = |flag| self.depfile_flags.iter().any(|own| own == flag);
        let (is_full, is_partial, has_target) = (has("-MD"), has("-MMD"), has("-MT") || has("-MQ"));
        if !is_full && !is_partial {
            return self.depfile_flags.clear();
        }
        let depfile = depfile.map_or_else(|| self.beside_object("d"), String::from);
        self.full_depfile = (!is_partial).then(|| depfile.clone());
        self.depfile_flags.extend(["-MF".into(), depfile]);
        self.depfile_flags
            .extend((!has_target).then(|| ["-MQ".into(), self.object.clone()]).into_iter().flatten());
    }

    fn beside_object(&self, suffix: &str) -> String {
        Path::new(&self.object).with_extension(suffix).to_string_lossy().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Option<Arguments> {
        Arguments::parse(&line.split(' ').map(OsString::from).collect::<Vec<_>>())
    }

    #[test]
    fn a_compile_is_split_into_its_parts() {
        for (line, common, outputs, depfile_flags) in [
            ("env CCACHE_CPP2=yes /usr/bin/ccache gcc -c a.c", "a.c", "a.o", ""),
            (
                "c++ -I inc -O2 -MD -MT a.o -MF a.o.d -o a.o -c a.cc",
                "-I inc -O2 a.cc",
                "a.o",
                "-MD -MT a.o -MF a.o.d",
            ),
            (
                "gcc -c src/a.c -MMD -MP -include b.c",
                "src/a.c -include b.c",
                "a.o",
                "-MMD -MP -MF a.d -MQ a.o",
            ),
            (
                "gcc -gsplit-dwarf --coverage -c a.c -oout/a.c.o",
                "-gsplit-dwarf --coverage a.c",
                "out/a.c.o out/a.c.gcno out/a.c.dwo",
                "",
            ),
            (
                "clang -Xclang -include-pch -Xclang p.pch -Xclang -include -Xclang p.h -c a.c",
                "-Xclang -include -Xclang p.h a.c",
                "a.o",
                "",
            ),
        ] {
            let parsed = parse(line).unwrap();
            let parts =
                [&parsed.common, &parsed.outputs(), &parsed.depfile_flags].map(|words| words.join(" "));
            assert_eq!(
                (parts, parsed.why_local()),
                ([common, outputs, depfile_flags].map(String::from), None)
            );
        }
    }

    #[test]
    fn other_commands_are_no_compiles() {
        for line in [
            "c++ a.o b.o -o a",
            "c++ a.cc -o a",
            "c++ -c a.cc b.cc",
            "c++ -c a.cc -E",
            "c++ -c a.cc -o /dev/null",
            "c++ -x c++-header -c pch.cxx -o pch.gch",
            "gfortran -c a.f90",
            "nvcc -x cu -c a.cc",
            "ar qc liba.a a.o",
            "c++ -c a.cc -include",
            "c++",
            "distcc c++ -c a.cc",
            "env CPATH=a c++ -c a.cc",
        ] {
            assert!(parse(line).is_none(), "{line}");
        }
    }

    #[test]
    fn some_flags_keep_a_compile_on_this_host() {
        for flag in
            ["-march=native", "@flags.rsp", "-fprofile-use=a", "-fmodules-ts", "-Wp,-MD,a.d", "-ftime-trace"]
        {
            assert_eq!(
                parse(&format!("c++ {flag} -c a.cc")).unwrap().why_local(),
                Some(format!("it has the flag {flag}"))
            );
        }
    }
}
