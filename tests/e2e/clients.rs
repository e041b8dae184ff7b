//! Runs each client of the Remote Execution API other than Bazel against a farm, with the scripts in tests/clients.
//!
//! The farm and the client are in a network of their own, so that no client reaches its maker's servers.

use std::{path::Path, process::Command};

use crate::harness::{namespace::Namespace, *};

const FARM: &str = "127.0.0.1:8980";

/// Runs `script`, with the folder of the tool `client` in PATH. Returns the farm's counts of actions.
fn run(script: &str, client: &str) -> serde_json::Value {
    // BuildStream wants bubblewrap even if it builds nothing itself.
    let bwrap = Path::new(&tool("bwrap")).with_file_name("");
    let (network, path) =
        (Namespace::network(), format!("{}:{}:/usr/bin:/bin", tool(client), bwrap.display()));
    let mut up = headroom();
    up.args(["up", "--sandbox=namespaces", "--slots=2", "--memory=2G", "--data-dir=data", "--listen", FARM]);
    let mut farm = Process::start(&mut network.enter(&up), network.path("farm.log"));
    farm.url();
    let mut command = Command::new("timeout");
    command.arg("120").arg(repository().join("tests/clients").join(script));
    output_of(
        &mut network.enter(command.env("PATH", path).env("FARM", FARM).env("BUSYBOX", tool("busybox"))),
    );
    let status = output_of(&mut network.enter(headroom().args(["status", "--json", "--server", FARM])));
    serde_json::from_str::<serde_json::Value>(&status).unwrap()["actions"].take()
}

macro_rules! clients {
    ($($script:ident from $client:literal executes $executed:pat, hits $hits:pat,)*) => {$(
        #[test]
        #[ignore = "make test-clients runs it"]
        fn $script() {
            let counts = run(stringify!($script), $client);
            let found = (counts["executed"].as_u64().unwrap(), counts["cache_hits"].as_u64().unwrap());
            assert!(matches!(found, ($executed, $hits)), "{counts}");
        }
    )*};
}

// Each script builds twice, and the second build is a cache hit. BuildStream finds its artifact through the Remote
// Asset API, and Pants looks for its tools in every build.
clients! {
    recc from "sid-clients" executes 1, hits 1..,
    buildbox from "sid-clients" executes 2, hits 1..,
    siso from "sid-clients" executes 1, hits 1..,
    justbuild from "sid-clients" executes 1, hits 1..,
    buildgrid from "buildgrid" executes 1, hits 1..,
    buildstream from "buildstream" executes 1, hits 0,
    please from "please" executes 1, hits 1..,
    pants from "pants" executes 1.., hits 1..,
    moon from "moon" executes 0, hits 1..,
}
