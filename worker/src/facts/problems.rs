//! Finds what is wrong with a host, and says how to put it right.

use std::path::Path;

use headroom_proto::{
    ByteSize,
    platform::{PROPERTIES, Version},
    suggestion,
};
use rustix::process::{Resource, getrlimit};

use super::{HostInfo, Probe, accelerators::UVM_NODE, compilers};

/// The CUDA libraries that jaxlib loads at run time.
const JAX_LIBRARIES: [&str; 6] = ["cublas", "cudnn", "cufft", "cupti", "cusolver", "cusparse"];
/// The oldest driver that runs each major version of CUDA.
const MIN_DRIVERS: [(u32, u32); 4] = [(10, 410), (11, 450), (12, 525), (13, 580)];
/// The lowest limit on locked memory that is known not to hold libtpu back.
const TPU_LOCKED_MEMORY: ByteSize = ByteSize::gib(64);

#[derive(Debug, Clone, serde::Serialize)]
pub struct Problem {
    /// The severity, which is "error" if builds will fail and otherwise "warning".
    pub severity: &'static str,
    pub message: String,
}

impl Problem {
    pub fn error(message: String) -> Self {
        Self { severity: "error", message }
    }

    pub fn warning(message: String) -> Self {
        Self { severity: "warning", message }
    }
}

impl HostInfo {
    /// Lists the problems that need no further probing, which a worker logs as it starts.
    pub fn startup_problems(&self) -> Vec<Problem> {
        if let Some(problems) = &self.image_problems {
            return [problems.clone(), self.device_problems()].concat();
        }
        let mut problems: Vec<_> = (self.broken_compilers.iter())
            .map(|what| {
                Problem::error(format!("{what}. Give what it needs with --env, such as its LD_LIBRARY_PATH."))
            })
            .collect();
        if let Some(compiler) = self.toolset.compilers.first() {
            let (path, runtime) = (&compiler.path, &compiler.unloaded_runtime);
            if !compiler.compiles_cxx {
                problems.push(Problem::error(format!(
                    "{path} cannot compile C++. Install its g++ or gcc-c++ package."
                )));
            }
            if !runtime.is_empty() {
                problems.push(Problem::error(format!(
                    "{path} links against a newer libstdc++ than actions load (GLIBCXX {}), so what it builds may not \
                     start. Add --env LD_LIBRARY_PATH={runtime}",
                    self.facts.get("glibcxx").unwrap_or("none")
                )));
            }
        }
        for name in self.facts.as_map().keys().filter(|name| !PROPERTIES.contains(&name.as_str())) {
            let hint = suggestion(name, PROPERTIES);
            problems.extend(
                (!hint.is_empty())
                    .then(|| Problem::warning(format!("{name:?} is no fact that Headroom knows.{hint}"))),
            );
        }
        problems.extend(self.device_problems());
        problems
    }

    fn device_problems(&self) -> Vec<Problem> {
        let mut problems = Vec::new();
        if self.has_gpus && self.gpus.is_empty() {
            problems.push(Problem::warning(
                "this host has GPUs, but the worker may use none. Check CUDA_VISIBLE_DEVICES, or ask Slurm for --gpus.".into(),
            ));
        }
        if self.lacks_unified_memory {
            problems.push(Problem::error(format!(
                "{UVM_NODE} is missing and nvidia-modprobe did not make it, so CUDA will not start in actions. \
                 Have root run `nvidia-modprobe -u -c 0` at each boot."
            )));
        }
        let lockable =
            getrlimit(Resource::Memlock).maximum.map(ByteSize).filter(|max| *max < TPU_LOCKED_MEMORY);
        if let Some(max) = lockable.filter(|_| !self.tpu_chips.is_empty()) {
            problems.push(Problem::warning(format!(
                "actions may lock only {max} of memory, and libtpu pins far more. Raise the hard limit \
                 (`ulimit -Hl`) to unlimited: with LimitMEMLOCK=infinity under systemd, or in /etc/security/limits.conf."
            )));
        }
        problems
    }

