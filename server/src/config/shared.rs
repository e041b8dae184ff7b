//! Reads the settings of a store that several servers share.

use headroom_client::connect::ServerUrl;
use headroom_proto::{ByteSize, Invalid, invalid, quoted};
use headroom_store::{BucketConfig, SharedConfig};
use headroom_support::config_file::{Table, parse_flag};

const DEFAULT_BUCKET_SIZE: ByteSize = ByteSize::gib(1024);

#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "Several servers")]
#[allow(clippy::doc_markdown, rustdoc::bare_urls, reason = "help text")]
pub struct SharedArgs {
    /// Keep records in PostgreSQL: postgresql://USER@HOST/NAME. The password may be in PGPASSWORD
    #[arg(long, env = "HEADROOM_DATABASE", value_name = "URL", hide_env_values = true)]
    database: Option<String>,
    /// Keep blobs in s3://BUCKET/PREFIX, with the credentials in the AWS_ variables. --data-dir then only caches them
    #[arg(long, env = "HEADROOM_BUCKET", value_name = "URL")]
    bucket: Option<String>,
    /// The most that the database and the bucket may hold together [default: 1TiB]
    #[arg(long, env = "HEADROOM_BUCKET_SIZE", value_name = "SIZE")]
    bucket_size: Option<ByteSize>,
    /// The address of an S3-compatible store [default: Amazon's]
    #[arg(long, env = "HEADROOM_S3_ENDPOINT", value_name = "URL")]
    s3_endpoint: Option<String>,
    /// The bucket's region [default: AWS_REGION, or us-east-1]
    #[arg(long, env = "HEADROOM_S3_REGION", value_name = "NAME")]
    s3_region: Option<String>,
    /// Take the bucket's credentials from EC2's metadata service
    #[arg(long, env = "HEADROOM_S3_INSTANCE_ROLE", value_name = "BOOL", value_parser = parse_flag)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    s3_instance_role: Option<bool>,
    /// Where the other servers reach this one: HOST or HOST:PORT [default: --listen, or this host's name]
    #[arg(long, env = "HEADROOM_ADVERTISE", value_name = "ADDRESS")]
    advertise: Option<String>,
}

/// The address at which the other servers reach this one. Its port is given only if it differs from the one that the
/// server listens on.
#[derive(Debug, Clone)]
pub struct Advertised {
    host: String,
    port: Option<u16>,
}

impl Advertised {
    fn parse(text: &str) -> Result<Self, Invalid> {
        let text = text.trim().trim_end_matches('/');
        let text =
            text.parse::<std::net::Ipv6Addr>().map_or_else(|_| text.into(), |address| format!("[{address}]"));
        let url: ServerUrl = text
            .parse()
            .map_err(|_| invalid!("--advertise {} is no address; write HOST or HOST:PORT", quoted(&text)))?;
        Ok(Self {
            host: url.host().into(),
            port: text.rsplit_once(':').and_then(|(_, port)| port.parse().ok()),
        })
    }

    /// Returns the server's `own` URL with the advertised host and port.
    pub fn in_place_of(&self, own: &ServerUrl) -> ServerUrl {
        own.clone().with_host(&self.host, self.port)
    }
}

