//! Checks the manual against the program: the links, and the reference of settings.

use std::{collections::BTreeSet, fs, path::PathBuf};

use regex::Regex;

use crate::harness::{
    markdown::{Page, Section, follow},
    *,
};

#[track_caller]
fn assert_no_problems(problems: &[String]) {
    assert!(problems.is_empty(), "\n{}", problems.join("\n"));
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
