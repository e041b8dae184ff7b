//! The helper process: it runs one command at a time, and leaves none of its processes behind.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use headroom_proto::platform::Elf;
use rustix::{
    fs::Mode,
    io::Errno,
    process::{Signal, WaitOptions, getpid, kill_process_group, set_child_subreaper, setsid, umask, wait},
};

use super::{Exit, HELPER_FLAG, Launch, Order, Reply};
use crate::processes;

/// If this process was started as a worker's helper, does that job and exits. A program that
/// starts a worker must call this first.
pub fn become_helper_if_asked() {
    let mut arguments = std::env::args_os().skip(1);
    if arguments.next().is_none_or(|flag| flag != HELPER_FLAG) {
        return;
    }
    let served = serve();
    if let Some(group) = arguments.next() {
        crate::memory::leave_cgroup(Path::new(&group));
    }
    if let Err(error) = &served {
        eprintln!("headroom: a helper failed: {error}");
    }
    std::process::exit(served.is_err().into());
}

fn serve() -> io::Result<()> {
    // Away from the terminal, whose Ctrl-C would look like an action's own failure.
    setsid()?;
    // An emulator may refuse. Then an orphan is found only while it stays in its process group.
    let adopts = set_child_subreaper(Some(getpid())).is_ok();
    umask(Mode::from_raw_mode(0o022));
    // Commands inherit this. If the kernel must kill, it takes one of them and not the worker.
    processes::set_oom_rank(std::process::id(), processes::OomRank::First);

    let mut reaper: Option<thread::JoinHandle<()>> = None;
    for line in io::stdin().lines() {
        match line.ok().and_then(|line| serde_json::from_str(&line).ok()) {
            Some(Order::Run(launch)) => {
                let before = children_cpu();
                let exit = move |code| Exit {
                    code,
                    cpu_ms: headroom_proto::wire::millis(children_cpu().saturating_sub(before)),
                };
                match start(&launch) {
                    Ok(Ok(pid)) => {
                        reaper =
                            Some(thread::Builder::new().spawn(move || answer(&Ok(exit(reap(pid, adopts)))))?);
                    }
                    Ok(Err(code)) => answer(&Ok(exit(code))),
                    Err(error) => answer(&Err(error.to_string())),
                }
            }
            Some(Order::Kill) => kill_all(),
            None => break,
        }
    }
    kill_all();
    reaper.map(thread::JoinHandle::join);
    Ok(())
}

/// The command's process, or an exit code if the command itself is to blame for not starting.
fn start(launch: &Launch) -> io::Result<Result<u32, i32>> {
    let (stdout, mut stderr) = (File::create(&launch.stdout)?, File::create(&launch.stderr)?);
    let (name, arguments) = launch.arguments.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let path = launch.environment.get("PATH").map_or("", String::as_str);
    let Some(program) = locate(name, path, &launch.directory) else {
        writeln!(
            stderr,
            "headroom: {name}: no such program on this worker in the action's PATH, which is {path}"
        )?;
        return Ok(Err(127));
    };
    let mut command = Command::new(&program);
    command.arg0(name).args(arguments).env_clear().envs(&launch.environment).current_dir(&launch.directory);
    command.stdin(Stdio::null()).stdout(stdout).stderr(stderr.try_clone()?).process_group(0);
    let mut tries = 0;
    let error = loop {
        match command.spawn() {
            Ok(child) => return Ok(Ok(child.id())),
            // Only while the worker is replacing a helper can another process hold an input open.
            Err(error) if error.kind() == io::ErrorKind::ExecutableFileBusy && tries < 100 => tries += 1,
            Err(error) => break error,
        }
        thread::sleep(Duration::from_millis(10));
    };
    let (code, hint) = match Errno::from_io_error(&error) {
        Some(Errno::NOENT | Errno::NOTDIR) => {
            (127, why_not(&program).unwrap_or(". It is neither an input nor on this worker".into()))
        }
        Some(Errno::NOEXEC) => {
            (126, why_not(&program).unwrap_or(". If it is a script, give it a #! line".into()))
        }
        Some(
            Errno::ACCESS
            | Errno::PERM
            | Errno::TOOBIG
            | Errno::LOOP
            | Errno::NAMETOOLONG
            | Errno::ISDIR
            | Errno::LIBBAD,
        ) => (126, String::new()),
        _ => return Err(error),
    };
    writeln!(stderr, "headroom: cannot run {name}: {error}{hint}")?;
    Ok(Err(code))
}

/// Why a file that is there does not start.
fn why_not(program: &Path) -> Option<String> {
    let interpreter = if let Some(elf) = Elf::read(File::open(program).ok()?) {
        if elf.arch != rustix::system::uname().machine().to_string_lossy() {
            return Some(format!(". It is built for another architecture, {}", elf.arch));
        }
        elf.interpreter?
    } else {
        let mut start = Vec::new();
        File::open(program).ok()?.take(256).read_to_end(&mut start).ok()?;
        let line = String::from_utf8_lossy(start.strip_prefix(b"#!")?).into_owned();
        line.trim_start().split([' ', '\t', '\n']).next()?.escape_debug().to_string()
    };
    Some(format!(", as its interpreter {interpreter} is not on this worker"))
}

fn locate(name: &str, path: &str, directory: &Path) -> Option<PathBuf> {
    if name.contains('/') {
        return Some(directory.join(name));
    }
    let runnable = |file: &PathBuf| {
        fs::metadata(file).is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
    };
    path.split(':').map(|entry| directory.join(entry).join(name)).find(runnable)
}

/// Waits for `main`, then kills and reaps all that it left. Returns its exit code.
fn reap(main: u32, adopts: bool) -> i32 {
    let mut code = None;
    loop {
        match wait(if code.is_some() { WaitOptions::NOHANG } else { WaitOptions::empty() }) {
            Ok(Some((pid, status))) if pid.as_raw_pid() == main.cast_signed() => {
                code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                if !adopts {
                    _ = kill_process_group(pid, Signal::KILL);
                }
            }
            Ok(Some(_)) | Err(Errno::INTR) => {}
            Ok(None) => {
                kill_all();
                thread::sleep(Duration::from_millis(1));
            }
            Err(_) => return code.unwrap_or(128),
        }
    }
}

fn kill_all() {
    processes::kill(&processes::descendants(std::process::id()));
}

fn children_cpu() -> Duration {
    // SAFETY: rusage is plain integers, for which zeroes are valid, and getrusage writes only to it.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &raw mut usage);
        usage
    };
    let duration = |time: libc::timeval| {
        Duration::from_secs(time.tv_sec.try_into().unwrap_or(0))
            + Duration::from_micros(time.tv_usec.try_into().unwrap_or(0))
    };
    duration(usage.ru_utime) + duration(usage.ru_stime)
}

/// If the worker is gone there is no one to tell, and the end of standard input follows.
fn answer(reply: &Reply) {
    if let Ok(line) = serde_json::to_string(reply) {
        _ = writeln!(io::stdout(), "{line}");
    }
}