    /// Lists all problems, including those that take further probing. This blocks.
    pub fn all_problems(&self) -> Vec<Problem> {
        let mut problems = self.startup_problems();
        if self.image_problems.is_some() {
            return problems;
        }
        if self.toolset.compilers.is_empty() {
            problems.push(Problem::warning(
                "actions find no gcc or clang, so only hermetic toolchains work. Add --env PATH=... or --env CC=...".into(),
            ));
        }
        problems.extend(self.missing_module_problem());
        for variable in ["PATH", "LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH"]
            .into_iter()
            .filter(|name| self.probe.env.contains_key(*name))
        {
            for dir in self.probe.directories(variable).iter().filter(|dir| !self.probe.exists(dir)) {
                problems.push(Problem::warning(format!(
                    "--env {variable} names {}, which does not exist.",
                    dir.display()
                )));
            }
        }
        problems.extend(self.cuda_problems());
        problems
    }

    /// Warns if the user's shell finds a compiler that actions do not. The user has probably loaded an environment
    /// module, and expects actions to have it.
    fn missing_module_problem(&self) -> Option<Problem> {
        let shell = Probe { env: self.probe.process_env.clone(), ..self.probe.clone() };
        let resolved = |probe: &Probe, name| match name {
            "nvcc" => probe.resolve(probe.program(name)?),
            _ => probe.resolve(compilers::find_in_path(probe, &self.arch, name)?.1),
        };
        let differs =
            |name| resolved(&shell, name).filter(|own| Some(own) != resolved(&self.probe, name).as_ref());
        let is_unset = !self.probe.env.contains_key("PATH") && !self.probe.env.contains_key("CC");
        let own = ["gcc", "clang", "nvcc"].into_iter().filter(|_| is_unset).find_map(differs)?;
        Some(Problem::warning(format!(
            "this shell finds {}, but actions do not, since they get none of its variables. \
             To use it, add --env PATH --env LD_LIBRARY_PATH",
            own.display()
        )))
    }

    fn cuda_problems(&self) -> Vec<Problem> {
        let (Some(home), Some(version)) = (&self.cuda.home, &self.cuda.version) else { return Vec::new() };
        let (toolkit, mut problems) = (format!("CUDA {version} in {}", home.display()), Vec::new());
        let libraries =
            JAX_LIBRARIES.into_iter().filter(|name| !self.cuda.libraries.iter().any(|own| own == name));
        let lacking: Vec<_> = libraries.chain(self.cuda.ptxas.is_none().then_some("ptxas")).collect();
        if !lacking.is_empty() {
            problems.push(Problem::warning(format!(
                "{toolkit} lacks {}, which JAX needs at run time. Install them, or add their directory with --env.",
                lacking.join(", ")
            )));
        }
        let driver = self.facts.get("cuda-driver").and_then(Version::leading);
        if let Some(driver) = driver
            && let Some((_, min)) =
                MIN_DRIVERS.iter().find(|(major, min)| *major == version.major() && driver.major() < *min)
        {
            problems.push(Problem::error(format!(
                "{toolkit} needs driver {min} or later to run, and this host has {driver}. Use an older toolkit, or a newer driver."
            )));
        }
        problems.extend(self.cuda.nvcc.as_deref().and_then(|nvcc| self.nvcc_problem(nvcc)));
        problems
    }

    fn nvcc_problem(&self, nvcc: &Path) -> Option<Problem> {
        let compiler = &self.toolset.compilers.first()?.path;
        let output =
            self.probe.run(nvcc, &["-ccbin", compiler, "-x", "cu", "-E", "-o", "/dev/null", "/dev/null"])?;
        let reason = output
            .text
            .lines()
            .find(|line| line.contains("error"))
            .or(output.text.lines().next())
            .unwrap_or_default();
        let reason =
            reason.rsplit_once("#error").map_or(reason, |(_, reason)| reason).trim_matches([' ', '-']);
        (!output.succeeded).then(|| {
            Problem::error(format!(
                "{} does not work with {compiler}. Name another with --env CC=... It said: {reason}",
                nvcc.display()
            ))
        })
    }
}
