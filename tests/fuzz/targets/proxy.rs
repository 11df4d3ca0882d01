//! Fuzzes the proxy's decision on a request. Nothing here connects or looks up a name.
//!
//! The input's lines are the allowed hosts, the request's method and target, and its headers.
//! It checks that:
//!
//! - An allowed host is on the list, when the `url` crate reads both the request and the list.
//! - The forwarded request names that host and port only, and has no credentials for the proxy.
//! - No private address is permitted, in any notation.

#![no_main]

extern crate berth_fuzz as berth_shared;

#[path = "../../../sandbox-svc/src/egress/proxy/request.rs"]
mod request;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use berth_shared::egress::{AddressGuard, AllowedHosts};
use http::{HeaderName, Method, Request};
use libfuzzer_sys::fuzz_target;
use url::{Host, Url};

fuzz_target!(|input: &[u8]| {
    if let Some(bytes) = input.first_chunk::<16>() {
        check_address(Ipv6Addr::from(*bytes).into());
        check_address(Ipv4Addr::new(bytes[0], bytes[1], bytes[2], bytes[3]).into());
    }
    let Some((list, mut request)) = parse(input) else { return };
    let allowed = AllowedHosts::new(&list);
    let Some((host, port)) = request::destination(&request) else { return };
    if let Ok(address) = host.parse() {
        check_address(address);
    }
    if allowed.check(&host, port).is_err() {
        return;
    }

    let dialled = match host.parse() {
        Ok(IpAddr::V4(address)) => Host::Ipv4(address),
        Ok(IpAddr::V6(address)) => Host::Ipv6(address),
        Err(_) => Host::Domain(host),
    };
    // Without Unicode's tables, `url` refuses every international name.
    if input.to_ascii_lowercase().windows(4).any(|bytes| bytes == b"xn--") {
        return;
    }
    let asked = request.uri().authority().unwrap().as_str().rsplit('@').next().unwrap();
    assert_eq!(read(asked, 80), Some((dialled.clone(), port)), "{asked}");
    assert!(list.iter().any(|entry| covers(entry, &dialled, port)), "{dialled}:{port} in {list:?}");

    if request.method() != Method::CONNECT && request::rewrite(&mut request).is_some() {
        let headers = request.headers();
        let named = headers.get_all("host").iter().map(|host| read(host.to_str().ok()?, 80));
        assert_eq!(Vec::from_iter(named), [Some((dialled, port))], "{headers:?}");
        assert!(!headers.contains_key("proxy-authorization"));
        let target = request.uri().to_string();
        assert!(target.starts_with('/') && !target.contains([' ', '\r', '\n']), "{target:?}");
    }
});

fn parse(input: &[u8]) -> Option<(Vec<String>, Request<()>)> {
    let mut lines = str::from_utf8(input).ok()?.split('\n');
    let list = lines.next()?.split(',').map(str::to_owned).collect();
    let (method, target) = lines.next()?.split_once(' ')?;
    let mut request = Request::builder().method(method).uri(target).body(()).ok()?;
    for (name, value) in lines.filter_map(|line| line.split_once(": ")) {
        request.headers_mut().append(name.parse::<HeaderName>().ok()?, value.parse().ok()?);
    }
    Some((list, request))
}

/// A host and port as a browser reads them.
fn read(authority: &str, usual_port: u16) -> Option<(Host, u16)> {
    // A scheme that `url` does not know has no port of its own, but leaves the host as text.
    let url = Url::parse(&format!("any://{authority}/")).ok()?;
    let host = url.host_str().filter(|_| url.username().is_empty() && url.path() == "/")?;
    let host = Some(host.to_ascii_lowercase()).filter(|host| !host.contains('%'))?;
    let host = Host::parse(host.strip_suffix('.').unwrap_or(&host)).ok()?;
    Some((host, url.port().unwrap_or(usual_port)))
}

fn covers(entry: &str, host: &Host, port: u16) -> bool {
    let parent = entry.trim().strip_prefix("*.");
    let Some((listed, listed_port)) = read(parent.unwrap_or(entry.trim()), port) else {
        return false;
    };
    listed_port == port
        && match (parent, host, &listed) {
            (None, ..) => *host == listed,
            (Some(_), Host::Domain(name), Host::Domain(parent)) => {
                name.ends_with(&format!(".{parent}"))
            }
            _ => false,
        }
}

fn check_address(address: IpAddr) {
    let permits = |address: IpAddr| AddressGuard::allowing(Vec::new()).permits(address);
    let is_private = match address {
        IpAddr::V4(v4) => {
            let nat64 = Ipv6Addr::from_bits(0x64_ff9b << 96 | u128::from(v4.to_bits()));
            assert_eq!(
                [v4.to_ipv6_mapped().into(), nat64.into()].map(permits),
                [permits(address); 2]
            );
            v4.is_private() || v4.is_link_local() || v4.is_broadcast() || v4.is_documentation()
        }
        IpAddr::V6(v6) => v6.is_unique_local() || v6.is_unicast_link_local(),
    };
    let is_special = address.is_loopback() || address.is_unspecified() || address.is_multicast();
    assert!(!(permits(address) && (is_private || is_special)), "{address}");
}
