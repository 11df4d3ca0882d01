//! The server around a binary's own gRPC services and HTTP routes.
//!
//! [`connection`] accepts a client, and [`dispatch`] tells gRPC from other HTTP. A call then passes
//! these tower layers, outermost first: [`observe`] (request id, span, metrics, panics), [`browsers`],
//! [`pace`] (not for gRPC), [`limits`], and for gRPC the binary's [`Authenticator`]. Health and
//! reflection skip them, so a probe is answered however busy the server is.

mod args;
mod browsers;
mod connection;
mod dispatch;
mod limits;
mod methods;
mod monitor;
mod observe;
mod pace;
mod supervised;
mod unread;

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    middleware::{Next, from_fn, from_fn_with_state, map_request},
    response::{IntoResponse, Response},
};
use http::HeaderValue;
use http_body_util::BodyExt;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tonic::{Status, server::NamedService, service::Routes, transport::server::TcpIncoming};
use tonic_health::ServingStatus;

pub use self::{
    args::{HttpArgs, ServerArgs},
    browsers::BrowserArgs,
    limits::request_too_large,
    observe::panicked,
};
use self::{
    browsers::Guard, connection::Connections, dispatch::Dispatch, limits::CallLimit,
    methods::Methods, monitor::Monitor,
};
use crate::{auth::Authenticator, shutdown::Shutdown};

/// Writes an error in one protocol's format, given the request's content type.
pub type Refuse = fn(Option<&HeaderValue>, Status) -> Response;

const GRPC: Refuse = |_, status| status.into_http();

/// Routes that authenticate their own callers, and how the server's layers refuse a call to them.
pub struct HttpEdge {
    pub routes: Router,
    pub refuse: Refuse,
}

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
    incoming: TcpIncoming,
    address: SocketAddr,
    tls: Option<rustls::ServerConfig>,
    supervised: bool,
    monitor: Option<Monitor>,
    authenticator: Arc<dyn Authenticator>,
    limit: CallLimit,
    routes: Routes,
    http: Option<(HttpArgs, Vec<HttpEdge>)>,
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
        let tls = args.tls()?;
        let incoming = listen("--listen", args.listen)?;
        Ok(Self {
            address: incoming.local_addr()?,
            incoming,
            tls,
            supervised: args.supervised,
            monitor: args.monitor_listen.map(Monitor::bind).transpose()?,
            authenticator,
            limit: CallLimit::new(args.max_calls),
            routes: Routes::default(),
            http: None,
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

    /// The names of the gRPC services added so far.
    pub fn services(&self) -> &[&'static str] {
        &self.services
    }

    /// Those services behind the authenticator, for an edge that calls them in this process.
    pub fn grpc_routes(&self) -> Router {
        let routes = self.routes.clone().into_axum_router();
        routes.layer(from_fn_with_state(self.authenticator.clone(), authenticate)).with_state(())
    }

    /// Also serves HTTP/1.1, and sends these edges every request that is not gRPC.
    pub fn with_http(mut self, args: HttpArgs, edges: Vec<HttpEdge>) -> Self {
        self.http = Some((args, edges));
        self
    }

    /// Puts the layers around the gRPC services and around each HTTP edge.
    fn layered(&self) -> Result<Dispatch> {
        let methods = Methods::of_api()?;
        let limit = |refuse| from_fn_with_state((self.limit.clone(), refuse), limits::enforce);
        let observe = |refuse| from_fn_with_state((methods.clone(), refuse), observe::call);
        let grpc = self.grpc_routes().layer(map_request(report_disconnect)).layer(limit(GRPC));
        let Some((args, edges)) = &self.http else {
            return Ok(Dispatch { grpc: grpc.layer(observe(GRPC)), http: None });
        };

        let guard = Arc::new(Guard {
            args: args.browsers.clone(),
            listen: self.address.ip(),
            tls: self.tls.is_some(),
            authenticator: self.authenticator.clone(),
        });
        let browsers = |refuse| from_fn_with_state((guard.clone(), refuse), browsers::enforce);
        let pace = from_fn_with_state((methods.clone(), args.client_timeout), pace::enforce);
        let mut http = Router::new();
        for HttpEdge { routes, refuse } in edges {
            let routes = routes.clone().layer(limit(*refuse)).layer(pace.clone());
            let routes = routes.layer(guard.cors()).layer(browsers(*refuse));
            http = http.merge(routes.layer(observe(*refuse)));
        }
        let grpc = grpc.layer(browsers(GRPC)).layer(observe(GRPC));
        Ok(Dispatch { grpc, http: Some(http.layer(from_fn(unread::settle)).with_state(())) })
    }

    /// Serves until a shutdown is requested and the calls in flight have ended or run out of time.
    pub async fn serve(self, shutdown: &Shutdown) -> Result<()> {
        let mut dispatch = self.layered()?;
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

        dispatch.grpc = Routes::from(dispatch.grpc)
            .add_service(health)
            .add_service(reflection(&self.services).build_v1()?)
            .add_service(reflection(&self.services).build_v1alpha()?)
            .prepare()
            .into_axum_router();

        tracing::info!(address = %self.address, tls = self.tls.is_some(), "listening");
        if self.supervised {
            let scheme = if self.tls.is_some() { "https" } else { "http" };
            supervised::attach(&format!("{scheme}://{}", self.address), shutdown);
        }
        let stop = async {
            shutdown.requested().await;
            report(ServingStatus::NotServing).await;
        };
        let connections =
            Connections::new(dispatch, self.tls, self.http.as_ref().map(|(args, _)| args));
        if shutdown.within_deadline(connections.serve(self.incoming, stop)).await.is_none() {
            tracing::warn!("cutting off the calls that are still in flight");
        }
        Ok(())
    }
}

fn listen(flag: &str, address: SocketAddr) -> Result<TcpIncoming> {
    let incoming = TcpIncoming::bind(address)
        .with_context(|| format!("cannot listen on {address}; choose another with {flag}"))?;
    // HTTP/1.1 has no pings, so only TCP notices that the client of a quiet stream is gone.
    Ok(incoming.with_nodelay(Some(true)).with_keepalive(Some(KEEPALIVE)))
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
