//! How Bazel proves who it is. No secret goes into the workspace.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use headroom_proto::{connect::ConnectArgs, platform::Version, startup::dirs};

pub const HELPER: &str = "credential-helper";

fn absolute(path: &Path) -> Result<PathBuf> {
    Ok(std::path::absolute(dirs::expand_home(path.into()))?)
}

pub fn flags(connect: &ConnectArgs, bazel: &Version) -> Result<Vec<String>> {
    let mut flags = Vec::new();
    for (flag, path) in [
        ("tls_certificate", &connect.ca_cert),
        ("tls_client_certificate", &connect.client_cert),
        ("tls_client_key", &connect.client_key),
    ] {
        if let Some(path) = path {
            flags.push(format!("--{flag}={}", absolute(path)?.display()));
        }
    }
    if connect.token_file.is_some() {
        let url = connect.url();
        // With no host before it, Bazel would send the token to every site that it downloads from.
        if url.host().starts_with('[') {
            bail!("Bazel cannot keep a token to an IPv6 address. Give --server the host's name");
        }
        let flag = if bazel.major() < 7 { "experimental_credential_helper" } else { "credential_helper" };
        flags.push(format!("--{flag}={}=%workspace%/{}/{HELPER}", url.host(), super::DIRECTORY));
    }
    Ok(flags)
}

/// A script that needs only a shell, so that it works in CI too. It goes after a `#!` line.
pub fn helper(token_file: &Path) -> Result<String> {
    let path = absolute(token_file)?;
    // Colleagues who share the workspace each have their own.
    let within_home = std::env::home_dir().and_then(|home| path.strip_prefix(home).ok().map(PathBuf::from));
    let start = if within_home.is_some() { "\"$HOME\"/" } else { "" };
    let quoted = within_home.unwrap_or(path).display().to_string().replace('\'', "'\\''");
    Ok(format!("default={start}'{quoted}'\n{}", include_str!("credential-helper.sh")))
}
