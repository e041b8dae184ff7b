//! Recognising, in a failed action's output, that the platform is to blame.

use std::sync::LazyLock;

use regex::{Captures, Regex};

#[derive(Debug, PartialEq, Eq)]
pub enum Symptom {
    SymbolVersion {
        library: String,
        version: String,
        needed_by: String,
    },
    Library(String),
    /// The text names the file, if the output did.
    Architecture(String),
    Instruction,
    Crash,
    Interpreter(String),
    Tool(String),
    GpuArchitecture(String),
    /// The text is nvcc's own.
    HostCompiler(String),
    NoGpu,
    Network,
}

type Reader = fn(&Captures) -> Symptom;

/// The more particular come first. Each pattern's groups are all that is kept of the output.
const PATTERNS: [(&str, Reader); 11] = [
    (r"(\S+): version [`']([\w.]+)' not found(?: \(required by ([^)\n]+)\))?", |found| {
        Symptom::SymbolVersion {
            library: group(found, 1),
            version: group(found, 2),
            needed_by: group(found, 3),
        }
    }),
    (r"(?:shared libraries|Error): ([^\s:]+): cannot open shared object file", |found| {
        Symptom::Library(first(found))
    }),
    (
        r"(?m)cannot run (\S+): .*another architecture|(\S+): (?:cannot execute binary file|Exec format error)|(\S+): wrong ELF class|(\S+): Relocations in generic ELF|([^\s:]+): (?:error adding symbols: )?file in wrong format|(\S+): incompatible target|(\S+) is incompatible with elf",
        |found| Symptom::Architecture(first(found)),
    ),
    (
        r"Unsupported gpu architecture '([\w.]+)'|Value '(sm_\w+)' is not defined for option 'gpu-|(?i:unsupported CUDA gpu architecture): (\w+)",
        |found| Symptom::GpuArchitecture(first(found)),
    ),
    (r"unsupported (?:GNU|clang) version! ([^!\n]*?)(?:!|\. |\n)", |found| {
        Symptom::HostCompiler(first(found))
    }),
    (
        r"its interpreter (\S+) is |([^\s:]+): bad interpreter|env: [‘']?([^\s:’']+)[’']?: No such file",
        |found| Symptom::Interpreter(first(found)),
    ),
    (
        r"(?m)headroom: (\S+): no such program|headroom: cannot run (\S+): No such file|([^\s:]+): command not found|: (?:line )?\d+: (?:exec: )?([^\s:]+): (?:not found|cannot execute: required file not found)$|(?:cannot execute|error trying to exec) [‘']([^’']+)[’']",
        |found| Symptom::Tool(first(found)),
    ),
    (r"no CUDA-capable device is detected|CUDA_ERROR_NO_DEVICE", |_| Symptom::NoGpu),
    (r"Network is unreachable|Temporary failure in name resolution|Could not resolve host", |_| {
        Symptom::Network
    }),
    (r"Illegal instruction", |_| Symptom::Instruction),
    (r"Segmentation fault", |_| Symptom::Crash),
];

static COMPILED: LazyLock<Vec<(Regex, Reader)>> = LazyLock::new(|| {
    PATTERNS.iter().filter_map(|(pattern, read)| Some((Regex::new(pattern).ok()?, *read))).collect()
});

/// bash says this of a file that it cannot redirect too, and only the exit code tells them apart.
static NO_SUCH_FILE: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"line \d+: (?:exec: )?([^\s:]+): No such file").ok());
const NO_SUCH_PROGRAM: i32 = 127;
/// A shell's codes for the programs that SIGILL and SIGSEGV end.
const ILLEGAL_INSTRUCTION: i32 = 132;
const SEGMENTATION_FAULT: i32 = 139;

impl Symptom {
    pub fn find(exit_code: i32, output: &str) -> Option<Self> {
        let said = COMPILED.iter().find_map(|(pattern, read)| Some(read(&pattern.captures(output)?)));
        said.or_else(|| match exit_code {
            NO_SUCH_PROGRAM => Some(Self::Tool(first(&NO_SUCH_FILE.as_ref()?.captures(output)?))),
            ILLEGAL_INSTRUCTION => Some(Self::Instruction),
            SEGMENTATION_FAULT => Some(Self::Crash),
            _ => None,
        })
    }
}

fn group(found: &Captures, number: usize) -> String {
    let text = found.get(number).map_or("", |text| text.as_str());
    format!("{text:.240}").replace(char::is_control, "?")
}

fn first(found: &Captures) -> String {
    (1..found.len()).map(|number| group(found, number)).find(|text| !text.is_empty()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::{Symptom::*, *};

    /// The end-to-end tests get the commoner ones from real programs.
    #[test]
    fn reads_what_other_systems_say() {
        assert_eq!(COMPILED.len(), PATTERNS.len());
        let check = |output: &str, expected| assert_eq!(Symptom::find(1, output), expected, "{output}");
        check(
            "ImportError: /lib64/libm.so.6: version `GLIBC_2.22' not found (required by /x/xla_extension.so)",
            Some(SymbolVersion {
                library: "/lib64/libm.so.6".into(),
                version: "GLIBC_2.22".into(),
                needed_by: "/x/xla_extension.so".into(),
            }),
        );
        check(
            "OSError: libcufft.so.10: cannot open shared object file: No such",
            Some(Library("libcufft.so.10".into())),
        );
        check("/bin/sh: ./protoc: cannot execute binary file", Some(Architecture("./protoc".into())));
        check("ld.lld: error: a.o is incompatible with elf64lppc", Some(Architecture("a.o".into())));
        check("ld: a.o: error adding symbols: file in wrong format", Some(Architecture("a.o".into())));
        check(
            "bash: ./x: /usr/bin/python2: bad interpreter: No such file",
            Some(Interpreter("/usr/bin/python2".into())),
        );
        check("/usr/bin/env: ‘python3’: No such file or directory", Some(Interpreter("python3".into())));
        check("gcc: error trying to exec 'cc1plus': execvp: No such file", Some(Tool("cc1plus".into())));
        check(
            "ptxas fatal   : Value 'sm_90' is not defined for option 'gpu-name'",
            Some(GpuArchitecture("sm_90".into())),
        );
        check(
            "#error -- unsupported clang version! clang version must be less than 18 and greater than 3.2 . The nvcc flag",
            Some(HostCompiler("clang version must be less than 18 and greater than 3.2 ".into())),
        );
        for output in [
            "a.cc:1:10: fatal error: b.h: No such file or directory",
            "cat: x: No such file or directory",
            "key: not found",
            "dlerror: libnvinfer.so.7: cannot open shared object file",
            "bash: line 1: d/out: No such file or directory",
        ] {
            check(output, None);
        }
    }
}
