//! Running the program as an ordinary user, even when the tests run as root.

use std::{
    fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use super::{Farm, output_of, program_under_test, rig::guest_backends, tool};

const NOBODY: u32 = 65534;
/// These sandboxes need no tool.
const BUILT_IN: [&str; 3] = ["namespaces", "landlock", "none"];

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Says whether the kernel has Landlock, and says so loudly if it has not.
pub fn has_landlock() -> bool {
    let report = super::headroom().args(["doctor", "--sandbox=landlock"]).output().unwrap();
    let lacks_it = String::from_utf8_lossy(&report.stdout).contains("with Landlock enabled");
    if lacks_it {
        super::not_tested("this kernel has no Landlock");
    }
    !lacks_it
}

/// The program, with `tools` in its PATH. That user may not be able to reach root's files, and so gets copies.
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
        .map(|name| reachable(farm, name).with_file_name(""));
    command.env("PATH", std::env::join_paths(directories.chain(["/usr/bin".into(), "/bin".into()])).unwrap());
    as_user(&mut command);
    command
}

/// As [`headroom`], with a file system at `dir` that is only its own. `options` are those of tmpfs, such as `size=64m`.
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

/// Fills the disk that `process` has at `dir`, as another program would. Returns the file to remove.
pub fn fill_disk(process: &super::Process, dir: &Path) -> PathBuf {
    let filler = PathBuf::from(format!("/proc/{}/root{}/filler", process.pid(), dir.display()));
    let said = super::complaint_of(as_user(Command::new("cp").arg("/dev/zero").arg(&filler)));
    super::assert_says(&said, &["No space left"]);
    filler
}

pub fn as_user(command: &mut Command) -> &mut Command {
    if is_root() { command.uid(NOBODY).gid(NOBODY).current_dir("/") } else { command }
}

/// Gives what is at `path` to that user.
pub fn give(path: &Path) {
    if is_root() {
        output_of(Command::new("chown").args(["-hR", &format!("{NOBODY}:{NOBODY}")]).arg(path));
    }
}

/// The path of a tool that the user can run.
pub fn reachable(farm: &Farm, name: &str) -> PathBuf {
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
