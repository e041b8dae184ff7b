//! Implements the helper process, which runs one command at a time and leaves none of the command's processes behind.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

use rustix::{
    io::Errno,
    process::{Pid, Signal, WaitOptions, getpid, kill_process_group, set_child_subreaper, setsid, wait},
};

use super::{
    namespaces, overlay, parking_probe, process_state,
    protocol::{Exit, Launch, Reply, Request},
    spawn, spawn_error, start,
};
use crate::sys::processes;

/// This says whether the command has been sent SIGTERM. It then gets its grace period, even if its trace has interfered
/// with it.
static IS_TERMINATING: AtomicBool = AtomicBool::new(false);

/// Carries out the worker's requests until its standard input ends, and then kills what is left.
pub fn serve() -> io::Result<()> {
    // The helper leaves the terminal's session, since a Ctrl-C would look like an action's own failure.
    setsid()?;
    // An emulator may refuse to make the helper a subreaper. Then an orphan is found only while it stays in its process
    // group.
    let is_subreaper = set_child_subreaper(Some(getpid())).is_ok();
    process_state::reset();
    // Commands inherit this rank, so the OOM killer takes one of them and not the worker.
    processes::set_oom_rank(std::process::id(), processes::OomRank::First);

    // The reaper's thread starts only with the first command, since a process with threads cannot enter a user
    // namespace.
    let (mut reaper, mut is_sandboxed) = (None, false);
    for line in io::stdin().lines() {
        let outcome = match line.ok().and_then(|line| serde_json::from_str(&line).ok()) {
            Some(Request::Run(launch)) => {
                is_sandboxed = launch.wrapper.is_some();
                match run(*launch, is_subreaper, &mut reaper) {
                    Ok(()) => continue,
                    Err(error) => Err(error),
                }
            }
            Some(Request::Terminate) => {
                IS_TERMINATING.store(true, Relaxed);
                terminate(is_sandboxed);
                continue;
            }
            Some(Request::Kill) => {
                kill_all();
                continue;
            }
            Some(Request::Isolate) => namespaces::isolate_helper(),
            Some(Request::UnshareNetwork) => namespaces::unshare_network(),
            Some(Request::LimitProcesses(limit)) => namespaces::limit_processes(limit),
            Some(Request::Mount { lower, dir, user }) => overlay::mount(&lower, &dir, user),
            Some(Request::Unmount { dir }) => overlay::unmount(&dir),
            Some(Request::ProbeParking) => parking_probe::run(),
            None => break,
        };
        send_reply(&outcome.map(|()| Exit::default()).map_err(|error| error.to_string()));
    }
    kill_all();
    if let Some((tasks, thread)) = reaper {
        drop(tasks);
        _ = thread.join();
    }
    Ok(())
}

/// The thread that waits for each command while the main thread takes requests, with the queue of its tasks.
type Reaper = (mpsc::SyncSender<Box<dyn FnOnce() + Send>>, thread::JoinHandle<()>);

fn run(launch: Launch, is_subreaper: bool, reaper: &mut Option<Reaper>) -> io::Result<()> {
    let (tasks, _) = if let Some(reaper) = reaper {
        reaper
    } else {
        let (tasks, queue) = mpsc::sync_channel::<Box<dyn FnOnce() + Send>>(1);
        reaper.insert((tasks, thread::Builder::new().spawn(move || queue.iter().for_each(|task| task()))?))
    };
    let before = children_cpu();
    let exit = move |code, trace| Exit {
        code,
        trace,
        cpu_ms: headroom_proto::wire::millis(children_cpu().saturating_sub(before)),
    };
    let stderr = launch.stderr.clone();
    IS_TERMINATING.store(false, Relaxed);
    let abort = || {
        if !IS_TERMINATING.load(Relaxed) {
            kill_all();
        }
    };
    let started = match start::start(launch, abort)? {
        Ok(started) => started,
        Err(error) => {
            send_reply(&Ok(exit(spawn_error::explain(error, File::create(stderr)?)?, None)));
            return Ok(());
        }
    };
    let wait = move || {
        let code = reap(&started, is_subreaper);
        send_reply(&started.finish(code).map(|trace| exit(code, trace)));
    };
    tasks
        .send(Box::new(wait))
        .map_err(|_| io::Error::other("its reaper has ended"))
        .inspect_err(|_| kill_all())
}

/// Sends SIGTERM to the command's process group alone. Bazel's test wrapper passes it on to the test's group.
fn terminate(is_sandboxed: bool) {
    let helper = std::process::id();
    // The command is the first process to lead a group. In a sandbox, it is in the launcher's session.
    let is_command = |pid: &u32| {
        processes::stat(*pid).is_some_and(|stat| {
            stat.group == *pid && stat.session != *pid && (stat.session != helper) == is_sandboxed
        })
    };
    let command = processes::descendants(helper).into_iter().find(is_command);
    match command.and_then(|pid| Pid::from_raw(pid.cast_signed())) {
        Some(group) => _ = kill_process_group(group, Signal::TERM),
        None => kill_all(),
    }
}

/// Waits for the command, then kills and reaps all that it left. Returns its exit code.
fn reap(started: &start::Started, is_subreaper: bool) -> i32 {
    let mut code = None;
    loop {
        match wait(if code.is_some() { WaitOptions::NOHANG } else { WaitOptions::empty() }) {
            Ok(Some((pid, status))) if pid.as_raw_pid() == started.pid.cast_signed() => {
                code = Some(spawn::exit_code(ExitStatus::from_raw(status.as_raw())));
                if !is_subreaper {
                    started.announce_end();
                    _ = kill_process_group(pid, Signal::KILL);
                }
            }
            Ok(Some(_)) | Err(Errno::INTR) => {}
            Ok(None) => {
                started.announce_end();
                kill_all();
                thread::sleep(Duration::from_millis(1));
            }
            Err(_) => return code.unwrap_or(128),
        }
    }
}

fn kill_all() {
    // No process can escape a signal to its group by forking, as it can escape a list.
    for child in
        processes::children(std::process::id()).into_iter().filter_map(|pid| Pid::from_raw(pid.cast_signed()))
    {
        _ = kill_process_group(child, Signal::KILL);
    }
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

/// Writes `reply` to the worker. A failure is ignored, since it means that the worker is gone, and the end of standard
/// input follows.
fn send_reply(reply: &Reply) {
    if let Ok(line) = serde_json::to_string(reply) {
        _ = writeln!(io::stdout(), "{line}");
    }
}
