//! A made-up host, for a worker to find facts beneath.

use std::{
    fmt::Write,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use super::output_of;

pub struct Host(tempfile::TempDir);

impl Host {
    pub fn new() -> Self {
        // Actions may run as another user.
        Self(tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o755)).tempdir().unwrap())
    }

    pub fn flag(&self) -> String {
        format!("--probe-root={}", self.0.path().display())
    }

    /// The real path, whose directory is made.
    pub fn path(&self, path: &str) -> PathBuf {
        let path = self.0.path().join(path.trim_start_matches('/'));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub fn file(self, path: &str, text: &str) -> Self {
        fs::write(self.path(path), text).unwrap();
        self
    }

    pub fn link(self, path: &str, target: &str) -> Self {
        std::os::unix::fs::symlink(target, self.path(path)).unwrap();
        self
    }

    pub fn script(self, path: &str, body: &str) -> Self {
        write_script(&self.path(path), body);
        self
    }

    /// A real library, whose soname is its name up to the first number.
    pub fn library(self, path: &str, versions: &[&str]) -> Self {
        library(&self.path(path), versions);
        self
    }

    /// With GPUs that nvidia-smi lists.
    pub fn gpus(self, count: u32) -> Self {
        let row =
            |index| format!("echo '{index}, GPU-{index}{index}-f, 535.104.05, NVIDIA A100-SXM4-40GB, 8.0'");
        self.script("/usr/bin/nvidia-smi", &(0..count).map(row).collect::<Vec<_>>().join("\n"))
            .file("/dev/nvidia-uvm", "")
    }

    pub fn pci(self, address: &str, vendor: &str, device: &str) -> Self {
        let file = |name| format!("/sys/bus/pci/devices/0000:00:{address}/{name}");
        self.file(&file("vendor"), &format!("{vendor}\n")).file(&file("device"), &format!("{device}\n"))
    }

    pub fn tpu_chips(self, count: u32, device: &str) -> Self {
        (0..count).fold(self, |host, chip| host.pci(&format!("1{chip}.0"), "0x1ae0", device))
    }
}

pub fn write_script(path: &Path, body: &str) {
    // Another process writes it, so that no fork of this one has it open when it runs.
    let write = r#"printf '#!/bin/sh\n%s\n' "$1" >"$0"; chmod +x "$0""#;
    output_of(Command::new("sh").args(["-c", write]).arg(path).arg(body));
}

/// Builds a library that defines the function `f0` at the first of `versions`, `f1` at the second, and so on.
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

pub fn compile(output: &Path, source: &str, flags: &str) {
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    fs::write(&file, source).unwrap();
    output_of(Command::new("gcc").arg(file.path()).args(flags.split_whitespace()).arg("-o").arg(output));
}
