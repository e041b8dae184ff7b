//! Tests the command line's exit codes, help, completions, colours and progress.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read},
    process::{Child, Command, Stdio},
    sync::{Arc, Mutex},
};

use rustix::{
    pty::{self, OpenptFlags},
    termios::{Winsize, tcsetwinsize},
};

use crate::harness::*;

/// A program that runs on a real pseudo-terminal.
struct Terminal {
    child: Child,
    shown: Arc<Mutex<Vec<u8>>>,
}

impl Terminal {
    fn run(command: &mut Command) -> Self {
        let ours = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        pty::unlockpt(&ours).unwrap();
        tcsetwinsize(&ours, Winsize { ws_row: 50, ws_col: 160, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
        let theirs =
            pty::ioctl_tiocgptpeer(&ours, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)
                .unwrap();
        let child =
            command.env("TERM", "xterm").stdout(theirs.try_clone().unwrap()).stderr(theirs).spawn().unwrap();
        let shown = Arc::new(Mutex::new(Vec::new()));
        let screen = shown.clone();
        std::thread::spawn(move || {
            BufReader::new(File::from(ours))
                .bytes()
                .map_while(Result::ok)
                .for_each(|byte| screen.lock().unwrap().push(byte));
        });
        Self { child, shown }
    }

    /// Waits until the program has printed `phrase`, and returns all that it has printed.
    async fn shows(&self, phrase: &str) -> String {
        let text = || String::from_utf8_lossy(&self.shown.lock().unwrap()).into_owned();
        until(phrase, async || text().contains(phrase)).await;
        text()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Returns a socket, and a loopback URL that refuses connections for as long as the socket lives.
fn closed_port() -> (tokio::net::TcpSocket, String) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("grpc://{}", socket.local_addr().unwrap());
    (socket, url)
}

#[tokio::test]
async fn exit_codes_tell_failures_apart() {
    let (farm, (_socket, closed)) = (Farm::with_auth("up --allow-unsandboxed", ""), closed_port());
    let reader = farm.token("reader --role read");
    for (arguments, code) in [
        ("status".into(), 0),
        ("history import /absent".into(), 1),
        ("status --absent".into(), 2),
        (format!("status --server {closed}"), 3),
        (format!("token list --token-file {}", reader.display()), 4),
        ("explain absent.cc".into(), 5),
        ("pool show absent".into(), 5),
        (format!("cache delete {}", blob(1, 1).0), 5),
        ("run false".into(), 1),
        ("run --pool absent true".into(), 125),
        (format!("run --server {closed} true"), 125),
    ] {
        assert_eq!(farm.command(&arguments).output().unwrap().status.code(), Some(code), "{arguments}");
    }
}

#[tokio::test]
async fn every_subcommand_has_examples_that_parse_and_completes_in_bash() {
    let (dir, (_socket, closed)) = (tempfile::tempdir().unwrap(), closed_port());
    let help = output_of(headroom().arg("--help"));
    let listed = help.split("\n\n").find(|part| part.starts_with("Commands:")).unwrap().lines().skip(1);
    let names: Vec<_> = listed
        .filter_map(|line| line[2..].split(' ').next())
        .filter(|name| !["", "help"].contains(name))
        .collect();
    assert!(names.len() >= 15, "{help}");
    for name in names {
        let help = output_of(headroom().args([name, "--help"]));
        for example in
            help.split_once("Examples:\n").unwrap_or_else(|| panic!("{name} has no examples")).1.lines()
        {
            let mut command = headroom();
            command
                .env("HEADROOM_SERVER", &closed)
                .current_dir(dir.path())
                .args(example.split_whitespace().skip(1));
            // These subcommands would start something, so `--help` stops them after parsing.
            command.args(["up", "server", "worker", "doctor"].contains(&name).then_some("--help"));
            assert_ne!(command.output().unwrap().status.code(), Some(2), "{example}");
        }
    }

    std::fs::write(dir.path().join("script"), output_of(headroom().args(["completions", "Bash"]))).unwrap();
    for (typed, expected) in [("ex", "explain"), ("status --wa", "--watch"), ("cache ver", "verify")] {
        let script = format!(
            r#"source ./script; COMP_WORDS=(headroom {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _headroom headroom "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}""#
        );
        assert_eq!(output_of(Command::new("bash").args(["-c", &script]).current_dir(dir.path())), expected);
    }
}

#[tokio::test]
async fn only_a_terminal_gets_colours_and_progress_and_users_text_never_moves_its_cursor() {
    let farm = Farm::up("");
    let client = farm.client().await;
    let watch = Terminal::run(farm.command("status --watch").env_remove("NO_COLOR"));
    assert_contains(&watch.shows("0/4").await, &["\x1b[H", "\x1b[1mPOOL"]);
    let escapes = "\x1b]0;title\x07\u{9b}2J\u{202e}\nFORGED";
    let job = |script| Job::compile("a.cc", script).outputs(&["out"]);
    client.succeed(&job("true")).await;
    let run = client
        .start_for(
            escapes,
            escapes,
            &job("gate end").arguments(&[escapes]).env(escapes, escapes).file(escapes, ""),
        )
        .await;
    let _other = client.start(&Job::sh("gate end").outputs(&[escapes])).await;
    watch.shows("FORGED").await;

    for arguments in ["status", "status --json", "explain a.cc", "explain a.cc --json"] {
        let piped = output_of(&mut farm.command(arguments));
        assert!(
            piped.contains("FORGED")
                && !piped.contains("\nFORGED")
                && !piped.contains(['\x1b', '\x07', '\u{9b}', '\u{202e}']),
            "{piped}"
        );
    }
    assert_eq!(json_of(&mut farm.command("explain a.cc"))["actions"][0]["changes"][0]["name"], escapes);
    for (setting, has_colour) in [("", true), ("1", false)] {
        let shown =
            Terminal::run(farm.command("explain a.cc").env("NO_COLOR", setting)).shows("/action?id=").await;
        assert_eq!(
            (shown.contains("\x1b[32mrunning"), shown.contains("\x1b]")),
            (has_colour, false),
            "{shown}"
        );
    }

    let mut lines = farm.command("status --watch --json").stdout(Stdio::piped()).spawn().unwrap();
    for line in BufReader::new(lines.stdout.take().unwrap()).lines().take(2) {
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(&line.unwrap()).unwrap()["pools"][0]["running"],
            2
        );
    }
    assert!(lines.wait().unwrap().success(), "it must end quietly with its reader");

    assert_contains(
        &Terminal::run(&mut farm.command("cache verify")).shows("read ").await,
        &["% ", "entries"],
    );
    assert_eq!(farm.command("cache verify").output().unwrap().stderr, b"");
    let drain = Terminal::run(&mut farm.command("drain local --wait"));
    assert_contains(&drain.shows("2 actions on 1 worker").await, &["  0% "]);
    farm.open_gate("end");
    run.succeed().await;
}
