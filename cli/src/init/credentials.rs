//! Generates the flags and files with which Bazel trusts the server and authenticates. No secret goes into the
//! workspace.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use headroom_client::connect::ConnectArgs;
use headroom_proto::{DigestFunction, platform::Version};
use headroom_support::dirs;

use super::{
    GENERATED_DIR,
    files::{self, Changes},
};

const HELPER_FILE: &str = "credential-helper";
const CA_FILE: &str = "farm-ca.pem";
/// The TLS server name that Bazel is given if it would otherwise send none. A farm's own certificate authority issues
/// a certificate for any name.
const PLACEHOLDER_HOST: &str = "farm.headroom.invalid";

/// The token and the certificate that were found while connecting to the server.
#[derive(Default)]
pub struct Access {
    pub token: Option<String>,
    /// The certificate of the farm's own authority, if it has one.
    pub authority: Option<String>,
}

pub struct Credentials<'a> {
    pub connect: &'a ConnectArgs,
    pub access: &'a Access,
    pub bazel: &'a Version,
    pub root: &'a Path,
}

impl Credentials<'_> {
    pub fn flags(&self) -> Result<Vec<String>> {
        let mut flags = Vec::new();
        for (flag, path) in [
            ("tls_certificate", &self.connect.ca_cert),
            ("tls_client_certificate", &self.connect.client_cert),
            ("tls_client_key", &self.connect.client_key),
        ] {
            if let Some(path) = path {
                flags.push(format!("--{flag}={}", absolute(path)?.display()));
            }
        }
        let host = self.host();
        if self.access.authority.is_some() {
            // The path may be relative, since Bazel's server runs in the workspace's root.
            flags.push(format!("--tls_certificate={GENERATED_DIR}/{CA_FILE}"));
            flags.extend((host == PLACEHOLDER_HOST).then(|| format!("--tls_authority_override={host}")));
        }
        if self.connect.token_file.is_none() {
            return Ok(flags);
        }
        // The helper must be scoped to a host, or Bazel would send the token to every site that it downloads from.
        if host.starts_with('[') {
            bail!("Bazel cannot keep a token to an IPv6 address. Give --server the host's name");
        }
        flags.push(if self.has_helpers() {
            let flag =
                if self.bazel.major() < 7 { "experimental_credential_helper" } else { "credential_helper" };
            format!("--{flag}={host}=%workspace%/{GENERATED_DIR}/{HELPER_FILE}")
        } else {
            // `--remote_header` would do, but JAX has Bazel print its flags in every build's log.
            format!("--client_env=NETRC={}", self.netrc_path()?.display())
        });
        Ok(flags)
    }

    /// Returns the name by which Bazel knows the server.
    fn host(&self) -> String {
        let url = self.connect.url();
        if self.access.authority.is_some() && !url.is_domain_name() { PLACEHOLDER_HOST } else { url.host() }
            .into()
    }

    /// Adds the files that give Bazel the farm's authority and the token to `changes`. This call blocks.
    pub fn generate(&self, changes: &mut Changes) -> Result<()> {
        if let Some(authority) = &self.access.authority {
            changes.generate(self.root.join(GENERATED_DIR).join(CA_FILE), authority)?;
        }
        let (Some(token_file), Some(token)) = (&self.connect.token_file, &self.access.token) else {
            return Ok(());
        };
        let token_file = absolute(token_file)?;
        if self.has_helpers() {
            return changes.generate_script(
                self.root.join(GENERATED_DIR).join(HELPER_FILE),
                &helper_script(token_file),
            );
        }
        // The generated netrc replaces the user's own, so it repeats the entries that Bazel needs for downloads.
        let user_netrc = std::env::var_os("NETRC")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".netrc")));
        let user_netrc = user_netrc.map(|path| files::read(&path)).transpose()?.flatten().unwrap_or_default();
        let entry = format!("machine {} login headroom password {token}\n", self.host());
        // Bazel reads no further than a `default` entry.
        changes.generate_secret(self.netrc_path()?, entry + &user_netrc)
    }

    /// Returns true if this Bazel has credential helpers, which came in 5.3.
    fn has_helpers(&self) -> bool {
        self.bazel.compare_to(&[5, 3]).is_ge()
    }

    fn netrc_path(&self) -> Result<PathBuf> {
        let workspace = DigestFunction::Sha256.digest(self.root.as_os_str().as_encoded_bytes()).short(16);
        Ok(dirs::default_base()?.join("netrc").join(workspace))
    }
}

fn absolute(path: &Path) -> Result<PathBuf> {
    Ok(std::path::absolute(dirs::expand_home(path.into()))?)
}

/// Returns the credential helper's script, without its `#!` line. It needs only a shell, so that it works in CI too.
fn helper_script(token_file: PathBuf) -> String {
    // The path is relative to $HOME where possible, since colleagues who share the workspace each have their own
    // token.
    let within_home =
        std::env::home_dir().and_then(|home| token_file.strip_prefix(home).ok().map(PathBuf::from));
    let start = if within_home.is_some() { "\"$HOME\"/" } else { "" };
    let quoted = within_home.unwrap_or(token_file).display().to_string().replace('\'', "'\\''");
    format!("default={start}'{quoted}'\n{}", include_str!("credential-helper.sh"))
}
