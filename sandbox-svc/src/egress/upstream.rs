//! The operator's own HTTP proxy, for a machine that reaches the internet only through one.

use std::net::IpAddr;

use anyhow::ensure;
use berth_shared::spec::hosts::HostPattern;
use http::Uri;
use http::uri::Scheme;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "all_proxy", "no_proxy"];
const LOCAL_DOMAINS: [&str; 5] = [".arpa", ".internal", ".local", ".localdomain", ".localhost"];

pub struct Upstream(Matcher);

impl Upstream {
    /// The usual proxy variables among `overrides`, each `NAME=VALUE`, win over `url` and `bypass`.
    pub fn new(url: Option<&str>, bypass: &[String], overrides: &[String]) -> anyhow::Result<Self> {
        let variable = |wanted: &str| {
            let mut pairs = overrides.iter().filter_map(|pair| pair.split_once('='));
            let found =
                pairs.rfind(|(name, value)| name.eq_ignore_ascii_case(wanted) && !value.is_empty());
            found.map(|(_, value)| value)
        };
        let either = variable("all_proxy").or(url);
        let (http, https) = (variable("http_proxy").or(either), variable("https_proxy").or(either));
        // The value may hold a password, so the error does not quote it.
        ensure!(
            http.into_iter().chain(https).all(is_plain_http),
            "a proxy must be given as http://[USER:PASSWORD@]HOST:PORT"
        );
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

/// Whether `NAME=VALUE` is one of the usual proxy variables.
pub fn is_proxy_variable(pair: &str) -> bool {
    let name = pair.split('=').next().unwrap_or(pair);
    PROXY_VARIABLES.iter().any(|known| known.eq_ignore_ascii_case(name))
}

/// Whether a host that this machine cannot look up may be left for the upstream proxy to look up.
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
    fn the_variables_of_set_ups_win_over_the_flags() {
        let overrides = ["HTTPS_PROXY=http://own.test:2".into(), "A=b".into()];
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
