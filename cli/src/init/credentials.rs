//! How Bazel reaches the server and proves who it is. No secret goes into the workspace.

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
/// Bazel asks for a certificate under this name if it would send none. A farm's own authority issues one for any.
const PLACEHOLDER_HOST: &str = "farm.headroom.invalid";

/// What reaching the server has shown.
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
            // Bazel's server works in the workspace's root.
            flags.push(format!("--tls_certificate={GENERATED_DIR}/{CA_FILE}"));
            flags.extend((host == PLACEHOLDER_HOST).then(|| format!("--tls_authority_override={host}")));
        }
        if self.connect.token_file.is_none() {
            return Ok(flags);
        }
        // With no host before it, Bazel would send the token to every site that it downloads from.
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

    /// Adds the files that give Bazel the farm's authority and the token to `changes`. This blocks.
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
        // This file takes the place of the user's own, whose entries Bazel still needs for downloads.
        let user_netrc = std::env::var_os("NETRC")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".netrc")));
        let user_netrc = user_netrc.map(|path| files::read(&path)).transpose()?.flatten().unwrap_or_default();
        let entry = format!("machine {} login headroom password {token}\n", self.host());
        // Bazel reads no further than a `default` entry.
        changes.generate_secret(self.netrc_path()?, entry + &user_netrc)
    }

    /// Credential helpers came in Bazel 5.3.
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

/// Writes a script that needs only a shell, so that it works in CI too. It goes after a `#!` line.
fn helper_script(token_file: PathBuf) -> String {
    // Colleagues who share the workspace each have their own.
    let within_home =
        std::env::home_dir().and_then(|home| token_file.strip_prefix(home).ok().map(PathBuf::from));
    let start = if within_home.is_some() { "\"$HOME\"/" } else { "" };
    let quoted = within_home.unwrap_or(token_file).display().to_string().replace('\'', "'\\''");
    format!("default={start}'{quoted}'\n{}", include_str!("credential-helper.sh"))
}
