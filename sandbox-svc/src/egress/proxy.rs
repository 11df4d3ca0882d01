//! The HTTP proxy for one sandbox or setup. It serves `CONNECT` tunnels and plain requests with an
//! absolute URL, and checks each destination before it connects.

mod request;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use berth_api::sandbox::v1::BlockedRequest;
use berth_shared::egress::{AddressGuard, HostPolicy, Mirror, Refusal};
use berth_shared::spec::hosts::HostPattern;
use bytes::Bytes;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{Method, Request, Response, StatusCode};
use http_body_util::{Either, Empty, Full};
use hyper::body::{Body, Incoming};
use hyper::service::service_fn;
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, ToSocketAddrs};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use self::request::{destination, rewrite};
use super::Egress;
use super::upstream::may_be_public;
use crate::ids::Key;
use crate::link::{Blocked, Call, Link, MAX_PROXY_CONNECTIONS, ProxyConnection};

const MAX_HEAD_BYTES: usize = 64 * 1024;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a connection over the limit may take to send its request before it gets the error.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);

type Reply = Response<Either<Incoming, Full<Bytes>>>;

pub struct Proxy {
    sandbox: Key,
    policy: HostPolicy,
    blocked: Arc<Blocked>,
    egress: Arc<Egress>,
    closed: CancellationToken,
}

