//! Keeps web pages away from the server, which any page can send requests to, even on loopback.
//!
//! - A page on another origin is refused, unless the operator lists that origin.
//! - A page can also make its own name resolve to this server (DNS rebinding), and is then on the
//!   same origin. So a server with no keys answers only to names that are known to be its own.

use std::{net::IpAddr, sync::Arc, time::Duration};

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use http::{
    HeaderValue, StatusCode,
    header::{HOST, ORIGIN},
    uri::Authority,
};
use tonic::{Code, Status};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, Any, CorsLayer};
use url::{Host, Url};

use super::{Refuse, connection::LocalAddress, dispatch::is_grpc};
use crate::{auth::Authenticator, status::with_reason};

const PREFLIGHT_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct BrowserArgs {
    /// Let web pages from this origin call the API, such as https://app.example.com
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',', value_parser = parse_origin)]
    pub allow_origin: Vec<String>,

    /// A further name or address that HTTP clients may call this server by, while it has no keys
    #[arg(long, value_name = "HOST", value_delimiter = ',', value_parser = parse_name)]
    pub server_name: Vec<String>,
}

/// Returns the origin as a browser writes it.
fn parse_origin(text: &str) -> Result<String, &'static str> {
    let expected = "write one origin as SCHEME://HOST or SCHEME://HOST:PORT, with no path or `*`";
    let url = Url::parse(text).map_err(|_| expected)?;
    // `Url::origin` has none for other schemes, such as those of browser extensions.
    let origin = format!("{}://{}", url.scheme(), url.authority());
    let is_bare = url.as_str().trim_end_matches('/') == origin && !origin.contains(['*', '@']);
    if is_bare && url.has_host() { Ok(origin) } else { Err(expected) }
}

fn parse_name(text: &str) -> Result<String, &'static str> {
    match Host::parse(text.trim_end_matches('.')) {
        Ok(host) if !text.contains('*') => Ok(host.to_string()),
        _ => Err("write one name or address, with no scheme, port or `*`, and IPv6 in brackets"),
    }
}

pub struct Guard {
    pub args: BrowserArgs,
    pub listen: IpAddr,
    pub tls: bool,
    pub authenticator: Arc<dyn Authenticator>,
}

impl Guard {
    /// Answers the preflights of the listed origins, and lets their pages read responses.
    pub fn cors(&self) -> CorsLayer {
        let origins = self.args.allow_origin.iter().filter_map(|origin| origin.parse().ok());
        CorsLayer::new()
            .allow_origin(AllowOrigin::list(origins))
            .allow_methods(AllowMethods::mirror_request())
            .allow_headers(AllowHeaders::mirror_request())
            .allow_private_network(true)
            .expose_headers(Any)
            .max_age(PREFLIGHT_LIFETIME)
    }

    fn check_origin(&self, request: &Request) -> Result<(), Status> {
        let headers = request.headers();
        let is_listed = |origin: &HeaderValue| self.args.allow_origin.iter().any(|it| origin == it);
        let mut origins = headers.get_all(ORIGIN).iter();
        let foreign = origins.find(|it| !is_listed(it) && !self.is_same_origin(it, request));
        let message = match foreign {
            Some(origin) => format!(
                "pages from {} may not call this server; list their origin in --allow-origin",
                String::from_utf8_lossy(origin.as_bytes())
            ),
            None if headers.get(ORIGIN).is_some_and(is_listed) => return Ok(()),
            // Images, scripts, frames and links send no `Origin`.
            None => match headers.get("sec-fetch-site").map(HeaderValue::as_bytes) {
                None | Some(b"same-origin" | b"none") => return Ok(()),
                Some(_) => "a page from another origin may not load or link to this address".into(),
            },
        };
        Err(with_reason(Code::PermissionDenied, "ORIGIN_NOT_ALLOWED", message))
    }

    fn is_same_origin(&self, origin: &HeaderValue, request: &Request) -> bool {
        // A proxy may have ended TLS, so a plain server can be the origin of an https page too.
        let schemes: &[&str] = if self.tls { &["https"] } else { &["http", "https"] };
        let Some(host) = host(request) else { return false };
        schemes
            .iter()
            .any(|it| parse_origin(&format!("{it}://{host}")).is_ok_and(|own| *origin == own))
    }

