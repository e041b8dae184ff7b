//! Compiles Headroom's own protos to Rust, and writes the descriptors that gRPC reflection serves.

use std::{env, error::Error, fs, path::Path};

use prost::Message;

/// The files to compile. The messages of all but the last five also derive `Serialize`.
const FILES: &[&str] = &[
    "headroom/v1/activity.proto",
    "headroom/v1/admin.proto",
    "headroom/v1/archives.proto",
    "headroom/v1/images.proto",
    "headroom/v1/login.proto",
    "headroom/v1/toolset.proto",
    "headroom/v1/usage.proto",
    "headroom/v1/worker.proto",
    "described/asset.proto",
    "described/bazel_events.proto",
    "described/build_events.proto",
    "described/bytestream.proto",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=schema");
    let descriptors = protox::compile(FILES, ["schema"])?;
    let path = Path::new(&env::var("OUT_DIR")?).join("descriptors.bin");
    fs::write(path, descriptors.encode_to_vec())?;

    // The admin messages are also what `--json` prints.
    let mut builder = tonic_prost_build::configure()
        .btree_map(".")
        .bytes(".google.bytestream")
        .type_attribute(".headroom.v1.HistoryEntry", "#[derive(serde::Deserialize)]")
        .type_attribute(".headroom.v1.HistoryEntry", "#[serde(default, deny_unknown_fields)]")
        .extern_path(".build.bazel", "::bazel_remote_apis::build::bazel")
        .extern_path(".google.longrunning", "::bazel_remote_apis::google::longrunning")
        .extern_path(".google.rpc", "::bazel_remote_apis::google::rpc");
    for file in descriptors.file.iter().filter(|f| FILES[..FILES.len() - 5].contains(&f.name())) {
        for message in &file.message_type {
            let name = format!(".headroom.v1.{}", message.name());
            builder = builder.type_attribute(name, "#[derive(serde::Serialize)]");
        }
    }
    builder.compile_fds(descriptors)?;
    Ok(())
}
