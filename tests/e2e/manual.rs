//! Checks the manual against the program: the tutorial's commands, the links, and the reference of settings.

use std::{
    collections::BTreeSet,
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use regex::Regex;

use crate::harness::{
    bazel::{DEFAULT_BAZEL, Workspace},
    namespace::Namespace,
    *,
};

/// A Markdown file, split at its headings.
struct Page {
    path: PathBuf,
    /// The sections in order. The first holds any text before the first heading.
    sections: Vec<Section>,
    code_blocks: Vec<CodeBlock>,
}

/// A heading and the text up to the next heading of any level, without fenced code.
#[derive(Default)]
struct Section {
    heading: String,
    text: String,
}

/// A fenced block of code.
struct CodeBlock {
    /// The text after the opening fence, such as `sh client`.
    info: String,
    code: String,
}

impl Page {
    /// Reads the file at `path`, which is absolute or relative to the repository.
    fn read(path: impl AsRef<Path>) -> Self {
        let path = repository().join(path);
        let text = fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        let (mut sections, mut code_blocks) = (vec![Section::default()], Vec::new());
        let is_fence = |line: &str| line.trim_start().starts_with("```");
        let mut lines = text.split_inclusive('\n');
        while let Some(line) = lines.next() {
            if is_fence(line) {
                let code = lines.by_ref().take_while(|line| !is_fence(line)).collect();
                code_blocks.push(CodeBlock { info: line.trim().trim_start_matches('`').into(), code });
            } else if line.starts_with('#') {
                let heading = line.trim_start_matches('#').trim().into();
                sections.push(Section { heading, text: String::new() });
            } else {
                sections.last_mut().unwrap().text.push_str(line);
            }
        }
        Self { path, sections, code_blocks }
    }

    fn section(&self, heading: &str) -> &Section {
        let found = self.sections.iter().find(|section| section.heading == heading);
        found.unwrap_or_else(|| panic!("{} needs a section with the heading {heading}", self.path.display()))
    }

    /// Follows a link on this page, as [`follow`] does.
    fn follow(&self, link: &str) -> Result<String, String> {
        if link.starts_with('#') {
            return follow(&self.path, link);
        }
        follow(self.path.parent().unwrap(), link)
    }
}

impl Section {
    /// Returns the anchor that GitHub gives to the heading.
    fn anchor(&self) -> String {
        let heading = self.heading.to_lowercase().replace(' ', "-");
        heading.chars().filter(|c| c.is_alphanumeric() || "-_".contains(*c)).collect()
    }

    /// Returns the targets of the links and images that have no URL scheme.
    fn relative_links(&self) -> impl Iterator<Item = &str> {
        let targets = self.text.split("](").skip(1).filter_map(|rest| rest.split([')', ' ']).next());
        targets.filter(|target| !target.contains(':'))
    }
}

/// Follows `link` from the path `base`. Returns the text of the section that the link's anchor names, or an empty
/// text if the link has no anchor. The error says why the link is broken.
fn follow(base: &Path, link: &str) -> Result<String, String> {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let path = if file.is_empty() { base.into() } else { base.join(file) };
    if !path.exists() {
        return Err(format!("{link} names no file"));
    }
    if anchor.is_empty() {
        return Ok(String::new());
    }
    let section = Page::read(path).sections.into_iter().find(|section| section.anchor() == anchor);
    section.map(|section| section.text).ok_or_else(|| format!("{link} names no heading"))
}

#[track_caller]
fn assert_no_problems(problems: &[String]) {
    assert!(problems.is_empty(), "\n{}", problems.join("\n"));
}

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
        shell.env_remove("XDG_CACHE_HOME").env("HOME", &home).env("PATH", path);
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

/// Returns the first line of `expected` that `printed` lacks. The lines must come in order, and other lines may come
/// between them. In `expected`, `...` matches any text, and a run of spaces matches any other run of spaces.
fn first_missing_line<'a>(printed: &str, expected: &'a str) -> Option<&'a str> {
    let squeeze = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    let mut printed = printed.lines().map(squeeze);
    expected.lines().find(|line| {
        let parts: Vec<_> = squeeze(line).split("...").map(regex::escape).collect();
        let pattern = Regex::new(&format!("^{}$", parts.join(".*"))).unwrap();
        !printed.any(|line| pattern.is_match(&line))
    })
}

