//! The HTTP proxy for one sandbox or setup. It serves `CONNECT` tunnels and plain requests with an
//! absolute URL. Those to a host that has secrets go to [`super::bound`], and the rest pass unread.

mod request;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use berth_api::sandbox::v1::{BoundProtocol, Broker, Decision};
use berth_shared::egress::Refusal;
use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::{Mutex, Semaphore};
use tokio::time::timeout;
use tokio_util::sync::DropGuard;

use self::request::{destination, rewrite};
use super::bound::Relay;
use super::dial::Socket;
use super::gate::{Destination, Gate};
use super::inquiry::{Inquiry, MAX_UNRECORDED};
use super::message::{Problem, Reply, full, passed_on};
use crate::link::{Call, Link, MAX_PROXY_CONNECTIONS, ProxyConnection};

const MAX_HEAD_BYTES: usize = 64 * 1024;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a connection over the limit may take to send its request before it gets the error.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);

/// Gives the sandbox's current broker, which a wake may replace.
pub type CurrentBroker = Box<dyn Fn() -> Option<Broker> + Send + Sync>;

pub struct Proxy {
    gate: Gate,
    broker: CurrentBroker,
    unrecorded: Arc<Semaphore>,
}

/// A tunnel to a host that has secrets, whose requests the proxy reads.
struct Intercepted {
    to: Destination,
    tls: bool,
}

impl Proxy {
    /// Serves the sandbox's connections until the returned guard is dropped.
    pub fn start(gate: Gate, broker: CurrentBroker, link: Link) -> DropGuard {
        let unrecorded = Arc::new(Semaphore::new(MAX_UNRECORDED));
        let proxy = Arc::new(Self { gate, broker, unrecorded });
        let accepting = proxy.clone();
        proxy.gate.spawn(async move {
            while let Ok(connection) = link.accept_proxy_connection().await {
                let gate = &accepting.gate;
                match connection {
                    ProxyConnection::Admitted(pipe) => {
                        gate.spawn(accepting.clone().serve(pipe, None))
                    }
                    ProxyConnection::OverLimit(call) => gate.spawn(reject_over_limit(call)),
                }
            }
        });
        proxy.gate.closed.clone().drop_guard()
    }

