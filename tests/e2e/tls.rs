//! Tests TLS, client certificates, and the credentials that `headroom init` gives Bazel.

use std::{fs, path::PathBuf, process::Command};

use crate::harness::{
    bazel::{DEFAULT_BAZEL, Workspace},
    *,
};

/// A certificate authority in a temporary directory. Other test files use it too.
pub struct Authority(tempfile::TempDir);

impl Authority {
    /// Creates an authority with a new key.
    pub fn new() -> Self {
        let authority = Self(tempfile::tempdir().unwrap());
        authority.request("ca", &[]);
        authority
    }

    /// Issues a certificate for 127.0.0.1 with the common name `name`. Returns the paths of the certificate and its
    /// key.
    pub fn sign(&self, name: &str) -> (PathBuf, PathBuf) {
        let extensions = ["-addext", "basicConstraints=CA:FALSE", "-addext", "subjectAltName=IP:127.0.0.1"];
        self.request(name, &[&["-CA", "ca.pem", "-CAkey", "ca.key"], &extensions[..]].concat())
    }

    /// Returns the path of the authority's own certificate.
    pub fn path(&self) -> PathBuf {
        self.0.path().join("ca.pem")
    }

    fn request(&self, name: &str, more: &[&str]) -> (PathBuf, PathBuf) {
        let (cert, key) =
            (self.0.path().join(format!("{name}.pem")), self.0.path().join(format!("{name}.key")));
        let mut openssl = Command::new(tool("openssl"));
        openssl
            .args("req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj".split(' '))
            .arg(format!("/O=test/CN={name}"));
        output_of(
            openssl.args(more).arg("-out").arg(&cert).arg("-keyout").arg(&key).current_dir(self.0.path()),
        );
        (cert, key)
    }

    /// Starts a server with a certificate from this authority. `CA` in `flags` stands for [`Self::path`].
    pub fn farm(&self, flags: &str, config: &str) -> Farm {
        let ((cert, key), ca) = (self.sign("server"), self.0.path().join("ca.pem"));
        let flags = flags.replace("CA", &ca.display().to_string());
        let mut farm = Farm::start(
            &format!("server --tls-cert {} --tls-key {} {flags}", cert.display(), key.display()),
            config,
        );
        farm.connect.ca_cert = Some(ca);
        farm
    }

    /// Gives the farm's clients a certificate with the common name `name`.
    fn identify(&self, farm: &mut Farm, name: &str) {
        (farm.connect.client_cert, farm.connect.client_key) = Some(self.sign(name)).unzip();
    }
}

#[tokio::test]
async fn tls_carries_grpc_and_http_and_each_mistake_is_named() {
    let authority = Authority::new();
    let farm = authority.farm("", "");
    let digest = farm.client().await.put("a").await;
    assert_eq!(http::get(&farm, &format!("/cas/{}", digest.short(64))).body, b"a");

    assert_contains(&error_of(farm.command("status").env_remove("HEADROOM_CA_CERT")), &["--ca-cert"]);
    assert_contains(&error_of(headroom().args(["status", "--server", farm.address()])), &["grpcs://"]);
    let mut plain = Command::new(tool("curl"));
    assert_eq!(
        output_of(plain.args(["-qs", "--noproxy", "*", &format!("http://{}/healthz", farm.address())])),
        "ok"
    );

    let ((cert, _), (_, key)) = (authority.sign("a"), authority.sign("b"));
    let mut server = headroom();
    server
        .args(["server", "--listen=0", "--data-dir"])
        .arg(farm.path("other"))
        .arg("--tls-cert")
        .arg(cert)
        .arg("--tls-key")
        .arg(key);
    assert_contains(&error_of(&mut server), &["is not the key of"]);
}

#[tokio::test]
async fn a_client_certificate_is_required_and_can_stand_for_a_token() {
    let authority = Authority::new();
    let config = "[certificates.Operator]\nroles = 'admin'\n[certificates.'node*']\nroles = ['worker']";
    let mut farm = authority.farm("--client-ca CA --allow-unsandboxed", config);
    assert_contains(&error_of(&mut farm.command("status")), &["needs a client certificate"]);
    assert_eq!(http::get(&farm, "/healthz").code, 200);
    let other_authority = Authority::new();
    other_authority.identify(&mut farm, "operator");
    assert_contains(&error_of(&mut farm.command("status")), &["cannot reach"]);

    authority.identify(&mut farm, "operator");
    let (_, token) = (farm.token("root --role admin"), farm.token("ada --role execute"));
    let (cert, key) = authority.sign("node7");
    let _worker = farm
        .worker("node", &format!("--client-cert {} --client-key {}", cert.display(), key.display()))
        .await;
    authority.identify(&mut farm, "node8");
    assert_contains(&error_of(&mut farm.command("run true")), &["user \"node8\" (worker) may not"]);
    authority.identify(&mut farm, "laptop");
    assert_contains(&error_of(&mut farm.command("run true")), &["\"laptop\" matches nothing"]);
    farm.client_with(&token).await.succeed(&Job::sh("true")).await;
}

async fn init_gives_bazel_its_certificates_and_token(version: &'static str) {
    let (authority, workspace) = (Authority::new(), Workspace::of(version, "example"));
    let mut farm = authority.farm("--client-ca CA", "");
    authority.identify(&mut farm, "anyone");
    farm.connect.token_file = Some(farm.token("root --role admin"));
    let mut program = headroom();
    program.env("PATH", PathBuf::from(tool("bwrap")).parent().unwrap());
    let _worker = farm.worker_from(program, "node", "--sandbox bwrap --slots 2").await;
    let token = farm.path("ada's $token");
    fs::rename(farm.token("ada --role execute --instance lab"), &token).unwrap();

    let init = || output_of(workspace.init(&farm, "--instance lab --token-file").arg(&token));
    init();
    assert_contains(&init(), &["Nothing had to change"]);
    assert!(
        !files_under(&workspace.path(".headroom"))
            .iter()
            .any(|file| fs::read_to_string(file).unwrap().contains(&read_token(&token)))
    );
    assert!(workspace.with_config("test //...").await.success().all("remote") >= 9);

    output_of(&mut farm.command("token revoke --user ada"));
    workspace.append("greet.cc", "// Edited.");
    let refused = workspace.with_config("build //...").await;
    assert!(!refused.succeeded && !refused.log.contains(&read_token(&token)));
    assert_contains(&refused.log, &["revoked"]);
}

#[tokio::test]
async fn init_gives_bazel_7_its_certificates_and_token() {
    init_gives_bazel_its_certificates_and_token(DEFAULT_BAZEL).await;
}

#[tokio::test]
#[ignore = "make test-bazel runs it"]
async fn init_gives_bazel_6_and_8_their_certificates_and_token() {
    init_gives_bazel_its_certificates_and_token("6.5.0").await;
    init_gives_bazel_its_certificates_and_token("8.7.0").await;
}
