//! The streamable HTTP transport. Requests go only to the origin that the agent names, and only to
//! addresses that the guard permits, if it applies.

use std::error::Error;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use berth_shared::egress::{AddressGuard, Refusal};
use reqwest::{Client, ClientBuilder, redirect};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::common::client_side_sse::ExponentialBackoff;
use rmcp::transport::streamable_http_client::{
    StreamableHttpClientTransportConfig, StreamableHttpError,
};
use url::{Host, Url};

use super::ServerError;
use super::handshake::Handshake;
use super::link::{Cause, Link};
use crate::effects::web::Resolver;

const MAX_MESSAGE_BYTES: usize = 16 << 20;
const MAX_REDIRECTS: usize = 3;
const MAX_RESUMPTIONS: usize = 2;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Common servers close an idle connection after 5 s. A call sent at that moment would be lost.
const POOL_IDLE: Duration = Duration::from_secs(3);

type HttpError = StreamableHttpError<reqwest::Error>;

#[derive(Default)]
pub struct Dialer {
    unguarded: OnceLock<reqwest::Result<Client>>,
    guarded: OnceLock<reqwest::Result<Client>>,
}

impl Dialer {
    pub(super) async fn connect(
        &self,
        url: &str,
        token: Option<String>,
        guard: Option<&AddressGuard>,
        handshake: &Handshake,
    ) -> Result<Link, ServerError> {
        let client = match guard {
            None => self.unguarded.get_or_init(|| builder().build()),
            Some(guard) => {
                check_literal(guard, url)?;
                // A proxy would resolve names itself, which bypasses the guard.
                let build = || builder().dns_resolver(Resolver(guard.clone())).no_proxy().build();
                self.guarded.get_or_init(build)
            }
        };
        let client = client.as_ref().map_err(|error| ServerError::Connection(error.to_string()))?;
        let mut config = StreamableHttpClientTransportConfig::with_uri(url)
            .max_sse_event_size(MAX_MESSAGE_BYTES)
            .max_json_response_size(MAX_MESSAGE_BYTES);
        config.auth_header = token;
        let mut resumption = ExponentialBackoff::default();
        resumption.max_times = Some(MAX_RESUMPTIONS);
        config.retry_config = Arc::new(resumption);
        let transport = StreamableHttpClientTransport::with_client(client.clone(), config);
        Link::open(transport, Cause::default(), handshake).await
    }
}

/// Checks an IP literal, which the resolver never sees. Redirects stay on the same origin, so they
/// need no further check.
fn check_literal(guard: &AddressGuard, url: &str) -> Result<(), ServerError> {
    let address: IpAddr = match Url::parse(url)?.host() {
        Some(Host::Ipv4(address)) => address.into(),
        Some(Host::Ipv6(address)) => address.into(),
        Some(Host::Domain(_)) | None => return Ok(()),
    };
    if guard.permits(address) { Ok(()) } else { Err(Refusal::Private(address.to_string()).into()) }
}

fn builder() -> ClientBuilder {
    // The token and the arguments go only to the server that the agent names.
    let same_origin = redirect::Policy::custom(|hop| {
        let earlier = hop.previous();
        let stays = earlier.iter().all(|url| url.origin() == hop.url().origin());
        if stays && earlier.len() <= MAX_REDIRECTS { hop.follow() } else { hop.stop() }
    });
    Client::builder()
        .user_agent(berth_shared::USER_AGENT)
        .redirect(same_origin)
        .connect_timeout(CONNECT_TIMEOUT)
        .pool_idle_timeout(POOL_IDLE)
}

/// Whether the request certainly did not reach a tool.
pub fn was_never_delivered(error: &(dyn Error + 'static)) -> bool {
    match find(error) {
        Some(HttpError::Client(error)) => error.is_connect(),
        Some(HttpError::AuthRequired(_) | HttpError::InsufficientScope(_)) => true,
        _ => false,
    }
}

pub fn explain(error: &(dyn Error + 'static)) -> Option<String> {
    // The MCP client returns the same error for both causes.
    if let Some(rmcp::ServiceError::TransportClosed) = error.downcast_ref() {
        let limit = MAX_MESSAGE_BYTES >> 20;
        return Some(format!("it hung up, or sent a message of over {limit} MiB"));
    }
    Some(match find(error)? {
        HttpError::Client(error) => anyhow::Chain::new(error).last()?.to_string(),
        HttpError::AuthRequired(_) | HttpError::InsufficientScope(_) => {
            "it refused the credentials; check its token_secret".into()
        }
        other => other.to_string(),
    })
}

fn find<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a HttpError> {
    anyhow::Chain::new(error).find_map(|cause| cause.downcast_ref())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_private_address_is_refused_however_it_is_written() {
        let check =
            |host| check_literal(&AddressGuard::allowing(Vec::new()), &format!("http://{host}/"));
        for host in ["127.1", "0x7f000001", "2130706433", "[::1]", "[::ffff:a00:1]", "169.254.1.1"]
        {
            assert!(
                check(host).is_err_and(|refusal| refusal.to_string().contains("private")),
                "{host}"
            );
        }
        assert!(check("1.2.3.4").is_ok());
    }
}
