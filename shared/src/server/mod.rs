//! The gRPC server around a binary's own services.
//!
//! A call passes these tower layers, outermost first: [`observe`] (request id, span, metrics,
//! panics), [`limits`], and the binary's [`Authenticator`]. Health and reflection skip them,
//! so a probe is answered however busy the server is.

mod args;
mod limits;
mod monitor;
mod observe;
mod supervised;

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use axum::{
    body::Body,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state, map_request},
    response::{IntoResponse, Response},
};
use http_body_util::BodyExt;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tonic::{
    Status,
    server::NamedService,
    service::Routes,
    transport::{self, server::TcpIncoming},
};
use tonic_health::ServingStatus;

pub use self::args::ServerArgs;
use self::{limits::CallLimit, monitor::Monitor, observe::Methods};
use crate::{
    CONNECTION_WINDOW_BYTES, STREAM_WINDOW_BYTES, auth::Authenticator, shutdown::Shutdown,
};

/// The health service name that stays `SERVING` during a shutdown, for liveness probes.
pub const LIVENESS: &str = "liveness";

const KEEPALIVE: Duration = Duration::from_secs(30);

/// Each streaming model call holds a connection, and the usual soft limit is 1,024.
pub fn raise_file_limit() -> nix::Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)
}

/// A bound address, and the services that will answer there.
pub struct Server {
    transport: transport::Server,
    incoming: TcpIncoming,
    address: SocketAddr,
    tls: bool,
    supervised: bool,
    monitor: Option<Monitor>,
    authenticator: Arc<dyn Authenticator>,
    limit: CallLimit,
    routes: Routes,
    http: axum::Router,
    services: Vec<&'static str>,
}

impl Server {
    /// Checks the flags and binds the port. Call it early: connections wait until [`Self::serve`].
    pub async fn bind<const DEFAULT_PORT: u16>(
        args: &ServerArgs<DEFAULT_PORT>,
        authenticator: Arc<dyn Authenticator>,
    ) -> Result<Self> {
        crate::install_crypto_provider();
        raise_file_limit().context("cannot raise the limit on open files")?;
        args.check_exposure(authenticator.requires_credentials())?;
        let mut transport = transport::Server::builder()
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .http2_keepalive_interval(Some(KEEPALIVE))
            .http2_keepalive_timeout(Some(KEEPALIVE))
            // By default a burst of 20 cancelled calls closes the connection under all the others.
            .http2_max_pending_accept_reset_streams(Some(1024));
        let tls = args.tls()?;
        if let Some(tls) = tls.clone() {
            transport = transport.tls_config(tls).context("cannot use --tls-cert and --tls-key")?;
        }
        let incoming = listen("--listen", args.listen)?;
        Ok(Self {
            transport,
            address: incoming.local_addr()?,
            incoming,
            tls: tls.is_some(),
            supervised: args.supervised,
            monitor: args.monitor_listen.map(Monitor::bind).transpose()?,
            authenticator,
            limit: CallLimit::new(args.max_calls),
            routes: Routes::default(),
            http: axum::Router::new(),
            services: Vec::new(),
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    #[expect(clippy::should_implement_trait, reason = "a builder step, not arithmetic")]
    pub fn add<S>(mut self, service: S) -> Self
    where
        S: tower::Service<http::Request<tonic::body::Body>, Error = Infallible>,
        S: NamedService + Clone + Send + Sync + 'static,
        S::Response: IntoResponse,
        S::Future: Send + 'static,
    {
        self.services.push(S::NAME);
        self.routes = self.routes.add_service(service);
        self
    }

    /// Also serves these HTTP routes, which authenticate their own callers.
    pub fn add_http(mut self, routes: axum::Router) -> Self {
        self.transport = self.transport.accept_http1(true);
        self.http = self.http.merge(routes);
        self
    }

    /// Serves until a shutdown is requested and the calls in flight have ended or run out of time.
    pub async fn serve(mut self, shutdown: &Shutdown) -> Result<()> {
        let (reporter, health) = tonic_health::server::health_reporter();
        let report = async |status| {
            for service in self.services.iter().chain([&""]) {
                reporter.set_service_status(service, status).await;
            }
        };
        report(ServingStatus::Serving).await;
        reporter.set_service_status(LIVENESS, ServingStatus::Serving).await;
        if let Some(monitor) = self.monitor {
            monitor.spawn(Routes::new(health.clone()));
        }

        let api = (self.routes.into_axum_router())
            .layer(map_request(report_disconnect))
            .layer(from_fn_with_state(self.authenticator, authenticate))
            .merge(self.http)
            .layer(from_fn_with_state(self.limit, limits::enforce))
            .layer(from_fn_with_state(Methods::of_api()?, observe::call));
        let routes = Routes::from(api)
            .add_service(health)
            .add_service(reflection(&self.services).build_v1()?)
            .add_service(reflection(&self.services).build_v1alpha()?);

        tracing::info!(address = %self.address, tls = self.tls, "listening");
        if self.supervised {
            let scheme = if self.tls { "https" } else { "http" };
            supervised::attach(&format!("{scheme}://{}", self.address), shutdown);
        }
        let stop = async {
            shutdown.requested().await;
            report(ServingStatus::NotServing).await;
        };
        let serving =
            self.transport.add_routes(routes).serve_with_incoming_shutdown(self.incoming, stop);
        match shutdown.within_deadline(serving).await {
            Some(result) => result?,
            None => tracing::warn!("cutting off the calls that are still in flight"),
        }
        Ok(())
    }
}

fn listen(flag: &str, address: SocketAddr) -> Result<TcpIncoming> {
    let incoming = TcpIncoming::bind(address)
        .with_context(|| format!("cannot listen on {address}; choose another with {flag}"))?;
    Ok(incoming.with_nodelay(Some(true)))
}

/// Lists only what this server answers, although the descriptors cover both services.
fn reflection(services: &[&str]) -> tonic_reflection::server::Builder<'static> {
    let standard = [
        "grpc.health.v1.Health",
        "grpc.reflection.v1.ServerReflection",
        "grpc.reflection.v1alpha.ServerReflection",
    ];
    let descriptors = tonic_reflection::server::Builder::configure()
        .register_encoded_file_descriptor_set(berth_api::FILE_DESCRIPTOR_SET)
        .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
        .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        .register_encoded_file_descriptor_set(tonic_reflection::pb::v1::FILE_DESCRIPTOR_SET)
        .register_encoded_file_descriptor_set(tonic_reflection::pb::v1alpha::FILE_DESCRIPTOR_SET)
        .include_reflection_service(false);
    services.iter().chain(&standard).fold(descriptors, |all, name| all.with_service_name(*name))
}

/// Turns a client's disconnect into an error. tonic treats a cancelled request stream as one that
/// ended normally, which would make a partial upload look complete.
async fn report_disconnect(request: Request) -> Request {
    let disconnected = |error| Status::unavailable(format!("the request broke off: {error}"));
    request.map(|body| Body::new(body.map_err(disconnected)))
}

async fn authenticate(
    State(authenticator): State<Arc<dyn Authenticator>>,
    request: Request,
    next: Next,
) -> Response {
    let (mut head, body) = request.into_parts();
    match authenticator.authenticate(&head.headers, &mut head.extensions).await {
        Ok(()) => next.run(Request::from_parts(head, body)).await,
        Err(status) => status.into_http(),
    }
}
