//! Tests the facts that `headroom doctor` detects, on this host and on fake ones.

use std::process::Command;

use serde_json::Value;

use crate::harness::{host::FakeHost, *};

fn doctor(flags: &str) -> Command {
    let mut command = headroom();
    command.args(["doctor", "--memory-backend=proc"]).args(flags.split_whitespace());
    command
}

/// Asserts that `report` has the facts in `expected`, which holds NAME=VALUE pairs. An empty value means that the
/// fact must be absent.
#[track_caller]
fn assert_facts(report: &Value, expected: &str) {
    for (name, value) in expected.split(' ').map(|pair| pair.split_once('=').unwrap()) {
        assert_eq!(report["facts"][name].as_str().unwrap_or_default(), value, "{name} in {report:#}");
    }
}

fn nvcc(version: &str) -> String {
    format!("echo 'Cuda compilation tools, release {version:.4}, V{version}'")
}

/// Returns a script that answers the worker's probes as this version of GCC does.
fn gcc(version: [u32; 3], prefix: &str) -> String {
    let [major, minor, patch] = version;
    format!(
        "case $1 in -print*) echo {prefix}/lib/gcc/../../lib64/libstdc++.so; exit;; esac
         printf '#define __GNUC__ {major}\\n#define __GNUC_MINOR__ {minor}\\n#define __GNUC_PATCHLEVEL__ {patch}\\n'
         printf '#include <...> search starts here:\\n {prefix}/lib/gcc/../../include/c++\\n /usr/include\\nEnd\\n' >&2"
    )
}

#[test]
fn this_hosts_facts_agree_with_its_own_tools() {
    let shell = |script: &str| output_of(Command::new("sh").args(["-c", script]));
    let report = json_of(&mut doctor("--env PATH"));
    let glibcxx = "readelf -V $(/sbin/ldconfig -p | awk '/libstdc\\+\\+.so.6 .*64/ { print $NF; exit }') \
                   | grep -o 'GLIBCXX_[0-9.]*' | sort -V | tail -n 1 | cut -d_ -f2";
    let (arch, glibc, gcc) =
        (shell("uname -m"), shell("getconf GNU_LIBC_VERSION | cut -d' ' -f2"), shell("gcc -dumpfullversion"));
    assert_facts(&report, &format!("arch={arch} glibc={glibc} gcc={gcc} glibcxx={}", shell(glibcxx)));
    let header =
        shell("echo '#include <vector>' | gcc -xc++ -M - | tr ' ' '\\n' | grep '/vector$' | head -n 1");
    let compiler =
        report["compilers"].as_array().unwrap().iter().find(|compiler| compiler["kind"] == "gcc").unwrap();
    let listed = compiler["include_directories"].as_array().unwrap();
    assert!(listed.contains(&header.strip_suffix("/vector").unwrap().into()), "{header} {listed:?}");
    assert_contains(&output_of(&mut doctor("")), &["measured through proc", "Sandbox      none", &glibc]);
}

#[test]
fn an_environment_module_counts_only_through_the_env_flag() {
    let host = FakeHost::new()
        .library("/lib64/libc.so.6", &["GLIBC_2.2.5", "GLIBC_2.17"])
        .file("/etc/ld.so.conf", "# Site\ninclude ld.so.conf.d/*.conf\n")
        .file("/etc/ld.so.conf.d/old.conf", "/old # since 2015\n")
        .library("/old/libstdc++.so.6", &["GLIBCXX_3.4.9", "GLIBCXX_3.4.19", "CXXABI_1.3.7"])
        .script("/usr/bin/gcc", &gcc([4, 8, 5], "/usr"))
        .script("/sw/gcc/bin/gcc", &gcc([8, 3, 0], "/sw/gcc"))
        .file("/sw/gcc/lib/gcc/specs", "")
        .library("/sw/gcc/lib64/libstdc++.so.6", &["GLIBCXX_3.4.25", "CXXABI_1.3.11"])
        .link("/sw/gcc/lib64/libstdc++.so", "libstdc++.so.6");
    let examine = |flags: &str| json_of(doctor(flags).arg(host.flag()).env("PATH", "/sw/gcc/bin:/usr/bin"));

    let bare = examine("");
    assert_facts(&bare, "glibc=2.17 gcc=4.8.5 glibcxx=3.4.19 cxxabi=1.3.7 cuda= gpus= tpu=");
    assert_contains(&bare["problems"].to_string(), &["this shell finds /sw/gcc/bin/gcc"]);
    let half = examine("--env PATH");
    assert_contains(&half["problems"].to_string(), &["--env LD_LIBRARY_PATH=/sw/gcc/lib64"]);
    assert_contains(&error_of(doctor("--env PATH=/sw/gcc/bin").arg(host.flag())), &["will make builds fail"]);
    let whole = examine("--env PATH --env LD_LIBRARY_PATH=/sw/gcc/lib64");
    assert_facts(&whole, "gcc=8.3.0 glibcxx=3.4.25 cxxabi=1.3.11");
    assert_eq!(
        whole["compilers"][0]["include_directories"],
        serde_json::json!(["/sw/gcc/include/c++", "/usr/include"])
    );
    assert!(!whole["problems"].to_string().contains("error"));
    assert!(bare["fingerprint"] != half["fingerprint"] && half["fingerprint"] != whole["fingerprint"]);
    assert_eq!(bare["fingerprint"], examine("--env TMPDIR=/scratch/job7 --fact rack=4")["fingerprint"]);
}

