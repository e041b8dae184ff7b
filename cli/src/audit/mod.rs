//! `headroom audit` says whether a wheel, library or program will load on each pool.

mod contents;

use std::{collections::BTreeMap, fmt::Write, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, bail};
use headroom_proto::{
    PoolName,
    platform::{Version, newest},
    v1,
};
use headroom_support::blocking;

use contents::Binaries;

use crate::{
    client::Client,
    output::{print, print_json},
};

#[derive(clap::Args)]
pub struct Audit {
    /// A wheel, a shared library or a program. The exit code is 6 if it loads on no pool
    file: PathBuf,
    /// Only this pool
    #[arg(long)]
    pool: Option<PoolName>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: Client,
}

/// The result of the audit for one pool. Its field names are those of the JSON output.
#[derive(serde::Serialize)]
struct PoolReport {
    pool: String,
    /// This says whether the file loads. It is `None` if the pool has had no worker, or if everything that is missing
    /// may be at a path that the file names.
    loads: Option<bool>,
    lacks: Vec<MissingDependency>,
}

/// A dependency that a pool lacks: an architecture, a library, or a symbol version of a library.
#[derive(Default, serde::Serialize)]
struct MissingDependency {
    arch: Option<String>,
    library: Option<String>,
    version: Option<String>,
    /// An example of a symbol that has the missing version.
    symbol: Option<String>,
    /// The pool's architecture, or its newest symbol version of the same family.
    pool_has: Option<String>,
    needed_by: Vec<String>,
    /// The paths that the file names, where the workers may have the dependency after all.
    unless_in: Vec<String>,
}

