//! Refuses addresses that are not on the public internet, unless the operator allowed their range.
//! This keeps an allowed host name from resolving to the operator's own network.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

/// The ranges outside the public internet, from IANA's registries of special-purpose addresses.
const NOT_PUBLIC: [&str; 23] = [
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    // Azure's platform address, which is outside every reserved range.
    "168.63.129.16/32",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.0.2.0/24",
    "192.88.99.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "198.51.100.0/24",
    "203.0.113.0/24",
    "224.0.0.0/3",
    // All but global unicast, 2000::/3, and then the exceptions within that.
    "::/3",
    "4000::/2",
    "8000::/1",
    "2001::/23",
    "2001:db8::/32",
    "2002::/16",
    "3ffe::/16",
    "3fff::/20",
];

#[derive(Clone, Debug)]
pub struct AddressGuard {
    allowed: Vec<IpNet>,
}

impl AddressGuard {
    pub fn allowing(allowed: Vec<IpNet>) -> Self {
        Self { allowed }
    }

    /// For a destination that the operator named.
    pub fn allowing_all() -> Self {
        Self::allowing(vec![Ipv4Net::default().into(), Ipv6Net::default().into()])
    }

    pub fn permits(&self, address: IpAddr) -> bool {
        static REFUSED: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
            NOT_PUBLIC.iter().map(|range| range.parse().expect("a valid range")).collect()
        });
        let address = destination(address);
        let within = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&address));
        !within(&REFUSED) || within(&self.allowed)
    }
}

/// The address that packets really go to: IPv4-mapped and NAT64 addresses embed an IPv4 one.
fn destination(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(address) if address.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            Ipv4Addr::from_bits(address.to_bits() as u32).into()
        }
        address => address.to_canonical(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn permits(allowed: &[&str], address: &str) -> bool {
        let allowed = allowed.iter().map(|range| range.parse().unwrap()).collect();
        AddressGuard::allowing(allowed).permits(address.parse().unwrap())
    }

    #[test]
    fn public_addresses_pass() {
        for address in ["1.2.3.4", "172.32.0.1", "100.128.0.1", "2600::1", "64:ff9b::102:304"] {
            assert!(permits(&[], address), "{address}");
        }
    }

    #[test]
    fn private_addresses_are_refused_in_every_notation() {
        for address in [
            "0.0.0.0",
            "127.0.0.1",
            "10.1.2.3",
            "172.31.255.255",
            "192.168.0.1",
            "169.254.169.254",
            "100.100.100.200",
            "168.63.129.16",
            "224.0.0.1",
            "255.255.255.255",
            "::",
            "::1",
            "fe80::1",
            "fd00:ec2::254",
            "ff02::1",
            "::ffff:10.0.0.1",
            "::10.0.0.1",
            "64:ff9b::a00:1",
            "64:ff9b:1::1",
            "2002:a00:1::",
            "2001::1",
        ] {
            assert!(!permits(&[], address), "{address}");
        }
    }

    #[test]
    fn allowing_a_range_allows_no_other_private_address() {
        assert!(permits(&["10.1.0.0/16"], "10.1.2.3"));
        assert!(permits(&["10.1.0.0/16"], "::ffff:10.1.2.3"));
        assert!(!permits(&["10.1.0.0/16"], "10.2.0.1"));
    }
}
