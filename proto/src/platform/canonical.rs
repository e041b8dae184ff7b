//! Gives each fact and exec property one canonical spelling, so that the two can be compared.

use crate::{Invalid, invalid, quoted};

const MAX_TEXT_BYTES: usize = 1024;

/// The facts whose values are compared as numbers.
pub const NUMERIC_FACTS: [&str; 12] = [
    "glibc",
    "glibcxx",
    "cxxabi",
    "gcc",
    "clang",
    "cuda",
    "cuda-driver",
    "cudnn",
    "ptxas",
    "compute-capability",
    "gpus",
    "tpu-chips",
];

/// The canonical names of the exec properties that have a meaning on every Headroom farm.
pub const PROPERTIES: [&str; 25] = [
    "pool",
    "osfamily",
    "arch",
    "isa",
    "glibc",
    "glibcxx",
    "cxxabi",
    "gcc",
    "clang",
    "cuda",
    "cuda-driver",
    "cudnn",
    "ptxas",
    "compute-capability",
    "cuda-libs",
    "gpu-model",
    "gpus",
    "tpu",
    "tpu-chips",
    "memory",
    "cpus",
    "container-image",
    "input-mount",
    "pool-fingerprint",
    "dockerruntime",
];

/// The aliases of names. In this table and the next two, each row begins with the canonical spelling.
const NAME_ALIASES: [&[&str]; 6] = [
    &["os", "osfamily"],
    &["gpus", "gpu-count", "resources:gpu", "resources:gpus"],
    &["cuda-driver", "nvidia-driver"],
    &["cuda-libs", "cuda-libraries"],
    &["tpu-chips", "tpus"],
    &["glibcxx", "libstdc++"],
];
const ISA_ALIASES: [&[&str]; 12] = [
    &["x86_64", "amd64", "k8", "x86-64", "x64"],
    &["ppc64le", "ppc", "power-isa-le", "powerpc64le", "ppc64el"],
    &["aarch64", "arm64", "arm-a64"],
    &["riscv64", "rv64g"],
    &["sse4_1", "sse4.1", "x86-sse4.1"],
    &["sse4_2", "sse4.2", "x86-sse4.2"],
    &["avx", "x86-avx"],
    &["avx2", "x86-avx2"],
    &["avx512f", "avx512", "avx-512", "x86-avx-512"],
    &["asimd", "neon", "arm-neon"],
    &["sve", "arm-sve"],
    &["power9", "p9"],
];
const TPU_ALIASES: [&[&str]; 3] =
    [&["v5e", "v5litepod", "v5lite", "v5 lite"], &["v6e", "trillium"], &["7x", "v7x", "tpu7x", "ironwood"]];

fn resolve_alias<'a>(text: &'a str, aliases: &[&[&'a str]]) -> &'a str {
    aliases.iter().find(|row| row.contains(&text)).map_or(text, |row| row[0])
}

/// Returns the canonical spelling of a fact's or exec property's name and value. Fails if the name is empty, or if
/// either is too long or holds a control character.
pub fn canonicalize(name: &str, value: &str) -> Result<(String, String), Invalid> {
    let (name, value) = (name.trim(), value.trim());
    let fits = |text: &str| text.len() <= MAX_TEXT_BYTES && !text.chars().any(char::is_control);
    if name.is_empty() || !fits(name) || !fits(value) {
        return Err(invalid!(
            "property {} needs a name, and at most {MAX_TEXT_BYTES} printable characters in its name and value",
            quoted(name)
        ));
    }
    let lower_name = name.to_ascii_lowercase();
    let hyphenated = lower_name.replace('_', "-");
    let known = resolve_alias(hyphenated.trim_end_matches("-version"), &NAME_ALIASES);
    let name = if known == "os" || PROPERTIES.contains(&known) { known } else { &lower_name };

    let lower = value.to_ascii_lowercase();
    let items = || lower.split(',').map(str::trim).filter(|item| !item.is_empty());
    let value = match name {
        "os" | "dockerruntime" => lower.clone(),
        "arch" | "isa" => items().map(|item| resolve_alias(item, &ISA_ALIASES)).collect::<Vec<_>>().join(","),
        "cuda-libs" => items().map(|item| item.trim_start_matches("lib")).collect::<Vec<_>>().join(","),
        "tpu" => resolve_alias(&lower, &TPU_ALIASES).into(),
        _ => value.into(),
    };
    Ok((name.into(), value))
}