impl Audit {
    pub async fn run(self) -> Result<ExitCode> {
        let path = self.file.clone();
        let spinner = crate::terminal::progress(&format!("reading {}", path.display()), None);
        let binaries = blocking(move || contents::read(&path)).await?;
        drop(spinner);
        let binaries = binaries.with_context(|| self.file.display().to_string())?;
        let pools = self.client.pools(self.pool.as_ref(), true).await?;
        let reports: Vec<_> = pools.iter().map(|pool| check_pool(&binaries, pool)).collect();
        if pools.iter().all(|pool| pool.toolset.is_none()) {
            bail!("nothing is known of a pool until it has had a worker. Start one with `headroom worker`");
        }
        if self.json {
            print_json(
                &serde_json::json!({ "binaries": binaries.keys().collect::<Vec<_>>(), "pools": reports }),
            )?;
        } else {
            print(headroom_support::text::lines(&format!(
                "{}: {}\n{}",
                self.file.display(),
                summary(&binaries),
                render(&reports)
            )))?;
        }
        let loads = reports.iter().any(|report| report.loads == Some(true));
        Ok(if loads { ExitCode::SUCCESS } else { crate::exit::Exit::CheckFailed.into() })
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn check_pool(binaries: &Binaries, pool: &v1::Pool) -> PoolReport {
    let (Some(toolset), Some(arch)) = (&pool.toolset, pool.facts.get("arch")) else {
        return PoolReport { pool: pool.name.clone(), loads: None, lacks: Vec::new() };
    };
    let provided = |library: &str| match contents::bundled(binaries, library) {
        Some(elf) => Some(Vec::from_iter(&elf.defines)),
        None => Some(Vec::from_iter(&toolset.libraries.get(library)?.versions)),
    };

    let mut lacks = BTreeMap::new();
    for (name, elf) in binaries {
        let rpath: Vec<_> = elf.search_path.iter().filter(|dir| dir.starts_with('/')).cloned().collect();
        let mut add = |missing: MissingDependency| {
            let version = missing
                .version
                .as_deref()
                .and_then(Version::of_symbol)
                .map(|(family, version)| (family.to_owned(), version));
            let key = (missing.arch.clone(), missing.library.clone(), version, missing.version.clone());
            lacks.entry(key).or_insert(missing).needed_by.push(name.clone());
        };
        if elf.arch != *arch {
            add(MissingDependency {
                arch: Some(elf.arch.clone()),
                pool_has: Some(arch.clone()),
                ..MissingDependency::default()
            });
            continue;
        }
        if let Some(path) = &elf.interpreter {
            let is_system_loader = ["/lib/", "/lib64/"]
                .iter()
                .any(|dir| path.trim_start_matches("/usr") == format!("{dir}{}", file_name(path)));
            if !is_system_loader || provided(file_name(path)).is_none() {
                let unless_in = Vec::from_iter((!is_system_loader).then(|| path.clone()));
                add(MissingDependency {
                    library: Some(path.clone()),
                    unless_in,
                    ..MissingDependency::default()
                });
            }
        }
        for library in elf.needed.iter().filter(|library| provided(library).is_none()) {
            add(MissingDependency {
                library: Some(library.clone()),
                unless_in: rpath.clone(),
                ..MissingDependency::default()
            });
        }
        for ((library, version), symbol) in &elf.requires {
            // The loader only warns if a library has no versions at all.
            if let Some(defined) =
                provided(library).filter(|defined| !defined.is_empty() && !defined.contains(&version))
            {
                let family = Version::of_symbol(version).map_or("", |(family, _)| family);
                add(MissingDependency {
                    library: Some(library.clone()),
                    version: Some(version.clone()),
                    symbol: symbol.clone(),
                    // glibc must match its loader, so no rpath replaces it.
                    unless_in: if family == "GLIBC" { Vec::new() } else { rpath.clone() },
                    pool_has: newest(defined, family).map(|newest| format!("{family}_{newest}")),
                    ..MissingDependency::default()
                });
            }
        }
    }
    let is_certain = lacks.is_empty() || lacks.values().any(|missing| missing.unless_in.is_empty());
    PoolReport {
        pool: pool.name.clone(),
        loads: is_certain.then_some(lacks.is_empty()),
        lacks: lacks.into_values().collect(),
    }
}

fn summary(binaries: &Binaries) -> String {
    let versions = || binaries.values().flat_map(|elf| elf.requires.keys().map(|(_, version)| version));
    let needs: Vec<_> = (["GLIBC", "GLIBCXX", "CXXABI"].into_iter())
        .filter_map(|family| Some(format!("{family}_{}", newest(versions(), family)?)))
        .collect();
    let count = if binaries.len() == 1 { "1 binary".into() } else { format!("{} binaries", binaries.len()) };
    if needs.is_empty() { count } else { format!("{count}, needing up to {}", needs.join(", ")) }
}

fn render(reports: &[PoolReport]) -> String {
    let mut text = String::new();
    for PoolReport { pool, loads, lacks } in reports {
        let verdict = match loads {
            Some(true) => "loads",
            Some(false) => "will not load",
            None if lacks.is_empty() => "unknown, since it has had no worker",
            None => "loads only if its workers have the paths that the file names",
        };
        _ = write!(text, "\npool \"{pool}\": {verdict}");
        for missing in lacks {
            let [arch, library, has] = [&missing.arch, &missing.library, &missing.pool_has]
                .map(|part| part.as_deref().unwrap_or("none"));
            _ = match &missing.version {
                Some(version) => write!(text, "\n  {library} lacks {version} (it has {has})"),
                None if missing.arch.is_some() => write!(text, "\n  the pool is {has}, not {arch}"),
                None => write!(text, "\n  there is no {library}"),
            };
            _ = write!(text, ", needed by {}", missing.needed_by.first().map_or("", String::as_str));
            if let Some(symbol) = &missing.symbol {
                _ = write!(text, " for {symbol:.60}");
            }
            if missing.needed_by.len() > 1 {
                _ = write!(text, ", and by {} more", missing.needed_by.len() - 1);
            }
            if !missing.unless_in.is_empty() {
                _ = write!(text, ", unless it is at {}", missing.unless_in.join(" or "));
            }
        }
    }
    text
}
