//! Parks the modes of `test_program.c`. `make test-parking-architectures` runs these tests on aarch64 and ppc64le too.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Read, Write},
    os::unix::{fs::FileExt, process::ExitStatusExt},
    path::PathBuf,
    process::{Child, ChildStdout, Command, Stdio},
    sync::LazyLock,
    thread,
    time::{Duration, Instant},
};

use procfs::process::Process;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::{Error, Frozen};

/// The compiled program. A virtual machine has no compiler, and is given the program.
static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    std::env::var_os("PARK_TEST_PROGRAM").map_or_else(
        || {
            let program = std::env::current_exe().unwrap().with_extension("program");
            let source = concat!(env!("CARGO_MANIFEST_DIR"), "/src/test_program.c");
            let flags = ["-O2", "-pthread", "-Wall", "-Wextra", "-Werror", source, "-o"];
            assert!(Command::new("gcc").args(flags).arg(&program).status().unwrap().success());
            program
        },
        PathBuf::from,
    )
});

struct Program {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Program {
    fn start(arguments: &str) -> Self {
        Self::start_from(Command::new(&*PROGRAM), arguments)
    }

    fn start_from(mut command: Command, arguments: &str) -> Self {
        let mut child =
            command.args(arguments.split(' ')).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap());
        output.read_line(&mut String::new()).unwrap();
        Self { child, output }
    }

    /// Starts the program, and waits until it sleeps in a system call.
    fn blocked(arguments: &str) -> Self {
        let (program, began) = (Self::start(arguments), Instant::now());
        while program.process().stat().unwrap().state != 'S' {
            assert!(began.elapsed() < Duration::from_mins(3));
            thread::yield_now();
        }
        program
    }

    fn process(&self) -> Process {
        Process::new(self.child.id().cast_signed()).unwrap()
    }

    fn signal(&self, signal: i32) {
        // SAFETY: the call touches no memory.
        assert_eq!(unsafe { libc::kill(self.child.id().cast_signed(), signal) }, 0);
    }

    /// Freezes the program on a thread of its own, and gives the outcome to `then`.
    fn freeze<T: Send>(&self, then: impl FnOnce(Frozen) -> Result<T, Error> + Send) -> Result<T, Error> {
        let pid = self.child.id();
        thread::scope(|scope| scope.spawn(|| then(Frozen::new(|| family(pid), &[])?)).join().unwrap())
    }

    /// Parks the program, calls `meanwhile` with the file and the bytes freed, and resumes the program.
    fn park(&self, meanwhile: impl FnOnce(&File, u64) + Send) -> Result<(), Error> {
        self.freeze(|frozen| {
            let file = tempfile::tempfile().unwrap();
            let (parked, freed) = frozen.write_out(file.try_clone().unwrap(), || Ok(()))?;
            meanwhile(&file, freed);
            parked.thaw()
        })
    }

    /// Ends the program's input, checks that it noticed nothing, and returns its output.
    fn finish(mut self) -> String {
        assert_eq!(self.child.wait().unwrap().code(), Some(0));
        std::io::read_to_string(self.output).unwrap()
    }

    fn assert_killed(mut self) {
        assert_eq!(self.child.wait().unwrap().signal(), Some(libc::SIGKILL));
    }
}

fn family(root: u32) -> Vec<u32> {
    let all = procfs::process::all_processes().unwrap().filter_map(|process| process.ok()?.stat().ok());
    let children = all.filter(|stat| stat.ppid.cast_unsigned() == root).map(|stat| stat.pid.cast_unsigned());
    [root].into_iter().chain(children).collect()
}

fn anonymous_mib(process: &Process) -> u64 {
    process.smaps().unwrap().iter().map(|mapping| mapping.extension.map["Anonymous"]).sum::<u64>() >> 20
}

#[test]
fn threads_forks_and_signals_do_not_notice() {
    let (program, mut random) = (Program::start("churn"), Xoshiro256PlusPlus::seed_from_u64(1));
    let (rounds, mut total) =
        (std::env::var("PARK_TEST_ROUNDS").map_or(200, |text| text.parse().unwrap()), 0);
    for _ in 0..rounds {
        // The pause only chooses the moment of parking.
        thread::sleep(Duration::from_micros(random.random_range(0..8000)));
        program.park(|_, freed| total += freed).unwrap();
    }
    program.finish();
    assert!(total > rounds << 20, "{total}");
}

#[test]
fn an_interrupted_call_ends_as_it_would_have() {
    for call in ["read", "poll", "select", "ppoll", "epoll_wait"] {
        for ending in ["input", "signal"] {
            let mut program = Program::blocked(&format!("wait {call}"));
            let parked = program.park(|_, freed| {
                // A thread with a temporary signal mask is not made to free its memory.
                assert_eq!(freed > 10 << 20, call != "ppoll", "{call}");
                assert_eq!(anonymous_mib(&program.process()) == 0, call != "ppoll", "{call}");
                if ending == "signal" {
                    program.signal(libc::SIGUSR1);
                }
            });
            if cfg!(target_arch = "aarch64")
                && (call == "epoll_wait" || (ending == "signal" && call != "ppoll"))
            {
                assert!(matches!(parked, Err(Error::Aborted(_))), "{call} {ending}");
                program.assert_killed();
                continue;
            }
            parked.unwrap();
            let mut input = program.child.stdin.take().unwrap();
            if ending == "input" {
                input.write_all(b"x").unwrap();
            }
            assert_eq!(program.finish().trim(), ending, "{call}");
        }
    }
}

