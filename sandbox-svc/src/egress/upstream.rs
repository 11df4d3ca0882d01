//! The operator's own HTTP proxy, for a machine that reaches the internet only through one.

use std::net::IpAddr;

use berth_shared::spec::hosts::HostPattern;
use http::Uri;
use http::uri::Scheme;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

use crate::backend::Variable;

const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "all_proxy", "no_proxy"];
const LOCAL_DOMAINS: [&str; 5] = [".arpa", ".internal", ".local", ".localdomain", ".localhost"];

pub struct Upstream(Matcher);

/// The value may hold a password, so the message does not quote it.
#[derive(Debug, thiserror::Error)]
#[error("a proxy must be given as http://[USER:PASSWORD@]HOST:PORT")]
pub struct InvalidProxy;

impl Upstream {
    /// The standard proxy variables among `overrides` take precedence over `url` and `bypass`.
    pub fn new(
        url: Option<&str>,
        bypass: &[String],
        overrides: &[Variable],
    ) -> Result<Self, InvalidProxy> {
        let variable = |name: &str| {
            let is_set =
                |it: &&Variable| it.name.eq_ignore_ascii_case(name) && !it.value.is_empty();
            overrides.iter().rfind(is_set).map(|found| found.value.as_str())
        };
        let either = variable("all_proxy").or(url);
        let http = variable("http_proxy").or(either);
        let https = variable("https_proxy").or(either);
        if !http.into_iter().chain(https).all(is_plain_http) {
            return Err(InvalidProxy);
        }
        let bypass = variable("no_proxy").map_or_else(|| bypass.join(","), String::from);
        let matcher = Matcher::builder().http(http.unwrap_or_default());
        Ok(Self(matcher.https(https.unwrap_or_default()).no(bypass).build()))
    }

    /// The proxy for a request to `authority`, unless that is reached directly.
    pub fn choose(&self, authority: &str, is_tunnel: bool) -> Option<Intercept> {
        let scheme = if is_tunnel { "https" } else { "http" };
        self.0.intercept(&format!("{scheme}://{authority}/").parse().ok()?)
    }
}

/// Whether `name` is one of the standard proxy variables, in any case.
pub fn is_proxy_variable(name: &str) -> bool {
    PROXY_VARIABLES.iter().any(|known| known.eq_ignore_ascii_case(name))
}

/// Whether a host that this machine cannot resolve may be passed to the upstream proxy to resolve.
pub fn may_be_public(host: &str) -> bool {
    let is_name = host.parse::<HostPattern>().is_ok() && host.parse::<IpAddr>().is_err();
    is_name
        && host.contains('.')
        && !host.contains('*')
        && !host.ends_with('.')
        && !LOCAL_DOMAINS.iter().any(|domain| host.ends_with(domain))
}

fn is_plain_http(url: &str) -> bool {
    url.parse::<Uri>().is_ok_and(|url| {
        url.host().is_some() && url.scheme().is_none_or(|scheme| *scheme == Scheme::HTTP)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn build_variables_override_the_flags() {
        let overrides =
            [Variable::new("HTTPS_PROXY", "http://own.test:2"), Variable::new("A", "b")];
        let upstream =
            Upstream::new(Some("general.test:1"), &["near.test".into()], &overrides).unwrap();
        let chosen = |authority, is_tunnel| {
            upstream.choose(authority, is_tunnel).map(|proxy| proxy.uri().to_string())
        };
        assert_eq!(chosen("a.test:80", false).unwrap(), "http://general.test:1/");
        assert_eq!(chosen("a.test:443", true).unwrap(), "http://own.test:2/");
        assert_eq!(chosen("mirror.near.test:443", true), None);
    }

    #[test]
    fn another_kind_of_proxy_is_refused_without_quoting_it() {
        let error = Upstream::new(Some("socks5://me:secret@a.test:1"), &[], &[]).err().unwrap();
        assert!(!error.to_string().contains("secret"), "{error}");
    }

    #[test]
    fn only_a_public_name_is_left_to_the_upstream_proxy() {
        assert!(may_be_public("files.example.com"));
        for host in
            ["intranet", "db.internal", "a.localhost", "10.0.0.1", "127.1", "127.0.0.1.", "::1"]
        {
            assert!(!may_be_public(host), "{host}");
        }
    }
}
