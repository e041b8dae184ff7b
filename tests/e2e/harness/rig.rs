//! A farm with one worker on a chosen memory backend, and a program that uses memory to order.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use headroom_proto::v1;

use super::{Client, Farm, Job, Process, Run, not_tested, ordinary, output_of, repository, until};

/// The backends that a guest was booted to test, or `None` outside one.
pub fn guest_backends() -> Option<String> {
    env::var("GUEST_BACKENDS").ok()
}

/// The path of hog.c, compiled.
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

pub struct Rig {
    pub worker: Process,
    pub client: Client,
    pub backend: String,
    pub farm: Farm,
}

impl Rig {
    /// Runs a test on each backend that is at hand: /proc, and the best that this host offers.
    pub async fn each(flags: &str, test: impl AsyncFn(&mut Self)) {
        for backend in guest_backends().unwrap_or("proc auto".into()).split(' ') {
            let mut rig = Self::new(backend, flags).await;
            if backend == "auto" && rig.backend == "proc" {
                not_tested("this user has no cgroups here. `make test-backends` tests them");
                continue;
            }
            println!("on {}", rig.backend);
            test(&mut rig).await;
        }
    }

    pub async fn new(backend: &str, flags: &str) -> Self {
        let farm = Farm::server(
            "allow-unauthenticated = true\n[history]\ndefault-memory = '16MiB'\n[scheduler]\nworker-timeout = '3m'",
        );
        let program = match backend {
            "proc" => ordinary::headroom(&farm, &[]),
            "cgroup1" | "cgroup2" => alone_in_a_cgroup(),
            _ => super::headroom(),
        };
        let worker =
            farm.worker_from(program, "worker", &format!("--memory-backend {backend} {flags}")).await;
        let found = farm.status().await.workers.remove(0).memory_backend;
        assert!(backend == "auto" || found == backend, "{found}");
        Self { worker, client: farm.client().await, backend: found, farm }
    }

    /// Starts a shell script, in which `./hog` is at hand.
    pub async fn start(&self, script: &str) -> Run {
        self.client.start(&Job::sh(script).program("hog", fs::read(hog()).unwrap())).await
    }

    pub async fn until_worker(&self, what: &str, holds: impl Fn(&v1::WorkerStatus) -> bool) {
        until(what, async || holds(&self.client.status().await.workers[0])).await;
    }
}

/// The program in a cgroup of its own, as systemd or Slurm would start it. Only for a guest.
fn alone_in_a_cgroup() -> Command {
    assert!(guest_backends().is_some());
    let mut command = Command::new("sh");
    let script = r#"job=/sys/fs/cgroup/job-$$; mkdir $job && echo $$ >$job/cgroup.procs && exec "$0" "$@""#;
    command.args(["-c", script, env!("CARGO_BIN_EXE_headroom")]);
    command
}
