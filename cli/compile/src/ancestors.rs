//! Looks at the processes above this one, to tell which build a compile belongs to. Everything here blocks.

use headroom_proto::{DigestFunction, reapi};
use headroom_support::process::host_name;
use procfs::process::{Process, Stat};

use crate::arguments::Arguments;

const BUILD_TOOLS: [&str; 5] = ["ninja", "ninja-build", "samu", "make", "gmake"];

/// Returns the state of the process `pid`, unless it has ended.
pub fn running(pid: i32) -> Option<Stat> {
    Process::new(pid).and_then(|process| process.stat()).ok().filter(|stat| stat.state != 'Z')
}

/// Lists this process, its parent, and so on.
pub fn lineage() -> impl Iterator<Item = Stat> {
    std::iter::successors(running(std::process::id().cast_signed()), |child| running(child.ppid))
}

/// Returns a name that no other process of this host has had since it started.
pub fn unique_name(process: &Stat) -> String {
    format!("{}-{}", process.pid, process.starttime)
}

/// Describes a compile to the farm. All the compiles beneath one run of Ninja or Make have the same invocation id.
pub fn metadata(arguments: &Arguments) -> reapi::RequestMetadata {
    let tool = lineage().filter(|process| BUILD_TOOLS.contains(&process.comm.as_str())).last();
    let invocation = tool.as_ref().and_then(|tool| {
        let boot = procfs::sys::kernel::random::boot_id().unwrap_or_default();
        let hash = DigestFunction::Sha256
            .digest(format!("{} {boot} {}", host_name(), unique_name(tool)).as_bytes())
            .hash;
        Some(uuid::Builder::from_random_bytes(*hash.first_chunk()?).into_uuid().to_string())
    });
    // CMake keeps each target's objects in CMakeFiles/TARGET.dir.
    let target = arguments.object.split('/').find_map(|part| part.strip_suffix(".dir"));
    reapi::RequestMetadata {
        tool_details: tool
            .map(|tool| reapi::ToolDetails { tool_name: tool.comm, tool_version: String::new() }),
        tool_invocation_id: invocation.unwrap_or_default(),
        action_mnemonic: "CppCompile".into(),
        target_id: target.unwrap_or_default().into(),
        ..Default::default()
    }
}
