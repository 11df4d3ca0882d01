//! gRPC channels to a Berth service. A channel connects on its first call and reconnects after any
//! failure. Every call carries the credentials, the trace context and the request id.

use std::{io, net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail};
use http::Uri;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{ClientTlsConfig, Endpoint},
};

use crate::egress::AddressGuard;
use crate::{CONNECTION_WINDOW_BYTES, REQUEST_ID_HEADER, STREAM_WINDOW_BYTES, pem, telemetry};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Calls to a frozen or unreachable server fail after at most twice this long.
const KEEPALIVE: Duration = Duration::from_secs(10);

pub type Channel = InterceptedService<tonic::transport::Channel, CallHeaders>;

#[derive(Clone, Default)]
pub struct Credentials {
    /// Sent with every call as a bearer token.
    pub token: Option<String>,
    /// The CA that must have signed an `https` server's certificate. Replaces the system's roots.
    pub ca: Option<PathBuf>,
    /// Our own certificate, for mutual TLS.
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

#[derive(Clone)]
pub struct Connector {
    headers: CallHeaders,
    tls: ClientTlsConfig,
    expects_tls: bool,
}

impl Connector {
    pub fn new(credentials: &Credentials) -> Result<Self> {
        crate::install_crypto_provider();
        let Credentials { token, ca, cert, key } = credentials;
        let mut tls = match ca {
            Some(ca) => ClientTlsConfig::new().ca_certificate(pem::certificate(ca)?),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some(identity) = pem::identity(cert.as_deref(), key.as_deref())? {
            tls = tls.identity(identity);
        }
        let authorization = token.as_deref().map(authorization).transpose()?;
        Ok(Self {
            headers: CallHeaders { authorization },
            tls: tls.timeout(CONNECT_TIMEOUT),
            expects_tls: ca.is_some() || cert.is_some(),
        })
    }

    /// A channel to `http://HOST:PORT` or `https://HOST:PORT`.
    pub fn channel(&self, url: &str) -> Result<Channel> {
        Ok(InterceptedService::new(self.transport(url, None)?, self.headers.clone()))
    }

    /// A channel to one of the addresses of `url`'s host. TLS still checks the host's name.
    pub fn channel_via(&self, url: &str, address: SocketAddr) -> Result<Channel> {
        Ok(InterceptedService::new(self.transport(url, Some(address))?, self.headers.clone()))
    }

    /// Makes connections to `url`, or to one of the addresses of its host.
    pub fn dialer(&self, url: &str, via: Option<SocketAddr>) -> Result<Dialer> {
        Ok(Dialer { endpoint: self.endpoint(url, via)?, headers: self.headers.clone() })
    }

    /// A channel that connects only to addresses that `guard` permits. Every reconnect is checked.
    pub fn guarded_channel(&self, url: &str, guard: AddressGuard) -> Result<Channel> {
        let dial = tower::service_fn(move |uri| dial(guard.clone(), uri));
        let transport = self.endpoint(url, None)?.connect_with_connector_lazy(dial);
        Ok(InterceptedService::new(transport, self.headers.clone()))
    }

    pub(crate) fn transport(
        &self,
        url: &str,
        via: Option<SocketAddr>,
    ) -> Result<tonic::transport::Channel> {
        Ok(self.endpoint(url, via)?.connect_lazy())
    }

    fn endpoint(&self, url: &str, via: Option<SocketAddr>) -> Result<Endpoint> {
        let uri: Uri = url.parse().unwrap_or_default();
        let (Some(scheme @ ("http" | "https")), Some(host)) = (uri.scheme_str(), uri.host()) else {
            bail!("{url:?} is not a server's URL; write http://HOST:PORT or https://HOST:PORT");
        };
        let mut endpoint = match via {
            Some(address) => Endpoint::from_shared(format!("{scheme}://{address}"))?,
            None => Endpoint::from(uri.clone()),
        };
        if scheme == "https" {
            let tls = self.tls.clone().domain_name(host.trim_matches(['[', ']']));
            endpoint =
                endpoint.tls_config(tls).with_context(|| format!("cannot use TLS for {url}"))?;
        } else if self.expects_tls {
            bail!("certificates were given, but {url} would not use them; write https://");
        }
        Ok(endpoint
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(KEEPALIVE)
            .keep_alive_timeout(KEEPALIVE)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES))
    }
}

/// Makes a connection for each call that streams both ways. Dropping such a call does not cancel it
/// while its requests are open, but closing its connection does.
pub struct Dialer {
    endpoint: Endpoint,
    headers: CallHeaders,
}

impl Dialer {
    /// A channel, whose connection is closed when the guard is dropped.
    pub fn dial(&self) -> (Channel, DropGuard) {
        let closed = CancellationToken::new();
        let transport = self.endpoint.clone().executor(Until(closed.clone())).connect_lazy();
        (InterceptedService::new(transport, self.headers.clone()), closed.drop_guard())
    }
}

/// Runs a connection's tasks until it is cancelled.
struct Until(CancellationToken);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Until {
    fn execute(&self, task: F) {
        let closed = self.0.clone();
        tokio::spawn(async move {
            // Biased, so that nothing more is sent once it is cancelled.
            tokio::select! {
                biased;
                () = closed.cancelled() => {}
                () = task => {}
            }
        });
    }
}

async fn dial(guard: AddressGuard, uri: Uri) -> io::Result<TokioIo<TcpStream>> {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    let port = uri.port_u16().unwrap_or(if uri.scheme_str() == Some("https") { 443 } else { 80 });
    let addresses = guard.resolve(host, port).await.map_err(io::Error::other)?;
    let stream = TcpStream::connect(&addresses[..]).await?;
    stream.set_nodelay(true)?;
    Ok(TokioIo::new(stream))
}

fn authorization(token: &str) -> Result<AsciiMetadataValue> {
    let token = token.trim();
    if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        bail!("the key or token has a space or a character outside ASCII in it; copy it again");
    }
    let mut value: AsciiMetadataValue = format!("Bearer {token}").parse()?;
    value.set_sensitive(true);
    Ok(value)
}

/// Adds the token, and the trace and request id of the current span, to each call.
#[derive(Clone, Debug)]
pub struct CallHeaders {
    authorization: Option<AsciiMetadataValue>,
}

impl Interceptor for CallHeaders {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let traceparent = telemetry::traceparent().parse().ok();
        for (name, value) in [
            ("authorization", self.authorization.clone()),
            (telemetry::TRACEPARENT_HEADER, traceparent),
            (REQUEST_ID_HEADER, telemetry::request_id().and_then(|value| value.parse().ok())),
        ] {
            if let Some(value) = value
                && !value.is_empty()
                && !request.metadata().contains_key(name)
            {
                request.metadata_mut().insert(name, value);
            }
        }
        Ok(request)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_without_a_usable_scheme_is_refused() {
        let connector = Connector::new(&Credentials::default()).unwrap();
        for url in ["", "localhost:7420", "127.0.0.1:7420", "grpc://localhost:7420", "http://"] {
            let error = connector.channel(url).unwrap_err().to_string();
            assert!(error.contains("write http://HOST:PORT"), "{url}: {error}");
        }
    }
}
