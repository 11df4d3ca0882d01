//! What a [`Network`] reaches: its hosts, the package registries and the operator's mirrors.

use berth_api::sandbox::v1::{Network, NetworkMode};

use super::registries::is_registry;
use super::{AllowedHosts, Mirror, Refusal};
use crate::spec::hosts::HostPattern;

pub struct HostPolicy {
    mode: NetworkMode,
    hosts: AllowedHosts,
    has_packages: bool,
    mirrors: Vec<Mirror>,
}

impl HostPolicy {
    pub fn new(network: &Network, mirrors: &[Mirror]) -> Self {
        let mode = network.mode();
        let is_limited = mode == NetworkMode::Limited;
        let has_packages = reaches_packages(network);
        Self {
            mode,
            hosts: AllowedHosts::new(if is_limited { &network.allowed_hosts } else { &[] }),
            has_packages,
            mirrors: if has_packages { mirrors.to_vec() } else { Vec::new() },
        }
    }

    /// Whether the mode is `none`.
    pub fn is_closed(&self) -> bool {
        matches!(self.mode, NetworkMode::None | NetworkMode::Unspecified)
    }

    /// Call this before any DNS lookup, with a [`canonical`](crate::spec::hosts::canonical) host.
    /// It returns the mirror at that destination, if there is one. The operator chose that, so its
    /// address may be private. Any other address must still pass the guard.
    pub fn check(&self, host: &str, port: u16) -> Result<Option<&Mirror>, Refusal> {
        let mirror = self.mirrors.iter().find(|mirror| mirror.matches(host, port));
        let is_package_source = mirror.is_some() || (self.has_packages && is_registry(host, port));
        if self.mode != NetworkMode::Open && !is_package_source {
            self.hosts.check(host, port)?;
        }
        Ok(mirror)
    }

    /// Whether `other` reaches nothing that this does not.
    pub fn covers(&self, other: &Self) -> bool {
        let is_covered = |host: &HostPattern| self.hosts.0.iter().any(|own| own.covers(host));
        self.mode == NetworkMode::Open
            || (other.mode != NetworkMode::Open
                && (self.has_packages || !other.has_packages)
                && other.hosts.0.iter().all(is_covered))
    }
}

/// Whether the network reaches the package registries and the mirrors.
pub fn reaches_packages(network: &Network) -> bool {
    match network.mode() {
        NetworkMode::Open => true,
        NetworkMode::Limited => network.allow_package_managers,
        NetworkMode::None | NetworkMode::Unspecified => false,
    }
}

/// Whether `inner` reaches nothing that `outer` does not.
pub fn is_within(inner: &Network, outer: &Network) -> bool {
    HostPolicy::new(outer, &[]).covers(&HostPolicy::new(inner, &[]))
}

/// Whether the two reach the same, however their lists are written.
pub fn is_equivalent(one: &Network, other: &Network) -> bool {
    is_within(one, other) && is_within(other, one)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limited(allow_package_managers: bool, hosts: &[&str]) -> Network {
        let allowed_hosts = hosts.iter().map(ToString::to_string).collect();
        Network { mode: NetworkMode::Limited.into(), allowed_hosts, allow_package_managers }
    }

    fn open() -> Network {
        Network { mode: NetworkMode::Open.into(), ..Default::default() }
    }

    #[test]
    fn packages_means_the_registries_and_nothing_else() {
        let policy = HostPolicy::new(&limited(true, &[]), &[]);
        for host in ["pypi.org", "registry.npmjs.org", "static.crates.io", "deb.debian.org"] {
            assert!(policy.check(host, 443).is_ok() && policy.check(host, 80).is_ok(), "{host}");
            assert!(policy.check(host, 22).is_err(), "{host}");
            assert!(HostPolicy::new(&limited(false, &[]), &[]).check(host, 443).is_err());
        }
        for host in ["github.com", "upload.pypi.org", "pypi.org.a.test", "storage.googleapis.com"] {
            assert!(policy.check(host, 443).is_err(), "{host}");
        }
    }

    #[test]
    fn a_mirror_opens_one_port_and_only_where_packages_are_allowed() {
        let mirrors = ["pip=https://mirror.test:8443/simple".parse().unwrap()];
        let check = |network: &Network, port| {
            HostPolicy::new(network, &mirrors).check("mirror.test", port).map(|it| it.is_some())
        };
        assert_eq!(check(&limited(true, &[]), 8443), Ok(true));
        assert_eq!(check(&open(), 8443), Ok(true));
        assert_eq!(check(&open(), 22), Ok(false));
        assert_eq!(check(&limited(false, &["mirror.test"]), 8443), Ok(false));
        assert!(check(&limited(true, &[]), 443).is_err());
        assert!(check(&Network::default(), 8443).is_err());
    }

    #[test]
    fn the_mode_none_ignores_the_other_fields() {
        let network = Network { mode: NetworkMode::None.into(), ..limited(true, &["pypi.org"]) };
        assert!(HostPolicy::new(&network, &[]).check("pypi.org", 443).is_err());
    }

    #[test]
    fn a_network_is_within_exactly_the_wider_ones() {
        let widening = [
            Network::default(),
            limited(false, &["a.b.test:443"]),
            limited(false, &["A.b.test."]),
            limited(false, &["*.b.test"]),
            limited(false, &["*.test"]),
            limited(false, &["*.test", "test"]),
            limited(true, &["test", "*.test"]),
            open(),
        ];
        for (i, inner) in widening.iter().enumerate() {
            for (o, outer) in widening.iter().enumerate() {
                assert_eq!(is_within(inner, outer), i <= o, "{inner:?} in {outer:?}");
            }
        }
    }
}
