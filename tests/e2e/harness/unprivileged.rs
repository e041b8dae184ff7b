//! Runs programs as an unprivileged user: `nobody` if the tests run as root, and otherwise the current user.

use std::{
    fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use super::{Farm, memory_fixture::guest_backends, output_of, program_under_test, tool};

/// The user id and group id of `nobody`.
pub const NOBODY: u32 = 65534;
/// The sandboxes that need no external tool.
const BUILT_IN: [&str; 3] = ["namespaces", "landlock", "none"];

/// Returns whether the tests run as root.
pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Returns whether the kernel has Landlock. If it has not, reports that with [`not_tested`](super::not_tested).
pub fn has_landlock() -> bool {
    let report = super::headroom().args(["doctor", "--sandbox=landlock"]).output().unwrap();
    let is_missing = String::from_utf8_lossy(&report.stdout).contains("with Landlock enabled");
    if is_missing {
        super::not_tested("this kernel has no Landlock");
    }
    !is_missing
}

/// Returns a command that runs `headroom` as the unprivileged user, with `tools` in its PATH. Names of built-in
/// sandboxes among `tools` are ignored.
///
/// The unprivileged user may be unable to reach root's files, and so gets copies in the farm's directory.
pub fn headroom(farm: &Farm, tools: &[&str]) -> Command {
    let mut command = super::headroom();
    if is_root() && guest_backends().is_none() {
        let (program, dir) = (Path::new(program_under_test()), farm.path("program"));
        if fs::create_dir(&dir).is_ok() {
            let libraries = output_of(Command::new("ldd").arg(program));
            let private = libraries
                .split_whitespace()
                .filter(|word| word.starts_with('/') && !word.starts_with("/lib"));
            // Another process makes the copies, so that no fork of this one has the program open for writing.
            output_of(Command::new("cp").arg("-L").arg(program).args(private).arg(&dir));
        }
        command = Command::new(dir.join("headroom"));
        command.env_clear().env("HEADROOM_SANDBOX", "none").env("LD_LIBRARY_PATH", dir);
    }
    let directories = tools
        .iter()
        .filter(|name| !BUILT_IN.contains(name))
        .map(|name| accessible_tool(farm, name).with_file_name(""));
    command.env("PATH", std::env::join_paths(directories.chain(["/usr/bin".into(), "/bin".into()])).unwrap());
    as_user(&mut command);
    command
}

/// Returns a command like that of [`headroom`], which first mounts a tmpfs at `dir` that only the program sees.
///
/// `options` are the mount options, such as `size=64m`.
pub fn with_small_disk(farm: &Farm, dir: &Path, options: &str) -> Command {
    let (program, mut command) = (headroom(farm, &[]), Command::new("unshare"));
    let script = format!(r#"mkdir -p "$0" && mount -t tmpfs -o {options} none "$0" && exec "$@""#);
    command
        .args(["--user", "--map-root-user", "--mount", "sh", "-c", &script])
        .arg(dir)
        .arg(program.get_program());
    command.env_clear().envs(program.get_envs().filter_map(|(name, value)| Some((name, value?))));
    as_user(&mut command);
    command
}

/// Fills the tmpfs that `process` has at `dir`, as another program would. Returns the file to remove to free the
/// space.
pub fn fill_disk(process: &super::Process, dir: &Path) -> PathBuf {
    let filler = PathBuf::from(format!("/proc/{}/root{}/filler", process.pid(), dir.display()));
    let stderr = super::error_of(as_user(Command::new("cp").arg("/dev/zero").arg(&filler)));
    super::assert_contains(&stderr, &["No space left"]);
    filler
}

/// Makes `command` run as the unprivileged user.
pub fn as_user(command: &mut Command) -> &mut Command {
    if is_root() { command.uid(NOBODY).gid(NOBODY).current_dir("/") } else { command }
}

/// Makes the unprivileged user the owner of `path` and all that is beneath it.
pub fn chown_to_user(path: &Path) {
    if is_root() {
        output_of(Command::new("chown").args(["-hR", &format!("{NOBODY}:{NOBODY}")]).arg(path));
    }
}

/// Returns a path of the tool `name` that the unprivileged user can run. Copies the tool to the farm's directory if
/// need be.
pub fn accessible_tool(farm: &Farm, name: &str) -> PathBuf {
    let (program, copy) = (PathBuf::from(tool(name)), farm.path(&format!("tool-{name}")));
    if !is_root() || program.starts_with("/usr") || program.starts_with("/bin") {
        return program;
    }
    if !copy.exists() {
        let script = r#"cp -a --link "$0" "$1" 2>/dev/null || { rm -rf "$1"; cp -a "$0" "$1"; }"#;
        output_of(
            Command::new("sh").args(["-c", script]).arg(program.ancestors().nth(2).unwrap()).arg(&copy),
        );
    }
    copy.join("bin").join(name)
}
