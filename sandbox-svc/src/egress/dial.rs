//! Connects to a destination that has been checked, directly or through the operator's proxy.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use berth_shared::egress::authority;
use bytes::Bytes;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, ToSocketAddrs};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::message::{Body, full};
use super::tls;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Socket for T {}

/// The way to one host and port.
pub struct Path {
    pub host: String,
    pub port: u16,
    /// The addresses that were checked. Resolving the name again could give others.
    pub addresses: Vec<SocketAddr>,
    pub upstream: Option<Intercept>,
    /// Ends every connection that is made.
    pub closed: CancellationToken,
}

/// An HTTP connection to a host.
pub struct Server {
    sender: SendRequest<Body>,
    /// Set if the connection is to the operator's proxy.
    upstream: Option<Intercept>,
}

impl Path {
    /// A stream of bytes to the host.
    pub async fn tunnel(&self) -> io::Result<Box<dyn Socket>> {
        let stream = self.dial().await?;
        if self.upstream.is_none() {
            return Ok(Box::new(stream));
        }
        let authority = authority(&self.host, self.port);
        let request = Request::connect(&authority).header(HOST, &authority);
        let request = request.body(full(Bytes::new())).map_err(io::Error::other)?;
        let mut upstream = self.server(stream, self.upstream.clone()).await?;
        let response = timeout(CONNECT_TIMEOUT, upstream.send_as_is(request)).await??;
        if !response.status().is_success() {
            tracing::warn!(status = %response.status(), "the upstream proxy refused a tunnel");
            return Err(io::Error::other("the upstream proxy refused a tunnel"));
        }
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await.map_err(io::Error::other)?)))
    }

    pub async fn http(&self, is_tls: bool) -> io::Result<Server> {
        if !is_tls {
            return self.server(self.dial().await?, self.upstream.clone()).await;
        }
        let stream = self.tunnel().await?;
        self.server(timeout(CONNECT_TIMEOUT, tls::connect(&self.host, stream)).await??, None).await
    }

    async fn server(&self, stream: impl Socket, upstream: Option<Intercept>) -> io::Result<Server> {
        let (sender, connection) =
            handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(connection.with_upgrades()));
        Ok(Server { sender, upstream })
    }

    async fn dial(&self) -> io::Result<TcpStream> {
        if let Some(upstream) = &self.upstream {
            let url = upstream.uri();
            let address = format!("{}:{}", url.host().unwrap_or(""), url.port_u16().unwrap_or(80));
            let failed = |_: &io::Error| tracing::warn!(%url, "the upstream proxy does not answer");
            return dial(address).await.inspect_err(failed);
        }
        let mut dialled = Err(io::ErrorKind::HostUnreachable.into());
        for address in &self.addresses {
            dialled = dial(address).await;
            if dialled.is_ok() {
                break;
            }
        }
        dialled
    }
}

impl Server {
    /// Whether the connection can take another request.
    pub async fn is_open(&mut self) -> bool {
        self.sender.ready().await.is_ok()
    }

    /// The request must have a path as its target, and a `Host` header.
    pub async fn send(&mut self, mut request: Request<Body>) -> io::Result<Response<Incoming>> {
        if self.upstream.is_some() {
            let host = request.headers().get(HOST).and_then(|host| host.to_str().ok());
            let url = format!("http://{}{}", host.unwrap_or_default(), request.uri());
            *request.uri_mut() = url.parse().map_err(io::Error::other)?;
        }
        self.send_as_is(request).await
    }

    async fn send_as_is(&mut self, mut request: Request<Body>) -> io::Result<Response<Incoming>> {
        if let Some(login) = self.upstream.as_ref().and_then(Intercept::basic_auth) {
            request.headers_mut().insert(PROXY_AUTHORIZATION, login.clone());
        }
        self.sender.send_request(request).await.map_err(io::Error::other)
    }
}

async fn dial(address: impl ToSocketAddrs) -> io::Result<TcpStream> {
    let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
    let _ = stream.set_nodelay(true);
    Ok(stream)
}
