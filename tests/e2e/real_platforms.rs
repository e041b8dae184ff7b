//! Holds what `make test-platforms` runs: tests with real compilers, real wheels and an emulated ppc64le worker.

use std::{collections::BTreeSet, fs, path::Path, process::Command};

use crate::harness::{
    bazel::{DEFAULT_BAZEL, Workspace},
    host::FakeHost,
    *,
};

fn shell(script: &str) -> String {
    output_of(Command::new("bash").args(["-euo", "pipefail", "-c", script]))
}

fn packaged(name: &str) -> String {
    output_of(Command::new(repository().join("deploy/dist")).arg(name))
}

fn emulated(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(tool("qemu-ppc64le"));
    command
        .args(["-L", &format!("{}/powerpc64le-conda-linux-gnu/sysroot", tool("cross"))])
        .arg(program.as_ref());
    command
}

/// Starts a ppc64le worker under qemu. Without binfmt the worker can start only this host's programs, so its compiler
/// is a cross compiler.
async fn power_worker(farm: &Farm, site: FakeHost) -> (Process, FakeHost) {
    let zig = format!(
        "ZIG_GLOBAL_CACHE_DIR={0}/zig-cache ZIG_LOCAL_CACHE_DIR={0}/zig-cache exec {0}/bin/python3 -m ziglang",
        tool("cross")
    );
    let site = (site.script("/bin/cc", &format!("{zig} c++ -target powerpc64le-linux-gnu.2.17 \"$@\"")))
        .script("/bin/ar", &format!("{zig} ar \"$@\""));
    let worker = emulated(packaged("headroom-worker-ppc64le"));
    // qemu offers the worker neither user namespaces nor a working Landlock.
    let flags = format!(
        "--sandbox none --pool power9 --slots 2 --memory 4G --env CC={}",
        site.path("bin/cc").display()
    );
    (farm.standalone_worker(worker, "power", &flags).await, site)
}

#[tokio::test]
#[ignore = "make test-platforms runs it"]
async fn a_ppc64le_worker_builds_a_program_that_runs_on_glibc_2_17() {
    let farm = Farm::server("");
    let _worker = power_worker(&farm, FakeHost::new()).await;
    let facts = farm.status().await.workers.remove(0).facts;
    assert_eq!((facts["arch"].as_str(), facts["glibc"].as_str()), ("ppc64le", "2.17"));

    let workspace = Workspace::of(DEFAULT_BAZEL, "example");
    output_of(&mut workspace.init(&farm, "--pool power9"));
    assert!(workspace.with_config("build //:hello").await.success().all("remote") >= 4);
    let program = workspace.path("bazel-bin/hello");
    assert_contains(&output_of(&mut emulated(&program)), &["42"]);
    assert_contains(&output_of(farm.command("audit").arg(&program)), &["pool \"power9\": loads"]);
}

