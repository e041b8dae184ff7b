//! Checks the rules of docs/architecture.md on which crate and which module may import which.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
    sync::LazyLock,
};

use regex::Regex;

use crate::harness::repository;

const CRATES: [&str; 9] = [
    "cli",
    "cli/compile",
    "proto",
    "proto/client",
    "proto/support",
    "server",
    "server/scheduler",
    "server/store",
    "worker",
];

static USE_TREE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?m-u)^ *(?:pub[(a-z)]* )?use ([\w\s:{},*]+);|\b((?:crate|super)(?:::\w+)+)").unwrap()
});
static TOKEN: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?-u)\w+|[{},]").unwrap());

/// The path of a module or an item from its crate's root, such as `["auth", "tokens"]`.
type ItemPath = Vec<String>;
/// For each module, the modules beside it that it imports.
type Imports = BTreeMap<ItemPath, BTreeSet<ItemPath>>;

/// Adds the source of each module under `dir`, without its comments.
fn read_modules(dir: &Path, parent: &[String], modules: &mut BTreeMap<ItemPath, String>) {
    for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        // A module's tests may use the layers above it.
        if name.ends_with("tests") {
            continue;
        }
        let is_root = ["mod", "lib", "main"].contains(&name.as_str());
        let module = if is_root { parent.to_vec() } else { [parent, &[name]].concat() };
        if path.is_dir() {
            read_modules(&path, &module, modules);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let source = fs::read_to_string(&path).unwrap();
            let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
            modules.entry(module).or_default().extend(code.flat_map(|line| [line, "\n"]));
        }
    }
}

fn modules_of(name: &str) -> BTreeMap<ItemPath, String> {
    let mut modules = BTreeMap::new();
    read_modules(&repository().join(name).join("src"), &[], &mut modules);
    modules
}

/// Returns every path in a module's `use` declarations, and every other path that begins with `crate` or `super`.
/// The module's inline tests are left out.
fn paths_in(source: &str) -> Vec<ItemPath> {
    let source = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let mut paths = Vec::new();
    for tree in USE_TREE.captures_iter(source).map(|found| found.extract::<1>().1[0]) {
        let (mut path, mut prefixes) = (ItemPath::new(), vec![0]);
        for token in TOKEN.find_iter(tree).map(|token| token.as_str()).chain([","]) {
            match token {
                "{" => prefixes.push(path.len()),
                "," | "}" => {
                    paths.push(path.clone());
                    prefixes.truncate(prefixes.len() - usize::from(token == "}"));
                    path.truncate(*prefixes.last().unwrap());
                }
                _ => path.push(token.into()),
            }
        }
    }
    paths
}

/// Finds the imports between modules that have the same parent. What a module's children import counts as its own.
fn imports_of(name: &str) -> Imports {
    let modules = modules_of(name);
    let absolute = |module: &ItemPath, path: &ItemPath| {
        let ups = path.iter().take_while(|part| *part == "super").count();
        if path.first().is_some_and(|first| first == "crate") {
            path[1..].to_vec()
        } else {
            [&module[..module.len().saturating_sub(ups)], &path[ups..]].concat()
        }
    };
    let used: BTreeMap<_, Vec<_>> = (modules.iter())
        .map(|(module, source)| {
            (module, paths_in(source).iter().map(|path| absolute(module, path)).collect())
        })
        .collect();
    let mut imports = Imports::new();
    for (module, paths) in &used {
        for path in paths {
            let depth = module.iter().zip(path).take_while(|(own, other)| own == other).count();
            if depth == module.len() || depth == path.len() {
                continue;
            }
            // A name that the parent takes from one of its children counts as an import of that child.
            let parent = module[..depth].to_vec();
            let through_parent =
                used.get(&parent).into_iter().flatten().filter(|own| own.last() == path.get(depth));
            let target = ([path].into_iter().chain(through_parent))
                .filter(|path| path.starts_with(&parent))
                .filter_map(|path| path.get(..=depth))
                .find(|target| modules.contains_key(*target) && *target != &module[..=depth]);
            imports.entry(module[..=depth].to_vec()).or_default().extend(target.map(<[_]>::to_vec));
        }
    }
    imports
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let mut circles = Vec::new();
    for name in CRATES {
        let mut imports = imports_of(name);
        assert!(imports.values().any(|targets| !targets.is_empty()), "no imports were found in {name}");
        // A module is in no circle if it imports none of those that are left, or if none of them imports it.
        while let Some(module) = imports.keys().find(|module| {
            !imports[*module].iter().any(|target| imports.contains_key(target))
                || !imports.values().any(|targets| targets.contains(*module))
        }) {
            imports.remove(&module.clone());
        }
        for (module, targets) in &imports {
            let targets = targets.iter().filter(|target| imports.contains_key(*target));
            circles.extend(
                targets.map(|target| format!("{name}: {} imports {}", module.join("::"), target.join("::"))),
            );
        }
    }
    assert!(circles.is_empty(), "{circles:#?}");
}

#[test]
fn each_module_of_the_server_imports_only_those_declared_before_it() {
    let root = &modules_of("server")[&ItemPath::new()];
    let position = |module: &ItemPath| root.find(&format!("mod {};", module[0])).unwrap();
    for (module, targets) in imports_of("server").iter().filter(|(module, _)| module.len() == 1) {
        for target in targets {
            assert!(position(target) < position(module), "{module:?} imports {target:?}");
        }
    }
}

#[test]
fn only_the_upper_layers_of_the_server_know_grpc_statuses() {
    let is_status = |path: &ItemPath| *path == ["tonic", "Status"];
    let users: BTreeSet<_> = (modules_of("server").into_iter())
        .filter(|(_, source)| source.contains("tonic::Status") || paths_in(source).iter().any(is_status))
        .map(|(module, _)| module.first().cloned().unwrap_or_default())
        .collect();
    assert_eq!(users, ["api", "cluster", "frontend", "http", "web"].map(String::from).into());
}

#[test]
fn the_lower_crates_do_not_list_what_they_must_not_use() {
    for (name, forbidden) in [
        ("server/scheduler", &["tokio", "tonic", "headroom-store", "headroom-server"][..]),
        ("server/store", &["tonic", "headroom-scheduler", "headroom-server"]),
        ("worker", &["headroom-scheduler", "headroom-store", "headroom-server"]),
    ] {
        let manifest = fs::read_to_string(repository().join(name).join("Cargo.toml")).unwrap();
        for line in manifest.lines() {
            assert!(!forbidden.iter().any(|dependency| line.starts_with(dependency)), "{name} lists {line}");
        }
    }
}
