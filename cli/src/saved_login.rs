//! Keeps what `headroom login` has learned in the user's config directory, so that other commands need no flags.
//!
//! Each server has a file of settings and a file for its token. So a workspace that was set up for one farm never reads
//! the token of another.

use std::{
    env, fs, io,
    io::Write,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use headroom_client::connect::{ConnectArgs, ServerUrl};
use headroom_support::{config_file, dirs};

/// This file holds the address of the server that the user logged in to last.
const DEFAULT_SERVER_FILE: &str = "server";

/// The settings of one login. Every function that reads or writes them blocks.
#[derive(Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct SavedLogin {
    server: String,
    pub instance: String,
    ca_cert: Option<PathBuf>,
    client_cert: Option<PathBuf>,
    client_key: Option<PathBuf>,
    allow_plaintext: Option<bool>,
}

fn directory() -> Option<PathBuf> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(absolute("XDG_CONFIG_HOME").or_else(|| Some(env::home_dir()?.join(".config")))?.join("headroom"))
}

fn path_of(directory: &Path, server: &ServerUrl, extension: &str) -> PathBuf {
    directory.join("logins").join(format!("{}_{}.{extension}", server.host(), server.port()))
}

/// Reads the text file at `path`. Returns `None` if there is none, or if its directory is closed to this user, as under
/// `sudo -u`.
fn read(path: &Path) -> Result<Option<String>> {
    if !path.exists() {
        return Ok(None);
    }
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(Some(config_file::decode(&bytes).unwrap_or_default()))
}

/// Replaces the file at `path` in one step, with a file that only this user can read.
fn write(path: &Path, text: &str) -> Result<()> {
    let directory = path.with_file_name("");
    let replace = || {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
        let mut file = tempfile::NamedTempFile::new_in(&directory)?;
        writeln!(file, "{text}")?;
        file.as_file().sync_all()?;
        io::Result::Ok(file.persist(path)?)
    };
    replace().map(drop).with_context(|| format!("cannot write {}", path.display()))
}

fn damaged(path: &Path) -> String {
    format!("{} is damaged. Delete it, and run `headroom login` again", path.display())
}

impl SavedLogin {
    /// Finds the login for the server that `connect` names, or else the last login, and fills in what `connect` lacks.
    /// A token that was given explicitly keeps every login out, so that it is never sent to a saved server.
    pub fn apply(connect: &mut ConnectArgs) -> Result<Option<Self>> {
        let Some(directory) = directory().filter(|_| connect.token_file.is_none()) else { return Ok(None) };
        let default_path = directory.join(DEFAULT_SERVER_FILE);
        let named = match &connect.server {
            Some(server) => Some(server.clone()),
            None => read(&default_path)?
                .map(|text| text.parse())
                .transpose()
                .with_context(|| damaged(&default_path))?,
        };
        let Some(named) = named else { return Ok(None) };
        let path = path_of(&directory, &named, "json");
        let Some(text) = read(&path)? else { return Ok(None) };
        let login: Self = serde_json::from_str(&text).with_context(|| damaged(&path))?;
        let saved: ServerUrl = login.server.parse().with_context(|| damaged(&path))?;
        *connect = ConnectArgs {
            token_file: Some(path_of(&directory, &named, "token")),
            server: Some(named.with_default_scheme(saved.uses_tls())),
            ca_cert: connect.ca_cert.take().or(login.ca_cert.clone()),
            client_cert: connect.client_cert.take().or(login.client_cert.clone()),
            client_key: connect.client_key.take().or(login.client_key.clone()),
            allow_plaintext: connect.allow_plaintext.or(login.allow_plaintext),
            logging_in: None,
        };
        Ok(Some(login))
    }

    /// Fails unless a login can be saved. Call this before an invitation is used up.
    pub fn check_writable() -> Result<PathBuf> {
        let directory =
            directory().context("there is no home directory to save the login in. Set XDG_CONFIG_HOME")?;
        let probe = directory.join("logins").join(format!("probe-{}", std::process::id()));
        write(&probe, "")?;
        fs::remove_file(probe)?;
        Ok(directory)
    }

    /// Saves a login to the server of `connect`, and makes that server the default.
    pub fn save(connect: &ConnectArgs, instance: String, token: &str) -> Result<()> {
        let (directory, server) = (Self::check_writable()?, connect.url());
        let absolute =
            |path: &Option<PathBuf>| path.clone().map(dirs::expand_home).map(std::path::absolute).transpose();
        let login = Self {
            server: server.to_string(),
            instance,
            ca_cert: absolute(&connect.ca_cert)?,
            client_cert: absolute(&connect.client_cert)?,
            client_key: absolute(&connect.client_key)?,
            allow_plaintext: connect.allow_plaintext,
        };
        write(&path_of(&directory, &server, "token"), token)?;
        write(&path_of(&directory, &server, "json"), &serde_json::to_string_pretty(&login)?)?;
        write(&directory.join(DEFAULT_SERVER_FILE), &login.server)
    }

    /// Deletes the login to `server`.
    pub fn delete(server: &ServerUrl) -> Result<()> {
        let Some(directory) = directory() else { return Ok(()) };
        let (default_path, own) = (directory.join(DEFAULT_SERVER_FILE), path_of(&directory, server, "json"));
        let default = read(&default_path)?.and_then(|text| text.parse().ok());
        let is_default = default.is_some_and(|default| path_of(&directory, &default, "json") == own);
        let paths =
            [own, path_of(&directory, server, "token")].into_iter().chain(is_default.then_some(default_path));
        for path in paths.filter(|path| path.exists()) {
            fs::remove_file(&path).with_context(|| format!("cannot delete {}", path.display()))?;
        }
        Ok(())
    }
}
