//! `berth forward` and `berth ports`: reach the TCP ports in a session's sandbox from this machine.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use berth_api::v1::{ForwardPortRequest, ForwardPortResponse, ListPortsRequest};
use futures::StreamExt;
use futures::stream::{self, FuturesUnordered};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::{ReceiverStream, TcpListenerStream};
use tonic::{Status, Streaming};

use crate::client::{Client, Connection, pages};
use crate::{ctrl_c, view};

/// Any more wait in the listener's backlog, instead of being refused by the sandbox.
const MAX_CONNECTIONS: usize = 256;
const CHUNK_BYTES: usize = 64 << 10;
/// After a failure to accept, such as for lack of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Forward {
    /// The session
    session: String,
    /// A port here and the sandbox's port, or one number for both. A LOCAL of 0 picks a free port
    #[arg(required = true, value_name = "LOCAL:REMOTE")]
    ports: Vec<Mapping>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
pub struct Ports {
    /// The session
    session: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Mapping {
    local: u16,
    remote: u16,
}

impl FromStr for Mapping {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (local, remote) = text.split_once(':').unwrap_or((text, text));
        match (local.parse(), remote.parse()) {
            (Ok(local), Ok(remote @ 1..)) => Ok(Self { local, remote }),
            _ => Err("write two ports up to 65535, such as 8080:3000"),
        }
    }
}

impl Ports {
    pub async fn run(self) -> Result<()> {
        let client = self.connection.open()?;
        let ports = pages(usize::MAX, async |page_token| {
            let request =
                ListPortsRequest { session_id: self.session.clone(), page_size: 0, page_token };
            let page = client.call(async || client.workspace().list_ports(request.clone()).await);
            page.await.map(|page| (page.ports, page.next_page_token))
        });
        view::print_list(&ports.await?, self.json, ["PORT", "ADDRESS"], |it| {
            [it.port.to_string(), it.address.clone()]
        })
    }
}

impl Forward {
    pub async fn run(self) -> Result<()> {
        let client = self.connection.open()?;
        // Finds a wrong session or key now, rather than at the first connection.
        let check = ListPortsRequest { session_id: self.session.clone(), ..Default::default() };
        client.call(async || client.workspace().list_ports(check.clone()).await).await?;
        // Each connection takes two descriptors.
        let _ = berth_shared::server::raise_file_limit();

        let mut incoming = Vec::new();
        for Mapping { local, remote } in self.ports {
            let listeners = listen(local).await.with_context(|| {
                format!("cannot listen on port {local}; choose another, or write 0:{remote}")
            })?;
            let address = listeners[0].local_addr()?;
            view::print(&format!("Forwarding {address} to port {remote}"))?;
            for listener in listeners {
                incoming.push(TcpListenerStream::new(listener).map(move |it| (it, remote)));
            }
        }
        let mut incoming = stream::select_all(incoming);
        let mut connections = FuturesUnordered::new();
        let serve = async {
            loop {
                tokio::select! {
                    Some((accepted, port)) = incoming.next(), if connections.len() < MAX_CONNECTIONS => {
                        match accepted {
                            Ok(socket) => connections.push(serve(&client, &self.session, port, socket)),
                            Err(error) => {
                                view::note(format!("[cannot accept a connection: {error}]"));
                                tokio::time::sleep(ACCEPT_PAUSE).await;
                            }
                        }
                    }
                    Some(served) = connections.next() => served?,
                }
            }
        };
        ctrl_c::unless_pressed(serve).await?
    }
}

/// Listens on both loopback addresses, since `localhost` may mean either.
async fn listen(port: u16) -> io::Result<Vec<TcpListener>> {
    let first = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    match TcpListener::bind((Ipv6Addr::LOCALHOST, first.local_addr()?.port())).await {
        Ok(second) => Ok(vec![first, second]),
        Err(error) if error.kind() == io::ErrorKind::AddrInUse && port != 0 => Err(error),
        // The machine has no IPv6.
        Err(_) => Ok(vec![first]),
    }
}

/// Carries one connection. Fails only if no later one could work.
async fn serve(client: &Client, session: &str, port: u16, mut socket: TcpStream) -> Result<()> {
    let first =
        ForwardPortRequest { session_id: session.into(), port: port.into(), ..Default::default() };
    // Nothing is read from the socket until this succeeds, so it is safe to repeat.
    let connected = client.retry(async || {
        let (mut workspace, connection) = client.workspace_alone();
        let (requests, rest) = mpsc::channel(1);
        let all = stream::iter([first.clone()]).chain(ReceiverStream::new(rest));
        Ok((requests, workspace.forward_port(all).await?.into_inner(), connection))
    });
    let (requests, responses, connection) = match connected.await {
        Ok(connected) => connected,
        Err(error) => {
            let _ = socket.set_zero_linger();
            if is_final(&error.status) {
                bail!(error);
            }
            view::note(format!("[{error}]"));
            return Ok(());
        }
    };
    let _ = socket.set_nodelay(true);
    let (reader, writer) = socket.split();
    let upload = async {
        upload(reader, &requests).await?;
        std::future::pending().await
    };
    let copied = tokio::select! {
        failed = upload => failed,
        ended = download(responses, writer) => ended,
    };
    if copied.is_err() {
        let _ = socket.set_zero_linger();
    }
    drop(connection);
    Ok(())
}

fn is_final(status: &Status) -> bool {
    let reasons = ["API_KEY_REQUIRED", "SESSION_CLOSED", "SESSION_NOT_FOUND"];
    berth_shared::status::reason(status).is_some_and(|reason| reasons.contains(&&*reason))
}

async fn upload(mut from: ReadHalf<'_>, to: &mpsc::Sender<ForwardPortRequest>) -> Result<()> {
    let mut buffer = Vec::with_capacity(CHUNK_BYTES);
    loop {
        buffer.clear();
        let end = from.read_buf(&mut buffer).await? == 0;
        let request = ForwardPortRequest { data: buffer.clone().into(), end, ..Default::default() };
        // If the call has ended, its responses say how.
        if to.send(request).await.is_err() || end {
            return Ok(());
        }
    }
}

async fn download(mut from: Streaming<ForwardPortResponse>, mut to: WriteHalf<'_>) -> Result<()> {
    while let Some(ForwardPortResponse { data, end }) = from.message().await? {
        to.write_all(&data).await?;
        if end {
            to.shutdown().await?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapping_is_one_port_or_two() {
        assert_eq!("80".parse(), Ok(Mapping { local: 80, remote: 80 }));
        assert_eq!("0:65535".parse(), Ok(Mapping { local: 0, remote: 65535 }));
        for wrong in ["", "0", "80:0", "80:65536", ":80", "0.0.0.0:80:80", "http"] {
            assert!(wrong.parse::<Mapping>().is_err(), "{wrong}");
        }
    }
}
