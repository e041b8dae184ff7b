//! Reads the settings that say who may use a server.

use std::path::PathBuf;

use headroom_proto::{Invalid, invalid};
use headroom_support::{
    config_file::{Table, parse_flag},
    dirs, glob,
};

use crate::{
    auth::{AccessRules, AuthConfig, Grant, GroupRule, Mode},
    frontend::{ListenAddress, TlsConfig},
};

#[derive(Debug, Clone, Default, clap::Args)]
pub struct AccessArgs {
    /// Serve whoever has a token, and no one else [default: serve only this Unix user, on loopback]
    #[arg(long, env = "HEADROOM_AUTH", value_name = "BOOL", value_parser = parse_flag)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    auth: Option<bool>,
    /// Serve anyone who can reach the port. They can run programs on the workers
    #[arg(long, env = "HEADROOM_ALLOW_UNAUTHENTICATED", value_name = "BOOL", value_parser = parse_flag)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    allow_unauthenticated: Option<bool>,
    /// With --auth, take workers that have no sandbox
    #[arg(long, env = "HEADROOM_ALLOW_UNSANDBOXED", value_name = "BOOL", value_parser = parse_flag)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    allow_unsandboxed: Option<bool>,
    /// With --auth, take tokens in plain text from other hosts, as behind a proxy that ends TLS
    #[arg(long, env = "HEADROOM_ALLOW_PLAINTEXT", value_name = "BOOL", value_parser = parse_flag)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    allow_plaintext: Option<bool>,
    /// The server's PEM certificate and its chain, for TLS [default: off loopback with --auth, the farm makes its own]
    #[arg(long, env = "HEADROOM_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// That certificate's PEM private key
    #[arg(long, env = "HEADROOM_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Require a client certificate that one of these PEM certificates has signed. It implies --auth
    #[arg(long, env = "HEADROOM_CLIENT_CA", value_name = "FILE")]
    client_ca: Option<PathBuf>,
}

/// Combines the flags with the file's top-level keys and its `[certificates]` tables.
pub fn read(
    args: AccessArgs,
    listen: &ListenAddress,
    groups: Vec<GroupRule>,
    file: &mut Table,
) -> Result<(AuthConfig, Option<TlsConfig>), Invalid> {
    let mut path =
        |flag: Option<PathBuf>, key| Ok::<_, Invalid>(flag.or(file.value(key)?).map(dirs::expand_home));
    let tls = match (
        path(args.tls_cert, "tls-cert")?,
        path(args.tls_key, "tls-key")?,
        path(args.client_ca, "client-ca")?,
    ) {
        (Some(cert), Some(key), client_ca) => Some(TlsConfig { cert, key, client_ca }),
        (None, None, None) => None,
        _ => return Err(invalid!("TLS needs both --tls-cert and --tls-key")),
    };
    let needs_certificate = tls.as_ref().is_some_and(|tls| tls.client_ca.is_some());
    let mut flag = |flag: Option<bool>, key| Ok::<_, Invalid>(flag.or(file.flag(key)?).unwrap_or(false));
    let mode = match (
        flag(args.auth, "auth")? || needs_certificate,
        flag(args.allow_unauthenticated, "allow-unauthenticated")?,
    ) {
        (false, false) => Mode::Owner,
        (true, false) => Mode::Authenticated,
        (false, true) => Mode::Anyone,
        (true, true) => {
            return Err(invalid!(
                "--allow-unauthenticated would undo --auth and --client-ca; keep one. To let anyone read, list `public-instances` in the config"
            ));
        }
    };
    let unsandboxed_pools = (!flag(args.allow_unsandboxed, "allow-unsandboxed")?).then(Vec::new);
    let allows_plaintext = flag(args.allow_plaintext, "allow-plaintext")?;
    let public_instances = file.list("public-instances")?;
    if !public_instances.is_empty() && mode != Mode::Authenticated {
        return Err(file.locate(invalid!("public-instances has no effect without `auth = true`")));
    }
    if !groups.is_empty() && mode != Mode::Authenticated {
        return Err(file.locate(invalid!("[groups] has no effect without `auth = true`")));
    }
    let login = super::people::read_login(file.table("login")?)?;
    let mut certificates = Vec::new();
    for (name, mut table) in file.tables("certificates")? {
        let (roles, instances, pools) =
            (table.list("roles")?, table.list("instances")?, table.list("pools")?);
        let rule = || {
            if !needs_certificate {
                return Err(invalid!("it has no effect without `client-ca`"));
            }
            Ok((glob::glob(&name.trim().to_lowercase())?, Grant::parse(&name, &roles, &instances, &pools)?))
        };
        let rule = rule().map_err(|error| table.locate(error));
        table.finish()?;
        certificates.push(rule?);
    }

    let host_name = headroom_support::process::host_name();
    let mut hosts: Vec<String> = file.list("hosts")?;
    hosts.extend(
        ["localhost", listen.host(), &host_name, host_name.split('.').next().unwrap_or(&host_name)]
            .map(String::from),
    );
    Ok((
        AuthConfig {
            mode,
            allows_plaintext,
            needs_certificate,
            rules: AccessRules { certificates, public_instances, groups, login }.into(),
            hosts,
            unsandboxed_pools,
        },
        tls,
    ))
}
