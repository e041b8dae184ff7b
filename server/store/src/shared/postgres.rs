//! Connects to PostgreSQL. Every change is one statement, so a server that freezes holds no lock.

use std::{path::PathBuf, str::FromStr, time::Duration};

use deadpool_postgres::{Hook, HookError, Manager, Object, Pool, PoolError};
use headroom_proto::{Invalid, invalid};
use headroom_support::dirs;
use regex::{Captures, Regex};
use tokio::time::timeout;
use tokio_postgres::{
    Config, Row,
    config::SslMode,
    types::{FromSqlOwned, ToSql},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{
    outage::outage,
    tls::{Trust, client_config},
};
use crate::error::{Result, StoreError};

/// The longest wait for a connection, and then for an answer.
const TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout makes PostgreSQL give up before the client does, since PostgreSQL would not notice that a blocked
/// statement's client has gone. A statement that is planned while a table is small would otherwise go on scanning all of it
/// as it grows. A scan that cannot be avoided then seems so costly that PostgreSQL would compile it.
const SESSION_SETTINGS: &str = "SET statement_timeout = '9s'; SET enable_seqscan = off; SET jit = off";

pub type Parameters<'a> = &'a [&'a (dyn ToSql + Sync)];

/// The address and TLS settings of a PostgreSQL database, parsed from a libpq connection string.
#[derive(Debug, Clone)]
pub struct DatabaseConfig {
    /// The connection settings, whose `Debug` leaves out the password.
    settings: Config,
    trust: Trust,
}

impl FromStr for DatabaseConfig {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Self::parse(text, |name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }
}

impl DatabaseConfig {
    /// Parses `text` as libpq does. No error repeats the text, which may hold a password.
    fn parse(text: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self, Invalid> {
        let unreadable = |why: &dyn std::fmt::Display| {
            invalid!("--database {why}. Write postgresql://USER:PASSWORD@HOST:PORT/NAME")
        };
        let text = match text.trim().split_once("://") {
            Some((scheme, rest)) if !scheme.contains('=') => {
                format!("{}://{rest}", scheme.to_ascii_lowercase())
            }
            _ => text.trim().into(),
        };
        // The library knows only some modes, and leaves the checking of certificates to its caller.
        let tls =
            Regex::new(r"(^|[?&\s])ssl(mode|rootcert)=([^&\s]+)").map_err(|error| unreadable(&error))?;
        let (mut mode, mut authority) = (variable("PGSSLMODE"), variable("PGSSLROOTCERT"));
        let text = tls.replace_all(&text, |found: &Captures| {
            let value = percent_encoding::percent_decode_str(found[3].trim_matches('\'')).decode_utf8_lossy();
            *if &found[2] == "mode" { &mut mode } else { &mut authority } = Some(value.into());
            format!("{}application_name=headroom", &found[1])
        });
        let mut settings: Config =
            text.parse().map_err(|error| unreadable(&format!("cannot be read: {}", cause(&error))))?;
        if settings.get_hosts().is_empty() && settings.get_hostaddrs().is_empty() {
            return Err(unreadable(&"names no host"));
        }
        let mode = mode.map(|mode| mode.trim().to_ascii_lowercase());
        // Anyone can get a certificate from the system's authorities, so with those the name is always checked.
        let named =
            authority.map(|file| match (file.trim(), dirs::expand_home(PathBuf::from(file.trim()))) {
                ("system", _) => Trust::System,
                (_, path) if mode.as_deref() == Some("verify-full") => Trust::Authority(path),
                (_, path) => Trust::AuthorityAlone(path),
            });
        let (mode, trust) = match (mode.as_deref(), named) {
            (Some("disable"), _) => (SslMode::Disable, Trust::Anyone),
            (None, None) => (settings.get_ssl_mode(), Trust::Anyone),
            (Some("allow" | "prefer"), None) => (SslMode::Prefer, Trust::Anyone),
            (None | Some("allow" | "prefer" | "require"), named) => {
                (SslMode::Require, named.unwrap_or(Trust::Anyone))
            }
            (Some("verify-ca" | "verify-full"), named) => (SslMode::Require, named.unwrap_or(Trust::System)),
            _ => {
                return Err(unreadable(
                    &"has an sslmode other than disable, prefer, require, verify-ca or verify-full",
                ));
            }
        };
        if let (None, Some(password)) = (settings.get_password(), variable("PGPASSWORD")) {
            settings.password(password.trim_end_matches(['\r', '\n']));
        }
        let connect_timeout = settings.get_connect_timeout().copied().unwrap_or(Duration::from_secs(3));
        // A NAT forgets a quiet connection.
        let keepalives_idle = settings.get_keepalives_idle().min(Duration::from_secs(30));
        settings
            .ssl_mode(mode)
            .application_name("headroom")
            .connect_timeout(connect_timeout)
            .keepalives_idle(keepalives_idle);
        Ok(Self { settings, trust })
    }
}

/// A pool of connections. Clones share the pool.
#[derive(Clone)]
pub struct Postgres(Pool);

impl Postgres {
    /// Builds pools of these sizes, so that one kind of work cannot starve another. This blocks, and does not connect
    /// yet.
    pub fn pools<const N: usize>(config: &DatabaseConfig, sizes: [usize; N]) -> Result<[Self; N], Invalid> {
        let tls = MakeRustlsConnect::new(client_config(&config.trust, "sslrootcert")?);
        let build = |size| {
            let set_up = Hook::async_fn(|client, _| {
                Box::pin(async { client.batch_execute(SESSION_SETTINGS).await.map_err(HookError::Backend) })
            });
            Pool::builder(Manager::new(config.settings.clone(), tls.clone()))
                .max_size(size)
                .post_create(set_up)
                .build()
                .map(Self)
        };
        let pools: Vec<_> = sizes
            .into_iter()
            .map(build)
            .collect::<Result<_, _>>()
            .map_err(|error| invalid!("cannot set up --database: {error}"))?;
        pools.try_into().map_err(|_| invalid!("cannot set up --database"))
    }

    pub async fn connection(&self) -> Result<Object> {
        timeout(TIMEOUT, self.0.get()).await.map_err(|_| timed_out())?.map_err(|error| match error {
            PoolError::Backend(error) => failure(error),
            error => outage("database", &error.to_string()),
        })
    }

    pub async fn rows(&self, sql: &str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        let mut busy = BusyConnection(Some(self.connection().await?));
        let Some(client) = &busy.0 else { return Err(timed_out()) };
        let answer =
            timeout(TIMEOUT, async { client.query(&client.prepare_cached(sql).await?, parameters).await });
        match (answer.await, busy.0.take()) {
            (Ok(Ok(rows)), _) => Ok(rows),
            (answer, client) => {
                // The connection may be dead, or lead to what is now a replica. If it timed out, the others may too.
                drop(client.map(Object::take));
                if answer.is_err() {
                    self.0.retain(|_, _| false);
                }
                answer.map_err(|_| timed_out())?.map_err(failure)
            }
        }
    }

    pub async fn read<T>(
        &self,
        sql: &str,
        parameters: Parameters<'_>,
        parse: impl Fn(&Row) -> Result<T, tokio_postgres::Error>,
    ) -> Result<Vec<T>> {
        self.rows(sql, parameters).await?.iter().map(parse).collect::<Result<_, _>>().map_err(failure)
    }

    /// Runs a statement, and returns the first column of each row.
    pub async fn column<T: FromSqlOwned>(&self, sql: &str, parameters: Parameters<'_>) -> Result<Vec<T>> {
        self.read(sql, parameters, |row| row.try_get(0)).await
    }
}

/// A connection whose statement is under way.
struct BusyConnection(Option<Object>);

impl Drop for BusyConnection {
    /// Keeps the connection's place in the pool until the statement ends, or callers that give up would leave ever
    /// more statements running. A pool of one connection cannot wait for that, and closes it.
    fn drop(&mut self) {
        let Some(client) = self.0.take() else { return };
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) if Object::pool(&client).is_some_and(|pool| pool.status().max_size > 1) => {
                runtime.spawn(async move {
                    if !matches!(timeout(TIMEOUT, client.batch_execute("")).await, Ok(Ok(()))) {
                        drop(Object::take(client));
                    }
                });
            }
            _ => drop(Object::take(client)),
        }
    }
}

#[allow(clippy::needless_pass_by_value, reason = "for map_err")]
pub fn failure(error: tokio_postgres::Error) -> StoreError {
    outage("database", &cause(&error))
}

fn timed_out() -> StoreError {
    outage("database", "it does not answer")
}

fn cause(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), std::error::Error::source(error)) {
        (Some(refusal), _) => refusal.message().into(),
        (None, Some(source)) => format!("{error}: {source}"),
        (None, None) => error.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_addresses_as_libpq_does() {
        for (text, mode, trust) in [
            (" PostgreSQL://me:p%40ss@db/farm\r\n", SslMode::Prefer, "Anyone"),
            ("postgres://me:p%40ss@db:5432,other/farm?sslmode=require", SslMode::Require, "Anyone"),
            ("postgres://me:p%40ss@db/farm?sslmode=verify-full", SslMode::Require, "System"),
            ("postgres://me:p%40ss@db/farm?sslmode=Allow", SslMode::Prefer, "Anyone"),
            ("postgres://me:p%40ss@db/farm?sslmode=disable&sslrootcert=/ca.pem", SslMode::Disable, "Anyone"),
            (
                "postgres://me:p%40ss@db/farm?sslrootcert=%2Fca.pem&sslmode=verify-ca",
                SslMode::Require,
                "AuthorityAlone(\"/ca.pem\")",
            ),
            (
                "postgres://me:p%40ss@db/farm?sslrootcert=/ca.pem&sslmode=verify-full",
                SslMode::Require,
                "Authority(\"/ca.pem\")",
            ),
            (
                "host=db dbname=farm password=p@ss sslmode=verify-full sslrootcert=system",
                SslMode::Require,
                "System",
            ),
        ] {
            let config = DatabaseConfig::parse(text, |_| None).unwrap();
            assert!(!format!("{config:?}").contains("p@ss"));
            let DatabaseConfig { settings, trust: found } = config;
            assert_eq!((settings.get_ssl_mode(), format!("{found:?}").as_str()), (mode, trust), "{text}");
            assert_eq!((settings.get_password(), settings.get_dbname()), (Some(&b"p@ss"[..]), Some("farm")));
        }
        let strict = |name: &str| (name == "PGSSLMODE").then(|| "verify-full".into());
        let modes = ["host=db", "host=db sslmode=disable"]
            .map(|text| DatabaseConfig::parse(text, strict).unwrap().settings.get_ssl_mode());
        assert_eq!(modes, [SslMode::Require, SslMode::Disable]);
        for text in [
            "host=db password=hunter2 sslmode=yes",
            "mysql://me:hunter2@db/farm",
            "postgres://me:hunter2@db:port/farm",
            "dbname=farm password=hunter2",
            "",
        ] {
            let error = text.parse::<DatabaseConfig>().unwrap_err().0;
            assert!(error.contains("postgresql://USER") && !error.contains("hunter2"), "{error}");
        }
    }
}