#[test]
fn cuda_is_found_in_system_module_and_conda_layouts() {
    let host = FakeHost::new()
        .file("/usr/local/cuda-11.1/version.json", r#"{"cuda": {"version": "11.1.105"}}"#)
        .link("/usr/local/cuda", "cuda-11.1")
        .file("/usr/local/cuda/lib64/libcublas.so.11", "")
        .file("/usr/local/cuda/lib64/stubs/libcufft.so", "")
        .script("/sw/cuda/bin/nvcc", &nvcc("11.8.89"))
        .script("/sw/cuda/bin/ptxas", &nvcc("11.8.89"))
        .file("/sw/cuda/lib64/libcufft.so.10", "")
        .file("/sw/cuda/extras/CUPTI/lib64/libcupti.so.11.8", "")
        .library("/sw/cudnn/libcudnn.so.8.9.7", &[])
        .link("/sw/cudnn/libcudnn.so.8", "libcudnn.so.8.9.7")
        .script("/conda/bin/nvcc", &nvcc("12.4.131"))
        .file("/conda/targets/x86_64-linux/lib/libcusolver.so.11", "")
        .file("/conda/lib/libcudnn.so.9", "")
        .file(
            "/conda/include/cudnn_version.h",
            "#define CUDNN_MAJOR 9\n#define CUDNN_MINOR 1\n#define CUDNN_PATCHLEVEL 0\n",
        )
        .file("/legacy/version.txt", "CUDA Version 10.2.89\r\n");
    for (flags, expected) in [
        ("", "cuda=11.1.105 cuda-libs=cublas ptxas= cudnn="),
        (
            "--env PATH=/sw/cuda/bin --env LD_LIBRARY_PATH=/sw/cudnn",
            "cuda=11.8.89 ptxas=11.8.89 cudnn=8.9.7 cuda-libs=cudnn,cufft,cupti",
        ),
        ("--env PATH=/conda/bin", "cuda=12.4.131 cudnn=9.1.0 cuda-libs=cudnn,cusolver"),
        ("--env CUDA_HOME=/legacy", "cuda=10.2.89 cuda-libs="),
        ("--fact CUDA=11.2", "cuda=11.2"),
    ] {
        assert_facts(&json_of(doctor(flags).arg(host.flag())), expected);
    }
    assert_contains(
        &output_of(&mut doctor(&host.flag())),
        &["lacks cudnn, cufft, cupti, cusolver, cusparse, ptxas"],
    );
    assert_contains(&error_of(&mut doctor("--fact cuda=new")), &["fact cuda: \"new\" is not a version"]);
}

#[test]
fn gpus_are_those_that_slurm_granted() {
    let host = FakeHost::new().gpus(4);
    for (variables, expected) in [
        ("", "gpus=4 compute-capability=8.0 cuda-driver=535.104.5"),
        ("SLURM_JOB_ID=1 CUDA_VISIBLE_DEVICES=1,3", "gpus=2"),
        ("SLURM_JOB_ID=1 SLURM_JOB_GPUS=2", "gpus=1"),
        ("SLURM_JOB_ID=1", "gpus= compute-capability="),
        ("CUDA_VISIBLE_DEVICES=NoDevFiles", "gpus="),
        ("CUDA_VISIBLE_DEVICES=GPU-22,-1,3", "gpus=1"),
    ] {
        let variables = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        assert_facts(&json_of(doctor(&host.flag()).envs(variables)), expected);
    }
    assert_contains(&error_of(doctor("--fact gpus=5").arg(host.flag())), &["more than the 4"]);
}

#[test]
fn a_power9_host_with_an_old_driver_is_described() {
    let smi = "case $1 in *compute_cap) exit 2;; esac; echo '0, GPU-a, 440.64.00, Tesla V100-SXM2-16GB'";
    let gpu = "/proc/driver/nvidia/gpus/0004:04:00.0/information";
    let host = FakeHost::new()
        .file("/proc/sys/kernel/arch", "ppc64le\n")
        .file("/proc/cpuinfo", "processor\t: 0\ncpu\t\t: POWER9, altivec supported\n")
        .library("/lib64/libc.so.6", &["GLIBC_2.36"])
        .file("/usr/local/cuda/version.txt", "CUDA Version 11.0.228")
        .file(gpu, "Model: \t\t Tesla V100-SXM2-16GB\nGPU UUID: \t GPU-a\nDevice Minor: \t 0\n")
        .file(
            "/proc/driver/nvidia/version",
            "NVRM version: NVIDIA UNIX ppc64le Kernel Module  440.64.00  Wed Feb 26\n",
        )
        .file("/dev/nvidia0", "");
    // The glibc fact is absent, because the libc above was built for another architecture.
    let expected = "arch=ppc64le isa=altivec,vsx,power8,power9 glibc= gpus=1 compute-capability=7.0 cuda-driver=440.64.0";
    assert_facts(&json_of(&mut doctor(&host.flag())), expected);
    let host = host.script("/usr/bin/nvidia-smi", smi).file(gpu, "");
    let report = json_of(&mut doctor(&host.flag()));
    assert_facts(&report, expected);
    assert_contains(&report["problems"].to_string(), &["needs driver 450"]);
}

#[test]
fn tpu_chips_and_cpu_levels_are_counted() {
    let v2 = "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3";
    let host = FakeHost::new()
        .file("/proc/sys/kernel/arch", "x86_64")
        .file("/proc/cpuinfo", &format!("flags\t: {v2} avx avx2\nflags\t: {v2} avx\n"))
        .tpu_chips(4, "0x0076")
        .pci("10.1", "0x1ae0", "0x0076")
        .pci("04.0", "0x1ae0", "0x0042")
        .pci("05.0", "0x8086", "0x005e");
    assert_facts(&json_of(&mut doctor(&host.flag())), "tpu=7x tpu-chips=4 isa=x86-64-v2,sse4_1,sse4_2,avx");
    assert_facts(&json_of(doctor(&host.flag()).env("TPU_VISIBLE_CHIPS", "2,3")), "tpu-chips=2");
}
