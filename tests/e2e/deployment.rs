//! Tests the files in deploy/. The tools that read them must accept them, and `headroom` must accept the flags and
//! settings in them.

use std::{fs, path::Path, process::Command};

use serde_json::{Value, json};

use crate::{
    harness::{services::Service, *},
    tls::Authority,
};

fn deploy(path: &str) -> String {
    repository().join("deploy").join(path).display().to_string()
}

fn texts(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|item| item.as_str().unwrap()).collect()
}

/// Asserts that `headroom` accepts `arguments`, without starting anything. Clap rejects a wrong flag or value before
/// it reaches `--help`.
fn assert_parses<'a>(arguments: impl IntoIterator<Item = &'a str>) {
    output_of(headroom().args(arguments).arg("--help"));
}

/// Starts a server with TLS, and returns it with the names of its pools.
///
/// Whatever `arguments` say, the server stays on loopback and in `dir`, and finds no Slurm.
fn start_safely(
    arguments: &[&str],
    shared_store: Option<&SharedStore>,
    dir: &Path,
) -> (Process, Vec<String>) {
    let authority = Authority::new();
    let (cert, key) = authority.sign("server");
    let mut command = headroom();
    command
        .arg("server")
        .args(arguments)
        .args(["--listen=127.0.0.1:0", "--advertise=127.0.0.1", "--data-dir"])
        .arg(dir.join("data"));
    command.arg("--tls-cert").arg(cert).arg("--tls-key").arg(key).env("HOME", dir).env("PATH", "/nowhere");
    for (name, value) in shared_store.iter().flat_map(|shared_store| shared_store.variables()) {
        match name.strip_prefix("HEADROOM_") {
            Some(flag) => command.arg(format!("--{}={value}", flag.to_lowercase().replace('_', "-"))),
            None => command.env(name, value),
        };
    }
    let mut server = Process::start(&mut command, dir.join("log"));
    let url = server.url();
    let client = |arguments: &str| {
        let mut command = headroom();
        command
            .args(arguments.split(' '))
            .args(["--server", &url, "--ca-cert"])
            .arg(authority.path())
            .current_dir(dir);
        command
    };
    output_of(&mut client("token create admin --role admin --output token"));
    let status = json_of(&mut client("status --token-file token"));
    (
        server,
        status["pools"]
            .as_array()
            .unwrap()
            .iter()
            .map(|pool| pool["name"].as_str().unwrap().into())
            .collect(),
    )
}

#[test]
fn every_example_config_starts_a_server() {
    let mut loaded = Vec::new();
    for path in
        files_under(Path::new(&deploy("examples"))).iter().filter(|path| path.extension().unwrap() == "toml")
    {
        let shared_store = fs::read_to_string(path).unwrap().contains("[shared]").then(SharedStore::new);
        let dir = tempfile::tempdir().unwrap();
        loaded.push(
            start_safely(&["--config", path.to_str().unwrap()], shared_store.as_ref(), dir.path())
                .1
                .join(" "),
        );
    }
    loaded.sort();
    assert_eq!(loaded, ["cuda default power9 tpu", "default"]);
}

/// A Kubernetes API server that has no nodes.
struct Cluster(Service);

impl Cluster {
    fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command
            .args(arguments.split(' '))
            .env("KUBECONFIG", format!("{}/kubeconfig", self.0.address))
            .env("HOME", &self.0.address);
        command.current_dir(deploy(""));
        command
    }

    fn helm(&self, arguments: &str) -> Command {
        self.command(&tool("helm"), arguments)
    }

    fn kubectl(&self, arguments: &str) -> String {
        output_of(&mut self.command(&format!("{}/bin/kubectl", tool("kubernetes")), arguments))
    }

    fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {what} -o json"))).unwrap()
    }

    /// Defines another project's kind of custom resource, with no schema.
    fn add_kind(&self, group: &str, version: &str, kind: &str) {
        let plural = format!("{}s", kind.to_lowercase());
        let schema =
            json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let definition = json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": format!("{plural}.{group}")},
            "spec": {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
                "versions": [{"name": version, "served": true, "storage": true, "schema": schema}]},
        });
        let path = format!("{}/kind.json", self.0.address);
        fs::write(&path, definition.to_string()).unwrap();
        self.kubectl(&format!("apply -f {path}"));
        self.kubectl(&format!("wait --for=condition=established -f {path}"));
    }
}