#[tokio::test]
async fn the_tutorials_commands_print_what_the_tutorial_shows() {
    let (tutorial, hosts) = (Page::read("docs/tutorial.md"), Hosts::new());
    let (mut server, mut worker) = (None, None);
    let mut blocks = tutorial.code_blocks.iter().peekable();
    while let Some(CodeBlock { info, code }) = blocks.next() {
        let expected = blocks.next_if(|next| next.info == "text").map_or("", |next| &next.code);
        match info.as_str() {
            "sh install" => not_tested(&format!("the tutorial's `{}`", code.trim())),
            "sh server" => {
                // Dropping the earlier server sends SIGINT to it, as the reader's Ctrl-C does.
                drop(server.take());
                server = Some(hosts.start("head", code, expected).await);
            }
            "sh worker" => worker = Some(hosts.start("node1", code, expected).await),
            "sh client" => {
                let printed = hosts.run(code);
                if let Some(line) = first_missing_line(&printed, expected) {
                    panic!("these commands:\n{code}\ndid not print:\n{line}\n\nThey printed:\n{printed}");
                }
            }
            _ => panic!("the test does not know where to run a block marked {info:?}:\n{code}"),
        }
    }
    let pinned_version = fs::read_to_string(hosts.network.path("head/hello/.bazelversion")).unwrap();
    assert_eq!(pinned_version.trim(), DEFAULT_BAZEL, "the tutorial must name the Bazel that this test runs");
    assert!(worker.expect("the tutorial starts no worker").exit().await.success());
}

#[test]
fn every_link_in_the_manual_and_every_reference_to_it_resolves() {
    let root = repository();
    let is_markdown = |path: &PathBuf| path.extension().is_some_and(|extension| extension == "md");
    let top_level = fs::read_dir(&root).unwrap().map(|entry| entry.unwrap().path());
    let tracked =
        top_level.filter(|path| ![".git", "target", "dist"].iter().any(|name| path.ends_with(name)));
    let files = tracked.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] });
    let (pages, sources): (Vec<_>, Vec<_>) = files.partition(is_markdown);

    let mut links = Vec::new();
    for page in pages.iter().map(Page::read) {
        let targets = page.sections.iter().flat_map(Section::relative_links);
        links.extend(targets.map(|link| (page.path.clone(), page.follow(link))));
    }
    let link_count = links.len();

    // The character before the path must rule out a URL, or another project's directory of the same name.
    let reference = Regex::new(r"(?:^|[^\w/.-])(?:\.\./)*(docs/[\w./-]*\w(?:#[\w-]+)?)").unwrap();
    for path in sources {
        // A binary file is not valid UTF-8, and holds no references.
        let text = fs::read_to_string(&path).unwrap_or_default();
        links.extend(reference.captures_iter(&text).map(|found| (path.clone(), follow(&root, &found[1]))));
    }
    assert!(link_count > 0 && links.len() > link_count, "the test found no links, or no references");

    let broken = links.into_iter().filter_map(|(path, target)| {
        Some(format!("{}: {}", path.strip_prefix(&root).unwrap().display(), target.err()?))
    });
    assert_no_problems(&broken.collect::<Vec<_>>());
}

/// Splits `text` into words, of which flags and the names of variables are one each.
fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c))
}

/// Returns the items that `--help` lists under its headings, such as subcommands and flags. Each comes with its
/// heading, and without its description.
fn help_items(help: &str) -> Vec<(&str, &str)> {
    let (mut heading, mut items) = ("", Vec::new());
    for line in help.lines().filter(|line| !line.is_empty()) {
        match line.len() - line.trim_start().len() {
            0 => heading = line,
            // Clap indents a long flag by six spaces if it has no short form, and a description by more.
            2 | 6 => items.push((heading, line.trim_start().split("  ").next().unwrap())),
            _ => {}
        }
    }
    items
}

