//! The fixture of the memory tests: a farm with one worker on a chosen memory backend, and a program that allocates
//! memory as it is told.

use std::{
    env, fs,
    io::Write,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use headroom_proto::v1;
use rustix::process::{Gid, Uid};

use super::{Client, Farm, Job, Process, Run, not_tested, output_of, repository, unprivileged, until};

/// Returns the memory backends that this virtual machine was booted to test, or `None` outside one. See
/// tests/guest/run.sh.
pub fn guest_backends() -> Option<String> {
    env::var("GUEST_BACKENDS").ok()
}

/// Compiles hog.c once, and returns the program's path. The top of that file lists the program's arguments.
pub fn hog() -> &'static Path {
    static HOG: LazyLock<PathBuf> = LazyLock::new(|| {
        let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("hog");
        if guest_backends().is_none() {
            let draft = program.with_extension(std::process::id().to_string());
            let source = repository().join("tests/e2e/harness/hog.c");
            output_of(Command::new("gcc").args(["-O1", "-Wall", "-Werror", "-o"]).arg(&draft).arg(source));
            fs::rename(draft, &program).unwrap();
        }
        program
    });
    &HOG
}

/// Describes an action that runs a shell script, with `./hog` among its inputs.
pub fn with_hog(script: &str) -> Job {
    Job::sh(script).program("hog", fs::read(hog()).unwrap())
}

/// Describes an action as [`with_hog`] does, which looks like a compile. Any other action that sleeps is not parked.
pub fn hog_compile(script: &str) -> Job {
    with_hog(script).arguments(&["cc", "-c", "hog.cc"])
}

/// Returns the path of g++'s compiler proper, which a virtual machine has without the rest of GCC.
pub fn cc1plus() -> String {
    env::var("GUEST_CC1PLUS")
        .unwrap_or_else(|_| output_of(Command::new("g++").arg("-print-prog-name=cc1plus")))
}

/// A server, one worker and a client.
pub struct MemoryFixture {
    /// The worker, whose name is `worker`.
    pub worker: Process,
    /// A client of the farm.
    pub client: Client,
    /// The memory backend that the worker reports: `proc`, `cgroup1` or `cgroup2`.
    pub backend: String,
    /// The farm, which estimates 16 MiB for an action that has no history.
    pub farm: Farm,
}

impl MemoryFixture {
    /// Runs `test` on a new farm for each available memory backend. `flags` go to the worker.
    ///
    /// The backends are /proc and the best that this host offers, or those of [`guest_backends`] in a virtual
    /// machine.
    pub async fn each(flags: &str, test: impl AsyncFn(&mut Self)) {
        for backend in guest_backends().unwrap_or("proc auto".into()).split(' ') {
            let mut fixture = Self::new(backend, flags).await;
            if backend == "auto" && fixture.backend == "proc" {
                not_tested("this user has no cgroups here. `make test-backends` tests them");
                continue;
            }
            println!("on {}", fixture.backend);
            test(&mut fixture).await;
        }
    }

    /// Starts a server, and a worker with `--memory-backend BACKEND` and `flags`.
    pub async fn new(backend: &str, flags: &str) -> Self {
        let farm = Farm::server(
            "allow-unauthenticated = true\n[history]\ndefault-memory = '16MiB'\n[scheduler]\nworker-timeout = '3m'",
        );
        let program = match backend {
            "proc" => unprivileged::headroom(&farm, &[]),
            "cgroup1" | "cgroup2" => alone_in_a_cgroup(&farm),
            _ => super::headroom(),
        };
        let worker =
            farm.worker_from(program, "worker", &format!("--memory-backend {backend} {flags}")).await;
        let found = farm.status().await.workers.remove(0).memory_backend;
        assert!(backend == "auto" || found == backend, "{found}");
        Self { worker, client: farm.client().await, backend: found, farm }
    }

    /// Starts an action that runs a shell script, with `./hog` among its inputs.
    pub async fn start(&self, script: &str) -> Run {
        self.client.start(&with_hog(script)).await
    }

    /// Waits until `holds` is true of the worker's status.
    pub async fn until_worker(&self, what: &str, holds: impl Fn(&v1::WorkerStatus) -> bool) {
        until(what, async || holds(&self.client.status().await.workers[0])).await;
    }
}

/// Returns a command that runs `headroom` as an ordinary user in a cgroup that is delegated to it, as systemd or Slurm
/// would. This is allowed only in a virtual machine.
fn alone_in_a_cgroup(farm: &Farm) -> Command {
    assert!(guest_backends().is_some());
    let group = Path::new("/sys/fs/cgroup").join(farm.address().replace(':', "-"));
    fs::create_dir(&group).unwrap();
    unprivileged::chown_to_user(&group);
    let members = fs::File::options().write(true).open(group.join("cgroup.procs")).unwrap();
    let mut command = super::headroom();
    let enter_and_drop_root = move || {
        (&members).write_all(b"0")?;
        rustix::thread::set_thread_gid(Gid::from_raw(unprivileged::NOBODY))?;
        Ok(rustix::thread::set_thread_uid(Uid::from_raw(unprivileged::NOBODY))?)
    };
    // SAFETY: the closure only makes system calls.
    unsafe { command.pre_exec(enter_and_drop_root) };
    command
}
