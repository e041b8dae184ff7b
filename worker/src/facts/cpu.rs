//! Detects the processor's model, and the instruction set extensions that every core has.

use std::collections::BTreeSet;

use headroom_proto::DigestFunction;

use super::probe::{Probe, text_after};

/// The x86-64 levels, each with the flags of /proc/cpuinfo that make it up. A level includes the one before.
const X86_LEVELS: [(&str, &str); 3] = [
    ("x86-64-v2", "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3"),
    ("x86-64-v3", "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave"),
    ("x86-64-v4", "avx512f avx512bw avx512cd avx512dq avx512vl"),
];
/// The fields of /proc/cpuinfo that tell processors apart, on x86, Arm and POWER.
const IDENTIFYING_FIELDS: [&str; 8] =
    ["vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features", "cpu"];
const EXTENSIONS: [&str; 19] = [
    "sse4_1",
    "sse4_2",
    "avx",
    "avx2",
    "fma",
    "f16c",
    "avx_vnni",
    "avx512f",
    "avx512bw",
    "avx512dq",
    "avx512vl",
    "avx512_vnni",
    "avx512_bf16",
    "avx512_fp16",
    "amx_tile",
    "amx_bf16",
    "asimd",
    "sve",
    "sve2",
];

pub fn extensions(probe: &Probe, arch: &str) -> Vec<String> {
    let info = probe.text("/proc/cpuinfo").unwrap_or_default();
    if arch == "ppc64le" {
        // The little-endian ABI begins at POWER8.
        let generation =
            text_after(&info, ": POWER").and_then(|rest| rest.split(|c: char| !c.is_ascii_digit()).next());
        let generation = generation.and_then(|digits| digits.parse().ok()).unwrap_or(8_u8);
        let generations = (8..=generation).map(|generation| format!("power{generation}"));
        return ["altivec", "vsx"].map(String::from).into_iter().chain(generations).collect();
    }
    let heading = if arch == "x86_64" { "flags" } else { "Features" };
    let cores: Vec<_> = info.lines().filter(|line| line.starts_with(heading)).collect();
    let has =
        |flag: &str| !cores.is_empty() && cores.iter().all(|core| core.split(' ').any(|own| own == flag));
    let levels = X86_LEVELS.iter().take_while(|(_, flags)| flags.split(' ').all(has)).map(|(name, _)| *name);
    let base = (arch == "aarch64").then_some("armv8");
    levels.chain(base).chain(EXTENSIONS.into_iter().filter(|flag| has(flag))).map(String::from).collect()
}

/// Returns a hash of all that `-march=native` depends on, and of the `gpus`, on which nvcc's `-arch=native` depends.
pub fn model_hash(probe: &Probe, gpus: &str) -> String {
    let info = probe.text("/proc/cpuinfo").unwrap_or_default();
    let is_kept =
        |line: &&str| line.split_once(':').is_some_and(|(name, _)| IDENTIFYING_FIELDS.contains(&name.trim()));
    let lines: BTreeSet<_> = info.lines().filter(is_kept).chain([gpus]).collect();
    DigestFunction::Blake3.digest(Vec::from_iter(lines).join("\n").as_bytes()).short(16)
}
