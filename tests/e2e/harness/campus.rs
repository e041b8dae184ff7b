//! A university's cluster on one host: real MUNGE, real Slurm, and Unix users who exist only in a mount namespace.

use std::{
    fmt::Write,
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, chown, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use rustix::process::Signal;

use super::{
    Process,
    bazel::{DEFAULT_BAZEL, workload},
    host,
    namespace::{ADDRESS, Namespace},
    not_tested, output_of, program_under_test, repository,
    services::free_port,
    tool,
    unprivileged::is_root,
};

/// The name of the host, if the campus has a network of its own.
pub const LOGIN_NODE: &str = "login.example.edu";
const FIRST_USER_ID: usize = 40_000;
const FIRST_GROUP_ID: usize = 50_000;

/// Covers each directory that other users cannot enter and that lies above one of the arguments, and mounts the
/// arguments in place again. Then any user can reach the tools and the program under test.
const OPEN_UP: &str = r#"open_up() {
  n=0; for dir; do n=$((n + 1)); mkdir "kept-$n"; mount --rbind "$dir" "kept-$n"; done
  n=0; for dir; do
    n=$((n + 1)) above=$dir
    while above=$(dirname "$above"); [ "$above" != / ]; do
      [ -z "$(find "$above" -maxdepth 0 ! -perm -o+x 2>/dev/null)" ] || mount -t tmpfs -o mode=755 none "$above"
    done
    mkdir -p "$dir"; mount --rbind "kept-$n" "$dir"; umount -l "kept-$n"
  done
}"#;

/// The cluster. Dropping it stops Slurm and MUNGE.
pub struct Campus {
    slurm: Process,
    namespace: Namespace,
    users: Vec<String>,
}

impl Campus {
    /// Starts a cluster with `users`, each of whom has a home directory and a group of their own. With `has_network` it
    /// has a private network, in which the host is [`LOGIN_NODE`]. Returns `None`, and says so, unless this is root.
    pub fn start(users: &[&str], has_network: bool) -> Option<Self> {
        if !is_root() {
            not_tested("logging in with MUNGE, since only root can act as several Unix users");
            return None;
        }
        let dir = tempfile::tempdir().unwrap();
        let path = |name: &str| dir.path().join(name);
        fs::set_permissions(dir.path(), Permissions::from_mode(0o755)).unwrap();
        let mut passwd = fs::read_to_string("/etc/passwd").unwrap();
        for (id, user) in (FIRST_USER_ID as u32..).zip(users) {
            let home = path(&format!("home/{user}"));
            fs::create_dir_all(&home).unwrap();
            chown(&home, Some(id), Some(id)).unwrap();
            writeln!(passwd, "{user}:x:{id}:{id}::{}:/bin/bash", home.display()).unwrap();
        }
        fs::write(path("passwd"), passwd).unwrap();
        fs::copy("/etc/group", path("group")).unwrap();
        fs::write(path("hosts"), format!("127.0.0.1 localhost\n{ADDRESS} {LOGIN_NODE}\n")).unwrap();
        for name in ["bin", "slurm"] {
            fs::create_dir(path(name)).unwrap();
        }
        symlink(program_under_test(), path("bin/headroom")).unwrap();

        let (slurm_root, program) = (PathBuf::from(tool("slurm")), Path::new(program_under_test()));
        let needed = [slurm_root.ancestors().nth(2).unwrap(), program.parent().unwrap(), &repository()];
        let mut preamble =
            format!("{OPEN_UP}\nopen_up {}", needed.map(|dir| format!("'{}'", dir.display())).join(" "));
        preamble += r#"; mount --bind passwd /etc/passwd; mount --bind group /etc/group
            mount -t tmpfs -o mode=755 none /run; mkdir /run/munge; ln -s "$PWD/slurm/munge" /run/munge/munge.socket.2"#;
        if has_network {
            host::compile(&path("interfaces"), include_str!("interfaces.c"), "");
            write!(preamble, "; ./interfaces; mount --bind hosts /etc/hosts; hostname {LOGIN_NODE}").unwrap();
        }
        let namespace = Namespace::start(dir, if has_network { "mnu" } else { "m" }, &preamble);
        let mut command = Command::new(repository().join("tests/services/slurm"));
        command.arg(namespace.path("slurm")).args([free_port(), free_port()].map(|port| port.to_string()));
        command.env("NODE_MIB", "131072").envs(has_network.then_some(("PRIVATE_NETWORK", "1")));
        let mut slurm = Process::start(&mut namespace.enter(&command), namespace.path("slurm.log"));
        slurm.url();
        let campus = Self { slurm, namespace, users: users.iter().map(|user| (*user).into()).collect() };
        campus.set_groups(&[]);
        Some(campus)
    }

