//! Connections to PostgreSQL. Every change is one statement, so a server that freezes holds no lock.

use std::{path::PathBuf, str::FromStr, time::Duration};

use deadpool_postgres::{Manager, Object, Pool, PoolError};
use headroom_proto::{Invalid, invalid, startup::dirs};
use regex::{Captures, Regex};
use tokio::time::timeout;
use tokio_postgres::{
    Config, Row,
    config::SslMode,
    types::{FromSqlOwned, ToSql},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::outage;
use crate::{
    store::{Result, StoreError},
    transport::{Trust, client_config},
};

/// For a connection, and then for an answer.
const PATIENCE: Duration = Duration::from_secs(10);

pub type Values<'a> = &'a [&'a (dyn ToSql + Sync)];

#[derive(Debug, Clone)]
pub struct DatabaseConfig {
    /// Its `Debug` leaves out the password.
    settings: Config,
    trust: Trust,
}

impl FromStr for DatabaseConfig {
    type Err = Invalid;

    /// As libpq reads it. No error repeats the text, which may hold a password.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let unreadable = |why: &dyn std::fmt::Display| {
            invalid!("--database {why}. Write postgresql://USER:PASSWORD@HOST:PORT/NAME")
        };
        let text = match text.trim().split_once("://") {
            Some((scheme, rest)) if !scheme.contains('=') => {
                format!("{}://{rest}", scheme.to_ascii_lowercase())
            }
            _ => text.trim().into(),
        };
        // The library knows neither of these, and leaves the checking of certificates to its caller.
        let tls = Regex::new(r"(^|[?&\s])(?:sslmode=verify-(?:ca|full)|sslrootcert=([^&\s]+))")
            .map_err(|error| unreadable(&error))?;
        let mut trust = Trust::Anyone;
        let text = tls.replace_all(&text, |found: &Captures| {
            match found
                .get(2)
                .map(|file| percent_encoding::percent_decode_str(file.as_str()).decode_utf8_lossy())
            {
                Some(file) if file != "system" => {
                    trust = Trust::Authority(dirs::expand_home(PathBuf::from(&*file)));
                }
                _ if matches!(trust, Trust::Anyone) => trust = Trust::System,
                _ => {}
            }
            format!("{}application_name=headroom", &found[1])
        });
        let mut settings: Config =
            text.parse().map_err(|error| unreadable(&format!("cannot be read: {}", cause(&error))))?;
        if settings.get_hosts().is_empty() && settings.get_hostaddrs().is_empty() {
            return Err(unreadable(&"names no host"));
        }
        if !matches!(trust, Trust::Anyone) {
            settings.ssl_mode(SslMode::Require);
        }
        if let (None, Ok(password)) = (settings.get_password(), std::env::var("PGPASSWORD")) {
            settings.password(password.trim_end_matches(['\r', '\n']));
        }
        settings.application_name("headroom").connect_timeout(Duration::from_secs(3));
        Ok(Self { settings, trust })
    }
}

pub struct Postgres(Pool);

impl Postgres {
    /// Pools of these sizes, so that one kind of work cannot starve another. This blocks, and does not connect yet.
    pub fn pools<const N: usize>(config: &DatabaseConfig, sizes: [usize; N]) -> Result<[Self; N], Invalid> {
        let tls = MakeRustlsConnect::new(client_config(&config.trust, "sslrootcert")?);
        let build = |size| {
            Pool::builder(Manager::new(config.settings.clone(), tls.clone())).max_size(size).build().map(Self)
        };
        let pools: Vec<_> = sizes
            .into_iter()
            .map(build)
            .collect::<Result<_, _>>()
            .map_err(|error| invalid!("cannot set up --database: {error}"))?;
        pools.try_into().map_err(|_| invalid!("cannot set up --database"))
    }

    pub async fn connection(&self) -> Result<Object> {
        timeout(PATIENCE, self.0.get()).await.map_err(|_| silence())?.map_err(|error| match error {
            PoolError::Backend(error) => failure(error),
            error => outage("database", &error.to_string()),
        })
    }

    pub async fn rows(&self, sql: &str, values: Values<'_>) -> Result<Vec<Row>> {
        let mut lent = Lent(Some(self.connection().await?));
        let Some(client) = &lent.0 else { return Err(silence()) };
        let answer =
            timeout(PATIENCE, async { client.query(&client.prepare_cached(sql).await?, values).await });
        let rows = answer.await.map_err(|_| silence())?.map_err(failure)?;
        drop(lent.0.take());
        Ok(rows)
    }

    pub async fn read<T>(
        &self,
        sql: &str,
        values: Values<'_>,
        parse: impl Fn(&Row) -> Result<T, tokio_postgres::Error>,
    ) -> Result<Vec<T>> {
        self.rows(sql, values).await?.iter().map(parse).collect::<Result<_, _>>().map_err(failure)
    }

    /// The first column.
    pub async fn column<T: FromSqlOwned>(&self, sql: &str, values: Values<'_>) -> Result<Vec<T>> {
        self.read(sql, values, |row| row.try_get(0)).await
    }
}

/// Closes a connection that failed or was left unanswered. It may be dead, or lead to what is now a replica.
struct Lent(Option<Object>);

impl Drop for Lent {
    fn drop(&mut self) {
        drop(self.0.take().map(Object::take));
    }
}

#[allow(clippy::needless_pass_by_value, reason = "for map_err")]
pub fn failure(error: tokio_postgres::Error) -> StoreError {
    outage("database", &cause(&error))
}

fn silence() -> StoreError {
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
            (
                "postgres://me:p%40ss@db/farm?sslrootcert=%2Fca.pem&sslmode=verify-ca",
                SslMode::Require,
                "Authority(\"/ca.pem\")",
            ),
            (
                "host=db dbname=farm password=p@ss sslmode=verify-full sslrootcert=system",
                SslMode::Require,
                "System",
            ),
        ] {
            let config: DatabaseConfig = text.parse().unwrap();
            assert!(!format!("{config:?}").contains("p@ss"));
            let DatabaseConfig { settings, trust: found } = config;
            assert_eq!((settings.get_ssl_mode(), format!("{found:?}").as_str()), (mode, trust), "{text}");
            assert_eq!((settings.get_password(), settings.get_dbname()), (Some(&b"p@ss"[..]), Some("farm")));
        }
        for text in [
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
