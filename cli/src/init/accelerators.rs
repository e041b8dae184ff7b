//! Sends the GPU and TPU tests of JAX and XLA to the pools that have those devices.
//!
//! JAX's test macro takes no exec properties. Bazel can add a constraint to targets by name, though, and so
//! choose a platform for them. That platform's `test.` properties move only the test itself, not its compiles.

use std::{collections::BTreeMap, path::Path};

use anyhow::Result;
use headroom_proto::v1;
use serde_json::json;

use super::{GENERATED_DIR, context::BuildContext, files, starlark, workspace::Project};

/// The additions to the generated files that send tests to pools with accelerators.
#[derive(Default)]
pub struct TestRouting {
    pub build_file: String,
    pub platforms: Vec<String>,
    pub flags: Vec<String>,
    pub warnings: Vec<String>,
}

struct Accelerator {
    /// The suffix that JAX gives the names of these tests, after an underscore.
    backend: &'static str,
    /// The exec property that leases devices, and the fact that counts a worker's.
    count: &'static str,
    /// A fact that every pool with such devices has, even if its workers differ in how many.
    marker: &'static str,
}

const GPU: Accelerator = Accelerator { backend: "gpu", count: "gpus", marker: "cuda-driver" };
const TPU: Accelerator = Accelerator { backend: "tpu", count: "tpu-chips", marker: "tpu" };

/// Works out which of the farm's `pools` run the GPU and TPU tests. This call blocks.
pub fn route_tests(context: &BuildContext, pools: &[v1::Pool]) -> Result<TestRouting> {
    let mut routing = TestRouting::default();
    let (gpu_pool, tpu_pool) = (GPU.pool(context, pools), TPU.pool(context, pools));
    if gpu_pool.is_some() && !matches!(context.workspace.project, Project::Other) {
        // The test macros otherwise tag every GPU test `local`.
        routing.flags.push("--repo_env=REMOTE_GPU_TESTING=1".into());
    }
    if context.workspace.jax().is_none() || gpu_pool.or(tpu_pool).is_none() {
        return Ok(routing);
    }
    let mut multiaccelerator = BTreeMap::new();
    find_multiaccelerator_tests(&context.workspace.root, Path::new("tests"), &mut multiaccelerator)?;
    for (accelerator, pool) in [(GPU, gpu_pool), (TPU, tpu_pool)] {
        if let Some(pool) = pool {
            routing.add(&accelerator, pool, &multiaccelerator);
        }
    }
    Ok(routing)
}

impl Accelerator {
    /// Chooses a pool that has this accelerator. It prefers the pool that the workspace builds on, and then the pool
    /// that XLA names.
    fn pool<'a>(&self, context: &BuildContext, pools: &'a [v1::Pool]) -> Option<&'a v1::Pool> {
        let has_devices =
            |pool: &&v1::Pool| [self.count, self.marker].iter().any(|fact| pool.facts.contains_key(*fact));
        pools
            .iter()
            .filter(has_devices)
            .min_by_key(|pool| (pool.name != context.pool.name, pool.name != "gpu-pool"))
    }
}

impl TestRouting {
    /// Gives each test one device, and each of the `multiaccelerator` tests all that a worker has.
    fn add(
        &mut self,
        accelerator: &Accelerator,
        pool: &v1::Pool,
        multiaccelerator: &BTreeMap<String, Vec<String>>,
    ) {
        let Accelerator { backend, count, .. } = accelerator;
        let max_devices =
            pool.facts.get(*count).and_then(|max_devices| max_devices.parse().ok()).unwrap_or(2_u32);
        if max_devices < 2 && !multiaccelerator.is_empty() {
            self.warnings.push(format!(
                "the workers of pool \"{}\" have one {} each, so JAX's tests that need several will be refused. \
                 Leave them out with --test_tag_filters=-multiaccelerator.",
                pool.name,
                backend.to_uppercase()
            ));
        }
        let (one, several) = (format!("has_{backend}"), format!("has_several_{backend}s"));
        for constraint in [&one, &several] {
            let constraint_setting = format!("{constraint}_setting");
            self.build_file += &starlark::call("constraint_setting", &json!({ "name": constraint_setting }));
            self.build_file += &starlark::call(
                "constraint_value",
                &json!({ "name": constraint, "constraint_setting": constraint_setting }),
            );
        }
        for (name, constraints, devices) in [
            (format!("one_{backend}"), vec![&one], 1),
            (format!("several_{backend}s"), vec![&one, &several], max_devices.max(2)),
        ] {
            let properties = json!({ "test.Pool": pool.name, format!("test.{count}"): devices.to_string() });
            let arguments = json!({
                "name": name,
                "parents": ["platform"],
                "constraint_values": constraints,
                "exec_properties": properties,
            });
            self.build_file += &starlark::call("platform", &arguments);
            self.platforms.push(name);
        }
        let require = |pattern: String, constraint: &str| {
            format!(
                "--experimental_add_exec_constraints_to_targets={pattern}_{backend}$=//{GENERATED_DIR}:{constraint}"
            )
        };
        self.flags.push(require("^@*//(.*/)?tests[/:].*".into(), &one));
        for (package, names) in multiaccelerator {
            self.flags.push(require(format!("^@*//{package}:({})", names.join("|")), &several));
        }
    }
}

/// Collects, by package, the tests beneath `package` that JAX tags `multiaccelerator`.
fn find_multiaccelerator_tests(
    root: &Path,
    package: &Path,
    found: &mut BTreeMap<String, Vec<String>>,
) -> Result<()> {
    for entry in std::fs::read_dir(root.join(package)).into_iter().flatten().flatten() {
        if entry.file_type()?.is_dir() {
            find_multiaccelerator_tests(root, &package.join(entry.file_name()), found)?;
        } else if ["BUILD", "BUILD.bazel"].iter().any(|name| entry.file_name() == *name) {
            let text = files::read(&entry.path())?.unwrap_or_default();
            // JAX formats its files with buildifier, so each call ends with a parenthesis on a line of its own.
            let is_tagged = |call: &&str| {
                call.contains("\"multiaccelerator\"") || call.contains("jax_multiprocess_test(")
            };
            let name = |call: &str| Some(regex::escape(call.split_once(" name = \"")?.1.split('"').next()?));
            for name in text.split("\n)").filter(is_tagged).filter_map(name) {
                found.entry(regex::escape(&package.to_string_lossy())).or_default().push(name);
            }
        }
    }
    Ok(())
}