    /// Serves a connection to the proxy, or the inside of a tunnel. An error from a handler closes
    /// the connection with no reply.
    fn serve(
        self: Arc<Self>,
        connection: impl Socket,
        inside: Option<Intercepted>,
    ) -> BoxFuture<'static, ()> {
        // A client that gives up on a request in a tunnel must end it at the host too.
        let allows_half_close = inside.is_none();
        let shared = Arc::new((self, inside, Mutex::new(Relay::default())));
        let answer = service_fn(move |request: Request<Incoming>| {
            let shared = shared.clone();
            async move {
                let (proxy, inside, relay) = &*shared;
                let relay = &mut *relay.lock().await;
                match inside {
                    Some(tunnel) => proxy.answer_inside(tunnel, request, relay).await,
                    None => proxy.answer(request, relay).await,
                }
            }
        });
        let mut server = hyper::server::conn::http1::Builder::new();
        server.timer(TokioTimer::new()).max_buf_size(MAX_HEAD_BYTES).half_close(allows_half_close);
        server.serve_connection(TokioIo::new(connection), answer).with_upgrades().map(drop).boxed()
    }

    async fn answer(
        self: &Arc<Self>,
        request: Request<Incoming>,
        relay: &mut Relay,
    ) -> io::Result<Reply> {
        let is_tunnel = request.method() == Method::CONNECT;
        // With no network a request must fail, and many clients take any reply for success.
        let refuse = |problem: Problem| {
            if self.gate.policy.is_closed() && !is_tunnel {
                return Err(io::ErrorKind::NetworkDown.into());
            }
            Ok(problem.reply())
        };
        let Some((host, port)) = destination(&request) else {
            let problem = "expected CONNECT or a request for an http:// URL";
            return refuse(Problem::new(StatusCode::BAD_REQUEST, problem));
        };
        let written_host = request.uri().host().unwrap_or_default().into();
        let to = Destination { host, written_host, port };
        let mut inquiry = self.inquiry(&to, false, &request);
        let decided = match &mut inquiry {
            Some(inquiry) => inquiry.decide(false).await,
            None => Ok(Decision::default()),
        };
        let (passed, inquiry) = match (decided, inquiry) {
            (Ok(decision), Some(inquiry))
                if decision.bound() == BoundProtocol::Http && !is_tunnel =>
            {
                return relay.exchange(&self.gate, &to, false, request, decision, inquiry).await;
            }
            (Ok(decision), inquiry) => (self.pass(to, request, &decision).await, inquiry),
            (Err(problem), inquiry) => (Err(problem), inquiry),
        };
        passed.or_else(|problem| {
            if let Some(inquiry) = inquiry {
                inquiry.record_refusal(&problem);
            }
            refuse(problem)
        })
    }

    async fn answer_inside(
        &self,
        Intercepted { to, tls }: &Intercepted,
        request: Request<Incoming>,
        relay: &mut Relay,
    ) -> io::Result<Reply> {
        // The sandbox has lost its last secret, so its next connection will be a plain tunnel.
        let mut inquiry =
            self.inquiry(to, *tls, &request).ok_or(io::ErrorKind::ConnectionAborted)?;
        match inquiry.decide(true).await {
            Ok(decision) => relay.exchange(&self.gate, to, *tls, request, decision, inquiry).await,
            Err(problem) => {
                inquiry.record_refusal(&problem);
                Ok(problem.reply())
            }
        }
    }

    fn inquiry(&self, to: &Destination, tls: bool, request: &Request<Incoming>) -> Option<Inquiry> {
        let broker = (self.broker)()?;
        Some(Inquiry::new(&self.gate, broker, self.unrecorded.clone(), to, tls, request))
    }

    /// Opens a tunnel, or forwards a request that gets no secret.
    async fn pass(
        self: &Arc<Self>,
        to: Destination,
        mut request: Request<Incoming>,
        decision: &Decision,
    ) -> Result<Reply, Problem> {
        let is_tunnel = request.method() == Method::CONNECT;
        let path = self.gate.open(&to, is_tunnel, decision.allow).await?;
        let unreachable = || Problem::from(Refusal::Unreachable(to.host.clone()));
        if !is_tunnel {
            rewrite(&mut request).ok_or_else(unreachable)?;
            let mut server = path.http(false).await.map_err(|_| unreachable())?;
            let response = server.send(request.map(passed_on)).await.map_err(|_| unreachable())?;
            return Ok(response.map(passed_on));
        }
        let client = hyper::upgrade::on(request).map(|it| it.ok().map(TokioIo::new));
        if decision.bound() == BoundProtocol::Unspecified {
            let mut server = path.tunnel().await.map_err(|_| unreachable())?;
            self.gate.spawn(async move {
                tokio::io::copy_bidirectional(&mut client.await?, &mut server).await.ok()
            });
        } else {
            let tunnel = Intercepted { to, tls: decision.bound() == BoundProtocol::Https };
            let proxy = self.clone();
            self.gate.spawn(async move { proxy.intercept(client.await?, tunnel).await });
        }
        Ok(Response::new(full(Bytes::new())))
    }

    async fn intercept(self: Arc<Self>, client: impl Socket, tunnel: Intercepted) -> Option<()> {
        let client: Box<dyn Socket> = if tunnel.tls {
            let acceptor = self.gate.egress.authority.acceptor(&tunnel.to.host).ok()?;
            Box::new(timeout(HANDSHAKE_TIMEOUT, acceptor.accept(client)).await.ok()?.ok()?)
        } else {
            Box::new(client)
        };
        self.serve(client, Some(tunnel)).await;
        Some(())
    }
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
