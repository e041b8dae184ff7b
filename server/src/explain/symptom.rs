//! Recognises, in a failed action's output, the signs that the platform is the cause.

use std::sync::LazyLock;

use regex::{Captures, Regex};

/// A kind of failure that the platform can cause.
#[derive(Debug, PartialEq, Eq)]
pub enum Symptom {
    MissingSymbolVersion {
        library: String,
        version: String,
        needed_by: String,
    },
    MissingLibrary(String),
    /// A file was built for another CPU architecture. The text names the file, if the output did.
    WrongArchitecture(String),
    IllegalInstruction,
    SegmentationFault,
    MissingInterpreter(String),
    MissingTool(String),
    UnsupportedGpuArchitecture(String),
    /// nvcc rejects the host compiler. The text is nvcc's own.
    UnsupportedHostCompiler(String),
    NoGpu,
    NoNetwork,
}

type Constructor = fn(&Captures) -> Symptom;

/// The first of these patterns that matches gives the symptom, so the more specific come first. A pattern's groups are
/// all that is kept of the output.
const PATTERNS: [(&str, Constructor); 11] = [
    (r"(\S+): version [`']([\w.]+)' not found(?: \(required by ([^)\n]+)\))?", |captures| {
        Symptom::MissingSymbolVersion {
            library: group(captures, 1),
            version: group(captures, 2),
            needed_by: group(captures, 3),
        }
    }),
    (r"(?:shared libraries|Error): ([^\s:]+): cannot open shared object file", |captures| {
        Symptom::MissingLibrary(first_group(captures))
    }),
    (
        r"(?m)cannot run (\S+): .*another architecture|(\S+): (?:cannot execute binary file|Exec format error)|(\S+): wrong ELF class|(\S+): Relocations in generic ELF|([^\s:]+): (?:error adding symbols: )?file in wrong format|(\S+): incompatible target|(\S+) is incompatible with elf",
        |captures| Symptom::WrongArchitecture(first_group(captures)),
    ),
    (
        r"Unsupported gpu architecture '([\w.]+)'|Value '(sm_\w+)' is not defined for option 'gpu-|(?i:unsupported CUDA gpu architecture): (\w+)",
        |captures| Symptom::UnsupportedGpuArchitecture(first_group(captures)),
    ),
    (r"unsupported (?:GNU|clang) version! ([^!\n]*?)(?:!|\. |\n)", |captures| {
        Symptom::UnsupportedHostCompiler(first_group(captures))
    }),
    (
        r"its interpreter (\S+) is |([^\s:]+): bad interpreter|env: [‘']?([^\s:’']+)[’']?: No such file",
        |captures| Symptom::MissingInterpreter(first_group(captures)),
    ),
    (
        r"(?m)headroom: (\S+): no such program|headroom: cannot run (\S+): No such file|([^\s:]+): command not found|: (?:line )?\d+: (?:exec: )?([^\s:]+): (?:not found|cannot execute: required file not found)$|(?:cannot execute|error trying to exec) [‘']([^’']+)[’']",
        |captures| Symptom::MissingTool(first_group(captures)),
    ),
    (r"no CUDA-capable device is detected|CUDA_ERROR_NO_DEVICE", |_| Symptom::NoGpu),
    (r"Network is unreachable|Temporary failure in name resolution|Could not resolve host", |_| {
        Symptom::NoNetwork
    }),
    (r"Illegal instruction", |_| Symptom::IllegalInstruction),
    (r"Segmentation fault", |_| Symptom::SegmentationFault),
];

static REGEXES: LazyLock<Vec<(Regex, Constructor)>> = LazyLock::new(|| {
    PATTERNS.iter().filter_map(|(pattern, construct)| Some((Regex::new(pattern).ok()?, *construct))).collect()
});

/// bash prints this for a missing program, but also for a file that it cannot redirect to. Only the exit code tells
/// them apart.
static NO_SUCH_FILE: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"line \d+: (?:exec: )?([^\s:]+): No such file").ok());
const NO_SUCH_PROGRAM: i32 = 127;
/// A shell exits with this code or the next when SIGILL or SIGSEGV ends its program.
const ILLEGAL_INSTRUCTION: i32 = 132;
const SEGMENTATION_FAULT: i32 = 139;

impl Symptom {
    /// Returns the symptom that a failed action's output or exit code shows, if there is one.
    pub fn find(exit_code: i32, output: &str) -> Option<Self> {
        let from_output =
            REGEXES.iter().find_map(|(pattern, construct)| Some(construct(&pattern.captures(output)?)));
        from_output.or_else(|| match exit_code {
            NO_SUCH_PROGRAM => {
                Some(Self::MissingTool(first_group(&NO_SUCH_FILE.as_ref()?.captures(output)?)))
            }
            ILLEGAL_INSTRUCTION => Some(Self::IllegalInstruction),
            SEGMENTATION_FAULT => Some(Self::SegmentationFault),
            _ => None,
        })
    }
}

/// Returns the text of a group, shortened and without control characters.
fn group(captures: &Captures, number: usize) -> String {
    let text = captures.get(number).map_or("", |text| text.as_str());
    format!("{text:.240}").replace(char::is_control, "?")
}

/// Returns the text of the first group that matched anything.
fn first_group(captures: &Captures) -> String {
    (1..captures.len())
        .map(|number| group(captures, number))
        .find(|text| !text.is_empty())
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::{Symptom::*, *};

    /// The end-to-end tests get the more common messages from real programs.
    #[test]
    fn recognises_the_messages_of_other_systems() {
        assert_eq!(REGEXES.len(), PATTERNS.len());
        let check = |output: &str, expected| assert_eq!(Symptom::find(1, output), expected, "{output}");
        check(
            "ImportError: /lib64/libm.so.6: version `GLIBC_2.22' not found (required by /x/xla_extension.so)",
            Some(MissingSymbolVersion {
                library: "/lib64/libm.so.6".into(),
                version: "GLIBC_2.22".into(),
                needed_by: "/x/xla_extension.so".into(),
            }),
        );
        check(
            "OSError: libcufft.so.10: cannot open shared object file: No such",
            Some(MissingLibrary("libcufft.so.10".into())),
        );
        check("/bin/sh: ./protoc: cannot execute binary file", Some(WrongArchitecture("./protoc".into())));
        check("ld.lld: error: a.o is incompatible with elf64lppc", Some(WrongArchitecture("a.o".into())));
        check("ld: a.o: error adding symbols: file in wrong format", Some(WrongArchitecture("a.o".into())));
        check(
            "bash: ./x: /usr/bin/python2: bad interpreter: No such file",
            Some(MissingInterpreter("/usr/bin/python2".into())),
        );
        check(
            "/usr/bin/env: ‘python3’: No such file or directory",
            Some(MissingInterpreter("python3".into())),
        );
        check(
            "gcc: error trying to exec 'cc1plus': execvp: No such file",
            Some(MissingTool("cc1plus".into())),
        );
        check(
            "ptxas fatal   : Value 'sm_90' is not defined for option 'gpu-name'",
            Some(UnsupportedGpuArchitecture("sm_90".into())),
        );
        check(
            "#error -- unsupported clang version! clang version must be less than 18 and greater than 3.2 . The nvcc flag",
            Some(UnsupportedHostCompiler("clang version must be less than 18 and greater than 3.2 ".into())),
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
