//! Starts a helper, and sends it the worker's requests.

use std::{
    ffi::OsString,
    fs, io,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
    process::Stdio,
    sync::LazyLock,
    time::Duration,
};

use headroom_support::{blocking, try_blocking};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdin, ChildStdout, Command},
    sync::watch,
    time::Instant,
};

use super::protocol::{Exit, HELPER_FLAG, Launch, Reply, Request};
use crate::sys::{processes, user};

/// The time that a command has after its timeout to dump its stacks and write its report, as under local Bazel.
const GRACE_PERIOD: Duration = Duration::from_secs(15);

/// The program and first arguments that start this program again. If it was started through a loader or an emulator,
/// that is the program to run, and its own arguments come first.
static OWN_COMMAND: LazyLock<(PathBuf, Vec<OsString>)> = LazyLock::new(|| {
    // An emulator fakes the files of /proc/self, but not those of a thread. This path also stays valid if the
    // executable is replaced by an upgrade.
    let thread = PathBuf::from(format!("/proc/{0}/task/{0}", std::process::id()));
    let line = fs::read(thread.join("cmdline")).unwrap_or_default();
    let args: Vec<_> = line.strip_suffix(&[0]).unwrap_or_default().split(|byte| *byte == 0).collect();
    let extra = args.len().saturating_sub(std::env::args_os().len());
    let launcher = args.iter().skip(1).take(extra).map(|arg| OsString::from_vec(arg.to_vec()));
    (thread.join("exe"), launcher.collect())
});

/// The namespaces that a helper enters before its first command.
#[derive(Debug, Clone, Copy, Default)]
pub struct Isolation {
    /// This says whether the helper has user and mount namespaces, which overlays and the built-in sandbox need.
    pub mounts: bool,
    /// This says whether the helper has a network namespace too.
    pub network: bool,
    /// This says whether the helper's user namespace maps all of the host's users, so that an action can run as
    /// another.
    pub all_users: bool,
}

pub struct HelperClient {
    child: Child,
    pid: u32,
    requests: ChildStdin,
    replies: Lines<BufReader<ChildStdout>>,
}

impl HelperClient {
    /// Starts a helper. `cgroup` is the one that the helper will be put in, and is to remove when it ends.
    pub fn start(cgroup: Option<&Path>) -> io::Result<Self> {
        let mut command = Command::new(&OWN_COMMAND.0);
        command
            .arg0("headroom")
            .args(&OWN_COMMAND.1)
            .arg(HELPER_FLAG)
            .args(cgroup)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = command.spawn()?;
        let (Some(pid), Some(requests), Some(replies)) =
            (child.id(), child.stdin.take(), child.stdout.take())
        else {
            return Err(io::Error::other("the helper has no pipes"));
        };
        Ok(Self { child, pid, requests, replies: BufReader::new(replies).lines() })
    }

    /// Fails, with the reason, if this host does not let the worker park actions.
    pub async fn probe_parking() -> io::Result<()> {
        let mut helper = Self::start(None)?;
        let outcome = helper.call(Request::ProbeParking).await;
        helper.stop().await;
        outcome
    }

    /// Has a new helper enter its namespaces.
    pub async fn isolate(&mut self, isolation: Isolation) -> io::Result<()> {
        if isolation.mounts {
            self.call(Request::Isolate).await?;
            let pid = self.pid;
            let mapped = try_blocking(move || map_ids(pid, isolation.all_users)).await;
            mapped.map_err(|error| io::Error::other(format!("cannot set up a user namespace: {error}")))?;
        }
        if isolation.network { self.call(Request::UnshareNetwork).await } else { Ok(()) }
    }

    /// Returns the helper's process id. The action's processes are its descendants.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Returns the path by which the worker reaches what the helper has mounted at the absolute `path`.
    pub fn path_to(&self, path: &Path) -> PathBuf {
        Path::new(&format!("/proc/{}/root", self.pid)).join(path.strip_prefix("/").unwrap_or(path))
    }

