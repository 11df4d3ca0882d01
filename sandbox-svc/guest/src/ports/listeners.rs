//! Reads the kernel's tables of TCP sockets.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use berth_wire::message::Fault;

use crate::blocking::as_user;

const TABLES: [&str; 2] = ["/proc/net/tcp", "/proc/net/tcp6"];
const LISTENING: &str = "0A";
/// Where the container engine answers DNS inside a container.
const ENGINE_RESOLVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 11);

/// The lowest address of each port that the user's programs listen on, by port.
pub async fn listeners(own: &[SocketAddr]) -> Result<Vec<SocketAddr>, Fault> {
    let mut addresses = as_user(|| Ok(Vec::from_iter(TABLES.into_iter().flat_map(read)))).await?;
    addresses.retain(|address| !own.contains(address) && address.ip() != ENGINE_RESOLVER);
    addresses.sort_by_key(|address| (address.port(), address.ip()));
    addresses.dedup_by_key(|address| address.port());
    Ok(addresses)
}

/// A kernel without IPv6 has no table for it.
fn read(table: &str) -> impl Iterator<Item = SocketAddr> {
    let lines = File::open(table).into_iter().flat_map(|file| BufReader::new(file).lines());
    lines.map_while(Result::ok).filter_map(|line| parse(&line))
}

/// The address of a socket that is listening.
fn parse(line: &str) -> Option<SocketAddr> {
    let fields = Vec::from_iter(line.split_ascii_whitespace());
    let [_, local, _, LISTENING, ..] = fields[..] else { return None };
    let (address, port) = local.split_once(':')?;
    // The address is printed as 32-bit words in the machine's byte order.
    let mut bytes = Vec::new();
    for start in (0..address.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(address.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let address = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(short) => IpAddr::from(short),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
    };
    Some(SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(all(test, target_endian = "little"))]
mod tests {
    use super::*;

    #[test]
    fn only_a_listening_socket_is_read_from_a_table() {
        let line = |local: &str, state: &str| {
            let parsed = parse(&format!("0: {local} 0:0 {state} 0:0 00:0 0 1000 0 77 1 0 100"));
            parsed.map(|address| address.to_string())
        };
        assert_eq!(line("0100007F:1F90", "0A").unwrap(), "127.0.0.1:8080");
        assert_eq!(line("00000000000000000000000001000000:0050", "0A").unwrap(), "[::1]:80");
        assert_eq!(line("0100007F:1F90", "01"), None);
        assert_eq!(line("0100007:1F90", "0A"), None);
        assert_eq!(parse("sl local_address rem_address st tx_queue rx_queue"), None);
    }
}