impl Proxy {
    /// Serves the sandbox's connections until the returned guard is dropped.
    pub fn start(sandbox: Key, policy: HostPolicy, egress: Arc<Egress>, link: Link) -> DropGuard {
        let blocked = link.blocked().clone();
        let proxy =
            Arc::new(Self { sandbox, policy, blocked, egress, closed: CancellationToken::new() });
        let accepting = proxy.clone();
        proxy.spawn(async move {
            while let Ok(connection) = link.accept_proxy_connection().await {
                match connection {
                    ProxyConnection::Admitted(pipe) => {
                        accepting.spawn(accepting.clone().serve(pipe))
                    }
                    ProxyConnection::OverLimit(call) => accepting.spawn(reject_over_limit(call)),
                }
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
        let answer = service_fn(move |request: Request<Incoming>| {
            let proxy = self.clone();
            async move {
                // With no network a request must fail, and many clients take any reply for success.
                let hangs_up = proxy.policy.is_closed() && request.method() != Method::CONNECT;
                let reply = proxy.answer(request).await.unwrap_or_else(refusal_response);
                if hangs_up { Err(io::Error::from(io::ErrorKind::NetworkDown)) } else { Ok(reply) }
            }
        });
        let mut server = hyper::server::conn::http1::Builder::new();
        server.timer(TokioTimer::new()).max_buf_size(MAX_HEAD_BYTES).half_close(true);
        let _ = server.serve_connection(TokioIo::new(connection), answer).with_upgrades().await;
    }

    async fn answer(&self, request: Request<Incoming>) -> Result<Reply, Refusal> {
        let Some((host, port)) = destination(&request) else {
            let problem = "expected CONNECT or a request for an http:// URL";
            return Ok(error_response(StatusCode::BAD_REQUEST, problem));
        };
        let is_tunnel = request.method() == Method::CONNECT;
        let authority =
            if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        let listed = self.policy.check(&host, port);
        let upstream = match listed {
            Ok(Some(mirror)) if mirror.is_on_loopback() => None,
            _ => self.egress.upstream.choose(&authority, is_tunnel),
        };
        let addresses = self.authorize(listed, &host, port, upstream.is_some()).await;
        let addresses = addresses.inspect_err(|refusal| self.report(&request, port, refusal))?;
        let reply = async {
            let stream = match &upstream {
                Some(upstream) => dial_upstream(upstream).await?,
                None => dial_any(addresses).await?,
            };
            match &upstream {
                _ if !is_tunnel => self.forward(request, stream, upstream.as_ref()).await,
                Some(upstream) => {
                    Some(self.splice(request, self.tunnel(stream, upstream, &authority).await?))
                }
                None => Some(self.splice(request, stream)),
            }
        };
        reply.await.ok_or(Refusal::Unreachable(host))
    }

    /// Decides whether the destination is allowed, logs the decision, and returns the addresses to
    /// connect to.
    async fn authorize(
        &self,
        listed: Result<Option<&Mirror>, Refusal>,
        host: &str,
        port: u16,
        has_upstream: bool,
    ) -> Result<Vec<SocketAddr>, Refusal> {
        let is_mirror = matches!(listed, Ok(Some(_)));
        let resolved = match listed {
            Ok(Some(mirror)) => AddressGuard::allowing_all().resolve(mirror.host(), port).await,
            Ok(None) => self.egress.guard.resolve(host, port).await,
            Err(refusal) => Err(refusal),
        };
        let permitted = match resolved {
            // A machine that needs an upstream proxy often has no public DNS.
            Err(Refusal::Unreachable(_)) if has_upstream && (is_mirror || may_be_public(host)) => {
                Ok(Vec::new())
            }
            permitted => permitted,
        };
        let decision = match &permitted {
            Ok(_) => "allowed",
            Err(Refusal::Private(_)) => "private_address",
            Err(Refusal::Unreachable(_)) => "unresolved",
            Err(Refusal::NotListed(_)) => "not_listed",
        };
        let Key { tenant, id: sandbox_id } = &self.sandbox;
        let shown = &host[..host.floor_char_boundary(255)];
        // Nothing leaves a sandbox that has no network, not even a name in the operator's log.
        if !self.policy.is_closed() {
            tracing::info!(tenant, sandbox_id, host = shown, port, decision, "network request");
        }
        metrics::counter!("berth_sandbox_network_requests_total", "decision" => decision)
            .increment(1);
        permitted
    }

    /// Notes a blocked request for the results of the executions that are running.
    fn report(&self, request: &Request<Incoming>, port: u16, refusal: &Refusal) {
        // Keep its spelling: a secret that was mistaken for a host is only masked as it was given.
        let host = request.uri().host().unwrap_or_default();
        let private = match refusal {
            // Listing such an address would not make it reachable.
            Refusal::NotListed(_) => {
                host.trim_matches(['[', ']']).parse().is_ok_and(|ip| !self.egress.guard.permits(ip))
            }
            Refusal::Private(_) => true,
            Refusal::Unreachable(_) => return,
        };
        if host.parse::<HostPattern>().is_ok_and(|pattern| !pattern.is_wildcard()) {
            self.blocked.record(&BlockedRequest { host: host.into(), port: port.into(), private });
        }
    }

    /// Accepts a `CONNECT`, and copies bytes both ways from then on.
    fn splice(
        &self,
        request: Request<Incoming>,
        mut server: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Reply {
        self.spawn(async move {
            let mut client = TokioIo::new(hyper::upgrade::on(request).await.ok()?);
            tokio::io::copy_bidirectional(&mut client, &mut server).await.ok()
        });
        Response::new(Either::Right(Full::default()))
    }

    /// Asks the upstream proxy for a tunnel.
    async fn tunnel(
        &self,
        stream: TcpStream,
        upstream: &Intercept,
        authority: &str,
    ) -> Option<TokioIo<hyper::upgrade::Upgraded>> {
        let request = Request::connect(authority).header(HOST, authority);
        let request = request.body(Empty::<Bytes>::new()).ok()?;
        let response =
            timeout(CONNECT_TIMEOUT, self.send(stream, request, Some(upstream))).await.ok()??;
        if !response.status().is_success() {
            tracing::warn!(status = %response.status(), "the upstream proxy refused a tunnel");
            return None;
        }
        hyper::upgrade::on(response).await.ok().map(TokioIo::new)
    }

    async fn forward(
        &self,
        mut request: Request<Incoming>,
        stream: TcpStream,
        upstream: Option<&Intercept>,
    ) -> Option<Reply> {
        rewrite(&mut request)?;
        if upstream.is_some() {
            let server = request.headers().get(HOST)?.to_str().ok()?;
            *request.uri_mut() = format!("http://{server}{}", request.uri()).parse().ok()?;
        }
        Some(self.send(stream, request, upstream).await?.map(Either::Left))
    }

    async fn send<B>(
        &self,
        stream: TcpStream,
        mut request: Request<B>,
        upstream: Option<&Intercept>,
    ) -> Option<Response<Incoming>>
    where
        B: Body<Data = Bytes> + Send + 'static,
        B::Error: std::error::Error + Send + Sync,
    {
        if let Some(login) = upstream.and_then(Intercept::basic_auth) {
            request.headers_mut().insert(PROXY_AUTHORIZATION, login.clone());
        }
        let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
        let (mut sender, connection) = handshake.await.ok()?;
        self.spawn(connection.with_upgrades());
        sender.send_request(request).await.ok()
    }
}

/// Connects to the addresses that were checked. Resolving the name again could give others.
async fn dial_any(addresses: Vec<SocketAddr>) -> Option<TcpStream> {
    for address in addresses {
        if let Some(stream) = dial(address).await {
            return Some(stream);
        }
    }
    None
}

async fn dial_upstream(upstream: &Intercept) -> Option<TcpStream> {
    let url = upstream.uri();
    let stream = dial(format!("{}:{}", url.host()?, url.port_u16().unwrap_or(80))).await;
    if stream.is_none() {
        tracing::warn!(%url, "the upstream proxy does not answer");
    }
    stream
}

async fn dial(address: impl ToSocketAddrs) -> Option<TcpStream> {
    let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await.ok()?.ok()?;
    let _ = stream.set_nodelay(true);
    Some(stream)
}

/// Answers with a 503. This does not wait for the client to close, since clients that never do
/// would keep others from getting their answer.
async fn reject_over_limit(mut call: Call) {
    metrics::counter!("berth_sandbox_network_requests_total", "decision" => "too_many")
        .increment(1);
    let problem = format!(
        "Berth: this sandbox has {MAX_PROXY_CONNECTIONS} connections open, which is the limit; \
         close some and try again\n"
    );
    // For a tunnel, most clients show only the first line.
    let reply = format!(
        "HTTP/1.1 503 Too Many Open Connections\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{problem}",
        problem.len()
    );
    let _ = timeout(REFUSAL_TIMEOUT, call.receive_bytes()).await;
    let _ = call.send_bytes(reply.as_bytes()).await;
}

fn refusal_response(refusal: Refusal) -> Reply {
    let status = match refusal {
        Refusal::NotListed(_) | Refusal::Private(_) => StatusCode::FORBIDDEN,
        Refusal::Unreachable(_) => StatusCode::BAD_GATEWAY,
    };
    error_response(status, &refusal.to_string())
}

fn error_response(status: StatusCode, problem: &str) -> Reply {
    let mut reply = Response::new(Either::Right(format!("Berth: {problem}\n").into()));
    *reply.status_mut() = status;
    reply
}
