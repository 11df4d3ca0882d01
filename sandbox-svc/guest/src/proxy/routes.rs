//! Brings connections to hosts that have secrets to the proxy, from programs that ignore it.
//!
//! The container has no DNS server, so programs ask the loopback. There each such host resolves to a
//! loopback address of its own, whose connections become tunnels through the proxy. This grants
//! nothing: the proxy checks them as it does any other.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use berth_wire::PROXY_ADDRESS;
use berth_wire::message::HostAndPort;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::task::{AbortHandle, spawn_local};

use super::dns::Query;

const DNS_ADDRESS: &str = "127.0.0.1:53";
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 77, 0, 1);
const MAX_NAMES: usize = 1_024;
const MAX_LISTENERS: usize = 2_048;
/// More than the proxy admits, so that its limit is the one that applies.
static CONNECTIONS: Semaphore = Semaphore::const_new(512);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Routes {
    hosts: RefCell<Vec<HostAndPort>>,
    /// A name keeps its address for the whole boot, since programs remember it.
    addresses: RefCell<BTreeMap<String, Ipv4Addr>>,
    listeners: RefCell<BTreeMap<SocketAddr, (String, AbortHandle)>>,
    serves_dns: Cell<bool>,
}

impl Routes {
    /// A port that one of the user's programs has taken is left to it.
    pub async fn set(&'static self, hosts: Vec<HostAndPort>) {
        self.listeners.borrow_mut().retain(|address, (name, task)| {
            let is_kept = ports(&hosts, name).any(|port| port == address.port());
            if !is_kept {
                task.abort();
            }
            is_kept
        });
        self.hosts.replace(hosts.clone());
        for HostAndPort { host, port } in &hosts {
            let addresses: Vec<IpAddr> = match host.as_str() {
                "localhost" => vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()],
                host => host.parse().into_iter().filter(IpAddr::is_loopback).collect(),
            };
            for address in addresses {
                self.listen(host, SocketAddr::new(address, *port as u16)).await;
            }
        }
        if !hosts.is_empty()
            && !self.serves_dns.get()
            && let Ok(socket) = UdpSocket::bind(DNS_ADDRESS).await
        {
            self.serves_dns.set(true);
            spawn_local(self.serve_dns(socket));
        }
    }

    /// The TCP addresses that lead to the proxy, including its own.
    pub fn own_addresses(&self) -> Vec<SocketAddr> {
        self.listeners.borrow().keys().copied().chain(PROXY_ADDRESS.parse()).collect()
    }

    async fn serve_dns(&'static self, socket: UdpSocket) {
        let mut packet = [0; 512];
        loop {
            if let Ok((length, peer)) = socket.recv_from(&mut packet).await
                && let Some(query) = Query::parse(&packet[..length])
            {
                let _ = socket.send_to(&query.answer(self.resolve(&query.name).await), peer).await;
            }
        }
    }

    async fn resolve(&self, name: &str) -> Option<Ipv4Addr> {
        let ports = Vec::from_iter(ports(&self.hosts.borrow(), name));
        if ports.is_empty() {
            return None;
        }
        let address = self.address_of(name)?;
        for port in ports {
            self.listen(name, (address, port).into()).await;
        }
        Some(address)
    }

    fn address_of(&self, name: &str) -> Option<Ipv4Addr> {
        let mut addresses = self.addresses.borrow_mut();
        let count = addresses.len();
        if count == MAX_NAMES {
            return addresses.get(name).copied();
        }
        let next = Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + count as u32);
        Some(*addresses.entry(name.into()).or_insert(next))
    }

    async fn listen(&self, name: &str, address: SocketAddr) {
        if self.listeners.borrow().len() < MAX_LISTENERS
            && let Ok(listener) = TcpListener::bind(address).await
        {
            let host = if name.contains(':') { format!("[{name}]") } else { name.into() };
            let task = spawn_local(accept(listener, format!("{host}:{}", address.port())));
            self.listeners.borrow_mut().insert(address, (name.into(), task.abort_handle()));
        }
    }
}

fn ports(hosts: &[HostAndPort], name: &str) -> impl Iterator<Item = u16> {
    let matches = move |it: &&HostAndPort| match it.host.strip_prefix('*') {
        Some(suffix) => name.ends_with(suffix),
        None => it.host == name,
    };
    hosts.iter().filter(matches).map(|it| it.port as u16)
}

async fn accept(listener: TcpListener, authority: String) {
    loop {
        let Ok((client, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        if let Ok(permit) = CONNECTIONS.try_acquire() {
            let tunnel = tunnel(client, authority.clone());
            spawn_local(async move {
                let _permit = permit;
                tunnel.await
            });
        }
    }
}

async fn tunnel(mut client: TcpStream, authority: String) -> io::Result<()> {
    let proxy = TcpStream::connect(PROXY_ADDRESS).await?;
    client.set_nodelay(true)?;
    proxy.set_nodelay(true)?;
    let mut proxy = BufReader::new(proxy);
    let request = format!("CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n\r\n");
    proxy.write_all(request.as_bytes()).await?;
    let mut line = String::new();
    proxy.read_line(&mut line).await?;
    if !line.starts_with("HTTP/1.1 200") {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    while !line.trim().is_empty() {
        line.clear();
        proxy.read_line(&mut line).await?;
    }
    tokio::io::copy_bidirectional(&mut client, &mut proxy).await.map(drop)
}
