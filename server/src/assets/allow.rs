//! Decides which URLs the server may fetch, and at which addresses.

use std::{net::IpAddr, str::FromStr, sync::LazyLock};

use globset::GlobMatcher;
use headroom_proto::{Invalid, invalid, quoted};
use headroom_support::glob::glob;
use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use url::{Host, Url};

/// A rule's `*` in the host's place is swapped for this label, so that the rule can be parsed as a URL.
const WILDCARD_LABEL: &str = "any-host-0";

/// These IPv4 addresses, and these among the global IPv6 ones, are not on the internet or can stand for such addresses.
static PRIVATE_NETWORKS: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    let all = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24 \
               192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 2001::/23 2001:db8::/32 2002::/16";
    all.split_whitespace().flat_map(str::parse).collect()
});

/// One entry of `allow`, such as `https://*.example.org/files/*`.
#[derive(Debug)]
pub struct AllowRule {
    /// This URL has the rule's scheme, host and port.
    origin: Url,
    path: GlobMatcher,
}

impl FromStr for AllowRule {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let error = |why: &str| invalid!("{} {why}; write one like \"https://github.com/*\"", quoted(text));
        let origin = Url::parse(&text.trim().replacen("://*", &format!("://{WILDCARD_LABEL}"), 1));
        let origin = origin.ok().filter(is_web_url).ok_or_else(|| error("is not an http or https URL"))?;
        let host = origin.host_str().unwrap_or_default();
        if host.contains('*')
            || host
                .strip_prefix(WILDCARD_LABEL)
                .is_some_and(|rest| !rest.is_empty() && !rest.starts_with('.'))
        {
            return Err(error("has a * within a part of the host's name, which would match other sites"));
        } else if origin.query().is_some() || origin.fragment().is_some() {
            return Err(error("has more than a path after the host"));
        }
        // A rule that ends in a slash allows all that is beneath it.
        let path = origin
            .path()
            .strip_suffix('/')
            .map_or(origin.path().into(), |directory| format!("{directory}/*"));
        let literal_parts: Vec<_> = path.split('*').map(globset::escape).collect();
        Ok(Self { path: glob(&literal_parts.join("*").replace("**", "*"))?, origin })
    }
}

impl AllowRule {
    fn matches_but_for_host(&self, url: &Url) -> bool {
        url.scheme() == self.origin.scheme()
            && url.port_or_known_default() == self.origin.port_or_known_default()
            && self.path.is_match(url.path())
    }

    fn matches(&self, url: &Url) -> bool {
        let (own, host) = (self.origin.host_str().unwrap_or_default(), url.host_str().unwrap_or_default());
        self.matches_but_for_host(url)
            && own.strip_prefix(WILDCARD_LABEL).map_or(own == host, |end| host.ends_with(end))
    }
}

/// Returns whether `url` is an HTTP or HTTPS URL that holds no user name and no password.
fn is_web_url(url: &Url) -> bool {
    ["http", "https"].contains(&url.scheme()) && url.username().is_empty() && url.password().is_none()
}

/// Returns the address that stands in place of a name in `url`, if one does.
pub fn literal_address(url: &Url) -> Option<IpAddr> {
    match url.host()? {
        Host::Domain(_) => None,
        Host::Ipv4(address) => Some(address.into()),
        Host::Ipv6(address) => Some(IpAddr::from(address).to_canonical()),
    }
}

/// Returns whether some rule allows `url`.
pub fn allows(rules: &[AllowRule], url: &Url) -> bool {
    // A site that decodes the path first would take `..%2f` for a step up, out of the allowed directory.
    let path = percent_decode_str(url.path()).decode_utf8_lossy();
    let steps_up = path.split(['/', '\\', ';']).any(|segment| segment == "..");
    is_web_url(url) && !steps_up && rules.iter().any(|rule| rule.matches(url))
}

/// Returns whether `url` may be fetched from `address`: either that is on the internet, or a rule names that very address.
pub fn allows_address(rules: &[AllowRule], url: &Url, address: IpAddr) -> bool {
    let address = address.to_canonical();
    is_public(address)
        || rules
            .iter()
            .any(|rule| literal_address(&rule.origin) == Some(address) && rule.matches_but_for_host(url))
}

fn is_public(address: IpAddr) -> bool {
    match address {
        // NAT64 reaches the IPv4 address in the last four bytes.
        IpAddr::V6(address) if address.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            let [.., a, b, c, d] = address.octets();
            is_public([a, b, c, d].into())
        }
        IpAddr::V6(address) if address.segments()[0] >> 13 != 1 => false,
        _ => !PRIVATE_NETWORKS.iter().any(|network| network.contains(&address)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(texts: &[&str]) -> Vec<AllowRule> {
        texts.iter().map(|text| text.parse().unwrap()).collect()
    }

    #[test]
    fn a_rule_matches_only_its_own_site_and_directory() {
        let rules =
            rules(&[" HTTPS://GitHub.com/jax-ml/* ", "https://*.example.org", "http://mirror:81/a[1]/*.zip"]);
        for (url, expected) in [
            ("https://github.com:443/jax-ml/jax/archive/a.tar.gz?x=1", true),
            ("https://files.example.org/a", true),
            ("http://mirror:81/a[1]/b/c.zip", true),
            ("http://github.com/jax-ml/a", false),
            ("https://github.com:8443/jax-ml/a", false),
            ("https://github.com.example.com/jax-ml/a", false),
            ("https://github.com@example.com/jax-ml/a", false),
            ("https://me:secret@github.com/jax-ml/a", false),
            ("https://github.com/jax-ml/../other/a", false),
            ("https://github.com/jax-ml/%2e%2e/other/a", false),
            ("https://github.com/jax-ml/..%2Fother/a", false),
            ("https://badexample.org/a", false),
            ("https://example.com/.example.org/", false),
            ("http://mirror:81/a1/c.zip", false),
            ("file:///etc/passwd", false),
        ] {
            assert_eq!(allows(&rules, &url.parse().unwrap()), expected, "{url}");
        }
        for text in [
            "github.com/*",
            "*",
            "ftp://a/*",
            "https://github.com*",
            "https://*hub.com/*",
            "https://a/?b",
            "https://me@a/",
        ] {
            assert!(text.parse::<AllowRule>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_private_address_needs_a_rule_that_names_it() {
        let (rules, url) =
            (rules(&["https://*", "https://10.0.0.5/files/*"]), "https://mirror/files/a".parse().unwrap());
        assert!(allows(&rules, &url) && PRIVATE_NETWORKS.len() == 16);
        let allowed = |address: &str| allows_address(&rules, &url, address.parse().unwrap());
        assert!(
            ["140.82.112.3", "2606:50c0::1", "64:ff9b::8c52:7003", "10.0.0.5", "::ffff:10.0.0.5"]
                .into_iter()
                .all(allowed)
        );
        let private = "10.0.0.6 127.0.0.1 0.0.0.0 169.254.1.1 172.31.0.1 192.168.1.1 100.64.0.1 255.255.255.255 \
                       ::1 :: fd00::1 fe80::1 ::ffff:127.0.0.1 64:ff9b::7f00:1 2002:7f00:1::";
        assert_eq!(private.split_whitespace().find(|address| allowed(address)), None);
    }
}
