//! The operator's mirrors of package registries, and the variables that send programs to them.

use std::net::IpAddr;
use std::str::FromStr;

use url::Url;

use crate::spec::hosts::{HostPattern, canonical};

/// Each kind of mirror, with the variables that take its URL.
const KINDS: [(&str, &[&str]); 6] = [
    ("pip", &["PIP_INDEX_URL", "UV_DEFAULT_INDEX"]),
    ("npm", &["npm_config_registry", "YARN_NPM_REGISTRY_SERVER"]),
    ("go", &["GOPROXY"]),
    ("conda", &["CONDA_CHANNEL_ALIAS", "MAMBA_CHANNEL_ALIAS"]),
    ("bundler", &["BUNDLE_MIRROR__ALL"]),
    ("other", &[]),
];

/// A sandbox's name for the service's own machine. In a sandbox, `localhost` is the sandbox.
const LOOPBACK_ALIAS: &str = "mirror.berth.internal";

/// `KIND=URL`.
#[derive(Clone, Debug)]
pub struct Mirror {
    kind: &'static str,
    variables: &'static [&'static str],
    host: String,
    port: u16,
    /// As the operator gave it.
    real_url: Url,
    /// As a sandbox is given it.
    url: Url,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum NotAMirror {
    #[error("expected KIND=URL, where KIND is one of {}", KINDS.map(|(kind, _)| kind).join(", "))]
    Kind,
    #[error("expected an http:// or https:// URL after the `=`")]
    Url,
    #[error("the URL must have no user or password, since every sandbox would see them")]
    Credentials,
}

impl FromStr for Mirror {
    type Err = NotAMirror;

    fn from_str(text: &str) -> Result<Self, NotAMirror> {
        let (kind, url) = text.trim().split_once('=').ok_or(NotAMirror::Kind)?;
        let known = KINDS.into_iter().find(|(known, _)| *known == kind);
        let (kind, variables) = known.ok_or(NotAMirror::Kind)?;
        let mut url = Url::parse(url).map_err(|_| NotAMirror::Url)?;
        let ("http" | "https", Some(host), Some(port)) =
            (url.scheme(), url.host_str(), url.port_or_known_default())
        else {
            return Err(NotAMirror::Url);
        };
        if !host.parse::<HostPattern>().is_ok_and(|pattern| !pattern.is_wildcard()) {
            return Err(NotAMirror::Url);
        }
        if !url.username().is_empty() || url.password().is_some() {
            return Err(NotAMirror::Credentials);
        }
        let host = canonical(host);
        let real_url = url.clone();
        if is_loopback(&host) {
            url.set_host(Some(LOOPBACK_ALIAS)).map_err(|_| NotAMirror::Url)?;
        }
        Ok(Self { kind, variables, host, port, real_url, url })
    }
}

impl Mirror {
    /// The host to connect to.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// Where to fetch a URL on this mirror, which may have the name that sandboxes use.
    pub fn locate(&self, url: &Url) -> Url {
        let mut located = url.clone();
        // This cannot fail, since the host comes from another URL.
        let _ = located.set_host(self.real_url.host_str());
        located
    }

    pub fn is_on_loopback(&self) -> bool {
        is_loopback(&self.host)
    }

    pub(super) fn matches(&self, host: &str, port: u16) -> bool {
        port == self.port && (host == self.host || Some(host) == self.url.host_str())
    }

    /// The variables that make a sandbox's programs use this mirror.
    pub fn variables(&self) -> Vec<(String, String)> {
        let url = |name: &&str| (name.to_string(), self.url.to_string());
        let mut variables = Vec::from_iter(self.variables.iter().map(url));
        // Otherwise pip ignores an index that has no TLS.
        if self.kind == "pip" && self.url.scheme() == "http" {
            let host = self.url.host_str().unwrap_or_default();
            variables.push(("PIP_TRUSTED_HOST".into(), host.into()));
        }
        variables
    }
}

fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variable(mirror: &str, name: &str) -> Option<String> {
        let variables = mirror.parse::<Mirror>().unwrap().variables();
        variables.into_iter().find(|(own, _)| own == name).map(|(_, value)| value)
    }

    #[test]
    fn pip_trusts_a_mirror_only_if_it_has_no_certificate_to_check() {
        assert_eq!(variable("pip=http://a.test/simple", "PIP_TRUSTED_HOST").unwrap(), "a.test");
        assert_eq!(variable("pip=https://a.test/simple", "PIP_TRUSTED_HOST"), None);
    }

    #[test]
    fn a_mirror_on_loopback_has_another_name_in_the_sandbox() {
        for host in ["localhost", "127.0.0.1", "[::1]"] {
            let url = variable(&format!("go=http://{host}:81/go"), "GOPROXY");
            assert_eq!(url.unwrap(), "http://mirror.berth.internal:81/go");
        }
    }

    #[test]
    fn a_mistake_is_refused() {
        for (text, expected) in [
            ("https://a.test/?a=b", NotAMirror::Kind),
            ("pypi=https://a.test", NotAMirror::Kind),
            ("pip=a.test", NotAMirror::Url),
            ("pip=ftp://a.test", NotAMirror::Url),
            ("pip=https://*.a.test", NotAMirror::Url),
            ("pip=https://me:secret@a.test", NotAMirror::Credentials),
        ] {
            assert_eq!(text.parse::<Mirror>().unwrap_err(), expected, "{text}");
        }
    }
}
