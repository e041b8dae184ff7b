//! Explains why an action failed, when the cause is something that its pool lacks.
//!
//! [`Symptom::find`] recognises the kind of failure in the action's output, and [`RunEnvironment::explain`] words the
//! cause and the fix.

mod symptom;

use headroom_proto::platform::{Version, newest};
use headroom_scheduler::{Platform, Pools, WorkerSpec};

pub use symptom::Symptom;

/// The worker on which an action ran, the GPUs that it was given, and the pools that it might use instead.
pub struct RunEnvironment<'a> {
    pub worker: &'a WorkerSpec,
    pub leased_gpus: u32,
    pub pools: &'a Pools,
}

impl RunEnvironment<'_> {
    /// Returns the rest of a sentence that begins with the action's name, and then the fix. Returns `None` if the pool
    /// is not the cause.
    pub fn explain(&self, symptom: &Symptom) -> Option<String> {
        let cause = match symptom {
            Symptom::MissingSymbolVersion { library, version, needed_by } => {
                self.explain_symbol_version(library, version, needed_by)
            }
            Symptom::MissingLibrary(name) => format!(
                "the loader finds no {name} there. Install it on the pool's workers, give them its directory with \
                 `--env LD_LIBRARY_PATH=DIR`, or make it an input of the action.{}",
                self.other_pools_with(|platform| platform.toolset.libraries.contains_key(name))
            ),
            Symptom::WrongArchitecture(file) => format!(
                "{file} is not built for this pool's architecture ({}). Build it for the pool, with the toolchain that \
                 `headroom init --pool {}` writes, or send the action to another with the exec property Arch. If it is a \
                 script that another program starts, give it a #! line.",
                self.describe_facts(&["arch"]),
                self.worker.pool
            ),
            Symptom::IllegalInstruction => format!(
                "it met an illegal instruction. Unless that is a deliberate trap, it was built for a newer CPU than this \
                 one ({}). Avoid -march=native, or ask for what it needs with the exec property ISA.",
                self.describe_facts(&["arch", "isa"])
            ),
            // From GCC 13 on, libstdc++ itself sets up std::cout. Some builds of GCC record no symbol version for that,
            // so a program that loads an older libstdc++ crashes.
            Symptom::SegmentationFault => {
                format!(
                    "it crashed, perhaps because it loaded an old libstdc++. {}",
                    self.unloaded_module_advice()?
                )
            }
            Symptom::MissingInterpreter(name) => {
                format!("the interpreter {name} is not there. {}", self.installation_advice(name))
            }
            Symptom::MissingTool(name) => {
                format!("the program {name} is not there. {}", self.installation_advice(name))
            }
            Symptom::UnsupportedGpuArchitecture(name) => format!(
                "the CUDA compiler does not know GPU architecture {name} (the pool has {}).{} Remove it from the build's \
                 compute capabilities, or choose a toolkit that has it with the exec property cuda.",
                self.describe_facts(&["cuda", "ptxas", "compute-capability"]),
                first_cuda_version(name)
                    .map(|version| format!(" It came with CUDA {version}."))
                    .unwrap_or_default()
            ),
            Symptom::UnsupportedHostCompiler(rule) => format!(
                "nvcc rejects the host compiler: {} (the pool has {}). Give nvcc a compiler that it supports with -ccbin, \
                 or give the workers one, or a newer toolkit, with `--env PATH=...`.",
                rule.trim(),
                self.describe_facts(&["cuda", "gcc", "clang"])
            ),
            Symptom::NoGpu if self.leased_gpus == 0 => format!(
                "it found no GPU, and had asked for none (the worker has {}). Give it the exec property gpus=1.",
                self.describe_facts(&["gpus"])
            ),
            Symptom::NoNetwork if ["", "none"].contains(&&*self.worker.sandbox) => return None,
            Symptom::NoNetwork => format!(
                "it tried to reach the network, and its sandbox {}. Make what it fetches an input, or tag its target \
                 no-remote-exec.",
                if self.worker.sandbox == "landlock" {
                    "is Landlock, which allows no socket"
                } else {
                    "has only loopback"
                }
            ),
            Symptom::NoGpu => format!(
                "it could not use the GPU that it was leased (the worker has {}). Run `headroom doctor` there.",
                self.describe_facts(&["gpus", "cuda-driver"])
            ),
        };
        Some(format!("failed on {} in pool \"{}\": {cause}", self.worker.name, self.worker.pool))
    }

    /// Explains that the library at `path` lacks the version `symbol`.
    fn explain_symbol_version(&self, path: &str, symbol: &str, needed_by: &str) -> String {
        let name = path.rsplit('/').next().unwrap_or(path);
        let family = Version::of_symbol(symbol).map_or("", |(family, _)| family);
        let toolset = &self.worker.platform.toolset;
        let defines = |platform: &Platform| {
            platform
                .toolset
                .libraries
                .get(name)
                .is_some_and(|library| library.versions.iter().any(|own| own == symbol))
        };
        let has = toolset.libraries.get(name).and_then(|library| newest(&library.versions, family));
        let has = has
            .map(|version| format!(" The pool's {name} goes up to {family}_{version}."))
            .unwrap_or_default();
        let fix = match (family, self.unloaded_module_advice()) {
            _ if defines(&self.worker.platform) => {
                "So the action chose an older copy, by an rpath or its own LD_LIBRARY_PATH. If Bazel passed yours on, \
                 add --incompatible_strict_action_env."
                    .into()
            }
            ("GLIBC", _) => format!(
                "It was built on a newer system than this one ({}). Build it in this pool (`headroom init --pool {}`), \
                 or ask for a newer pool with the exec property glibc.",
                self.describe_facts(&["glibc"]),
                self.worker.pool
            ),
            ("GLIBCXX" | "CXXABI" | "GCC" | "GOMP", Some(fix)) => fix,
            _ => format!(
                "It was built with a newer compiler or library than the pool's ({}). Start the pool's workers with \
                 `--env LD_LIBRARY_PATH=DIR`, where DIR has the newer {name}, or build it with the pool's compiler \
                 (`headroom init --pool {}`).",
                self.describe_facts(&["gcc"]),
                self.worker.pool
            ),
        };
        let program =
            if needed_by.is_empty() { "a program" } else { needed_by.rsplit('/').next().unwrap_or_default() };
        format!("{program} needs {symbol}, which {path} lacks.{has} {fix}{}", self.other_pools_with(defines))
    }

    /// Returns the fix if one of the pool's compilers has a runtime library that the loader does not find by default,
    /// as happens with environment modules.
    fn unloaded_module_advice(&self) -> Option<String> {
        let compilers = &self.worker.platform.toolset.compilers;
        let compiler = compilers.iter().find(|compiler| !compiler.unloaded_runtime.is_empty())?;
        Some(format!(
            "{} {} has a newer one, but Bazel empties the environment that would find it. Start the pool's workers \
             with `--env LD_LIBRARY_PATH={}`.",
            compiler.kind, compiler.version, compiler.unloaded_runtime
        ))
    }

    /// Returns the fix for the missing program `name`.
    fn installation_advice(&self, name: &str) -> String {
        let is_compiler = name
            .rsplit('/')
            .take(1)
            .flat_map(|name| name.split('-'))
            .any(|word| ["gcc", "g++", "clang", "clang++", "cc", "cc1plus"].contains(&word));
        match self.worker.platform.toolset.compilers.first().filter(|_| is_compiler) {
            Some(compiler) => format!(
                "The pool's compiler is {} ({} {}). Run `headroom init --pool {}` to build with that.",
                compiler.path, compiler.kind, compiler.version, self.worker.pool
            ),
            None if name.contains('/') => "Install it at that path on the pool's workers, or make it an input of the action. If \
                                           it is there, their sandbox hides it: start them with `--expose DIR`."
                .into(),
            None => "Install it on the pool's workers. If it is there but outside the action's PATH, start them with \
                     `--env PATH=...` and run `headroom init`, which gives Bazel that PATH."
                .into(),
        }
    }

    /// Returns those of the worker's facts that are in `names`, as `name=value` pairs.
    fn describe_facts(&self, names: &[&str]) -> String {
        let facts = &self.worker.platform.facts;
        let known: Vec<_> =
            names.iter().filter_map(|name| Some(format!("{name}={}", facts.get(name)?))).collect();
        if known.is_empty() { format!("no {}", names.join(", ")) } else { known.join(", ") }
    }

    /// Returns a sentence that names the other pools of this architecture that `has` accepts, or nothing if there are
    /// none.
    fn other_pools_with(&self, has: impl Fn(&Platform) -> bool) -> String {
        let arch = self.worker.platform.facts.get("arch");
        let others = self.pools.platforms().filter(|(name, platform)| {
            **name != self.worker.pool && platform.facts.get("arch") == arch && has(platform)
        });
        let names: Vec<_> = others.take(5).map(|(name, _)| name.as_str()).collect();
        if names.is_empty() { String::new() } else { format!(" Pools that have it: {}.", names.join(", ")) }
    }
}

/// Returns the first CUDA toolkit that can compile for the GPU `architecture`.
fn first_cuda_version(architecture: &str) -> Option<&'static str> {
    let capability = architecture.parse::<Version>().ok()?.to_string();
    let first = [
        ("7.0", "9.0"),
        ("7.5", "10.0"),
        ("8.0", "11.0"),
        ("8.6", "11.1"),
        ("8.9", "11.8"),
        ("9.0", "11.8"),
        ("10.0", "12.8"),
        ("12.0", "12.8"),
    ];
    first.into_iter().find(|(known, _)| *known == capability).map(|(_, toolkit)| toolkit)
}