    /// Runs a command, and returns its exit and whether it had to be stopped. At `timeout` the command gets SIGTERM and
    /// [`GRACE_PERIOD`] to end. When `abort` completes, the command is killed at once. After an error the helper must
    /// be replaced. Neither time passes while `is_frozen` is true.
    pub async fn run(
        &mut self,
        launch: Launch,
        timeout: Duration,
        mut is_frozen: watch::Receiver<bool>,
        abort: impl Future<Output = ()>,
    ) -> io::Result<(Exit, bool)> {
        self.send(&Request::Run(Box::new(launch))).await?;
        let (mut abort, mut stopped) = (std::pin::pin!(abort), false);
        for (wait, then) in [(timeout, Request::Terminate), (GRACE_PERIOD, Request::Kill)] {
            let request = tokio::select! {
                biased;
                line = self.replies.next_line() => return Ok((parse(line?)?, stopped)),
                () = &mut abort => Request::Kill,
                () = sleep_unless_frozen(wait, &mut is_frozen) => then,
            };
            self.send(&request).await?;
            stopped = true;
            // The helper is resumed, since an action can suspend its parent.
            if let Some(pid) = rustix::process::Pid::from_raw(self.pid.cast_signed()) {
                _ = rustix::process::kill_process(pid, rustix::process::Signal::CONT);
            }
            if matches!(request, Request::Kill) {
                break;
            }
        }
        Ok((parse(self.replies.next_line().await?)?, true))
    }

    /// Sends a request that the helper answers at once, and waits for the reply.
    pub async fn call(&mut self, request: Request) -> io::Result<()> {
        self.send(&request).await?;
        parse(self.replies.next_line().await?).map(drop)
    }

    /// Ends the helper, and whatever it left if it was killed.
    pub async fn stop(self) {
        let Self { mut child, pid, requests, replies } = self;
        drop(requests);
        let mut replies = replies;
        let closed = async { while let Ok(Some(_)) = replies.next_line().await {} };
        _ = tokio::time::timeout(Duration::from_secs(10), closed).await;
        // The helper is not reaped yet, so its id cannot have gone to another session.
        let kill_session = move || {
            for _ in 0..100 {
                let members = processes::session(pid);
                let descendants: Vec<_> =
                    members.iter().flat_map(|member| processes::descendants(*member)).collect();
                if !processes::kill(&[members, descendants].concat()) {
                    break;
                }
                std::thread::sleep(Duration::from_millis(10));
            }
        };
        _ = blocking(kill_session).await;
        _ = child.wait().await;
    }

    async fn send(&mut self, request: &Request) -> io::Result<()> {
        let mut line = serde_json::to_vec(request)?;
        line.push(b'\n');
        self.requests.write_all(&line).await
    }
}

/// Waits until `is_frozen` has been false for `left` in all.
async fn sleep_unless_frozen(mut left: Duration, is_frozen: &mut watch::Receiver<bool>) {
    while is_frozen.wait_for(|is_frozen| !is_frozen).await.is_ok() {
        let began = Instant::now();
        if tokio::time::timeout(left, is_frozen.changed()).await.is_err() {
            return;
        }
        left = left.saturating_sub(began.elapsed());
        if is_frozen.has_changed().is_err() {
            break;
        }
    }
    tokio::time::sleep(left).await;
}

/// Gives the user namespace of the helper `pid` this process's ids, or all that there are, unchanged.
fn map_ids(pid: u32, all_users: bool) -> io::Result<()> {
    if !all_users {
        fs::write(format!("/proc/{pid}/setgroups"), "deny")?;
    }
    let own =
        [("uid_map", rustix::process::geteuid().as_raw()), ("gid_map", rustix::process::getegid().as_raw())];
    own.into_iter().try_for_each(|(file, own)| {
        let ranges = if all_users { user::id_ranges(file) } else { vec![(own.into(), 1)] };
        let lines: Vec<_> = ranges.iter().map(|(first, count)| format!("{first} {first} {count}")).collect();
        fs::write(format!("/proc/{pid}/{file}"), lines.join("\n"))
    })
}

fn parse(line: Option<String>) -> io::Result<Exit> {
    let reply: Reply =
        serde_json::from_str(&line.ok_or_else(|| io::Error::other("its helper process was killed"))?)?;
    reply.map_err(io::Error::other)
}
