//! Reserves loopback ports, so that they stay free while a server restarts.

use std::{
    net::{Ipv4Addr, SocketAddr, TcpListener},
    ops::Range,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{self, UnixListener},
    },
};

/// Below the range from which Linux picks the ports of outgoing connections.
const PORTS: Range<u16> = 20_000..32_000;

/// No other test, in this process or another, gets this port until it is dropped.
pub struct Port {
    number: u16,
    _claim: UnixListener,
}

impl Port {
    pub fn reserve() -> Self {
        let claim = |number| {
            let name = net::SocketAddr::from_abstract_name(format!("berth-test-port-{number}"));
            let port = Self { number, _claim: UnixListener::bind_addr(&name.ok()?).ok()? };
            TcpListener::bind(port.address()).is_ok().then_some(port)
        };
        (0..1000).find_map(|_| claim(fastrand::u16(PORTS))).expect("no loopback port is free")
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.number).into()
    }
}
