//! Builds fake host file systems, from which a worker detects its platform facts, and small C programs and libraries.

use std::{
    fmt::Write,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use super::output_of;

/// A temporary directory that stands for a host's root. Its builder methods take paths on that host.
///
/// Tests also use it for any small tree of files.
pub struct FakeHost(tempfile::TempDir);

impl FakeHost {
    /// Creates an empty root.
    pub fn new() -> Self {
        // Actions may run as another user.
        Self(tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o755)).tempdir().unwrap())
    }

    /// Returns the flag that makes `headroom worker` or `headroom doctor` detect its facts beneath this root.
    pub fn flag(&self) -> String {
        format!("--probe-root={}", self.0.path().display())
    }

    /// Returns the real path of the host's `path`, and creates its parent directory.
    pub fn path(&self, path: &str) -> PathBuf {
        let path = self.0.path().join(path.trim_start_matches('/'));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    /// Adds a file that holds `text`.
    pub fn file(self, path: &str, text: &str) -> Self {
        fs::write(self.path(path), text).unwrap();
        self
    }

    /// Adds a symlink to `target`.
    pub fn link(self, path: &str, target: &str) -> Self {
        std::os::unix::fs::symlink(target, self.path(path)).unwrap();
        self
    }

    /// Adds an executable shell script.
    pub fn script(self, path: &str, body: &str) -> Self {
        write_script(&self.path(path), body);
        self
    }

    /// Adds a real shared library with these symbol versions. See [`library`].
    pub fn library(self, path: &str, versions: &[&str]) -> Self {
        library(&self.path(path), versions);
        self
    }

    /// Adds an nvidia-smi that lists `count` A100 GPUs, and the device /dev/nvidia-uvm.
    pub fn gpus(self, count: u32) -> Self {
        let row =
            |index| format!("echo '{index}, GPU-{index}{index}-f, 535.104.05, NVIDIA A100-SXM4-40GB, 8.0'");
        self.script("/usr/bin/nvidia-smi", &(0..count).map(row).collect::<Vec<_>>().join("\n"))
            .file("/dev/nvidia-uvm", "")
    }

    /// Adds a PCI device to /sys, at an `address` such as `04.0`.
    pub fn pci(self, address: &str, vendor: &str, device: &str) -> Self {
        let file = |name| format!("/sys/bus/pci/devices/0000:00:{address}/{name}");
        self.file(&file("vendor"), &format!("{vendor}\n")).file(&file("device"), &format!("{device}\n"))
    }

    /// Adds `count` TPU chips. `device` is their PCI device id, which tells the generation.
    pub fn tpu_chips(self, count: u32, device: &str) -> Self {
        (0..count).fold(self, |host, chip| host.pci(&format!("1{chip}.0"), "0x1ae0", device))
    }
}

/// Writes an executable `/bin/sh` script at `path`.
pub fn write_script(path: &Path, body: &str) {
    // Another process writes the script. Otherwise a fork of this process could still have it open for writing when
    // it is run.
    let write = r#"printf '#!/bin/sh\n%s\n' "$1" >"$0"; chmod +x "$0""#;
    output_of(Command::new("sh").args(["-c", write]).arg(path).arg(body));
}

/// Builds a shared library that defines the function `f0` at the first of `versions`, `f1` at the second, and so on.
///
/// The library's soname is its file name up to the first number, such as `libm.so.6`.
pub fn library(path: &Path, versions: &[&str]) {
    let (mut source, mut script) = (String::new(), String::new());
    for (index, version) in versions.iter().enumerate() {
        writeln!(source, "int f{index}(void) {{ return 0; }}").unwrap();
        writeln!(script, "{version} {{ f{index}; }};").unwrap();
    }
    let name = path.file_name().unwrap().to_str().unwrap();
    let soname = name.split('.').take(3).collect::<Vec<_>>().join(".");
    let map = tempfile::NamedTempFile::new().unwrap();
    fs::write(&map, script).unwrap();
    let mut flags = format!("-shared -fPIC -nostdlib -Wl,-soname,{soname}");
    if !versions.is_empty() {
        write!(flags, " -Wl,--version-script={}", map.path().display()).unwrap();
    }
    compile(path, &source, &flags);
}

/// Compiles the C text `source` to the file `output`, with gcc and `flags`.
pub fn compile(output: &Path, source: &str, flags: &str) {
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    fs::write(&file, source).unwrap();
    output_of(Command::new("gcc").arg(file.path()).args(flags.split_whitespace()).arg("-o").arg(output));
}