    /// Replaces the cluster's groups. Each is a name, and its members with commas between them.
    pub fn set_groups(&self, groups: &[(&str, &str)]) {
        let mut text = fs::read_to_string("/etc/group").unwrap();
        for (id, user) in (FIRST_USER_ID..).zip(&self.users) {
            writeln!(text, "{user}:x:{id}:").unwrap();
        }
        for (id, (name, members)) in (FIRST_GROUP_ID..).zip(groups) {
            writeln!(text, "{name}:x:{id}:{members}").unwrap();
        }
        fs::write(self.path("group"), text).unwrap();
    }

    /// Puts a `bazel` in everyone's PATH. With `--batch`, no Bazel server outlives the namespace.
    pub fn install_bazel(&self) {
        output_of(Command::new(workload("offline/bazel.sh")).args([DEFAULT_BAZEL, "--batch", "version"]));
        let script = format!(
            r#"export DEV_CACHE=$HOME/.dev; mkdir -p "$DEV_CACHE/tools"; ln -sf '{}'/bazel-* "$DEV_CACHE/tools"
            exec '{}' {DEFAULT_BAZEL} --batch "$@""#,
            Path::new(&tool("slurm")).parent().unwrap().display(),
            workload("offline/bazel.sh").display()
        );
        host::write_script(&self.path("bin/bazel"), &script);
    }

    /// Returns the path of `name` in the cluster's directory, which has `home/USER`, and `bin`, which is in PATH.
    pub fn path(&self, name: &str) -> PathBuf {
        self.namespace.path(name)
    }

    /// Returns a command that runs `script` as `user`, in that user's home directory and with a clean environment.
    pub fn shell(&self, user: &str, script: &str) -> Command {
        let path =
            format!("PATH={}:{}:/usr/bin:/bin", self.path("bin").display(), self.path("slurm/bin").display());
        let mut command = Command::new("setpriv");
        command.args(["--reuid", user, "--regid", user, "--init-groups", "--reset-env", "env", &path]);
        command
            .arg(format!("SLURM_CONF={}", self.path("slurm/slurm.conf").display()))
            .args(["bash", "-ec", script]);
        self.namespace.enter(command.current_dir(self.path(&format!("home/{user}"))))
    }

    /// Runs a `script` that must succeed as `user`, and returns its standard output.
    pub fn run(&self, user: &str, script: &str) -> String {
        output_of(&mut self.shell(user, script))
    }

    /// Starts a server on loopback as `user`, with `config` in that user's farm.toml. Returns it with its URL.
    pub fn server(&self, user: &str, config: &str) -> (Process, String) {
        fs::write(self.path(&format!("home/{user}/farm.toml")), config).unwrap();
        let mut command =
            self.shell(user, "exec headroom server --auth --listen 127.0.0.1:0 --config farm.toml");
        let mut server = Process::start(&mut command, self.path(&format!("{user}.log")));
        let url = server.url();
        (server, url)
    }
}

impl Drop for Campus {
    fn drop(&mut self) {
        self.slurm.end(Signal::TERM);
    }
}
