//! Accepts connections, and serves each with hyper. tonic's own server cannot offer HTTP/1.1 over
//! TLS, and bounds neither the number of connections nor their idle time.

use std::{convert::Infallible, net::IpAddr, pin::pin, sync::Arc, time::Duration};

use axum::{body::Body, extract::Request};
use futures::StreamExt;
use http_body_util::BodyExt;
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::conn::auto::Builder,
};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::transport::server::TcpIncoming;

use super::{HttpArgs, KEEPALIVE, dispatch::Dispatch, pace};
use crate::{CONNECTION_WINDOW_BYTES, STREAM_WINDOW_BYTES};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_HTTP1_HEADER_BYTES: usize = 64 << 10;
const MAX_HTTP2_HEADER_BYTES: u32 = 16 << 10;

/// The address that a request's connection was made to.
#[derive(Clone, Copy)]
pub struct LocalAddress(pub IpAddr);

pub struct Connections {
    builder: Builder<pace::Executor>,
    tls: Option<TlsAcceptor>,
    dispatch: Dispatch,
    max_open: usize,
    client_timeout: Option<Duration>,
    stop: CancellationToken,
}

impl Connections {
    /// Without `http`, it serves only HTTP/2, and a connection may stay idle.
    pub fn new(
        dispatch: Dispatch,
        tls: Option<rustls::ServerConfig>,
        http: Option<&HttpArgs>,
    ) -> Self {
        let client_timeout = http.map(|http| http.client_timeout);
        let mut builder = Builder::new(pace::Executor(client_timeout));
        builder
            .http1()
            .timer(TokioTimer::new())
            .header_read_timeout(client_timeout)
            .max_buf_size(MAX_HTTP1_HEADER_BYTES);
        builder
            .http2()
            .timer(TokioTimer::new())
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_header_list_size(MAX_HTTP2_HEADER_BYTES)
            // The call limit refuses a call, where this limit would queue it in the client.
            .max_concurrent_streams(None)
            .keep_alive_interval(KEEPALIVE)
            .keep_alive_timeout(KEEPALIVE)
            // By default a burst of 20 cancelled calls closes the connection under all the others.
            .max_pending_accept_reset_streams(1024);
        let mut protocols = vec![b"h2".to_vec()];
        match http {
            Some(_) => protocols.push(b"http/1.1".to_vec()),
            None => builder = builder.http2_only(),
        }
        let tls = tls.map(|mut config| {
            config.alpn_protocols = protocols;
            TlsAcceptor::from(Arc::new(config))
        });
        let max_open = http.map_or(usize::MAX, |http| http.max_connections.get());
        Self { builder, tls, dispatch, max_open, client_timeout, stop: CancellationToken::new() }
    }

    /// Accepts connections until `stop` completes, and then waits for their calls to end.
    pub async fn serve(self, incoming: TcpIncoming, stop: impl Future<Output = ()>) {
        let (this, open) = (Arc::new(self), TaskTracker::new());
        let mut incoming = Box::pin(incoming.take_until(stop));
        while let Some(accepted) = incoming.next().await {
            match accepted {
                Ok(_) if open.len() >= this.max_open => {
                    metrics::counter!("berth_connections_refused_total").increment(1);
                }
                Ok(stream) => drop(open.spawn(this.clone().serve_stream(stream))),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(ACCEPT_RETRY_DELAY).await;
                }
            }
        }
        // Close the port now, so that new clients are refused and do not wait.
        drop(incoming);
        this.stop.cancel();
        open.close();
        open.wait().await;
    }

    async fn serve_stream(self: Arc<Self>, stream: TcpStream) {
        let Ok(local) = stream.local_addr() else { return };
        let local = LocalAddress(local.ip());
        let Some(tls) = &self.tls else { return self.serve_calls(stream, local).await };
        let handshake = timeout(HANDSHAKE_TIMEOUT, tls.accept(stream));
        match self.stop.run_until_cancelled(handshake).await {
            Some(Ok(Ok(stream))) => self.serve_calls(stream, local).await,
            Some(Ok(Err(error))) => tracing::debug!(%error, "a TLS handshake failed"),
            Some(Err(_)) | None => {}
        }
    }

    async fn serve_calls(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        local: LocalAddress,
    ) {
        let activity = Arc::new(Mutex::new(Activity { calls: 0, last_end: Instant::now() }));
        let service = service_fn(|mut request: Request<Incoming>| {
            request.extensions_mut().insert(local);
            let call = InFlight::new(activity.clone());
            let response = self.dispatch.call(request.map(Body::new));
            async move {
                let hold = move |error: axum::Error| {
                    let _held = &call;
                    error
                };
                Ok::<_, Infallible>(response.await.map(|body| Body::new(body.map_err(hold))))
            }
        });
        let serving = async {
            let mut connection = pin!(self.builder.serve_connection(TokioIo::new(stream), service));
            tokio::select! {
                _ = &mut connection => return,
                () = self.stop.cancelled() => {}
                () = idle(&activity, self.client_timeout) => {}
            }
            // A call that is already on its way is still served.
            connection.as_mut().graceful_shutdown();
            tokio::select! {
                _ = connection => {}
                () = idle(&activity, self.client_timeout) => {}
            }
        };
        pace::until_reader_stalls(serving, self.client_timeout).await;
    }
}

struct Activity {
    calls: usize,
    last_end: Instant,
}

/// Completes once the connection has had no call for `timeout`, counted from now at the earliest.
async fn idle(activity: &Mutex<Activity>, timeout: Option<Duration>) {
    let Some(timeout) = timeout else { return std::future::pending().await };
    let mut deadline = Instant::now() + timeout;
    loop {
        sleep_until(deadline).await;
        let (activity, now) = (activity.lock(), Instant::now());
        deadline = if activity.calls > 0 { now } else { activity.last_end } + timeout;
        if deadline <= now {
            return;
        }
    }
}

/// Counts a call as in flight on its connection until it is dropped.
struct InFlight(Arc<Mutex<Activity>>);

impl InFlight {
    fn new(activity: Arc<Mutex<Activity>>) -> Self {
        activity.lock().calls += 1;
        Self(activity)
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let mut activity = self.0.lock();
        activity.calls -= 1;
        activity.last_end = Instant::now();
    }
}
