//! Tests the leasing of GPUs and TPU chips. The devices are fake, but the workers and the actions are real.

use std::collections::BTreeSet;

use crate::harness::{host::FakeHost, *};

/// Runs 24 actions that ask for `counts` devices in turn, and returns the sets of devices that were leased.
///
/// An action fails if another holds one of its devices.
async fn contend(farm: &Farm, property: &str, variable: &str, counts: &[usize]) -> BTreeSet<String> {
    let client = farm.client().await;
    let mut runs = Vec::new();
    for (index, count) in counts.iter().cycle().take(24).enumerate() {
        let script = format!(
            "set -e; all=$(echo ${variable} | tr , ' '); for d in $all; do mkdir $T/held-$d; done
             head -c 20M /dev/zero | sha256sum >/dev/null
             for d in $all; do rmdir $T/held-$d; done; echo ${variable} # {index}"
        );
        runs.push((count, client.start(&Job::sh(&script).property(property, &count.to_string())).await));
    }
    let mut leased = BTreeSet::new();
    for (count, run) in runs {
        let names = stdout(&run.succeed().await);
        assert_eq!(names.split(',').count(), *count);
        leased.insert(names);
    }
    leased
}

#[tokio::test]
async fn two_actions_never_hold_one_gpu_even_on_two_workers_of_a_host() {
    let (farm, host) = (Farm::server(""), FakeHost::new().gpus(4));
    let mut workers = Vec::new();
    for name in ["first", "second"] {
        let mut job = headroom();
        job.env("SLURM_JOB_ID", "7").env("CUDA_VISIBLE_DEVICES", "1,3");
        workers.push(farm.worker_from(job, name, &format!("--slots 4 {}", host.flag())).await);
    }
    let leased = contend(&farm, "gpus", "CUDA_VISIBLE_DEVICES", &[1, 1, 1, 2]).await;
    assert_eq!(Vec::from_iter(leased), ["1", "1,3", "3"]);
}

#[tokio::test]
async fn tpu_chips_are_leased_in_blocks_that_are_wired_together() {
    let host = FakeHost::new().tpu_chips(4, "0x005e");
    let farm = Farm::up(&host.flag());
    for block in contend(&farm, "tpu-chips", "TPU_VISIBLE_CHIPS", &[1, 2, 1, 1, 2, 4]).await {
        assert!(["0", "1", "2", "3", "0,1", "2,3", "0,1,2,3"].contains(&block.as_str()), "{block}");
    }
    let job = Job::sh("echo [$TPU_VISIBLE_CHIPS] $TPU_CHIPS_PER_PROCESS_BOUNDS $TPU_PROCESS_BOUNDS")
        .property("tpu", "v4");
    let client = farm.client().await;
    assert_eq!(stdout(&client.succeed(&job).await), "[]");
    assert_eq!(stdout(&client.succeed(&job.property("tpu-chips", "2")).await), "[0,1] 1,2,1 1,1,1");
}

#[tokio::test]
async fn xlas_gpu_tests_get_a_gpu_and_its_compiles_get_none() {
    let host = FakeHost::new().gpus(1).file("/usr/local/cuda/version.txt", "CUDA Version 12.4.1");
    let farm = Farm::server("[pools.gpu-pool]\nimages = ['gcr.io/tensorflow-sigs/*']");
    let _plain = farm.worker("plain", &FakeHost::new().flag()).await;
    let _gpu = farm.worker("gpu", &format!("--pool gpu-pool --slots 2 {}", host.flag())).await;
    let client = farm.client().await;
    let test = Job::sh("mark test ${CUDA_VISIBLE_DEVICES-unset}; gate go")
        .property("Pool", "gpu-pool")
        .property("dockerRuntime", "nvidia")
        .property("container-image", "docker://gcr.io/tensorflow-sigs/build@sha256:ab");
    let test = client.start(&test).await;
    assert_eq!(farm.wait_for_marks("test", 1).await, ["0"]);
    assert_eq!(farm.status().await.workers[1].running[0].gpus, 1);

    let compile = Job::sh("echo [${CUDA_VISIBLE_DEVICES-unset}]").env("CUDA_VISIBLE_DEVICES", "0");
    assert_eq!(stdout(&client.succeed(&compile.property("cuda", ">=11.8")).await), "[]");
    let too_many = client.try_start(&Job::sh("true").property("gpus", "2")).await;
    assert_refused(too_many, Code::FailedPrecondition, "pool \"gpu-pool\" has arch=x86_64, gpus=1");
    farm.open_gate("go");
    test.succeed().await;
}

#[tokio::test]
async fn a_worker_leases_only_the_devices_that_it_was_granted() {
    let (farm, host) = (Farm::server(""), FakeHost::new().tpu_chips(4, "0x005e"));
    let mut job = headroom();
    job.envs([("SLURM_JOB_ID", "7"), ("SLURM_JOB_GPUS", "2,3"), ("TPU_VISIBLE_CHIPS", "1,2,3")]);
    let _worker = farm.worker_from(job, "worker", &format!("--fact gpus=2 {}", host.flag())).await;
    let job = Job::sh("echo $CUDA_VISIBLE_DEVICES $TPU_VISIBLE_CHIPS")
        .property("gpus", "1")
        .property("tpu-chips", "2");
    assert_eq!(stdout(&farm.client().await.succeed(&job).await), "2 2,3");
}

