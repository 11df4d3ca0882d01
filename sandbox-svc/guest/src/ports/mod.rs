//! Connects the service to the TCP ports that the user's programs listen on.

mod listeners;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use berth_wire::message::{Cause, Fault, Listener, Page};
use berth_wire::{MAX_BULK, Receiver, Sender, Stream};
use listeners::listeners;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};

/// A listener whose backlog is full answers nothing.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// `own` are the addresses that the guest itself listens on.
pub async fn list(own: &[SocketAddr], page: &Page) -> Result<Vec<Listener>, Fault> {
    let listener =
        |it: SocketAddr| Listener { port: it.port().into(), address: it.ip().to_string() };
    let all = listeners(own).await?.into_iter().map(listener);
    Ok(all.filter(|it| it.key() > page.after).take(page.size as usize).collect())
}

/// Carries one connection. A reset on either side becomes a reset on the other.
pub async fn forward(own: &[SocketAddr], port: u32, stream: Stream) -> Result<(), Fault> {
    let Stream { sender, receiver } = stream;
    let port = port.try_into().map_err(|_| Fault::invalid("port", "it is over 65535"))?;
    let mut socket = tokio::select! {
        socket = connect(own, port) => socket?,
        () = sender.abandoned() => return Ok(()),
        () = tokio::time::sleep(CONNECT_TIMEOUT) => {
            let problem = format!("the program on port {port} is not accepting connections");
            return Err(Fault::new(Cause::Exhausted, problem));
        }
    };
    let _ = socket.set_nodelay(true);
    let copied = tokio::select! {
        copied = copy(&mut socket, &sender, receiver) => copied,
        () = sender.abandoned() => Err(io::ErrorKind::ConnectionAborted.into()),
    };
    if let Err(error) = copied {
        let _ = socket.set_zero_linger();
        return Err(Fault::new(Cause::Cancelled, format!("port {port}: {error}")));
    }
    Ok(sender.finish().await?)
}

/// Tries the loopback first, since reading the list of listeners is slow.
async fn connect(own: &[SocketAddr], port: u16) -> Result<TcpStream, Fault> {
    let mut loopback: Vec<SocketAddr> =
        vec![(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    loopback.retain(|address| !own.contains(address));
    if let Ok(socket) = TcpStream::connect(&loopback[..]).await
        // With no listener, a socket that is given this port connects to itself.
        && socket.local_addr().is_ok_and(|local| local.port() != port)
    {
        return Ok(socket);
    }
    let closed = format!("nothing is listening on port {port} in the sandbox");
    let closed = || Fault::new(Cause::NotFound, &closed);
    let address =
        listeners(own).await?.into_iter().find(|it| it.port() == port).ok_or_else(closed)?;
    TcpStream::connect(address).await.map_err(|_| closed())
}

async fn copy(socket: &mut TcpStream, to: &Sender, from: Receiver) -> io::Result<()> {
    to.send(&()).await?;
    let (reader, writer) = socket.split();
    // A write that fails must not cut off what the program sent before it closed.
    let inward = async { Ok(inward(from, writer).await) };
    let ((), written) = tokio::try_join!(outward(reader, to), inward)?;
    written
}

async fn outward(mut from: ReadHalf<'_>, to: &Sender) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(MAX_BULK);
    loop {
        buffer.clear();
        from.read_buf(&mut buffer).await?;
        to.send_bulk(&buffer).await?;
        if buffer.is_empty() {
            return Ok(());
        }
        // A program that never stops writing must not starve the guest's other work.
        tokio::task::yield_now().await;
    }
}

async fn inward(mut from: Receiver, mut to: WriteHalf<'_>) -> io::Result<()> {
    while let Some(bytes) = from.receive_bytes().await? {
        to.write_all(&bytes).await?;
    }
    to.shutdown().await
}