#[test]
fn a_real_api_server_accepts_the_helm_chart_and_its_servers_start() {
    let cluster = Cluster(Service::start("kubernetes", 3));
    cluster.add_kind("keda.sh", "v1alpha1", "ScaledObject");
    cluster.add_kind("monitoring.coreos.com", "v1", "PodMonitor");
    // A server always has the pool `default`, whether or not the chart gives it workers.
    for (release, values, with_workers, pools) in [
        ("plain", "helm/values.yaml", "default", "default"),
        ("large", "examples/helm-values.yaml", "cuda, power9, tpu", "cuda default power9 tpu"),
    ] {
        output_of(&mut cluster.helm(&format!("lint --strict --kube-version 1.34.0 helm -f {values}")));
        let dir = tempfile::tempdir().unwrap();
        let (rendered, config) = (dir.path().join("all.yaml"), dir.path().join("headroom.toml"));
        fs::write(
            &rendered,
            output_of(
                &mut cluster.helm(&format!("template --kube-version 1.34.0 {release} helm -f {values}")),
            ),
        )
        .unwrap();
        cluster.kubectl(&format!(
            "create --dry-run=server --validate=strict --warnings-as-errors -f {}",
            rendered.display()
        ));
        assert_contains(
            &output_of(&mut cluster.helm(&format!("install {release} helm -f {values}"))),
            &["--role worker", &format!("Its pools: {with_workers}.")],
        );

        fs::write(
            &config,
            cluster.get(&format!("configmap {release}-headroom"))["data"]["headroom.toml"].as_str().unwrap(),
        )
        .unwrap();
        let server = cluster.get(&format!("statefulset {release}-headroom-server"));
        let mut arguments = texts(&server["spec"]["template"]["spec"]["containers"][0]["args"]);
        arguments.extend(["--config", config.to_str().unwrap()]);
        let shared_store = (release == "large").then(SharedStore::new);
        assert_eq!(start_safely(&arguments, shared_store.as_ref(), dir.path()).1.join(" "), pools);
    }
    for (pool, has_devices) in [("cuda", true), ("power9", false)] {
        let pod =
            cluster.get(&format!("deployment large-headroom-{pool}"))["spec"]["template"]["spec"].take();
        assert_eq!(pod["hostUsers"], has_devices);
        assert_eq!(pod["volumes"].to_string().contains("hostPath"), has_devices);
        assert!(texts(&pod["containers"][0]["args"]).contains(&"--sandbox=auto"));
    }
    let workers = cluster.get("deployments");
    let workers = workers["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(|item| &item["spec"]["template"]["spec"]["containers"][0]);
    let limits = workers
        .inspect(|worker| assert_parses([&["worker"], &*texts(&worker["args"])].concat()))
        .map(|worker| &worker["resources"]["limits"]);
    assert_eq!(
        json!(limits.collect::<Vec<_>>()),
        json!([{"memory": "60Gi", "nvidia.com/gpu": "1"}, {"memory": "120Gi"}, {"memory": "16Gi", "google.com/tpu": "4"}, {"memory": "16Gi"}])
    );

    // Each metric that KEDA scales on exists for a pool that has no worker yet.
    let metrics = http::get(&Farm::server("[pools.cuda]"), "/metrics").text();
    for trigger in cluster.get("scaledobject large-headroom-cuda")["spec"]["triggers"].as_array().unwrap() {
        for term in trigger["metadata"]["query"].as_str().unwrap().split("sum(").skip(1) {
            let name = format!("{}{{", term.split_once('{').unwrap().0);
            assert!(
                metrics.lines().any(|line| line.starts_with(&name) && line.contains("pool=\"cuda\"")),
                "{name}"
            );
        }
    }
    let notes = output_of(&mut cluster.helm("install cache helm --set pools.default=null"));
    assert_contains(&notes, &["only a cache", "`default: {}`", "--role admin"]);
    assert!(!notes.contains("--role worker"), "{notes}");
    for (setting, phrase) in [
        ("server.replicas=2", "need shared.database"),
        ("pools.a.memory=1", "'memory' not allowed"),
        ("poolDefaults.drainSeconds=10m", "want integer"),
        ("pools.a.maxReplicas=3", "prometheus.url"),
    ] {
        assert_contains(
            &error_of(&mut cluster.helm(&format!("install bad helm --set {setting}"))),
            &[phrase],
        );
    }
}

#[test]
fn systemd_accepts_the_units() {
    for scope in ["system", "user"] {
        let dir = tempfile::tempdir().unwrap();
        for path in files_under(Path::new(&deploy(&format!("systemd/{scope}")))) {
            let unit = fs::read_to_string(&path).unwrap();
            let line = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap();
            assert_parses(line.split(' ').skip(1));
            // systemd-analyze checks that the unit's program exists, so the copy names the one that was built.
            let copy = dir.path().join(path.file_name().unwrap());
            fs::write(
                &copy,
                unit.replace(
                    &format!("={} ", line.split(' ').next().unwrap()),
                    &format!("={} ", env!("CARGO_BIN_EXE_headroom")),
                ),
            )
            .unwrap();
            let mut verify = Command::new(tool("systemd-analyze"));
            let output = verify
                .args(["verify", &format!("--{scope}")])
                .arg(&copy)
                .env("XDG_RUNTIME_DIR", dir.path())
                .output()
                .unwrap();
            // systemd-analyze only warns of an unknown key, so its exit code is not enough.
            let stderr = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.success() && !stderr.contains("headroom"), "{stderr}");
        }
    }
}

#[test]
fn docker_compose_accepts_its_file() {
    let program = files_under(Path::new(&tool("compose")))
        .into_iter()
        .find(|path| path.ends_with("docker-compose"))
        .unwrap();
    let printed =
        output_of(Command::new(program).args(["-f", &deploy("compose.yaml"), "config", "--format=json"]));
    let project: Value = serde_json::from_str(&printed).unwrap();
    let stages = fs::read_to_string(deploy("Dockerfile")).unwrap();
    for name in ["server", "worker"] {
        let service = &project["services"][name];
        assert_parses([&[name], &*texts(&service["command"])].concat());
        assert_contains(&stages, &[&format!(" AS {}\n", service["build"]["target"].as_str().unwrap())]);
    }
}
