//! Tells a shortage of memory from a real failure, where no counter names the OOM killer's victim.

use std::path::Path;

use super::MemoryReport;
use crate::run::logs;

/// The phrases with which compilers, shells and runtimes report a killed process.
const KILLED_PHRASES: [&str; 3] = ["Killed", "signal 9", "SIGKILL"];
/// The phrases with which they report a refused allocation.
const EXHAUSTED_PHRASES: [&str; 6] = [
    "memory exhausted",
    "out of memory allocating",
    "ERROR: out of memory",
    "Cannot allocate memory",
    "instance of 'std::bad_alloc'",
    "MemoryError",
];

/// The signs of a shortage in a run's exit code and output. Alone they prove nothing, since any program can print the
/// same.
#[derive(Debug, Clone, Copy)]
pub struct OomSigns {
    failed: bool,
    killed: bool,
    exhausted: bool,
}

impl OomSigns {
    /// Reads the ends of `logs`. This blocks.
    pub fn read(exit_code: i32, logs: [&Path; 2]) -> Self {
        Self::of(exit_code, &logs::tails(logs))
    }

    fn of(exit_code: i32, output: &str) -> Self {
        // A compiler quotes source after a bar.
        let lines = || output.lines().filter(|line| !line.contains(" | "));
        let contains_any =
            |phrases: &[&str]| lines().any(|line| phrases.iter().any(|phrase| line.contains(phrase)));
        Self {
            failed: exit_code != 0,
            killed: exit_code == 137 || contains_any(&KILLED_PHRASES),
            exhausted: contains_any(&EXHAUSTED_PHRASES),
        }
    }

    /// Returns true if the run should be repeated alone before its result is believed.
    pub fn indicate_oom(self, report: &MemoryReport) -> bool {
        // A wrapper can exit 0 after its child was killed, so with a counter the code does not matter.
        let killed = self.killed && report.unattributed_kill.unwrap_or(self.failed && report.was_near_budget);
        // A refused allocation kills nothing, so the result stands once no other action can have caused it.
        killed
            || (self.failed
                && self.exhausted
                && report.was_near_budget
                && !report.has_oom_counter
                && !report.suspected_oom.alone)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_indicates_oom_only_with_a_measurement() {
        let check = |code, output, was_near_budget, unattributed_kill, expected| {
            let report = MemoryReport { was_near_budget, unattributed_kill, ..MemoryReport::default() };
            assert_eq!(
                OomSigns::of(code, output).indicate_oom(&report),
                expected,
                "{code} {output} {report:?}"
            );
        };
        let gcc = "g++: fatal error: Killed signal terminated program cc1plus";
        check(1, gcc, true, None, true);
        check(137, "", true, None, true);
        check(1, gcc, false, None, false);
        check(1, gcc, false, Some(true), true);
        check(0, gcc, false, Some(true), true);
        check(137, gcc, true, Some(false), false);
        check(1, "error: expected ';'", true, Some(true), false);
        check(1, "virtual memory exhausted: Cannot allocate memory", true, Some(false), true);
        check(1, "cc1plus: out of memory allocating 65536 bytes", false, None, false);
        check(0, "3 mutants killed", false, Some(true), false);
        check(
            1,
            "    3 |   throw Error(\"memory exhausted\")\nerror: no std::bad_alloc(int)",
            true,
            Some(false),
            false,
        );
        check(0, "testing that bad_alloc is thrown", true, None, false);
    }
}