#[test]
fn pages_that_forks_share_stay_shared() {
    let program = Program::blocked("share");
    program.park(|_, freed| assert!(freed < 1 << 20, "{freed}")).unwrap();
    let shared = |mapping: &procfs::process::MemoryMap| mapping.extension.map["Shared_Dirty"];
    assert!(program.process().smaps().unwrap().iter().map(shared).sum::<u64>() > 10 << 20);
    program.finish();
}

#[test]
fn a_program_with_a_timer_or_asynchronous_io_is_refused_and_unharmed() {
    for (mode, expected) in [("timer", "a timer of its own"), ("aio", "[aio]")] {
        let program = Program::blocked(mode);
        let refused = program.freeze(|_| Ok(()));
        assert!(matches!(&refused, Err(Error::Refused(reason)) if reason.contains(expected)), "{refused:?}");
        program.finish();
    }
}

#[test]
fn a_program_that_is_traced_already_is_refused() {
    let program = Program::blocked("idle");
    let second = program.freeze(|first| Ok((program.freeze(|_| Ok(())), first.thaw()?).0));
    assert!(matches!(second, Ok(Err(Error::Refused(_)))), "{second:?}");
    program.finish();
}

#[test]
fn a_stopped_program_stays_stopped() {
    let program = Program::blocked("idle");
    program.signal(libc::SIGSTOP);
    while program.process().stat().unwrap().state != 'T' {
        thread::yield_now();
    }
    program.park(|_, _| {}).unwrap();
    while program.process().stat().unwrap().state != 'T' {
        thread::yield_now();
    }
    program.signal(libc::SIGCONT);
    program.finish();
}

/// Something that happens to a program, or to its file, while it is parked.
type Doubt<'a> = &'a (dyn Fn(&Program, &File) + Sync);

#[test]
fn any_doubt_kills_the_program() {
    let flip = |file: &File, at| {
        let mut byte = [0];
        file.read_exact_at(&mut byte, at).unwrap();
        file.write_all_at(&[byte[0] ^ 1], at).unwrap();
    };
    let length = |file: &File| file.metadata().unwrap().len();
    let doubts: [Doubt; 5] = [
        &|_, file| flip(file, length(file) / 2),
        &|_, file| flip(file, length(file) - 1),
        &|_, file| file.set_len(length(file) - 4).unwrap(),
        &|program, _| program.signal(libc::SIGALRM),
        &|program, _| program.signal(libc::SIGKILL),
    ];
    for doubt in doubts {
        let program = Program::blocked("wait read");
        let outcome = program.park(|file, _| doubt(&program, file));
        assert!(matches!(outcome, Err(Error::Aborted(_))), "{outcome:?}");
        program.assert_killed();
    }
}

#[test]
fn a_write_to_a_full_pipe_is_not_cut_short() {
    // A small writer is left blocked, and a large one is refused. With pages of 64 KiB, a pipe holds 1 MiB.
    for (mib, is_parked) in [(2, true), (32, false)] {
        let mut program = Program::blocked(&format!("flood {mib}"));
        let outcome = program.park(|_, _| {});
        assert!(
            if is_parked { outcome.is_ok() } else { matches!(outcome, Err(Error::Refused(_))) },
            "{outcome:?}"
        );
        assert_eq!(program.output.read_to_end(&mut Vec::new()).unwrap(), mib << 20);
        program.finish();
    }
}

#[test]
fn a_program_without_restartable_sequences_is_parked() {
    // glibc before 2.35 behaves like this.
    let mut command = Command::new(&*PROGRAM);
    command.env("GLIBC_TUNABLES", "glibc.pthread.rseq=0");
    let program = Program::start_from(command, "free");
    program.park(|_, freed| assert!(freed > 9 << 20, "{freed}")).unwrap();
    program.finish();
}

#[test]
fn pages_that_were_given_back_stay_given_back() {
    let program = Program::blocked("free");
    // The program has touched two thirds of the 16 MiB that it keeps, and huge pages fill in the rest.
    program.park(|_, freed| assert!((9..17).contains(&(freed >> 20)), "{freed}")).unwrap();
    program.finish();
}

#[test]
fn a_wait_with_a_time_limit_shows_a_deadline() {
    for (call, expected) in [("read", false), ("select", false), ("ppoll", false), ("poll", true)] {
        let program = Program::blocked(&format!("wait {call}"));
        assert_eq!(program.freeze(|frozen| Ok(frozen.may_have_deadline())).unwrap(), expected, "{call}");
        program.assert_killed();
    }
}

#[test]
fn a_full_disk_kills_the_program() {
    let (program, full) =
        (Program::blocked("wait read"), fs::OpenOptions::new().write(true).open("/dev/full"));
    let outcome = program.freeze(|frozen| frozen.write_out(full?, || Ok(())).map(drop));
    assert!(matches!(&outcome, Err(Error::Aborted(reason)) if reason.contains("No space")), "{outcome:?}");
    program.assert_killed();
}

#[test]
fn the_kernel_kills_the_program_if_its_tracer_ends_without_a_word() {
    let program = Program::blocked("wait read");
    program
        .freeze(|frozen| frozen.write_out(tempfile::tempfile()?, || Ok(())).map(std::mem::forget))
        .unwrap();
    program.assert_killed();
}