    fn check_host(&self, request: &Request) -> Result<(), Status> {
        // No page can make this call: browsers send `Origin` with every POST.
        if is_grpc(request) && !request.headers().contains_key(ORIGIN) {
            return Ok(());
        }
        let host = host(request).unwrap_or_default();
        let local = request.extensions().get::<LocalAddress>().map(|local| local.0);
        if self.is_own_name(host, local) {
            return Ok(());
        }
        let message = format!(
            "this server has no keys, so it does not answer to the name {host:?}; \
             create a key, or list the name in --server-name"
        );
        Err(with_reason(Code::PermissionDenied, "HOST_NOT_ALLOWED", message))
    }

    /// The port is ignored, since a tunnel or a container's port mapping changes it.
    fn is_own_name(&self, authority: &str, local: Option<IpAddr>) -> bool {
        let parsed = authority.parse::<Authority>().ok().filter(|_| !authority.contains('@'));
        let Some(name) = parsed.and_then(|it| parse_name(it.host()).ok()) else { return false };
        let is_own = |address: IpAddr| {
            let mut own = local.into_iter().chain([self.listen]);
            address.is_loopback() || own.any(|own| own.to_canonical() == address)
        };
        let address = name.trim_matches(['[', ']']).parse::<IpAddr>();
        name == "localhost"
            || address.is_ok_and(|address| is_own(address.to_canonical()))
            || self.args.server_name.contains(&name)
    }

    async fn has_keys(&self) -> bool {
        self.authenticator.refresh().await;
        self.authenticator.requires_credentials()
    }
}

fn host(request: &Request) -> Option<&str> {
    match request.uri().authority() {
        Some(authority) => Some(authority.as_str()),
        None => request.headers().get(HOST)?.to_str().ok(),
    }
}

pub async fn enforce(
    State((guard, refuse)): State<(Arc<Guard>, Refuse)>,
    request: Request,
    next: Next,
) -> Response {
    let status = match (guard.check_origin(&request), guard.check_host(&request)) {
        (Err(status), _) => status,
        (_, Err(status)) if !guard.has_keys().await => status,
        _ => return next.run(request).await,
    };
    // Even for a stream, whose errors otherwise come with 200.
    let mut response = refuse(None, status);
    *response.status_mut() = StatusCode::FORBIDDEN;
    response
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::auth::SharedToken;

    #[test]
    fn an_origin_is_written_as_a_browser_writes_it() {
        for (text, origin) in [
            ("HTTPS://App.Example.com:443/", "https://app.example.com"),
            ("http://[::1]:3000", "http://[::1]:3000"),
            ("chrome-extension://abc", "chrome-extension://abc"),
        ] {
            assert_eq!(parse_origin(text).as_deref(), Ok(origin));
        }
        for text in [
            "*",
            "null",
            "localhost:3000",
            "https://*.a.test",
            "https://a.test/app",
            "https://me@a.test",
            "file://",
        ] {
            assert!(parse_origin(text).is_err(), "{text}");
        }
    }

    #[test]
    fn the_servers_names_are_loopback_its_addresses_and_the_listed_ones() {
        let args =
            BrowserArgs { server_name: vec![parse_name("Berth").unwrap()], ..Default::default() };
        let authenticator = Arc::new(SharedToken::new([]));
        let guard = Guard { args, listen: "0.0.0.0".parse().unwrap(), tls: false, authenticator };
        let is_own = |host| guard.is_own_name(host, "::ffff:192.0.2.1".parse().ok());
        for host in [
            "localhost",
            "LOCALHOST.:1",
            "127.9.9.9:1",
            "[::1]:1",
            "0.0.0.0",
            "192.0.2.1:1",
            "berth:80",
        ] {
            assert!(is_own(host), "{host}");
        }
        for host in
            ["", "localhost.a.test", "127.0.0.1.a.test", "a.test@localhost", "192.0.2.2", "a.berth"]
        {
            assert!(!is_own(host), "{host}");
        }
    }
}