#[tokio::test]
#[ignore = "make test-platforms runs it"]
async fn the_whole_package_serves_and_sandboxes_on_glibc_2_17() {
    let (dir, gcc) = (tempfile::tempdir().unwrap(), tool("gcc-x86_64"));
    let (program, sysroot) = (packaged("headroom-x86_64"), format!("{gcc}/x86_64-conda-linux-gnu/sysroot"));
    // The old glibc must be the program's own interpreter. When its loader is run as a command, it runs constructors
    // twice.
    let mut old_host = Command::new(tool("bwrap"));
    old_host.args(["--as-pid-1", "--unshare-pid", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"]);
    // bubblewrap would make these for their owner alone, and the actions of a worker that is root run as nobody.
    old_host.args(["--dir", "/bin", "--dir", "/usr"]);
    for (source, place) in [
        (format!("{sysroot}/lib64"), "/lib64"),
        (format!("{gcc}/lib"), "/usr/lib64"),
        (program.clone(), "/bin/headroom"),
    ] {
        old_host.args(["--ro-bind", &source, place]);
    }
    old_host.arg("--bind").arg(dir.path()).args(["/data", "--info-fd", "2", "/bin/headroom"]);
    let mut up = Process::start(
        old_host.args(["up", "--listen=0", "--data-dir=/data", "--memory-backend=proc"]),
        dir.path().join("log"),
    );
    let client = Client::connect(&up.url()).await;
    assert_eq!(client.status().await.workers[0].facts["glibc"], "2.17");
    assert_contains(&stdout(&client.succeed(&Job::new(&["headroom", "--version"])).await), &["headroom"]);
    let pid = up.log().split("\"child-pid\": ").nth(1).unwrap().split(',').next().unwrap().parse().unwrap();
    rustix::process::kill_process(
        rustix::process::Pid::from_raw(pid).unwrap(),
        rustix::process::Signal::TERM,
    )
    .unwrap();
    assert!(up.exit().await.success() && !up.log().contains("corrupted"), "{}", up.log());

    // The worker starts a sandbox's launcher through the loader, with whatever glibc the worker has.
    let (farm, mut worker) =
        (Farm::server(""), Command::new(format!("{sysroot}/lib64/ld-linux-x86-64.so.2")));
    worker.args(["--library-path", &format!("{sysroot}/lib64:{gcc}/lib"), &program]);
    worker.env("PATH", Path::new(&tool("bwrap")).parent().unwrap());
    let _worker = farm.worker_from(worker, "old", "--sandbox bwrap").await;
    assert_eq!(stdout(&farm.client().await.succeed(&Job::sh("pwd")).await), "/headroom/root");
}

#[tokio::test]
#[ignore = "make test-platforms runs it"]
async fn one_build_uses_three_pools_and_nvcc_compiles_in_one() {
    let (farm, tpu) = (Farm::server(""), FakeHost::new().tpu_chips(4, "0x0063"));
    let _workers = [
        farm.worker("plain", "--fact cuda=").await,
        farm.worker("cuda", &format!("--pool cuda --env PATH={}/bin:/usr/bin:/bin", tool("cuda"))).await,
        farm.worker("tpu", &format!("--pool tpu {}", tpu.flag())).await,
    ];
    let workspace = Workspace::of(DEFAULT_BAZEL, "example");
    workspace.append("add.cu", "__global__ void add(int *x) { x[threadIdx.x] += 1; }");
    let nvcc = |name: &str, flags: &str| {
        let cmd = format!("nvcc {flags} -c $< -o $@");
        format!(
            "genrule(name='{name}', srcs=['add.cu'], outs=['{name}.o'], cmd='{cmd}', exec_properties={{'cuda': '>=11.8,<13'}})"
        )
    };
    let too_new = format!("-ccbin {}/bin/x86_64-conda-linux-gnu-g++", tool("gcc-x86_64"));
    for target in [
        nvcc("kernel", "-arch=sm_80"),
        nvcc("blackwell", "-arch=sm_100"),
        nvcc("host", &too_new),
        "genrule(name='chip', outs=['chip.txt'], cmd='echo $$TPU_VISIBLE_CHIPS >$@', exec_properties={'tpu': 'v5e', 'tpu-chips': '4'})".into(),
    ] {
        workspace.append("BUILD", &target);
    }
    output_of(&mut workspace.init(&farm, ""));
    workspace.with_config("build //:hello //:kernel //:chip").await.success().all("remote");
    let history = json_of(&mut farm.command("history"));
    let pool_of = |output: &str| {
        history.as_array().unwrap().iter().find(|entry| entry["output"] == output).unwrap()["pool"].clone()
    };
    assert_eq!(["hello", "kernel.o", "chip.txt"].map(pool_of), ["default", "cuda", "tpu"]);
    assert_contains(
        &shell(&format!("readelf -S {}", workspace.path("bazel-bin/kernel.o").display())),
        &[".nv_fatbin"],
    );
    assert_eq!(fs::read_to_string(workspace.path("bazel-bin/chip.txt")).unwrap(), "0,1,2,3\n");

    assert_contains(
        &workspace.with_config("build //:blackwell //:host --keep_going").await.log,
        &[
            "in pool \"cuda\"",
            "architecture sm_100 (the pool has cuda=12.4.",
            "came with CUDA 12.8",
            "nvcc rejects the host compiler: gcc versions later than 13",
        ],
    );
    let doctor = |more: &str| {
        json_of(headroom().args(format!("doctor --env CUDA_HOME={} {more}", tool("cuda")).split_whitespace()))
            ["problems"]
            .to_string()
    };
    assert!(!doctor("").contains("\"error\""), "{}", doctor(""));
    assert_contains(
        &doctor(&format!("--env PATH={}/bin", tool("gcc-x86_64"))),
        &["gcc versions later than 13"],
    );
}

#[tokio::test]
#[ignore = "make test-platforms runs it"]
async fn a_modules_failure_is_explained_and_fixed_by_env_and_init() {
    // conda's GCC gives what it links an rpath. A module's does not, so this copy loses that.
    let site = FakeHost::new();
    let module = site.path("gcc-14").display().to_string();
    shell(&format!(
        "cp -a {} {module}; cd {module}; sed -i 's|%{{!static:-rpath [^}}]*}}||' lib/gcc/*/*/specs; ln -s x86_64-conda-linux-gnu-gcc bin/gcc",
        tool("gcc-x86_64")
    ));
    let workspace = Workspace::of(DEFAULT_BAZEL, "example");
    workspace.append("tool.cc", "#include <iostream>\nint main(int, char **names) { std::string name = names[0]; std::cout << name.replace(0, 9999, \"GCC \") << __GNUC__; }");
    workspace.append("BUILD", "cc_binary(name='tool', srcs=['tool.cc'], copts=['-std=c++20'])\ngenrule(name='made', tools=[':tool'], outs=['made.txt'], cmd='$(location :tool) >$@')");
    let farm = Farm::server("");
    let path = format!("--slots 2 --env PATH={module}/bin:/usr/bin:/bin");
    let _half = farm.worker("half", &format!("--pool half {path}")).await;

    output_of(&mut workspace.init(&farm, "--pool half"));
    let failed = workspace.with_config("build //:made").await;
    assert!(!failed.succeeded);
    assert_contains(
        &failed.log,
        &[
            "version `GLIBCXX_3.4.31' not found",
            "in pool \"half\": tool needs GLIBCXX_3.4.31",
            "libstdc++.so.6 lacks",
        ],
    );
    let advice = failed.log.split("with `").nth(1).unwrap().split('`').next().unwrap();
    assert!(advice.starts_with(&format!("--env LD_LIBRARY_PATH={module}")), "{advice}");

    let _whole = farm.worker("whole", &format!("--pool whole {path} {advice}")).await;
    output_of(&mut workspace.init(&farm, "--pool whole"));
    workspace.with_config("build //:made").await.success().all("remote");
    assert_eq!(fs::read_to_string(workspace.path("bazel-bin/made.txt")).unwrap(), "GCC 14");
    workspace.with_config("test //...").await.success();
}

/// Returns each "LIBRARY VERSION" that the wheel in `dir` needs and that `libraries` lacks, according to readelf.
fn lacking_by_readelf(dir: &Path, libraries: &str) -> BTreeSet<String> {
    let script = format!(
        r#"for f in $(find {} -name '*.so*'); do readelf -VW $f; done |
           awk '/^Version needs/ {{ on = 1 }} /^Version (symbols|def)/ {{ on = 0 }} on && /File:/ {{ file = $5 }} on && /Name:/ {{ print file, $3 }}' | sort -u |
           while read -r file version; do
             [ -e {libraries}/$file ] || continue
             readelf -VW {libraries}/$file | sed -n '/^Version def/,/^Version needs/p' | grep "Name: $version$" >/dev/null || echo $file $version
           done"#,
        dir.display()
    );
    shell(&script).lines().map(String::from).collect()
}

#[tokio::test]
#[ignore = "make test-platforms runs it"]
async fn audit_agrees_with_readelf_on_real_jaxlib_wheels() {
    // The old host has glibc 2.17 itself, with C++ libraries that were built for it, as a module's are.
    let (old, system) = (FakeHost::new(), "/usr/lib/x86_64-linux-gnu");
    let old_libraries = old.path("lib64").display().to_string();
    shell(&format!(
        "cp -a {0}/x86_64-conda-linux-gnu/sysroot/lib64 {old_libraries}; cp -L {0}/lib/lib{{stdc++.so.6,gcc_s.so.1}} {old_libraries}",
        tool("gcc-x86_64")
    ));
    let farm = Farm::server("");
    // The packaged worker runs on that glibc too, through its loader.
    let mut loader = Command::new(format!("{old_libraries}/ld-linux-x86-64.so.2"));
    loader.args(["--library-path", &old_libraries, &packaged("headroom-worker-x86_64")]);
    let _workers = [
        farm.standalone_worker(loader, "old", &format!("--pool rhel7 {}", old.flag())).await,
        farm.worker("new", "").await,
    ];
    assert_eq!(output_of(farm.command("run --property glibc<=2.17").args(["echo", "ran"])), "ran");

    for (version, platform, loads_on_old) in
        [("0.4.30", "manylinux2014", true), ("0.7.2", "manylinux_2_27", false)]
    {
        let (downloads, unpacked) = (env!("CARGO_TARGET_TMPDIR"), old.path(version));
        let wheel = format!("{downloads}/jaxlib-{version}-cp311-cp311-{platform}_x86_64.whl");
        shell(&format!(
            "[ -e {wheel} ] || {} -m pip download -q --no-deps --python-version 3.11 --platform {platform}_x86_64 -d {downloads} jaxlib=={version}
             {} -q {wheel} -d {}",
            tool("pip"), tool("unzip"), unpacked.display()
        ));
        for (pool, libraries, loads) in
            [("rhel7", old_libraries.as_str(), loads_on_old), ("default", system, true)]
        {
            let verdict =
                json_of(&mut farm.command(&format!("audit {wheel} --pool {pool}")))["pools"][0].clone();
            let name = |lack: &serde_json::Value| {
                format!(
                    "{} {}",
                    lack["library"].as_str().unwrap(),
                    lack["version"].as_str().unwrap_or_default()
                )
            };
            assert_eq!(
                verdict["lacks"].as_array().unwrap().iter().map(name).collect::<BTreeSet<_>>(),
                lacking_by_readelf(&unpacked, libraries)
            );
            assert_eq!(verdict["loads"], loads);
        }
        println!("{}", output_of(&mut farm.command(&format!("audit {wheel}"))));
    }
}
