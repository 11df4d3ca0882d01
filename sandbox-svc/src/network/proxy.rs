//! An HTTP proxy for one sandbox: `CONNECT` tunnels, and plain requests with an absolute URL.

mod request;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use berth_shared::egress::{AllowedHosts, Refusal};
use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use self::request::{destination, rewrite};
use super::AddressGuard;
use crate::ids::Key;
use crate::link::Link;

const MAX_HEAD_BYTES: usize = 64 * 1024;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

type Reply = Response<Either<Incoming, Full<Bytes>>>;

pub struct Proxy {
    sandbox: Key,
    hosts: AllowedHosts,
    guard: AddressGuard,
    closed: CancellationToken,
}

impl Proxy {
    /// Serves the sandbox's connections until the result is dropped.
    pub fn start(sandbox: Key, hosts: &[String], guard: AddressGuard, link: Link) -> DropGuard {
        let hosts = AllowedHosts::new(hosts);
        let proxy = Arc::new(Self { sandbox, hosts, guard, closed: CancellationToken::new() });
        let accepting = proxy.clone();
        proxy.spawn(async move {
            while let Ok(connection) = link.accept_proxy_connection().await {
                accepting.spawn(accepting.clone().serve(connection));
            }
        });
        proxy.closed.clone().drop_guard()
    }

    fn spawn(&self, work: impl Future<Output: Send> + Send + 'static) {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(work));
    }

    async fn serve(
        self: Arc<Self>,
        connection: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) {
        let answer = service_fn(move |request| {
            let proxy = self.clone();
            async move { Ok::<_, Infallible>(proxy.answer(request).await.unwrap_or_else(refuse)) }
        });
        let mut server = hyper::server::conn::http1::Builder::new();
        server.timer(TokioTimer::new()).max_buf_size(MAX_HEAD_BYTES).half_close(true);
        let _ = server.serve_connection(TokioIo::new(connection), answer).with_upgrades().await;
    }

    async fn answer(&self, request: Request<Incoming>) -> Result<Reply, Refusal> {
        let Some((host, port)) = destination(&request) else {
            let problem = "expected CONNECT or a request for an http:// URL";
            return Ok(explain(StatusCode::BAD_REQUEST, problem));
        };
        let mut upstream = self.connect(&host, port).await?;
        if request.method() != Method::CONNECT {
            return self.forward(request, upstream).await.ok_or(Refusal::Unreachable(host));
        }
        self.spawn(async move {
            let mut tunnel = TokioIo::new(hyper::upgrade::on(request).await.ok()?);
            tokio::io::copy_bidirectional(&mut tunnel, &mut upstream).await.ok()
        });
        Ok(Response::new(Either::Right(Full::default())))
    }

    async fn connect(&self, host: &str, port: u16) -> Result<TcpStream, Refusal> {
        let permitted = self.permitted_addresses(host, port).await;
        let decision = match &permitted {
            Ok(_) => "allowed",
            Err(Refusal::Private(_)) => "private_address",
            Err(Refusal::Unreachable(_)) => "unresolved",
            Err(Refusal::NotListed(_)) => "not_listed",
        };
        let Key { tenant, id: sandbox_id } = &self.sandbox;
        let shown = &host[..host.floor_char_boundary(255)];
        tracing::info!(tenant, sandbox_id, host = shown, port, decision, "network request");
        metrics::counter!("berth_sandbox_network_requests_total", "decision" => decision)
            .increment(1);

        // The addresses that were checked are the ones dialled; the name is not looked up again.
        for address in permitted? {
            if let Ok(Ok(stream)) = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await {
                let _ = stream.set_nodelay(true);
                return Ok(stream);
            }
        }
        Err(Refusal::Unreachable(host.into()))
    }

    async fn permitted_addresses(&self, host: &str, port: u16) -> Result<Vec<SocketAddr>, Refusal> {
        self.hosts.check(host, port)?;
        self.guard.resolve(host, port).await
    }

    async fn forward(&self, mut request: Request<Incoming>, upstream: TcpStream) -> Option<Reply> {
        rewrite(&mut request)?;
        let handshake = hyper::client::conn::http1::handshake(TokioIo::new(upstream));
        let (mut sender, connection) = handshake.await.ok()?;
        self.spawn(connection);
        Some(sender.send_request(request).await.ok()?.map(Either::Left))
    }
}

fn refuse(refusal: Refusal) -> Reply {
    let status = match refusal {
        Refusal::NotListed(_) | Refusal::Private(_) => StatusCode::FORBIDDEN,
        Refusal::Unreachable(_) => StatusCode::BAD_GATEWAY,
    };
    explain(status, &refusal.to_string())
}

fn explain(status: StatusCode, problem: &str) -> Reply {
    let mut reply = Response::new(Either::Right(format!("Berth: {problem}\n").into()));
    *reply.status_mut() = status;
    reply
}
