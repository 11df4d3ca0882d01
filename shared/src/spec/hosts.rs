//! Parses and matches the entries in a sandbox's list of allowed hosts. Hosts are compared in one
//! canonical form, so a different spelling cannot change the result.

use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use http::uri::Authority;

/// `example.com`, `*.example.com` or an address, with a port or for every port.
#[derive(Debug, PartialEq)]
pub struct HostPattern {
    host: String,
    wildcard: bool,
    port: Option<u16>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "expected a host such as example.com, example.com:8443 or *.example.com, \
     in ASCII and with no scheme or path"
)]
pub struct NotAHost;

impl FromStr for HostPattern {
    type Err = NotAHost;

    fn from_str(text: &str) -> Result<Self, NotAHost> {
        let text = text.trim();
        let rest = text.strip_prefix("*.");
        let (host, port) = host_and_port(rest.unwrap_or(text)).ok_or(NotAHost)?;
        let is_address = host.parse::<IpAddr>().is_ok();
        let is_valid = if is_address { rest.is_none() } else { is_name(&host) };
        if is_valid { Ok(Self { host, wildcard: rest.is_some(), port }) } else { Err(NotAHost) }
    }
}

impl HostPattern {
    /// Whether the pattern starts with `*.`, and so stands for more than one host.
    pub fn is_wildcard(&self) -> bool {
        self.wildcard
    }

    /// The host, without any `*.`.
    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn port(&self) -> Option<u16> {
        self.port
    }

    /// `host` must be [`canonical`].
    pub fn matches(&self, host: &str, port: u16) -> bool {
        self.matches_host(host) && self.port.is_none_or(|listed| listed == port)
    }

    /// Whether this matches everything that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let covers_hosts = if other.wildcard {
            self.wildcard && (self.host == other.host || self.matches_host(&other.host))
        } else {
            self.matches_host(&other.host)
        };
        covers_hosts && (self.port.is_none() || self.port == other.port)
    }

    fn matches_host(&self, host: &str) -> bool {
        if self.wildcard {
            host.strip_suffix(&self.host).is_some_and(|subdomain| subdomain.ends_with('.'))
                && is_name(host)
        } else {
            host == self.host
        }
    }
}

/// The [`canonical`] host and the port of `HOST` or `HOST:PORT`. [`Authority`] alone would overlook
/// a port that is not a number, and whatever follows a `]`.
pub fn host_and_port(text: &str) -> Option<(String, Option<u16>)> {
    let authority: Authority = text.parse().ok()?;
    let (after, port) = (text.strip_prefix(authority.host())?, authority.port_u16());
    let nothing_else = after.is_empty() || port.is_some_and(|port| after == format!(":{port}"));
    nothing_else.then(|| (canonical(authority.host()), port))
}

/// The canonical form of a host: lower case, with no trailing dot and no brackets.
pub fn canonical(host: &str) -> String {
    let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    match bare.parse::<Ipv6Addr>() {
        Ok(address) => address.to_string(),
        Err(_) => host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase(),
    }
}

/// Whether `host` is a DNS name. Its last label must not be a number, because resolvers read
/// `127.1` and `0x7f000001` as addresses.
fn is_name(host: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
    let is_label = |label: &str| (1..=63).contains(&label.len()) && label.bytes().all(allowed);
    let last = host.rsplit('.').next().unwrap_or(host);
    let is_number = last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit());
    host.len() <= 253 && host.split('.').all(is_label) && !is_number
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(pattern: &str, host: &str, port: u16) -> bool {
        pattern.parse::<HostPattern>().unwrap().matches(&canonical(host), port)
    }

    #[test]
    fn a_name_matches_itself_however_it_is_spelled() {
        assert!(allows(" Example.com ", "EXAMPLE.com.", 443));
        assert!(allows("[2001:DB8::1]", "[2001:db8:0::1]", 80));
        for other in ["a.example.com", "example.com.evil.test", "notexample.com", "example.com.."] {
            assert!(!allows("example.com", other, 443), "{other}");
        }
    }

    #[test]
    fn a_wildcard_matches_only_subdomains() {
        assert!(allows("*.example.com", "a.example.com", 443));
        assert!(allows("*.example.com", "a.b.example.com", 443));
        for other in ["example.com", "aexample.com", ".example.com", "evil.test%00.example.com"] {
            assert!(!allows("*.example.com", other, 443), "{other}");
        }
    }

    #[test]
    fn a_pattern_with_a_port_matches_only_that_port() {
        assert!(allows("example.com:8443", "example.com", 8443));
        assert!(!allows("example.com:8443", "example.com", 443));
    }

    #[test]
    fn invalid_patterns_are_refused() {
        for text in [
            "",
            "*",
            "*.",
            "a*.example.com",
            "https://example.com",
            "example.com/path",
            "user@example.com",
            "example.com:http",
            "example.com:99999",
            "bücher.example",
            "a..b",
            "*.0.0.1",
            "*.10.0.0.1",
            "127.1",
            "[192.0.2.1]",
            "0x7f000001",
            "a b",
        ] {
            assert_eq!(text.parse::<HostPattern>(), Err(NotAHost), "{text}");
        }
    }
}
