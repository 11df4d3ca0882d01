//! The hosts that a secret is bound to.

use std::fmt;
use std::str::FromStr;

use crate::spec::hosts::HostPattern;

/// `example.com`, `*.example.com:8443` or `http://example.com:8080`: one protocol and one port.
#[derive(Debug, PartialEq)]
pub struct BoundHost {
    pattern: HostPattern,
    tls: bool,
    port: u16,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "expected a host such as api.example.com, api.example.com:8443, *.example.com or \
     http://example.com:8080, in ASCII and with no path"
)]
pub struct NotABoundHost;

impl FromStr for BoundHost {
    type Err = NotABoundHost;

    fn from_str(text: &str) -> Result<Self, NotABoundHost> {
        let text = text.trim().to_ascii_lowercase();
        let (tls, rest) = match text.split_once("://") {
            None => (true, text.as_str()),
            Some(("https", rest)) => (true, rest),
            Some(("http", rest)) => (false, rest),
            Some(_) => return Err(NotABoundHost),
        };
        let rest = rest.strip_suffix('/').unwrap_or(rest);
        let pattern: HostPattern = rest.parse().map_err(|_| NotABoundHost)?;
        let port = pattern.port().unwrap_or(default_port(tls));
        // `*.com` would send the secret to anyone.
        if port == 0 || (pattern.is_wildcard() && !pattern.host().contains('.')) {
            return Err(NotABoundHost);
        }
        Ok(Self { pattern, tls, port })
    }
}

impl BoundHost {
    /// `host` must be [`canonical`](crate::spec::hosts::canonical).
    pub fn matches(&self, host: &str, port: u16) -> bool {
        self.port == port && self.pattern.matches(host, port)
    }

    pub fn is_tls(&self) -> bool {
        self.tls
    }

    /// The host, with any `*.`.
    pub fn host(&self) -> String {
        format!("{}{}", if self.pattern.is_wildcard() { "*." } else { "" }, self.pattern.host())
    }

    pub fn port(&self) -> u16 {
        self.port
    }
}

impl fmt::Display for BoundHost {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.tls { "" } else { "http://" };
        let authority = authority(&self.host(), self.port);
        let usual_port = format!(":{}", default_port(self.tls));
        let shown = authority.strip_suffix(&usual_port).unwrap_or(&authority);
        write!(formatter, "{scheme}{shown}")
    }
}

pub fn default_port(tls: bool) -> u16 {
    if tls { 443 } else { 80 }
}

/// `HOST:PORT`, with an IPv6 address in brackets.
pub fn authority(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_has_one_spelling_however_it_is_typed() {
        for (typed, canonical) in [
            (" API.example.com. ", "api.example.com"),
            ("HTTPS://api.example.com:443/", "api.example.com"),
            ("api.example.com:80", "api.example.com:80"),
            ("http://api.example.com:80", "http://api.example.com"),
            ("http://[0::1]:8080", "http://[::1]:8080"),
            ("*.example.com:8443", "*.example.com:8443"),
        ] {
            let host: BoundHost = typed.parse().unwrap();
            assert_eq!(host.to_string(), canonical);
            assert_eq!(canonical.parse::<BoundHost>().unwrap().to_string(), canonical);
        }
    }

    #[test]
    fn a_host_without_a_port_matches_only_its_protocols_own() {
        let host: BoundHost = "example.com".parse().unwrap();
        assert!(host.matches("example.com", 443));
        assert!(!host.matches("example.com", 8443) && !host.matches("a.example.com", 443));
    }

    #[test]
    fn what_is_not_one_protocol_and_host_is_refused() {
        for text in ["", "*", "*.com", "ftp://a.test", "a.test/v1", "me@a.test", "a.test:0", "a,b"]
        {
            assert_eq!(text.parse::<BoundHost>(), Err(NotABoundHost), "{text}");
        }
    }
}
