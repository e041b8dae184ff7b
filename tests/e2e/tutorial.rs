//! Runs the commands of the tutorial.

use std::{env, fs, os::unix::fs::symlink, process::Command};

use crate::harness::{
    bazel::{DEFAULT_BAZEL, Workspace},
    markdown::{CodeBlock, Page, assert_printed, first_missing_line},
    namespace::Namespace,
    *,
};

/// The tutorial's two hosts. Each host is a home directory, and both are in one private network namespace, where the
/// tutorial's port is always free and `head` is the name of an address other than loopback.
struct Hosts {
    network: Namespace,
    /// The workspace that `~/hello` links to. It has the repositories that Bazel would otherwise download.
    _workspace: Workspace,
}

impl Hosts {
    fn new() -> Self {
        let (network, workspace) = (Namespace::network(), Workspace::empty(DEFAULT_BAZEL));
        for dir in ["bin", "head", "node1"] {
            fs::create_dir(network.path(dir)).unwrap();
        }
        fs::write(network.path("shell-state"), "").unwrap();
        symlink(workspace.path(""), network.path("head/hello")).unwrap();
        symlink(program_under_test(), network.path("bin/headroom")).unwrap();
        // Bazel is installed under the real home directory. With --batch, no Bazel server outlives the namespace.
        let [home, cache] = ["HOME", "XDG_CACHE_HOME"].map(|name| env::var(name).unwrap_or_default());
        let bazel = workspace.program();
        host::write_script(
            &network.path("bin/bazel"),
            &format!(r#"HOME='{home}' XDG_CACHE_HOME='{cache}' exec '{}' --batch "$@""#, bazel.display()),
        );
        // The hosts share a file system and run no SSH server, so scp is a local copy.
        host::write_script(
            &network.path("bin/scp"),
            &format!(r#"[ "$2" = node1: ] && cp "$1" '{}'"#, network.path("node1").display()),
        );
        Self { network, _workspace: workspace }
    }

    /// Returns a command that runs `script` in the home directory of `host`, with none of the caller's settings.
    fn shell(&self, host: &str, script: &str) -> Command {
        let (mut shell, home) = (Command::new("bash"), self.network.path(host));
        for (name, _) in headroom().get_envs() {
            shell.env_remove(name);
        }
        let path = format!("{}:{}", self.network.path("bin").display(), env::var("PATH").unwrap());
        shell.env_remove("XDG_CACHE_HOME").env_remove("XDG_CONFIG_HOME").env("HOME", &home).env("PATH", path);
        self.network.enter(shell.args(["-ec", script]).current_dir(home))
    }

    /// Runs `commands` in the client's terminal, which keeps its directory and exported variables between calls.
    /// Returns all that the commands print.
    fn run(&self, commands: &str) -> String {
        let script = format!(
            "exec >&2; source \"$0\"\n{commands}{{ export -p; printf 'cd %q\\n' \"$PWD\"; }} >\"$0\""
        );
        let output = self.shell("head", &script).arg(self.network.path("shell-state")).output().unwrap();
        let printed = String::from_utf8_lossy(&output.stderr).into_owned();
        assert!(output.status.success(), "these commands failed:\n{commands}\n{printed}");
        printed
    }

    /// Starts `command` on `host`, and waits until the command has printed `expected`.
    async fn start(&self, host: &str, command: &str, expected: &str) -> Process {
        let log = self.network.path(&format!("{host}.log"));
        fs::write(&log, "").unwrap();
        let process = Process::start(&mut self.shell(host, &format!("exec >&2; exec {command}")), log);
        until(&format!("{command} prints:\n{expected}"), async || {
            assert!(is_alive(&process.pid().to_string()), "this command has exited: {command}");
            first_missing_line(&process.log(), expected).is_none()
        })
        .await;
        process
    }
}

#[tokio::test]
async fn the_tutorials_commands_print_what_the_tutorial_shows() {
    let (tutorial, hosts) = (Page::read("docs/tutorial.md"), Hosts::new());
    let (mut server, mut worker) = (None, None);
    for (CodeBlock { info, code }, expected) in tutorial.steps() {
        match info.as_str() {
            "sh install" => not_tested(&format!("the tutorial's `{}`", code.trim())),
            "sh server" => {
                // Dropping the earlier server sends SIGINT to it, as the reader's Ctrl-C does.
                drop(server.take());
                server = Some(hosts.start("head", code, expected).await);
            }
            "sh worker" => worker = Some(hosts.start("node1", code, expected).await),
            "sh client" => assert_printed(code, &hosts.run(code), expected),
            _ => panic!("the test does not know where to run a block marked {info:?}:\n{code}"),
        }
    }
    let pinned_version = fs::read_to_string(hosts.network.path("head/hello/.bazelversion")).unwrap();
    assert_eq!(pinned_version.trim(), DEFAULT_BAZEL, "the tutorial must name the Bazel that this test runs");
    assert!(worker.expect("the tutorial starts no worker").exit().await.success());
}