/// Adds to `problems` each subcommand, flag and variable of `command` that the reference lacks, and then checks the
/// subcommands of `command`. A command is documented by the introduction of the page, by the section of its top-level
/// subcommand, and by the sections of the two reference pages that this section links to.
fn check_command(page: &Page, command: &[&str], problems: &mut Vec<String>) {
    let mut documentation = page.section("Commands").text.clone();
    if let Some(name) = command.first() {
        let section = page.section(&format!("`headroom {name}`"));
        documentation.push_str(&section.text);
        let is_to_reference = |link: &&str| link.starts_with('#') || link.starts_with("configuration.md#");
        documentation
            .extend(section.relative_links().filter(is_to_reference).flat_map(|link| page.follow(link)));
    }
    let name = [["headroom"].as_slice(), command].concat().join(" ");
    if !documentation.contains(&format!("`{name}")) {
        problems.push(format!("docs/commands.md lacks `{name}`"));
    }

    let help = output_of(headroom().args(command).arg("--help"));
    let items = help_items(&help);
    let options = items.iter().filter(|(_, item)| item.starts_with('-'));
    let flags = options.flat_map(|(_, item)| words(item)).filter(|word| word.starts_with("--"));
    let variables = words(&help).filter(|word| word.starts_with("HEADROOM_"));
    let settings: BTreeSet<_> = flags.chain(variables).collect();
    assert!(settings.contains("--help"), "the test cannot read this help:\n{help}");
    for setting in settings.difference(&words(&documentation).collect()) {
        problems
            .push(format!("docs/commands.md lacks {setting} for `{name}`, and links to no section with it"));
    }

    for (heading, subcommand) in items {
        if heading == "Commands:" && subcommand != "help" {
            check_command(page, &[command, &[subcommand]].concat(), problems);
        }
    }
}

/// What a key of the config file holds.
enum ConfigValue {
    /// A table of settings, with the keys that the program accepts there.
    Settings(Vec<String>),
    /// A table of tables whose names the user chooses, such as `pools`.
    NamedTables,
    /// A single setting, which may be a list or a table of the user's own pairs.
    Setting,
}

/// Finds out what the config key `path` holds, from the program's error about a table there with an unknown key.
fn probe_config(path: &[&str]) -> ConfigValue {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("{} = [[]]", [path, &["unknown"]].concat().join("."))).unwrap();
    // No directory can be made beneath a file, so no farm starts even if the program accepts the config.
    let mut up = headroom();
    up.args(["up", "--config"]).arg(file.path()).arg("--data-dir").arg(file.path().join("data"));
    let error = error_of(&mut up);
    if let Some((_, keys)) = error.split_once("The keys here are: ") {
        ConfigValue::Settings(keys.trim().split(", ").map(String::from).collect())
    } else if error.contains("expected a table") {
        ConfigValue::NamedTables
    } else {
        assert_contains(&error, &["expected one value"]);
        ConfigValue::Setting
    }
}

/// Adds to `problems` each setting at or beneath the config key `path` that the section of its table lacks.
fn check_config(page: &Page, path: &[&str], problems: &mut Vec<String>) {
    match probe_config(path) {
        ConfigValue::Settings(keys) => {
            for key in &keys {
                check_config(page, &[path, &[key.as_str()]].concat(), problems);
            }
        }
        ConfigValue::NamedTables => check_config(page, &[path, &["NAME"]].concat(), problems),
        ConfigValue::Setting => {
            let (key, table) = path.split_last().unwrap();
            let heading = if table.is_empty() { "Server".into() } else { format!("`[{}]`", table.join(".")) };
            if !page.section(&heading).text.contains(&format!("`{key}`")) {
                problems.push(format!("docs/configuration.md lacks the key `{key}` under {heading}"));
            }
        }
    }
}

#[test]
fn the_reference_has_every_command_flag_variable_and_config_key() {
    let mut problems = Vec::new();
    check_command(&Page::read("docs/commands.md"), &[], &mut problems);
    check_config(&Page::read("docs/configuration.md"), &[], &mut problems);
    assert_no_problems(&problems);
}
