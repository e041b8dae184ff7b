//! Parses the names of images, and the rules that say which of them the server may pull.

use std::{fmt, str::FromStr};

use globset::GlobMatcher;
use headroom_proto::{Invalid, invalid, platform::without_scheme, quoted};
use headroom_support::glob::glob;
use oci_client::Reference;

use super::error::ImageError;

/// An image's name in full, with its registry, and with either a tag or a digest.
#[derive(Debug, Clone)]
pub struct ImageName(pub Reference);

impl FromStr for ImageName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parsed = without_scheme(text).parse::<Reference>();
        let parsed = parsed.map_err(|error| {
            invalid!("{} is not the name of an image, such as ghcr.io/lab/build:1.2 ({error})", quoted(text))
        })?;
        let (registry, repository) = (parsed.registry().to_ascii_lowercase(), parsed.repository().to_owned());
        // A tag beside a digest is only a comment.
        Ok(Self(match parsed.digest() {
            Some(digest) => Reference::with_digest(registry, repository, digest.into()),
            None => Reference::with_tag(registry, repository, parsed.tag().unwrap_or("latest").into()),
        }))
    }
}

impl fmt::Display for ImageName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.whole())
    }
}

impl ImageName {
    pub fn digest(&self) -> Option<&str> {
        self.0.digest()
    }

    /// Fails unless one of `rules` allows the image. Returns whether that rule has it pulled over plain HTTP.
    pub fn check_allowed(&self, rules: &[AllowRule]) -> Result<bool, ImageError> {
        let (registry, repository) = (self.0.registry(), self.0.repository());
        let allows = |rule: &&AllowRule| rule.registry == registry && rule.repositories.is_match(repository);
        rules.iter().find(allows).map(|rule| rule.is_plain_http).ok_or_else(|| {
            ImageError::Refused(format!(
                "the farm does not have that image, and may not pull it. Its operator can add \"{registry}/{repository}\" \
                 to `allow` under [images], run `headroom image import`, or list it under `images` for a pool that \
                 stands in for it"
            ))
        })
    }
}

/// One entry of `allow`: a registry, and a glob of its repositories.
#[derive(Debug)]
pub struct AllowRule {
    registry: String,
    repositories: GlobMatcher,
    is_plain_http: bool,
}

impl FromStr for AllowRule {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let lower = text.trim().to_ascii_lowercase();
        let (scheme, rest) = lower.split_once("://").unwrap_or(("https", &lower));
        let (registry, repositories) = rest.trim_end_matches('/').split_once('/').unwrap_or((rest, "*"));
        let registry = registry.trim_end_matches('/');
        let is_host = registry.contains(['.', ':']) || registry == "localhost";
        if !["http", "https", "docker"].contains(&scheme)
            || !is_host
            || registry.contains('*')
            || repositories.contains([':', '@'])
        {
            return Err(invalid!(
                "{} is not a registry and its repositories. Write one like \"docker.io/library/*\", with no tag",
                quoted(text)
            ));
        }
        Ok(Self {
            registry: registry.into(),
            repositories: glob(repositories)?,
            is_plain_http: scheme == "http",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_allows_only_its_own_registry_and_repositories() {
        for (rule, name, expected) in [
            ("docker.io/library/*", "docker://ubuntu:24.04", Some(false)),
            (" Docker://GCR.io/tensorflow-sigs/* ", "gcr.io/tensorflow-sigs/build/x", Some(false)),
            ("http://localhost:5000", "localhost:5000/a/b:c", Some(true)),
            ("ghcr.io/", "ghcr.io/a/b", Some(false)),
            ("ghcr.io/lab/build", "ghcr.io/lab/build:1", Some(false)),
            ("ghcr.io/lab/build", "ghcr.io/lab/builder", None),
            ("ghcr.io/*", "ghcr.io.example.org/a", None),
            ("ghcr.io/*", "ghcr.io:8443/a", None),
            ("docker.io/library/*", "someone/ubuntu", None),
        ] {
            let allowed = name.parse::<ImageName>().unwrap().check_allowed(&[rule.parse().unwrap()]);
            assert_eq!(allowed.ok(), expected, "{rule} {name}");
        }
        for rule in ["*", "ubuntu", "*.io/a", "ghcr.io/a:1", "ftp://a.org"] {
            assert!(rule.parse::<AllowRule>().is_err(), "{rule}");
        }
    }

    #[test]
    fn each_image_has_one_name() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (typed, expected) in [
            (" Docker://ubuntu ".to_owned(), "docker.io/library/ubuntu:latest".to_owned()),
            (format!("gcr.io/a/b:1@{digest}"), format!("gcr.io/a/b@{digest}")),
        ] {
            assert_eq!(ImageName::from_str(&typed).unwrap().to_string(), expected);
        }
    }
}
