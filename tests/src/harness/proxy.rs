//! A loopback proxy in front of one of the test's own servers, which the test can cut.

use std::{io, net::SocketAddr, sync::Arc};

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream, UnixStream},
    sync::watch,
    task::{JoinHandle, JoinSet},
};

use super::{Port, docker_socket};

pub struct Proxy {
    port: Port,
    /// Whether it lets connections through. Any change ends those that are open.
    open: watch::Sender<bool>,
    target: watch::Sender<Arc<Target>>,
    task: JoinHandle<()>,
}

enum Target {
    Tcp(SocketAddr),
    Unix(String),
}

impl Proxy {
    pub async fn to(server: SocketAddr) -> Self {
        Self::start(Target::Tcp(server)).await
    }

    /// For `DOCKER_HOST=tcp://ADDRESS`: stopping it looks like stopping the engine.
    pub async fn to_docker() -> Self {
        Self::start(Target::Unix(docker_socket())).await
    }

    async fn start(target: Target) -> Self {
        let (port, (target, current)) = (Port::reserve(), watch::channel(Arc::new(target)));
        let listener = TcpListener::bind(port.address()).await.expect("the port is reserved");
        let (open, mut is_open) = watch::channel(true);
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                tokio::select! {
                    biased;
                    Ok(()) = is_open.changed() => connections.abort_all(),
                    Some(_) = connections.join_next() => {}
                    Ok((client, _)) = listener.accept() => if *is_open.borrow() {
                        connections.spawn(forward(client, current.borrow().clone()));
                    },
                }
            }
        });
        Self { port, open, target, task }
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// Closes the open connections, and closes new ones as they arrive.
    pub fn cut(&self) {
        self.open.send_replace(false);
    }

    /// Sends new connections to another server and leaves the open ones, as a changed DNS name does.
    pub fn redirect(&self, server: SocketAddr) {
        self.target.send_replace(Arc::new(Target::Tcp(server)));
    }

    pub fn repair(&self) {
        self.open.send_if_modified(|open| !std::mem::replace(open, true));
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn forward(mut client: TcpStream, target: Arc<Target>) -> io::Result<(u64, u64)> {
    client.set_nodelay(true)?;
    match &*target {
        Target::Tcp(address) => {
            let mut server = TcpStream::connect(address).await?;
            server.set_nodelay(true)?;
            copy_bidirectional(&mut client, &mut server).await
        }
        Target::Unix(path) => {
            copy_bidirectional(&mut client, &mut UnixStream::connect(path).await?).await
        }
    }
}