/// Combines the flags with the `[shared]` table. The store's config is `None` if the server uses an embedded store.
pub fn read(
    args: SharedArgs,
    mut table: Table,
) -> Result<(Option<SharedConfig>, Option<Advertised>), Invalid> {
    let mut text = |flag: Option<String>, key| {
        Ok::<_, Invalid>(
            flag.or(table.value(key)?).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty()),
        )
    };
    let (database, bucket) = (text(args.database, "database")?, text(args.bucket, "bucket")?);
    let endpoint = text(args.s3_endpoint, "s3-endpoint")?.map(|text| parse_endpoint(&text)).transpose()?;
    let region = text(args.s3_region, "s3-region")?.map(|name| name.to_ascii_lowercase());
    let advertised = text(args.advertise, "advertise")?.map(|text| Advertised::parse(&text)).transpose()?;
    let size = args.bucket_size.or(table.value("bucket-size")?);
    let instance_role = args.s3_instance_role.or(table.flag("s3-instance-role")?).unwrap_or(false);
    table.finish()?;
    let (database, (name, prefix)) = match (database, bucket) {
        (Some(database), Some(bucket)) => (database.parse()?, parse_bucket(&bucket)?),
        (None, None) if endpoint.is_none() && region.is_none() && size.is_none() && !instance_role => {
            return Ok((None, advertised));
        }
        (None, None) => {
            return Err(invalid!(
                "--bucket-size and the --s3- settings are for a shared store, which needs both --database and --bucket"
            ));
        }
        _ => return Err(invalid!("a shared store needs both --database and --bucket")),
    };
    let max_size = size.unwrap_or(DEFAULT_BUCKET_SIZE).at_least(ByteSize::mib(1), "bucket-size")?;
    let bucket = BucketConfig { name, prefix, endpoint, region, instance_role };
    Ok((Some(SharedConfig { database, bucket, max_size }), advertised))
}

/// Splits `s3://BUCKET/PREFIX` into the bucket's name and the prefix.
fn parse_bucket(text: &str) -> Result<(String, String), Invalid> {
    let path = text
        .split_once("://")
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("s3"))
        .map_or(text, |(_, path)| path);
    let (name, prefix) = path.split_once('/').unwrap_or((path, ""));
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)) {
        return Err(invalid!(
            "--bucket {} names no bucket; write s3://BUCKET or s3://BUCKET/PREFIX, and give the host as --s3-endpoint",
            quoted(text)
        ));
    }
    Ok((name.into(), prefix.trim_matches('/').into()))
}

fn parse_endpoint(text: &str) -> Result<String, Invalid> {
    if text.contains('@') {
        return Err(invalid!(
            "--s3-endpoint must hold no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        ));
    }
    let (scheme, rest) = text.split_once("://").unwrap_or(("https", text));
    let url = format!("{}://{}", scheme.to_ascii_lowercase(), rest.trim_end_matches('/'));
    let is_valid =
        url.parse::<axum::http::Uri>().is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")))
            && url::Url::parse(&url).is_ok();
    is_valid.then_some(url).ok_or_else(|| {
        invalid!("--s3-endpoint {} is no address; write https://HOST or http://HOST:PORT", quoted(text))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<(Option<SharedConfig>, Option<Advertised>), Invalid> {
        read(SharedArgs::default(), Table::parse("farm.toml", text)?)
    }

    #[test]
    fn reads_settings_as_people_type_them() {
        let (shared, _) = parse(
            "database = 'postgres://db/farm'\nbucket = ' S3://builds/a/b/ '\ns3-endpoint = 'minio:9000/'",
        )
        .unwrap();
        let BucketConfig { name, prefix, endpoint, .. } = shared.unwrap().bucket;
        assert_eq!((&*name, &*prefix, endpoint.as_deref()), ("builds", "a/b", Some("https://minio:9000")));
        for (typed, url) in [
            ("Head-1", "grpcs://head-1:7"),
            ("grpc://head:9/", "grpcs://head:9"),
            ("fd00::1", "grpcs://[fd00::1]:7"),
        ] {
            assert_eq!(
                Advertised::parse(typed)
                    .unwrap()
                    .in_place_of(&"grpcs://0.0.0.0:7".parse().unwrap())
                    .to_string(),
                url
            );
        }
        for (text, phrase) in [
            ("bucket = 'builds'", "both --database and --bucket"),
            ("bucket-size = '1T'", "both --database and --bucket"),
            ("database = 'postgres://db'\nbucket = 'https://host/builds'", "--s3-endpoint"),
            ("s3-endpoint = 'http://a b'", "is no address"),
            ("s3-endpoint = 'http://me:hunter2@minio'", "no credentials"),
            ("database = 'postgres://me:hunter2@db", "line 1"),
            ("database = host=db password=hunter2", "line 1"),
        ] {
            let error =
                Table::parse("", text).and_then(|table| read(SharedArgs::default(), table)).unwrap_err().0;
            assert!(error.contains(phrase) && !error.contains("hunter2"), "{error}");
        }
    }
}