#[tokio::test]
async fn a_sandbox_numbers_its_gpus_from_zero() {
    let information =
        |minor| format!("Model: NVIDIA A100\nGPU UUID: GPU-sandboxed-{minor}\nDevice Minor: {minor}\n");
    let host = (0..2).fold(FakeHost::new(), |host, minor| {
        host.file(&format!("/proc/driver/nvidia/gpus/0000:0{minor}:00.0/information"), &information(minor))
            .file(&format!("/dev/nvidia{minor}"), "")
    });
    let (farm, mut job) = (Farm::server(""), headroom());
    job.env("CUDA_VISIBLE_DEVICES", "1").env("PATH", std::path::Path::new(&tool("bwrap")).parent().unwrap());
    let _worker = farm.worker_from(job, "worker", &format!("--sandbox bwrap {}", host.flag())).await;
    let job = Job::sh("echo $CUDA_VISIBLE_DEVICES").property("gpus", "1");
    assert_eq!(stdout(&farm.client().await.succeed(&job).await), "0");
}

#[tokio::test]
async fn a_tpu_lease_tells_libtpu_what_the_metadata_server_would() {
    let (farm, host) = (Farm::server(""), FakeHost::new().tpu_chips(4, "0x0063"));
    let mut pod = headroom();
    pod.env("TPU_TOPOLOGY", "4x4").env("VBAR_CONTROL_SERVICE_URL", "10.0.0.1:8353");
    let _first = farm.worker_from(pod, "first", &format!("--env TPU_WORKER_ID=3 {}", host.flag())).await;
    let (client, list) = (farm.client().await, Job::sh("env | grep -E 'TPU|BOUNDS|VBAR' | sort"));
    assert_eq!(
        stdout(&client.succeed(&list.clone().property("tpu-chips", "4")).await).replace('\n', " "),
        "ALLOW_MULTIPLE_LIBTPU_LOAD=1 CHIPS_PER_HOST_BOUNDS=2,2,1 HOST_BOUNDS=1,1,1 TPU_ACCELERATOR_TYPE=v5litepod-4 \
         TPU_CHIPS_PER_HOST_BOUNDS=2,2,1 TPU_CHIPS_PER_PROCESS_BOUNDS=2,2,1 TPU_HOST_BOUNDS=1,1,1 TPU_PROCESS_BOUNDS=1,1,1 \
         TPU_RUNTIME_METRICS_PORTS=8431,8432,8433,8434 TPU_SKIP_MDS_QUERY=true TPU_TOPOLOGY=4x4 TPU_TOPOLOGY_ALT=false \
         TPU_TOPOLOGY_WRAP=false,false,false TPU_VISIBLE_CHIPS=0,1,2,3 TPU_WORKER_HOSTNAMES=localhost TPU_WORKER_ID=3 \
         VBAR_CONTROL_SERVICE_URL=10.0.0.1:8353"
    );
    // The pool accepts another host of the same TPU slice.
    let _second = farm.worker("second", &format!("--env TPU_WORKER_ID=2 {}", host.flag())).await;
}

#[tokio::test]
async fn locked_memory_is_raised_and_doctor_checks_its_limit() {
    let host = FakeHost::new().tpu_chips(4, "0x005e");
    let with_ulimit = |limits: &str| {
        let mut shell = std::process::Command::new("bash");
        shell.args(["-ec", &format!("{limits}; exec \"$0\" \"$@\""), env!("CARGO_BIN_EXE_headroom")]);
        shell.env("HEADROOM_SANDBOX", "none");
        shell
    };
    let report = json_of(with_ulimit("ulimit -l 64").args(["doctor", &host.flag()]));
    assert_contains(&report["problems"].to_string(), &["may lock only 64 KiB", "LimitMEMLOCK=infinity"]);

    let farm = Farm::server("");
    let _worker = farm.worker_from(with_ulimit("ulimit -l 64; ulimit -Sl 8"), "worker", &host.flag()).await;
    assert_eq!(stdout(&farm.client().await.succeed(&Job::sh("ulimit -l")).await), "64");
}

#[test]
fn a_missing_nvidia_uvm_device_is_created_or_reported() {
    let booted = || {
        let host = FakeHost::new().gpus(1);
        std::fs::remove_file(host.path("/dev/nvidia-uvm")).unwrap();
        host
    };
    let problems =
        |host: &FakeHost| json_of(headroom().args(["doctor", &host.flag()]))["problems"].to_string();
    assert_contains(&problems(&booted()), &["/dev/nvidia-uvm is missing", "nvidia-modprobe -u -c 0"]);
    let helper = r#"[ "$*" = '-u -c 0' ] && : >"${0%/usr/bin/*}/dev/nvidia-uvm""#;
    assert!(!problems(&booted().script("/usr/bin/nvidia-modprobe", helper)).contains("nvidia-uvm"));
}
