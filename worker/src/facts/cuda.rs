//! Detects the CUDA toolkit that actions find. This needs no GPU.

use std::path::{Path, PathBuf};

use headroom_proto::platform::Version;

use super::{
    libraries::Libraries,
    probe::{Probe, ProgramOutput, text_after, version_in_macros},
};

const HOME_VARIABLES: [&str; 4] = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDA_TOOLKIT_PATH"];
const LIBRARIES: [&str; 13] = [
    "cublas",
    "cublasLt",
    "cudart",
    "cudnn",
    "cufft",
    "cupti",
    "curand",
    "cusolver",
    "cusparse",
    "nccl",
    "nvJitLink",
    "nvrtc",
    "nvshmem_host",
];

#[derive(Default)]
pub struct Cuda {
    pub home: Option<PathBuf>,
    pub nvcc: Option<PathBuf>,
    pub version: Option<Version>,
    pub ptxas: Option<Version>,
    pub cudnn: Option<Version>,
    /// The names of the toolkit's libraries, in lower case and without `lib`.
    pub libraries: Vec<String>,
}

impl Cuda {
    pub fn find(probe: &Probe, loadable: &Libraries) -> Self {
        let named = HOME_VARIABLES.iter().flat_map(|variable| probe.directories(variable));
        let in_path = probe.program("nvcc");
        let home_of = |nvcc: &Path| Some(nvcc.parent()?.parent()?.to_owned());
        let nvcc_homes = in_path.iter().flat_map(|nvcc| [Some(nvcc.clone()), probe.resolve(nvcc)]).flatten();
        // A link in /usr/bin may lead to the toolkit, and Debian's toolkit is /usr itself.
        let mut nvcc_homes: Vec<_> = nvcc_homes.filter_map(|nvcc| home_of(&nvcc)).collect();
        nvcc_homes.sort_by_key(|home| home == Path::new("/usr") || home == Path::new("/usr/local"));
        let defaults = ["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from);
        let mut homes = named.chain(nvcc_homes).chain(probe.directories("CONDA_PREFIX")).chain(defaults);
        let (home, version) =
            homes.find_map(|home| version(probe, &home).map(|version| (home, version))).unzip();

        let under = |names: &[&str]| -> Vec<PathBuf> {
            let Some(home) = &home else { return Vec::new() };
            let targets =
                probe.list(home.join("targets")).into_iter().map(|name| home.join("targets").join(name));
            // NVIDIA's HPC SDK keeps the mathematical libraries beside the toolkit.
            let bases = [home.clone(), home.join("extras/CUPTI"), home.with_file_name("math_libs")];
            bases
                .into_iter()
                .chain(targets)
                .flat_map(|base| names.iter().map(move |name| base.join(name)))
                .collect()
        };
        let mut files: Vec<_> = under(&["lib64", "lib"]).iter().flat_map(|dir| probe.list(dir)).collect();
        files.extend(loadable.0.keys().cloned());
        let has = |name: &&str| files.iter().any(|file| file.starts_with(&format!("lib{name}.so")));
        let program = |name: &str| {
            let own = home.iter().map(|home| home.join("bin").join(name)).find(|path| probe.is_program(path));
            own.or_else(|| probe.program(name))
        };

        let loaded_cudnn = loadable.0.iter().find(|(name, _)| name.starts_with("libcudnn.so"));
        let loaded_cudnn = loaded_cudnn.and_then(|(_, library)| probe.resolve(&library.path));
        let cudnn_files = loaded_cudnn
            .iter()
            .filter_map(|path| path.file_name()?.to_str())
            .chain(files.iter().map(String::as_str));
        let cudnn_files = cudnn_files.filter_map(|name| Version::leading(name.strip_prefix("libcudnn.so.")?));
        // The full name of the file, such as libcudnn.so.8.9.7, says more than its soname.
        let by_name = cudnn_files.min_by_key(|version| !version.to_string().contains('.'));
        let headers = under(&["include"]).into_iter().chain(["/usr/include".into()]);
        let by_header = || cudnn_in_headers(probe, headers);
        Self {
            nvcc: program("nvcc"),
            ptxas: program("ptxas").and_then(|ptxas| release(probe, &ptxas)),
            cudnn: by_name
                .map(|name| if name.to_string().contains('.') { name } else { by_header().unwrap_or(name) }),
            libraries: LIBRARIES.into_iter().filter(has).map(str::to_ascii_lowercase).collect(),
            home,
            version,
        }
    }
}

fn version(probe: &Probe, home: &Path) -> Option<Version> {
    let from_json = || {
        let json: serde_json::Value = serde_json::from_str(&probe.text(home.join("version.json"))?).ok()?;
        Version::leading(json["cuda"]["version"].as_str()?)
    };
    let from_text = || Version::leading(text_after(&probe.text(home.join("version.txt"))?, "CUDA Version ")?);
    let from_header = || {
        let number: u32 =
            text_after(&probe.text(home.join("include/cuda.h"))?, "#define CUDA_VERSION ")?.parse().ok()?;
        Version::leading(&format!("{}.{}", number / 1000, number % 1000 / 10))
    };
    release(probe, &home.join("bin/nvcc")).or_else(from_json).or_else(from_text).or_else(from_header)
}

/// Reads a program's version from a banner such as "Cuda compilation tools, release 12.4, V12.4.131".
fn release(probe: &Probe, program: &Path) -> Option<Version> {
    let text = probe
        .is_program(program)
        .then(|| probe.run(program, &["--version"]))?
        .and_then(ProgramOutput::if_succeeded)?;
    Version::leading(text_after(&text, ", V")?)
}

fn cudnn_in_headers(probe: &Probe, directories: impl Iterator<Item = PathBuf>) -> Option<Version> {
    let mut headers = directories.flat_map(|dir| ["cudnn_version.h", "cudnn.h"].map(|name| dir.join(name)));
    let names = ["CUDNN_MAJOR", "CUDNN_MINOR", "CUDNN_PATCHLEVEL"];
    headers.find_map(|header| Version::leading(&version_in_macros(&probe.text(header)?, names)?))
}
